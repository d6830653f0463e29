"""Choosing tensors by name: for `select`, and for the casts of `dtype`."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from mmstore.contents.blocks import dequantize, has_blocks
from mmstore.contents.moves import relinked
from mmstore.contents.quantized import is_composite, scales
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    ABSENT,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    check_depth,
    is_mapping,
    label,
    map_references,
    parts,
    recipe_of,
    references,
)
from mmstore.errors import MismatchError, UnsupportedError, listing
from mmstore.layout.dtypes import DType, as_dtype, check_cast, is_float

_NOT_SELECTED = Scalar("opaque", "tensor that was not selected")
# One floating type for the weights, or any type for each name glob.
Choice: TypeAlias = DType | dict[str, DType] | None
# Plain containers have no roles, so only convention tells what is an optimizer's.
_OPTIMIZER_KEY = re.compile(
    r"(^|[/.])((opt_state|optim|optimizers?)(_state\w*)?[/.]"
    r"|((max_)?exp_avg(_sq)?|exp_inf|momentum_buffer|square_avg|step)$)"
)
_STATE_DICT_KEYS = {"state", "param_groups"}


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


def selector(globs: list[str]) -> Callable[[str], bool]:
    """Return a test of whether `globs` match a name, or the part of it before a slash.

    >>> [selector(["train"])(name) for name in ("train", "train/a/b", "training", "a/train")]
    [True, True, False, False]
    """
    folders = [glob[:-1] for glob in globs if isinstance(glob, str) and glob.endswith("/")]
    matches = matcher(globs + folders)
    return lambda name: matches(name) or any(map(matches, _folders(name)))


def _folders(name: str) -> Iterator[str]:
    while "/" in name:
        yield (name := name.rpartition("/")[0])


def only(contents: Contents, names: Container[str]) -> Contents:
    """Return `contents` with only some tensors, to fetch those. The structure is left as it is."""
    table = contents.table
    rows = [row for row, name in enumerate(table.names) if name in names]
    return dataclasses.replace(
        contents, items=table if len(rows) == len(table) else table.take(rows)
    )


def narrow(contents: Contents, select: str | Iterable[str], *, gaps: bool = False) -> Contents:
    """Return the tensors and values whose names match, and those under a name that does.

    The others are `ABSENT` with `gaps`. Otherwise they are left out, or in a sequence `None`.
    """
    globs = [select] if isinstance(select, str) else list(select)
    matches = selector(globs)
    items = set(filter(matches, contents.items))

    def whole(node: Node) -> Node:
        items.update(references(node))
        return node

    def prune(node: Node, path: Path) -> Node:
        check_depth(len(path))
        if isinstance(node, TensorRef):
            return node if node.name in items else ABSENT
        if path and matches(label(path)):
            return whole(node)
        if is_mapping(node) or (isinstance(node, MappingNode) and node.type == "object"):
            keyed = zip(node.items, parts(node, path), strict=True)
            pairs = [(stored, prune(part, (*path, key))) for (stored, part), key in keyed]
            kept = [pair for pair in pairs if pair[1] is not ABSENT]
            hidden = any(name in items for name in references(node.recipe))
            if kept or hidden or any(map(matches, _marked_names(node, path))):
                recipe = _forget(node.recipe, items, ABSENT if gaps else _NOT_SELECTED)
                recipe = (
                    _gapped(recipe, lambda key: matches(label((*path, key)))) if gaps else recipe
                )
                new = MappingNode(node.type, pairs if gaps else kept, node.metadata, recipe)
                return relinked(new, node)
        elif isinstance(node, MappingNode):  # such as a sparse tensor, which is nothing in part
            if any(name in items for name in references(node)):
                return whole(node)
        elif isinstance(node, SequenceNode) and node.type in ("list", "tuple", "namedtuple"):
            pruned = [prune(part, (*path, key)) for key, part in parts(node).items()]
            if any(part is not ABSENT for part in pruned):
                pruned = [None if p is ABSENT and not gaps else p for p in pruned]
                return relinked(SequenceNode(node.type, pruned, node.fields), node)
        return ABSENT

    whole_structure = contents.whole_structure()
    names = {folder for name in items for folder in _folders(name)} | items
    unmatched = [glob for glob in globs if not _hits(glob, names)]
    names = set(_names(whole_structure, ())) if unmatched else set()
    unmatched = [glob for glob in unmatched if not _hits(glob, names)]
    structure = prune(whole_structure, ())
    if unmatched or structure is ABSENT:
        raise MismatchError(
            f"{contents.name}: select={unmatched or globs} matches nothing; "
            f"the tensors are {listing(list(contents.items)) or 'none'}"
        )
    return dataclasses.replace(only(contents, items), structure=structure)


def _hits(glob: str, names: Collection[str]) -> bool:
    return glob in names or any(map(selector([glob]), names))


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
            (
                prefix,
                MappingNode("dict", [*{**tables, "attrs": MappingNode("dict", attrs)}.items()]),
            )
        )
    return (
        MappingNode("dict", [*{**fields, "modules": MappingNode("dict", modules)}.items()])
        if modules
        else recipe
    )


def _forget(node: Node, kept: Container[str], gap: Node) -> Node:
    """Return a recipe with `gap` for each tensor that was not selected."""
    return map_references(node, lambda ref: ref if ref.name in kept else gap)


def as_choice(dtype: Any) -> Choice:
    """Return the argument `dtype` with NumPy's types, or raise `UnsupportedError`."""
    if dtype is None:
        return None
    if isinstance(dtype, Mapping):
        return {glob: as_dtype(each) for glob, each in dtype.items()}
    if not is_float(floats := as_dtype(dtype)):
        raise UnsupportedError(
            f"`dtype` casts floating tensors to another floating type, not to {floats}; "
            f"name the tensors for any other cast, as in dtype={{'labels': '{floats}'}}"
        )
    return floats


def with_casts(contents: Contents, choice: Choice) -> Contents:
    """Return `contents` with a `cast` for each tensor that `choice` takes."""
    if choice is None:
        return contents
    if isinstance(choice, dict):
        casts = _named(contents, choice)
    else:
        casts = dict.fromkeys(_weights(contents), choice)
    table = dataclasses.replace(contents.table, casts=list(map(casts.get, contents.items)))
    dequantize(table, casts.items(), contents.name)
    return dataclasses.replace(contents, items=table)


def names_for(glob: str, contents: Contents, option: str) -> list[str]:
    """Return the tensors that a glob in the argument `option` names, which must be some."""
    names = [glob] if glob in contents.items else list(filter(matcher([glob]), contents.items))
    if not names:
        raise MismatchError(
            f"{contents.name}: the glob {glob!r} in `{option}` matches no tensor; "
            f"the names are {listing(list(contents.items))}"
        )
    return names


def _named(contents: Contents, choice: Mapping[str, DType]) -> dict[str, DType]:
    casts: dict[str, DType] = {}
    for glob, dtype in choice.items():
        casts = dict.fromkeys(names_for(glob, contents, "dtype"), dtype) | casts
    for name, dtype in casts.items():
        try:
            check_cast(contents.table.desc(name).dtype, dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{contents.name}: {name!r}: {error}") from None
    return casts


def is_optimizer_state(name: str, role: str | None) -> bool:
    """Return whether a tensor is an optimizer's, by its role or else by convention."""
    return role == "optimizer" or bool(not role and _OPTIMIZER_KEY.search(name))


def _weights(contents: Contents) -> Iterator[str]:
    """Yield the floating tensors that a change of precision is meant for.

    Second moments vanish in float16 and step counts stall. A table that a constructor computes
    would differ from the constructor's own. An 8-bit float is quantized, and would only grow.
    """
    table = contents.table
    spared = {*_spared(contents.structure, 0), *scales(table.rows)}
    rows = zip(table.names, table.descs, table.roles, table.attrs, strict=True)
    for name, desc, role, attrs in rows:
        is_wide = (is_float(desc.dtype) and desc.dtype.itemsize > 1) or has_blocks(desc, attrs)
        if is_wide and not is_optimizer_state(name, role) and name not in spared:
            yield name


def _spared(node: Node, depth: int) -> Iterator[str]:
    """Yield the tensors of torch's optimizers and wrappers, and buffers that are not persistent."""
    check_depth(depth)
    inner: list[Node] = node.items if isinstance(node, SequenceNode) else []
    if isinstance(node, MappingNode):
        keys = {key for key, _ in node.items if isinstance(key, str)}
        if keys >= _STATE_DICT_KEYS or is_composite(node):
            yield from references(node)
            return
        for module in parts(recipe_of(node).get("modules")).values():
            yield from references(parts(module).get("buffers"))
        inner = [node.recipe, *[part for _, part in node.items]]
    for part in inner:
        if isinstance(part, SequenceNode | MappingNode):
            yield from _spared(part, depth + 1)
