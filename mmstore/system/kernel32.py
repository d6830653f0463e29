"""The Win32 calls that the standard library lacks, and their errors in the terms of POSIX."""

import ctypes
import errno
import msvcrt
import os
import time
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

FILE_NOT_FOUND, ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION, HANDLE_EOF = 2, 5, 32, 33, 38
FILE_EXISTS, ALREADY_EXISTS, INVALID_ADDRESS, USER_MAPPED_FILE = 80, 183, 487, 1224
UNSUPPORTED = (1, 50, 87, 120)  # no such function, not supported, bad parameter, not implemented
INVALID_HANDLE = c_void_p(-1).value

# Any other is EIO. Python's own table gives EINVAL, which callers take for "not supported".
_ERRNOS = {
    errno.ENOENT: (FILE_NOT_FOUND, 3, 15, 53, 67, 161),
    errno.EMFILE: (4,),
    errno.EACCES: (ACCESS_DENIED, SHARING_VIOLATION, 65, 1314),
    errno.EBADF: (6,),
    errno.ENOMEM: (8, 14, 1450, 1455),
    errno.EXDEV: (17,),
    errno.EROFS: (19,),
    errno.EAGAIN: (LOCK_VIOLATION,),
    errno.ENOSPC: (39, 112, 1295),
    errno.EEXIST: (FILE_EXISTS, ALREADY_EXISTS),
    errno.EINVAL: (*UNSUPPORTED, 123),
    errno.ENAMETOOLONG: (206,),
    errno.EFBIG: (223,),
    errno.ENOTDIR: (267,),
    errno.EBUSY: (USER_MAPPED_FILE,),
    errno.ELOOP: (1921,),
}
_ERRNO_OF = {code: number for number, codes in _ERRNOS.items() for code in codes}

_KERNEL32 = ctypes.WinDLL("kernel32", use_last_error=True)
_ADVAPI32 = ctypes.WinDLL("advapi32", use_last_error=True)
_KEEPING_THE_GIL = ctypes.PyDLL("kernel32", use_last_error=True)
_P, _W, _D, _Z = c_void_p, c_wchar_p, c_uint32, c_size_t


def _declare(name: str, result: Any, *arguments: Any, library: ctypes.CDLL = _KERNEL32) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


CloseHandle = _declare("CloseHandle", c_int, _P)
CreateEventW = _declare("CreateEventW", _P, _P, c_int, c_int, _W)
CreateFileW = _declare("CreateFileW", _P, _W, _D, _D, _P, _D, _D, _P)
CreateFileMappingW = _declare("CreateFileMappingW", _P, _P, _P, _D, _D, _D, _W)
DeleteFileW = _declare("DeleteFileW", c_int, _W)
DeviceIoControl = _declare("DeviceIoControl", c_int, _P, _D, _P, _D, _P, _D, _P, _P)
FlushFileBuffers = _declare("FlushFileBuffers", c_int, _P)
FlushViewOfFile = _declare("FlushViewOfFile", c_int, _P, _Z)
GetCurrentProcess = _declare("GetCurrentProcess", _P)
GetFileInformationByHandleEx = _declare("GetFileInformationByHandleEx", c_int, _P, c_int, _P, _D)
GetFileSecurityW = _declare("GetFileSecurityW", c_int, _W, _D, _P, _D, _P, library=_ADVAPI32)
GetFinalPathNameByHandleW = _declare("GetFinalPathNameByHandleW", _D, _P, _P, _D, _D)
GetMappedFileNameW = _declare("K32GetMappedFileNameW", _D, _P, _P, _P, _D)
GetProcessAffinityMask = _declare("GetProcessAffinityMask", c_int, _P, _P, _P)
GetVolumeInformationByHandleW = _declare(
    "GetVolumeInformationByHandleW", c_int, _P, _P, _D, _P, _P, _P, _P, _D
)
GlobalMemoryStatusEx = _declare("GlobalMemoryStatusEx", c_int, _P)
LockFileEx = _declare("LockFileEx", c_int, _P, _D, _D, _D, _D, _P)
MapViewOfFileEx = _declare("MapViewOfFileEx", _P, _P, _D, _D, _D, _Z, _P)
MoveFileExW = _declare("MoveFileExW", c_int, _W, _W, _D)
ReadFile = _declare("ReadFile", c_int, _P, _P, _D, _P, _P)
ReOpenFile = _declare("ReOpenFile", _P, _P, _D, _D, _D)
SetFileInformationByHandle = _declare("SetFileInformationByHandle", c_int, _P, c_int, _P, _D)
SetFileSecurityW = _declare("SetFileSecurityW", c_int, _W, _D, _P, library=_ADVAPI32)
UnlockFileEx = _declare("UnlockFileEx", c_int, _P, _D, _D, _D, _P)
UnmapViewOfFile = _declare("UnmapViewOfFile", c_int, _P)
VirtualAlloc = _declare("VirtualAlloc", _P, _P, _Z, _D, _D)
VirtualFree = _declare("VirtualFree", c_int, _P, _Z, _D)
VirtualProtect = _declare("VirtualProtect", c_int, _P, _Z, _D, _P)
VirtualQuery = _declare("VirtualQuery", _Z, _P, _P, _Z)
WriteFile = _declare("WriteFile", c_int, _P, _P, _D, _P, _P)

unmap_with_gil = _declare("UnmapViewOfFile", c_int, _P, library=_KEEPING_THE_GIL)
map_with_gil = _declare("MapViewOfFileEx", _P, _P, _D, _D, _D, _Z, _P, library=_KEEPING_THE_GIL)

handle_of = msvcrt.get_osfhandle
last_error = ctypes.get_last_error


def failure(*filename: str) -> OSError:
    """Return the `OSError` for the call that has just failed on this thread."""
    code = last_error()
    number = _ERRNO_OF.get(code, errno.EIO)
    # A missing file reads as it does from `open`, and on the other systems.
    text = os.strerror(number) if number == errno.ENOENT else ctypes.FormatError(code)
    return OSError(number, text, *filename)


def check(result: Any, *filename: str) -> Any:
    """Return the result of a call, or raise if it says that the call failed."""
    if not result or result == INVALID_HANDLE:
        raise failure(*filename)
    return result


def halves(number: int) -> tuple[int, int]:
    """Return the low and the high 32 bits."""
    return number & 0xFFFFFFFF, number >> 32


def overlapped(offset: int) -> "ctypes.Array[c_uint64]":
    """Return the OVERLAPPED that gives a call its place in a file."""
    return (c_uint64 * 4)(0, 0, offset, 0)


def attempts(seconds: float = float("inf")) -> Iterator[None]:
    """Yield at once, and then after ever longer pauses. Ctrl-C cannot end a wait in the kernel."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
        yield
