"""NumPy arrays over addresses, and the addresses of arrays."""

import ctypes

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import CACHE_LINE

copy_briefly = ctypes.PyDLL(None).memmove  # keeps the GIL, which would take longer to get back
copy_briefly.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Loan:
    """The base object of an array over foreign bytes. It lives as long as any array made of it."""

    __slots__ = ("__array_interface__", "__weakref__", "owner")

    def __init__(self, start: int, nbytes: int, owner: object, *, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            # NumPy takes a null pointer to mean "no memory", even for zero bytes.
            "data": (start or CACHE_LINE, not writable),
        }


def address(array: Array) -> int:
    """Return the address of element zero."""
    return array.ctypes.data


def bytes_at(start: int, nbytes: int) -> Array:
    """Return the bytes at an address, which the caller keeps alive."""
    return np.asarray(Loan(start, nbytes, None, writable=True))


def borrow(data: Array, *, writable: bool) -> Array:
    """Return `data` under a new `Loan`. NumPy will not let a read-only one be made writable."""
    return np.asarray(Loan(address(data), data.size, data, writable=writable))
