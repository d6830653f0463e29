"""The back end for macOS.

The numbers and the layouts are those of XNU's headers, and are the same on Intel and on Apple
silicon. They are spelt out because Python has only the names that its build's SDK had. fcntl(2) is
variadic, so it goes through the module `fcntl`: on Apple silicon a plain call through ctypes would
put its last argument where it does not look.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from mmstore.layout.ranges import Range
from mmstore.system.base import FOREVER, DiskSpace, os_error
from mmstore.system.posix import HIDDEN_NAME, LIBC, Posix

_F_PREALLOCATE, _F_GETPATH, _F_FULLFSYNC = 42, 50, 51
_F_OFD_SETLK, _F_OFD_SETLKW, _F_OFD_GETLK = 90, 91, 92
_F_ALLOCATEALL, _F_PEOFPOSMODE = 4, 3
_MAXPATHLEN = 1024  # which is also the most that `fcntl.fcntl` takes
_RENAME_SWAP = 2
_ATTR_CMN_RETURNED_ATTRS, _ATTR_CMNEXT_PRIVATESIZE, _FSOPT_ATTR_CMN_EXTENDED = 1 << 31, 8, 0x20
# The public PROC_PIDREGIONPATHINFO would count the pages of every region, files or not.
_PROC_PIDREGIONPATHINFO2 = 22
_VM_INHERIT_SHARE = 0  # which mmap(2) gives to MAP_SHARED

# How file systems decline a command of fcntl(2). The first two are different numbers here.
_DECLINED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)

_FLOCK = struct.Struct("qqihh")  # start, length, process, type, whence
_FSTORE = struct.Struct("Iiqqq")  # flags, mode, offset, length, bytes allocated
_STATFS = struct.Struct("I4xQ8xQ2136x")  # block size, blocks, blocks available
_ATTRLIST = struct.Struct("H2xI12xI")  # groups, common attributes, extended ones
_PRIVATE_SIZE = struct.Struct("=20xIq")  # the extended attributes that follow, the size
# Of proc_regionwithpathinfo: inheritance, address, size, links, path.
_REGION = struct.Struct(f"8xI68xQQ6xH144x{_MAXPATHLEN}s")


class PosixOnDarwin(Posix):
    """The portable back end, with what it needs to be right on macOS.

    Readers that pinned nothing would have their bytes reused by a writer that has range locks.
    """

    has_range_locks = has_lasting_identity = True
    msync_is_durable = False  # like fsync(2), it stops at the drive's cache
    ms_sync = 0x10
    poll_timeout = 100  # poll(2) does not notice that the writer of a named pipe has gone

    def sync(self, fd: int) -> None:
        try:
            fcntl.fcntl(fd, _F_FULLFSYNC)
        except OSError as error:
            # After a real failure the pages may be gone, and fsync(2) would succeed.
            if error.errno not in _DECLINED:
                raise
            os.fsync(fd)  # all that there is on SMB and WebDAV, whose servers have the drive

    def disk_space(self, fd: int) -> DiskSpace | None:
        # Until Python 3.13, `os.fstatvfs` counts blocks modulo 2**32. On Intel the plain name is
        # of an older struct.
        fstatfs = getattr(LIBC, "fstatfs$INODE64", None) or LIBC.fstatfs
        if fstatfs(fd, status := ctypes.create_string_buffer(_STATFS.size)):
            raise os_error(ctypes.get_errno())
        block, total, available = _STATFS.unpack(status.raw)
        return DiskSpace(available * block, available * block) if total else None

    def holes(self, fd: int, start: int, stop: int) -> Iterator[Range]:
        # On APFS, SEEK_HOLE can find one where there is data, which zeros would then overwrite.
        # `shared_bytes` counts holes, so the room for them is still checked.
        return iter(())

    def set_lock(self, fd: int, kind: int, start: int, stop: int, *, wait: bool = False) -> None:
        # flock(2) is a lock on every byte here. mmstore takes none such, and HDF5 keeps one for as
        # long as it has a file open, perhaps in this very thread.
        wait = wait and self.find_lock(fd, start, stop) != (0, FOREVER)
        request = _FLOCK.pack(start, 0 if stop == FOREVER else stop - start, 0, kind, os.SEEK_SET)
        fcntl.fcntl(fd, _F_OFD_SETLKW if wait else _F_OFD_SETLK, request)

    def find_lock(self, fd: int, start: int, stop: int) -> Range | None:
        request = _FLOCK.pack(start, stop - start, 0, fcntl.F_WRLCK, os.SEEK_SET)
        first, length, _, kind, _ = _FLOCK.unpack(fcntl.fcntl(fd, _F_OFD_GETLK, request))
        return None if kind == fcntl.F_UNLCK else (first, first + length if length else FOREVER)


class Darwin(PosixOnDarwin):
    """Adds F_GETPATH, F_PREALLOCATE, renamex_np(2), fgetattrlist(2) and proc_pidinfo."""

    def path_of(self, fd: int) -> str | None:
        # Of several hard links the kernel gives whichever was last looked up, by any process.
        path = self._some_path(fd) if os.fstat(fd).st_nlink == 1 else None
        return path if path and not HIDDEN_NAME.search(path) else None

    def _some_path(self, fd: int) -> str | None:
        with suppress(OSError):
            path = _text(fcntl.fcntl(fd, _F_GETPATH, bytes(_MAXPATHLEN)))
            # A file that has been removed or replaced still answers with its last name.
            if os.path.samestat(os.lstat(path), os.fstat(fd)):
                return path
        return None

    def reopen(self, fd: int, path: str | None, flags: int) -> int | None:
        # Opening /dev/fd/N is only a dup(2) here.
        new = super().reopen(fd, path, flags)
        return super().reopen(fd, self._some_path(fd), flags) if new is None else new

    def allocate(self, fd: int, offset: int, nbytes: int) -> bool:
        status, stop = os.fstat(fd), offset + nbytes
        # Space can be added only after the last block, so never to a hole.
        if (missing := stop - max(status.st_size, status.st_blocks * 512)) > 0:
            request = _FSTORE.pack(_F_ALLOCATEALL, _F_PEOFPOSMODE, 0, missing, 0)
            try:
                *_, allocated = _FSTORE.unpack(fcntl.fcntl(fd, _F_PREALLOCATE, request))
            except OSError as error:
                has_gap = offset > status.st_size  # which needs no room, if it can be a hole
                if error.errno in _DECLINED or (error.errno == errno.ENOSPC and has_gap):
                    return False
                raise
            if allocated < missing:
                return False
        # Space past the end is given back at close(2). ftruncate(2) would cut off what another
        # process has just added.
        if os.fstat(fd).st_size < stop:
            self.write(fd, memoryview(b"\0"), stop - 1)
        return offset >= status.st_size or not self.is_sparse(fd)

    def shared_bytes(self, fd: int, start: int, stop: int) -> int:
        # The private size is summed over all its extents, which is worth it only if room is short.
        if (disk := self.disk_space(fd)) is None or stop - start <= disk.free:
            return stop - start
        wanted = _ATTRLIST.pack(5, _ATTR_CMN_RETURNED_ATTRS, _ATTR_CMNEXT_PRIVATESIZE)
        found = ctypes.create_string_buffer(_PRIVATE_SIZE.size)
        size, options = ctypes.c_size_t(len(found)), ctypes.c_ulong(_FSOPT_ATTR_CMN_EXTENDED)
        if LIBC.fgetattrlist(fd, wanted, found, size, options):
            return stop - start
        returned, private = _PRIVATE_SIZE.unpack(found.raw)
        status = os.fstat(fd)
        if not returned & _ATTR_CMNEXT_PRIVATESIZE:  # a file system without clones or snapshots
            private = status.st_blocks * 512
        # There is no telling where in the file the other bytes are.
        return max(0, min(stop - start, status.st_size - int(private)))

    def exchange(self, one: str, other: str) -> None:
        if LIBC.renamex_np(os.fsencode(one), os.fsencode(other), _RENAME_SWAP):
            raise os_error(ctypes.get_errno())

    def shared_mappings(self) -> list[tuple[int, int, str]]:
        found, at = [], 0
        # The answer at the end is also the one for a file that another thread has just unmapped.
        while region := _region_from(at) or _region_from(at):
            inheritance, start, nbytes, links, name = _REGION.unpack(region)
            at, path = start + nbytes, _text(name)
            # A removed file is only memory. Where there is no path, `links` may be unset too.
            if inheritance == _VM_INHERIT_SHARE and (links or not path):
                found.append((start, at, path or "a file"))
        # EINVAL ends the list, which has at least the program itself, or refuses the request.
        return found if at and ctypes.get_errno() == errno.EINVAL else super().shared_mappings()

    def boot_id(self) -> str:
        text = ctypes.create_string_buffer(64)
        size, none = ctypes.c_size_t(len(text)), ctypes.c_size_t(0)
        failed = LIBC.sysctlbyname(b"kern.bootsessionuuid", text, ctypes.byref(size), None, none)
        return "" if failed else _text(text.raw)


def _region_from(start: int) -> bytes | None:
    """Describe the first mapping of a file at or above an address, or leave the cause in errno."""
    info, at = ctypes.create_string_buffer(_REGION.size), ctypes.c_uint64(start)
    ctypes.set_errno(0)
    count = LIBC.proc_pidinfo(os.getpid(), _PROC_PIDREGIONPATHINFO2, at, info, len(info))
    return info.raw if count == len(info) else None


def _text(buffer: bytes) -> str:
    return os.fsdecode(buffer.partition(b"\0")[0])
