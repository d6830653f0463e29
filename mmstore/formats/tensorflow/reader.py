"""A bundle to `Contents`."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import FLAT, Contents, Item
from mmstore.contents.tree import MappingNode, Node, SequenceNode, TensorRef, is_mapping
from mmstore.errors import CorruptError, FormatError, LayoutError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.formats.base import lazy_items
from mmstore.formats.checked import CheckedDecoded, CheckedMapping
from mmstore.formats.extras import apply_extras
from mmstore.formats.protobuf import Invalid, refusing
from mmstore.formats.tensorflow import entries
from mmstore.formats.tensorflow.entries import GRAPH, STRING, Entry, Header
from mmstore.formats.tensorflow.labels import labelled
from mmstore.formats.tensorflow.paths import INDEX, data_path
from mmstore.formats.tensorflow.payloads import checksum, nested, read_strings
from mmstore.formats.tensorflow.slices import Piece, assembler, is_one_run, pieces_of
from mmstore.formats.tensorflow.table import Table
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DTYPES, is_extended
from mmstore.system.file import File, cut_short

# Strings become Python objects when the file is opened. Past this they stay in the file as bytes.
MAX_STRINGS = 64 << 20
_STRING_COST = 32  # on top of its length


def read_bundle(path: str, mode: str) -> Contents:
    """Return the contents of the bundle whose index is `path`."""
    while True:
        index = LocalFile(File.open(path, os.O_RDONLY))
        try:
            with refusing(path, "TensorFlow checkpoint"):
                contents = _Reader(index, mode).contents()
        except (FormatError, FileNotFoundError):
            if index.file.is_at(path):
                raise
        else:
            # A save replaces the index first, so while that stands the data files are its own.
            if index.file.is_at(path):
                return contents


@contextmanager
def _about(key: bytes) -> Iterator[None]:
    try:
        yield
    except (Invalid, LayoutError) as error:
        raise Invalid(f"tensor {_text(key)!r}: {error}") from None


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


class _Reader:
    def __init__(self, index: LocalFile, mode: str) -> None:
        self._name, self._mode = index.name, mode
        self._images: dict[int, LocalFile] = {}
        self._descs: dict[tuple[Shape, str], Desc] = {}
        self._string_room = MAX_STRINGS
        self._entries: dict[bytes, Entry] = {}
        self._header = self._read_index(index)

    def _read_index(self, index: LocalFile) -> Header:
        rows = iter(Table(index))
        key, value = next(rows, (None, b""))
        if key != b"":
            raise Invalid("its index has no header")
        if value.startswith(b"\x0a"):
            raise FormatError(
                f"{self._name} is a TensorFlow V1 checkpoint, the single file from before bundles, "
                "which is not supported. Read it with tf.train.load_checkpoint and save it again"
            )
        header = Header.parse(value)
        if header.min_consumer > entries.VERSION:
            raise UnsupportedError(
                f"{self._name} needs a reader of version {header.min_consumer} of TensorFlow's "
                f"bundles, and this is one of version {entries.VERSION}; upgrade mmstore"
            )
        if not self._name.endswith(INDEX):
            raise FormatError(
                f"{self._name} is the index of a TensorFlow checkpoint, whose data files are found "
                "by its name. Call it PREFIX.index, beside the files PREFIX.data-*"
            )
        for key, value in rows:
            with _about(key):
                self._entries[key] = Entry.parse(value)
        return header

    def contents(self) -> Contents:
        self._open_data()
        items: dict[str, Item] = {}
        values: dict[str, Node] = {}
        graph = None
        keys = {_text(key): key for key in self._entries if key[0]}  # the others are slices
        if len(keys) < sum(1 for key in self._entries if key[0]):
            raise Invalid("two of its names differ only in bytes that are not UTF-8")
        for name in sorted(keys, key=lambda name: name != GRAPH):  # the graph needs room most
            with _about(keys[name]):
                entry = self._entries[keys[name]]
                pieces = pieces_of(keys[name], entry, self._entries)
                strings = self._strings(entry, pieces) if entry.code == STRING else None
                if strings is None:
                    items[name] = self._item(name, entry, pieces)
                else:
                    values[name] = nested(entry.shape, iter(strings))
                    graph = strings[0] if name == GRAPH and not entry.shape else graph
        inferred = labelled(items, graph)
        contents = Contents(inferred, name=self._name)
        if self._header.extras:
            saved = apply_extras(contents, self._header.extras)

            def with_role(name: str) -> Item:
                item = saved.items[name]
                return item._replace(role=item.role or inferred.get(name, item).role)

            contents = dataclasses.replace(saved, items=lazy_items(saved.items, with_role))
        return dataclasses.replace(contents, structure=_with_strings(contents, values))

    def _open_data(self) -> None:
        """Open the data files, and check that each payload has a place of its own in them."""
        stored = [(e.shard, e.offset, e.size, k) for k, e in self._entries.items() if not e.slices]
        for shard, payloads in itertools.groupby(sorted(stored), key=lambda place: place[0]):
            if shard >= self._header.shards:
                raise Invalid(f"it has {self._header.shards:,} data files, and no number {shard:,}")
            path = data_path(self._name.removesuffix(INDEX), shard, self._header.shards)
            if not os.path.isfile(path):
                raise CorruptError(
                    f"{self._name}: its data file {os.path.basename(path)} is missing. "
                    "Copy all the files of the checkpoint into one directory"
                )
            local = self._images[shard] = LocalFile(File.open(path, os.O_RDONLY), self._mode)
            end = 0
            for _, offset, size, key in payloads:
                if size and offset < end:
                    raise Invalid(f"tensor {_text(key)!r} overlaps another")
                end = max(end, offset + size)
            if local.size() < end:
                raise cut_short(path, local.size(), end)

    def _strings(self, entry: Entry, pieces: list[Piece]) -> list[bytes] | None:
        """Return the elements of a string tensor, or `None` if it is damaged or too large."""
        lists_and_strings = sum(itertools.accumulate(entry.shape, int.__mul__, initial=1))
        cost = _STRING_COST * lists_and_strings + sum([piece.entry.size for piece in pieces])
        if cost > self._string_room or not _is_intact(self._images, self._header.order, pieces):
            return None
        self._string_room -= cost
        if not math.prod(entry.shape):
            return []
        whole = np.empty(entry.shape, object)
        for corner, part in pieces:
            box: list[Any] = [
                slice(at, at + size) for at, size in zip(corner, part.shape, strict=True)
            ]
            strings = read_strings(part, self._images[part.shard])
            whole[(*box, ...)] = np.array(strings, object).reshape(part.shape)
        return list(whole.flat)

    def _item(self, name: str, entry: Entry, pieces: list[Piece]) -> Item:
        is_intact = functools.partial(_is_intact, self._images, self._header.order, pieces)
        first = pieces[0].entry
        local = self._images[first.shard]
        dtype = entries.PLAIN.get(entry.code) or entries.QUANTIZED.get(entry.code)
        if dtype is None:
            true_dtype = entries.OPAQUE.get(entry.code, entry.code)
            if len(pieces) > 1:
                raise FormatError(
                    f"{self._name}: tensor {name!r} is in slices of dtype {true_dtype} that cannot "
                    "be joined, being damaged, too large or not arrays. Save it again unsliced"
                )
            attrs: dict[str, Node] = {
                entries.TRUE_DTYPE: true_dtype,
                entries.TRUE_SHAPE: SequenceNode("tuple", list(entry.shape)),
            }
            stored = CheckedMapping(local, first.offset, first.size, is_intact)
            return Item(View(Desc(first.size, "uint8"), stored), attrs=attrs)
        desc = self._desc(entry.shape, dtype)
        for _, part in pieces:
            if part.size != (nbytes := math.prod(part.shape) * desc.dtype.itemsize):
                raise Invalid(f"it has {part.size:,} bytes where its shape takes {nbytes:,}")
        swap = self._header.order == ">" and dtype == "bfloat16"
        buffer: Buffer
        if is_one_run(pieces, entry.shape) and not swap:
            buffer = CheckedMapping(local, first.offset, desc.nbytes, is_intact)
        else:
            parts = [FileBuffer(self._images[e.shard], e.offset, e.size) for _, e in pieces]
            read = assembler(desc, pieces, parts, swap=swap)
            buffer = CheckedDecoded(self._name, desc.nbytes, self._mode, read, is_intact)
        attrs = {entries.TRUE_DTYPE: f"q{dtype}"} if entry.code in entries.QUANTIZED else {}
        return Item(View(desc, buffer), attrs=attrs)

    def _desc(self, shape: Shape, name: str) -> Desc:
        if (shape, name) not in self._descs:
            dtype = DTYPES[name]
            if self._header.order == ">" and not is_extended(dtype):  # those have one order only
                dtype = dtype.newbyteorder(">")
            self._descs[shape, name] = Desc(shape, dtype)
        return self._descs[shape, name]


def _is_intact(files: dict[int, LocalFile], order: str, pieces: list[Piece]) -> bool:
    return all(checksum(entry, files[entry.shard], order) == entry.crc for _, entry in pieces)


def _with_strings(contents: Contents, values: dict[str, Node]) -> Node:
    """Return the structure with each string tensor at the top, in its place if it had one."""
    if not values:
        return contents.structure
    if contents.structure == FLAT:
        pairs = {name: TensorRef(name) for name in contents.items} | values
        return MappingNode("dict", list(pairs.items()))
    if not is_mapping(top := contents.structure):
        raise Invalid("it has strings for which its mmstore metadata has no place")
    placed = [(key, values.pop(key, node) if type(key) is str else node) for key, node in top.items]
    return msgspec.structs.replace(top, items=[*placed, *values.items()])
