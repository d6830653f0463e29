"""The check that an object survives being saved and loaded."""

import io
import os
import tempfile
from collections.abc import Callable
from typing import Any

from mmstore.api.load import load
from mmstore.api.save import save
from mmstore.errors import MismatchError, UnregisteredError, UnsupportedError, an
from mmstore.testing._compare import filling_problems, loading_problems
from mmstore.testing._parts import is_any_array, parts_of
from mmstore.testing._scramble import scrambled_copy

_MAX_PROBLEMS = 40  # lines of a message


class _RefusedError(AssertionError, UnsupportedError):
    """An object holds data that cannot be saved. Callers catch one of its bases."""


class _UnfilledError(AssertionError, MismatchError):
    """An object's copy does not take what was saved of it. Callers catch one of its bases."""


def assert_round_trips(obj: Any) -> None:
    """Check that an object comes back whole from a path and from a pipe.

    What `load` returns must have the same bits, types, strides and ties. Then a deep copy has its
    arrays, numbers and strings changed, and `load(into=)` must bring back every one. Exempt are
    the unmarked settings and non-persistent buffers of torch modules, the settings of Flax nnx
    modules, and what a class has registered to `skip`.

    Args:
        obj: Anything that `save` takes. It is not changed.

    Raises:
        AssertionError: Something is lost, or cannot be saved. The message names it.

    >>> import numpy as np
    >>> from mmstore.testing import assert_round_trips
    >>> assert_round_trips({"weight": np.ones((2, 3)).T, "step": 7})
    """
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "object.mms")
        routes: dict[str, Callable[[], str | _Pipe]] = {"a path": lambda: path, "a pipe": _Pipe}
        for route, new_file in routes.items():
            try:
                save(obj, file := new_file(), sync=False)
            except UnsupportedError as error:
                raise _RefusedError(str(error)) from None
            try:
                problems = list(loading_problems(obj, load(file)))
            except UnregisteredError:  # a wrapper tensor, whose class only a target supplies
                problems = []
            if is_any_array(obj) or parts_of(obj) is not None:
                save(obj, file := new_file(), sync=False)
                target = scrambled_copy(obj)
                try:
                    problems += filling_problems(obj, load(file, into=target))
                except MismatchError as error:
                    raise _UnfilledError(f"loading into a changed copy failed: {error}") from error
            if problems:
                heading = f"{an(type(obj).__qualname__)} does not round-trip through {route}:"
                more = len(problems) - _MAX_PROBLEMS
                rest = [f"and {more:,} more"] if more > 0 else []
                raise AssertionError("\n  ".join([heading, *problems[:_MAX_PROBLEMS], *rest]))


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
