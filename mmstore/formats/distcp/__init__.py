"""What torch's `FileSystemWriter` leaves: a pickled `.metadata`, and `.distcp` files of slices.

With `use_collectives=False` each rank has metadata of its own, such as `__0.metadata`.
"""

import os
import re

from mmstore.contents.table import Contents
from mmstore.errors import CorruptError

_METADATA = ".metadata"
_OF_RANK = re.compile(r"__([0-9]{1,9})(\.metadata|_[0-9]+\.distcp)")


def matches_path(path: str) -> bool:
    """Return whether `path` is the directory of such a checkpoint, or its metadata."""
    if not os.path.isfile(metadata := _metadata_at(path)):
        return os.path.isdir(path) and _METADATA in {m[2] for m in _of_ranks(path)}
    if os.path.basename(metadata) != _METADATA:
        return False
    with open(metadata, "rb") as file:
        head = file.read(100)
    if b"torch.distributed." in head:
        return True
    names = os.listdir(os.path.dirname(metadata) or os.curdir)
    return any(name.endswith(".distcp") for name in names)


def read_path(path: str, mode: str) -> Contents:
    """Return the state as it was nested, with whole tensors."""
    from mmstore.formats.distcp.reader import read

    if os.path.isfile(metadata := _metadata_at(path)):
        return read(path, [metadata], mode)
    files = []
    for rank in range(1 + max([int(found[1]) for found in _of_ranks(path)], default=0)):
        if not os.path.isfile(file := os.path.join(path, f"__{rank}{_METADATA}")):
            raise CorruptError(
                f"{file!r} is missing, so rank {rank} did not finish its save, or a copy left it "
                "out. Copy the files of all ranks to one directory, or use an earlier checkpoint"
            )
        files.append(file)
    return read(path, files, mode)


def _metadata_at(path: str) -> str:
    return os.path.join(path, _METADATA) if os.path.isdir(path) else path


def _of_ranks(directory: str) -> list[re.Match[str]]:
    return [found for found in map(_OF_RANK.fullmatch, os.listdir(directory)) if found]
