"""`batches`: mini-batches gathered from tensors, and repacked on the way."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmstore.errors import LayoutError, MismatchError, UnsupportedError
from mmstore.kernels.cpu import prepare_gather
from mmstore.layout.desc import Desc, Layout
from mmstore.layout.dtypes import Array, as_dtype, native_order
from mmstore.layout.geometry import packed
from mmstore.memory.exchange import source_view
from mmstore.memory.tensor import Tensor
from mmstore.memory.view import View, allocate, check_device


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
    to the first tensor only, so that labels stay as they are.

    >>> images, labels = np.arange(6, dtype=np.uint8).reshape(3, 2), np.array([7, 8, 9])
    >>> for x, y in batches(images, labels, size=2, dtype="float32"):
    ...     print(x.numpy().tolist(), y.numpy().tolist())
    [[0.0, 1.0], [2.0, 3.0]] [7, 8]
    [[4.0, 5.0]] [9]
    """
    check_device(device)
    if not tensors:
        raise UnsupportedError("batches needs at least one tensor")
    size, axis = _integer(size, "size"), _integer(axis, "axis")
    if size < 1:
        raise UnsupportedError(f"a batch size must be at least 1, got {size}")
    views = [source_view(tensor) for tensor in tensors]
    length = _common_length([view.desc for view in views], axis)
    layouts = _per_tensor(layout, "layout", len(views))
    dtypes = _per_tensor(dtype, "dtype", len(views))
    gathers = {
        count: [
            _gather(v, axis, count, *form) for v, *form in zip(views, layouts, dtypes, strict=True)
        ]
        for count in {min(size, length), length % size or min(size, length)}
    }
    order = np.random.default_rng(seed).permutation(length) if shuffle else None

    def steps() -> Iterator[Any]:
        for start in range(0, length, size):
            stop = min(start + size, length)
            indices = np.arange(start, stop) if order is None else order[start:stop]
            batch = tuple([gather(indices) for gather in gathers[stop - start]])
            yield batch if len(batch) > 1 else batch[0]

    return steps()


def _gather(
    view: View, axis: int, count: int, layout: Layout, dtype: Any
) -> Callable[[Array], Tensor]:
    """Return the function that makes a batch from `count` indices of `axis`."""
    source = view.desc
    axis %= len(source.shape)
    shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
    dtype = native_order(source.dtype) if dtype is None else as_dtype(dtype)
    desc = (
        packed(source, shape=shape, dtype=dtype) if layout is None else Desc(shape, dtype, layout)
    )
    run = prepare_gather(source, desc, axis)
    zeroed = desc.padded_shape[axis] > count  # a gather leaves that padding alone

    def gather(indices: Array) -> Tensor:
        batch = allocate(desc, zeroed=zeroed)
        run(view.bytes(), batch.bytes(), indices)
        return Tensor(batch)

    return gather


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
