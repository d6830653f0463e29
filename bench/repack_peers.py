"""How NumPy, torch and memcpy do a repack. Nothing here uses mmstore's planner."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import mmstore as mm

Call = Callable[[], object]
Copy = tuple[np.ndarray, np.ndarray | None]  # a target view, and a source view or None for zeros

_THREADED_BYTES = 4 << 20


def strided_copies(source: mm.Tensor, target: mm.Tensor) -> list[Copy]:
    """Return copies between strided views that make up a repack.

    An axis may be blocked once, on one side: its whole blocks and its tail are copied separately.
    """
    blocks = dict(source.desc.blocks + target.desc.blocks)
    choices = []  # for each axis: (first block, first index in it, blocks, indices in each)
    for axis, length in enumerate(source.shape):
        block = blocks.get(axis, 1)
        whole, tail = divmod(length, block)
        padding = target.desc.padded_shape[axis] - length
        parts = [(0, 0, whole, block), (whole, 0, 1, tail), (whole, tail, 1, padding)]
        choices.append([part for part in parts if part[2] * part[3]])
    return [
        (
            _view(target, blocks, parts),
            None if any(part[1] for part in parts) else _view(source, blocks, parts),
        )
        for parts in itertools.product(*choices)
    ]


def with_numpy(copies: list[Copy], pool: ThreadPoolExecutor, threads: int) -> Call:
    def copy(target: np.ndarray, source: np.ndarray | None) -> None:
        np.copyto(target, 0 if source is None else source, casting="unsafe")

    if threads == 1 or sum(target.nbytes for target, _ in copies) < _THREADED_BYTES:
        return lambda: [copy(*pair) for pair in copies]
    targets, sources = [], []
    for target, source in copies:
        targets += np.array_split(target, threads)
        sources += [None] * threads if source is None else np.array_split(source, threads)
    return lambda: list(pool.map(copy, targets, sources))


def with_torch(copies: list[Copy], torch: Any) -> Call:
    def wrap(array: np.ndarray) -> Any:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    pairs = [(wrap(target), None if source is None else wrap(source)) for target, source in copies]
    return lambda: [new.zero_() if old is None else new.copy_(old) for new, old in pairs]


def with_memcpy(
    source: np.ndarray, target: np.ndarray, pool: ThreadPoolExecutor, threads: int
) -> Call:
    """Return a call that copies flat bytes and changes no layout."""
    source[:] = 1  # untouched memory is one shared page, which would be read from the cache
    shares = threads if source.nbytes >= _THREADED_BYTES else 1
    jobs = [
        (new.ctypes.data_as(ctypes.c_void_p), old.ctypes.data_as(ctypes.c_void_p), old.size)
        for new, old in zip(*(np.array_split(a, shares) for a in (target, source)), strict=True)
    ]

    if shares == 1:
        return functools.partial(ctypes.memmove, *jobs[0])

    def run() -> None:
        others = [pool.submit(ctypes.memmove, *job) for job in jobs[1:]]
        ctypes.memmove(*jobs[0])
        for other in others:
            other.result()

    return run


def _view(tensor: mm.Tensor, blocks: dict[int, int], parts: Sequence[Sequence[int]]) -> np.ndarray:
    desc, width = tensor.desc, tensor.dtype.itemsize
    inner, step = {}, 1
    for axis, size in reversed(desc.blocks):
        inner[axis], step = step, step * size
    start, shape, strides = 0, [], []
    for axis, (first_block, first_index, count, size) in enumerate(parts):
        stride = desc.strides[axis]
        steps = (stride, inner[axis]) if axis in inner else (stride * blocks.get(axis, 1), stride)
        start += (first_block * steps[0] + first_index * steps[1]) * width
        shape += [count, size]
        strides += [step * width for step in steps]
    return np.ndarray(shape, desc.dtype, tensor.buffer, start, strides).squeeze()
