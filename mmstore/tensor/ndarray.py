"""The part of `Tensor` that behaves as a NumPy array does, by handing the work to NumPy."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mmstore.buffers.base import CPU, View
from mmstore.copy.run import on_host
from mmstore.errors import UnsupportedError
from mmstore.interop.detect import framework_view
from mmstore.interop.torch import is_torch
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, DType


class NDArray(NDArrayOperatorsMixin):
    """NumPy's attributes, methods and protocols, over the few primitives that come first here.

    It is no `abc.ABC`, since that would slow down every `isinstance` of a `Tensor`.
    """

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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        changed = inputs[:1] if method == "at" else outputs
        written = next((item for item in changed if isinstance(item, NDArray)), None)
        # The result would be a NumPy array, cut off from autograd and from a tensor's `+=`.
        if written is None and any(map(is_torch, inputs)):
            raise UnsupportedError(
                "arithmetic on a torch tensor and an mmstore Tensor would leave torch; "
                "call .torch() on the mmstore one"
            )
        with ExitStack() as stack:
            arrays = {
                id(item): stack.enter_context(item._editing())
                for item in changed
                if isinstance(item, NDArray)
            }

            def unwrap(item: Any) -> Any:
                if id(item) in arrays:
                    return arrays[id(item)]
                if isinstance(item, tuple):
                    return tuple(map(unwrap, item))
                return plain(item) if written is None else written._operand(item)

            options = {name: unwrap(item) for name, item in options.items()}
            result = getattr(ufunc, method)(*unwrap(inputs), **options)
        if not outputs:
            return result
        results = result if isinstance(result, tuple) else (result,)
        results = tuple(r if out is None else out for r, out in zip(results, outputs, strict=True))
        return results if isinstance(result, tuple) else results[0]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value in self._values()

    def __bool__(self) -> bool:
        return bool(self._values())

    def __int__(self) -> int:
        return int(self._values())

    def __index__(self) -> int:
        if self.shape:
            raise TypeError("only a 0-d integer tensor can be an index")
        return operator.index(self._values())

    def __float__(self) -> float:
        return float(self._values())

    def __complex__(self) -> complex:
        return complex(self._values())

    def __repr__(self) -> str:
        state = ", read-only" if self._view.buffer.why_read_only() else ""
        place = "" if self.device == CPU else f" on {self.device}"
        return f"<Tensor {self.desc!r}{place}{state}>"

    def _repr_html_(self) -> str:
        from mmstore.tensor.html import tensor_html

        return tensor_html(self)


def plain(value: Any) -> Any:
    """Return a tensor of mmstore or a framework as a NumPy array to read, and the rest as it is."""
    if isinstance(value, NDArray):
        return value._values()
    view = framework_view(value)
    return on_host(view).array() if view else value
