"""Narrowing `Contents` to the names that match some globs."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Iterable

import msgspec

from mmstore.errors import MismatchError, UnsupportedError
from mmstore.memory.contents import Contents
from mmstore.memory.reading import listing
from mmstore.memory.structure import (
    Items,
    Node,
    Pairs,
    Path,
    Ref,
    check_depth,
    decode,
    label,
    references,
)

_DROPPED = Ref("")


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


def narrow(contents: Contents, select: str | Iterable[str]) -> Contents:
    """Return the tensors and values whose names match. In a sequence the others become `None`."""
    globs = [select] if isinstance(select, str) else list(select)
    matches = matcher(globs)
    items = {name: item for name, item in contents.items.items() if matches(name)}

    def prune(node: Node, path: Path) -> Node:
        check_depth(len(path))
        if isinstance(node, Ref):
            return node if node.name in items else _DROPPED
        if isinstance(node, Pairs):
            pairs = [(k, prune(v, (*path, decode(k, torch=False)))) for k, v in node.items]
            if kept := [pair for pair in pairs if pair[1] is not _DROPPED]:
                return msgspec.structs.replace(node, items=kept)
        elif isinstance(node, Items) and node.type in ("list", "tuple", "namedtuple"):
            keys = node.fields[1:] or range(len(node.items))
            parts = [prune(item, (*path, key)) for key, item in zip(keys, node.items, strict=False)]
            if any(part is not _DROPPED for part in parts):
                return Items(node.type, [None if p is _DROPPED else p for p in parts], node.fields)
        if not path or not matches(label(path)) or next(references(node), None) is not None:
            return _DROPPED
        return node

    structure = prune(contents.whole_structure(), ())
    if structure is _DROPPED:
        raise MismatchError(
            f"{contents.name}: select={globs} matches nothing; "
            f"the tensors are {listing(list(contents.items)) or 'none'}"
        )
    return dataclasses.replace(contents, items=items, structure=structure)
