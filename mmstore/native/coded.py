"""A coded file: compressed, or a delta that holds only what differs from a base."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

from mmstore.buffers.lazy import RefusedBuffer
from mmstore.contents.aliasing import Packing
from mmstore.contents.counterparts import counterparts, fillers, fills
from mmstore.contents.select import only
from mmstore.contents.table import Contents
from mmstore.copy.base import Base, BaseTensor
from mmstore.copy.decode import CodedBuffer, CodedExtent, Origin, fingerprint_of
from mmstore.copy.encode import encode_packing
from mmstore.copy.plan import SUM
from mmstore.copy.read import fetch
from mmstore.files.local import LocalFile
from mmstore.kernels.codec import BLOCK, OVERHEAD
from mmstore.layout.desc import Desc
from mmstore.native.manifest import Manifest
from mmstore.native.packing import entries
from mmstore.native.records import BaseLink, Coding, Extent, encode_record, invalid
from mmstore.native.structure import Structure
from mmstore.native.superblock import CODED, DATA_START, Link, Root
from mmstore.system.file import File


def write_coded(
    file: File,
    contents: Contents,
    layouts: Mapping[str, Desc] | None = None,
    base: Contents | None = None,
    link: BaseLink | None = None,
    *,
    quick: bool = False,
) -> None:
    """Write the blocks, then a record of everything, then the roots. `link` leads to `base`.

    If `quick`, a block that has changed much, or that `base` lacks, is not compressed.
    """
    packing = Packing(contents.table, layouts)
    names, olds = _pair(packing, base) if base else ({}, {})
    count, structure = len(packing.sizes), Structure.of(contents.structure)
    tensors, attrs = entries(packing, range(count)), dict(contents.attrs)
    manifest = Manifest(file.name, BLOCK, count, structure, tensors, attrs=attrs)
    end = DATA_START
    encoded = encode_packing(file, end, packing, olds, quick=quick)
    for key, (sizes, sums, needs_base) in enumerate(encoded):
        manifest.extents[key], end = Extent(end, sum(sizes), sum(sizes)), end + sum(sizes)
        manifest.checksums[key] = "".join(sums)
        origin: tuple[str | None, ...] = ()
        if any(needs_base):
            tensor, source = names[key]
            origin = tensor, None if source == tensor else source, fingerprint_of(olds[key])
            manifest.base = link or BaseLink()
        manifest.coded[key] = Coding(packing.sizes[key], tuple(sizes), *origin)
    record = encode_record(manifest.whole(1), file.name)
    file.write(record, end)
    root = Root(Link(end, len(record), 1), end + len(record), read_features=CODED)
    file.write(root.encode() * 2, 0)


def _pair(
    packing: Packing, base: Contents
) -> tuple[dict[int, tuple[str, str]], dict[int, BaseTensor]]:
    """Return, by storage, a tensor's name here and in `base`, and that one's verified bytes."""
    theirs, sources = base.table, counterparts(packing.table.names, packing.descs, base.table)
    names: dict[int, tuple[str, str]] = {}
    olds: dict[int, BaseTensor] = {}
    for name, desc, number in fillers(packing):
        if number not in names and name in sources:
            view = theirs[sources[name]].view
            if not isinstance(view.buffer, RefusedBuffer):
                names[number] = name, sources[name]
                olds[number] = BaseTensor(view, desc, base.name)
    # Or the delta would need the damage, and not open beside a good copy.
    fetch(only(base, {s for _, s in names.values() if not theirs[s].view.buffer.checks_reads}))
    return names, olds


def coded_contents(local: LocalFile, manifest: Manifest, base: Base, mode: str = "r") -> Contents:
    """Return everything in a coded file, whose ranges have been checked. No block is read."""
    if manifest.block != BLOCK or manifest.coded.keys() != manifest.extents.keys():
        raise invalid(local.name, f"each extent must be coded, in blocks of {BLOCK:,} bytes")
    titles = {entry.extent: name for name, entry in reversed(list(manifest.tensors.items()))}

    @functools.cache
    def buffer(key: int) -> CodedBuffer:
        coding, extent = manifest.coded[key], manifest.extents[key]
        sizes, sums = coding.sizes, manifest.checksums.get(key, "")
        if not (
            len(sizes) * SUM == len(sums) == -(-coding.length // BLOCK) * SUM
            and sum(sizes) == extent.length
            and all(0 < size <= BLOCK + OVERHEAD for size in sizes)
        ):
            raise invalid(local.name, f"the blocks of extent {key} do not add up")
        origin = None
        if (name := coding.tensor) is not None:
            is_here = name in manifest.tensors and manifest.tensors[name].extent == key
            if not (manifest.base and is_here and fills(manifest.desc(name), coding.length)):
                raise invalid(local.name, f"extent {key} is not all of a tensor that has a base")
            source = name if coding.source is None else coding.source
            origin = Origin(base, name, source, manifest.desc(name), coding.fingerprint)
        edges = list(itertools.accumulate(sizes, initial=extent.start))
        return CodedBuffer(
            CodedExtent(local, edges, sums, coding.length, titles[key], origin), mode
        )

    decoded = {key: Extent(0, c.length, c.length) for key, c in manifest.coded.items()}
    expanded = dataclasses.replace(manifest, extents=decoded)
    tensors = {name: expanded.item(name, buffer) for name in manifest.tensors}
    return Contents(tensors, manifest.structure.node, dict(manifest.attrs), local.name)
