"""Zarr 2 and 3. Zarr itself is slow to import, so each call here imports what it needs."""

import os
import zipfile
from typing import Any

from mmstore.layout.dtypes import DType
from mmstore.memory.contents import Contents

# What marks a group or an array, in version 3 and in version 2.
MARKERS = ("zarr.json", ".zgroup", ".zarray")


def matches_path(path: str) -> bool:
    """Return whether `path` is a directory or a zip archive with Zarr's metadata at its top."""
    if os.path.isdir(path):
        return any(os.path.isfile(os.path.join(path, name)) for name in MARKERS)
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return not set(MARKERS).isdisjoint(archive.namelist())
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_path(path: str, mode: str) -> Contents:
    """Return the arrays of a directory or a zip archive. No chunk is read yet."""
    return read_object(path, mode)


def read_object(obj: Any, mode: str) -> Contents:
    """Return the arrays of a Zarr store, group or array, or of a URL. No chunk is read yet."""
    from mmstore.formats.zarr.reader import read

    return read(obj, mode)


def write_path(
    contents: Contents, path: str, floats: DType | None, /, *, sync: bool, **options: Any
) -> None:
    """Write a Zarr 3 group at a path or a URL."""
    from mmstore.formats.zarr.writer import write

    write(contents, path, floats, sync, options)


def as_zarr(contents: Contents) -> Any:
    """Return a read-only `zarr.abc.store.Store` over the bytes of `contents`."""
    from mmstore.formats.zarr.serving import TensorStore

    return TensorStore(contents)
