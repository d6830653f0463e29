"""Narrowing `Contents` to the names that match some globs."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator

from mmstore.errors import MismatchError, UnsupportedError
from mmstore.memory.atoms import Atom
from mmstore.memory.contents import Contents
from mmstore.memory.reading import listing
from mmstore.memory.structure import (
    Items,
    Node,
    Pairs,
    Path,
    Ref,
    check_depth,
    is_mapping,
    label,
    map_references,
    parts,
    references,
)
from mmstore.networks.states import ABSENT, recipe_of

_NOT_SELECTED = Atom("opaque", "tensor that was not selected")


def matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of names against `globs`. A name matches itself, brackets and all.

    >>> [matcher(["model/*", "w[0]"])(name) for name in ("model/a/b", "w[0]", "step")]
    [True, True, False]
    """
    literal, patterns = set(), []
    for glob in globs:
        if not isinstance(glob, str):
            raise UnsupportedError(f"a glob must be a string, got {glob!r}")
        literal.add(glob)
        if set(glob) & set("*?["):
            patterns.append(re.compile(fnmatch.translate(glob)))
    return lambda name: name in literal or any(pattern.match(name) for pattern in patterns)


def only(contents: Contents, names: Container[str]) -> Contents:
    """Return `contents` with only some tensors, to fetch those. The structure is left as it is."""
    items = {name: item for name, item in contents.items.items() if name in names}
    return dataclasses.replace(contents, items=items)


def narrow(contents: Contents, select: str | Iterable[str], *, gaps: bool = False) -> Contents:
    """Return the tensors and values whose names match.

    The others are `ABSENT` with `gaps`. Otherwise they are left out, or in a sequence `None`.
    """
    globs = [select] if isinstance(select, str) else list(select)
    matches = matcher(globs)
    items = {name: item for name, item in contents.items.items() if matches(name)}

    def whole(node: Node) -> Node:
        items.update({name: contents.items[name] for name in references(node)})
        return node

    def prune(node: Node, path: Path) -> Node:
        check_depth(len(path))
        if isinstance(node, Ref):
            return node if node.name in items else ABSENT
        if path and matches(label(path)):
            return whole(node)
        if is_mapping(node) or (isinstance(node, Pairs) and node.type == "object"):
            keyed = zip(node.items, parts(node, path), strict=True)
            pairs = [(stored, prune(part, (*path, key))) for (stored, part), key in keyed]
            kept = [pair for pair in pairs if pair[1] is not ABSENT]
            hidden = any(name in items for name in references(node.recipe))
            if kept or hidden or any(map(matches, _marked_names(node, path))):
                recipe = _forget(node.recipe, items, ABSENT if gaps else _NOT_SELECTED)
                recipe = (
                    _gapped(recipe, lambda key: matches(label((*path, key)))) if gaps else recipe
                )
                return Pairs(node.type, pairs if gaps else kept, node.metadata, recipe)
        elif isinstance(node, Pairs):  # such as a sparse tensor, which is nothing in part
            if any(name in items for name in references(node)):
                return whole(node)
        elif isinstance(node, Items) and node.type in ("list", "tuple", "namedtuple"):
            pruned = [prune(part, (*path, key)) for key, part in parts(node).items()]
            if any(part is not ABSENT for part in pruned):
                return Items(
                    node.type,
                    [None if p is ABSENT and not gaps else p for p in pruned],
                    node.fields,
                )
        return ABSENT

    whole_structure = contents.whole_structure()
    unmatched = [glob for glob in globs if not _hits(glob, contents.items)]
    names = set(_names(whole_structure, ())) if unmatched else set()
    unmatched = [glob for glob in unmatched if not _hits(glob, names)]
    structure = prune(whole_structure, ())
    if unmatched or structure is ABSENT:
        raise MismatchError(
            f"{contents.name}: select={unmatched or globs} matches nothing; "
            f"the tensors are {listing(list(contents.items)) or 'none'}"
        )
    return dataclasses.replace(contents, items=items, structure=structure)


def _hits(glob: str, names: Collection[str]) -> bool:
    return glob in names or any(map(matcher([glob]), names))


def _names(node: Node, path: Path) -> Iterator[str]:
    """Yield the name of each container and plain value under `node`."""
    check_depth(len(path))
    yield from _marked_names(node, path)
    for key, part in parts(node, path).items():
        yield label((*path, key))
        yield from _names(part, (*path, key))


def _marked_names(node: Node, path: Path) -> Iterator[str]:
    for prefix, module in parts(recipe_of(node).get("modules")).items():
        for name in parts(parts(module).get("aux")).values():
            yield label((*path, _dotted(prefix, name)))


def _dotted(prefix: object, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def _gapped(recipe: Node, is_selected: Callable[[str], bool]) -> Node:
    """Return a recipe without the attributes of its modules that were not selected."""
    fields = parts(recipe)
    modules: list[tuple[Node, Node]] = []
    for prefix, module in parts(fields.get("modules")).items():
        tables = parts(module)
        attrs = [
            (name, node)
            for name, node in parts(tables.get("attrs")).items()
            if references(node) or is_selected(_dotted(prefix, name))
        ]
        modules.append(
            (prefix, Pairs("dict", [*{**tables, "attrs": Pairs("dict", attrs)}.items()]))
        )
    return (
        Pairs("dict", [*{**fields, "modules": Pairs("dict", modules)}.items()])
        if modules
        else recipe
    )


def _forget(node: Node, kept: Container[str], gap: Node) -> Node:
    """Return a recipe with `gap` for each tensor that was not selected."""
    return map_references(node, lambda ref: ref if ref.name in kept else gap)
