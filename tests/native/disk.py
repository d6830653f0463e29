"""A model of the disk under mmstore's file layer: what is synced, and what a power cut may leave.

Every operation still reaches the real file, which plays the part of the page cache. Only
Linux's own back end may count on fsync(2) for writes through a mapping. For any other it covers
them only after msync(2), which is not enough alone either, as on macOS.
"""

import errno
import os
import stat
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import mmstore
from mmstore.system import backend
from mmstore.system.file import Directory, File
from mmstore.system.mmap import FileMapping
from tests.systems import LINUX_BACK_END, WINDOWS

SECTOR = 512
PACKAGE = str(Path(mmstore.__file__).parent)


class Killed(BaseException):
    """The simulated process is dead, so this operation and every later one did not happen."""


class Write(NamedTuple):
    offset: int
    data: bytes
    mapped: bool = False


class Dirty(Write):
    """A write through a mapping that the file does not know of yet, so that a sync misses it."""


class Resize(NamedTuple):
    size: int
    shrinks: bool


def apply(content, change):
    if isinstance(change, Write):
        content.extend(bytes(max(0, change.offset - len(content))))
        content[change.offset : change.offset + len(change.data)] = change.data
    else:
        content.extend(bytes(max(0, change.size - len(content))))
        if change.shrinks:
            del content[change.size :]


def split(write, start, stop):
    """Return the parts of a write that lie before a range, in it and after it. Some are empty."""
    offset, data, mapped = write
    first, last = (min(max(edge - offset, 0), len(data)) for edge in (start, stop))
    pieces = (0, first), (first, last), (last, len(data))
    return [type(write)(offset + a, data[a:b], mapped) for a, b in pieces]


def outlasting(writes, later):
    """Return what is left of some writes once a later change is on the disk."""
    if isinstance(later, Write):
        start, stop = later.offset, later.offset + len(later.data)
    elif later.shrinks:
        start, stop = later.size, sys.maxsize
    else:
        return writes
    return [part for write in writes for part in split(write, start, stop)[::2] if part.data]


def torn(write, rng):
    """Return the pieces that an interrupted write leaves. It harms no byte outside its range."""
    offset, data, mapped = write
    how = rng.choice(["head", "tail", "sectors"] + ["garbage"] * (not mapped))
    # Cuts are likeliest near the start, since a root fills only the first bytes of its slot.
    cut = rng.randrange(min(len(data), rng.choice([64, len(data)])) + 1)
    if how == "head":
        return [Write(offset, data[:cut])]
    if how == "tail":
        return [Write(offset + cut, data[cut:])]
    if how == "garbage":
        return [Write(offset, rng.randbytes(len(data)))]
    edges = sorted({0, *range(-offset % SECTOR, len(data), SECTOR)})
    pieces = zip(edges, [*edges[1:], len(data)], strict=True)
    return [Write(offset + a, data[a:b]) for a, b in pieces if rng.random() < 0.5]


class Moment(NamedTuple):
    """The disk between two operations."""

    names: dict
    name_changes: tuple
    files: dict  # inode: (synced bytes, unsynced changes)

    def image(self, name, rng):
        """Return one thing that `name` may hold after a power cut now, or `None` for no file."""
        names = dict(self.names)
        for change in rng.sample(self.name_changes, rng.randint(0, len(self.name_changes))):
            names.update(change)
        if names.get(name) is None:
            return None
        synced, changes = self.files[names[name]]
        content = bytearray(synced)
        if rng.random() < 0.5:
            changes = rng.sample(changes, len(changes))
        weights = rng.choice([(1, 1, 1), (1, 1, 0), (4, 1, 1), (0, 0, 1)])
        for change in changes:
            (fate,) = rng.choices(["kept", "dropped", "torn"], weights)
            if fate == "torn" and isinstance(change, Write):
                for piece in torn(change, rng):
                    apply(content, piece)
            elif fate != "dropped":
                apply(content, change)
        return bytes(content)


class Inode:
    def __init__(self, fd, path=None):
        self.fd = backend.reopen(fd, path, os.O_RDONLY)  # so the number is never reused
        self.synced, self.changes, self.cache = b"", [], bytearray()

    def change(self, change):
        self.changes.append(change)
        apply(self.cache, change)

    def notice_mapped_writes(self):
        now = os.pread(self.fd, len(self.cache) + 1, 0)
        assert len(now) == len(self.cache), "the size changed behind the file layer"
        if now != self.cache:
            differs = np.frombuffer(now, np.uint8) != np.frombuffer(bytes(self.cache), np.uint8)
            edges = np.flatnonzero(np.diff(differs, prepend=False, append=False)).reshape(-1, 2)
            kind = Write if LINUX_BACK_END else Dirty
            for start, stop in edges.tolist():
                self.change(kind(start, now[start:stop], mapped=True))

    def write_back(self, start, stop):
        """As msync(2) does, to the dirty pages of every mapping of these bytes."""
        changes, self.changes = self.changes, []
        for change in changes:
            if isinstance(change, Dirty):
                before, inside, after = split(change, start, stop)
                self.changes += [part for part in (before, Write(*inside), after) if part.data]
            else:
                self.changes.append(change)

    def sync(self):
        content, dirty = bytearray(self.synced), []
        for change in self.changes:
            if isinstance(change, Dirty):
                dirty.append(change)
            else:
                apply(content, change)
                dirty = dirty and outlasting(dirty, change)
        self.synced, self.changes = bytes(content), dirty


class Disk:
    """Takes over the file layer for one empty folder, and calls `observe` at each operation.

    `skip` is the site of a sync to leave out. `fault`, if set, is asked about each operation,
    and answers `"kill"`, `"eio"` or `None`.
    """

    def __init__(self, patch, observe, *, skip=None, unnamed=True):
        if WINDOWS:
            pytest.skip("the model keeps every file open, and Windows would not replace them")
        self.observe, self.skip = observe, skip
        self.fault, self.dead = None, False
        self.sites, self.sync_lines = set(), set()
        self._inodes, self._names, self._cached_names, self._name_changes = {}, {}, {}, []
        hooks = {
            File: ["write", "reserve", "truncate", "sync"],
            Directory: ["create_unnamed", "create", "link", "rename", "remove"],
        }
        for cls, names in hooks.items():
            for name in names:
                patch.setattr(cls, name, self._wrap(name, getattr(cls, name)))
        if not LINUX_BACK_END:
            self._hook_mappings(patch)
        if not unnamed:
            patch.delattr(os, "O_TMPFILE", raising=False)

    def _hook_mappings(self, patch):
        create, msync = FileMapping.__init__, self._wrap("msync", None)

        def remember_file(mapping, file, *arguments):
            create(mapping, file, *arguments)
            mapping.inode = self._inodes.get(os.fstat(file.fd).st_ino)

        patch.setattr(FileMapping, "__init__", remember_file)
        patch.setattr(FileMapping, "sync", msync)

    def moment(self):
        for inode in self._inodes.values():
            inode.notice_mapped_writes()
        files = {key: (i.synced, tuple(i.changes)) for key, i in self._inodes.items()}
        return Moment(dict(self._names), tuple(self._name_changes), files)

    def close(self):
        for inode in self._inodes.values():
            os.close(inode.fd)

    def _wrap(self, name, real):
        def operation(subject, *arguments):
            if self.dead:
                raise Killed
            self.observe(self.moment())
            fault = self.fault and self.fault(name)
            if fault == "kill":
                self.dead = True
                raise Killed
            if fault == "eio":
                self._fail(name, real, subject, arguments)
            # The model is the disk, so a real sync would only take time.
            result = None if name in ("sync", "msync") else real(subject, *arguments)
            getattr(self, f"_{name}")(subject, result, *arguments)
            return result

        return operation

    def _fail(self, name, real, subject, arguments):
        if name == "write":  # part of it has happened
            half = bytes(arguments[0])[: len(arguments[0]) // 2]
            real(subject, half, arguments[1])
            self._write(subject, None, half, arguments[1])
        if name == "sync" and (inode := self._inodes.get(os.fstat(subject.fd).st_ino)):
            # As Linux does: the pages stay in the cache, marked clean, and never reach the disk.
            inode.changes = [c for c in inode.changes if isinstance(c, Resize) or c.mapped]
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    def _inode(self, file):
        return self._inodes[os.fstat(file.fd).st_ino]

    def _write(self, file, _, data, offset):
        self._inode(file).change(Write(offset, bytes(data)))

    def _reserve(self, file, _, offset, nbytes):
        if nbytes and offset + nbytes > len(self._inode(file).cache):
            self._inode(file).change(Resize(offset + nbytes, shrinks=False))

    def _truncate(self, file, _, size):
        self._inode(file).change(Resize(size, shrinks=True))

    def _sync(self, file, _):
        is_folder = stat.S_ISDIR(os.fstat(file.fd).st_mode)
        frame, callers = sys._getframe(2), []
        while frame.f_code.co_filename.startswith(PACKAGE):
            callers.append((frame.f_code.co_filename, frame.f_lineno))
            if frame.f_code.co_name != "sync":
                break
            frame = frame.f_back
        # A site is the line that asked for the sync, past the methods that only pass it on.
        site = callers[1 if is_folder else -1] if callers else "a test"
        self.sites.add(site)
        self.sync_lines.update(callers)
        if site == self.skip:
            return
        if is_folder:
            self._names, self._name_changes = dict(self._cached_names), []
        else:
            self._inode(file).sync()

    def _msync(self, mapping, _, start, stop):
        if mapping.inode and mapping.access == "r+":
            mapping.inode.write_back(max(start, mapping.start), min(stop, mapping.stop))

    def _create_unnamed(self, _, fd):
        if fd is not None:
            self._inodes[os.fstat(fd).st_ino] = Inode(fd)

    def _create(self, folder, fd, name):
        self._inodes[os.fstat(fd).st_ino] = Inode(fd, os.path.join(folder.path, name))
        self._change_names({name: os.fstat(fd).st_ino})

    def _link(self, _folder, _, source, name):
        is_name = isinstance(source, str)
        self._change_names(
            {name: self._cached_names[source] if is_name else os.fstat(source.fd).st_ino}
        )

    def _rename(self, _folder, _, old, new):
        self._change_names({old: None, new: self._cached_names[old]})

    def _remove(self, _folder, _, name):
        self._change_names({name: None})

    def _change_names(self, change):
        self._cached_names.update(change)
        self._name_changes.append(change)
