"""A flat mapping of thousands of small arrays, written and read as tables.

The general pipeline makes a dozen objects for each tensor, which costs a hundred times as much as
moving its bytes. This writes the very same file. It has no errors of its own: at anything unusual,
damage included, it returns `None` having changed nothing, and the general pipeline takes over.
"""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import xxhash

from mmstore.errors import Error
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import dtype_name
from mmstore.memory.files import PAGE, File
from mmstore.memory.images import Image, read_bytes
from mmstore.memory.plain import Plain
from mmstore.memory.structure import Node, Pairs, is_mapping
from mmstore.memory.workers import CHUNK
from mmstore.memory.writing import Writable
from mmstore.native import records
from mmstore.native.one_pass import write_tables
from mmstore.native.reader import Reader, read_root
from mmstore.native.records import Entry

MANY = 500  # tensors, from which the difference is worth a look
_MEAN = 32 << 10  # bytes in a tensor, past which several threads gain more than tables do
_SUM_TEXT = 20  # bytes of a record that one extent's checksum takes at the least


def is_crowd(sizes: Sequence[int]) -> bool:
    """Return whether tensors of these sizes are many and small, each under a single checksum."""
    return len(sizes) >= MANY and sum(sizes) <= _MEAN * len(sizes) and max(sizes) <= records.BLOCK


def write_crowd(
    target: Writable, names: Sequence[str], plain: Plain, structure: Node, attrs: Mapping[str, Node]
) -> None:
    """Write what `write_one_pass` would, for arrays whose sizes are `is_crowd`."""
    sizes = [desc.nbytes for desc in plain.descs]
    entries = {
        name: Entry(dtype_name(desc.dtype), desc.shape, key, kind=plain.kind)
        for key, (name, desc) in enumerate(zip(names, plain.descs, strict=True))
    }

    def write_data(starts: Sequence[int]) -> list[str]:
        sums = []
        for group in _groups(starts, sizes):
            first, last = starts[group[0]], group[-1]
            chunk = bytearray(starts[last] + sizes[last] - first)
            for k in group:
                data = ctypes.string_at(plain.addresses[k], sizes[k])
                chunk[starts[k] - first : starts[k] - first + sizes[k]] = data
                sums.append(xxhash.xxh3_64_hexdigest(data))
            target.write(chunk, first)
        return sums

    write_tables(target, structure, attrs, entries, sizes, write_data)


class Crowd(NamedTuple):
    """The tensors of a file, all of one `kind`, that stand under their names in `mapping`."""

    image: Image
    mapping: Pairs
    kind: str | None
    names: list[str]
    descs: list[Desc]
    starts: list[int]
    sums: list[str]

    def chunks(self, *, verify: bool) -> Iterator[tuple[range, bytes, int] | None]:
        """Yield some tensors' numbers, bytes that hold them and where those start, or `None`."""
        starts, sizes = self.starts, [desc.nbytes for desc in self.descs]
        for group in _groups(starts, sizes):
            first, last = starts[group[0]], group[-1]
            data = read_bytes(self.image, first, starts[last] + sizes[last] - first)
            parts = (data[starts[k] - first : starts[k] - first + sizes[k]] for k in group)
            expected = self.sums[group.start : group.stop]
            is_intact = not verify or list(map(xxhash.xxh3_64_hexdigest, parts)) == expected
            yield (group, data, first) if is_intact else None


@contextmanager
def opened(path: str) -> Iterator[Crowd | None]:
    """Give the tensors of a regular file if it is native and they are a crowd."""
    reader = crowd = None
    try:
        with suppress(Error, OSError, ValueError, LookupError, RecursionError):
            root = read_root(image := Image(File.open(path, os.O_RDONLY)))
            # The last record lists the checksums, so its length tells before any is parsed.
            if root.head.length // _SUM_TEXT >= max(MANY, root.end // (2 * _MEAN)):
                crowd = _as_crowd(reader := Reader(image))
        yield crowd
    finally:
        if reader:
            reader.close()


def _as_crowd(reader: Reader) -> Crowd | None:
    manifest = reader.manifest
    mapping, tensors = manifest.structure.node, manifest.tensors
    if not is_mapping(mapping) or mapping.type not in ("dict", "ordered_dict"):
        return None
    if mapping.items or mapping.recipe or not isinstance(tensors, records.Entries):
        return None
    entries = tensors.parse_all()
    kinds, keys = {entry.kind for entry in entries}, [entry.extent for entry in entries]
    descs, extents = [entry.desc() for entry in entries], [manifest.extents[key] for key in keys]
    starts, sizes = [extent.start for extent in extents], [desc.nbytes for desc in descs]
    is_plain = not any(e.offset or e.strides is not None for e in entries) and all(sizes)
    is_packed = sizes == [extent.length for extent in extents] and (np.diff(starts) > 0).all()
    if len(kinds) != 1 or not (is_plain and is_packed and is_crowd(sizes)):
        return None
    sums = [manifest.checksums[key] for key in keys]
    if max(sizes) > manifest.block or set(map(len, sums)) != {records.SUM}:
        return None
    return Crowd(reader.image, mapping, kinds.pop(), list(tensors), descs, starts, sums)


def _groups(starts: Sequence[int], sizes: Sequence[int]) -> Iterator[range]:
    """Yield the numbers of neighbours that about fill a chunk. `starts` only go up."""
    first = np.array(starts)
    gaps = first[1:] - first[:-1] - np.array(sizes[:-1])
    cuts = (np.flatnonzero((np.diff(first // CHUNK) > 0) | (gaps > PAGE)) + 1).tolist()
    return map(range, [0, *cuts], [*cuts, len(starts)])
