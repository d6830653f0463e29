"""`batches`: mini-batches gathered from tensors, and repacked on the way."""

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mmstore.errors import LayoutError, MismatchError, UnsupportedError
from mmstore.layout.desc import Desc, Layout
from mmstore.layout.dtypes import Array, as_dtype, native_order
from mmstore.layout.geometry import is_dense, packed
from mmstore.memory.copying import check_copy, converted
from mmstore.memory.devices import as_device, check_kernels
from mmstore.memory.exchange import source_view
from mmstore.memory.frameworks import device_of
from mmstore.memory.images import ImageMemory
from mmstore.memory.tensor import Tensor
from mmstore.memory.view import CPU, Memory, View, allocate

_BYTE = np.dtype(np.uint8)


def batches(
    *tensors: Any,
    size: int,
    shuffle: bool = False,
    seed: Any = None,
    axis: int = 0,
    layout: Any = None,
    dtype: Any = None,
    device: Any = None,
) -> Iterator[Any]:
    """Return one pass over `tensors` in batches of `size` along `axis`. The last may be short.

    Each step gives a `Tensor` with memory of its own, or a tuple of them for several tensors.
    `shuffle` takes all tensors in one random order, from `numpy.random.default_rng(seed)`.
    `layout` and `dtype` are tuples with an entry or `None` for each tensor. A single value applies
    to the first tensor only, so that labels stay as they are. `device` applies to all. Batches
    from the host to a GPU are read one step ahead.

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
    layouts = _per_tensor(layout, "layout", len(views))
    dtypes = _per_tensor(dtype, "dtype", len(views))
    devices = [device or device_of(tensor) for tensor in tensors]
    counts = {min(size, length), length % size or min(size, length)}
    feeds = [
        _Feed(view, axis, counts, *form)
        for view, *form in zip(views, layouts, dtypes, devices, strict=True)
    ]
    order = np.random.default_rng(seed).permutation(length) if shuffle else None

    def selections() -> Iterator[Array]:
        for start in range(0, length, size):
            stop = min(start + size, length)
            yield np.arange(start, stop) if order is None else order[start:stop]

    def steps() -> Iterator[Any]:
        for parts in _parts(feeds, selections):
            yield tuple(map(Tensor, parts)) if len(parts) > 1 else Tensor(parts[0])

    return steps()


class _Feed:
    """The way from one tensor to its part of a batch of each size in `counts`."""

    def __init__(
        self, view: View, axis: int, counts: set[int], layout: Layout, dtype: Any, device: str
    ) -> None:
        source, is_on_host = view.desc, view.memory.device == CPU
        axis %= len(source.shape)
        dtype = native_order(source.dtype) if dtype is None else as_dtype(dtype)
        self.device, self.is_upload = device, is_on_host and device != CPU
        self._is_finished = is_on_host and device == CPU
        self.descs: dict[int, Desc] = {}
        self._gathers: dict[int, Callable[[Array], View]] = {}
        take = None if is_on_host else _gpu().gatherer(view, axis)
        for count in counts:
            shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
            raw = packed(source, shape=shape, dtype=native_order(source.dtype))
            desc = packed(raw, dtype=dtype) if layout is None else Desc(shape, dtype, layout)
            if not self._is_finished:
                check_copy(raw, desc)
            if self.is_upload and desc != raw:
                check_kernels()
            self.descs[count] = desc
            self._gathers[count] = take or _gather(view, axis, raw if self.is_upload else desc)

    def gather(self, indices: Array) -> View:
        """Return the values at `indices`, on the source's device and perhaps in its form."""
        return self._gathers[len(indices)](indices)

    def part(self, indices: Array) -> View:
        """Return the values at `indices` as the batch has them."""
        view = self.gather(indices)
        return view if self._is_finished else converted(view, self.descs[len(indices)], self.device)


def _parts(
    feeds: Sequence[_Feed], selections: Callable[[], Iterator[Array]]
) -> Iterator[list[View]]:
    uploads = [feed for feed in feeds if feed.is_upload]
    if not uploads:
        for indices in selections():
            yield [feed.part(indices) for feed in feeds]
        return
    deliveries = (
        [
            _gpu().Delivery(functools.partial(f.gather, indices), f.descs[len(indices)], f.device)
            for f in uploads
        ]
        for indices in selections()
    )
    for arrived, indices in zip(_gpu().prefetched(deliveries), selections(), strict=True):
        sent = dict(zip(uploads, arrived, strict=True))
        yield [sent.get(feed) or feed.part(indices) for feed in feeds]


def _gather(view: View, axis: int, desc: Desc) -> Callable[[Array], View]:
    """Return the function that makes a batch on the host from indices of `axis`."""
    from mmstore.kernels.cpu import prepare_gather  # a fifth of the time to import mmstore

    run = prepare_gather(view.desc, desc, axis)
    zeroed = desc.padded_shape[axis] > desc.shape[axis]  # a gather leaves that padding alone

    # An open file's bytes stay where they are, while a writable store may move them.
    read = functools.cache(view.bytes) if isinstance(view.memory, ImageMemory) else view.bytes
    new = _recycled(desc) if is_dense(desc) and not zeroed else None

    def gather(indices: Array) -> View:
        data = new() if new else allocate(desc, zeroed=zeroed).bytes()
        run(read(), data, indices)
        return View(desc, Memory(data))

    return gather


def _recycled(desc: Desc) -> Callable[[], Array]:
    """Return a function that gives bytes for `desc`, the last but one's if nothing holds them.

    The system takes longer to supply new pages than a gather takes to fill them.
    """
    recent: collections.deque[tuple[Callable[[], object], memoryview | None]]
    recent = collections.deque([(lambda: None, None)] * 2, 2)

    def new() -> Array:
        holder, block = recent[0]
        if block is None or holder() is not None:
            block = allocate(desc).bytes().data
        # Every view of an array that was made from a memoryview keeps that array alive.
        data = np.frombuffer(block, _BYTE)
        recent.append((weakref.ref(data), block))
        return data

    return new


def _gpu() -> Any:
    from mmstore.memory.gpu import batching

    return batching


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
    # A sequence of integers is a single value: strides.
    if not isinstance(value, tuple | list) or (value and isinstance(value[0], int | np.integer)):
        return [value] + [None] * (count - 1)
    if len(value) != count:
        raise MismatchError(
            f"{name} has {len(value)} entries for {count} tensors; "
            "give one for each tensor, with None for one that stays as it is"
        )
    return list(value)
