"""`Version`: what was at a path when it was opened, and whether something newer is there now."""

import math
import numbers
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mmstore.errors import UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.files.stream import on_disk
from mmstore.native.journal import Heads, newest_sequence
from mmstore.native.reader import read_root
from mmstore.native.records import Journal
from mmstore.native.superblock import Root
from mmstore.system.file import Identity, birth, identity_at, stamp_at

Stamp = tuple[Identity, ...]

# The files of a directory that a save puts in place last, or that are all of a model.
_LAST = re.compile(
    r"[^.].*\.(index|index\.json|safetensors|bin)|model\.mms|index\.mmsi|checkpoint"
    r"|zarr\.json|\.zgroup|\.zarray|\.metadata"
)
_BELOW = ("refs/main", "variables/variables.index")
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01  # seconds between two looks
_IDLE = 50  # a pause lasts at least this many times the processor time of a look


def stamp_of(path: str) -> Stamp:
    """Return a value that changes with each save to a file, a directory or a prefix.

    It is empty while nothing is there.
    """
    try:
        names = sorted(filter(_LAST.fullmatch, os.listdir(path)))
    except OSError as error:
        # Listing a file gives another error on each system.
        is_usual = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
        if not is_usual and os.path.isdir(path):
            raise
        stamp = stamp_at(path) or stamp_at(f"{path}.index")
        return (stamp,) if stamp else ()
    if any(name.endswith(".index.json") for name in names):
        names = [name for name in names if not _SHARD.fullmatch(name)]
    stamps = [stamp_at(os.path.join(path, name)) for name in (*names, *_BELOW)]
    return (identity_at(path), *filter(None, stamps)) if any(stamps) else ()


def stamp_of_file(local: LocalFile) -> Stamp:
    """Return what `stamp_of` gives for the path of an open file, while that file is there."""
    file = on_disk(local).file
    return (file.stamp(),) if file.fd >= 0 else ()


@dataclass(frozen=True)
class Version:
    """The files that were at `path`, which have no commits."""

    path: str
    stamp: Stamp

    def is_outdated(self) -> bool:
        """Return whether there is a newer one."""
        return stamp_of(self.path) not in ((), self.stamp)


@dataclass(frozen=True)
class Commit(Version):
    """A commit of the native file `local`, whose `stamp` is its time of birth at `path`.

    A trainer's commits have the `sequence` of its `journal`, and no root of their own.
    """

    local: LocalFile = field(compare=False)
    identity: Identity
    root: Root
    journal: Journal | None = field(compare=False)
    sequence: int
    _heads: Heads = field(default_factory=dict, compare=False)

    def is_outdated(self) -> bool:
        local, path = self.local, self.path
        if not (local.file.is_at(path) and (birth(path),) == self.stamp) and os.path.exists(path):
            return True
        if read_root(local) != self.root:
            return True
        journal = self.journal
        return bool(journal and newest_sequence(local, journal, self._heads) > self.sequence)


def deadline_after(timeout: float | None) -> float:
    """Return the monotonic time at which `timeout` seconds will have passed."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise UnsupportedError(f"timeout must be None, or 0 or more seconds, got {timeout!r}")
    return time.monotonic() + float(timeout)


def wait_for_newer(current: Callable[[], Version], deadline: float) -> bool:
    """Return `True` once the `current` version is outdated, or `False` at the `deadline`.

    It polls, since inotify(7) is not portable, and would wake for every write of a commit.
    """
    version, pause = current(), _FIRST_PAUSE
    while True:
        start = time.thread_time()
        if (now := current()) != version:  # an equal one would not remember what has been read
            version = now
        if version.is_outdated():
            return True
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(left, max(pause, _IDLE * (time.thread_time() - start))))
        pause = min(2 * pause, _LONGEST_PAUSE)
