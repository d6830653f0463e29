"""Trying a module's `load_state_dict` on stand-ins, to learn what its own code makes of a source.

The module is put back as it was. Only tiny tensors have their values, since code that decides by a
value reads a version, a size or a format. All others share two buffers of zeros.
"""

import collections
import copy
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import StreamBuffer
from mmstore.contents.quantized import is_subclass
from mmstore.contents.scalars import Scalar
from mmstore.contents.tree import Decoder, MappingNode, Node, Path, SequenceNode
from mmstore.copy.run import converted
from mmstore.errors import Error
from mmstore.interop.torch import as_torch, is_torch, torch_dtype
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import native_order
from mmstore.optional import import_torch
from mmstore.state.adapters import objects, torch_subclass
from mmstore.state.adapters.torch_config import join, unwrapped
from mmstore.state.adapters.torch_hooks import is_dense
from mmstore.state.adapters.torch_tensors import build_tensor
from mmstore.state.protocol import Descs

_TINY = 4096  # bytes
_ERRORS = "Error(s) in loading state_dict"


class Outcome(NamedTuple):
    """torch's lists of keys, its `errors`, and the keys whose tensors were `written`."""

    missing: set[str]
    unexpected: set[str]
    errors: list[str]
    written: set[str]


def tensor_of(view: View) -> Any:
    """Return a new torch tensor with the values of `view`."""
    view = converted(view, Desc(view.desc.shape, native_order(view.desc.dtype)))
    return as_torch(view.desc, view.bytes())


def peek(descs: Descs, name: str) -> Any:
    """Return a saved tensor, unverified, if it is tiny and can be read before its turn."""
    view = descs.items[name].view
    nbytes = math.prod(view.desc.shape) * view.desc.dtype.itemsize  # of a broadcast too
    if nbytes <= _TINY and not isinstance(view.buffer, StreamBuffer):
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


class _Entries(Decoder):
    """Makes the entries of a saved state dict, around stand-ins."""

    def __init__(self, descs: Descs, packages: frozenset[str]) -> None:
        super().__init__(self._stand_in)
        self._descs, self._packages, self._zeros = descs, packages, _Zeros()

    def _stand_in(self, name: str) -> Any:
        tiny, desc = peek(self._descs, name), self._descs(name)
        return self._zeros(desc.shape, torch_dtype(desc.dtype)) if tiny is None else tiny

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
) -> Outcome | None:
    """Return what loading `entries` would give, or `None` if the module's code raises.

    Only the modules whose keys start with a prefix in `scope` take part, and those above them.
    """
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
        stack.enter_context(_restoring(modules, active))
        try:
            state: Any = collections.OrderedDict(
                zip(entries, map(_Entries(descs, packages).decode, entries.values()), strict=True)
            )
            if isinstance(metadata, dict):
                state._metadata = copy.deepcopy(metadata)
            for module in modules.values():
                vars(module)["set_extra_state"] = _nothing
                if id(module) not in active:
                    vars(module)["_load_from_state_dict"] = _nothing
                    module._load_state_dict_post_hooks.clear()
            written = _put_stand_ins(inside, prefixes)
            root.register_load_state_dict_post_hook(lambda _, keys: results.append(keys))
            returned = root.load_state_dict(state, strict=False)
            results += [returned] if hasattr(returned, "missing_keys") else []
        except Exception as error:  # the module's own code, which may raise anything
            if not (results and str(error).startswith(_ERRORS)):
                return None
            errors = str(error).split("\n\t")[1:]
        if not results:  # an override that does all the work itself
            return None
        missing, unexpected = ({k for k in keys if k.startswith(scope)} for keys in results[-1])
        return Outcome(missing, unexpected, errors, written())


def misshapen_key(error: str) -> str | None:
    """Return the key that one of torch's errors is about, if that is its shape."""
    found = re.match(r"size mismatch for (.*): copying a param", error)
    return found[1] if found else None


def _nothing(*_: object) -> None:
    return None


def _put_stand_ins(modules: dict[str, Any], prefixes: dict[str, str]) -> Callable[[], set[str]]:
    """Replace the modules' arrays. Returns a call that tells which keys have been written since."""
    zeros, made = _Zeros(), dict[int, tuple[Any, Any]]()
    places = []

    def stand_in(old: Any) -> Any:
        if id(old) not in made:
            new = _stand_in(old, zeros)
            made[id(old)], made[id(new)] = (old, new), (new, new)
        return made[id(old)][1]

    for path, module in modules.items():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in list(table.items()):
                if is_torch(value):
                    table[name] = stand_in(value)
                    places.append((prefixes[path] + name, table, name, _mark(table[name])))
                elif type(value) is np.ndarray:
                    table[name] = value.copy() if value.nbytes <= _TINY else np.zeros_like(value)
    return lambda: {key for key, table, name, mark in places if _mark(table.get(name)) != mark}


def _mark(tensor: Any) -> object:
    if not is_torch(tensor) or import_torch().nn.parameter.is_lazy(tensor):
        return None
    return id(tensor), tensor._version, is_dense(tensor) and tensor.data_ptr()


def _stand_in(old: Any, zeros: _Zeros) -> Any:
    torch = import_torch()
    if torch.nn.parameter.is_lazy(old):
        return type(old)(requires_grad=old.requires_grad, device="cpu", dtype=old.dtype)
    if torch_subclass.is_wrapper(old):
        # With buffers of their own, since `copy_` may compute one from another.
        new = torch_subclass.remade(old, lambda part: _stand_in(part, _Zeros()))
        new._is_param = isinstance(old, torch.nn.Parameter)
        return new
    if not is_dense(old):
        return old.detach().clone()
    is_tiny = old.nbytes <= _TINY and not old.is_meta
    data = old.detach().to("cpu", copy=True) if is_tiny else zeros(old.shape, old.dtype)
    new = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
    for name, part in vars(old).items():
        vars(new)[name] = _stand_in(part.detach(), zeros) if is_torch(part) else part
    return new


@contextmanager
def _restoring(modules: dict[str, Any], active: Container[int]) -> Iterator[None]:
    """Undo what changes in the modules' attributes, and one level down in those of the `active`."""
    tables = []
    for module in modules.values():
        own = vars(module)
        tables += [own, module._load_state_dict_post_hooks]
        for value in own.values() if id(module) in active else ():
            if isinstance(value, dict | list | set):
                tables.append(value)
            elif hasattr(value, "__dict__") and objects.is_plain(value):
                tables.append(vars(value))
    kept = [(table, _members(table)) for table in tables]
    try:
        yield
    finally:
        for table, members in kept:
            if list(map(id, _members(table))) != list(map(id, members)):
                _refill(table, members)


def _members(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _refill(table: Any, members: list[Any]) -> None:
    if isinstance(table, list):
        table[:] = members
        return
    table.clear()
    if isinstance(table, set):
        table.update(members)
        return
    for key, value in zip(members, members[len(members) // 2 :], strict=False):
        table[key] = value
