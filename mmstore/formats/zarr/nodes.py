"""Finding the groups and arrays of a hierarchy.

Zarr's own walk passes over a member whose metadata is damaged, and builds whatever codec a file
names, `pickle` included. So the documents are read here, and Zarr gets only those that pass.
"""

import asyncio
import collections
import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from zarr.core.sync import sync
from zarr.storage import LocalStore

from mmstore.contents.tree import MAX_DEPTH
from mmstore.errors import CorruptError, FormatError, UnsupportedError, listing
from mmstore.formats.zarr.attributes import RECORD
from mmstore.formats.zarr.hierarchy import MAX_DOCUMENT, VERSION, Document, Record, fill_value
from mmstore.formats.zarr.paths import METADATA, ancestors, join
from mmstore.formats.zarr.sources import Source
from mmstore.layout.dtypes import DTYPES

_MAX_GROUPS = 100_000  # that only a listing names, which a server may go on with for ever
_MAX_VISITS = 32  # paths to one directory; below the 40 links that Linux follows in a path
_AT_ONCE = 32  # requests in flight


class Node(NamedTuple):
    """A group or an array. In either version, `document` has its `attributes`.

    `is_complete` says that mmstore wrote the array, and so every one of its chunks.
    """

    path: str
    document: Document
    is_array: bool
    is_complete: bool


def walk(source: Source) -> tuple[list[Node], Record | None]:
    """Return every node, parents first, and the record of the first, or raise `FormatError`."""
    return sync(_Walk(source).run())


class _Walk:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.records: dict[str, Record] = {}
        self.written: set[str] = set()
        self.known: dict[str, set[str]] = {}  # members by group, for a store that cannot list
        self.visits: collections.Counter[str] = collections.Counter()
        self.listed = 0

    async def run(self) -> tuple[list[Node], Record | None]:
        source = self.source
        await source.store._ensure_open()
        for path in ancestors(source.path):
            with suppress(FormatError):  # they are not what was asked for
                await self.node(path, 3)
        top = await self.node(source.path, 3) or await self.node(source.path, 2)
        if top is None:
            raise FormatError(
                f"{source.name} is not a Zarr group or array: it has no zarr.json, .zgroup or "
                ".zarray. Check the path, and that whatever wrote it has finished"
            )
        version = top.document["zarr_format"]
        with source.reading(top.path):
            await self.note_consolidated(top)
        nodes, level = [top], [top]
        for _ in range(MAX_DEPTH):
            paths = [p for node in level if not node.is_array for p in await self.members(node)]
            level = []
            for start in range(0, len(paths), _AT_ONCE):
                batch = [self.node(path, version) for path in paths[start : start + _AT_ONCE]]
                level += filter(None, await asyncio.gather(*batch))
            nodes += level
        if level:
            raise source.invalid(top.path, f"groups are nested past the limit of {MAX_DEPTH}")
        self.check_written(nodes)
        return nodes, self.records.get(top.path)

    def check_written(self, nodes: list[Node]) -> None:
        start = f"{self.source.path}/".lstrip("/")
        expected = {path for path in self.written if path.startswith(start)}
        if lost := expected - {node.path for node in nodes if node.is_array}:
            raise CorruptError(
                f"{self.source.name}: mmstore wrote {listing(sorted(lost))} here, which cannot be "
                f"found. Copy it again; if that is meant, delete the group's {RECORD!r} attribute"
            )

    async def document(self, path: str, name: str) -> Document | None:
        with self.source.reading(path):
            data = await self.source.fetch(join(path, name), MAX_DOCUMENT)
            if data is None:
                return None
            if len(data) > MAX_DOCUMENT:
                raise self.source.invalid(
                    path, f"{name} is past the limit of {MAX_DOCUMENT:,} bytes"
                )
            document = json.loads(data.to_bytes())  # not msgspec: Zarr's users write NaN
        if not isinstance(document, dict):
            raise self.source.invalid(path, f"{name} is not a JSON object")
        return document

    async def node(self, path: str, version: int) -> Node | None:
        kind: Any
        if version == 3:
            if (document := await self.document(path, "zarr.json")) is None:
                return None
            kind = document.get("node_type")
        else:
            kind, document = "array", await self.document(path, ".zarray")
            if document is None:
                kind, document = "group", await self.document(path, ".zgroup")
            if document is None:
                return None
            document["attributes"] = await self.document(path, ".zattrs")
        if document.get("zarr_format") != version or kind not in ("array", "group"):
            raise self.source.invalid(path, f"it is not an array or a group of version {version}")
        if document.get("attributes") is None:
            document["attributes"] = {}
        if not isinstance(document["attributes"], dict):
            raise self.source.invalid(path, "its attributes are not a JSON object")
        if kind == "group" and RECORD in document["attributes"]:
            self.note_record(path, document["attributes"].pop(RECORD))
        # An array that another program has put in place of ours may well leave chunks out.
        dtype = DTYPES.get(str(document.get("data_type"))) if path in self.written else None
        ours = dtype is not None and document.get("fill_value") == fill_value(dtype)
        ours = ours or (path in self.written and document.get("data_type") == "string")
        return Node(path, document, kind == "array", ours)

    def note_record(self, path: str, value: object) -> None:
        name = self.source.name
        with self.source.reading(path):
            record = self.records[path] = msgspec.convert(value, Record)
        if record.version != VERSION:
            raise UnsupportedError(
                f"{name}: its mmstore metadata has version {record.version}; upgrade mmstore"
            )
        if not record.complete:
            raise CorruptError(f"{name}: a save to it has not finished. Wait, or save it again")
        self.written.update([join(path, array) for array in record.arrays])
        self.note_paths(path, record.arrays)

    async def note_consolidated(self, top: Node) -> None:
        """Take paths from consolidated metadata, and nothing else, since it may be out of date."""
        if top.document["zarr_format"] == 3:
            paths = list((top.document.get("consolidated_metadata") or {}).get("metadata", ()))
        else:
            keys = (await self.document(top.path, ".zmetadata") or {}).get("metadata", ())
            paths = [key.rpartition("/")[0] for key in keys]
        self.note_paths(top.path, paths)

    def note_paths(self, group: str, paths: list[str]) -> None:
        for path in paths:
            parent = group
            for name in path.split("/")[: MAX_DEPTH + 1]:
                self.known.setdefault(parent, set()).add(name)
                parent = join(parent, name)

    def count(self, group: Node) -> None:
        """Refuse a hierarchy that has no end, or that links have multiplied."""
        source = self.source
        self.listed += group.path not in self.known
        if self.listed > _MAX_GROUPS:
            raise FormatError(
                f"{source.name} is past the limit of {_MAX_GROUPS:,} groups. Open one of them"
            )
        if isinstance(source.store, LocalStore):
            self.visits[real := os.path.realpath(source.store.root / group.path)] += 1
            if self.visits[real] > _MAX_VISITS:
                raise FormatError(
                    f"{source.name}: symbolic links, as in {group.path!r}, lead to {real} "
                    f"past the limit of {_MAX_VISITS} times. Remove those that make a loop"
                )

    async def members(self, group: Node) -> list[str]:
        self.count(group)
        store, names = self.source.store, set(self.known.get(group.path, ()))
        listed = []
        if store.supports_listing:
            with self.source.reading(group.path):
                listed = [name.rstrip("/") async for name in store.list_dir(group.path)]
        names.update(listed)
        # A group has its own metadata at least, but a web server with no index pages lists nothing.
        if not (listed or self.known or self.records):
            raise UnsupportedError(
                f"{self.source.name} cannot be listed, and has no consolidated metadata; "
                "pass one array of it, or run zarr.consolidate_metadata"
            )
        # Names come from a file or a server, and must not lead out of the group.
        safe = {name for name in names if name.strip(".") and not set(name) & set("/\\\0")}
        return [join(group.path, name) for name in sorted(safe.difference(METADATA))]
