"""Copying a state aside, so that training can go on while the copy is written."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mmstore.buffers.base import CPU, View
from mmstore.buffers.devices import allocate
from mmstore.contents.table import Contents
from mmstore.copy.aliasing import Bundle, to_bundles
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
        host: list[Bundle] = []
        gpu: list[Bundle] = []
        for bundle in to_bundles(contents.items):
            (host if bundle.source.memory.device == CPU else gpu).append(bundle)
        copies = self._from_gpu(gpu) + self._from_host(host)
        items = dict(contents.items)
        for bundle, whole in zip(gpu + host, copies, strict=True):
            for name, desc, offset in bundle.members:
                view = View(desc, whole.memory, whole.offset + offset - bundle.lead)
                items[name] = items[name]._replace(view=view)
        return dataclasses.replace(contents, items=items)

    def close(self) -> None:
        """Free the buffers."""
        gpu, self._gpu, self._host = self._gpu, None, None
        if gpu:
            gpu.close()

    def _from_gpu(self, bundles: Sequence[Bundle]) -> list[View]:
        if not bundles:
            return []
        from mmstore.checkpoints.staging_cuda import Stage

        self._gpu = self._gpu or Stage()
        return list(self._gpu.copy(bundles))

    def _from_host(self, bundles: Sequence[Bundle]) -> list[View]:
        starts, nbytes = pack([bundle.nbytes for bundle in bundles])
        if self._host is None or self._host.desc.nbytes < nbytes:
            self._host = None  # so that the old buffer and the new are never held together
            self._host = allocate(Desc(nbytes, "uint8"))
        memory = self._host.memory
        targets = [View(b.desc, memory, at + b.lead) for b, at in zip(bundles, starts, strict=True)]
        runs = []
        for bundle, at, target in zip(bundles, starts, targets, strict=True):
            if bundle.is_verbatim():
                runs.append((bundle.source.bytes(), memory.data[at : at + bundle.nbytes]))
            else:
                copy(bundle.source, target)
        copy_apart(runs)
        return targets
