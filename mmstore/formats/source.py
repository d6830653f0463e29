"""`Source`: an open file of any format, behind one set of calls."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer, RefusedBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, label, unknown_error
from mmstore.contents.unknown import unknowns
from mmstore.copy.read import check_all
from mmstore.errors import UnknownNameError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.files.stream import GunzippedFile, is_url, on_disk
from mmstore.formats.base import refused
from mmstore.formats.registry import NATIVE, Format
from mmstore.formats.versions import Commit, Stamp, Version, stamp_of_file
from mmstore.layout.desc import Desc
from mmstore.native.reader import Reader, has_later_file
from mmstore.native.verify import VerifyReport, verify
from mmstore.native.writer import Writer
from mmstore.system.file import Identity, identity_at
from mmstore.system.locks import FORK_GUARD


class Source(ABC):
    """An open file. The defaults suit one that has no commits and no snapshots."""

    format: Format
    name: str  # for messages
    at: str | None = None  # the snapshot that is open
    origin: Any = None  # with no `file`: the absolute path of several, a URL, or a Zarr object
    stamp: Stamp = ()  # of its files when it was opened, unless they take commits

    @property
    @abstractmethod
    def mode(self) -> str:
        """How it is open now: `"r"`, `"c"` or `"r+"`."""

    @property
    @abstractmethod
    def file(self) -> LocalFile | None:
        """What is read, if that is one file."""

    @property
    @abstractmethod
    def end(self) -> int:
        """Where the data stops in `file`."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of the tensors."""

    @abstractmethod
    def count(self) -> int:
        """Return the number of tensors."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Return whether there is a tensor of this name."""

    @abstractmethod
    def item(self, name: str) -> Item:
        """Return one tensor, or raise a `KeyError`."""

    @abstractmethod
    def contents(self) -> Contents:
        """Return every tensor, with the structure and the attributes."""

    @abstractmethod
    def attrs(self) -> dict[str, Node]:
        """Return the file's attributes."""

    @abstractmethod
    def verify(self) -> VerifyReport:
        """Check the file as it is now against its checksums. A tensor with none is unsealed."""

    @abstractmethod
    def close(self) -> None:
        """Release the file. Views stay readable."""

    @abstractmethod
    def drop_descriptors(self) -> None:
        """Let mappings alone keep what is viewed. No more will be read."""

    def identity(self) -> tuple[Identity, ...]:
        """Return a value that changes when any of the files is replaced."""
        return (on_disk(self.file).identity,) if self.file else ()

    def snapshots(self) -> list[str]:
        """Return the labels of the snapshots, oldest first."""
        return []

    def generation(self) -> int:
        """Return the number of the commit that is open, or 0 in a format that has none."""
        return 0

    def version(self, path: str, born: Identity) -> Version:
        """Return what is open. `born` is from just before `path` was."""
        return Version(path, self.stamp)

    def check_can_wait(self) -> None:
        """Raise `UnsupportedError` if a newer version could never be seen."""
        if self.is_writable():
            cause = "is open for writing, so it has every commit already; open it with mode 'r'"
        elif self.at is not None:
            cause = f"is open at the snapshot {self.at!r}, which never changes; leave out `at`"
        elif self.file is None and not isinstance(self.origin, str):
            cause = "was not opened by a path, so a newer version cannot be seen; open its path"
        else:
            return
        raise UnsupportedError(f"cannot wait: {self.name} {cause}")

    def hold_still(self) -> bool:
        """Keep writers from changing what is sealed, and return whether that is all of it."""
        return True

    def refresh(self) -> None:  # noqa: B027
        """Move on to the newest commit of the same file."""

    def flush(self) -> None:  # noqa: B027
        """Make the writes to tensors' elements so far durable."""

    def abandon(self) -> None:  # noqa: B027
        """Stop writing, and leave what was written in place unsealed."""

    def is_writable(self) -> bool:
        """Return whether writes to tensors' elements reach the file."""
        return False

    def writer(self) -> Writer:
        """Return what commits to the file, or raise why nothing can."""
        raise not_native(self.name)

    def has_later_saves(self) -> bool:
        """Return whether this is the first of several native files in a row."""
        return False

    def check_only_save(self) -> None:
        """Refuse to take the first of several saves for all that there is."""
        if self.has_later_saves():
            how = "with gzip.open" if isinstance(self.file, GunzippedFile) else "as a binary file"
            raise UnsupportedError(
                f"{self.name} holds several saves, one after another. Open it {how}, "
                "and call mmstore.load on that once for each"
            )


class NativeSource(Source):
    """A native file at one generation."""

    format = NATIVE

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.name, self.at = reader.local.name, reader.at
        if isinstance(reader.local, GunzippedFile):
            self.stamp = stamp_of_file(reader.local)

    @property
    def reader(self) -> Reader:
        """The storage engine's handle."""
        return self._reader

    @property
    def mode(self) -> str:
        return self._reader.local.mode

    @property
    def file(self) -> LocalFile:
        return self._reader.local

    @property
    def end(self) -> int:
        return self._reader.end

    def names(self) -> list[str]:
        return self._reader.names()

    def count(self) -> int:
        return self._reader.count()

    def has(self, name: str) -> bool:
        return self._reader.has(name)

    def item(self, name: str) -> Item:
        return self._reader.item(name)

    def contents(self) -> Contents:
        return self._reader.contents()

    def attrs(self) -> dict[str, Node]:
        return self._reader.attrs()

    def verify(self) -> VerifyReport:
        with FORK_GUARD:  # `compact` swaps the file under it
            file = self.file.file
        return verify(LocalFile(file.current()), self.at)

    def close(self) -> None:
        self._reader.close()

    def drop_descriptors(self) -> None:
        self._reader.drop_descriptors()

    def snapshots(self) -> list[str]:
        return self._reader.snapshots()

    def generation(self) -> int:
        snapshot = self._reader.snapshot_in_view
        return snapshot[1] if snapshot else self._reader.root.head.generation

    def version(self, path: str, born: Identity) -> Version:
        if self.stamp:
            return super().version(path, born)
        with FORK_GUARD:  # or another thread's refresh could come in between
            reader = self._reader
            local = LocalFile(reader.local.file)  # which keeps the descriptor, whoever drops it
            state = reader.local.identity, reader.root, reader.journal, reader.sequence
            return Commit(path, (born,), local, *state)

    def hold_still(self) -> bool:
        self._reader.pins.follow()
        manifest = self._reader.manifest
        return not manifest.journal and manifest.extents.keys() <= manifest.checksums.keys()

    def refresh(self) -> None:
        self._reader.refresh()

    def writer(self) -> Writer:
        raise UnsupportedError(
            f"{self.name} is open with mode {self.mode!r}, so nothing can be committed to it; "
            "open it with mode 'r+'"
        )

    def has_later_saves(self) -> bool:
        return has_later_file(self.file, self.end)


class WritableSource(NativeSource):
    """A native file whose writer lock is held."""

    _reader: Writer

    def flush(self) -> None:
        if self.is_writable():
            self._reader.flush()

    def abandon(self) -> None:
        self._reader.close(sealed=False)

    def is_writable(self) -> bool:
        return not self.file.why_read_only()

    def writer(self) -> Writer:
        writer = self._reader
        with writer.lock:  # or another thread's commit in flight would look like a failed one
            writer.check_open()
        return writer


class ForeignSource(Source):
    """The contents that a format's module has read from `file` up to `end`, or from `origin`."""

    def __init__(
        self,
        format: Format,
        contents: Contents,
        mode: str,
        *,
        file: LocalFile | None = None,
        origin: Any = None,
        end: int = 0,
    ) -> None:
        self.format, self.name, self.origin = format, contents.name, origin
        self._contents, self._mode, self._file, self._end = contents, mode, file, end
        self._used: set[Buffer] = set()
        self.stamp = stamp_of_file(file) if file else ()
        self._top = identity_at(origin) if isinstance(origin, str) and not is_url(origin) else ()

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def file(self) -> LocalFile | None:
        return self._file

    @property
    def end(self) -> int:
        return self._end

    @functools.cached_property
    def _unknown(self) -> dict[str, str]:
        """The cause for each unreadable entry that holds no tensor, and so has no row.

        These are listed with the tensors, so that a copy of every item cannot pass over one.
        """
        return {
            label(path): f"{self.name}: {unknown_error(node, path)}"
            for path, node in unknowns(self._contents.structure)
            if isinstance(node, Scalar) and label(path) not in self._contents.items
        }

    def names(self) -> list[str]:
        return [*self._contents.items, *self._unknown]

    def count(self) -> int:
        return len(self._contents.items) + len(self._unknown)

    def has(self, name: str) -> bool:
        return name in self._contents.items or name in self._unknown

    def item(self, name: str) -> Item:
        if name not in self._contents.items:
            if name in self._unknown:
                return refused(self.name, Desc((), "uint8"), self._unknown[name])
            for path, node in unknowns(self._contents.structure):
                if label(path) == name:
                    raise UnknownNameError(f"{self.name}: {unknown_error(node, path)}")
            raise UnknownNameError(f"{self.name} has no tensor {name!r}")
        item = self._contents.items[name]
        self._used.add(item.view.buffer)
        return item

    def contents(self) -> Contents:
        # A format may make its items only as they are asked for.
        items = dict(self._contents.items)
        self._used.update([item.view.buffer for item in items.values()])
        return dataclasses.replace(self._contents, items=items)

    def attrs(self) -> dict[str, Node]:
        return dict(self._contents.attrs)

    def identity(self) -> tuple[Identity, ...]:
        if self.file:
            return super().identity()
        files = _files(item.view.buffer for item in self.contents().items.values())
        return (self._top, *sorted({on_disk(local).identity for local in files}))

    def verify(self) -> VerifyReport:
        items = self.contents().items
        verdicts = check_all({item.view.buffer for item in items.values()}, thorough=True)
        found = {name: verdicts.get(item.view.buffer) for name, item in items.items()}
        buffers = {name: item.view.buffer for name, item in items.items()}
        causes = {name: b.cause for name, b in buffers.items() if isinstance(b, RefusedBuffer)}
        for path, node in unknowns(self._contents.structure):
            causes[label(path)] = str(unknown_error(node, path))
        damaged, unsealed = ([n for n in found if found[n] is v] for v in (False, None))
        return VerifyReport(damaged, unsealed, causes)

    def close(self) -> None:
        for buffer in list(self._used):
            if isinstance(buffer, LazyBuffer):
                buffer.close()
            elif isinstance(buffer, FileBuffer) and not buffer.local.is_closed:
                buffer.local.close()
        for local in self._used_files():
            if local.is_mapped:  # or it would only slow a load, whose views are about to go
                local.drop_descriptor()

    def drop_descriptors(self) -> None:
        for local in self._used_files():
            local.drop_descriptor()

    def _used_files(self) -> set[LocalFile]:
        files = _files(list(self._used))
        if self._used and self.file:  # which decoders read too
            files.add(self.file)
        return files


def _files(buffers: Iterable[Buffer]) -> set[LocalFile]:
    return {buffer.local for buffer in buffers if isinstance(buffer, FileBuffer)}


def not_native(name: str) -> UnsupportedError:
    """Return the error for an attempt to change a foreign file."""
    return UnsupportedError(
        f"{name} is not a native file, so it opens only with mode 'r' or 'c'. "
        "Convert it with mmstore.transfer(path, 'new.mms')"
    )
