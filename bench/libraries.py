"""How each library saves and loads a state, at the best settings that it has.

None compresses, and only mmstore checksums. A load gives tensors that own resident memory, so one
that maps the file is followed by a copy. Each `with_` function imports its library, and calls
nothing in it that would prepare a save or a load.
"""

import functools
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import disk
from bench.workloads import State

# By row and then by way. A save takes a state and a path, a load into a state takes a path and
# that state, and another load takes a path and returns a state.
Library = dict[str, dict[str, Callable[..., Any]]]

_REST = "json"  # the tensor in which a flat format gets all that is not a tensor


def _peer(save: Callable[[State, Path], object], loads: dict, fills: dict) -> Library:
    def durable(state: State, path: Path) -> None:
        save(state, path)
        disk.sync(path)

    saves = {"unsynced": {"": save}, "durable": {"": durable}}
    return saves | {"uncached": loads, "new": loads, "into": fills}


def with_mmstore(nested: bool) -> Library:
    import mmstore as mm

    return {
        "unsynced": {"": functools.partial(mm.save, sync=False)},
        "durable": {"": mm.save},
        "uncached": {"": mm.load},
        "new": {"": mm.load},
        "into": {"": lambda path, target: mm.load(path, into=target)},
        "unverified": {"": lambda path, target: mm.load(path, into=target, verify=False)},
    }


def _state_dicts(state: State) -> State:
    return {key: part if key == "step" else part.state_dict() for key, part in state.items()}


def _cloned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cloned(part) for key, part in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


def _torch_peer(
    save: Callable[[State, Path], object],
    mapped: Callable[[Path], State],
    read: Callable[[Path], State] | None = None,
) -> Library:
    """Return a library that holds state dicts, and gives them as views of its file or as copies."""

    def fill(path: Path, target: State) -> None:
        found = mapped(path)
        target["model"].load_state_dict(found["model"])
        target["step"] = found["step"]
        if "optimizer" in target:  # it keeps the tensors that it is given, without reading them
            target["optimizer"].load_state_dict(_cloned(found["optimizer"]))

    loads = {"mmap": lambda path: _cloned(mapped(path))} | ({"read": read} if read else {})
    return _peer(lambda state, path: save(_state_dicts(state), path), loads, {"mmap": fill})


def _flattened(state: State) -> State:
    """Return state dicts as one dict of tensors, in which the model's keep their names."""
    tensors, rest = state["model"], {"step": state["step"]}
    if optimizer := state.get("optimizer"):
        rest["param_groups"] = optimizer["param_groups"]
        for index, moments in optimizer["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
    tensors[_REST] = torch.frombuffer(bytearray(json.dumps(rest), "ascii"), dtype=torch.uint8)
    return tensors


def _nested(tensors: State) -> State:
    rest = json.loads(tensors.pop(_REST).numpy().tobytes())
    state = {"model": tensors, "step": rest.pop("step")}
    if rest:
        moments: dict[int, State] = {}
        for key in [key for key in tensors if "/" in key]:
            index, name = key.split("/")
            moments.setdefault(int(index), {})[name] = tensors.pop(key)
        state["optimizer"] = {"state": moments, **rest}
    return state


def with_safetensors(nested: bool) -> Library:
    import safetensors.numpy
    from safetensors.torch import load_file, save_file

    if nested:
        return _torch_peer(
            lambda state, path: save_file(_flattened(state), path),
            lambda path: _nested(load_file(path)),
            lambda path: _nested(load_file(path, backend="pread")),
        )

    def fill(path: Path, target: State) -> None:
        with safetensors.safe_open(path, "numpy") as file:
            for name, array in target.items():
                array[...] = file.get_tensor(name)

    # Its NumPy interface always copies, on one thread. Through torch it maps, and has them all.
    def fill_through_torch(path: Path, target: State) -> None:
        for name, tensor in load_file(path).items():
            torch.from_numpy(target[name]).copy_(tensor)

    loads = {
        "mmap": safetensors.numpy.load_file,
        "read": lambda path: safetensors.numpy.load_file(path, backend="pread"),
        "through torch": lambda path: {k: t.clone().numpy() for k, t in load_file(path).items()},
    }
    fills = {"mmap": fill, "through torch": fill_through_torch}
    return _peer(safetensors.numpy.save_file, loads, fills)


def with_torch(nested: bool) -> Library:
    torch.serialization.set_crc32_options(False)
    return _torch_peer(torch.save, functools.partial(torch.load, mmap=True), torch.load)


def with_tensordict(nested: bool) -> Library:
    """It writes one file with `consolidate`, which is faster than `memmap`'s file a tensor."""
    from tensordict import TensorDict

    def save(state: State, path: Path) -> None:
        TensorDict(_flattened(state)).consolidate(path, num_threads=disk.CORES)

    return _torch_peer(save, lambda path: _nested(dict(TensorDict.from_consolidated(path).items())))


def with_tensorstore(nested: bool) -> Library:
    """Each tensor is a Zarr 3 array of one chunk, and all are in flight at once."""
    import tensorstore as ts

    settings = {"file_io_sync": False, "file_io_locking": {"mode": "non_atomic"}}
    context = ts.Context({"data_copy_concurrency": {"limit": disk.CORES}, **settings})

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
    return _peer(save, loads, {"": fill})


def with_zarr(nested: bool) -> Library:
    """Each tensor is an array of one chunk, and the threads share them out."""
    import zarr
    from zarr.buffer.cpu import NDBuffer

    def each(call: Callable[[str], Any], names: Iterable[str]) -> State:
        names = list(names)
        with ThreadPoolExecutor(disk.CORES) as pool:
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
    return _peer(save, loads, {"": fill})


def with_h5py(nested: bool) -> Library:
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

    return _peer(save, {"": load}, {"": fill})


LIBRARIES = {
    "mmstore": with_mmstore,
    "safetensors": with_safetensors,
    "torch.save": with_torch,
    "tensordict": with_tensordict,
    "TensorStore": with_tensorstore,
    "Zarr": with_zarr,
    "h5py": with_h5py,
}
