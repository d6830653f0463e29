"""Shuffled `batches` with a cast, beside `numpy.memmap` indexing plus `astype`.

Both read the same cached file in the same order. NumPy indexes a plain array over its memmap,
which is faster than the subclass, and is also tried with `take`; the faster of the two counts.

The target is for a loop that only takes each batch. What a second core wrote is then still in that
core's cache, so another ratio has the loop read all of each batch as well.
"""

import argparse
import collections
import functools
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

import mmstore as mm
from bench import report
from bench.timing import best_seconds
from mmstore.kernels.cpu import intrinsics
from mmstore.kernels.cpu.executor import _MIN_SHARED_BYTES


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    size: int
    dtype: str = "uint8"
    layout: str | None = None
    labels: bool = False
    in_store: bool = False


FASHION, PHOTOS = (60_000, 1, 28, 28), (2048, 3, 224, 224)
CASES = [
    Case("Fashion-MNIST", FASHION, 64),
    Case("Fashion-MNIST", FASHION, 128),
    Case("Fashion-MNIST", FASHION, 256),
    Case("Fashion-MNIST with labels", FASHION, 64, labels=True),
    Case("Fashion-MNIST with labels", FASHION, 256, labels=True),
    Case("Fashion-MNIST in a store", FASHION, 64, in_store=True),
    Case("CIFAR-10", (50_000, 3, 32, 32), 128),
    Case("float16 embeddings of 768", (100_000, 768), 256, "float16"),
    Case("224x224 images", PHOTOS, 32),
    Case("224x224 images", PHOTOS, 128),
    Case("224x224 images, nhwc to nchw", PHOTOS, 32, layout="nhwc"),
]
Pass = Callable[[], Iterator[Any]]
_AHEAD_BYTES = 6144  # of rows that the bare loop asks for before it needs them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--directory", help="where to put the files")


def main(args: argparse.Namespace) -> None:
    table = report.Table(
        "Shuffled batches, cast to float32",
        ["Case", "Batch", "mmstore", "numpy.memmap", "Ratio", "Read too", "Floor", "Its ratio"],
        note="Microseconds a batch, from the best whole pass. Sources are uint8 unless named, "
        "and labels become int64. Read too is the ratio when the loop also finds the maximum of "
        "each batch, as a NumPy array. The floor is the shuffle and one compiled call a batch, "
        "into two buffers that take turns. It is given for the batches that stay on one core.",
    )
    for case in CASES:
        if args.only in case.name:
            with tempfile.TemporaryDirectory(dir=args.directory) as directory:
                seconds = _measure(case, Path(directory), args.rounds)
            ours = seconds["mmstore"]
            theirs = min(seconds["indexing"], seconds["take"])
            read = min(seconds["indexing, read"], seconds["take, read"]) / seconds["mmstore, read"]
            cells = [*_microseconds(ours, theirs), f"{theirs / ours:.2f}", f"{read:.2f}"]
            floor = theirs / seconds["floor"] if "floor" in seconds else None
            cells += [*_microseconds(seconds["floor"]), f"{floor:.2f}"] if floor else ["", ""]
            table.row(case.name, case.size, *cells, seconds=seconds)
            work = f"Shuffled batches of {case.size}, {case.name}: speed against numpy.memmap"
            report.at_least(work, theirs / ours, 2, floor=floor)


def _microseconds(*seconds: float) -> list[str]:
    return [report.figure(time * 1e6) for time in seconds]


def _measure(case: Case, directory: Path, rounds: int) -> dict[str, float]:
    """Return each contender's seconds for one batch."""
    rng, length = np.random.default_rng(0), case.shape[0]
    descs = [mm.Desc(case.shape, case.dtype, case.layout)]
    descs += [mm.Desc(length, "uint8")] * case.labels
    tensors, arrays = [], []
    for k, desc in enumerate(descs):
        stored = [case.shape[axis] for axis in (0, 2, 3, 1)] if desc.layout else desc.shape
        path = directory / f"{k}.bin"
        rng.integers(0, 256, stored, np.uint8).astype(desc.dtype).tofile(path)
        arrays.append(np.asarray(np.memmap(path, desc.dtype, "r", shape=tuple(stored))))
        tensors.append(mm.map_tensor(path, desc, mode="r"))
    if case.in_store:
        mm.save({"images": tensors[0]}, directory / "data.mms", sync=False)
        tensors[0] = mm.open(directory / "data.mms")["images"]

    passes = {
        "mmstore": _with_mmstore(case, tensors),
        "indexing": _with_numpy(case, arrays, np.ndarray.__getitem__),
        "take": _with_numpy(case, arrays, lambda array, indices: array.take(indices, 0)),
    }
    floors = {}
    if 4 * case.size * math.prod(case.shape[1:]) < _MIN_SHARED_BYTES:  # so it stays on one core
        floors["floor"] = _with_bare_loop(case, arrays)
    for steps in zip(*(start() for start in (passes | floors).values()), strict=True):
        parts = [step if case.labels else (step,) for step in steps]
        if not all(
            np.array_equal(a, b) for x in parts[1:] for a, b in zip(parts[0], x, strict=True)
        ):
            raise SystemExit(f"{case.name}: the contenders disagree")

    calls: dict[str, Callable[[], object]]
    calls = {name: functools.partial(_drain, start) for name, start in (passes | floors).items()}
    calls |= {f"{name}, read": functools.partial(_read, start) for name, start in passes.items()}
    count = math.ceil(length / case.size)
    return {name: time / count for name, time in best_seconds(calls, rounds).items()}


def _with_bare_loop(case: Case, arrays: list[np.ndarray]) -> Pass:
    length, size = case.shape[0], case.size
    rows, labels = arrays[0].reshape(length, -1), arrays[1] if case.labels else None
    # Two in turn, since a loop still holds one batch while the next is made.
    images = mm.zeros(mm.Desc((2, size, *case.shape[1:]))).numpy()
    buffers = [(each, each.reshape(size, -1), np.zeros(size, np.int64)) for each in images]

    def steps() -> Iterator[Any]:
        order = np.random.default_rng(1).permutation(length)
        for start, (batch, flat, wide) in zip(range(0, length, size), itertools.cycle(buffers)):
            if (count := _bare_batch(rows, labels, order, start, flat, wide)) < size:
                batch, wide = batch[:count], wide[:count]
            yield (batch, wide) if case.labels else batch

    return steps


@numba.njit
def _bare_batch(rows: Any, labels: Any, order: Any, start: int, flat: Any, wide: Any) -> int:
    nbytes, count = rows.strides[0], min(len(flat), len(order) - start)
    lead = _AHEAD_BYTES // nbytes
    for k in range(count):
        ahead = intrinsics.address(rows) + order[min(start + k + lead, len(order) - 1)] * nbytes
        for offset in range(0, nbytes + 63, 64):
            intrinsics.prefetch(ahead + offset)
        row, output = rows[order[start + k]], flat[k]
        for column in range(len(row)):
            output[column] = row[column]
        if labels is not None:
            wide[k] = labels[order[start + k]]
    return count


def _drain(start: Pass) -> None:
    collections.deque(start(), 1)  # as a loop does, it holds the last batch


def _read(start: Pass) -> None:
    for step in start():
        for part in step if isinstance(step, tuple) else (step,):
            (part.numpy() if isinstance(part, mm.Tensor) else part).max()


def _with_mmstore(case: Case, tensors: list[Any]) -> Pass:
    form: Any = {"dtype": ("float32", "int64")[: len(tensors)], "layout": "C"}
    return lambda: mm.batches(*tensors, size=case.size, shuffle=True, seed=1, **form)


def _with_numpy(case: Case, arrays: list[np.ndarray], pick: Callable[..., np.ndarray]) -> Pass:
    def steps() -> Iterator[Any]:
        order = np.random.default_rng(1).permutation(case.shape[0])
        for start in range(0, len(order), case.size):
            indices = order[start : start + case.size]
            images = pick(arrays[0], indices)
            images = images.transpose(0, 3, 1, 2) if case.layout else images
            images = images.astype(np.float32, "C")
            yield (images, pick(arrays[1], indices).astype(np.int64)) if case.labels else images

    return steps
