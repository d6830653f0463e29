"""Reading any box of a sharded tensor from the files that have its parts."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import LazyBuffer, new_space
from mmstore.buffers.slicing import subview
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import PER_RANK, Node, references
from mmstore.copy.casts import Cast, check_casts
from mmstore.copy.decode import CodedBuffer
from mmstore.copy.read import check_all, read_blocks
from mmstore.copy.run import copy
from mmstore.errors import CorruptError, FormatError, listing, warn
from mmstore.formats.boxes import read_boxes
from mmstore.formats.sharded import per_rank
from mmstore.formats.sharded.index import (
    Box,
    Entry,
    Slice,
    invalid,
    read_index,
    slice_name,
    tiling_fault,
)
from mmstore.formats.sharded.rank_files import OPEN_FILES, RankFiles
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DTYPES, Array, DType
from mmstore.layout.geometry import is_byte_copy

# Many tensors have one shape, and checking a new `Desc` costs more than reading a small slice.
row_major = functools.lru_cache(4096)(Desc)


class Request(NamedTuple):
    """A box of the tensor `name`, and the view that takes it. With no view it is only verified."""

    name: str
    box: Box
    target: View | None = None


class _Overlap(NamedTuple):
    """What a box has in common with `piece`, counted from the start of each."""

    piece: Slice
    in_piece: Box
    in_box: Box


class Checkpoint:
    """The checkpoint in `directory`. A rank's file is opened only when a slice of it is wanted."""

    def __init__(self, directory: str) -> None:
        self.name, self.index = directory, read_index(directory)
        self.world_size = len(self.index.files)
        self._files = RankFiles(directory, self.index.files)
        self._overlaps: dict[tuple[int, Box], list[_Overlap]] = {}
        checked = set()
        for name, entry in self.index.tensors.items():
            if (form := (entry.dtype, entry.shape, entry.tiling)) not in checked:
                checked.add(form)
                if fault := self._fault(entry):
                    raise invalid(directory, f"tensor {name!r}: {fault}")

    @functools.cached_property
    def has_per_rank(self) -> bool:
        """Whether the ranks may have saved different things. A false alarm costs only time."""
        return PER_RANK.encode() in msgspec.json.encode(self.index.structure)

    def check_files(self) -> None:
        """Raise `CorruptError` if a rank's file or its base is missing or cut short."""
        for rank in range(self.world_size):
            self._files.check(rank)

    def structure(self, rank: int | None, *, others: bool = False) -> tuple[Node, list[str]]:
        """Return the structure as `rank` or else anyone sees it, and the statistics in it."""
        try:
            if not self.has_per_rank:
                node, statistics = self.index.structure, list[str]()
            elif rank is None:
                node, statistics = per_rank.for_anyone(self.index.structure, self.index.tensors)
            else:
                node, statistics = per_rank.for_rank(self.index.structure, rank, others=others), []
            if unknown := set(references(node)) - self.index.tensors.keys():
                raise FormatError(f"the structure refers to {min(unknown)!r}, which is no tensor")
        except FormatError as error:
            raise invalid(self.name, str(error)) from None
        return node, statistics

    def warn_of(self, statistics: Sequence[str]) -> None:
        """Say that the first rank's `statistics` are taken for everyone's."""
        if statistics:
            warn(
                f"{self.name}: {listing(statistics, 3)} differed between the {self.world_size} "
                "ranks that saved it, as running statistics do. The first rank's values are used"
            )

    def contents(self, mode: str = "r", rank: int | None = None) -> Contents:
        """Return what `rank` or else anyone sees, as whole row-major tensors."""
        structure, statistics = self.structure(rank)
        self.warn_of(statistics)
        items = self.items(references(structure), mode)
        return Contents(items, structure, self.index.attrs, self.name)

    def items(self, names: Iterable[str], mode: str) -> dict[str, Item]:
        """Return some whole tensors. Those that were tied share a buffer."""
        views: dict[object, View] = {}
        items = {}
        for name in names:
            entry = self.index.tensors[name]
            desc = self.desc(name)
            if (tie := (entry.source or name, entry.tiling, desc)) not in views:
                views[tie] = View(desc, Assembled(self, name, mode))
            items[name] = Item(views[tie], entry.kind, entry.role, entry.attrs)
        return items

    def desc(self, name: str) -> Desc:
        """Return the description of a whole tensor."""
        entry = self.index.tensors[name]
        return row_major(entry.shape, DTYPES[entry.dtype])

    def read(self, requests: Iterable[Request], *, verify: bool) -> None:
        """Serve `requests` from the blocks that they touch, or raise `CorruptError`."""
        wanted: dict[int, list[tuple[Request, _Overlap]]] = defaultdict(list)
        for request in requests:
            for overlap in self._overlapping(self.index.tensors[request.name].tiling, request.box):
                wanted[overlap.piece.rank].append((request, overlap))
        ranks = sorted(wanted)
        for first in range(0, len(ranks), OPEN_FILES):
            batch = ranks[first : first + OPEN_FILES]
            self._read([want for rank in batch for want in wanted[rank]], verify)

    def check_cast(self, name: str, box: Box, dtype: DType) -> None:
        """Raise `MismatchError` if a box of a tensor has a value that `dtype` cannot hold."""
        if dtype != self.desc(name).dtype:
            for overlap in self._overlapping(self.index.tensors[name].tiling, box):
                check_casts(self.name, [Cast(name, self._source(name, overlap), dtype)])

    def _read(self, wanted: Sequence[tuple[Request, _Overlap]], verify: bool) -> None:
        sources = [self._source(request.name, overlap) for request, overlap in wanted]
        outs: dict[Buffer, Array] = {}
        copies = []
        for (request, overlap), source in zip(wanted, sources, strict=True):
            if request.target is not None:
                target = part_of(request.target, overlap.in_box)
                is_whole = source.desc.nbytes == source.buffer.nbytes
                on_host = target.buffer.device == "cpu"
                if is_whole and on_host and is_byte_copy(source.desc, target.desc):
                    outs[source.buffer] = target.bytes()
                else:
                    copies.append((source, target))
        spans = [(source.buffer, source.offset, source.stop) for source in sources]
        damaged = read_blocks(spans, outs, verify=verify)
        if verify:  # a coded slice is verified as it is decoded, or else as a whole
            unread = [s.buffer for w, s in zip(wanted, sources, strict=True) if w[0].target is None]
            damaged.update([buffer for buffer, ok in check_all(unread).items() if ok is False])
        if damaged:
            found = [w for w, s in zip(wanted, sources, strict=True) if s.buffer in damaged]
            names = list({request.name: None for request, _ in found})
            raise CorruptError(
                f"{self._files.local(found[0][1].piece.rank).name}: the checksum does not match "
                f"for {listing(names)}. Copy the checkpoint again, or use an earlier one"
            )
        for source, target in copies:
            copy(_decoded(source), target)

    def _source(self, name: str, overlap: _Overlap) -> View:
        entry, piece = self.index.tensors[name], overlap.piece
        view = self._files.view(piece.rank, slice_name(entry.source or name, piece.start))
        form = view and (view.desc.shape, view.desc.dtype, view.desc.blocks)
        if view is None or form != (piece.shape, DTYPES[entry.dtype], ()):
            raise invalid(self.name, f"rank {piece.rank} has no such slice of {name!r}")
        return part_of(view, overlap.in_piece)

    def _overlapping(self, tiling: int, box: Box) -> list[_Overlap]:
        if (found := self._overlaps.get((tiling, box))) is None:
            found = [o for piece in self.index.tilings[tiling] if (o := overlap_of(piece, box))]
            self._overlaps[tiling, box] = found
        return found

    def _fault(self, entry: Entry) -> str | None:
        if entry.dtype not in DTYPES:
            return f"dtype {entry.dtype!r} is unknown"
        try:
            Desc(entry.shape, DTYPES[entry.dtype])
        except ValueError as error:
            return str(error)
        if entry.tiling >= len(self.index.tilings):
            return "it has no tiling"
        slices = self.index.tilings[entry.tiling]
        if any(piece.rank >= self.world_size for piece in slices):
            return "a slice is in no file"
        return tiling_fault(entry.shape, slices)


class Assembled(LazyBuffer):
    """The row-major bytes of the tensor `tensor` of `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint, tensor: str, mode: str) -> None:
        self.checkpoint, self.tensor = checkpoint, tensor
        self.entry = checkpoint.index.tensors[tensor]
        self._is_verified = False
        desc = checkpoint.desc(tensor)
        read = functools.partial(read_boxes, desc, functools.partial(_fill, checkpoint, tensor))
        super().__init__(checkpoint.name, desc.nbytes, mode, read)

    @property
    def data(self) -> Array:
        if not self._is_verified:  # this is a copy, so unlike a mapping it can be vouched for
            self._verify()
        return super().data

    def check(self) -> bool:
        try:
            self._verify()
        except CorruptError:
            return False
        return True

    def _verify(self) -> None:
        self.checkpoint.read([Request(self.tensor, whole_box(self.entry.shape))], verify=True)
        self._is_verified = True


def whole_box(shape: Sequence[int]) -> Box:
    """Return the box of all the elements of `shape`."""
    return Box((0,) * len(shape), tuple(shape))


def part_of(view: View, box: Box) -> View:
    """Return a box of a view, which must be all of it if its layout is blocked."""
    if box.shape == view.desc.shape:
        return view
    part = subview(view, [range(at, at + n) for at, n in zip(*box, strict=True)])
    assert part is not None
    return part


def overlap_of(piece: Slice, box: Box) -> _Overlap | None:
    """Return what a slice and a box of one tensor have in common, if anything."""
    in_piece, in_box, shape = [], [], []
    for a, m, b, n in zip(piece.start, piece.shape, *box, strict=True):
        low, high = max(a, b), min(a + m, b + n)
        if low >= high:
            return None
        in_piece.append(low - a)
        in_box.append(low - b)
        shape.append(high - low)
    return _Overlap(piece, Box(tuple(in_piece), tuple(shape)), Box(tuple(in_box), tuple(shape)))


def _decoded(view: View) -> View:
    """Return `view` over no more decoded bytes than it spans, which are then not kept."""
    if not isinstance(view.buffer, CodedBuffer):
        return view
    view.buffer.read_into(data := new_space(view.buffer.name, view.desc.nbytes), view.offset)
    return View(view.desc, Buffer(data))


def _fill(checkpoint: Checkpoint, name: str, boxes: list[tuple[Shape, Shape]], out: Array) -> None:
    buffer, dtype = Buffer(out), checkpoint.desc(name).dtype
    requests, at = [], 0
    for start, shape in boxes:
        view = View(row_major(shape, dtype), buffer, at)
        requests.append(Request(name, Box(start, shape), view))
        at = view.stop
    checkpoint.read(requests, verify=False)
