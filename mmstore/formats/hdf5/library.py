"""libhdf5, at arm's length. One flipped bit can make it loop for ever, so it runs in a child.

All files share one child, which lasts while an open file has datasets that only it can decode.
"""

import importlib.util
import itertools
import os
import threading
import weakref
from typing import Any

import numpy as np

from mmstore.errors import CorruptError, UnsupportedError
from mmstore.files.local import Readable
from mmstore.layout.dtypes import Array
from mmstore.optional import import_extra
from mmstore.system.child import Child
from mmstore.system.process import at_fork

_PROGRAM = os.path.join(os.path.dirname(__file__), "worker.py")
_NO_PLUGINS = {"HDF5_PLUGIN_PRELOAD": "::"}
_PIECE = 4 << 20
_tokens = itertools.count()


class _Shared:
    lock = threading.RLock()
    child: "weakref.ref[Child] | None" = None


at_fork(after_in_child=lambda: setattr(_Shared, "lock", threading.RLock()))


def running_child(name: str) -> Child:
    """Return the child, which ends with the last reference to it. `name` is the file in need."""
    with _Shared.lock:
        if (child := _Shared.child and _Shared.child()) and child.is_usable():
            return child
        try:
            child = Child(_PROGRAM, _NO_PLUGINS)
        except EOFError:
            import_extra("h5py", "hdf5", f"{name}, an HDF5 file,")
            raise UnsupportedError(
                f"{name}: HDF5 is read in a child process, and `sys.executable` did not start one "
                "that can import h5py. Convert the file with `mmstore convert`"
            ) from None
        _Shared.child = weakref.ref(child)
        return child


class Library:
    """The library's view of the HDF5 file in the `size` bytes of `source`."""

    def __init__(self, source: Readable, size: int) -> None:
        self._source, self.size, self._token = source, size, next(_tokens)
        self._child: Child | None = None
        self._is_released = False
        try:
            is_there = importlib.util.find_spec("h5py")  # which spares this process the import
        except (ImportError, ValueError):
            is_there = None
        if not is_there:
            import_extra("h5py", "hdf5", f"{source.name}, an HDF5 file,")

    def objects(self) -> dict[int, dict[str, Any]]:
        """Return a description of each group and dataset by its address, the root first."""
        found: dict[int, dict[str, Any]] = self._ask(None, np.empty(0, np.uint8), "it")
        return found

    def read(self, path: bytes, name: str, boxes: list[Any], out: Array) -> None:
        """Fill `out` with the bytes of some boxes of the dataset at `path`, known as `name`."""
        self._ask((path, boxes), out, f"tensor {name!r}")

    def decode_stored(self, path: bytes, name: str) -> None:
        """Raise any damage of a dataset, and pass over the parts that were never written."""
        self._ask((path, None), np.empty(0, np.uint8), f"tensor {name!r}")

    def release(self) -> None:
        """Stop keeping the child between calls."""
        self._child, self._is_released = None, True

    def _ask(self, request: object, out: Array, what: str) -> Any:
        with _Shared.lock:
            child = running_child(self._source.name)
            try:
                reply = self._exchange(child, request, out)
            except BaseException as error:
                child.stop()  # which may be in the middle of a message
                if not isinstance(error, EOFError):
                    raise
                reply = "failed", "libhdf5 crashed on it, or did not finish"
            if reply[0] == "done":
                self._child = None if self._is_released else child
                return reply[1]
            # Or the error's traceback would keep it running.
            self._child = None
            del child
        raise CorruptError(
            f"{self._source.name}: {what} is damaged, or is not HDF5 that h5py reads "
            f"({reply[1]}). Copy or download it again"
        )

    def _exchange(self, child: Child, request: object, out: Array) -> Any:
        child.send((self._token, self.size, request))
        while (reply := child.receive())[0] == "read":
            _, start, nbytes = reply
            for at in range(0, nbytes, _PIECE):
                piece = np.empty(min(_PIECE, nbytes - at), np.uint8)
                self._source.read_into(piece, start + at)
                child.send_bytes(piece)
        if reply[0] == "done":
            if reply[2] != out.size:  # the file has changed in place
                raise EOFError
            child.receive_into(out)
        return reply
