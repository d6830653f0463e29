"""What the writer and the reader have in common."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)

from mmstore.contents.tree import Node, Path, TensorRef
from mmstore.dcp._keys import is_torch_tensor, keys_of, stored_leaves
from mmstore.errors import UnsupportedError
from mmstore.formats.sharded.index import Entry
from mmstore.interop.torch import torch_dtype
from mmstore.layout.dtypes import DTYPES

T = TypeVar("T")


class Storage:
    """A checkpoint's directory, which DCP's `checkpoint_id` replaces."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not self.validate_checkpoint_id(path):
            raise UnsupportedError(
                f"{path!r} is not the path of a directory. A sharded checkpoint needs a file "
                "system that all ranks share"
            )
        self.checkpoint_id = os.fspath(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Turn to another directory, if one is given."""
        if checkpoint_id is not None:
            Storage.__init__(self, checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Return whether `checkpoint_id` is a path, and not a URL."""
        path = os.fspath(checkpoint_id) if isinstance(checkpoint_id, str | os.PathLike) else None
        return isinstance(path, str) and bool(path) and "://" not in path


def rank_in(options: Mapping[str, Any], is_coordinator: bool) -> int:
    """Return this rank's number in a save or a load, which DCP says only from torch 2.9 on."""
    return int(options.get("rank", 0 if is_coordinator else torch.distributed.get_rank()))


def check_ranks(where: str, ranks: Sequence[int]) -> None:
    """Refuse to go on unless each rank, in the order of their plans, knows its number."""
    if list(ranks) != list(range(len(ranks))):
        raise UnsupportedError(
            f"{where}: a `process_group` of other than the first ranks, or a coordinator other "
            f"than rank 0, needs torch 2.9 or later, and this is {torch.__version__}"
        )


def done(value: T) -> torch.futures.Future[T]:
    """Return a future that has `value` already."""
    future: torch.futures.Future[T] = torch.futures.Future()
    future.set_result(value)
    return future


def items_of(structure: Node, tensors: Mapping[str, Entry]) -> dict[str, tuple[Path, Node]]:
    """Return the place and the node of each of DCP's items, by its key."""
    found = list(stored_leaves(structure, tensors))
    return dict(zip(keys_of(path for path, _ in found), found, strict=True))


def describe(
    items: Mapping[str, tuple[Path, Node]], tensors: Mapping[str, Entry]
) -> dict[str, Any]:
    """Return DCP's metadata for `items`.

    Each tensor is one chunk there, so DCP plans one read for each local shard whatever the
    number of ranks that saved it.
    """
    described: dict[str, Any] = {}
    for key, (_, node) in items.items():
        if isinstance(node, TensorRef) and is_torch_tensor(node, tensors):
            size = torch.Size((entry := tensors[node.name]).shape)
            chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            properties = TensorProperties(torch_dtype(DTYPES[entry.dtype]))
            described[key] = TensorStorageMetadata(properties, size, [chunk])
        else:
            described[key] = BytesStorageMetadata()
    return described
