"""The part of `Tensor` that behaves as a NumPy array does, by handing the work to NumPy."""

import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mmstore.buffers.base import CPU
from mmstore.copy.run import on_host
from mmstore.errors import Error, LayoutError, UnsupportedError
from mmstore.interop.detect import framework_view, is_cupy, is_jax
from mmstore.interop.torch import is_torch
from mmstore.layout.desc import Shape
from mmstore.layout.dtypes import Array
from mmstore.tensor.base import TensorBase
from mmstore.tensor.collate import register_collate
from mmstore.tensor.elements import is_array_view
from mmstore.tensor.functions import (
    call_function,
    call_method,
    is_inert,
    lends_freely,
    stand_in,
    values_for,
)
from mmstore.tensor.text import values_text


def _method(name: str) -> Callable[..., Any]:
    """Return the method of `np.ndarray` that has this name, for tensors."""
    original = getattr(np.ndarray, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return call_method(original, args, kwargs)

    method.__name__, method.__qualname__ = name, f"Tensor.{name}"
    method.__doc__ = f"As `numpy.ndarray.{name}`."
    return method


def _operator(name: str) -> Callable[[Any, Any], Any]:
    """Return a binary operator that, unlike the mixin's, yields to a sparse matrix as arrays do."""
    apply, through_ufunc = getattr(operator, name), getattr(NDArrayOperatorsMixin, name)

    def method(self: TensorBase, other: Any) -> Any:
        if is_torch(other) or is_cupy(other) or is_jax(other):
            return through_ufunc(self, other)
        values = values_for(self, inert=is_inert(other))
        if isinstance(other, np.ndarray):  # Python would ask a subclass first, as not for a memmap
            return getattr(values, name)(other)
        return apply(values, other)

    return method


class NDArray(TensorBase, NDArrayOperatorsMixin):
    """NumPy's attributes, methods and protocols."""

    __slots__ = ()

    __add__ = _operator("__add__")
    __sub__ = _operator("__sub__")
    __mul__ = _operator("__mul__")
    __matmul__ = _operator("__matmul__")
    __truediv__ = _operator("__truediv__")
    __floordiv__ = _operator("__floordiv__")
    __mod__ = _operator("__mod__")
    __pow__ = _operator("__pow__")
    __lshift__ = _operator("__lshift__")
    __rshift__ = _operator("__rshift__")
    __and__ = _operator("__and__")
    __or__ = _operator("__or__")
    __xor__ = _operator("__xor__")
    __lt__ = _operator("__lt__")
    __le__ = _operator("__le__")
    __eq__ = _operator("__eq__")
    __ne__ = _operator("__ne__")
    __gt__ = _operator("__gt__")
    __ge__ = _operator("__ge__")

    def __rmul__(self, other: Any) -> Any:
        if isinstance(other, np.matrix):  # whose product is for arrays alone
            return other * np.asarray(self)
        return super().__rmul__(other)

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argpartition = _method("argpartition")
    argsort = _method("argsort")
    astype = _method("astype")
    byteswap = _method("byteswap")
    choose = _method("choose")
    clip = _method("clip")
    compress = _method("compress")
    conj = _method("conj")
    conjugate = _method("conjugate")
    copy = _method("copy")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    dump = _method("dump")
    dumps = _method("dumps")
    fill = _method("fill")
    flatten = _method("flatten")
    getfield = _method("getfield")
    item = _method("item")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    partition = _method("partition")
    prod = _method("prod")
    put = _method("put")
    ravel = _method("ravel")
    repeat = _method("repeat")
    reshape = _method("reshape")
    round = _method("round")
    searchsorted = _method("searchsorted")
    setfield = _method("setfield")
    sort = _method("sort")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    tobytes = _method("tobytes")
    tofile = _method("tofile")
    tolist = _method("tolist")
    trace = _method("trace")
    transpose = _method("transpose")
    var = _method("var")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all elements. `desc.nbytes` counts gaps and padding too."""
        return self.size * self.itemsize

    @property
    def strides(self) -> Shape:
        """The step along each axis in bytes. `desc.strides` has them in elements."""
        if self._view.desc.blocks:
            raise AttributeError(f"{self._view.desc} is blocked, so it has no strides; see `desc`")
        return tuple([stride * self.itemsize for stride in self.desc.strides])

    @property
    def flags(self) -> "Flags":
        """As `numpy.ndarray.flags`, but they cannot be set."""
        return Flags(self)

    @property
    def data(self) -> memoryview:
        """The memory, for what takes a buffer. It is read-only in a store."""
        if not is_array_view(self._view):
            raise AttributeError(f"{self.desc} is blocked or on a GPU; see `buffer` or `tobytes`")
        return np.asarray(self).data

    @property
    def ctypes(self) -> Any:
        """As `numpy.ndarray.ctypes`. In a writable store, take it from `numpy()`."""
        if not lends_freely(self):
            raise AttributeError("this tensor cannot give out a bare address; use numpy().ctypes")
        return self.numpy().ctypes

    @property
    def T(self) -> Any:
        """A view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        return call_method(np.matrix_transpose, (self,), {})

    @property
    def real(self) -> Any:
        """A view of the real parts."""
        return call_method(np.real, (self,), {}) if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self._set("real", value)

    @property
    def imag(self) -> Any:
        """A view of the imaginary parts, or read-only zeros for a real dtype."""
        return call_method(np.imag, (self,), {}) if self.dtype.kind == "c" else stand_in(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        self._set("imag", value)

    @property
    def flat(self) -> Any:
        """The elements in row-major order, to iterate over, index or assign to."""
        return self.numpy().flat if lends_freely(self) else Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self._set("flat", value)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.view`. Given a class of arrays, it is a view of `np.asarray(self)`."""
        for given in (*args, *kwargs.values()):
            if isinstance(given, type) and issubclass(given, np.ndarray):
                return np.asarray(self).view(*args, **kwargs)
        view = call_method(np.ndarray.view, (self, *args), kwargs)
        if isinstance(view, np.ndarray) and lends_freely(self):  # of records or dates: no `Desc`
            return self.numpy().view(*args, **kwargs)
        return view

    def to_numpy(self) -> Array:
        """Return `np.asarray(self)`. Without this, matplotlib takes a matrix for a list of rows."""
        return np.asarray(self)

    def __dask_tokenize__(self) -> Any:
        """Name the values, as Dask does for a memmap, so that no result outlives a write."""
        return sys.modules["dask.base"].tokenize(self._values())

    def _set(self, name: str, value: Any) -> None:
        with self._editing() as array:
            setattr(array, name, self._operand(value))

    def __array_function__(
        self, function: Any, types: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return call_function(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        changed = inputs[:1] if method == "at" else outputs
        written = next((item for item in changed if isinstance(item, TensorBase)), None)
        # The result would be a NumPy array, cut off from autograd and from a tensor's `+=`.
        if written is None and any(map(is_torch, inputs)):
            raise UnsupportedError(
                "arithmetic on a torch tensor and an mmstore Tensor would leave torch; "
                "call .torch() on the mmstore one"
            )
        is_mean = written is not None and method == "reduce" and _is_summing_for_mean()
        if written is not None and is_mean and not is_array_view(written._view):
            raise LayoutError(
                f"an array's mean, var and std cannot write to {written.desc}, which is blocked or "
                "on a GPU; call the function, as in np.mean(array, axis, out=tensor)"
            )
        with ExitStack() as stack:
            arrays = {
                id(item): stack.enter_context(item._editing())
                for item in changed
                if isinstance(item, TensorBase)
            }

            inert = all(map(is_inert, (*inputs, *options.values())))

            def unwrap(item: Any) -> Any:
                if id(item) in arrays:
                    return arrays[id(item)]
                if isinstance(item, TensorBase):
                    item = values_for(item, inert=inert)
                return plain(item) if written is None else written._operand(item)

            def unwrap_all(item: Any) -> Any:
                return tuple(map(unwrap, item)) if isinstance(item, tuple) else unwrap(item)

            options = {name: unwrap_all(item) for name, item in options.items()}
            result = getattr(ufunc, method)(*map(unwrap_all, inputs), **options)
        if written is not None and is_mean:
            return written.numpy()
        if not outputs:
            return result
        results = result if isinstance(result, tuple) else (result,)
        results = tuple(r if out is None else out for r, out in zip(results, outputs, strict=True))
        return results if isinstance(result, tuple) else results[0]

    def __len__(self) -> int:
        register_collate(type(self))  # a `DataLoader` asks, and torch may be newer than the tensor
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self | Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value in values_for(self, inert=is_inert(value))

    def __bool__(self) -> bool:
        return bool(self._values())

    def __bytes__(self) -> bytes:
        return self._values().tobytes()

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
        head = f"<Tensor {self.desc!r}{place}{state}>"
        try:
            text = values_text(self)
        except (Error, OSError) as error:  # the description still helps
            text = f"(no values: {error})"
        return head if text is None else f"{head}\n{text}"

    def __str__(self) -> str:
        return values_text(self) or repr(self)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.shape else format(self._values(), spec)

    def _repr_html_(self) -> str:
        from mmstore.tensor.html import tensor_html

        return tensor_html(self)


class Flags:
    """The flags of a tensor. One that no array can share is neither contiguous nor aligned."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: TensorBase) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> bool:
        if name.startswith("_") or not hasattr(np.empty(0).flags, name):
            raise AttributeError(f"a tensor has no flag {name!r}")
        return self[name.upper()]

    def __getitem__(self, name: str) -> bool:
        view = self._tensor._view
        if name in ("W", "WRITEABLE"):
            return not view.buffer.why_read_only()
        if not is_array_view(view):
            return False
        flags: Any = view.array().flags
        needs_writable = name in ("B", "BEHAVED", "CA", "CARRAY", "FA", "FARRAY")
        return bool(flags[name]) and (self["W"] or not needs_writable)

    def __repr__(self) -> str:
        names = "C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA", "WRITEABLE", "ALIGNED"
        return "".join(f"  {name} : {self[name]}\n" for name in names)


class Flat(NDArrayOperatorsMixin):
    """`numpy.flatiter` for a tensor whose writes have to be announced or converted."""

    __slots__ = ("_tensor", "index")

    def __init__(self, tensor: NDArray) -> None:
        self._tensor = tensor
        self.index = 0

    def __len__(self) -> int:
        return self._tensor.size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __getitem__(self, key: Any) -> Any:
        if place := self._place(key):
            return self._tensor[place]
        return self._tensor._values().flat[plain(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if place := self._place(key):  # spares a store from hashing the whole tensor again
            self._tensor[place] = value
        else:
            with self._tensor._editing() as array:
                array.flat[plain(key)] = self._tensor._operand(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(np.asarray(self._tensor).flat, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" or any(isinstance(out, Flat) for out in options.get("out", ())):
            return NotImplemented  # as for NumPy's own, which is no array to write to
        arrays = [item.copy() if isinstance(item, Flat) else item for item in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def copy(self) -> Any:
        """Return the elements as a new vector."""
        return self._tensor.flatten()

    def _place(self, key: Any) -> tuple[Any, ...]:
        if type(key) is not int or not -len(self) <= key < len(self):
            return ()
        return np.unravel_index(key % len(self), self._tensor.shape)


def _is_summing_for_mean() -> bool:
    """Return whether the calling `__array_ufunc__` serves an array's `mean`, `var` or `std`.

    Those sum into their `out`, and then divide in place only if the sum came back as an `ndarray`.
    They offer no protocol to take over, so they are known by their frames.
    """
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_code.co_name not in ("_mean", "_var"):
        return False
    return bool(caller.f_globals.get("__name__", "").startswith("numpy."))


def plain(value: Any) -> Any:
    """Return a tensor of mmstore or a framework as a NumPy array to read, and the rest as it is."""
    if isinstance(value, NDArray):
        return value._values()
    view = framework_view(value)
    return on_host(view).array() if view else value
