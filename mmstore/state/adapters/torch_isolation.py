"""Running a module's own code so that it leaves no trace, in the module or in other tensors."""

import collections
import functools
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from mmstore.interop.torch import is_torch
from mmstore.optional import import_torch
from mmstore.state.adapters import objects, torch_subclass

_MUTABLE = (dict, list, set, collections.deque)
# Of containers in an attribute. Deeper ones would be a data set, which is slow to walk.
_DEPTH = 4
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__"}


class WriteGuard:
    """Sees each operator of this thread, and lets it write only to the tensors of the trial.

    Those are the ones it adopts, and all that are made meanwhile. A *blank* tensor has zeros in
    place of its values, or was computed from one that has.
    """

    def __init__(self) -> None:
        self.has_used_blank = False
        self.has_decided_by_blank = False
        self._is_blank: dict[int, bool] = {}  # for each storage of the trial

    def adopt(self, tensor: Any, *, is_blank: bool = False) -> Any:
        """Let `tensor` be written to, and return it."""
        self._is_blank.update(dict.fromkeys(_storages(tensor), is_blank))
        return tensor

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Give the context in which this is in force."""
        with _mode_class()(self._dispatch), _export_mode_class()(self._note_export):
            yield

    def _note_export(self, tensor: Any) -> None:
        self.has_decided_by_blank |= any(map(self._is_blank.get, _storages(tensor)))

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch, positional, named, written = import_torch(), list(args), dict(kwargs), []
        for at, argument in enumerate(op._schema.arguments):
            box: Any = positional if at < len(args) else named
            key = at if at < len(args) else argument.name
            if (
                argument.alias_info
                and argument.alias_info.is_write
                and (at < len(args) or key in named)
            ):
                box[key] = self._writable(box[key])
                written.append(box[key])
        inputs = _storages([positional, list(named.values())])
        is_blank = any(map(self._is_blank.get, inputs))
        if is_blank and op is not torch.ops.aten.copy_.default:
            self.has_used_blank = True
            decides = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            self.has_decided_by_blank |= not decides.isdisjoint(op.tags)
        result = op(*positional, **named)
        # What `torch.tensor` has just made comes through `lift_fresh`, as its own input.
        views = set() if op is torch.ops.aten.lift_fresh.default else inputs
        new = (_storages(result) - views) | _storages(written)
        self._is_blank.update(dict.fromkeys(new, is_blank))
        return result

    def _writable(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._writable, value))
        if _storages(value) <= self._is_blank.keys():
            return value
        return torch_subclass.remade(value, import_torch().Tensor.clone)


def _storages(value: Any) -> set[int]:
    if isinstance(value, list | tuple):
        return {storage for part in value for storage in _storages(part)}
    if not is_torch(value) or import_torch().nn.parameter.is_lazy(value):
        return set()
    if torch_subclass.is_wrapper(value):
        return _storages(torch_subclass.leaves(value))
    try:
        # An empty tensor has no address, and can still be resized.
        return {(storage := value.untyped_storage()).data_ptr() or storage._cdata}
    except RuntimeError:  # such as a sparse one
        return {id(value)}


@functools.cache
def _mode_class() -> Any:
    base: Any = import_torch().utils._python_dispatch.TorchDispatchMode

    class Mode(base):  # type: ignore[misc]
        def __init__(self, dispatch: Any) -> None:
            super().__init__()
            self._dispatch = dispatch

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch would import its compiler, which takes seconds

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._dispatch(op, args, kwargs or {})

    return Mode


@functools.cache
def _export_mode_class() -> Any:
    """Return a mode that sees values leave torch, which they do through no operator."""
    base: Any = import_torch().overrides.TorchFunctionMode

    class Mode(base):  # type: ignore[misc]
        def __init__(self, note: Any) -> None:
            super().__init__()
            self._note = note

        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(call, "__name__", None) in _EXPORTS:
                self._note(args[0])
            return call(*args, **(kwargs or {}))

    return Mode


@contextmanager
def restoring(modules: dict[str, Any], active: Container[int]) -> Iterator[None]:
    """Undo what changes in the modules' attributes, and inside those of the `active`."""
    tables: dict[int, Any] = {}
    for module in modules.values():
        own, hooks = vars(module), module._load_state_dict_post_hooks
        tables |= {id(own): own, id(hooks): hooks}
        if id(module) in active:
            level = [vars(v) if _is_plain_object(v) else v for v in own.values()]
            for _ in range(_DEPTH):
                found = {id(v): v for v in level if isinstance(v, (*_MUTABLE, tuple))}
                level = [
                    part for at in found.keys() - tables.keys() for part in _members(found[at])
                ]
                tables |= found
    kept = [(table, _members(table)) for table in tables.values()]
    kinds = [(module, type(module)) for module in modules.values()]
    try:
        yield
    finally:
        for table, members in kept:
            if isinstance(table, _MUTABLE) and [*map(id, _members(table))] != [*map(id, members)]:
                _refill(table, members)
        for module, kind in kinds:
            if type(module) is not kind:  # as a parametrization leaves it
                module.__class__ = kind


def _is_plain_object(value: Any) -> bool:
    return (
        hasattr(value, "__dict__") and not isinstance(value, _MUTABLE) and objects.is_plain(value)
    )


def _members(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _refill(table: Any, members: list[Any]) -> None:
    table.clear()
    if isinstance(table, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            table[key] = value
    else:
        (table.update if isinstance(table, set) else table.extend)(members)
