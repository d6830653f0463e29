"""What an export holds of a torch module: its state dict, and the attributes that are marked."""

import dataclasses
from collections.abc import Container

from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    MappingNode,
    Node,
    SequenceNode,
    check_depth,
    parts,
    recipe_of,
    references,
)
from mmstore.state.registry import registered

_OBSTACLE = "it was exported, and only a native file keeps the settings of a module"


def for_export(contents: Contents) -> Contents:
    """Return `contents` without what a native file records of modules besides their state."""
    structure = _pruned(contents.structure, 0)
    private = set(references(contents.structure)) - set(references(structure))
    items = {name: item for name, item in contents.items.items() if name not in private}
    return dataclasses.replace(contents, items=items, structure=structure)


def _pruned(node: Node, depth: int) -> Node:
    check_depth(depth)
    if isinstance(node, SequenceNode):
        return SequenceNode(
            node.type, [_pruned(item, depth + 1) for item in node.items], node.fields
        )
    if not isinstance(node, MappingNode):
        return node
    recipe = node.recipe
    if modules := parts((fields := recipe_of(node)).get("modules")):
        kept = [(prefix, _module(parts(module), depth + 4)) for prefix, module in modules.items()]
        recipe = MappingNode(
            "dict", list({**fields, "modules": MappingNode("dict", list(kept))}.items())
        )
    pairs = [(key, _pruned(part, depth + 1)) for key, part in node.items]
    return MappingNode(node.type, pairs, node.metadata, recipe)


def _module(recipe: dict[str, Node], depth: int) -> Node:
    marked: set[object] = set(parts(recipe.get("aux")).values())
    if entry := registered(recipe.get("class")):  # a file need not list the marks
        marked |= entry.aux
    listed = [name for name, node in parts(recipe.get("buffers")).items() if node in (True, None)]
    recipe["attrs"] = _only(recipe.get("attrs"), marked, depth)
    recipe["buffers"] = _only(recipe.get("buffers"), marked.union(listed), depth)
    recipe["obstacle"] = _OBSTACLE
    return MappingNode("dict", [(key, node) for key, node in recipe.items() if node is not None])


def _only(table: Node, names: Container[object], depth: int) -> Node:
    kept = [(name, _pruned(node, depth)) for name, node in parts(table).items() if name in names]
    return MappingNode("dict", kept) if kept else None
