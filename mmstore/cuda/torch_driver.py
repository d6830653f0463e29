"""CUDA through torch's own copies, for when CuPy is not installed. It has no kernels."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from mmstore.cuda.driver import NO_CUPY, Stream, driver, flat_torch, shaped_torch
from mmstore.errors import DeviceError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import origin
from mmstore.system.mmap import bytes_at


class Driver:
    """See `drivers.Driver`."""

    def why_no_kernels(self) -> str | None:
        return NO_CUPY

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def current(self) -> int:
        return torch.cuda.current_device()

    def selected(self, index: int) -> AbstractContextManager[object]:
        # Going back with `set_device` would take memory for a context on a GPU that is not in use.
        return torch.cuda.device(index)

    def room(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info()

    def allocate(self, nbytes: int) -> tuple[int, object]:
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{self.current()}")
        return tensor.data_ptr(), tensor

    def reserve(self, stream: Stream, nbytes: int) -> tuple[int, object]:
        # All on one stream, since torch sets 20 MiB aside for each stream that allocates.
        with torch.cuda.stream(default := torch.cuda.default_stream(stream.index)):
            found = self.allocate(nbytes)
        self.wait(stream, default.record_event())
        return found

    def pin(self, nbytes: int) -> Array:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def new_stream(self) -> Stream:
        stream: Any = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        return Stream(self.current(), stream.cuda_stream, stream)

    def mark(self, stream: Stream) -> Any:
        return stream.owner.record_event()

    def wait(self, stream: Stream, mark: Any) -> None:
        stream.owner.wait_event(mark)

    def finish(self, stream: Stream) -> None:
        stream.owner.synchronize()

    def upload(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        host = torch.from_numpy(bytes_at(source, nbytes))
        _copy(stream, host, flat_torch(stream.index, target, nbytes))

    def download(self, stream: Stream, source: int, target: Array) -> None:
        _copy(stream, flat_torch(stream.index, source, target.size), torch.from_numpy(target))

    def copy(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        _copy(stream, *(flat_torch(stream.index, start, nbytes) for start in (source, target)))

    def zero(self, stream: Stream, target: int, nbytes: int) -> None:
        with torch.cuda.stream(stream.owner):
            flat_torch(stream.index, target, nbytes).zero_()

    def repack(
        self, stream: Stream, old: Desc, source: int, new: Desc, target: int, scale: float | None
    ) -> None:
        is_strided = not (old.blocks or new.blocks or origin(old) or origin(new))
        if not is_strided or old.dtype != new.dtype or scale is not None:
            raise DeviceError(f"repacking {old} as {new} on a GPU {driver().why_no_kernels()}")
        # As integers, so that every bit is kept whatever torch makes of the dtype.
        bits = torch.complex128 if old.dtype.itemsize == 16 else _INTEGERS[old.dtype.itemsize]
        read, write = (
            shaped_torch(desc, flat_torch(stream.index, start, desc.nbytes), bits)
            for desc, start in ((old, source), (new, target))
        )
        _copy(stream, read, write)


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _copy(stream: Stream, source: Any, target: Any) -> None:
    with torch.cuda.stream(stream.owner):
        target.copy_(source, non_blocking=True)
