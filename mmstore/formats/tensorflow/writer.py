"""Writing a bundle, so that at every moment its prefix is the old bundle or the new.

Only the index can change in one step, and the old one needs its data until then. But a data file's
name holds the number of files that the index states. So the new data first takes a name with a
number that is not in use, under an index that states that number, and then moves to the usual one.
"""

import dataclasses
import errno
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec
import numpy as np

from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, decode, is_mapping
from mmstore.copy.slabs import slabs_as
from mmstore.errors import BusyError, UnsupportedError, listing, warn
from mmstore.formats.base import PIECE, row_major, strings_of
from mmstore.formats.metadata import encode_extras
from mmstore.formats.tensorflow import bundle as entries
from mmstore.formats.tensorflow.bundle import (
    STRING,
    VARIANT,
    Entry,
    Header,
    checksum,
    encode_strings,
    encode_table,
    extend_crc,
    masked_crc,
)
from mmstore.formats.tensorflow.paths import DATA, INDEX, data_path, is_table
from mmstore.layout.desc import MAX_RANK, Desc
from mmstore.layout.dtypes import Array, dtype_name
from mmstore.layout.ranges import CACHE_LINE, round_up
from mmstore.native.records import check_size
from mmstore.system.atomic_file import NO_LINKS, AtomicFile, inherit_permissions
from mmstore.system.file import Directory, File, naming
from mmstore.system.names import remove_unless_busy, saving_files, starting_with

_CODES = {name: code for code, name in entries.PLAIN.items()}
_QUANTIZED = {(f"q{name}", name): code for code, name in entries.QUANTIZED.items()}
_OPAQUE = {name: code for code, name in entries.OPAQUE.items()}
_ELSEWHERE = Scalar("opaque", "string tensor")


class _Payload(NamedTuple):
    entry: Entry
    slabs: Callable[[], Iterable[Array]]


class Writer:
    """Writes `contents` to `name`. What cannot be written is refused when this is made."""

    def __init__(self, contents: Contents, name: str) -> None:
        self._name = name
        self._payloads: dict[str, _Payload] = {}
        self._written: dict[bytes, bytes] = {}
        as_bits = {}
        for key, item in contents.items.items():
            if not _is_key(key):
                raise UnsupportedError(
                    f"{name}: TensorFlow cannot hold a tensor called {key!r}, since it reserves "
                    "the empty name and those that start with a zero byte. Rename it"
                )
            desc = row_major(item)
            if dtype_name(desc.dtype) not in _CODES:  # some of the 8-bit floats, and narrower types
                as_bits[key] = desc.dtype
            entry = self._entry(key, item, desc)
            self._payloads[key] = _Payload(entry, functools.partial(slabs_as, item.view, desc))
        rest = dataclasses.replace(contents, structure=self._take_strings(contents.structure))
        self._extras = (encode_extras(rest, dtypes=as_bits) or "").encode()

    def _entry(self, key: str, item: Item, desc: Desc) -> Entry:
        """Return the dtype and shape to state, which are the old ones for what came as bytes."""
        name, true = dtype_name(desc.dtype), item.attrs.get(entries.TRUE_DTYPE)
        if isinstance(true, str) and (true, name) in _QUANTIZED:
            return Entry(_QUANTIZED[true, name], desc.shape)
        if entries.TRUE_SHAPE not in item.attrs or name != "uint8":
            return Entry(_CODES.get(name) or _CODES[f"uint{8 * desc.dtype.itemsize}"], desc.shape)
        code = _OPAQUE.get(true) if isinstance(true, str) else true
        shape = decode(item.attrs[entries.TRUE_SHAPE])
        is_shape = isinstance(shape, tuple | list) and len(shape) <= MAX_RANK
        if not is_shape or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
            raise self._not_as_labelled(key)
        if (
            type(code) is not int
            or not 0 < code < 2**31
            or code in entries.PLAIN | entries.QUANTIZED
        ):
            raise self._not_as_labelled(key)
        return Entry(code, tuple(shape))

    def _not_as_labelled(self, key: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._name}: the bytes of tensor {key!r} are not what its attributes "
            f"{entries.TRUE_DTYPE!r} and {entries.TRUE_SHAPE!r} say. Without them it saves as uint8"
        )

    def _take_strings(self, top: Node) -> Node:
        """Make a string tensor of the `bytes`, or lists of them, under each top-level key."""
        if not is_mapping(top):
            return top
        pairs = []
        for key, node in top.items:
            is_free = type(key) is str and _is_key(key) and key not in self._payloads
            if is_free and (found := strings_of(node, ("bytes",))):
                data = [np.frombuffer(encode_strings(found[1]), np.uint8)]
                self._payloads[str(key)] = _Payload(Entry(STRING, found[0]), data.copy)
                node = _ELSEWHERE
            pairs.append((key, node))
        return msgspec.structs.replace(top, items=pairs)

    def write_data(self, file: File) -> None:
        """Stream every payload into an empty file, each aligned so that it maps well."""
        end = 0
        for key, (entry, slabs) in self._payloads.items():
            start = end = round_up(end, CACHE_LINE)
            crc = 0
            for slab in slabs():
                for at in range(0, slab.size, PIECE):
                    # Summing a copy keeps the CRC true even if another thread changes the source.
                    piece = slab[at : at + PIECE].tobytes()
                    file.write(piece, end)
                    crc, end = extend_crc(crc, piece), end + len(piece)
            entry = entry._replace(offset=start, size=end - start, crc=masked_crc(crc))
            if entry.code in (STRING, VARIANT):
                if (special := checksum(entry, file)) is None:
                    raise self._not_as_labelled(key)
                entry = entry._replace(crc=special)
            self._written[key.encode()] = entry.encode()
        file.truncate(end)  # an empty tensor may start past the last byte written

    def index(self, shards: int) -> bytes:
        """Return the index for the data that was written, as the first of `shards` files."""
        rows = {b"": Header(shards, extras=self._extras).encode(), **self._written}
        table = encode_table(rows)
        check_size(len(table) + sum(map(len, rows)), self._name)  # a reader counts shared prefixes
        return table


def _is_key(name: str) -> bool:
    return name[:1] not in ("", "\0")


def replace_bundle(prefix: str, writer: Writer, *, sync: bool) -> None:
    """Write `prefix.index` and its data file, and remove the data files of the old bundle."""
    if os.path.islink(prefix + INDEX):
        raise UnsupportedError(
            f"{prefix}{INDEX} is a symbolic link, and writing through it would part the index from "
            "its data. Save to the prefix that it points to, or remove it"
        )
    folder, stem = os.path.split(prefix)
    usual = data_path(stem, 0, 1)
    with naming(prefix), saving_files(folder, stem), ExitStack() as stack:
        directory = Directory(folder or os.curdir)
        old = [n for n in starting_with(directory.path, stem) if DATA.match(n, len(stem))]
        shards = next(n for n in itertools.count(1) if data_path(stem, 0, n) not in old)
        first = data_path(stem, 0, shards)
        data = stack.enter_context(AtomicFile(data_path(prefix, 0, shards)))
        for name in old[:1]:  # a private checkpoint stays private
            inherit_permissions(data.file.fd, os.path.join(folder, name))
        writer.write_data(data.file)
        # All is written before any name changes, so that a full disk changes nothing.
        indexes = {}
        for count in {shards, 1}:
            indexes[count] = stack.enter_context(AtomicFile(prefix + INDEX, locked=True))
            indexes[count].file.write(writer.index(count), 0)
        data.publish(sync=sync)
        data.close()
        try:
            indexes[shards].publish(sync=sync)
        except BusyError:
            remove_unless_busy(directory, [first])
            raise
        indexes[shards].close()
        busy = remove_unless_busy(directory, old)
        if shards > 1 and usual not in busy and _link(directory, first, usual):
            if sync:
                directory.sync()  # or a power cut could keep the index and lose that name
            spare = usual  # if a reader has the index, the bundle is whole as it is
            with suppress(BusyError):
                indexes[1].publish(sync=sync)
                spare = first
            remove_unless_busy(directory, [spare])
    if busy:
        warn(
            f"{prefix}: the new checkpoint is whole, but the old {listing(busy, 3)} could not be "
            "removed, being open or mapped. The next save tries again"
        )


def check_prefix(prefix: str) -> None:
    """Refuse a prefix that would not find the bundle, or whose index is some other file."""
    if os.path.isdir(prefix) or not os.path.basename(prefix):
        cause = "A TensorFlow checkpoint is named by a prefix, such as DIRECTORY/model"
        raise IsADirectoryError(errno.EISDIR, cause, prefix)
    if os.path.exists(prefix):
        raise UnsupportedError(
            f"{prefix} is a file, which would be read in place of a TensorFlow checkpoint with "
            "that prefix. Remove it, or choose another prefix"
        )
    is_there = os.path.isfile(index := prefix + INDEX) and not os.path.islink(index)
    if is_there and os.path.getsize(index) and not is_table(index):
        cause = "Not replacing a file that is not TensorFlow's. Choose another prefix, or remove it"
        raise FileExistsError(errno.EEXIST, cause, index)


def _link(directory: Directory, old: str, new: str) -> bool:
    """Give a file a second name. Where files cannot have two, the bundle is whole as it is."""
    try:
        directory.link(old, new)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return False
    return True
