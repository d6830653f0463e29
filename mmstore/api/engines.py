"""Choosing what reads a path, an open file or an object of Zarr's, by its content."""

import os
import sys
from typing import Any, TypeAlias

from mmstore.api.foreign import Foreign
from mmstore.errors import FormatError
from mmstore.formats import detect, impostors
from mmstore.formats.detect import Format
from mmstore.formats.raw import SizeError, Template
from mmstore.memory.files import File
from mmstore.memory.images import Image
from mmstore.memory.imported import if_imported
from mmstore.memory.unpacking import Unpacked
from mmstore.native.reader import Reader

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
        file = File.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a named pipe would hang here
    except (FileNotFoundError, IsADirectoryError) as error:
        if (module := detect.path_format(path)) is None:
            if isinstance(error, IsADirectoryError):
                raise impostors.unrecognised_directory(path) from None
            raise
    else:
        file.check_regular()
        return open_engine(Image(file, mode), at, raw=raw, path=path)
    return _open_several(module, path, mode, at)


def open_engine(
    image: Image,
    at: str | None,
    *,
    alone: bool = True,
    raw: Template | None = None,
    path: str | None = None,
) -> Engine:
    """Return the reader for a file of any format. If it is `alone`, no other follows it.

    `raw` reads the file if it `claims` it. `path` is the name by which the file was found.
    """
    head = detect.head_of(image)
    module: Format
    if raw and raw.claims(image, head, recognised=True):
        module, by_path = raw, False
    elif detect.is_native(head):
        return Reader(image, at)
    else:
        # Not resolved if it can be helped: the hub's cache links an index away from its shards.
        path = path or (None if image.base else image.file.path)
        module, by_path = detect.file_format(head, path)
    if module is None and head.startswith(detect.GZIP) and not isinstance(image, Unpacked):
        return open_engine(Unpacked(image), at, raw=raw)
    if module is None and raw and raw.claims(image, head, recognised=False):
        module = raw
    if module is None:
        raise _unrecognised(image, head, raw)
    if by_path and path:
        return _open_several(module, path, image.mode, at, image.size())
    if at is not None:
        raise detect.no_snapshots(image.name)
    contents, end = detect.read_image(module, image, alone=alone)
    return Foreign(module, contents, image, image.mode, end)


def _open_several(module: Format, path: str, mode: str, at: str | None, end: int = 0) -> Foreign:
    if at is not None:
        raise detect.no_snapshots(path)
    return Foreign(module, module.read_path(path, mode), absolute(path), mode, end)


def _unrecognised(image: Image, head: bytes, raw: Template | None) -> FormatError:
    name = f"{image.name}, unpacked from gzip," if isinstance(image, Unpacked) else image.name
    error = impostors.unrecognised(head, name)
    if raw and head and not impostors.impostor(head) and (note := raw.difference(image)):
        return SizeError(f"{error}. {note}")
    return error


def absolute(path: str) -> str:
    """Return `path` from the root. Its links are not resolved, since they may be pointed anew."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
