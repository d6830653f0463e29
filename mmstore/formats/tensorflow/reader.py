"""A bundle to `Contents`, with sliced tensors put together.

A checkpoint does not say what is trained, so roles follow what optimizers hold in its object
graph, and else the names.
"""

import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import FLAT, Contents, Item
from mmstore.contents.tree import MappingNode, Node, SequenceNode, TensorRef, is_mapping
from mmstore.errors import CorruptError, FormatError, LayoutError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.formats.base import CheckedFileBuffer, CheckedLazyBuffer, boxes_between, lazy_items
from mmstore.formats.metadata import apply_extras
from mmstore.formats.protobuf import Invalid, Message, refusing
from mmstore.formats.tensorflow import bundle as entries
from mmstore.formats.tensorflow.bundle import (
    GRAPH,
    STRING,
    Entry,
    Header,
    Table,
    checksum,
    nested,
    read_strings,
)
from mmstore.formats.tensorflow.paths import INDEX, data_path
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DTYPES, Array, is_extended, is_float
from mmstore.system.file import File, cut_short

_PRIME = 2**61 - 1
_STATISTICS = {"moving_mean", "moving_variance", "moving_stddev", "global_step"}
_TRAINED = {"_trainable_variables", "trainable_variables"}
_UNTRAINED = {"_non_trainable_variables", "non_trainable_variables"}
# What the optimizers of each generation of TensorFlow and Keras count their steps in.
_COUNTERS = {"_iterations", "iterations", "iter"}
_SLOT = re.compile(
    r"(Adadelta|Adagrad|AdagradDA|Adam|AdamW|Ftrl|Momentum|ProximalAdagrad|RMSProp)(_\d+)?|adam_[mv]"
)
_POWER = re.compile(r"beta[12]_power(_\d+)?")
_Labels = tuple[dict[str, str], dict[str, dict[str, Node]]]
# Strings become Python objects when the file is opened. Past this they stay in the file as bytes.
MAX_STRINGS = 64 << 20
_STRING_COST = 32  # on top of its length


class Piece(NamedTuple):
    """A stored box, and the index of its first element in the whole tensor."""

    corner: Shape
    entry: Entry


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """Return the key of a slice, in TensorFlow's code that sorts as its numbers do.

    >>> slice_key(b"w", [(67, 20), (0, -1)]).hex(" ")
    '00 77 00 01 01 02 c0 43 94 80 7f'
    """
    escaped = b"\0\xff".join([part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0")])
    key = b"\0" + escaped + b"\0\1" + (bytes([1, len(extents)]) if extents else b"\0")
    for number in (number for extent in extents for number in extent):
        width = (~number if number < 0 else number).bit_length() // 7 + 1
        flipped = (number % 256**width) ^ ((2**width - 1) << (7 * width))
        key += flipped.to_bytes(width, "big")
    return key


def pieces_of(name: bytes, whole: Entry, entries: Mapping[bytes, Entry]) -> list[Piece]:
    """Return the boxes of a tensor in row-major order. They hold each element exactly once."""
    if not whole.slices:
        return [Piece((0,) * len(whole.shape), whole)]
    pieces = []
    for extents in whole.slices:
        if len(extents) != len(whole.shape):
            raise Invalid(f"a slice has {len(extents):,} axes, not {len(whole.shape)}")
        if (entry := entries.get(slice_key(name, extents))) is None or entry.slices:
            raise Invalid(f"its slice {list(extents)} is not in the index")
        axes = list(zip(extents, whole.shape, strict=True))
        shape = tuple([size if length == -1 else length for (_, length), size in axes])
        corner = tuple([0 if length == -1 else start for start, length in extents])
        inside = all(0 <= a <= n - b for a, b, n in zip(corner, shape, whole.shape, strict=True))
        if not inside or (entry.code, entry.shape) != (whole.code, shape):
            raise Invalid(f"its slice {list(extents)} does not fit its dtype and shape")
        pieces.append(Piece(corner, entry))
    volume = sum([math.prod(piece.entry.shape) for piece in pieces])
    marks = sum([_mark(piece.corner, piece.entry.shape) for piece in pieces]) % _PRIME
    if (volume, marks) != (math.prod(whole.shape), _mark((0,) * len(whole.shape), whole.shape)):
        raise Invalid("its slices overlap or leave a gap")
    return sorted(pieces)


def _mark(corner: Shape, shape: Shape) -> int:
    """Return the sum over a box of a pseudo-random weight for each element.

    Boxes tile another if their marks add up to its own. Comparing them in pairs would be quadratic.
    """
    mark = 1
    for axis, (start, length) in enumerate(zip(corner, shape, strict=True)):
        low, high = (xxhash.xxh3_64_intdigest(b"%d" % at, axis) for at in (start, start + length))
        mark = mark * (high - low) % _PRIME
    return mark


def is_one_run(pieces: Sequence[Piece], shape: Shape) -> bool:
    """Return whether the boxes are whole rows that follow one another in one file."""
    shard, offset = pieces[0].entry.shard, pieces[0].entry.offset
    for _, entry in pieces:
        if (entry.shard, entry.offset, entry.shape[1:]) != (shard, offset, shape[1:]):
            return False
        offset += entry.size
    return True


def assembler(
    desc: Desc, pieces: Sequence[Piece], buffers: Sequence[Buffer], *, swap: bool
) -> Callable[[Array, int], None]:
    """Return what reads the row-major bytes of `desc` from `pieces`, whose bytes are `buffers`.

    `swap` reverses the bytes of each element.
    """
    # With the bytes of an element as one more axis, any range of bytes is a few boxes.
    width = desc.dtype.itemsize
    corners = np.array([(*piece.corner, 0) for piece in pieces])
    shapes = np.array([(*piece.entry.shape, width) for piece in pieces])

    def read(out: Array, offset: int) -> None:
        for corner, shape in boxes_between((*desc.shape, width), offset, offset + out.size):
            box, out = out[: math.prod(shape)].reshape(shape), out[math.prod(shape) :]
            low = np.maximum(corners, corner)
            high = np.minimum(corners + shapes, np.add(corner, shape))
            for i in np.flatnonzero((low < high).all(axis=1)).tolist():
                part = buffers[i].data.reshape(shapes[i])[..., :: -1 if swap else 1]
                there = tuple(map(slice, low[i] - corners[i], high[i] - corners[i]))
                box[tuple(map(slice, low[i] - corner, high[i] - corner))] = part[there]

    return read


class _Object(NamedTuple):
    children: dict[str, int]
    keys: dict[str, str]  # the variable's own name for each checkpoint key
    slots: list[tuple[int, str, int]]  # the variable, the slot's name, the slot


def labelled(items: Mapping[str, Item], graph: bytes | None) -> dict[str, Item]:
    """Return `items` with the roles and attributes that they do not have already."""
    roles, attrs = _by_name(items) if graph is None else _by_graph(items, _objects(graph))
    return {
        key: Item(view, kind, role or roles.get(key), {**attrs.get(key, {}), **own})
        for key, (view, kind, role, own, _) in items.items()
    }


def _by_name(items: Mapping[str, Item]) -> _Labels:
    roles: dict[str, str] = {}
    attrs: dict[str, dict[str, Node]] = {}
    for key in items:
        variable, _, last = key.rpartition("/")
        if variable in items and _SLOT.fullmatch(last):
            roles[key], attrs[key] = "optimizer", {"slot": last, "slot_of": variable}
            roles.setdefault(variable, "param")
        elif _POWER.fullmatch(last):
            roles[key] = "optimizer"
        elif last in _STATISTICS:
            roles[key] = "aux"
    return roles, attrs


def _objects(graph: bytes) -> list[_Object]:
    objects = [
        _Object(
            {child.text(2): child.integer(1) for child in node.messages(1)},
            {value.text(3): value.text(2) for value in node.messages(2)},
            [(slot.integer(1), slot.text(2), slot.integer(3)) for slot in node.messages(3)],
        )
        for node in Message(graph).messages(1)
    ]
    for children, _, slots in objects:
        numbers = [*children.values(), *(max(variable, slot) for variable, _, slot in slots)]
        if max(numbers, default=0) >= len(objects):
            raise Invalid(f"its object graph refers to object {max(numbers):,}, which it lacks")
    return objects


def _by_graph(items: Mapping[str, Item], objects: list[_Object]) -> _Labels:
    def called(names: set[str]) -> set[int]:
        return {n for owner in objects for name, n in owner.children.items() if name in names}

    def within(owners: set[int]) -> Iterator[int]:
        return (n for owner in owners for n in objects[owner].children.values())

    slots = {slot: (name, of) for owner in objects for of, name, slot in owner.slots}
    trained = {of for _, of in slots.values()}.union(within(called(_TRAINED)))
    untrained = called(_STATISTICS).union(within(called(_UNTRAINED)))
    # A Keras metric is a running total and a count.
    untrained.update(
        within({n for n, o in enumerate(objects) if {"total", "count"} <= {*o.children}})
    )
    optimizers = called({"optimizer"}).union(n for n, o in enumerate(objects) if _is_optimizer(o))
    held = set(within(optimizers))
    held.update(within(held.copy()), slots)  # Keras keeps moments in lists, and not as slots
    roles: dict[str, str] = {}
    attrs: dict[str, dict[str, Node]] = {}
    for number, owner in enumerate(objects):
        for key, name in owner.keys.items():
            if key not in items:
                continue
            dtype = items[key].view.desc.dtype
            learns = (is_float(dtype) or dtype.kind == "c") and number not in untrained
            learns = learns and name.rpartition("/")[2] not in _STATISTICS
            if number in held and number not in trained:
                roles[key] = "optimizer"
            else:
                roles[key] = "param" if learns or number in trained else "aux"
            attrs[key] = {"name": name} if name else {}
            if number in slots:
                attrs[key]["slot"], of = slots[number]
                if objects[of].keys:
                    attrs[key]["slot_of"] = next(iter(objects[of].keys))
    return roles, attrs


def _is_optimizer(owner: _Object) -> bool:
    has_rate = "learning_rate" in owner.children or "_learning_rate" in owner.children
    # A model may have a counter too, and all its variables would then pass for an optimizer's.
    has_more = has_rate or "_trainable_variables" in owner.children
    return bool(owner.slots) or (has_more and not _COUNTERS.isdisjoint(owner.children))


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
        self._files: dict[int, LocalFile] = {}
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
            local = self._files[shard] = LocalFile(File.open(path, os.O_RDONLY), self._mode)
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
        if cost > self._string_room or not _is_intact(self._files, self._header.order, pieces):
            return None
        self._string_room -= cost
        if not math.prod(entry.shape):
            return []
        whole = np.empty(entry.shape, object)
        for corner, part in pieces:
            box: list[Any] = [
                slice(at, at + size) for at, size in zip(corner, part.shape, strict=True)
            ]
            strings = read_strings(part, self._files[part.shard])
            whole[(*box, ...)] = np.array(strings, object).reshape(part.shape)
        return list(whole.flat)

    def _item(self, name: str, entry: Entry, pieces: list[Piece]) -> Item:
        is_intact = functools.partial(_is_intact, self._files, self._header.order, pieces)
        first = pieces[0].entry
        local = self._files[first.shard]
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
            stored = CheckedFileBuffer(local, first.offset, first.size, is_intact)
            return Item(View(Desc(first.size, "uint8"), stored), attrs=attrs)
        desc = self._desc(entry.shape, dtype)
        for _, part in pieces:
            if part.size != (nbytes := math.prod(part.shape) * desc.dtype.itemsize):
                raise Invalid(f"it has {part.size:,} bytes where its shape takes {nbytes:,}")
        swap = self._header.order == ">" and dtype == "bfloat16"
        buffer: Buffer
        if is_one_run(pieces, entry.shape) and not swap:
            buffer = CheckedFileBuffer(local, first.offset, desc.nbytes, is_intact)
        else:
            parts = [FileBuffer(self._files[e.shard], e.offset, e.size) for _, e in pieces]
            read = assembler(desc, pieces, parts, swap=swap)
            buffer = CheckedLazyBuffer(self._name, desc.nbytes, self._mode, read, is_intact)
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
