"""A sharded checkpoint: a directory with a native file of slices for each rank, and an index."""

import os
from typing import Any

from mmstore.contents.table import Contents
from mmstore.contents.tree import decode
from mmstore.formats.sharded.index import INDEX, read_index, remove
from mmstore.formats.sharded.slices import Checkpoint

__all__ = ["matches_path", "read_attrs", "read_index", "read_path", "remove"]


def matches_path(path: str) -> bool:
    """Return whether `path` is the directory of a checkpoint that was committed."""
    return os.path.isfile(os.path.join(path, INDEX))


def read_path(path: str, mode: str) -> Contents:
    """Return the checkpoint as whole tensors, which are put together when they are first used."""
    checkpoint = Checkpoint(path)
    checkpoint.check_files()
    return checkpoint.contents(mode)


def read_attrs(directory: str) -> dict[str, Any]:
    """Return the attributes of a checkpoint, reading only its index."""
    attrs = read_index(directory).attrs
    return {name: decode(node, path=("attrs", name)) for name, node in attrs.items()}
