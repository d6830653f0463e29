"""macOS on Apple silicon as XNU's source describes it, on top of the strict double.

The structs are declared field by field as in Apple's headers, and share nothing with the back end.
APFS is closed source, so of its behaviour there is only what the manual says and users report.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import struct
import sys
import types
from ctypes import c_char, c_int16, c_int32, c_int64, c_uint16, c_uint32, c_uint64

from tests.doubles import strict
from tests.doubles.strict import FAILED, MAP_FIXED, REAL, error, fail, module, round_up

PAGE, BLOCK = 16 << 10, 4096
ENOTSUP = 45  # and not EOPNOTSUPP, as it is on Linux

# bsd/sys/fcntl.h
F_GETFL, F_PREALLOCATE, F_GETPATH, F_FULLFSYNC = 3, 42, 50, 51
F_OFD_SETLK, F_OFD_SETLKW, F_OFD_GETLK = 90, 91, 92
F_RDLCK, F_UNLCK, F_WRLCK = 1, 2, 3
F_ALLOCATEALL, F_PEOFPOSMODE = 0x4, 3
# bsd/sys/mman.h, stdio.h, attr.h, param.h and proc_info_private.h, and osfmk/mach/vm_inherit.h
MS_SYNC, RENAME_SWAP, MAXPATHLEN, PROC_PIDREGIONPATHINFO2 = 0x0010, 0x2, 1024, 22
ATTR_BIT_MAP_COUNT, ATTR_CMN_RETURNED_ATTRS = 5, 0x80000000
ATTR_CMNEXT_PRIVATESIZE, FSOPT_ATTR_CMN_EXTENDED = 0x8, 0x20
VM_INHERIT_SHARE, VM_INHERIT_COPY = 0, 1

LINUX_FLOCK = struct.Struct("hhqqi4x")
LINUX_KINDS = {F_RDLCK: fcntl.F_RDLCK, F_UNLCK: fcntl.F_UNLCK, F_WRLCK: fcntl.F_WRLCK}
LINUX_LOCKS = {
    F_OFD_SETLK: fcntl.F_OFD_SETLK,
    F_OFD_SETLKW: fcntl.F_OFD_SETLKW,
    F_OFD_GETLK: fcntl.F_OFD_GETLK,
}


def structure(*groups):
    """Return a C struct. Each group is a type and the names of the fields that have it."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


Flock = structure((c_int64, "l_start l_len"), (c_int32, "l_pid"), (c_int16, "l_type l_whence"))
Fstore = structure(
    (c_uint32, "fst_flags"),
    (c_int32, "fst_posmode"),
    (c_int64, "fst_offset fst_length fst_bytesalloc"),
)
Statfs = structure(
    (c_uint32, "f_bsize"),
    (c_int32, "f_iosize"),
    (c_uint64, "f_blocks f_bfree f_bavail f_files f_ffree"),
    (c_int32 * 2, "f_fsid"),
    (c_uint32, "f_owner f_type f_flags f_fssubtype"),
    (c_char * 16, "f_fstypename"),
    (c_char * MAXPATHLEN, "f_mntonname f_mntfromname"),
    (c_uint32, "f_flags_ext"),
    (c_uint32 * 7, "f_reserved"),
)
Attrlist = structure(
    (c_uint16, "bitmapcount reserved"), (c_uint32, "commonattr volattr dirattr fileattr forkattr")
)
RegionInfo = structure(
    (c_uint32, "protection max_protection inheritance flags"),
    (c_uint64, "offset"),
    (c_uint32, "behavior user_wired_count user_tag pages_resident pages_shared_now_private"),
    (c_uint32, "pages_swapped_out pages_dirtied ref_count shadow_depth share_mode"),
    (c_uint32, "private_pages_resident shared_pages_resident obj_id depth"),
    (c_uint64, "address size"),
)
VinfoStat = structure(
    (c_uint32, "dev"),
    (c_uint16, "mode nlink"),
    (c_uint64, "ino"),
    (c_uint32, "uid gid"),
    (c_int64, "atime atimensec mtime mtimensec ctime ctimensec birthtime birthtimensec"),
    (c_int64, "size blocks"),
    (c_int32, "blksize"),
    (c_uint32, "flags gen rdev"),
    (c_int64 * 2, "qspare"),
)
VnodeInfo = structure((VinfoStat, "stat"), (c_int32, "type pad"), (c_int32 * 2, "fsid"))
RegionWithPath = structure((RegionInfo, "region"), (VnodeInfo, "vi"), (c_char * MAXPATHLEN, "path"))


def wide(argument):
    """Return a 64-bit argument, of which ctypes would pass only half if it were a Python int."""
    assert ctypes.sizeof(argument) == 8
    return argument.value or 0


def copy_out(data, buffer):
    data = bytes(data)
    assert len(data) <= len(buffer), "the kernel would write past the buffer"
    buffer[: len(data)] = data


class Status:
    """An `os.stat_result` that has a time of birth."""

    def __init__(self, fd):
        self._real, self._found = os.fstat(fd), ctypes.create_string_buffer(256)
        assert not REAL.statx(fd, b"", 0x1000, 0x800, self._found)
        seconds, nanoseconds = struct.unpack_from("qI", self._found, 80)
        self.st_birthtime = seconds + nanoseconds / 1e9

    def __getattr__(self, name):
        return getattr(self._real, name)


class System(strict.System):
    """A test may set the attributes that describe the volume."""

    back_end = "darwin"
    real_functions = ("read", "write")

    def __init__(self):
        super().__init__()
        self.refusals = {}  # the errno, by command of fcntl(2) or name of a C function
        self.free_blocks = None  # if not as many as there really are
        self.cloned = 0  # the bytes of each file that a clone has too, or `None` without clones
        self.syncs = []  # the last few
        self._regions = []
        vars(self.modules["os"]).update(
            fstat=Status, fsync=self.fsync, lseek=self.lseek, fstatvfs=self.fstatvfs
        )
        kinds = {"F_RDLCK": F_RDLCK, "F_UNLCK": F_UNLCK, "F_WRLCK": F_WRLCK, "F_GETFL": F_GETFL}
        sizes = {"PAGESIZE": PAGE, "ALLOCATIONGRANULARITY": PAGE}
        self.modules |= {
            "sys": module(sys, platform="darwin"),
            "errno": module(errno, ENOTSUP=ENOTSUP),
            "fcntl": module(fcntl, ("F_", "ioctl"), fcntl=self.fcntl, flock=self.flock, **kinds),
            "mmap": module(mmap, (*strict.NOT_IN_MMAP, "MAP_NORESERVE"), **sizes),
        }

    def functions(self):
        names = "msync mincore fstatfs fgetattrlist renamex_np proc_pidinfo sysctlbyname"
        found = super().functions() | {name: getattr(self, name) for name in names.split()}
        # The defaults are there because it is called while Python exits.
        return found | {"munmap": lambda at, n, call=REAL.munmap, p=PAGE: call(at, -(-n // p) * p)}

    # Files

    def fcntl(self, fd, command, argument=0):
        if isinstance(argument, bytes) and len(argument) > 1024:
            raise ValueError("fcntl string arg too long")
        if code := self.refusals.get(command):
            raise error(code)
        if command in LINUX_LOCKS:
            return self._lock(fd, command, Flock.from_buffer_copy(argument))
        if command == F_PREALLOCATE:
            return self._preallocate(fd, Fstore.from_buffer_copy(argument))
        if command == F_GETPATH:
            assert len(argument) >= MAXPATHLEN, "the kernel would write past the buffer"
            return self._path(fd).ljust(len(argument), b"\0")
        if command == F_FULLFSYNC:
            return self.fsync(fd, "F_FULLFSYNC")
        assert command == F_GETFL, f"command {command} is not imitated"
        return fcntl.fcntl(fd, fcntl.F_GETFL)

    def fsync(self, fd, name="fsync"):
        os.fsync(fd)
        self.syncs = [*self.syncs[-9:], name]
        return 0

    def _path(self, fd):
        if not (path := os.readlink(b"/proc/self/fd/%d" % fd)).startswith(b"/"):
            raise error(errno.EBADF)  # a pipe or a socket, which has no vnode
        status, path = os.fstat(fd), path.removesuffix(b" (deleted)")
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:  # any of its names
            with os.scandir(os.path.dirname(path)) as entries:
                links = [e.path for e in entries if e.inode() == status.st_ino and e.path != path]
            return links[0] if links else path
        return path

    def _lock(self, fd, command, lock):
        if lock.l_type not in LINUX_KINDS:
            raise error(errno.EINVAL)
        request = LINUX_FLOCK.pack(
            LINUX_KINDS[lock.l_type], lock.l_whence, lock.l_start, lock.l_len, 0
        )
        kind, _, start, length, _ = LINUX_FLOCK.unpack(
            fcntl.fcntl(fd, LINUX_LOCKS[command], request)
        )
        if command == F_OFD_GETLK:
            (lock.l_type,) = (ours for ours, theirs in LINUX_KINDS.items() if theirs == kind)
            if lock.l_type != F_UNLCK:
                lock.l_start, lock.l_len, lock.l_pid = start, length, -1
        return bytes(lock)

    def flock(self, fd, operation):
        """It is on the same list as the locks of fcntl(2), as one on the whole file."""
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDWR:
            return fcntl.flock(fd, operation)  # Linux would refuse a range lock
        kinds = {fcntl.LOCK_SH: F_RDLCK, fcntl.LOCK_EX: F_WRLCK, fcntl.LOCK_UN: F_UNLCK}
        command = F_OFD_SETLK if operation & fcntl.LOCK_NB else F_OFD_SETLKW
        self._lock(fd, command, Flock(l_type=kinds[operation & ~fcntl.LOCK_NB]))

    def _preallocate(self, fd, store):
        """The length is what to add after the last block, and the file's size stays."""
        if store.fst_posmode != F_PEOFPOSMODE or store.fst_offset:
            raise error(errno.EINVAL)
        status, nbytes = os.fstat(fd), round_up(store.fst_length, BLOCK)
        if nbytes > (room := self._volume(fd).f_bavail * BLOCK):
            if store.fst_flags & F_ALLOCATEALL:
                raise error(errno.ENOSPC)
            nbytes = room
        # From the size, since Linux counts the blocks of a file's index among its own.
        start = round_up(status.st_size, BLOCK)
        length = max(start, status.st_blocks * 512) - start + nbytes
        if REAL.fallocate(fd, 1, c_int64(start), c_int64(length)):  # FALLOC_FL_KEEP_SIZE
            raise error(ctypes.get_errno())
        store.fst_bytesalloc = nbytes
        return bytes(store)

    def lseek(self, fd, offset, whence):
        """APFS has taken data that is not yet written back for a hole. Here all of it is."""
        if whence == os.SEEK_DATA:
            raise error(errno.ENXIO)
        return offset if whence == os.SEEK_HOLE else os.lseek(fd, offset, whence)

    def _volume(self, fd):
        real = os.fstatvfs(fd)
        free = real.f_bavail * real.f_frsize // BLOCK
        free = free if self.free_blocks is None else self.free_blocks
        total = max(free, real.f_blocks * real.f_frsize // BLOCK)
        return Statfs(f_bsize=BLOCK, f_iosize=1 << 20, f_blocks=total, f_bfree=free, f_bavail=free)

    def fstatfs(self, fd, buffer):
        copy_out(self._volume(fd), buffer)
        return 0

    def fstatvfs(self, fd):
        volume = self._volume(fd)
        counts = {n: getattr(volume, n) % 2**32 for n in ("f_blocks", "f_bfree", "f_bavail")}
        return types.SimpleNamespace(f_frsize=BLOCK, **counts)

    def fgetattrlist(self, fd, attributes, buffer, size, options):
        if code := self.refusals.get("fgetattrlist"):
            return fail(code)
        wanted = Attrlist.from_buffer_copy(attributes)
        if wanted.bitmapcount != ATTR_BIT_MAP_COUNT or wide(options) != FSOPT_ATTR_CMN_EXTENDED:
            return fail(errno.EINVAL)
        groups = [wanted.commonattr, wanted.volattr, wanted.dirattr, wanted.fileattr]
        assert groups == [ATTR_CMN_RETURNED_ATTRS, 0, 0, 0], "only this is imitated"
        assert wanted.forkattr == ATTR_CMNEXT_PRIVATESIZE, "only this is imitated"
        if self.cloned is None:
            data = struct.pack("=5I", *groups, 0)
        else:
            private = max(0, os.fstat(fd).st_blocks * 512 - self.cloned)
            data = struct.pack("=5Iq", *groups, wanted.forkattr, private)
        copy_out((struct.pack("=I", 4 + len(data)) + data)[: wide(size)], buffer)
        return 0

    def renamex_np(self, old, new, flags):
        if code := self.refusals.get("renamex_np"):
            return fail(code)
        assert flags == RENAME_SWAP, "only this is imitated"
        return REAL.renameat2(-100, old, -100, new, 2)

    # Memory

    def mmap(self, at, nbytes, protection, flags, fd, offset):
        assert not flags & ~(mmap.MAP_SHARED | mmap.MAP_PRIVATE | MAP_FIXED), "Linux's own flag"
        if not nbytes or offset % PAGE or (at or 0) % PAGE:
            return fail(errno.EINVAL, FAILED)
        nbytes, is_new = round_up(nbytes, PAGE), not flags & MAP_FIXED
        if is_new:
            room = REAL.mmap(None, nbytes + PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            if room == FAILED:
                return room
            at = round_up(room, PAGE)
            if at > room:
                REAL.munmap(room, at - room)
            REAL.munmap(at + nbytes, room + PAGE - at)
        no_reserve = 0x4000  # XNU sets no swap aside
        base = super().mmap(at, nbytes, protection, flags | MAP_FIXED | no_reserve, fd, offset)
        if base == FAILED and is_new:
            code = ctypes.get_errno()
            REAL.munmap(at, nbytes)
            return fail(code, FAILED)
        return base

    def msync(self, start, nbytes, flags):
        assert flags == MS_SYNC, "Linux's number is MS_KILLPAGES here"
        if start % PAGE or not nbytes:
            return fail(errno.EINVAL)
        self.syncs = [*self.syncs[-9:], "msync"]
        return REAL.msync(start, nbytes, 4)

    def mincore(self, start, nbytes, states):
        small = ctypes.create_string_buffer(-(-wide(nbytes) // mmap.PAGESIZE))
        if failed := REAL.mincore(start, nbytes, small):
            return failed
        referenced = 0x2
        copy_out([state | referenced for state in small.raw[:: PAGE // mmap.PAGESIZE]], states)
        return 0

    # The process

    def proc_pidinfo(self, pid, flavor, address, buffer, size):
        """Describe the first region from `address` on that has a vnode. A failure returns 0."""
        if code := self.refusals.get("proc_pidinfo"):
            return fail(code, 0)
        assert (pid, flavor) == (os.getpid(), PROC_PIDREGIONPATHINFO2), "only this is imitated"
        if size < ctypes.sizeof(RegionWithPath):
            return fail(errno.ENOMEM, 0)
        if not wide(address):
            self._regions = list(_file_regions())
        if not (found := next((r for r in self._regions if r[1] > wide(address)), None)):
            return fail(errno.EINVAL, 0)
        start, stop, is_shared, name = found
        info = RegionWithPath(path=name.removesuffix(b" (deleted)"))
        info.region.address, info.region.size = start, stop - start
        info.region.inheritance = VM_INHERIT_SHARE if is_shared else VM_INHERIT_COPY
        info.vi.stat.nlink = info.path == name
        copy_out(info, buffer)
        return ctypes.sizeof(info)

    def sysctlbyname(self, name, buffer, size, new, new_size):
        if name != b"kern.bootsessionuuid":
            return fail(errno.ENOENT)
        assert new is None and not wide(new_size)
        with open("/proc/sys/kernel/random/boot_id", "rb") as text:
            value = text.read().strip().upper() + b"\0"
        if wide(size._obj) < len(value):
            return fail(errno.ENOMEM)
        copy_out(value, buffer)
        size._obj.value = len(value)
        return 0


def _file_regions():
    with open("/proc/self/maps", "rb") as maps:
        for line in maps.read().splitlines():
            bounds, access, *_, name = line.split(maxsplit=5)
            # On macOS, what shm_open(2) gives has no vnode.
            if name.startswith(b"/") and not name.startswith((b"/dev/shm/psm_", b"/dev/zero")):
                yield *(int(bound, 16) for bound in bounds.split(b"-")), access[-1:] == b"s", name
