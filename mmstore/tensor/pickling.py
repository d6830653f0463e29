"""The bytes of a pickled tensor: its values, or for a worker process a reference to its file."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU, Buffer, Lease, Reference, View
from mmstore.buffers.devices import allocate
from mmstore.copy.run import converted
from mmstore.errors import Error
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import packed
from mmstore.system.mmap import borrow

# Never imported here, since it imports `socket`, which few programs need.
_REDUCTION = "multiprocessing.reduction"
# The modules that pickle a task for a process on this machine. joblib has a copy of loky.
_SENDERS = (_REDUCTION, "loky.backend.reduction", "joblib.pool", "dask.local")
_registered: set[type] = set()


def register_for_workers(kind: type, reduce: Callable[[Any], tuple[Any, ...]]) -> None:
    """Have `multiprocessing` pickle `kind` with `reduce`, if it has been imported."""
    if kind in _registered:
        return
    if pickler := getattr(sys.modules.get(_REDUCTION), "ForkingPickler", None):
        pickler.register(kind, reduce)
        _registered.add(kind)


def is_for_worker() -> bool:
    """Return whether the calling `__reduce__` serves a pool of processes.

    `multiprocessing` may have been imported too late to register with, and the others cannot be.
    """
    caller = sys._getframe(1).f_back
    while caller and "pickle" in str(caller.f_globals.get("__name__")):  # such as cloudpickle
        caller = caller.f_back
    return caller is not None and str(caller.f_globals.get("__name__")).endswith(_SENDERS)


def by_value(view: View, why_read_only: str | None) -> tuple[Reference, Desc]:
    """Return the call that makes a copy of the values of `view`, and the copy's layout."""
    desc = packed(view.desc)
    # Otherwise the pickler reads the file itself, so a large tensor is not first put on the heap.
    if view.buffer.device != CPU or desc != view.desc:
        view = converted(view, desc)
    data = view.buffer.lend_implicitly(view.offset, view.stop)  # protocol 5 hands it to the caller
    return (from_values, (borrow(data, writable=False), why_read_only)), desc


def from_values(values: Array, why_read_only: str | None) -> Buffer:
    """Return a copy of `values`, which may be read-only, misaligned, or the original's memory."""
    data = allocate(Desc(values.size, "uint8")).bytes()
    np.copyto(data, values)
    return Buffer(data) if why_read_only is None else _ReadOnlyCopy(data, why_read_only)


def found(reference: Reference) -> Buffer:
    """Return the buffer of a reference, or one that raises at its first use why there is none.

    An error while a task is unpickled kills a `Pool`'s worker, and the pool then waits for ever.
    """
    find, arguments = reference
    try:
        return find(*arguments)
    except (Error, OSError) as error:
        return _Missing(reference, copy.copy(error))  # without the traceback, and its open files


class _ReadOnlyCopy(Buffer):
    __slots__ = ("_cause",)

    def __init__(self, data: Array, cause: str) -> None:
        super().__init__(data)
        self._cause = cause

    def why_read_only(self) -> str:
        return self._cause


class _Missing(Buffer):
    __slots__ = ("_error", "_reference")

    def __init__(self, reference: Reference, error: Exception) -> None:
        self._reference, self._error = reference, error

    @property
    def data(self) -> Array:
        raise copy.copy(self._error)

    def why_read_only(self) -> str:
        return str(self._error)

    def lease(self) -> Lease | None:
        return None

    def reference(self) -> Reference:
        return self._reference
