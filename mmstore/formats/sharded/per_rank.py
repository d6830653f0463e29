"""Values that were not the same on every rank, and what each reader makes of them."""

import re
from collections.abc import Callable, Mapping, Sequence

from mmstore.contents.tree import (
    ABSENT,
    PER_RANK,
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    check_depth,
    is_per_rank,
)
from mmstore.errors import FormatError
from mmstore.formats.sharded.index import Entry

Variants = Sequence[tuple[Sequence[int], Node]]

# What torch's normalization layers call them. A role cannot tell them from a frozen weight.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def per_rank(variants: Variants) -> MappingNode:
    """Return the stored node for some values, each with the ranks that had it."""
    return MappingNode(
        PER_RANK, [(SequenceNode("tuple", list(ranks)), node) for ranks, node in variants]
    )


def for_rank(structure: Node, rank: int, *, others: bool = False) -> Node:
    """Return the structure that `rank` saved. With `others`, also the keys that it did not have."""

    def choose(variants: Variants, _: bool) -> Node:
        own = [node for ranks, node in variants if rank in ranks]
        return own[0] if own else _apart(variants[0][1]) if others else ABSENT

    return _resolved(structure, choose)


def for_anyone(structure: Node, tensors: Mapping[str, Entry]) -> tuple[Node, list[str]]:
    """Return the structure for a reader that is none of the ranks, and the statistics in it.

    Running statistics differ between ranks only as their data did, so the first
    rank's stand for all. Any other value that differs becomes a mapping from rank to value.
    """
    statistics: list[str] = []

    def choose(variants: Variants, is_recipe: bool) -> Node:
        variants = [(ranks, _apart(node)) for ranks, node in variants]
        first = variants[0][1]
        if len(variants) == 1 or is_recipe:
            return first
        entries = [tensors.get(n.name) if isinstance(n, TensorRef) else None for _, n in variants]
        if isinstance(first, TensorRef) and _are_statistics(first.name, entries):
            statistics.append(first.name)
            return first
        nodes = {rank: node for ranks, node in variants for rank in ranks}
        return MappingNode(PER_RANK, [(rank, nodes[rank]) for rank in sorted(nodes)])

    return _resolved(structure, choose), statistics


def is_statistic(name: str, role: str | None) -> bool:
    """Return whether a tensor is a running statistic of a normalization layer."""
    return role in ("aux", None) and re.split("[./]", name)[-1] in _STATISTICS


def _are_statistics(name: str, entries: Sequence[Entry | None]) -> bool:
    forms = {(e.dtype, e.shape, e.role, e.distributed) if e else None for e in entries}
    if len(forms) > 1 or (form := forms.pop()) is None:
        return False
    _, _, role, distributed = form
    return is_statistic(name, role) and not distributed


def _apart(node: Node) -> Node:
    """Return `node` without the ids of its objects, which other ranks gave to other objects."""
    if isinstance(node, SequenceNode):
        return SequenceNode(node.type, list(map(_apart, node.items)), node.fields)
    if not isinstance(node, MappingNode):
        return node
    recipe = node.recipe
    if isinstance(recipe, MappingNode):
        recipe = MappingNode(recipe.type, [pair for pair in recipe.items if pair[0] != "id"])
    return MappingNode(
        node.type, [(k, _apart(part)) for k, part in node.items], node.metadata, recipe
    )


def _resolved(structure: Node, choose: Callable[[Variants, bool], Node]) -> Node:
    def visit(node: Node, depth: int, is_recipe: bool) -> Node:
        if not isinstance(node, SequenceNode | MappingNode):
            return node
        check_depth(depth)
        if isinstance(node, SequenceNode):
            items = [visit(item, depth + 1, is_recipe) for item in node.items]
            return SequenceNode(node.type, items, node.fields)
        if is_per_rank(node):
            variants = [(ranks, visit(v, depth, is_recipe)) for ranks, v in _variants(node)]
            return choose(variants, is_recipe)
        # Of a recipe, only a module's attributes are state. The rest describes the classes.
        pairs = [(k, visit(v, depth + 1, is_recipe and k != "attrs")) for k, v in node.items]
        kept = [pair for pair in pairs if pair[1] is not ABSENT]
        recipe = visit(node.recipe, depth + 1, True)
        return MappingNode(node.type, kept, node.metadata, None if recipe is ABSENT else recipe)

    return visit(structure, 0, False)


def _variants(node: MappingNode) -> Variants:
    variants = []
    for key, value in node.items:
        ranks = [r for r in key.items if type(r) is int] if isinstance(key, SequenceNode) else []
        if ranks:
            variants.append((ranks, value))
    if not variants or len(variants) < len(node.items):
        raise FormatError("a value that differs between ranks does not say which ranks had it")
    return variants
