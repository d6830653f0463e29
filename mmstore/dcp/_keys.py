"""The flat keys by which DCP knows the parts of a state dict, for values and for stored nodes."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from mmstore.contents.tree import (
    MAX_DEPTH,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    is_mapping,
    is_object,
    label,
    parts,
)
from mmstore.errors import UnsupportedError
from mmstore.formats.sharded.index import Entry
from mmstore.state.allocate import TORCH_KINDS


def dotted(path: Path) -> str:
    """Return DCP's key for `path`."""
    return ".".join(map(str, path))


def keys_of(paths: Iterable[Path]) -> list[str]:
    """Return a key for each path: DCP's own, unless that would not tell two of them apart.

    >>> keys_of([("a", 0), ("b.c",), ("b", "c")])
    ['a.0', "('b.c',)", "('b', 'c')"]
    """
    named = [(dotted(path), path) for path in paths]
    counts = collections.Counter([key for key, _ in named])
    return [key if counts[key] == 1 else repr(path) for key, path in named]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield what DCP takes as single items, and empty mappings, with keys of their own types."""
    if len(path) > MAX_DEPTH:
        raise UnsupportedError(
            f"{label(path[:8])!r} contains itself, or is nested past the limit of {MAX_DEPTH}"
        )
    if isinstance(value, Mapping) and (value or not path):
        for key, part in value.items():
            yield from leaves(part, (*path, key))
    elif _is_open(value, len(path)):
        for key, part in enumerate(value):
            yield from leaves(part, (*path, key))
    else:
        yield path, value


def _is_open(value: Any, depth: int) -> bool:
    """Return whether `value` is a list that DCP looks into. One too deep is, to be refused."""
    if not isinstance(value, list):
        return False
    return depth > MAX_DEPTH or any(
        isinstance(part, torch.Tensor | Mapping) or _is_open(part, depth + 1) for part in value
    )


def stored_leaves(
    node: Node, tensors: Mapping[str, Entry], path: Path = ()
) -> Iterator[tuple[Path, Node]]:
    """Yield the same for a stored structure. An object comes both whole and as its parts."""
    if is_mapping(node) and node.type != "namespace":
        if path and is_object(node):
            yield path, node
    elif not _opens(node, tensors):
        yield path, node
        return
    for key, part in parts(node, path).items():
        yield from stored_leaves(part, tensors, (*path, key))


def is_torch_tensor(node: Node, tensors: Mapping[str, Entry]) -> bool:
    """Return whether `node` is what DCP calls a tensor."""
    return isinstance(node, TensorRef) and tensors[node.name].kind in TORCH_KINDS


def _opens(node: Node, tensors: Mapping[str, Entry]) -> bool:
    if not isinstance(node, SequenceNode) or node.type != "list":
        return False
    return any(
        is_torch_tensor(item, tensors)
        or (is_mapping(item) and item.type != "namespace")
        or _opens(item, tensors)
        for item in node.items
    )


def put(state: Any, path: Path, value: Any) -> None:
    """Set the part of `state` at `path`, whose keys DCP may have turned into strings."""
    for depth, key in enumerate(path, 1):
        if isinstance(state, Mapping) and key not in state:
            key = next((own for own in state if str(own) == key), key)
        if depth == len(path):
            state[key] = value
        else:
            state = state[key]
