"""One structure for all ranks, which marks the places where theirs differ."""

from collections.abc import Iterable, Mapping, Sequence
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
from mmstore.formats.sharded.per_rank import per_rank

# The names of the tensors that are a rank's own, by the name that they share and the rank.
Renamed: TypeAlias = Mapping[str, Mapping[int, str]]
_Variants: TypeAlias = list[tuple[list[int], Node]]

_NODE = msgspec.json.Decoder(Node)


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
