"""A foreign file behind the same reading calls as a native one."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node
from mmstore.copy.read import check_all
from mmstore.errors import UnknownNameError
from mmstore.files.local import LocalFile
from mmstore.files.stream import on_disk
from mmstore.formats.detect import Format
from mmstore.native.verify import Report
from mmstore.system.file import Identity, identity_at


class Access(NamedTuple):
    """What an `LocalFile` says of how it was opened, for a format that may have many or none."""

    name: str
    mode: str

    def why_read_only(self) -> str | None:
        return None if self.mode == "c" else f"{self.name} is open with mode 'r'"


class Foreign:
    """The contents of a file that has no commits and no snapshots. See `Reader` for the calls.

    `origin` is what it was read from: one file, which it fills up to `end`, the absolute path of
    several files, or a list that holds an object of Zarr's or its URL.
    """

    at = None

    def __init__(
        self, format: Format, contents: Contents, origin: Any, mode: str, end: int = 0
    ) -> None:
        self.format, self.name = format, contents.name
        self.origin, self.mode, self.end = origin, mode, end
        self.local = Access(self.name, mode)
        self._contents = contents
        self._used: set[Buffer] = set()
        self._top = identity_at(origin) if isinstance(origin, str) else ()

    def names(self) -> list[str]:
        return list(self._contents.items)

    def count(self) -> int:
        return len(self._contents.items)

    def has(self, name: str) -> bool:
        return name in self._contents.items

    def item(self, name: str) -> Item:
        if name not in self._contents.items:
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

    def snapshots(self) -> list[str]:
        return []

    def identity(self) -> tuple[Identity, ...]:
        """Return a value that changes when any of the files is replaced."""
        if isinstance(self.origin, LocalFile):
            return (on_disk(self.origin).identity,)
        return (self._top, *sorted({on_disk(local).identity for local in self._images()}))

    def verify(self) -> Report:
        """Check the format's own checksums. A tensor that has none is unsealed."""
        items = self.contents().items
        verdicts = check_all({item.view.buffer for item in items.values()}, thorough=True)
        found = {name: verdicts.get(item.view.buffer) for name, item in items.items()}
        return Report(*([n for n in found if found[n] is verdict] for verdict in (False, None)))

    def close(self) -> None:
        for buffer in list(self._used):
            if isinstance(buffer, LazyBuffer):
                buffer.close()
            elif isinstance(buffer, FileBuffer) and not buffer.local.is_closed:
                buffer.local.close()
        for local in self._used_images():
            if local.is_mapped:  # or it would only slow a load, whose views are about to go
                local.drop_descriptor()

    def drop_descriptors(self) -> None:
        for local in self._used_images():
            local.drop_descriptor()

    def _used_images(self) -> set[LocalFile]:
        files = {buffer.local for buffer in list(self._used) if isinstance(buffer, FileBuffer)}
        if self._used and isinstance(self.origin, LocalFile):  # which decoders read too
            files.add(self.origin)
        return files

    def _images(self) -> Iterator[LocalFile]:
        buffers = (item.view.buffer for item in self.contents().items.values())
        return (buffer.local for buffer in buffers if isinstance(buffer, FileBuffer))
