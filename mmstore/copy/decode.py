"""The decode stage: coded blocks are read, checked and expanded straight into their destination."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import Buffer, Stored, View
from mmstore.buffers.fallible import FallibleBuffer
from mmstore.buffers.lazy import new_space
from mmstore.buffers.slicing import SLAB, pieces
from mmstore.contents.table import Contents
from mmstore.copy.base import Base, BaseTensor
from mmstore.copy.plan import SUM
from mmstore.copy.run import copy
from mmstore.errors import CorruptError, FormatError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.files.remote import RemoteFile
from mmstore.kernels import codec
from mmstore.kernels.codec import BLOCK
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_byte_copy, is_dense
from mmstore.layout.ranges import round_up
from mmstore.system.threads import CHUNK, parallel_for, threads_for

MAX_DELTAS = 64  # in a row, each against the one before
_ALONE = 8 * CHUNK  # a check of more bytes than this takes threads of its own


class Origin(NamedTuple):
    """An extent is the delta's `tensor` as `desc`, and was coded against `source` of `base`.

    If that was a coded extent too, `fingerprint` is its own.
    """

    base: Base
    tensor: str
    source: str
    desc: Desc
    fingerprint: str | None = None


@dataclass(frozen=True)
class CodedExtent:
    """`nbytes` in blocks that lie between `edges` in `local`, and have the checksums `sums`.

    Messages call it the tensor `title`.
    """

    local: LocalFile
    edges: Sequence[int]
    sums: str
    nbytes: int
    title: str
    origin: Origin | None
    _old: list[BaseTensor] = dataclasses.field(default_factory=list, init=False)

    @property
    def old(self) -> BaseTensor:
        """What its blocks were coded against."""
        if (origin := self.origin) is None:
            raise self._invalid("it needs a base, and names none")
        if not self._old:  # not `cached_property`, whose lock a fork could leave held
            self._old.append(origin.base.tensor(origin.tensor, origin.source, origin.desc))
        return self._old[0]

    def block(self, index: int) -> Array | None:
        """Return a block as it is stored, or `None` if it fails its checksum."""
        local, edges = self.local, self.edges
        if isinstance(local, RemoteFile):  # in a few large requests, and not one for each block
            local.locate(edges[0], edges[-1] - edges[0])
        coded = np.empty(edges[index + 1] - edges[index], np.uint8)
        local.read_into(coded, edges[index])
        expected = self.sums[index * SUM : (index + 1) * SUM]
        return coded if xxhash.xxh3_64_hexdigest(coded.data) == expected else None

    def read(self, out: Array, offset: int) -> None:
        """Fill `out` with the bytes from `offset` on, each checked against its checksums."""
        stop = offset + out.size

        def work(index: int) -> None:
            first, last = index * BLOCK, min((index + 1) * BLOCK, self.nbytes)
            if offset <= first and last <= stop:
                self._expand(index, out[first - offset : last - offset])
            else:
                self._expand(index, whole := np.empty(last - first, np.uint8))
                low, high = max(first, offset), min(last, stop)
                out[low - offset : high - offset] = whole[low - first : high - first]

        _for_each(work, range(offset // BLOCK, -(-stop // BLOCK)), out.size > CHUNK)

    def check(self, *, base: bool = True) -> bool:
        """Return whether the blocks are whole. Raises if the `base` is not theirs."""
        damaged: list[int] = []
        base = base and not self._has_same_base()

        def work(index: int) -> None:
            if (coded := self.block(index)) is None:
                damaged.append(index)
            elif base and (expected := self._base_checksum(coded)):
                scratch = np.empty(min(BLOCK, self.nbytes - index * BLOCK), np.uint8)
                self._check_base(self.old.peek(scratch, index * BLOCK), expected)

        _for_each(work, range(len(self.edges) - 1), self.nbytes > _ALONE)
        return not damaged

    def is_unchanged(self) -> bool:
        """Return whether every byte is that of the base."""
        return all(codec.is_unchanged(self._whole_block(k)) for k in range(len(self.edges) - 1))

    def patch(self, index: int, data: Array) -> None:
        """Give a block of `data`, which is the base and has passed `check`, its new values."""
        self._decode(self._whole_block(index), data[index * BLOCK : (index + 1) * BLOCK])

    def damage(self) -> CorruptError:
        """Return the error for a block that fails its checksum."""
        return CorruptError(
            f"{self.local.name}: the checksum does not match for {self.title!r}. Copy the file "
            "again; mmstore.load(file, select=...) can still read the other tensors"
        )

    def _has_same_base(self) -> bool:
        """Return whether the base is the very blocks that it was, which spares decoding them."""
        known = self.origin and self.origin.fingerprint
        if not known or fingerprint_of(self.old) != known:
            return False
        return bool(self.old.view.buffer.check())

    def _whole_block(self, index: int) -> Array:
        if (coded := self.block(index)) is None:
            raise self.damage()
        return coded

    def _expand(self, index: int, out: Array) -> None:
        coded = self._whole_block(index)
        if expected := self._base_checksum(coded):
            self.old.read(out, index * BLOCK)
            self._check_base(out, expected)
        self._decode(coded, out)

    def _check_base(self, data: Array, expected: bytes) -> None:
        assert self.origin
        if xxhash.xxh3_64_digest(data.data) != expected:
            raise self.origin.base.differs(self.origin.source, self.old)

    def _base_checksum(self, coded: Array) -> bytes | None:
        try:
            return codec.base_checksum(coded)
        except codec.BlockError as error:
            raise self._invalid(str(error)) from None

    def _decode(self, coded: Array, out: Array) -> None:
        try:
            codec.decode(coded, out)
        except codec.BlockError as error:
            raise self._invalid(str(error)) from None

    def _invalid(self, cause: str) -> FormatError:
        return FormatError(
            f"{self.local.name}: a block of {self.title!r} is invalid: {cause}. Save the file again"
        )


def _for_each(work: Callable[[int], None], blocks: range, is_large: bool) -> None:
    if is_large:
        parallel_for(lambda: work, blocks, threads_for(len(blocks) * BLOCK))
    else:
        for index in blocks:
            work(index)


class CodedBuffer(FallibleBuffer):
    """The decoded bytes of `extent`. A wrong base is refused whether or not a load verifies."""

    checks_reads = True

    def __init__(self, extent: CodedExtent, mode: str) -> None:
        super().__init__(extent.local.name, extent.nbytes, mode, extent.read)
        self.extent = extent

    def stored(self) -> Stored | None:
        # In chunks, so that threads share one tensor.
        return Stored(self, 0, block=CHUNK) if self._kept is None else None

    def check(self) -> bool:
        return self.extent.check()

    def rehearse(self, verify: bool) -> None:
        if not (verify or self.check()):
            raise self.extent.damage()


def undecoded(buffer: Buffer) -> CodedExtent | None:
    """Return the extent that a buffer reads, unless it keeps its bytes, which may have changed."""
    return buffer.extent if isinstance(buffer, CodedBuffer) and buffer._kept is None else None


def decode_into(source: View, target: View, *, at_once: bool = False) -> None:
    """Do as `copy`, but decode a coded `source` a slab at a time, and keep none of it.

    Each block is decoded once, before any of its elements is written. So `target` may be the base,
    if that is read in the order of `source`, or else if all is decoded `at_once`.
    """
    if (extent := undecoded(source.buffer)) is None or not source.desc.nbytes:
        copy(source, target)
        return
    is_cut = is_dense(source.desc) and not at_once
    ahead = np.empty(0, np.uint8)  # the rest of the last block
    for part, place in (
        pieces(source, target, SLAB, in_order=True) if is_cut else [(source, target)]
    ):
        stop = min(round_up(part.stop, BLOCK), extent.nbytes)
        data = new_space(extent.local.name, stop - part.offset)
        data[: ahead.size] = ahead
        if data.size > ahead.size:
            extent.read(data[ahead.size :], part.offset + ahead.size)
        copy(View(part.desc, Buffer(data)), place)
        ahead = data[part.desc.nbytes :].copy()
        del data


def fingerprint_of(old: BaseTensor) -> str | None:
    """Return a checksum of the stored blocks of a base, if they decode to just its bytes."""
    extent = undecoded(old.view.buffer)
    if extent and extent.nbytes == old.desc.nbytes and is_byte_copy(old.view.desc, old.desc):
        return xxhash.xxh3_64_hexdigest(extent.sums.encode())
    return None


def base_of(contents: Contents) -> Base | None:
    """Return the base that some tensor of `contents` needs."""
    buffers = contents.table.unlocated().values()
    origins = (buffer.extent.origin for buffer in buffers if isinstance(buffer, CodedBuffer))
    return next((origin.base for origin in origins if origin), None)


def with_base(contents: Contents, base: Base) -> Contents:
    """Return the contents of a delta, reading from another base."""

    @functools.cache
    def moved(old: Buffer) -> Buffer:
        if not ((extent := undecoded(old)) and extent.origin and isinstance(old, CodedBuffer)):
            return old
        origin = extent.origin._replace(base=base)
        return CodedBuffer(dataclasses.replace(extent, origin=origin), old.mode)

    items = {
        name: item._replace(view=item.view._replace(buffer=moved(item.view.buffer)))
        for name, item in contents.items.items()
    }
    return dataclasses.replace(contents, items=items)


def lineage(contents: Contents) -> list[Contents]:
    """Return the base of `contents`, the base of that, and so on, or raise if one is missing."""
    found = []
    while base := base_of(contents):
        found.append(contents := base.contents())
    return found


def too_deep(name: str) -> UnsupportedError:
    """Return the error for a chain of deltas that is past the limit."""
    return UnsupportedError(
        f"{name} is past the limit of {MAX_DELTAS} deltas in a row. Take a whole file or a "
        "network in memory as the base; `mmstore convert` makes a delta whole"
    )


def views_read(extent: CodedExtent) -> Iterator[View]:
    """Yield the tensors that decoding reads, from its base down."""
    step: CodedExtent | None = extent
    while step and step.origin:
        view = step.old.view
        if (step := undecoded(view.buffer)) is None:
            yield view


def patch_all(patches: Sequence[tuple[CodedExtent, Array]]) -> None:
    """Turn each array from the base of its extent, which has been checked, into its values."""
    blocks = [(e, index, data) for e, data in patches for index in range(len(e.edges) - 1)]
    threads = threads_for(sum([data.size for _, data in patches]))
    parallel_for(lambda: lambda block: block[0].patch(*block[1:]), blocks, threads)
