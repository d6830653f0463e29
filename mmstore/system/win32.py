"""The back end for Windows: files and names here, with locks and mappings beside it.

The C runtime's descriptors are used throughout, but over handles that let others move and remove
their file, which `os.open` does not.
"""

import ctypes
import errno
import msvcrt
import os
import re
import select
import shutil
import stat
import struct
import sys
import time
from contextlib import suppress
from ctypes import byref, c_int64, c_size_t, c_uint16, c_uint32
from typing import Any, TextIO

import numpy as np
import xxhash

from mmstore.system import kernel32 as k
from mmstore.system.base import DiskSpace, Identity
from mmstore.system.win32_locks import Win32Locks
from mmstore.system.win32_memory import Win32Memory

_READ, _WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_ALL, _SHARE_DELETE = 7, 4
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_OR_DIRECTORY, _NO_FOLLOW = 0x02000000, 0x00200000  # FILE_FLAG_BACKUP_SEMANTICS, OPEN_REPARSE_POINT
_REPLACE_EXISTING, _WRITE_THROUGH, _POSIX_SEMANTICS = 1, 8, 2
_STANDARD_INFO, _END_OF_FILE_INFO, _RENAME_INFO_EX = 1, 6, 22
_SET_SPARSE, _DACL = 0x900C4, 4
_AUTO_INHERITED, _AUTO_INHERIT_REQUIRED = 0x400, 0x100
_AS_OPENED, _BY_DEVICE = 8, 2  # FILE_NAME_OPENED and VOLUME_NAME_NT
_NO_NUMBER, _ON_DISK = (0, 2**64 - 1, 2**128 - 1), (stat.S_IFREG, stat.S_IFDIR)
_THIN = stat.FILE_ATTRIBUTE_SPARSE_FILE | stat.FILE_ATTRIBUTE_COMPRESSED
_IN_USE = (k.ACCESS_DENIED, k.SHARING_VIOLATION, k.USER_MAPPED_FILE)
_MAX_TRANSFER = 16 << 20  # a network share refuses much more at once
_SHORT_PATH, _LONG_PATH = 260, 32768
_DEVICE_ROOT, _DEVICES = "\\\\.\\", ("NUL", "CON", "CONIN$", "CONOUT$")
_PIPE = re.compile(r"[\\/]{2}[^\\/]+[\\/]pipe[\\/]", re.IGNORECASE)
# Seconds for which a virus scanner, an indexer or a rename may keep others from a file.
_MOMENT = 0.1
_BUSY = "It is open or mapped, here or in another program, so Windows leaves it as it is"


class Win32(Win32Locks, Win32Memory):
    """The calls that differ between platforms, made with Win32."""

    # NTFS counts the uses of a file's number in it.
    has_lasting_identity = protects_open_files = True
    has_dir_fd = False

    # Files

    def open(self, path: str, flags: int, directory: int | None = None) -> int:
        how = _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
        return _descriptor(
            self._open(path, _rights(flags), _CREATE_NEW if flags & os.O_EXCL else how)
        )

    def _open(self, path: str, rights: int, how: int) -> int:
        if "\0" in path:
            raise ValueError("embedded null byte")
        for _ in k.attempts(_MOMENT):
            handle: int = k.CreateFileW(path, rights, _SHARE_ALL, None, how, _OR_DIRECTORY, None)
            if handle != k.INVALID_HANDLE or k.last_error() not in _IN_USE:
                break
        k.check(handle, path)
        return handle

    def reopen(self, fd: int, path: str | None, flags: int) -> int | None:
        handle = k.ReOpenFile(k.handle_of(fd), _rights(flags), _SHARE_ALL, 0)
        # Some file systems go by the name that the file had, which may be another's by now.
        new = None if handle == k.INVALID_HANDLE else self._if_same(_descriptor(handle), fd)
        return super().reopen(fd, path, flags) if new is None else new

    def allows(self, fd: int, flags: int) -> bool:
        return True  # or its first use is refused: no mode of a handle misplaces a write

    def path_of(self, fd: int) -> str | None:
        handle, standard = k.handle_of(fd), ctypes.create_string_buffer(24)
        if (
            not k.GetFileInformationByHandleEx(handle, _STANDARD_INFO, standard, len(standard))
            or standard.raw[20]  # DeletePending
            or not (name := _final_name(fd, 0))
        ):
            return None
        # As `realpath` spells it: without the prefix for long paths, where that can be done.
        plain = name.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")
        return plain if len(plain) < _SHORT_PATH or os.path.exists(plain) else name

    def identity(self, fd: int) -> Identity:
        status = os.fstat(fd)
        if status.st_ino not in _NO_NUMBER or stat.S_IFMT(status.st_mode) not in _ON_DISK:
            return status.st_dev, status.st_ino
        # Some shares and cloud drives number no file, and one's bytes could be taken for another's.
        name = os.fsencode(os.path.normcase(_any_path(fd)))
        return status.st_dev, status.st_ino, xxhash.xxh3_64_intdigest(name)

    def status(self, path: str | int) -> os.stat_result:
        if isinstance(path, int):
            return os.fstat(path)
        # Where `os.stat` is refused a file that is in use, it answers with no device or number.
        fd = _descriptor(self._open(path, 0, _OPEN_EXISTING))
        try:
            return os.fstat(fd)
        finally:
            os.close(fd)

    def reuses_identities(self, fd: int) -> bool:
        # On FAT and exFAT a file's number is the place of its entry, which the next file can get.
        name = ctypes.create_unicode_buffer(_SHORT_PATH + 1)
        k.GetVolumeInformationByHandleW(k.handle_of(fd), None, 0, None, None, None, name, len(name))
        return "FAT" in name.value.upper()

    def check_not_a_device(self, path: str) -> None:
        is_meant = path.upper() in _DEVICES or path.replace("/", "\\").startswith(_DEVICE_ROOT)
        if not is_meant and (device := os.path.abspath(path)).startswith(_DEVICE_ROOT):
            cause = f"Windows takes this name for the device {device}. Choose another"
            raise OSError(errno.EINVAL, cause, path)

    def is_pipe_name(self, path: str) -> bool:
        return _PIPE.match(path) is not None

    def read(self, fd: int, out: memoryview, offset: int) -> int:
        return _transfer(k.ReadFile, fd, out, offset)

    def write(self, fd: int, data: memoryview, offset: int) -> int:
        return _transfer(k.WriteFile, fd, data, offset)

    def truncate(self, fd: int, size: int) -> None:
        # Not `os.ftruncate`, which grows a file by writing zeros.
        end = byref(c_int64(size))
        k.check(k.SetFileInformationByHandle(k.handle_of(fd), _END_OF_FILE_INFO, end, 8))

    def sync(self, fd: int) -> None:
        if k.FlushFileBuffers(k.handle_of(fd)):
            return
        if k.last_error() != k.ACCESS_DENIED:  # which is what a handle for reading gets
            raise k.failure()
        path = _any_path(fd)
        try:
            writable = _create(path, _WRITE, _SHARE_ALL, _OR_DIRECTORY)
        except PermissionError:
            if os.path.isdir(path):  # such as the root of a drive. Its renames are written through
                return
            raise
        try:
            k.check(k.FlushFileBuffers(writable))
        finally:
            k.CloseHandle(writable)

    def wait_until_ready(self, fd: int, *, write: bool) -> None:
        try:
            # In steps, since Ctrl-C does not end it.
            select.select([] if write else [fd], [fd] if write else [], [], 0.1)
        except OSError:  # a pipe, for which there is no such call
            time.sleep(0.001)

    # Space. A file has all the space for its length, unless it is sparse or compressed.

    def disk_space(self, fd: int) -> DiskSpace | None:
        with suppress(OSError):
            # A share's root has to end with a backslash.
            free = shutil.disk_usage(os.path.join(os.path.dirname(_any_path(fd)), "")).free
            return DiskSpace(free, free)
        return None

    def allocate(self, fd: int, offset: int, nbytes: int) -> bool:
        if os.fstat(fd).st_size < (stop := offset + nbytes):
            with self.growing(fd) as is_alone:
                if not is_alone:  # this could cut off what another process has just added
                    return False
                try:
                    if os.fstat(fd).st_size < stop:
                        self.truncate(fd, stop)
                except OSError as error:
                    if error.errno != errno.EBUSY:
                        raise
                    # A mapped file can always grow by a write, but NTFS then writes the zeros too.
                    self.write(fd, memoryview(b"\0"), stop - 1)
        return True

    def make_sparse(self, fd: int) -> None:
        k.DeviceIoControl(k.handle_of(fd), _SET_SPARSE, None, 0, None, 0, byref(c_uint32()), None)

    def shared_bytes(self, fd: int, start: int, stop: int) -> int:
        return stop - start if os.fstat(fd).st_file_attributes & _THIN else 0

    # Names

    def rename(self, old: str, new: str, directory: int | None) -> None:
        if not (self.rename_sparing(old, new, replace=True) or _rename_as_posix(old, new)):
            raise OSError(errno.EBUSY, _BUSY, new)

    def rename_sparing(self, old: str, new: str, *, replace: bool) -> bool:
        for _ in k.attempts(0 if replace else _MOMENT):
            if k.MoveFileExW(old, new, _REPLACE_EXISTING * replace | _WRITE_THROUGH):
                return True
            if k.last_error() not in _IN_USE:
                break
        if k.last_error() in (_IN_USE if replace else (k.FILE_EXISTS, k.ALREADY_EXISTS)):
            return False
        raise k.failure(new)

    def hold_name(self, fd: int) -> int | None:
        handle = k.ReOpenFile(k.handle_of(fd), _READ, _SHARE_ALL & ~_SHARE_DELETE, 0)
        # That fails for a file that goes when its maker closes it, such as one from `tempfile`.
        return None if handle == k.INVALID_HANDLE else _descriptor(handle)

    def remove(self, name: str, directory: int | None) -> None:
        try:
            k.CloseHandle(_create(name, _DELETE, 0, _NO_FOLLOW))
            aside = name
        except PermissionError:
            # An open file may keep its name until it is closed, and nothing else could have that.
            aside = os.path.join(os.path.dirname(name), f".mmstore-{os.urandom(8).hex()}-0.tmp")
            _unless_busy(k.MoveFileExW, name, aside, 0)
        try:
            _unless_busy(k.DeleteFileW, aside)
        except OSError as error:
            if aside != name:
                k.MoveFileExW(aside, name, 0)
            raise OSError(error.errno, error.strerror, name) from None

    def copy_permissions(self, old: str, new: int | str) -> None:
        # A list has at most 64 KiB. Without it the new file would get that of its directory.
        descriptor, needed = ctypes.create_string_buffer(1 << 17), byref(c_uint32())
        if k.GetFileSecurityW(old, _DACL, descriptor, len(descriptor), needed):
            control = c_uint16.from_buffer(descriptor, 2)
            if control.value & _AUTO_INHERITED:  # which is dropped unless it is asked for again
                control.value |= _AUTO_INHERIT_REQUIRED
            path = _any_path(new) if isinstance(new, int) else new
            if k.SetFileSecurityW(path, _DACL, descriptor):
                return
        if k.last_error() not in (k.ACCESS_DENIED, *k.UNSUPPORTED):
            raise k.failure(old)

    def make_private_directory(self, path: str) -> None:
        os.mkdir(path)  # what is made in it would keep a private list, wherever it is moved

    def is_ours(self, status: os.stat_result) -> bool:
        return True

    # The process

    def cpu_count(self) -> int:
        ours, all_of_them = c_size_t(), c_size_t()
        k.GetProcessAffinityMask(k.GetCurrentProcess(), byref(ours), byref(all_of_them))
        # A mask covers one group of 64, so it counts only if the process has been confined.
        return ours.value.bit_count() if ours.value != all_of_them.value else super().cpu_count()

    def is_amd(self) -> bool:
        return "AuthenticAMD" in os.environ.get("PROCESSOR_IDENTIFIER", "")

    def exit_with_failure(self) -> None:
        sys.stderr = _FailingAtExit(sys.stderr)


class _FailingAtExit:
    """Standard error, whose last flush fails. Python then exits with status 120, in silence."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream:
            self._stream.flush()
        if sys.is_finalizing():
            raise OSError


def _rights(flags: int) -> int:
    return _READ | _WRITE * bool(flags & os.O_RDWR)


def _descriptor(handle: int) -> int:
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:  # the C runtime has only 8,192
        k.CloseHandle(handle)
        raise


def _create(path: str, rights: int, sharing: int, flags: int) -> int:
    handle: int = k.CreateFileW(path, rights, sharing, None, _OPEN_EXISTING, flags, None)
    k.check(handle, path)
    return handle


def _final_name(fd: int, flags: int) -> str | None:
    name = ctypes.create_unicode_buffer(_LONG_PATH)
    count = k.GetFinalPathNameByHandleW(k.handle_of(fd), name, len(name), flags)
    return name.value if 0 < count < len(name) else None


def _any_path(fd: int) -> str:
    """Return a path that Win32 takes for an open file, even where `path_of` has none.

    A share does not normalise a path through a directory that is closed to the user, and the
    drivers of some RAM disks do not say which letter they have.
    """
    if name := _final_name(fd, 0) or _final_name(fd, _AS_OPENED):
        return name
    return "\\\\?\\GLOBALROOT" + str(k.check(_final_name(fd, _AS_OPENED | _BY_DEVICE)))


def _transfer(call: Any, fd: int, data: memoryview, offset: int) -> int:
    count, array = c_uint32(), np.frombuffer(data, np.uint8)
    nbytes = min(array.size, _MAX_TRANSFER)
    if call(k.handle_of(fd), array.ctypes.data, nbytes, byref(count), k.overlapped(offset)):
        return count.value
    if k.last_error() != k.HANDLE_EOF:
        raise k.failure()
    return 0


def _unless_busy(call: Any, path: str, *arguments: object) -> None:
    for _ in k.attempts(_MOMENT):
        if call(path, *arguments):
            return
        if k.last_error() not in _IN_USE:
            raise k.failure(path)
    raise OSError(errno.EBUSY, _BUSY, path)


def _rename_as_posix(old: str, new: str) -> bool:
    """Move `old` over a file that is open, as NTFS can since Windows 10, or return `False`."""
    name = os.path.abspath(new).encode("utf-16-le", "surrogatepass")
    # FILE_RENAME_INFO: flags, no directory, and the name, which is both counted and terminated.
    request = struct.pack("IPI", _REPLACE_EXISTING | _POSIX_SEMANTICS, 0, len(name)) + name
    request += bytes(4)
    try:
        handle = _create(old, _DELETE, _SHARE_ALL, _OR_DIRECTORY | _NO_FOLLOW)
    except PermissionError:
        return False
    try:
        if k.SetFileInformationByHandle(handle, _RENAME_INFO_EX, request, len(request)):
            return True
        if k.last_error() not in (*_IN_USE, *k.UNSUPPORTED):
            raise k.failure(new)
        return False
    finally:
        k.CloseHandle(handle)
