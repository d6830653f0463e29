"""The base that a caller passes for a delta, and keeping a save from replacing any base."""

import os
from typing import Any

from mmstore.api.location import Location, PathLocation, locate, reading, resolve
from mmstore.api.store import Store
from mmstore.buffers.base import Buffer
from mmstore.contents.table import UNNAMED, Contents
from mmstore.copy.decode import MAX_DELTAS, lineage, too_deep
from mmstore.errors import UnsupportedError, an
from mmstore.formats.links import bases_of, files_of, link_to
from mmstore.formats.open import MODEL
from mmstore.formats.registry import Format
from mmstore.native.records import BaseLink
from mmstore.state.flatten import flatten
from mmstore.system.file import identity_at
from mmstore.system.mmap import place_finder


def base_contents(base: Any) -> Contents:
    """Return what a delta's base holds. A file stays open for as long as that is kept."""
    if (location := locate(base)) is None:
        if isinstance(base, bool | int | float | bytes | bytearray):  # which `flatten` would take
            raise UnsupportedError(
                f"`base` is a file or a network, not {an(type(base).__name__)}; "
                "a file's bytes go in an io.BytesIO, and no base is None"
            )
        return flatten(base)
    if isinstance(base, Store):
        with reading(base) as contents:
            return contents
    (source := location.open()).check_only_save()
    return source.contents()


def base_for(target: Location, base: Any, *, sync: bool) -> tuple[Contents, BaseLink]:
    """Return what `base` holds and the link to it, having seen that the delta could be loaded."""
    contents, origin = base_contents(base), locate(base)
    if len(lineage(contents)) >= MAX_DELTAS:
        raise too_deep(target.name)
    path, at = origin.address() if origin else (None, None)
    needed = files_of(contents) | bases_of(contents)
    files = [origin, *map(resolve, needed)]
    if any(file and _would_break(target, file) for file in files) or _maps(contents, target):
        raise UnsupportedError(
            f"{target.name} holds the base, without which the delta would not load. "
            "Write to another name"
        )
    if sync and path and isinstance(target, PathLocation):
        from mmstore.system.atomic_directory import sync_files  # slow to import

        # Or a power cut could leave a delta without its base, in place of a file that loaded.
        sync_files({path, *needed})
    return contents, link_to(path, target.address()[0], at)


def check_bases_kept(contents: Contents, target: Location, format: Format) -> None:
    """Refuse to write over a file that `contents` need because they are a delta's."""
    if contents.name == UNNAMED or not (bases := bases_of(contents)):
        return
    files = [target]
    if isinstance(target, PathLocation) and hasattr(format.module, "files_at"):
        files += map(resolve, format.module.files_at(target.name))
    if any(_would_break(file, resolve(base)) for file in files for base in bases):
        raise UnsupportedError(
            f"{target.name} holds a base of {contents.name}, which would not load without it. "
            "Write to another name"
        )


def _maps(contents: Contents, target: Location) -> bool:
    """Return whether some arrays are mapped from `target`, so that no other copy may be left."""
    table, find = contents.table, place_finder()
    places = [
        b.place() or (type(b) is Buffer and find(b.address)) for b in table.unlocated().values()
    ]
    places += [] if table.buffers.file else map(find, table.buffers.starts)
    files = {place[0] for place in places if place}
    return bool(files) and isinstance(target, PathLocation) and identity_at(target.name) in files


def _would_break(target: Location, base: Location) -> bool:
    """A directory that gains a native model beside another one no longer opens."""
    if isinstance(target, PathLocation) and isinstance(base, PathLocation):
        model = os.path.join(base.name, MODEL)
        if os.path.isdir(base.name) and os.path.realpath(model) == os.path.realpath(target.name):
            return True
    return target.would_destroy(base)
