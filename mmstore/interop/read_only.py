"""A read-only flag for a torch tensor that has been handed out, which torch itself lacks."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmstore.errors import Error
from mmstore.optional import import_torch

_CAUSE = "_mmstore_read_only"
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
# In place by their names, but they leave the elements as they are.
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}
_HARMLESS |= {"squeeze_", "unsqueeze_", "t_", "transpose_"}


class ReadOnlyError(Error, ValueError):
    """No `UnsupportedError`, since after a `TypeError` torch would turn `x += 1` into `x + 1`."""


def freeze(tensor: Any, cause: str) -> None:
    """Make `tensor`, and the views that are taken of it from now on, refuse writes."""
    if type(tensor) is import_torch().Tensor:
        setattr(tensor, _CAUSE, cause)
        tensor.__class__ = _read_only_class()


def freeze_when_moved(tensor: Any, owner: object) -> None:
    """Freeze `tensor` if torch gives its storage other memory, and so lets go of `owner`."""
    storage = tensor.untyped_storage()._cdata
    weakref.finalize(owner, _freeze_if_moved, weakref.ref(tensor), storage).atexit = False


def _freeze_if_moved(reference: "weakref.ref[Any]", storage: int) -> None:
    # One that was pointed at another storage, as by `tensor.data = ...`, has left on purpose.
    if (tensor := reference()) is not None and tensor.untyped_storage()._cdata == storage:
        freeze(
            tensor,
            "torch has moved it from its file to shared memory, as it does to send a tensor to "
            "another process; send the mmstore Tensor instead, and call torch() again",
        )


def check_not_frozen(tensor: Any) -> None:
    """Raise `ReadOnlyError` if `freeze` was applied to `tensor`."""
    if cause := getattr(tensor, _CAUSE, None):
        raise ReadOnlyError(f"cannot write to this tensor: {cause}")


def _each(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _each(value) if isinstance(value, list | tuple) else (value,)


def _written(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    """Return the arguments that a call writes to, by torch's conventions."""
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
    if is_in_place or name in _ASSIGNMENTS or options.get("inplace"):
        # The functions of `torch.nn.init` pass their argument by name.
        return [*(arguments[:1] or options.values()), options.get("out")]
    return [options.get("out")]


@functools.cache
def _read_only_class() -> type:
    torch = import_torch()
    as_plain = torch._C.DisableTorchFunctionSubclass

    def plain(tensor: Any) -> Any:
        with as_plain():
            new = tensor.detach().requires_grad_(tensor.requires_grad)
            new.grad = tensor.grad if tensor.is_leaf else None
        vars(new).update({name: item for name, item in vars(tensor).items() if name != _CAUSE})
        return new

    def inherit(result: Any, frozen: dict[int, str]) -> None:
        if isinstance(result, np.ndarray):
            if isinstance(result.base, torch.Tensor):
                result.flags.writeable = False
        elif (
            type(result) is torch.Tensor
            and torch._C._has_storage(result)
            and (cause := frozen.get(result.untyped_storage()._cdata))
        ):
            freeze(result, cause)

    class ReadOnlyTensor(torch.Tensor):  # type: ignore[misc, name-defined]
        """A tensor whose writes could no longer reach its file. A copy is an ordinary tensor."""

        @classmethod
        def __torch_function__(
            cls, call: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs, name = kwargs or {}, getattr(call, "__name__", "")
            with as_plain():
                for target in _each(_written(name, args, kwargs)):
                    check_not_frozen(target)
                if name == "__set__" and call.__self__ is torch.Tensor.data:  # type: ignore[attr-defined]
                    return _repoint(*args)
                result = call(*args, **kwargs)
                frozen = {
                    tensor.untyped_storage()._cdata: cause
                    for tensor in _each([args, list(kwargs.values())])
                    if (cause := getattr(tensor, _CAUSE, None))
                }
                for item in _each([result]) if name != "tolist" else ():
                    inherit(item, frozen)
            return result

        def __copy__(self) -> Any:
            freeze(new := plain(self), getattr(self, _CAUSE))  # it shares the memory
            return new

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return copy.deepcopy(plain(self), memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return plain(self).__reduce_ex__(protocol)

        def __format__(self, spec: str) -> str:
            return format(plain(self), spec)

        def __repr__(self, **options: Any) -> Any:
            return plain(self).__repr__(**options)

    def _repoint(tensor: Any, new: Any) -> None:
        tensor.data = new
        if type(tensor) is ReadOnlyTensor and not hasattr(new, _CAUSE):  # it has other memory now
            delattr(tensor, _CAUSE)
            tensor.__class__ = torch.Tensor

    return ReadOnlyTensor
