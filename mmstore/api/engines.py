"""Choosing what reads a path, an open file or an object of Zarr's, by its content."""

import os
import sys
from typing import Any, TypeAlias

from mmstore.api.foreign import Foreign
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import GunzippedFile
from mmstore.formats import detect, gzipped, impostors
from mmstore.formats.detect import Format
from mmstore.formats.raw import SizeError, Template
from mmstore.native.reader import Reader
from mmstore.native.superblock import ROOT_SIZE, is_root
from mmstore.optional import if_imported
from mmstore.system.file import File

Engine: TypeAlias = Reader | Foreign

_ZARR_TYPES = (("zarr.abc.store", "Store"), ("zarr", "Group"), ("zarr", "Array"))


def is_zarr(value: object) -> bool:
    """Return whether `value` is a store, a group or an array of Zarr's, without importing it."""
    return "zarr" in sys.modules and any(
        isinstance(value, if_imported(module, name)) for module, name in _ZARR_TYPES
    )


def open_zarr(source: Any, mode: str, at: str | None) -> Foreign:
    """Return the reader for a URL or an object of Zarr's."""
    module = detect.module_of("zarr")
    contents = module.read_object(source, mode)
    if at is not None:
        raise detect.no_snapshots(contents.name)
    return Foreign(module, contents, [source], mode)


def open_path(path: str, mode: str, at: str | None, raw: Template | None = None) -> Engine:
    """Return the reader for a file, a directory or a prefix. See `open_engine` for `raw`."""
    try:
        file = File.open_regular(path)
    except (FileNotFoundError, IsADirectoryError) as error:
        if (module := detect.path_format(path)) is None:
            if isinstance(error, IsADirectoryError):
                raise impostors.unrecognised_directory(path) from None
            raise
    else:
        return open_engine(LocalFile(file, mode), at, raw=raw, path=path)
    return _open_several(module, path, mode, at)


def open_engine(
    local: LocalFile,
    at: str | None,
    *,
    alone: bool = True,
    raw: Template | None = None,
    path: str | None = None,
) -> Engine:
    """Return the reader for a file of any format. If it is `alone`, no other follows it.

    `raw` reads the file if it `claims` it. `path` is the name by which the file was found.
    """
    head = detect.head_of(local)
    # Not resolved if it can be helped: the hub's cache links an index away from its shards.
    path = path or (None if local.base else local.file.path)
    module: Format
    if raw and raw.claims(local, head, path):
        module, by_path = raw, False
    elif detect.is_native(head):
        return Reader(local, at)
    else:
        module, by_path = detect.file_format(head, path)
    if module is None and head.startswith(detect.GZIP) and not isinstance(local, GunzippedFile):
        return open_engine(gzipped.unpack(local, raw), at, raw=raw)
    if module is None:
        raise _unrecognised(local, head, raw)
    if by_path and path:
        return _open_several(module, path, local.mode, at, local.size())
    if at is not None:
        raise detect.no_snapshots(local.name)
    contents, end = detect.read_image(module, local, alone=alone)
    return Foreign(module, contents, local, local.mode, end)


def has_later_saves(engine: Engine) -> bool:
    """Return whether `engine` reads the first of several native files in a row."""
    if not isinstance(engine, Reader) or engine.local.size() < engine.end + ROOT_SIZE:
        return False
    return is_root(read_bytes(engine.local, engine.end, ROOT_SIZE))


def check_only_save(engine: Engine) -> None:
    """Refuse to take the first of several saves for all that there is."""
    if has_later_saves(engine):
        how = "with gzip.open" if isinstance(engine.local, GunzippedFile) else "as a binary file"
        raise UnsupportedError(
            f"{engine.local.name} holds several saves, one after another. Open it {how}, "
            "and call mmstore.load on that once for each"
        )


def _open_several(module: Format, path: str, mode: str, at: str | None, end: int = 0) -> Foreign:
    if at is not None:
        raise detect.no_snapshots(path)
    return Foreign(module, module.read_path(path, mode), absolute(path), mode, end)


def _unrecognised(local: LocalFile, head: bytes, raw: Template | None) -> FormatError:
    name = f"{local.name}, unpacked from gzip," if isinstance(local, GunzippedFile) else local.name
    error = impostors.unrecognised(head, name)
    if raw and head and not impostors.impostor(head):
        return SizeError(f"{error}. {raw.difference(local)}")
    return error


def absolute(path: str) -> str:
    """Return `path` from the root. Its links are not resolved, since they may be pointed anew."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
