"""A zip archive as a Zarr store. Zarr's own inflates a member whatever size the archive states."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import check_metadata
from mmstore.formats.zarr.paths import METADATA
from mmstore.formats.zarr.stores import ReadOnlyStore, as_slice
from mmstore.formats.zips import Archive
from mmstore.system.file import File


class ArchiveStore(ReadOnlyStore):
    """The members of the archive at `path`, whose sizes are known before they are read."""

    supports_listing = True

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        local = LocalFile(File.open(path, os.O_RDONLY))
        self._members = members = Archive(local).members
        documents = [key for key in members if key.rpartition("/")[2] in METADATA]
        check_metadata(path, sum([members[key].size for key in documents]), local)
        self._children: dict[str, set[str]] = defaultdict(set)
        for key in self._members:
            while key:
                key, _, name = key.rpartition("/")
                if name in self._children[key]:
                    break
                self._children[key].add(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArchiveStore, (self._path,)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if (member := self._members.get(key)) is None:
            return None
        if byte_range is None:
            return prototype.buffer.from_bytes(member.read_all())
        part = range(member.size)[as_slice(byte_range, member.size)]
        return prototype.buffer.from_bytes(read_bytes(member, part.start, len(part)))

    async def exists(self, key: str) -> bool:
        return key in self._members

    async def getsize(self, key: str) -> int:
        if key not in self._members:
            raise FileNotFoundError(key)
        return self._members[key].size

    def keys(self, prefix: str) -> Iterator[str]:
        return (key for key in self._members if key.startswith(prefix))

    def children(self, path: str) -> Iterable[str]:
        return self._children.get(path, ())
