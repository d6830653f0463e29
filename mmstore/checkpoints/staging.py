"""Copying a state aside, so that training can go on while the copy is written."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mmstore.buffers.base import CPU, View
from mmstore.buffers.devices import allocate
from mmstore.contents.aliasing import Packing, Storage
from mmstore.contents.table import Contents
from mmstore.copy.host import copy_apart
from mmstore.copy.read import fetch
from mmstore.copy.run import copy
from mmstore.layout.desc import Desc
from mmstore.native.packing import pack


class Staging:
    """Buffers that hold one state at a time. Reusing them saves a page fault for each page."""

    def __init__(self) -> None:
        self._host: View | None = None
        self._gpu: Any = None

    def stage(self, contents: Contents) -> Contents:
        """Return a copy of `contents`, ties included, that is valid until the next call."""
        fetch(contents)  # or damage in a mapped source would get a new checksum
        host: list[Storage] = []
        gpu: list[Storage] = []
        for storage in Packing(contents.items):
            (host if storage.source.buffer.device == CPU else gpu).append(storage)
        copies = self._from_gpu(gpu) + self._from_host(host)
        items = dict(contents.items)
        for storage, whole in zip(gpu + host, copies, strict=True):
            for name, desc, offset in storage.members:
                view = View(desc, whole.buffer, whole.offset + offset - storage.lead)
                items[name] = items[name]._replace(view=view)
        return dataclasses.replace(contents, items=items)

    def close(self) -> None:
        """Free the buffers."""
        gpu, self._gpu, self._host = self._gpu, None, None
        if gpu:
            gpu.close()

    def _from_gpu(self, storages: Sequence[Storage]) -> list[View]:
        if not storages:
            return []
        from mmstore.checkpoints.staging_cuda import CudaStaging

        self._gpu = self._gpu or CudaStaging()
        return list(self._gpu.copy(storages))

    def _from_host(self, storages: Sequence[Storage]) -> list[View]:
        starts, nbytes = pack([storage.nbytes for storage in storages])
        if self._host is None or self._host.desc.nbytes < nbytes:
            self._host = None  # so that the old buffer and the new are never held together
            self._host = allocate(Desc(nbytes, "uint8"))
        buffer = self._host.buffer
        targets = [
            View(b.desc, buffer, at + b.lead) for b, at in zip(storages, starts, strict=True)
        ]
        runs = []
        for storage, at, target in zip(storages, starts, targets, strict=True):
            if storage.is_verbatim():
                runs.append((storage.source.bytes(), buffer.data[at : at + storage.nbytes]))
            else:
                copy(storage.source, target)
        copy_apart(runs)
        return targets
