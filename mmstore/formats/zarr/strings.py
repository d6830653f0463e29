"""The lists of strings that an export holds as Zarr arrays, so that other programs find them."""

import dataclasses
from typing import NamedTuple

import msgspec
import numpy as np

from mmstore.contents.scalars import is_text
from mmstore.contents.table import Contents
from mmstore.contents.tree import Node, Path, is_mapping, label, parts
from mmstore.formats.extras import ELSEWHERE
from mmstore.formats.npz_text import strings_of
from mmstore.formats.zarr.attributes import STRINGS
from mmstore.formats.zarr.paths import assign
from mmstore.layout.dtypes import Array

MAX_STRINGS = 1 << 16  # in one array
_MAX_WRITTEN = 16 << 20  # bytes; well within what is read back. More stay in the metadata
_STRING_COST = 32  # on top of its length


class Strings(NamedTuple):
    """An array of strings, and the attributes that it had in the Zarr that it came from."""

    values: Array
    attrs: dict[str, Node]


def take_strings(contents: Contents) -> tuple[Contents, dict[str, Strings]]:
    """Return the arrays of strings by their paths, and the contents with a mark in their places."""
    labels = parts(contents.attrs.get(STRINGS))
    found: dict[str, Strings] = {}
    room = _MAX_WRITTEN

    def collect(node: Node, path: Path) -> None:
        nonlocal room
        if is_mapping(node):
            for key, part in node.items:
                if type(key) is str and "/" not in key:
                    collect(part, (*path, key))
        elif path and (name := label(path)) not in contents.items:
            shape, strings = strings_of(node) or ((), [])
            is_array = 0 < len(strings) <= MAX_STRINGS and (shape or name in labels)
            if not (
                is_array and all(type(string) is str and is_text(string) for string in strings)
            ):
                return
            if (cost := sum([len(string.encode()) + _STRING_COST for string in strings])) <= room:
                values = np.array(strings, "T").reshape(shape)
                found[name], room = Strings(values, parts(labels.get(name))), room - cost

    def marked(node: Node, path: Path) -> Node:
        if not is_mapping(node):
            return ELSEWHERE if label(path) in found else node
        pairs = [
            (key, marked(part, (*path, key)) if type(key) is str and "/" not in key else part)
            for key, part in node.items
        ]
        return msgspec.structs.replace(node, items=pairs)

    collect(contents.structure, ())
    if not found:
        return contents, {}
    # The record has no names for these, so each must be able to have its name as its path.
    paths = assign([*contents.items, *found])
    found = {name: strings for name, strings in found.items() if paths[name] == name}
    return dataclasses.replace(contents, structure=marked(contents.structure, ())), found
