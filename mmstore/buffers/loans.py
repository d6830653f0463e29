"""Arrays that a writable store hands out: those it can take back, and those that cannot harm it."""

import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from mmstore.buffers.overlap import assigned_to, operand_for
from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import Array
from mmstore.system.mmap import Loan, address

# Makes an array or a framework's tensor refuse writes, for the cause that it is given.
Freeze = Callable[[Any, str], None]

_WRITE_FIRST = {np.copyto, np.place, np.put, np.put_along_axis, np.putmask}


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

    # These three allow for an overlap with an array in another mapping of the file.

    def __setitem__(self, key: Any, value: Any) -> None:
        array = np.asarray(self)
        array[key] = assigned_to(array, value, array.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.pop("out", ())
        operands = list(map(_plain, inputs))
        options = {name: _plain(value) for name, value in options.items()}
        for target in inputs[:1] if method == "at" else outputs:
            if isinstance(target, StoreArray):
                if not target.flags.writeable:  # which `at` does not look at
                    raise ValueError("output array is read-only")
                operands = [operand_for(target, value) for value in operands]
                options = {name: operand_for(target, value) for name, value in options.items()}
        if outputs:
            options["out"] = tuple(map(_plain, outputs))
        result = getattr(ufunc, method)(*operands, **options)
        if not outputs:
            return result
        if not isinstance(result, tuple):
            return result if outputs[0] is None else outputs[0]
        return tuple(new if out is None else out for new, out in zip(result, outputs, strict=True))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shares_memory, np.may_share_memory):
            args = tuple(unguarded(a) if isinstance(a, np.ndarray) else a for a in args)
        target = args[0] if args and function in _WRITE_FIRST else kwargs.get("out")
        if isinstance(target, StoreArray):
            args = tuple(operand_for(target, value) for value in args)
            kwargs = {name: operand_for(target, value) for name, value in kwargs.items()}
        return super().__array_function__(function, types, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if hasattr(self, "_loan") and self._loan.is_for_workers and self._loan.writable:
            return _read_only, (np.asarray(self),)  # or a worker would fill its copy in vain
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class ReadOnlyStandIn(StoreArray):
    """What NumPy gets of a writable tensor that cannot give it a writable array.

    A plain read-only array would lose two writes in silence: `ufunc.at` ignores the flag, and
    `np.require` goes on with a copy.
    """

    __slots__ = ()

    @property
    def flags(self) -> Any:
        flags = super().flags
        return flags if flags.writeable else _StandInFlags(flags)


class _StandInFlags:
    __slots__ = ("_flags",)
    _flags: Any

    def __init__(self, flags: Any) -> None:
        object.__setattr__(self, "_flags", flags)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flags, name)

    def __setattr__(self, name: str, value: bool) -> None:
        setattr(self._flags, name, value)

    def __getitem__(self, name: str) -> Any:
        if name == "W":  # as `np.require` spells it, whatever it was given
            raise UnsupportedError(
                "NumPy cannot make a writable array of a tensor that is in a store, blocked or on "
                "a GPU, and a write to a copy would miss it; pass its numpy() or its copy()"
            )
        return self._flags[name]

    def __setitem__(self, name: str, value: bool) -> None:
        self._flags[name] = value

    def __repr__(self) -> str:
        return repr(self._flags)


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, StoreArray) else value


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
    """Return `array` at the address that mmstore has it at, to tell which tensor it is."""
    base: Any = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if type(base) is not GuardedLoan or not array.size:
        return array
    offset = address(array) - base.start
    return np.ndarray(array.shape, array.dtype, base.original, offset, array.strides)
