"""Trying a module's `load_state_dict` on stand-ins, to learn what its own code makes of a source.

The module is put back as it was. Only tiny tensors have their values, since code that decides by a
value reads a version, a size or a format. All others share a few buffers of zeros. Code
that turns out to need their values too is tried once more, with those.
"""

import collections
import copy
import functools
import itertools
import math
import re
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import StreamBuffer
from mmstore.contents.quantized import is_subclass
from mmstore.contents.scalars import Scalar
from mmstore.contents.select import only
from mmstore.contents.tree import Decoder, MappingNode, Node, Path, SequenceNode
from mmstore.copy.read import fetch
from mmstore.copy.run import converted
from mmstore.errors import Error
from mmstore.interop.torch import as_torch, is_torch, torch_dtype
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import native_order
from mmstore.optional import import_torch
from mmstore.state.adapters import torch_subclass
from mmstore.state.adapters.torch_config import join, unwrapped
from mmstore.state.adapters.torch_hooks import is_dense
from mmstore.state.adapters.torch_isolation import WriteGuard, restoring
from mmstore.state.adapters.torch_tensors import build_tensor
from mmstore.state.protocol import Descs, NotReceivedError

_TINY = 4096  # bytes
_ERRORS = "Error(s) in loading state_dict"


class Outcome(NamedTuple):
    """torch's lists of keys, its `errors`, and the keys whose tensors were `written`."""

    missing: set[str]
    unexpected: set[str]
    errors: list[str]
    written: set[str]


class Failure(NamedTuple):
    """The `error` that the code of the module at `prefix` has raised."""

    error: Exception
    prefix: str


def tensor_of(view: View) -> Any:
    """Return a new torch tensor with the values of `view`."""
    view = converted(view, Desc(view.desc.shape, native_order(view.desc.dtype)))
    return as_torch(view.desc, view.bytes())


def peek(descs: Descs, name: str, limit: float = _TINY) -> Any:
    """Return a saved tensor, unverified, if it has up to `limit` bytes and can be read early."""
    view = descs.items[name].view
    nbytes = math.prod(view.desc.shape) * view.desc.dtype.itemsize  # of a broadcast too
    if nbytes <= limit and not (descs.is_awaited and isinstance(view.buffer, StreamBuffer)):
        with suppress(Error):  # which the load will meet again
            return tensor_of(view)
    return None


class _Zeros:
    """Makes tensors over one buffer, whose pages take no memory until they are written."""

    def __init__(self) -> None:
        self._data = np.zeros(0, np.uint8)

    def __call__(self, shape: Any, dtype: Any) -> Any:
        torch = import_torch()
        if not (nbytes := torch.Size(shape).numel() * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        if nbytes > self._data.size:
            self._data = np.zeros(max(nbytes, 2 * self._data.size), np.uint8)
        return torch.from_numpy(self._data[:nbytes]).view(dtype).view(shape)


class _StandIns:
    """Makes the tensors of one trial. Those of up to `limit` bytes have their values."""

    def __init__(self, limit: float) -> None:
        self.guard, self._limit = WriteGuard(), limit
        self.read: set[str] = set()  # the saved tensors that have their values
        self._zeros = collections.defaultdict[object, _Zeros](_Zeros)

    def saved(self, descs: Descs, name: str) -> Any:
        """Return one for a tensor of the source."""
        if (tensor := peek(descs, name, self._limit)) is not None:
            self.read.add(name)
            return self.guard.adopt(tensor)
        return self._blank("source", descs(name).shape, torch_dtype(descs(name).dtype))

    def like(self, old: Any, buffer: object = None) -> Any:
        """Return one for a tensor or an array of the module."""
        torch = import_torch()
        if type(old) is np.ndarray:
            return old.copy() if old.nbytes <= self._limit else np.zeros_like(old)
        if torch.nn.parameter.is_lazy(old):
            return type(old)(requires_grad=old.requires_grad, device="cpu", dtype=old.dtype)
        if torch_subclass.is_wrapper(old):
            # Each part in another buffer, since `copy_` may compute one from another.
            numbers = itertools.count()
            new = torch_subclass.remade(old, lambda part: self.like(part, next(numbers)))
            new._is_param = isinstance(old, torch.nn.Parameter)
            return new
        if not is_dense(old):
            return self.guard.adopt(old.detach().clone())
        if old.nbytes > self._limit:
            data = self._blank(buffer, old.shape, old.dtype)
        elif old.is_meta:
            data = self.guard.adopt(torch.zeros_like(old.detach(), device="cpu"))
        else:
            data = self.guard.adopt(old.detach().to("cpu", copy=True))
        new = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
        for name, part in vars(old).items():
            vars(new)[name] = self.like(part.detach()) if is_torch(part) else part
        return new

    def _blank(self, buffer: object, shape: Any, dtype: Any) -> Any:
        return self.guard.adopt(self._zeros[buffer](shape, dtype), is_blank=True)


class _Entries(Decoder):
    """Makes the entries of a saved state dict, around stand-ins."""

    def __init__(self, stand_in: Callable[[str], Any], packages: frozenset[str]) -> None:
        super().__init__(stand_in)
        self._packages = packages

    def build(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        value = super().build(node, path)
        if is_subclass(node):
            return torch_subclass.build(node, lambda: value, path, self._packages)
        return build_tensor(node.type, value) if isinstance(node, MappingNode) else value


def rehearse(
    modules: dict[str, Any],
    scope: tuple[str, ...],
    entries: Mapping[str, Node],
    metadata: Any,
    descs: Descs,
    packages: frozenset[str],
) -> Outcome | Failure | None:
    """Return what loading `entries` would give, or `None` if the trial tells nothing.

    Only the modules whose keys start with a prefix in `scope` take part, and those above them.
    """

    def run(stand_ins: _StandIns) -> Outcome | Failure | None:
        decoder = _Entries(functools.partial(stand_ins.saved, descs), packages)
        return _trial(modules, scope, lambda: _state(entries, metadata, decoder), stand_ins)

    outcome, guard = run(stand_ins := _StandIns(_TINY)), stand_ins.guard
    if guard.has_decided_by_blank or (guard.has_used_blank and not isinstance(outcome, Outcome)):
        del outcome  # a traceback refers to this frame, and would hold the target in a cycle
        if descs.is_awaited:
            raise NotReceivedError("a load hook needs values that have not been received")
        outcome = run(stand_ins := _StandIns(math.inf))
    if isinstance(outcome, Failure) and descs.source and not descs.is_awaited:
        fetch(only(descs.source, stand_ins.read))  # the true cause may be damage
    return outcome


def _state(entries: Mapping[str, Node], metadata: Any, decoder: Decoder) -> Any:
    state: Any = collections.OrderedDict((k, decoder.decode(n)) for k, n in entries.items())
    if isinstance(metadata, dict):
        state._metadata = copy.deepcopy(metadata)
    return state


def _trial(
    modules: dict[str, Any], scope: tuple[str, ...], state: Callable[[], Any], stand_ins: _StandIns
) -> Outcome | Failure | None:
    torch, root = import_torch(), modules[""]
    prefixes = {path: join(unwrapped(path), "") for path in modules}
    inside = {path: m for path, m in modules.items() if prefixes[path].startswith(scope)}
    above = {prefix[:end] for prefix in scope for end in range(len(prefix))}
    active = {id(m) for path, m in modules.items() if path in inside or prefixes[path] in above}
    results: list[Any] = []
    errors: list[str] = []
    with ExitStack() as stack:
        # Tensors that are made in inference mode do not count their writes.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(restoring(modules, active))
        is_loading = False
        try:
            for module in {id(module): module for module in modules.values()}.values():
                hooks = module._load_state_dict_post_hooks
                hooks.update({k: functools.partial(_if_needed, hook) for k, hook in hooks.items()})
                vars(module)["set_extra_state"] = _nothing
                if id(module) not in active:
                    vars(module)["_load_from_state_dict"] = _nothing
                    hooks.clear()
            written, given = _put_stand_ins(inside, prefixes, stand_ins), state()
            root.register_load_state_dict_post_hook(lambda _, keys: results.append(keys))
            with stand_ins.guard.watching():
                is_loading = True
                returned = root.load_state_dict(given, strict=False)
            results += [returned] if hasattr(returned, "missing_keys") else []
        except Exception as error:  # the module's own code, which may raise anything
            if not (results and str(error).startswith(_ERRORS)):
                return _failure(error) if is_loading else None
            errors = str(error).split("\n\t")[1:]
        if not results:  # an override that does all the work itself
            return None
        missing, unexpected = ({k for k in keys if k.startswith(scope)} for keys in results[-1])
        return Outcome(missing, unexpected, errors, written())


def _failure(error: Exception) -> Failure | None:
    """Return `error` with its place, unless the names and shapes say better what is wrong."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    homes = [str(frame.f_globals.get("__name__")) for frame in frames]
    # torch's quantized layers raise for a missing entry, which a real load would supply.
    if homes[-1].startswith("torch.ao."):
        return None
    prefixes = [
        frame.f_locals["prefix"]
        for frame, home in zip(frames, homes, strict=True)
        if home == "torch.nn.modules.module" and "prefix" in frame.f_locals
    ]
    return Failure(error, prefixes[-1] if prefixes else "")


def misshapen_key(error: str) -> str | None:
    """Return the key that one of torch's errors is about, if that is its shape."""
    found = re.match(r"size mismatch for (.*): copying a param", error)
    return found[1] if found else None


def _nothing(*_: object) -> None:
    return None


def _if_needed(post_hook: Callable[[Any, Any], None], module: Any, keys: Any) -> None:
    """A post-hook bears on a match only by forgiving keys."""
    if keys.missing_keys or keys.unexpected_keys:
        post_hook(module, keys)


def _put_stand_ins(
    modules: dict[str, Any], prefixes: dict[str, str], stand_ins: _StandIns
) -> Callable[[], set[str]]:
    """Replace the modules' arrays. Returns a call that tells which keys have been written since."""
    made, places = dict[int, tuple[Any, Any]](), []

    def stand_in(old: Any) -> Any:
        if id(old) not in made:
            new = stand_ins.like(old)
            made[id(old)], made[id(new)] = (old, new), (new, new)
        return made[id(old)][1]

    for path, module in modules.items():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in list(table.items()):
                if is_torch(value):
                    table[name] = stand_in(value)
                    places.append((prefixes[path] + name, table, name, _mark(table[name])))
                elif type(value) is np.ndarray:
                    table[name] = stand_ins.like(value)
    return lambda: {key for key, table, name, mark in places if _mark(table.get(name)) != mark}


def _mark(tensor: Any) -> object:
    if not is_torch(tensor) or import_torch().nn.parameter.is_lazy(tensor):
        return None
    return id(tensor), tensor._version, is_dense(tensor) and tensor.data_ptr()
