"""Buffers that are part of a mapped file."""

import weakref
from typing import Any

import numpy as np

from mmstore.buffers.base import Memory, Reference, Stored
from mmstore.files.local import Image, open_same
from mmstore.layout.dtypes import Array
from mmstore.system.file import File, Identity, cut_short
from mmstore.system.mmap import Window
from mmstore.system.pointers import Loan

_found: "weakref.WeakValueDictionary[Any, Image]" = weakref.WeakValueDictionary()


class ImageMemory(Memory):
    """`nbytes` of an image from `start` on, which the caller has checked that it has."""

    __slots__ = ("_located", "_nbytes", "image", "start")

    def __init__(self, image: Image, start: int, nbytes: int) -> None:
        self.image, self.start, self._nbytes = image, start, nbytes
        self._located: tuple[int, object] | None = None

    @property
    def data(self) -> Array:
        self._located = self._located or self.image.locate(self.start, self._nbytes)
        return np.asarray(Loan(self._located[0], self._nbytes, self, writable=True))

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def why_read_only(self) -> str | None:
        return self.image.why_read_only()

    def stored(self) -> Stored | None:
        return Stored(self.image, self.start, shadowed=self.image.mode == "c")

    def is_only_in_file(self) -> bool:
        image = self.image
        is_plain = type(self) is ImageMemory and type(image) is Image
        return is_plain and image.mode == "r" and not image.is_mapped

    def place(self) -> tuple[object, int] | None:
        return self.image.identity, self.image.base + self.start

    def reference(self) -> Reference | None:
        image = self.image
        if image.mode == "c" or image.file.path is None:
            return None
        return find_bytes, (image.file.path, image.identity, image.base + self.start, self.nbytes)


def find_bytes(path: str, identity: Identity, start: int, nbytes: int) -> Memory:
    """Return read-only memory for a pickled tensor. Those of one file share a mapping."""
    file = open_same(path, identity)
    if nbytes and file.size() < start + nbytes:
        raise cut_short(path, file.size(), start + nbytes)
    return ImageMemory(_found.setdefault(identity, Image(file)), start, nbytes)


class MappedMemory(Memory):
    """`nbytes` of a file from `start` on. Writes reach the file unless `mode` is "r" or "c"."""

    __slots__ = ("_identity", "_mode", "_name", "_path", "_start", "_window")

    def __init__(self, file: File, start: int, nbytes: int, mode: str) -> None:
        self._start, self._mode, self._name = start, mode, file.name
        self._path, self._identity = file.path, file.identity()
        shared = mode not in ("r", "c")
        window = Window(file, start, start + nbytes, shared=shared, identity=self._identity)
        self._window = window
        super().__init__(np.asarray(Loan(window.address(start), nbytes, window, writable=True)))

    def why_read_only(self) -> str | None:
        if self._mode != "r":
            return None
        return f"{self._name} is mapped with mode 'r'; map it with mode 'r+' or 'c'"

    def flush(self, start: int, stop: int) -> None:
        if self._mode not in ("r", "c"):
            self._window.sync(self._start + start, self._start + stop)

    def place(self) -> tuple[object, int]:
        return self._identity, self._start

    def reference(self) -> Reference | None:
        if self._mode == "c" or self._path is None:
            return None
        return find_bytes, (self._path, self._identity, self._start, self.nbytes)
