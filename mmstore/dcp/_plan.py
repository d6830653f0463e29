"""The coordinator's plan: one structure for all ranks, and who writes each slice. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec

from mmstore.contents.tree import (
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    is_mapping,
    is_per_rank,
    map_references,
    references,
)
from mmstore.dcp._shares import Held, Report
from mmstore.errors import MismatchError
from mmstore.formats.sharded.index import Box, Entry, Index, Slice, slice_name, tiling_fault
from mmstore.formats.sharded.per_rank import per_rank
from mmstore.layout.dtypes import DTYPES

# The names of the tensors that are a rank's own, by the name that they share and the rank.
Renamed: TypeAlias = Mapping[str, Mapping[int, str]]
_Variants: TypeAlias = list[tuple[list[int], Node]]
_NODE = msgspec.json.Decoder(Node)


@dataclass
class _Tensor:
    """The `ranks` that know a tensor, the `holders` of each box, and the `ties` that they see."""

    entry: Entry
    ranks: list[int] = field(default_factory=list)
    holders: dict[Box, list[int]] = field(default_factory=dict)
    digests: dict[Box, str] = field(default_factory=dict)
    ties: set[str | None] = field(default_factory=set)


def plan(
    reports: Sequence[Report],
    attrs: Mapping[str, Node],
    where: str,
    holders: Mapping[str, int] | None = None,
) -> tuple[Index, list[list[str]]]:
    """Return the index, which lacks only its files, and the slices that each rank is to write.

    A replica stays with the rank that `holders` names, since that has it in a base already.
    """
    by_name: dict[str, list[tuple[int, Held]]] = defaultdict(list)
    for rank, report in enumerate(reports):
        for name, held in report.tensors.items():
            by_name[name].append((rank, held))
    duties = _Duties(len(reports), where, holders or {})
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
    """Return the different tensors that ranks call `name`. Meshes with equal values share one."""
    meshes: dict[object, _Tensor] = {}
    for rank, held in helds:
        entry = held.entry
        if (tensor := meshes.get(held.leader)) is None:
            tensor = meshes[held.leader] = _Tensor(entry)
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
    for tensor in meshes.values():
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

    def __init__(self, ranks: int, where: str, holders: Mapping[str, int]) -> None:
        self.names: list[list[str]] = [[] for _ in range(ranks)]
        self.tilings: dict[tuple[Slice, ...], int] = {}
        self._loads, self._where, self._holders = [0] * ranks, where, holders
        self._checked: set[object] = set()

    def assign(self, name: str, tensor: _Tensor) -> int:
        """Give each box to one of its holders, and return the number of the tiling."""
        # The same replica of every box, or hardly two tensors would have the same tiling.
        ranks, holder = next(iter(tensor.holders.values()), [0]), self._holders.get(name, -1)
        replica = ranks.index(
            holder if holder in ranks else min(ranks, key=self._loads.__getitem__)
        )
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


def merged(structures: Sequence[bytes], renamed: Renamed) -> Node:
    """Return the structure from which that of each rank, given as JSON, can be had again."""
    ranks: dict[bytes, list[int]] = {}
    for rank, text in enumerate(structures):
        ranks.setdefault(text, []).append(rank)
    return _merge([(some, _NODE.decode(text)) for text, some in ranks.items()], renamed)


def _merge(variants: _Variants, renamed: Renamed) -> Node:
    variants = _distinct(variants)
    nodes = [node for _, node in variants]
    first = nodes[0]
    if len(nodes) == 1 and not _mentions(first, renamed):
        return first
    mappings = [(r, n) for r, n in variants if isinstance(n, MappingNode) and _has_free_parts(n)]
    if len(mappings) == len(nodes) and len({node.type for _, node in mappings}) == 1:
        return _merge_mappings(mappings, renamed)
    sequences = [(r, n) for r, n in variants if isinstance(n, SequenceNode) and _is_nest(n)]
    forms = {(node.type, node.fields, len(node.items)) for _, node in sequences}
    if isinstance(first, SequenceNode) and len(sequences) == len(nodes) and len(forms) == 1:
        columns = [[(r, n.items[at]) for r, n in sequences] for at in range(len(first.items))]
        return SequenceNode(
            first.type, [_merge(column, renamed) for column in columns], first.fields
        )
    own = _distinct(
        ([rank], _rename(node, rank, renamed) if _mentions(node, renamed) else node)
        for ranks, node in variants
        for rank in ranks
    )
    return own[0][1] if len(own) == 1 else per_rank(own)


def _merge_mappings(
    variants: Sequence[tuple[list[int], MappingNode]], renamed: Renamed
) -> MappingNode:
    keyed: dict[bytes, tuple[Node, _Variants]] = {}
    for ranks, node in variants:
        for key, part in node.items:
            keyed.setdefault(msgspec.json.encode(key), (key, []))[1].append((ranks, part))
    pairs = []
    for key, parts in keyed.values():
        part = _merge(parts, renamed)
        if len(parts) < len(variants) and not is_per_rank(part):  # such as a pipeline's stage
            part = per_rank([(sorted(rank for ranks, _ in parts for rank in ranks), part)])
        pairs.append((key, part))
    first = variants[0][1]
    recipe = _merge([(ranks, node.recipe) for ranks, node in variants], renamed)
    return MappingNode(first.type, pairs, first.metadata, recipe)


def _distinct(variants: Iterable[tuple[list[int], Node]]) -> _Variants:
    # Compared as text, where 1, 1.0 and True are not equal.
    found: dict[bytes, tuple[list[int], Node]] = {}
    for ranks, node in variants:
        found.setdefault(msgspec.json.encode(node), ([], node))[0].extend(ranks)
    return [(sorted(ranks), node) for ranks, node in found.values()]


def _has_free_parts(node: MappingNode) -> bool:
    """Return whether the parts mean something alone, unlike those of a generator's state."""
    return is_mapping(node) or node.type == "object"


def _is_nest(node: SequenceNode) -> bool:
    return any(
        isinstance(item, TensorRef | MappingNode)
        or (isinstance(item, SequenceNode) and _is_nest(item))
        for item in node.items
    )


def _mentions(node: Node, renamed: Renamed) -> bool:
    return bool(renamed) and any(name in renamed for name in references(node))


def _rename(node: Node, rank: int, renamed: Renamed) -> Node:
    return map_references(
        node, lambda ref: TensorRef(renamed.get(ref.name, {}).get(rank, ref.name))
    )
