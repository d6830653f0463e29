"""Arrays that a writable store hands out: those it can take back, and those that cannot harm it."""

import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.system.mmap import Loan, address

# Makes an array or a framework's tensor refuse writes, for the cause that it is given.
Freeze = Callable[[Any, str], None]

_COMPARE_ADDRESSES = {np.copyto, np.put, np.putmask, np.shares_memory, np.may_share_memory}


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
        return array[()] if return_scalar else np.asarray(array)

    # These three let NumPy see an overlap with a read-only array from before this one.

    def __setitem__(self, key: Any, value: Any) -> None:
        np.asarray(self)[key] = _plain(value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out")
        options = {name: _plain(value) for name, value in options.items()}
        if outputs:
            options["out"] = tuple(map(_plain, outputs))
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        if not outputs:
            return result
        if not isinstance(result, tuple):
            return result if outputs[0] is None else outputs[0]
        return tuple(new if out is None else out for new, out in zip(result, outputs, strict=True))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _COMPARE_ADDRESSES:
            args = tuple(map(_plain, args))
        return super().__array_function__(function, types, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if hasattr(self, "_loan") and self._loan.is_for_workers and self._loan.writable:
            return _read_only, (np.asarray(self),)  # or a worker would fill its copy in vain
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _plain(value: Any) -> Any:
    if type(value) is StoreArray:
        return np.asarray(value)
    return unguarded(value) if type(value) is np.ndarray else value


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
