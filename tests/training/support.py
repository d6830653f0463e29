"""Telling what is mapped, and killing, on any system and with no framework."""

import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np

from mmstore.system.file import identity_at
from mmstore.system.mmap import place_finder
from tests.systems import WINDOWS

# A fork spares each process the imports.
PROCESSES = multiprocessing.get_context("spawn" if WINDOWS else "fork")
KILLED = -signal.SIGTERM if WINDOWS else -signal.SIGKILL  # the `exitcode` after `Process.kill`
KILLED_ITSELF = 9 if WINDOWS else -9  # the status after `os.kill(os.getpid(), 9)`


def is_mapped(tensor, path):
    """Return whether an array or a torch tensor starts in a mapping of the file at `path`."""
    start = tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()
    if WINDOWS or not os.path.exists("/proc/self/maps"):
        place = place_finder()(start)
        return bool(place) and place[0] == identity_at(os.fspath(path))
    rows = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    spans = [row[0].split("-") for row in rows if row[4] == str(path.stat().st_ino)]
    return any(int(first, 16) <= start < int(last, 16) for first, last in spans)
