"""Bringing the parts of a source that an older class saved up to date, to load them `into`."""

import dataclasses
from typing import Any

from mmstore.contents.select import only
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    MappingNode,
    Node,
    Path,
    SequenceNode,
    contains,
    parts,
    recipe_of,
    references,
)
from mmstore.copy.read import fetch
from mmstore.state.allocate import build_arrays
from mmstore.state.flatten import Flattened
from mmstore.state.registry import any_registered, registered
from mmstore.state.unflatten import Rebuilder

# Above the ids in the parts that stay, or two generators could be taken for one.
_FIRST_NEW_ID = 2**32


def has_other_versions(structure: Node) -> bool:
    """Return whether any object was saved by another version of a class that is registered."""
    return any_registered() and contains(structure, _is_outdated)


def upgraded(contents: Contents, *, verify: bool) -> Contents:
    """Return `contents` with each outdated object as today's class would have saved it."""
    if not (any_registered() and has_other_versions(structure := contents.whole_structure())):
        return contents
    if contents.receive:  # a channel can be read only once
        fetch(contents, verify=verify)
    items = dict(contents.items)
    flattener = Flattened(None, items, _FIRST_NEW_ID)

    def visit(node: Node, path: Path) -> Node:
        if _is_outdated(node):
            names = set(references(node))
            arrays = build_arrays(only(contents, names), None, share=False, verify=verify)
            shell = Rebuilder(arrays.__getitem__, shells=True).decode(node, path)
            for name in names:
                items.pop(name, None)
            return flattener.encode(shell, path)
        new = [visit(part, (*path, key)) for key, part in parts(node, path).items()]
        if isinstance(node, MappingNode):
            pairs = [(key, part) for (key, _), part in zip(node.items, new, strict=True)]
            return MappingNode(node.type, pairs, node.metadata, node.recipe)
        return SequenceNode(node.type, new, node.fields) if isinstance(node, SequenceNode) else node

    structure = visit(structure, ())
    return dataclasses.replace(contents, structure=structure, items={**items, **flattener.table()})


def _is_outdated(node: Node) -> bool:
    recipe = recipe_of(node)
    modules = [parts(module) for module in parts(recipe.get("modules")).values()]
    inner = (contains(module.get("attrs"), _is_outdated) for module in modules)
    return any(map(_differs, [recipe, *modules])) or any(inner)


def _differs(recipe: dict[Any, Node]) -> bool:
    entry = registered(recipe.get("class"))
    return entry is not None and entry.version != recipe.get("version", 1)
