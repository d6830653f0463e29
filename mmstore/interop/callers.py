"""Telling what a library wants an array for, which NumPy's `__array__` has no argument to say.

Others raise when they meet a read-only array, but scikit-learn's `copy=False` goes on with a copy,
and the file would miss the change. pandas takes for its own what is no `ndarray`, so an edit of a
`Series` would change the file.
"""

import sys
from types import FrameType

_DEPTH = 6  # frames; `check_array` converts through one helper, and mmstore through two
_PANDAS = ("pandas.core.construction", "pandas.core.indexes.base")
_OPTIONS = ("copy", "copy_X", "copy_x")


def is_asking_to_write() -> bool:
    """Return whether the caller is `check_array`, on behalf of someone who said `copy=False`."""
    frame: FrameType | None = sys._getframe(1) if "sklearn" in sys.modules else None
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == "check_array" and _module(frame).startswith("sklearn."):
            return not frame.f_locals.get("copy") and _is_for_writing(frame)
        frame = frame.f_back
    return False


def is_asking_to_keep() -> bool:
    """Return whether the `__array__` that called this one's caller serves a `Series` or `Index`."""
    frame = sys._getframe(2).f_back if "pandas" in sys.modules else None
    return frame is not None and _module(frame) in _PANDAS


def _is_for_writing(check: FrameType) -> bool:
    caller = check
    while caller.f_back and _module(caller).startswith("sklearn.utils."):
        caller = caller.f_back
    if not _module(caller).startswith("sklearn."):
        return bool(check.f_locals.get("force_writeable"))
    # Its own estimators pass that flag even to read. Elsewhere `copy=False` is a mere default.
    names = caller.f_locals
    if _module(caller).startswith("sklearn.preprocessing.") and names.get("copy") is not None:
        return not names["copy"]
    return any(getattr(names.get("self"), option, True) is False for option in _OPTIONS)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
