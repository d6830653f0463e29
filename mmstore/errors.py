"""The errors that mmstore raises. Failures of the operating system stay `OSError`."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path


class Error(Exception):
    """The base of mmstore's errors. Failures of the operating system stay `OSError`.

    >>> import mmstore as mm
    >>> try:
    ...     mm.Desc((2, 3), "float32", "nchw")
    ... except mm.Error as error:
    ...     print(type(error).__name__, error)
    LayoutError layout 'nchw' has 4 axes, but shape (2, 3) has 2
    """


class LayoutError(Error, ValueError):
    """A shape, tag, stride or offset is invalid, or the layout cannot serve this use."""


class MismatchError(Error, ValueError):
    """Two things that must agree do not: a source and its target, or a `Desc` and a file.

    Attributes:
        missing, unexpected, mismatched: From a load into a target, the full lists of names that
            `mmstore.match` gives. Otherwise they are empty.

    >>> import mmstore as mm, numpy as np
    >>> try:
    ...     mm.transfer({"w": np.ones(2)}, {"w": np.zeros(2), "b": np.zeros(1)})
    ... except mm.MismatchError as error:
    ...     print(error.missing)
    ['b']
    """

    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()
    mismatched: Sequence[str] = ()


class FormatError(Error, ValueError):
    """A file is not in a format that mmstore reads, or breaks that format's rules."""


class CorruptError(FormatError):
    """A file is cut short or fails a checksum."""


class BusyError(Error, RuntimeError):
    """Another writer has the file, or a writable array holds bytes that would have to move."""


class UnsupportedError(Error, TypeError, ValueError):
    """mmstore cannot do this with such a value, or in the mode that the file was opened in."""


class UnregisteredError(Error, LookupError):
    """Rebuilding a network takes a class or a function that has not been registered."""


class DeviceError(Error, RuntimeError):
    """A tensor or a `device` argument names a device that cannot be used, or a GPU has failed."""


class HostOnlyError(DeviceError, UnsupportedError):
    """A tensor on a GPU was given to something that maps files. Callers catch one of its bases."""


class UnknownNameError(MismatchError, KeyError):
    """A file has no tensor or snapshot of this name. Callers catch one of its bases."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class WrongBaseError(MismatchError):
    """A delta was given another base than the one that it was saved against."""


class MissingBaseError(WrongBaseError, FileNotFoundError):
    """The base of a delta cannot be found. Callers catch one of its bases."""

    is_file = True  # and not a network in memory


class TooLargeError(MemoryError, UnsupportedError):
    """What was to be loaded or mapped does not fit in memory. Callers catch one of its bases."""


def an(name: object) -> str:
    """Return the name of a class with its article, for a message.

    >>> an("int"), an("OrderedDict"), an("ndarray"), an("uint8"), an("list")
    ('an int', 'an OrderedDict', 'an ndarray', 'a uint8', 'a list')
    """
    return f"{'an' if str(name).lower().startswith((*'aeio', 'nd')) else 'a'} {name}"


class StaleError(BusyError):
    """A checksum failed because a writer has since changed the tensor."""


def listing(names: Sequence[str], limit: int = 20) -> str:
    """Return some tensors' names for a message.

    >>> listing(["a", "b", "c"], 2)
    "'a', 'b' and 1 more"
    """
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest


def warn(message: str) -> None:
    """Issue a warning that points at the line that called mmstore."""
    package, frame, level = Path(__file__).parent, sys._getframe(), 1
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
