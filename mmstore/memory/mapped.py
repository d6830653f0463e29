"""Memory that is one region of a file, and holds no descriptor."""

import numpy as np

from mmstore.memory.files import File
from mmstore.memory.images import find_bytes
from mmstore.memory.view import Loan, Memory, Reference
from mmstore.memory.windows import Window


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
