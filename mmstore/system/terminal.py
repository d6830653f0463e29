"""The standard streams of a command, and whether a terminal is behind them."""

import errno
import os
import stat
import sys
from typing import IO, Any

from mmstore.system import backend


def discard_standard_output() -> None:
    """Point descriptor 1 at the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def is_interactive(stream: IO[Any]) -> bool:
    """Return whether a standard stream is a terminal. On Windows, `isatty` says so of NUL too."""
    if sys.platform == "win32" and stream.isatty():
        import ctypes
        import msvcrt

        try:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        except (OSError, ValueError):  # an editor's stand-in for one
            return True
        return bool(ctypes.WinDLL("kernel32").GetConsoleMode(handle, (ctypes.c_uint32 * 1)()))
    return stream.isatty()


def is_terminal(path: str) -> bool:
    """Return whether `path` is a terminal."""
    # Opening a named pipe would end its reader.
    if backend.is_pipe_name(path) or not stat.S_ISCHR(os.stat(path).st_mode):
        return False
    if sys.platform == "win32":  # its other devices are the console and the ports
        return os.path.abspath(path).upper() != "\\\\.\\NUL"
    with open(os.open(path, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK), "wb") as device:
        return device.isatty()


def is_standard_output(path: str) -> bool:
    """Return whether `path` names what `sys.stdout` writes to."""
    if path == os.devnull or backend.is_pipe_name(path):
        return False
    try:
        status = os.stat(path)
        # On Windows all pipes and devices have the number 0.
        return bool(status.st_ino) and os.path.samestat(status, os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def is_closed_pipe(error: BaseException) -> bool:
    """Return whether `error` says that the reader has gone. Windows's C runtime gives EINVAL."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        is_of_a_stream = error.filename is None and error.winerror is None
        return is_of_a_stream and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)
