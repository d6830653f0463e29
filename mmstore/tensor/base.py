"""The few primitives of a `Tensor` on which all of its likeness to a NumPy array is built."""

from contextlib import AbstractContextManager
from typing import Any, Self

from mmstore.buffers.base import View
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, DType


class TensorBase:
    """What `Tensor` implements. It is no `abc.ABC`, which would slow down every `isinstance`."""

    __slots__ = ()

    _view: View
    _keys: tuple[Any, ...]

    @property
    def desc(self) -> Desc:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def device(self) -> str:
        raise NotImplementedError

    def numpy(self) -> Array:
        raise NotImplementedError

    def torch(self) -> Any:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def _values(self) -> Array:
        """Return the values, read-only, with no effect on the file: a view if there can be one."""
        raise NotImplementedError

    def _editing(self) -> AbstractContextManager[Array]:
        """Give an array whose changes reach this tensor by the end of the block."""
        raise NotImplementedError

    def _operand(self, value: Any) -> Any:
        """Return `value` as NumPy takes it, safe to read while this tensor is written."""
        raise NotImplementedError

    def _over(self, view: View, keys: tuple[Any, ...]) -> Self:
        """Return a tensor with these labels over what `keys` select from `view`."""
        raise NotImplementedError
