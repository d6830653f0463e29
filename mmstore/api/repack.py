"""`repack`, `Repack` and `zeros`: tensors in another layout or dtype."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mmstore.buffers.base import CPU, Buffer
from mmstore.buffers.devices import allocate, as_device, check_kernels
from mmstore.buffers.mapped import MappedBuffer
from mmstore.contents.blocks import has_blocks
from mmstore.contents.table import Contents, Item
from mmstore.copy.host import source_bytes
from mmstore.copy.read import fetch
from mmstore.copy.run import converted, copy_with_gpu, in_shape, involves_gpu
from mmstore.errors import LayoutError, MismatchError, UnsupportedError, an
from mmstore.interop.detect import device_of
from mmstore.kernels.scaling import Scaling, as_scaling
from mmstore.layout.desc import Desc, Layout
from mmstore.layout.dtypes import Array, DType, as_dtype, is_float
from mmstore.layout.geometry import UNGROUPED, check_copy, groups_remedy, is_dense, packed
from mmstore.layout.tags import parse_tag
from mmstore.state.grouped import torch_shape, torch_shape_of
from mmstore.tensor.arrays import as_target, is_array, mark_changed, source_view
from mmstore.tensor.tensor import Tensor

_Array = TypeVar("_Array")
_Run: TypeAlias = Callable[[Array, Array], None]
_BYTE = np.dtype(np.uint8)
_UNTRACKED = (Buffer, MappedBuffer)  # host memory whose writes no store must know of


def zeros(desc: Desc, device: Any = "cpu") -> Tensor:
    """Return a new tensor in which every byte is zero, padding included.

    Args:
        desc: Its shape, dtype and layout.
        device: `"cpu"`, or a GPU such as `"cuda:0"`.

    Returns:
        A `Tensor` with memory of its own, which starts on a cache line.

    Raises:
        DeviceError: The device is absent, or has no room.

    >>> zeros(Desc((1, 3), "int8", "aB4b")).buffer.tolist()
    [0, 0, 0, 0]
    """
    _check_desc(desc)
    return Tensor(allocate(desc, as_device(device) or CPU, zeroed=True))


def repack(
    source: Any,
    layout: Layout | Desc = None,
    dtype: Any = None,
    device: Any = None,
    *,
    scale: Any = None,
    zero_point: Any = None,
) -> Tensor:
    """Return a copy of an array in another layout or dtype, or on another device.

    An argument left out keeps what `source` has, with any gaps closed. A change of layout keeps
    the shape and every bit. Casts round to nearest even; casts to integers also saturate, and turn
    NaN into 0.

    Args:
        source: A `Tensor`, or a NumPy, torch, CuPy or JAX array. torch's mkldnn tensors work too.
        layout: A oneDNN tag, strides, `"C"` for row-major, or the whole `Desc` of the result.
            One of shape `(G, O, ...)` with a grouped tag or blocks takes torch's weight of shape
            `(G * O, ...)`, and the reverse. A `scale` then broadcasts against torch's shape.
        dtype: The dtype of the result.
        device: `"cpu"`, or a GPU such as `"cuda:0"`.
        scale: A number, or an array that broadcasts against the shape. It always multiplies, so to
            quantize pass the reciprocal of torch's scale. The result does not record it.
        zero_point: The same, for the stored value that stands for zero. Floats become the integers
            `source * scale + zero_point`, and any other cast gives `(source - zero_point) * scale`.

    Returns:
        A new `Tensor`. That of a `Tensor` has its role and a copy of its attributes, and once
        saved loads as the same kind of array.

    Raises:
        LayoutError: `layout` does not fit the shape.
        MismatchError: `scale` or `zero_point` does not broadcast against the shape.
        UnsupportedError: There is no such cast, or a scale is not finite.
        CorruptError: `source` is in a store, and fails its checksum.

    >>> import numpy as np
    >>> repack(np.array([[0.5, 1.5], [300, -7]]), "ba", "uint8").buffer.tolist()
    [0, 255, 2, 0]
    """
    device = as_device(device) or device_of(source)
    view = source_view(source)
    old = view.desc
    if isinstance(layout, Desc):
        new = layout
        if dtype is not None and as_dtype(dtype) != new.dtype:
            raise MismatchError(f"dtype={dtype!r} contradicts {new}; leave it out")
    else:
        dtype = target_dtype(old.dtype, dtype, scale, zero_point)
        is_tag = isinstance(layout, str) and layout != "C"
        drops_axis = is_tag and len(parse_tag(layout).order) == len(old.shape) - 1
        shape = (drops_axis and torch_shape_of(source)) or old.shape
        new = packed(old, dtype=dtype) if layout is None else Desc(shape, dtype, layout)
    ungroups = old.shape != new.shape and torch_shape_of(source) == new.shape
    scaling = scaling_of(
        scale, zero_point, Desc(new.shape, old.dtype) if ungroups else old, new.dtype
    )
    is_cast = scaling is not None or new.dtype != old.dtype
    if is_cast and isinstance(source, Tensor) and has_blocks(old, source.attrs):
        raise UnsupportedError(
            "this tensor is quantized blocks, whose bytes are not its values. Get those with "
            "load(file, dtype=), or transfer it to an array of its `logical_shape`"
        )
    attrs = copy.deepcopy(dict(source.attrs)) if isinstance(source, Tensor) else {}
    if groups := old.shape != new.shape and torch_shape(new, {}, None) == old.shape:
        attrs[UNGROUPED], scaling = old.shape, scaling and scaling.in_groups(new.shape[0])
    elif ungroups:
        attrs.pop(UNGROUPED, None)
    check_copy(Desc(new.shape, old.dtype) if groups or ungroups else old, new)  # before any copy
    if {device, view.buffer.device} != {CPU} and (is_cast or new != packed(old)):
        check_kernels()
    if view.buffer.stored():
        fetch(Contents({"tensor": Item(view)}))  # or damage could be saved under a new checksum
    made = converted(in_shape(view, new.shape), new, device, scaling)
    kind, role = (source._kind, source.role) if isinstance(source, Tensor) else (None, None)
    return Tensor(made, kind=kind, role=role, attrs=attrs or None)


class Repack:
    """A repack that is planned once and called many times, as `plan(source, target)`.

    It casts as `repack` does. From floats to integers, the target gets
    `source * scale + zero_point`. Any other target gets `(source - zero_point) * scale`. That is
    worked out in float32, or in float64 if either dtype has values that float32 cannot hold.
    A plan is thread-safe, and can be pickled.

    Args:
        source_desc: What each source must be.
        target_desc: What each target must be, with the same shape.
        scale: A number, or an array that broadcasts against the shape, such as one of shape
            `(O, 1, 1, 1)` for each output channel. The plan keeps a copy.
        zero_point: The stored value that stands for zero: a number, or such an array.

    Raises:
        LayoutError: The shapes differ, or elements of the target share an address.
        MismatchError: `scale` or `zero_point` does not broadcast against the shape.
        UnsupportedError: There is no such cast, or a scale is not finite.

    >>> import numpy as np
    >>> quantize = Repack(Desc(3, "float32"), Desc(3, "int8"), scale=10)
    >>> quantize(np.float32([0.25, -1, 20]), np.empty(3, np.int8)).tolist()
    [2, -10, 127]
    """

    __slots__ = (
        "_run",
        "_scaling",
        "_source",
        "_source_form",
        "_target",
        "_target_form",
        "_unchecked",
    )

    def __init__(
        self,
        source_desc: Desc,
        target_desc: Desc,
        *,
        scale: Any = None,
        zero_point: Any = None,
    ) -> None:
        _check_desc(source_desc)
        _check_desc(target_desc)
        if remedy := groups_remedy(source_desc, target_desc):
            raise LayoutError(
                f"a Repack needs one shape, got {source_desc} and {target_desc}{remedy}"
            )
        self._source, self._target = source_desc, target_desc
        self._scaling = scaling_of(scale, zero_point, source_desc, target_desc.dtype)
        self._run, self._unchecked = _prepare(source_desc, target_desc, self._scaling)
        self._source_form, self._target_form = _array_form(source_desc), _array_form(target_desc)

    def __call__(self, source: Any, target: _Array) -> _Array:
        """Fill `target` from `source` and return it. The two may overlap.

        Raises:
            MismatchError: Either is not laid out as planned. Nothing has then been written.
        """
        src = _plain_bytes(source, self._source, self._source_form)
        dst = None if src is None else _plain_bytes(target, self._target, self._target_form)
        if src is not None and dst is not None:
            if isinstance(target, Tensor) and type(target._view.buffer) is MappedBuffer:
                target._view.buffer.check_writable()
                if type(source) is Tensor:
                    src = source_bytes(source._view, target._view)
            self._unchecked(src, dst)
            return target
        read, (desc, write, put, _) = source_view(source), as_target(target)
        if read.desc is not self._source and read.desc != self._source:
            raise _mismatch("source", self._source, read.desc)
        run = self._run
        if desc is not self._target:
            if desc != self._target:
                raise _mismatch("target", self._target, desc)
            if desc.blocks != self._target.blocks:  # what is padding in one is a gap in the other
                run, _ = _prepare(self._source, desc, self._scaling)
        into = write if put is None else allocate(desc)
        if type(into.buffer) is type(read.buffer) is Buffer:  # nothing to keep track of
            run(read.bytes(), into.bytes())
        elif involves_gpu(read, into):
            check_kernels()
            copy_with_gpu([(read, into)], self._scaling)
        else:
            data = source_bytes(read, into)
            with into.writing(whole=True):
                run(data, into.bytes())
        if put:
            put(into)
        mark_changed(target)
        return target

    def reverse(self) -> "Repack":
        """Return the plan from the target back to the source, which undoes the scaling.

        Raises:
            UnsupportedError: A scale is 0.

        >>> import numpy as np
        >>> quantize = Repack(Desc(2), Desc(2, "uint8"), scale=4, zero_point=128)
        >>> quantize.reverse()(np.uint8([128, 130]), np.empty(2, np.float32)).tolist()
        [0.0, 0.5]
        """
        if self._scaling is None:
            return Repack(self._target, self._source)
        scale, zero_point = self._scaling.inverse(self._source.dtype, self._target.dtype)
        return Repack(self._target, self._source, scale=scale, zero_point=zero_point)

    def _options(self) -> dict[str, Any]:
        if self._scaling is None:
            return {}
        scale, zero_point = np.moveaxis(self._scaling.pairs, -1, 0)
        options = (
            {"scale": scale, "zero_point": zero_point} if zero_point.any() else {"scale": scale}
        )
        return {name: each.item() if each.size == 1 else each for name, each in options.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Repack, **self._options()), (self._source, self._target)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"Repack({self._source!r}, {self._target!r}{options})"


def scaling_of(scale: Any, zero_point: Any, source: Desc, target: DType) -> Scaling | None:
    """Check a user's `scale` and `zero_point`, which may be arrays of any framework and device."""
    if scale is None and zero_point is None:
        return None
    on_host = [
        repack(value, "C", device=CPU).numpy() if is_array(value) else value
        for value in (scale, zero_point)
    ]
    return as_scaling(on_host[0], on_host[1], source.shape, source.dtype, target)


def target_dtype(source: DType, dtype: Any, *factors: Any) -> DType:
    """Return `dtype`, which defaults to the source's unless that would truncate scaled values."""
    if dtype is not None:
        return as_dtype(dtype)
    if not is_float(source) and source.kind != "c" and any(f is not None for f in factors):
        raise UnsupportedError(
            f"scaling {source} needs a `dtype` for the result, such as dtype='float32'"
        )
    return source


def _prepare(source: Desc, target: Desc, scaling: Scaling | None) -> tuple[_Run, _Run]:
    """Return the repack of any two buffers, and that of two from `_plain_bytes`."""
    from mmstore.kernels.cpu import executor  # a fifth of mmstore's import time

    unchecked = executor.prepare_unchecked(source, target, scaling)
    return executor.checked(unchecked, source, target), unchecked


def _array_form(desc: Desc) -> object:
    """Return the shape, strides and dtype of a NumPy array without gaps that `desc` describes."""
    if desc.blocks or not is_dense(desc):
        return None
    return desc.shape, tuple([step * desc.dtype.itemsize for step in desc.strides]), desc.dtype


def _plain_bytes(value: Any, desc: Desc, form: object) -> Array | None:
    """Return the bytes of `value`, if a glance shows that it is in `desc` and in no store.

    Describing an array in full would take longer than repacking a small one.
    """
    if type(value) is Tensor:
        own, buffer, offset = value._view
        if own is desc and type(buffer) in _UNTRACKED and not value._keys:
            data: Array = buffer._data
            if offset or len(data) > desc.nbytes:
                data = data[offset : offset + desc.nbytes]
            return data if len(data) == desc.nbytes else None
    elif type(value) is np.ndarray and (value.shape, value.strides, value.dtype) == form:
        return value.ravel("K").view(_BYTE)
    return None


def _check_desc(desc: object) -> None:
    if not isinstance(desc, Desc):
        raise UnsupportedError(
            f"expected a Desc, got {an(type(desc).__name__)}; "
            "pass mmstore.Desc(shape, dtype, layout), or a Tensor's `desc`"
        )


def _mismatch(role: str, planned: Desc, given: Desc) -> MismatchError:
    return MismatchError(
        f"this plan's {role} is {planned}, but it was given {given}; "
        "plan another Repack, or use mmstore.transfer, which takes any layouts"
    )
