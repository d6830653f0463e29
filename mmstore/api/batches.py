"""`batches`: mini-batches gathered from tensors, and repacked on the way."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from mmstore.api.repack import scaling_of, target_dtype
from mmstore.buffers.base import CPU, View
from mmstore.buffers.devices import as_device, check_kernels
from mmstore.copy.minibatch import host_gatherer
from mmstore.copy.run import converted
from mmstore.errors import LayoutError, MismatchError, UnsupportedError
from mmstore.interop.detect import device_of
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc, Layout
from mmstore.layout.dtypes import Array, native_order
from mmstore.layout.geometry import check_copy, packed
from mmstore.tensor.arrays import source_view
from mmstore.tensor.tensor import Tensor

_FACTORS = ("scale", "zero_point")
_Take: TypeAlias = Callable[[Array], View]


class _Options(TypedDict, total=False):
    shuffle: bool
    seed: Any
    axis: int
    layout: Layout | Sequence[Layout]
    dtype: Any
    device: Any
    scale: Any
    zero_point: Any


@overload
def batches(tensor: Any, /, *, size: int, **options: Unpack[_Options]) -> Iterator[Tensor]: ...
@overload
def batches(
    first: Any, second: Any, /, *more: Any, size: int, **options: Unpack[_Options]
) -> Iterator[tuple[Tensor, ...]]: ...
def batches(
    *tensors: Any,
    size: int,
    shuffle: bool = False,
    seed: Any = None,
    axis: int = 0,
    layout: Any = None,
    dtype: Any = None,
    device: Any = None,
    scale: Any = None,
    zero_point: Any = None,
) -> Iterator[Any]:
    """Return one pass over `tensors` in mini-batches, repacked as they are gathered.

    `layout`, `dtype`, `scale` and `zero_point` each take a tuple or a list with an entry, or
    `None`, for each tensor. A single value applies to the first tensor only, so that labels stay
    as they are. For `layout`, a tuple of integers is a single value: strides.

    Args:
        *tensors: `Tensor`s or arrays of any framework, equally long along `axis`.
        size: The length of a batch. The last may be shorter.
        shuffle: Whether to take all tensors in one random order.
        seed: What `numpy.random.default_rng` takes, for that order.
        axis: The axis to take batches along.
        layout: The layout of the batches, as in `repack`. It never changes the shape, so give
            images of shape (N, H, W, C) as `images.transpose(0, 3, 1, 2)`.
        dtype: Their dtype.
        device: Where all of them go. Batches from the host to a GPU are read one step ahead.
        scale: As in `Repack`: a number, or an array that broadcasts against the tensor. Its length
            along `axis` is 1, and that axis may be left out only if it is the first.
        zero_point: The same. Images become `(pixels - zero_point) * scale`.

    Returns:
        An iterator. Each step is a `Tensor` with memory of its own, or a tuple of them if there
        are several `tensors`. Call its `torch()` or `numpy()`, which copy nothing.

    Raises:
        MismatchError: The lengths differ, or an option does not fit the tensors.
        LayoutError: There is no such axis, or a layout does not fit.

    >>> images, labels = np.arange(6, dtype=np.uint8).reshape(3, 2), np.array([7, 8, 9])
    >>> for x, y in batches(images, labels, size=2, dtype="float32"):
    ...     print(x.numpy().tolist(), y.numpy().tolist())
    [[0.0, 1.0], [2.0, 3.0]] [7, 8]
    [[4.0, 5.0]] [9]
    """
    device = as_device(device)
    if not tensors:
        raise UnsupportedError("batches needs at least one tensor")
    size, axis = _integer(size, "size"), _integer(axis, "axis")
    if size < 1:
        raise UnsupportedError(f"a batch size must be at least 1, got {size}")
    views = [source_view(tensor) for tensor in tensors]
    length = _common_length([view.desc for view in views], axis)
    options = {"layout": layout, "dtype": dtype, "scale": scale, "zero_point": zero_point}
    forms = [_per_tensor(value, name, len(views)) for name, value in options.items()]
    devices = [device or device_of(tensor) for tensor in tensors]
    counts = {min(size, length), length % size or min(size, length)}
    feeds = [
        _Feed(view, axis, counts, *form) for view, *form in zip(views, devices, *forms, strict=True)
    ]
    order = _order(length, shuffle, seed)

    def selections() -> Iterator[Array]:
        whole = length - length % size
        if order is None:
            yield from map(np.arange, range(0, whole, size), itertools.count(size, size))
        elif whole:
            yield from order[:whole].reshape(-1, size)
        if whole < length:
            yield np.arange(whole, length) if order is None else order[whole:]

    if any(feed.is_upload for feed in feeds):
        return _steps_with_uploads(feeds, selections)
    return _steps(feeds, selections())


class _Feed:
    """The way from one tensor to its part of a batch of each size in `counts`."""

    def __init__(
        self,
        view: View,
        axis: int,
        counts: set[int],
        device: str,
        layout: Layout,
        dtype: Any,
        scale: Any,
        zero_point: Any,
    ) -> None:
        source, is_on_host = view.desc, view.buffer.device == CPU
        axis %= len(source.shape)
        dtype = target_dtype(native_order(source.dtype), dtype, scale, zero_point)
        self.scaling = scaling = scaling_of(scale, zero_point, source, dtype)
        if axis and any(0 < np.ndim(each) < len(source.shape) for each in (scale, zero_point)):
            raise MismatchError(
                f"with axis={axis}, an array for scale or zero_point must have all the axes of "
                f"{source.shape}, with length 1 along that one; add it with np.expand_dims"
            )
        if scaling and scaling.shape[axis] > 1:
            raise MismatchError(
                f"scale and zero_point must be the same for every sample, but have the shape "
                f"{scaling.shape}, which varies along axis {axis}; batch them as tensors instead"
            )
        self.device, self.is_upload = device, is_on_host and device != CPU
        self.descs: dict[int, Desc] = {}
        # The values at some indices, on the source's device and perhaps in its form.
        self.gathers: dict[int, _Take] = {}
        self.parts: dict[int, _Take] = {}  # the same, as the batch has them
        is_finished = is_on_host and device == CPU
        take: _Take | None = None
        if not is_on_host:
            from mmstore.api.batches_cuda import gatherer

            take = gatherer(view, axis)
        for count in counts:
            shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
            raw = packed(source, shape=shape, dtype=native_order(source.dtype))
            desc = packed(raw, dtype=dtype) if layout is None else Desc(shape, dtype, layout)
            if not is_finished:
                check_copy(raw, desc)
            if not is_finished and (scaling or (self.is_upload and desc != raw)):
                check_kernels()
            self.descs[count] = desc
            form = (raw, None) if self.is_upload else (desc, scaling)
            gather = take or host_gatherer(view, axis, *form)
            self.gathers[count] = gather
            self.parts[count] = (
                gather if is_finished else _converting(gather, desc, device, scaling)
            )


def _converting(gather: _Take, desc: Desc, device: str, scaling: Scaling | None) -> _Take:
    return lambda indices: converted(gather(indices), desc, device, scaling)


def _steps(feeds: Sequence[_Feed], selections: Iterator[Array]) -> Iterator[Any]:
    first, *others = [feed.parts for feed in feeds]
    for indices in selections:
        count = len(indices)
        step: Any = Tensor(first[count](indices))
        if others:
            step = (step,)
            for parts in others:  # a comprehension would cost a call, which shows in small batches
                step += (Tensor(parts[count](indices)),)
        yield step


def _steps_with_uploads(
    feeds: Sequence[_Feed], selections: Callable[[], Iterator[Array]]
) -> Iterator[Any]:
    from mmstore.api.batches_cuda import Delivery, prefetched

    uploads = [feed for feed in feeds if feed.is_upload]

    def delivery(feed: _Feed, indices: Array) -> Delivery:
        gather = functools.partial(feed.gathers[len(indices)], indices)
        return Delivery(gather, feed.descs[len(indices)], feed.device, feed.scaling)

    deliveries = ([delivery(feed, indices) for feed in uploads] for indices in selections())
    for arrived, indices in zip(prefetched(deliveries), selections(), strict=True):
        sent = dict(zip(uploads, arrived, strict=True))
        step = [Tensor(sent.get(feed) or feed.parts[len(indices)](indices)) for feed in feeds]
        yield tuple(step) if len(step) > 1 else step[0]


def _order(length: int, shuffle: bool, seed: Any) -> Array | None:
    try:
        generator = np.random.default_rng(seed) if shuffle else None
    except (TypeError, ValueError) as error:
        error.add_note("`shuffle` takes True or False, and `seed` what numpy's default_rng takes.")
        raise
    return generator.permutation(length) if generator else None


def _integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UnsupportedError(f"{name} must be an integer, got {value!r}") from None


def _common_length(descs: list[Desc], axis: int) -> int:
    for desc in descs:
        if not -len(desc.shape) <= axis < len(desc.shape):
            raise LayoutError(f"shape {desc.shape} has no axis {axis} to take batches along")
    lengths = [desc.shape[axis] for desc in descs]
    if len(set(lengths)) > 1:
        raise MismatchError(
            f"the tensors must be equally long along axis {axis}, but have lengths {lengths}"
        )
    return lengths[0]


def _per_tensor(value: Any, name: str, count: int) -> list[Any]:
    is_several = isinstance(value, tuple | list)
    if not is_several or (name == "layout" and value and isinstance(value[0], int | np.integer)):
        return [value] + [None] * (count - 1)  # a sequence of integers is one layout: strides
    if len(value) != count:
        other = ", or an array for the channels of the first" if name in _FACTORS else ""
        raise MismatchError(
            f"{name} has {len(value)} entries for {count} tensors; "
            f"give one for each tensor, with None for one that stays as it is{other}"
        )
    return list(value)
