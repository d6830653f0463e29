"""A flat mapping of many ordinary arrays, written and read as tables.

The general pipeline makes a dozen objects for each tensor, which costs as much as moving 250 KB.
This writes the very same file. It has no errors of its own: at anything unusual, damage included,
it gives up having changed nothing, and the general pipeline takes over.
"""

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import Stored
from mmstore.contents.tree import MappingNode, Node, is_mapping, references
from mmstore.copy.read import Block, blocks_of, read_all
from mmstore.copy.write import Run, write_runs
from mmstore.files.local import LocalFile
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name
from mmstore.layout.ranges import PAGE
from mmstore.native import records
from mmstore.native.manifest import split_sums
from mmstore.native.one_pass import write_tables
from mmstore.native.reader import Reader
from mmstore.native.records import Entry
from mmstore.system.file import File
from mmstore.system.mmap import bytes_at
from mmstore.system.threads import CHUNK
from mmstore.tensor.plain import Plain

MANY = 64  # tensors, from which the difference is worth a look
_TINY = 16 << 10  # mean bytes in a tensor, below which a call for each costs more than threads gain


def write_crowd(
    names: Sequence[str],
    plain: Plain,
    structure: Node,
    attrs: Mapping[str, Node],
    file: File,
    *,
    direct: bool,
) -> None:
    """Write what `write_one_pass` would."""
    sizes = [desc.nbytes for desc in plain.descs]
    entries = {
        name: Entry(dtype_name(desc.dtype), desc.shape, key, kind=plain.kind)
        for key, (name, desc) in enumerate(zip(names, plain.descs, strict=True))
    }

    def write_data(starts: Sequence[int]) -> list[str]:
        if _are_tiny(sizes, records.BLOCK):
            return _write_joined(file, starts, sizes, plain.addresses)
        runs = [
            Run(start, size, functools.partial(_one_slab, source, size), allocates=False)
            for start, size, source in zip(starts, sizes, plain.addresses, strict=True)
        ]
        return write_runs(file, runs, records.BLOCK, direct=direct)

    write_tables(file, structure, attrs, entries, sizes, write_data)


def _one_slab(source: int, nbytes: int) -> list[Array]:
    return [bytes_at(source, nbytes)]


def _write_joined(
    file: File, starts: Sequence[int], sizes: Sequence[int], sources: Sequence[int]
) -> list[str]:
    sums = []
    for group, first, nbytes in _groups(starts, sizes):
        chunk = bytearray(nbytes)
        for k in group:
            data = ctypes.string_at(sources[k], sizes[k])
            chunk[starts[k] - first : starts[k] - first + sizes[k]] = data
            sums.append(xxhash.xxh3_64_hexdigest(data))
        file.write(chunk, first)
    return sums


class Crowd(NamedTuple):
    """The tensors of a file, which stand under their names in `mapping`."""

    local: LocalFile
    block: int
    mapping: MappingNode
    kinds: set[str | None]
    names: list[str]
    descs: list[Desc]
    starts: list[int]
    sums: list[str]

    def read(self, targets: Sequence[int], *, verify: bool, check_first: bool = False) -> bool:
        """Copy each tensor to its address, as `read_all` does. Return whether all are intact."""
        return not read_all(self._blocks(targets, verify), check_first=check_first)

    def _blocks(self, outs: Sequence[int], verify: bool) -> list[Block]:
        blocks, local = [], self.local
        for start, desc, out, sums in zip(self.starts, self.descs, outs, self.sums, strict=True):
            if (size := desc.nbytes) <= self.block:
                blocks.append(Block(None, local, start, size, out, sums if verify else None))
            else:
                stored = Stored(local, start, split_sums(sums), self.block)
                blocks += blocks_of(None, stored, size, (0, size), out, verify=verify)
        return blocks


def as_crowd(reader: Reader, *, of_module: bool) -> Crowd | None:
    """Return the tensors of a native file if they are a crowd. Those `of_module` may be one."""
    manifest = reader.manifest
    mapping, tensors = manifest.structure.node, manifest.tensors
    if not is_mapping(mapping) or mapping.type not in ("dict", "ordered_dict"):
        return None
    if mapping.items or not isinstance(tensors, records.Entries):
        return None
    if mapping.recipe and (not of_module or references(mapping)):
        return None
    entries = tensors.parse_all()
    kinds, keys = {entry.kind for entry in entries}, [entry.extent for entry in entries]
    descs, extents = [entry.desc() for entry in entries], [manifest.extents[key] for key in keys]
    starts, sizes = [extent.start for extent in extents], [desc.nbytes for desc in descs]
    sums = [manifest.sums(key) or "" for key in keys]
    is_plain = not any(e.offset or e.strides is not None for e in entries) and all(sums)
    is_packed = sizes == [extent.length for extent in extents] and (np.diff(starts) > 0).all()
    if len(entries) < MANY or not (is_plain and is_packed):
        return None
    names = list(tensors)
    return Crowd(reader.local, manifest.block, mapping, kinds, names, descs, starts, sums)


def _are_tiny(sizes: Sequence[int], block: int) -> bool:
    return sum(sizes) <= _TINY * len(sizes) and max(sizes) <= block


def _groups(starts: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[range, int, int]]:
    """Yield the numbers, the start and the length of neighbours that about fill a chunk."""
    first = np.array(starts)
    gaps = first[1:] - first[:-1] - np.array(sizes[:-1])
    cuts = (np.flatnonzero((np.diff(first // CHUNK) > 0) | (gaps > PAGE)) + 1).tolist()
    for group in map(range, [0, *cuts], [*cuts, len(starts)]):
        yield group, starts[group[0]], starts[group[-1]] + sizes[group[-1]] - starts[group[0]]
