"""What torch's `FileSystemWriter` leaves: a pickled `.metadata`, and `.distcp` files of slices."""

import os

from mmstore.contents.table import Contents

_METADATA = ".metadata"


def matches_path(path: str) -> bool:
    """Return whether `path` is the directory of such a checkpoint, or its metadata."""
    if not os.path.isfile(path := _metadata_at(path)) or os.path.basename(path) != _METADATA:
        return False
    with open(path, "rb") as file:
        head = file.read(100)
    if b"torch.distributed." in head:
        return True
    return any(name.endswith(".distcp") for name in os.listdir(os.path.dirname(path) or os.curdir))


def read_path(path: str, mode: str) -> Contents:
    """Return the state as it was nested, with whole tensors."""
    from mmstore.formats.distcp.reader import read

    return read(path, _metadata_at(path), mode)


def _metadata_at(path: str) -> str:
    return os.path.join(path, _METADATA) if os.path.isdir(path) else path
