"""Moving a network that is mapped to be read from one whole version of its file to the next."""

import dataclasses
import gc
import threading
from typing import Any, NamedTuple

from mmstore.api.store import Store
from mmstore.buffers.base import Buffer
from mmstore.buffers.devices import aligned_bytes
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.names import Names
from mmstore.contents.select import only
from mmstore.contents.table import FLAT, Contents
from mmstore.copy.read import fetch
from mmstore.errors import BusyError, Error, MismatchError, listing
from mmstore.files.local import LocalFile
from mmstore.files.stream import on_disk
from mmstore.formats.open import open_file, open_path
from mmstore.formats.source import NativeSource, Source
from mmstore.formats.versions import Commit, Version, stamp_of
from mmstore.interop.torch import is_torch
from mmstore.native.follow import Catcher, Copies
from mmstore.native.journal import Recover
from mmstore.native.reader import ExtentBuffer
from mmstore.state.match import RestorePlan
from mmstore.state.resume import plan_resume, resume_by_view
from mmstore.system import backend
from mmstore.system.file import Identity, birth
from mmstore.system.locks import has_writer
from mmstore.system.mmap import address, borrow
from mmstore.system.process import uninterrupted

# The formats whose files stay mapped. `torch.save` and `np.savez` overwrite a file in place.
_REPLACED = ("native", "safetensors")
_TRIES = 6  # at reading a file that changes meanwhile


class _Held(NamedTuple):
    """A whole version, and what the next one need not read again."""

    version: Version
    contents: Contents
    verified: set[tuple[object, str | None]]  # the place and the checksums of each extent
    copies: Copies


class _Attempt:
    """The file as it is now, on its way to being served."""

    source: Source | None = None

    def __init__(self, path: str) -> None:
        self.born: Identity = birth(path)
        self.version = Version(path, stamp_of(path))  # until the file says more

    def close(self) -> None:
        if self.source:
            self.source.close()


class Follower:
    """Keeps `network`, which has been bound to `store`, on whole versions of the store's path."""

    def __init__(self, store: Store, network: Any, names: Names, recover: Recover) -> None:
        self._store, self._network, self._names = store, network, names
        self._recover = None if recover == "latest" else recover  # which is no whole version
        self._first: Version | None = store._version()
        self._held: _Held | None = None
        self._wanted: set[str] = set()  # the tensors that the network was last found to need
        self._retired: list[object] = []  # the last version's memory, if a thread may be in it
        self._lock = threading.Lock()
        store._is_served_live = True

    def refresh(self) -> bool:
        """Do as `MappedNetwork.refresh`."""
        # Not to wait, since the holder may be this thread, or one that a fork has left behind.
        if not self._lock.acquire(blocking=False):
            raise BusyError(f"{self._store._name}: the network is being refreshed already")
        try:
            if self._held and not self._held.version.is_outdated():
                return False
            old, generation = self._store._live(), self._store.generation
            if has_moved := self._refresh():
                self._store._rise_above(generation)
            if self._store._source is not old:
                old.close()  # only now that no plan views it, since what is viewed stays pinned
                del old
                self._make_way_for_overwriting()
            return has_moved
        finally:
            self._lock.release()

    def _make_way_for_overwriting(self) -> None:
        """Unmap a file that is served from a copy, where a mapped one cannot be truncated."""
        if backend.protects_open_files and not _stays(self._store._live()):
            self._retired = []
            gc.collect()  # an unpickler is a cycle, and has the buffers

    def _refresh(self) -> bool:
        store, tries = self._store, 0
        catcher = Catcher(self._wanted, self._held.copies if self._held else {})
        was_whole = self._held is None and store._live().hold_still()
        while True:
            attempt, tries = _Attempt(store._path), tries + 1
            try:
                found = self._read(attempt, catcher)
                if found is None:
                    attempt.close()
                    store._passed = attempt.version
                    return False
                if attempt.version.is_outdated() and not isinstance(attempt.version, Commit):
                    raise BusyError(f"{store._name} is being replaced over and over. Try again")
            except (Error, OSError) as error:
                attempt.close()
                if isinstance(error, _IncompleteError) and tries < _TRIES:
                    continue
                if not attempt.version.is_outdated():
                    store._passed = attempt.version
                    raise
                if tries >= _TRIES or catcher.is_outrun:
                    raise
            else:
                is_same = was_whole and self._first and not self._first.is_outdated()
                self._move(attempt, *found)
                return not is_same

    def _open(self, attempt: _Attempt) -> Source:
        store = self._store
        try:
            source = open_path(store._path, "r", None, recover=self._recover)
        except FileNotFoundError:
            if (local := store._live().file) is None:
                raise
            # A file that is only moved takes its commits along.
            local = LocalFile(on_disk(local).file.current())
            source = open_file(local, None, recover=self._recover)
        attempt.source = source
        return store._with_base(source)

    def _read(self, attempt: _Attempt, catcher: Catcher) -> tuple[_Held, RestorePlan] | None:
        """Return the newest version, verified and ready to be bound, or `None` if there is none."""
        source, held = self._open(attempt), self._held
        catcher.loose, catcher.copies = set(), {}
        if isinstance(source, NativeSource) and not source.stamp:
            stays = source.reader.hold(catcher)
            attempt.version = source.version(self._store._path, attempt.born)
        else:
            stays = _stays(source)
        contents = source.contents()
        contents = dataclasses.replace(contents, items=dict(contents.items))
        if held and _is_blank(source, contents):
            return None
        match = plan_resume(contents, self._network, self._names, writable=False)
        used = _used(match)
        buffers = {item.view.buffer for item in used.items.values()}
        if isinstance(source, NativeSource):
            self._check_caught(source, attempt.version, catcher, buffers)
            if not self._is_sealed(source, used):
                return None
        marks = {b: (b.place(), b.sums) for b in buffers if isinstance(b, ExtentBuffer)}
        if stays:
            known = {b for b, mark in marks.items() if held and mark in held.verified}
            fetch(only(used, {n for n, i in used.items.items() if i.view.buffer not in known}))
            for buffer in buffers:
                if isinstance(buffer, LazyBuffer):
                    _ = buffer.data  # now, while the files are known to be of one version
        else:
            contents = _with_copies(contents, used)
            match = plan_resume(contents, self._network, self._names, writable=False)
        return _Held(attempt.version, contents, set(marks.values()), catcher.copies), match

    def _check_caught(
        self, source: NativeSource, version: Version, catcher: Catcher, buffers: set[Buffer]
    ) -> None:
        """Raise unless `buffers` are all of one commit of a trainer, and that is a newer one."""
        reader = source.reader
        if not reader.manifest.journal:
            return
        extents = {name: entry.extent for name, entry in reader.manifest.tensors.items()}
        self._wanted = {name for name, key in extents.items() if reader.buffer(key) in buffers}
        if any(extents[name] in catcher.loose for name in self._wanted):
            catcher.wanted = {*catcher.wanted, *self._wanted}
            raise _IncompleteError(f"{source.name}: each commit has new tensors. Try again")
        old = self._held.version if self._held else None
        if catcher.is_outrun and _flush_of(old) == _flush_of(version) != ():
            raise BusyError(
                f"{source.name}: the trainer commits faster than its tensors can be copied, or "
                "they do not fit in memory, so the network stays as it is. Try again, or have the "
                "trainer call flush(), which publishes a version that needs no copy"
            )

    def _is_sealed(self, source: NativeSource, used: Contents) -> bool:
        """Return `False` if a writer has only begun to write in place, and raise if it did more."""
        buffers = {name: item.view.buffer for name, item in used.items.items()}
        extents = {name: b for name, b in buffers.items() if isinstance(b, ExtentBuffer)}
        if not (names := [name for name, buffer in extents.items() if buffer.sums is None]):
            return True
        if not has_writer(source.file.file):
            raise MismatchError(
                f"{source.name} was not closed by the last program to write {listing(names)} in "
                "place, and has no commit that is sure to be whole. The network stays as it is "
                "until a writer has opened the file and sealed it"
            )
        if held := self._held:
            known = {sums for _, sums in held.verified}
            if all(buffer.sums is None or buffer.sums in known for buffer in extents.values()):
                return False
        raise BusyError(
            f"{source.name}: a writer is changing {listing(names)} in place, so the file has no "
            "whole version. It has one once the writer calls a mapped network's commit(), or a "
            "store's snapshot() or close(). A transaction writes in place with no such gap"
        )

    def _move(self, attempt: _Attempt, new: _Held, match: RestorePlan) -> None:
        store, old = self._store, self._store._live()
        assert attempt.source
        # A torch kernel holds the tensor and not its memory, so unmapping that would crash it.
        values = [dest.value for _, dest in match.dests] if threading.active_count() > 1 else []
        retired = [value.detach() for value in values if is_torch(value)]
        with uninterrupted():
            try:
                resume_by_view(self._network, match, private=False)
            except BaseException:  # from the network's own code, which may have taken a part
                store._passed = attempt.version
                try:
                    contents = self._held.contents if self._held else old.contents()
                    back = plan_resume(contents, self._network, self._names, writable=False)
                    resume_by_view(self._network, back, private=False)
                finally:
                    attempt.close()
                raise
            self._held, self._first, self._retired = new, None, retired
            store._move_to(attempt.source, attempt.born)
            store._is_served_live = False


class _IncompleteError(BusyError):
    """The network needs tensors of a trainer's commit that were not asked for."""


def _stays(source: Source) -> bool:
    return source.file is None or source.format.name in _REPLACED


def _used(match: RestorePlan) -> Contents:
    return only(match.contents, {*match.fresh, *[name for name, _ in match.dests]})


def _is_blank(source: Source, contents: Contents) -> bool:
    """Return whether a writer has made the file, and has yet to put its first version there."""
    return isinstance(source, NativeSource) and (
        source.reader.manifest.blank or (not contents.items and contents.structure == FLAT)
    )


def _flush_of(version: Version | None) -> tuple[object, ...]:
    """Return what is the same for all the commits of a trainer between two flushes."""
    if isinstance(version, Commit) and version.journal:
        return version.identity, version.journal.token
    return ()


def _with_copies(contents: Contents, used: Contents) -> Contents:
    """Return `contents` with the buffers of `used` verified, and on the heap."""
    table = used.table
    arrays = {number: aligned_bytes(table.buffers.sizes[number]) for number in table.numbers}
    fetch(used, {number: address(data) for number, data in arrays.items()})
    copies = {table.buffers[k]: Buffer(borrow(data, writable=False)) for k, data in arrays.items()}
    items = dict(contents.items)
    for name, item in items.items():
        if copy := copies.get(item.view.buffer):
            items[name] = item._replace(view=item.view._replace(buffer=copy))
    return dataclasses.replace(contents, items=items)
