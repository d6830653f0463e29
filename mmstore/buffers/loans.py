"""Arrays that a writable store hands out: those it can take back, and those that cannot harm it."""

import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.system.mmap import Loan, address

# Makes an array or a framework's tensor refuse writes, for the cause that it is given.
Freeze = Callable[[Any, str], None]


def _freeze_array(array: Array, cause: str) -> None:
    array.flags.writeable = False


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


class RevocableLoan(Loan):
    """Bytes `start` to `stop` of a buffer's `data`, whose arrays can be made read-only later."""

    __slots__ = ("_cause", "_holders", "start", "stop", "writable")

    is_for_workers = False

    def __init__(
        self, data: Array, start: int, stop: int, owner: object, *, writable: bool
    ) -> None:
        super().__init__(address(data) + start, stop - start, (data, owner), writable=writable)
        self.start, self.stop, self.writable = start, stop, writable
        self._holders: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._cause: str | None = None

    def bytes(self) -> Array:
        """Return the bytes as a flat array."""
        self.track(array := np.asarray(self))
        return array

    def track(self, holder: Any, freeze: Freeze = _freeze_array) -> None:
        """Have `revoke` apply `freeze` to `holder`, if that is still alive."""
        self._holders[id(holder), freeze] = holder
        if self._cause:  # another thread has just been through the others
            freeze(holder, self._cause)

    def revoke(self, cause: str) -> None:
        """Make every holder refuse writes."""
        self._cause, self.writable = cause, False
        for reference in self._holders.valuerefs():
            if (holder := reference()) is not None:
                reference.key[1](holder, cause)


class StoreArray(np.ndarray[Any, np.dtype[Any]]):
    """An array over a store's file. It and its views turn read-only when the store lets go of it.

    NumPy keeps no list of an array's views, and only a subclass hears of each new one.
    """

    __slots__ = ("_loan",)
    __array_priority__ = -100.0  # any other operand decides the type of a result

    _loan: RevocableLoan

    def __array_finalize__(self, parent: object) -> None:
        if (loan := getattr(self.base, "_loan", None)) is not None:  # a copy has no such base
            self._loan = loan
            loan.track(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:  # it was the `out` of a ufunc
            return array
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if hasattr(self, "_loan") and self._loan.is_for_workers and self._loan.writable:
            return _read_only, (np.asarray(self),)  # or a worker would fill its copy in vain
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def track(holder: Any, data: Array, freeze: Freeze = _freeze_array) -> None:
    """Make `holder` refuse writes whenever `data`, the result of a `lend`, does."""
    if isinstance(loan := data.base, RevocableLoan):
        loan.track(holder, freeze)


def with_tracked_views(array: Array, data: Array) -> Array:
    """Return `array`, a view of the lent `data`, as one whose own views are tracked too."""
    if isinstance(loan := data.base, RevocableLoan) and loan.writable:
        loan.track(array)  # or NumPy would let a view of it be made writable again
        array = array.view(StoreArray)
        array._loan = loan
        loan.track(array)
    return array


class GuardedLoan(Loan):
    """The read-only bytes of `original`, as a private mapping of their file has them at `start`.

    torch ignores NumPy's read-only flag. Its write then stays in that mapping.
    """

    __slots__ = ("original", "start")

    def __init__(self, start: int, original: Array, mapping: object) -> None:
        super().__init__(start, original.size, mapping, writable=False)
        self.start, self.original = start, original


def unguarded(array: Array) -> Array:
    """Return `array` at the address that mmstore has it at, where an overlap can be seen."""
    base: Any = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if type(base) is not GuardedLoan or not array.size:
        return array
    offset = address(array) - base.start
    return np.ndarray(array.shape, array.dtype, base.original, offset, array.strides)
