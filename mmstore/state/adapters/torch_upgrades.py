"""Sources whose keys or shapes differ from a module's, and that `load_state_dict` takes even so."""

import functools
from collections.abc import Container
from typing import Any

import msgspec
import numpy as np

from mmstore.contents.quantized import is_subclass
from mmstore.contents.tree import (
    ABSENT,
    CONTAINERS,
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    children,
    contains,
    decode,
    is_tensor,
    is_unknown,
    parts,
)
from mmstore.interop.torch import is_meta, is_ordinary_torch, is_torch
from mmstore.optional import import_torch
from mmstore.state.adapters import bitsandbytes, objects, torch_hooks, torch_subclass
from mmstore.state.adapters.torch_config import join, unwrapped
from mmstore.state.adapters.torch_rehearsal import (
    Failure,
    Outcome,
    misshapen_key,
    rehearse,
    tensor_of,
)
from mmstore.state.adapters.torch_subclass import Blank, is_wrapper
from mmstore.state.protocol import Descs, Replaceable, tensor_key
from mmstore.system.mmap import is_read_only
from mmstore.tensor.arrays import source_view

_COUNTER = "num_batches_tracked"


class Upgrades:
    """Changes `tree`, the state dict of `modules`, so that it matches what torch would accept.

    A saved entry that has no array of its shape is `given` to `load_state_dict` as it is, and a key
    that the module's code supplies leaves the tree. Keys that are `settled` are not looked at.
    What torch would refuse stays in the tree as a difference, or is in `unexpected` or `problems`.
    """

    def __init__(
        self,
        modules: dict[str, Any],
        tree: dict[str, Any],
        saved: Node,
        descs: Descs,
        settled: Container[str],
    ) -> None:
        self.saved = saved
        self.given: set[str] = set()
        self.supplied: set[str] = set()
        self.unexpected: list[str] = []
        self.problems: list[tuple[str, str]] = []
        self.cause: Exception | None = None  # of one of the problems
        self.written: list[Any] = []  # tensors of the module that only `load_state_dict` fills
        self._modules, self._tree, self._descs = modules, tree, descs
        self._lacking: list[str] = []
        self._assigned: dict[str, Any] = {}
        self._listed = listed = parts(saved)
        if not isinstance(saved, MappingNode) or is_unknown(saved):
            return
        self._metadata = saved.metadata
        if not listed.keys() >= tree.keys():
            self._supply_counters(saved)
        odd = [key for key in tree.keys() ^ listed.keys() if listed.get(key) is not ABSENT]
        odd += self._misfits()
        if odd := [key for key in odd if isinstance(key, str) and key not in settled]:
            self._mend(set(odd), settled)

    def _supply_counters(self, saved: MappingNode) -> None:
        """Do as batch normalization's loader does, which is too common to be rehearsed."""
        norm = import_torch().nn.modules.batchnorm._NormBase
        loader = "torch.nn.modules.batchnorm"
        versions, zeros = parts(saved.metadata), list[tuple[Node, Node]]()
        for path, module in self._modules.items():
            key = join(unwrapped(path), _COUNTER)
            if not isinstance(module, norm) or key in self._listed or key not in self._tree:
                continue
            version = parts(versions.get(path)).get("version")
            is_old = not isinstance(version, int) or version < 2
            if is_old and module.track_running_stats and loader in torch_hooks.homes(module):
                if is_meta(self._tree[key]):
                    zeros.append((key, 0))
                else:
                    del self._tree[key]
        self.saved = msgspec.structs.replace(saved, items=[*saved.items, *zeros])
        self._listed = parts(self.saved)

    def _misfits(self) -> list[str]:
        listed, table = self._listed, self._descs.items
        descs, rows, torch = table.descs, table.rows, import_torch()
        plain = (torch.Tensor, torch.nn.Parameter)
        pairs = [(key, value, listed[key]) for key, value in self._tree.items() if key in listed]
        # The first test settles nearly every entry, and calls nothing.
        return [
            key
            for key, value, node in pairs
            if type(node) is not TensorRef
            or type(value) not in plain
            or descs[rows[node.name]].shape != value.shape
            if not self._fits(value, node) and not self._would_break(key, value, node)
        ]

    def _would_break(self, key: str, value: Any, node: Node) -> bool:
        """torch's quantized layers take weights of any shape, and keep their own sizes."""
        module = self._modules.get(key.rpartition(".")[0])
        return torch_hooks.is_quantized_layer(module) and not self._fits(value, node, any_form=True)

    def _fits(self, value: Any, node: Node, *, any_form: bool = False) -> bool:
        """Return whether each saved tensor has an array of its shape and form to go to."""
        if node is ABSENT or isinstance(value, Replaceable) or is_unknown(node):
            return True
        if is_wrapper(value) or is_subclass(node):
            return is_wrapper(value) and is_subclass(node)
        if isinstance(value, CONTAINERS) and isinstance(node, SequenceNode | MappingNode):
            ours, theirs = dict(children(value)), parts(node)
            if ours.keys() == theirs.keys():
                return all(self._fits(ours[key], theirs[key], any_form=any_form) for key in ours)
        if not (is_torch(value) or isinstance(value, np.ndarray)):
            is_whole = isinstance(value, import_torch().ScriptObject)
            return is_whole or not (contains(node, is_tensor) or objects.holds_array(value))
        is_quantized = isinstance(node, MappingNode) and node.type.startswith("torch.quantized")
        if not any_form and is_quantized != (
            type(value) is import_torch().Tensor and value.is_quantized
        ):
            return False
        if isinstance(node, TensorRef):
            return self._descs(node.name).shape == tuple(value.shape)
        shape = parts(node).get("shape")  # of a sparse or a quantized tensor
        return isinstance(shape, SequenceNode) and shape.items == list(value.shape)

    def _mend(self, odd: set[str], settled: Container[str]) -> None:
        tree, listed = self._tree, self._listed
        for key in [key for key in odd if self._is_assignable(key)]:
            odd.remove(key)
            self._assigned[key] = tree[key]
            tree[key] = Blank(self._blank.packages, self._descs.device)
        scope = self._scope(odd)
        entries = {
            key: node
            for key, node in listed.items()
            if isinstance(key, str) and key.startswith(scope) and node is not ABSENT
            if key not in settled and key not in self._assigned
        }
        if scope and torch_hooks.can_rehearse(self._modules, scope):
            metadata = decode(self._metadata)
            packages = self._blank.packages
            outcome = rehearse(self._modules, scope, entries, metadata, self._descs, packages)
            tried = {key for key in odd if key.startswith(scope)}
            if isinstance(outcome, Failure):
                self._blame(outcome, tried)
            elif outcome:
                self._follow(outcome, tried, settled)
        for key in sorted(odd - self.given - self.supplied):
            if key not in listed and isinstance(tree[key], Replaceable):
                self._lack(key)
            elif is_subclass(listed.get(key)) and key in tree:
                self.problems.append((key, torch_subclass.unfit(listed[key], self._blank)))
                del tree[key]  # or it would count as missing too
            elif key not in tree and (weight := bitsandbytes.unscaled(key, tree)):
                self.problems.append((weight, "holds 8-bit codes. Quantize the target alike"))

    @functools.cached_property
    def _blank(self) -> Blank:
        kinds = {type(value) for value in self._tree.values() if is_wrapper(value)}
        return Blank(torch_subclass.packages_of(kinds))

    def _is_assignable(self, key: str) -> bool:
        """Return whether a saved wrapper is to take the place of an ordinary meta tensor."""
        value = self._tree.get(key)
        return is_subclass(self._listed.get(key)) and is_ordinary_torch(value) and is_meta(value)

    def _scope(self, odd: set[str]) -> tuple[str, ...]:
        """Return the prefix of each module that may accept one of the `odd` keys."""
        owners = {key[: end + 1] for key in odd for end, dot in enumerate(key) if dot == "."}
        owners |= {""} if odd else set()
        # torch's own loader takes one element for a scalar, and asks `copy_` about a wrapper.
        tolerant = {key[: key.rfind(".") + 1] for key in odd if self._may_copy(key)}
        return tuple(
            prefix
            for path, module in self._modules.items()
            if (prefix := join(unwrapped(path), "")) in owners
            if prefix in tolerant or torch_hooks.may_upgrade(module, is_root=not path)
        )

    def _may_copy(self, key: str) -> bool:
        value: Any = self._tree.get(key)
        node = self._listed.get(key)
        if not isinstance(node, TensorRef):
            return is_subclass(node) and is_torch(value)
        return is_wrapper(value) or (
            is_torch(value) and (value.shape, self._descs(node.name).shape) == ((), (1,))
        )

    def _blame(self, failure: Failure, odd: set[str]) -> None:
        """Report the error under one of the `odd` keys, if possible one that its module has."""
        self.cause, prefix = failure
        key = min(odd, key=lambda k: (not k.startswith(prefix), k not in self._tree, k))
        where = repr(prefix[:-1]) if prefix else "the module"
        error = f"{type(self.cause).__name__}: {self.cause!s:.400}".removesuffix(": ")
        self.problems.append(
            (key, f"in a dry run, a load hook or loader of {where} raised {error}")
        )

    def _follow(self, outcome: Outcome, odd: set[str], settled: Container[str]) -> None:
        tree, listed = self._tree, self._listed
        misshapen = odd.intersection(map(misshapen_key, outcome.errors), tree, listed)
        problems = [line for line in outcome.errors if misshapen_key(line) not in misshapen]
        # What is still on the meta device afterwards has not been loaded, whatever the code says.
        hollow = {key for key in odd if is_meta(tree.get(key)) and key not in outcome.written}
        missing = {key for key in outcome.missing if key not in settled and key not in listed}
        missing |= hollow - listed.keys()
        if odd <= missing | outcome.unexpected | misshapen and not problems:
            return  # the plain differences say it best
        if any(line.startswith("While ") for line in problems):  # `copy_` has refused
            return
        for line in problems:
            named = [key for key in sorted(odd) if f'"{key}"' in line]
            for key in filter(None, named or [misshapen_key(line) or min(odd)]):
                self.problems.append((key, f"is refused by the module's loader: {line:.400}"))
        self.given = (odd & listed.keys()) - misshapen
        self.supplied = odd - listed.keys() - missing
        self.unexpected = sorted(outcome.unexpected - (listed.keys() - odd))
        changed = self.given | self.supplied
        self.written = [tree[key] for key in changed & outcome.written if is_torch(tree.get(key))]
        for key in self.supplied:
            del tree[key]
        for key in listed:
            if key in self.given:
                tree[key] = self._taker(listed[key])
        for key in missing - tree.keys() - self._assigned.keys():
            self._lack(key)

    def _taker(self, node: Node) -> Any:
        return self._blank if is_subclass(node) else Replaceable(None)

    def _lack(self, key: str) -> None:
        """Have a key reported as missing, which takes an array."""
        self._tree[key] = np.empty(0)
        self._lacking.append(key)

    def prepare(self, state: dict[str, Any]) -> None:
        """Get the module and its filled `state` ready for `load_state_dict`."""
        for key in self._lacking:
            del state[key]
        if self._assigned:
            self._assign(state)
        for key in self.given:
            state[key] = self.for_torch(state[key], self._listed[key])
        for tensor in self.written:
            if tensor.is_meta:  # to which torch copies nothing
                torch_subclass.give_memory(tensor, self._descs.device)

    def _assign(self, state: dict[str, Any]) -> None:
        """Do as `load_state_dict(assign=True)`, and keep the ties that the source has too."""
        torch, by_key, by_tie = import_torch(), {}, {}
        distinct: dict[object, Any] = {}
        for key, old in self._assigned.items():
            tensor = state.pop(key)
            tensor._is_param = isinstance(old, torch.nn.Parameter)
            same = id(old), *map(tensor_key, torch_subclass.leaves(tensor))
            by_key[key] = by_tie[id(old)] = distinct.setdefault(same, tensor)
        for path, module in self._modules.items():
            for name, old in [*module._parameters.items(), *module._buffers.items()]:
                key = join(unwrapped(path), name)
                # An output layer is often quantized, and the embedding that it was tied to not.
                if id(old) in by_tie and (key in by_key or key not in self._listed):
                    setattr(module, name, by_key.get(key, by_tie[id(old)]))
                    state.pop(key, None)

    def for_torch(self, value: Any, node: Node) -> Any:
        """Return a new entry as `torch.load` would give it: torch's, and free to be written."""
        if isinstance(node, TensorRef) and not is_torch(value) and not self._has_torch_kinds:
            return tensor_of(source_view(value))
        return _writable(value)

    @functools.cached_property
    def _has_torch_kinds(self) -> bool:
        """Whether the source tells torch's tensors from NumPy's arrays."""
        table = self._descs.items
        names = [node.name for node in self._listed.values() if isinstance(node, TensorRef)]
        return any(table.kinds[table.rows[name]] not in (None, "jax") for name in names)


def _writable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_writable, value))
    if type(value) is dict:
        return {key: _writable(part) for key, part in value.items()}
    is_mapped = is_ordinary_torch(value) and value.is_cpu and is_read_only(value.data_ptr())
    return value.detach().clone() if is_mapped else value
