"""How each library saves and loads a dict of tensors, at the best settings that it has.

None compresses, and only mmstore checksums. A load gives tensors that own resident memory, so one
that maps the file is followed by a copy.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mmstore as mm
from bench import disk
from bench.workloads import State


class Library(NamedTuple):
    """`loads` and `fills` hold each way to load new tensors and into existing ones."""

    save: Callable[[State, Path, bool], object]
    loads: dict[str, Callable[[Path], State]]
    fills: dict[str, Callable[[Path, State], object]]
    most_tensors: int | None = None  # of very many, all of which would take it minutes


def _synced(save: Callable[[State, Path], object]) -> Callable[[State, Path, bool], None]:
    def call(state: State, path: Path, sync: bool) -> None:
        save(state, path)
        if sync:
            disk.sync(path)

    return call


def _cloned(pairs: Iterable[tuple[str, Any]]) -> State:
    return {name: tensor.clone() for name, tensor in pairs}


def _copy(pairs: Iterable[tuple[str, Any]], target: State) -> None:
    for name, tensor in pairs:
        target[name].copy_(tensor)


def with_mmstore(framework: str, threads: int) -> Library:
    return Library(
        lambda state, path, sync: mm.save(state, path, sync=sync),
        {"": mm.load},
        {"": lambda path, target: mm.load(path, into=target)},
    )


def with_safetensors(framework: str, threads: int) -> Library:
    import safetensors.numpy
    import safetensors.torch
    import torch

    def mapped(path: Path) -> Iterable[tuple[str, Any]]:
        return safetensors.torch.load_file(path).items()

    if framework == "torch":
        loads = {
            "mmap": lambda path: _cloned(mapped(path)),
            "pread": lambda path: safetensors.torch.load_file(path, backend="pread"),
        }
        fills = {"mmap": lambda path, target: _copy(mapped(path), target)}
        return Library(_synced(safetensors.torch.save_file), loads, fills)

    def fill(path: Path, target: State) -> None:
        with safetensors.safe_open(path, "numpy") as file:
            for name, array in target.items():
                array[...] = file.get_tensor(name)

    # Its NumPy interface always copies, on one thread. Through torch it maps, and has them all.
    def fill_through_torch(path: Path, target: State) -> None:
        for name, tensor in mapped(path):
            torch.from_numpy(target[name]).copy_(tensor)

    loads = {
        "mmap": safetensors.numpy.load_file,
        "pread": lambda path: safetensors.numpy.load_file(path, backend="pread"),
        "through torch": lambda path: {name: t.clone().numpy() for name, t in mapped(path)},
    }
    fills = {"mmap": fill, "through torch": fill_through_torch}
    return Library(_synced(safetensors.numpy.save_file), loads, fills)


def with_torch(framework: str, threads: int) -> Library:
    import torch

    torch.serialization.set_crc32_options(False)
    return Library(
        _synced(torch.save),
        {"mmap": lambda path: _cloned(torch.load(path, mmap=True).items()), "read": torch.load},
        {"mmap": lambda path, target: _copy(torch.load(path, mmap=True).items(), target)},
        most_tensors=4000,
    )


def with_tensordict(framework: str, threads: int) -> Library:
    """It writes one file with `consolidate`, which is faster than `memmap`'s file a tensor."""
    from tensordict import TensorDict

    def mapped(path: Path) -> Iterable[tuple[str, Any]]:
        return TensorDict.from_consolidated(path).items()

    return Library(
        _synced(lambda state, path: TensorDict(state).consolidate(path, num_threads=threads)),
        {"": lambda path: _cloned(mapped(path))},
        {"": lambda path, target: _copy(mapped(path), target)},
        most_tensors=20_000,
    )


def with_tensorstore(framework: str, threads: int) -> Library:
    """Each tensor is a Zarr 3 array of one chunk, and all are in flight at once."""
    import tensorstore as ts

    settings = {"file_io_sync": False, "file_io_locking": {"mode": "non_atomic"}}
    context = ts.Context({"data_copy_concurrency": {"limit": threads}, **settings})

    def start(path: Path, **options: Any) -> Any:
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        return ts.open(spec | {"store_data_equal_to_fill_value": True}, context=context, **options)

    def finish(futures: dict[str, Any]) -> dict[str, Any]:
        return {name: future.result() for name, future in futures.items()}

    def save(state: State, path: Path) -> None:
        def create(name: str, array: np.ndarray) -> Any:
            shape = {"shape": array.shape, "chunk_layout": ts.ChunkLayout(chunk_shape=array.shape)}
            return start(path / name, create=True, dtype=array.dtype, **shape)

        stores = finish({name: create(name, array) for name, array in state.items()})
        shared = {"can_reference_source_data_indefinitely": True}
        finish({name: store.write(state[name], **shared) for name, store in stores.items()})

    def opened(path: Path) -> Iterable[tuple[str, Any]]:
        return finish({name: start(path / name) for name in os.listdir(path)}).items()

    def fill(path: Path, target: State) -> None:
        views = {name: ts.array(array, copy=False, write=True) for name, array in target.items()}
        finish({name: views[name].write(store) for name, store in opened(path)})

    loads = {"": lambda path: finish({name: store.read() for name, store in opened(path)})}
    return Library(_synced(save), loads, {"": fill}, most_tensors=200)


def with_zarr(framework: str, threads: int) -> Library:
    """Each tensor is an array of one chunk, and the threads share them out."""
    import zarr
    from zarr.buffer.cpu import NDBuffer

    def each(call: Callable[[str], Any], names: Iterable[str]) -> State:
        names = list(names)
        with ThreadPoolExecutor(threads) as pool:
            return dict(zip(names, pool.map(call, names), strict=True))

    def save(state: State, path: Path) -> None:
        # Or it would look through each chunk, to see if it is empty.
        options = {"compressors": None, "config": {"write_empty_chunks": True}}

        def write(name: str) -> None:
            zarr.create_array(path / name, data=state[name], chunks=state[name].shape, **options)

        each(write, state)

    def read(path: Path) -> np.ndarray:
        return np.asarray(zarr.open_array(path, mode="r", zarr_format=3)[...])

    def fill(path: Path, target: State) -> None:
        def copy(name: str) -> None:
            out = NDBuffer(target[name])
            zarr.open_array(path / name, mode="r", zarr_format=3).get_basic_selection(out=out)

        each(copy, target)

    loads = {"": lambda path: each(lambda name: read(path / name), os.listdir(path))}
    return Library(_synced(save), loads, {"": fill}, most_tensors=200)


def with_h5py(framework: str, threads: int) -> Library:
    """Datasets are contiguous. It runs one call at a time, whatever the threads."""
    import h5py

    def save(state: State, path: Path) -> None:
        with h5py.File(path, "w", libver="latest") as file:
            file.update(state)

    def load(path: Path) -> State:
        with h5py.File(path) as file:
            return {name: dataset[...] for name, dataset in file.items()}

    def fill(path: Path, target: State) -> None:
        with h5py.File(path) as file:
            for name, array in target.items():
                file[name].read_direct(array)

    return Library(_synced(save), {"": load}, {"": fill}, most_tensors=2000)


# Each is given the arrays that it is made for.
LIBRARIES = {
    "mmstore": (with_mmstore, ("torch", "numpy")),
    "safetensors": (with_safetensors, ("torch", "numpy")),
    "torch.save": (with_torch, ("torch",)),
    "tensordict": (with_tensordict, ("torch",)),
    "TensorStore": (with_tensorstore, ("numpy",)),
    "Zarr": (with_zarr, ("numpy",)),
    "h5py": (with_h5py, ("numpy",)),
}
