"""Copying a state aside, so that training can go on while the copy is written."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.memory.contents import Contents
from mmstore.memory.copying import copy
from mmstore.memory.reading import fetch
from mmstore.memory.ties import Bundle
from mmstore.memory.view import CPU, View, allocate
from mmstore.memory.workers import CHUNK, run_all, threads_for
from mmstore.native.packing import pack, to_bundles

_Run: TypeAlias = tuple[Array, Array]  # some bytes, and their place in the buffer
_SHARES = 2  # for each thread at least, so that a slow one does not keep the others waiting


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
        from mmstore.memory.gpu.staging import Stage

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
        threads = threads_for(nbytes)
        # Only past tens of megabytes does libc's memcpy bypass the cache, which is much faster.
        share = max(CHUNK, nbytes // (threads * _SHARES))
        run_all(lambda: _copy_each, list(_batches(runs, share)), threads)
        return targets


def _batches(runs: Sequence[_Run], share: int) -> Iterator[list[_Run]]:
    """Yield the copies, with those over `share` bytes cut and those under a chunk joined."""
    batch: list[_Run] = []
    size = 0
    for old, new in runs:
        if old.size > share:
            count = -(-old.size // share)
            pieces = zip(np.array_split(old, count), np.array_split(new, count), strict=True)
            yield from ([run] for run in pieces)
            continue
        batch.append((old, new))
        if (size := size + old.size) >= CHUNK:
            yield batch
            batch, size = [], 0
    yield batch


def _copy_each(runs: list[_Run]) -> None:
    for old, new in runs:
        new[:] = old
