"""Zarr 2 and 3. Zarr itself is slow to import, so each call here imports what it needs."""

import os
import zipfile
from collections.abc import Callable
from typing import Any

from mmstore.contents.table import Contents
from mmstore.formats.zarr.paths import MARKERS, top_of_archive


def matches_path(path: str) -> bool:
    """Return whether `path` is Zarr's metadata, or a directory or a zip archive that has it."""
    if os.path.isdir(path):
        return any(os.path.isfile(os.path.join(path, name)) for name in MARKERS)
    if not os.path.isfile(path):
        return False
    if os.path.basename(path) in MARKERS:
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return top_of_archive(archive.namelist()) is not None
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_path(path: str, mode: str) -> Contents:
    """Return the arrays of a directory or a zip archive. No chunk is read yet."""
    from mmstore.formats.zarr import reader, stores

    if os.path.basename(path) in MARKERS and os.path.isfile(path):
        path = os.path.dirname(path) or os.curdir
    return reader.read(stores.of_path(path), mode)


def read_object(obj: Any, mode: str) -> Contents:
    """Return the arrays of a Zarr store, group or array, or of a URL. No chunk is read yet."""
    from mmstore.formats.zarr import reader, stores

    return reader.read(stores.of_object(obj), mode)


def write_path(contents: Contents, path: str, /, *, sync: bool, **options: Any) -> None:
    """Write a Zarr 3 group at a path or a URL."""
    from mmstore.formats.zarr.writer import write

    write(contents, path, sync, options)


def as_zarr(contents: Contents, reopen: Callable[[], Contents] | None = None) -> Any:
    """Return a read-only `zarr.abc.store.Store` over the bytes of `contents`.

    `reopen` is a picklable call that gives the same contents in another process, and is all that
    a pickle then holds. Without it a pickle lists every tensor, and copies those not mapped.
    """
    from mmstore.formats.zarr.mapped_store import MappedStore

    return MappedStore(contents, reopen)
