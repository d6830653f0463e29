"""The check that an object survives being saved and loaded."""

import io
import os
import tempfile
from typing import Any

from mmstore.api.transfers import load, save
from mmstore.errors import UnsupportedError, an
from mmstore.memory.exchange import is_array
from mmstore.testing._comparing import filling_problems, loading_problems
from mmstore.testing._inspecting import parts_of
from mmstore.testing._scrambling import scrambled_copy


class _RefusedError(AssertionError, UnsupportedError):
    """An object holds data that cannot be saved. Callers catch one of its bases."""


def assert_round_trips(obj: Any) -> None:
    """Raise `AssertionError` unless `obj` comes back whole from a path and from a pipe.

    What `load` returns must have the same bits, types, strides and ties. Then a deep copy has its
    arrays, numbers and strings changed, and `load(into=)` must bring back every one. Exempt are
    the unmarked settings and non-persistent buffers of torch modules. `obj` is not changed.
    """
    with tempfile.TemporaryDirectory() as folder:
        routes = {"a path": os.path.join(folder, "object.mms"), "a pipe": _Pipe()}
        for route, file in routes.items():
            try:
                save(obj, file, sync=False)
            except UnsupportedError as error:
                raise _RefusedError(str(error)) from None
            problems = list(loading_problems(obj, load(file)))
            if is_array(obj) or parts_of(obj) is not None:
                save(obj, file, sync=False)
                problems += filling_problems(obj, load(file, into=scrambled_copy(obj)))
            if problems:
                heading = f"{an(type(obj).__qualname__)} does not round-trip through {route}:"
                raise AssertionError("\n  ".join([heading, *problems]))


class _Pipe(io.RawIOBase):
    """A channel that cannot seek, and moves bytes in short pieces of an awkward size."""

    _PIECE = 4093

    def __init__(self) -> None:
        self._held = bytearray()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._held += data[: self._PIECE]
        return min(len(data), self._PIECE)

    def readinto(self, out: Any, /) -> int:
        count = min(len(out), len(self._held), self._PIECE)
        out[:count] = self._held[:count]
        del self._held[:count]
        return count
