"""The names and the checking of bases: files that hold what an incremental run's steps share."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

from mmstore.api.location import reading, resolve
from mmstore.contents.table import Contents
from mmstore.copy.read import fetch
from mmstore.errors import CorruptError, FormatError, WrongBaseError

PREFIX = "base-"
ATTRIBUTE = "mmstore.base"  # its own name, so that no other file passes for it
_NAME = re.compile(rf"{PREFIX}([0-9]{{12}})-[0-9a-f]{{16}}\.mms")

# What reading raises if a file, or the base that it needs, is no longer as it was saved.
DAMAGE = (FormatError, FileNotFoundError, WrongBaseError)


def new_name(step: int) -> str:
    """Return a name that no file has had, for a base that is written with `step`."""
    return f"{PREFIX}{step:012}-{os.urandom(8).hex()}.mms"


def first_step(name: str) -> int | None:
    """Return the step with which the base of this name was written. No lower one needs it.

    >>> first_step(new_name(1500)), first_step("base-model.mms")
    (1500, None)
    """
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


@contextmanager
def opened(path: str) -> Iterator[Contents]:
    """Give the contents of a file, of which any part can be read at any time, even at a URL."""
    with closing(resolve(path).open()) as source:
        yield source.contents()


def check_mark(base: Contents, path: str) -> None:
    """Raise `CorruptError` unless `base` is the file that was written under the name in `path`."""
    if base.attrs.get(ATTRIBUTE) != os.path.basename(path):
        raise CorruptError(f"{path} is not the base that was saved under this name. Copy it again")


def damage_in(path: str, *, thorough: bool = True) -> str | None:
    """Return what is wrong with the base at `path`. Only if `thorough` are its tensors read."""
    try:
        with reading(path) as base:
            check_mark(base, path)
            if thorough:
                fetch(base)
    except FileNotFoundError:
        return f"{path} is missing. Copy it again"
    except DAMAGE as error:
        return str(error)
    except OSError as error:
        if error.errno != errno.EIO:  # which is how a disk, or Btrfs, reports damage
            raise
        return f"{path} cannot be read: {error.strerror}"
    return None
