"""Entries that cannot be read, such as a pickle's object of an unknown class.

They are listed like any other, and raise only when they are asked for. No file is written with one.
"""

from collections.abc import Iterable, Iterator

from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    CLASS_KEY,
    UNKNOWN,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    check_depth,
    is_unknown,
    parts,
    unknown_error,
)


def unknown_node(name: str, reason: str, tensors: Iterable[tuple[Node, Node]] = ()) -> Node:
    """Return the node for an unreadable `name`. `reason` is the error's text after the place."""
    node = Scalar(UNKNOWN, f"{name!r:.200}\n{reason}")
    return MappingNode(UNKNOWN, [(CLASS_KEY, node), *held]) if (held := list(tensors)) else node


def check_known(contents: Contents) -> None:
    """Raise `UnsupportedError` if any entry or attribute of `contents` cannot be read."""
    attrs = MappingNode("dict", list(contents.attrs.items()))
    for top, place in ((contents.structure, ()), (attrs, ("attrs",))):
        for path, node in unknowns(top, place):
            error = unknown_error(node, path)
            raise type(error)(f"{contents.name}: {error}")


def unknowns(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield the place and the node of each entry under `node` that cannot be read."""
    if is_unknown(node):
        yield path, node
    elif _holds_unknown([node], len(path)):  # which is much quicker than making paths
        for key, part in parts(node, path).items():
            yield from unknowns(part, (*path, key))


def _holds_unknown(nodes: list[Node], depth: int) -> bool:
    for node in nodes:
        if type(node) is Scalar:
            if node.type == UNKNOWN:
                return True
        elif type(node) is MappingNode or type(node) is SequenceNode:
            check_depth(depth)
            inner = node.items if type(node) is SequenceNode else [p[1] for p in node.items]  # type: ignore[index]
            if _holds_unknown(inner, depth + 1):
                return True
    return False
