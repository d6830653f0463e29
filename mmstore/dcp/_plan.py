"""The coordinator's decisions: which tensors there are, and who writes each slice. Pure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from mmstore.contents.tree import Node
from mmstore.dcp._merging import merged
from mmstore.dcp._shares import Held, Report
from mmstore.errors import MismatchError
from mmstore.formats.sharded.index import Box, Entry, Index, Slice, slice_name, tiling_fault
from mmstore.layout.dtypes import DTYPES


@dataclass
class _Tensor:
    """The `ranks` that know a tensor, the `holders` of each box, and the `ties` that they see."""

    entry: Entry
    ranks: list[int] = field(default_factory=list)
    holders: dict[Box, list[int]] = field(default_factory=dict)
    digests: dict[Box, str] = field(default_factory=dict)
    ties: set[str | None] = field(default_factory=set)


def plan(
    reports: Sequence[Report], attrs: Mapping[str, Node], where: str
) -> tuple[Index, list[list[str]]]:
    """Return the index, which lacks only its files, and the slices that each rank is to write."""
    by_name: dict[str, list[tuple[int, Held]]] = defaultdict(list)
    for rank, report in enumerate(reports):
        for name, held in report.tensors.items():
            by_name[name].append((rank, held))
    duties = _Duties(len(reports), where)
    entries: dict[str, Entry] = {}
    renamed: dict[str, dict[int, str]] = defaultdict(dict)
    common: dict[str | None, _Tensor] = {}
    for name, helds in by_name.items():
        first, *others = _variants(name, helds, where)
        if not others and (tie := _tie(first, common)):
            tiling = entries[tie].tiling
            entries[name] = msgspec.structs.replace(first.entry, tiling=tiling, source=tie)
            continue
        entries[name] = msgspec.structs.replace(first.entry, tiling=duties.assign(name, first))
        if not others:
            common[name] = first
        for other in others:
            own = f"{name}@rank{other.ranks[0]}"
            while own in by_name or own in entries:
                own += "~"
            tiling = duties.assign(name, other)
            entries[own] = msgspec.structs.replace(other.entry, tiling=tiling, source=name)
            renamed[name].update(dict.fromkeys(other.ranks, own))
    structure = merged([report.structure for report in reports], dict(renamed))
    return Index([], list(duties.tilings), entries, structure, dict(attrs)), duties.names


def _variants(name: str, helds: Sequence[tuple[int, Held]], where: str) -> list[_Tensor]:
    """Return the different tensors that ranks call `name`. Teams with equal values share one."""
    teams: dict[object, _Tensor] = {}
    for rank, held in helds:
        entry = held.entry
        if (tensor := teams.get(held.team)) is None:
            tensor = teams[held.team] = _Tensor(entry)
        elif held.boxes and not tensor.holders:
            tensor.entry = entry
        ours = tensor.entry
        if ours.shape != entry.shape or (held.boxes and ours.dtype != entry.dtype):
            raise MismatchError(
                f"{where}: {name!r} is {ours.dtype} {ours.shape} on rank {tensor.ranks[0]} and "
                f"{entry.dtype} {entry.shape} on rank {rank}, so nothing was saved. Ranks that "
                "share a tensor must agree on it"
            )
        tensor.ranks.append(rank)
        for box in held.boxes:
            tensor.holders.setdefault(box, []).append(rank)
            tensor.ties.add(held.tie)
        tensor.digests.update(zip(held.boxes, held.digests, strict=False))
    distinct: dict[object, _Tensor] = {}
    for tensor in teams.values():
        values = frozenset([(box, tensor.digests.get(box)) for box in tensor.holders])
        same = distinct.setdefault((tensor.entry.dtype, tensor.entry.shape, values), tensor)
        if same is not tensor:
            same.ranks += tensor.ranks
            same.ties |= tensor.ties
            for box, ranks in tensor.holders.items():
                same.holders[box] += ranks
    return list(distinct.values())


def _tie(tensor: _Tensor, earlier: Mapping[str | None, _Tensor]) -> str | None:
    """Return the tensor that this one is, on every rank that has a part of it."""
    tie = next(iter(tensor.ties)) if len(tensor.ties) == 1 else None
    other = earlier.get(tie)
    return tie if other and other.holders.keys() == tensor.holders.keys() else None


class _Duties:
    """The `names` of the slices that each rank writes, and the `tilings` that result."""

    def __init__(self, ranks: int, where: str) -> None:
        self.names: list[list[str]] = [[] for _ in range(ranks)]
        self.tilings: dict[tuple[Slice, ...], int] = {}
        self._loads, self._where = [0] * ranks, where
        self._checked: set[object] = set()

    def assign(self, name: str, tensor: _Tensor) -> int:
        """Give each box to one of its holders, and return the number of the tiling."""
        # The same replica of every box, or hardly two tensors would have the same tiling.
        loads = [self._loads[rank] for rank in next(iter(tensor.holders.values()), [0])]
        replica = loads.index(min(loads))
        slices = tuple([Slice(r[replica % len(r)], *box) for box, r in tensor.holders.items()])
        number = self.tilings.setdefault(slices, len(self.tilings))
        if (form := (number, tensor.entry.shape)) not in self._checked:
            self._checked.add(form)
            if fault := tiling_fault(tensor.entry.shape, slices):
                raise MismatchError(
                    f"{self._where}: the ranks do not make up {name!r}: {fault}. Nothing was "
                    "saved. Every rank that has a part of a tensor must save it under the same key"
                )
        for piece in slices:
            self.names[piece.rank].append(slice_name(name, piece.start))
            self._loads[piece.rank] += math.prod(piece.shape) * DTYPES[tensor.entry.dtype].itemsize
        return number
