"""The base that a caller passes for a delta, and keeping a delta from losing its base."""

import os
from typing import Any

from mmstore.api.location import Location, PathLocation, locate, reading, resolve
from mmstore.api.store import Store
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.overlap import Coverage, spans_of
from mmstore.contents.aliasing import places_of
from mmstore.contents.select import only
from mmstore.contents.table import UNNAMED, Contents
from mmstore.contents.tree import parts, recipe_of, references
from mmstore.copy.decode import MAX_DELTAS, lineage, too_deep
from mmstore.errors import UnsupportedError, an, listing, warn
from mmstore.formats.links import bases_of, files_of, link_to
from mmstore.formats.open import MODEL
from mmstore.formats.registry import ZARR, Format, detect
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


def base_for(
    new: Contents, target: Location, base: Any, *, sync: bool
) -> tuple[Contents, BaseLink]:
    """Return what `base` holds and the link to it, having seen that the delta could be loaded."""
    contents, origin = base_contents(base), locate(base)
    if len(lineage(contents)) >= MAX_DELTAS:
        raise too_deep(target.name)
    path, at = origin.address() if origin else (None, None)
    if path and os.path.isdir(path):
        from mmstore.formats.huggingface import snapshot_of

        path = snapshot_of(path)  # since the hub's cache moves on to other revisions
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
        tree = os.walk(path) if os.path.isdir(path) and detect(None, path) is ZARR else ()
        sync_files({path, *needed, *[os.path.join(at, n) for at, _, names in tree for n in names]})
    if names := (_live_in_file if origin else _moving_along)(new, contents):
        warn(
            f"{target.name}: the base is the network's own memory, as a state_dict() is, and has "
            f"no earlier values. So {listing(names, 3)} are stored whole. For a small delta, keep "
            "a copy.deepcopy of the network as the base, or a snapshot of its file"
        )
        contents = only(contents, set(contents.items).difference(names))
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


def _moving_along(new: Contents, base: Contents) -> list[str]:
    """Return the tensors of `base` that are those of `new`, if they will change with them.

    Two networks often share frozen tensors on purpose. So that takes a shared parameter that
    learns, or else a base that shares everything, and so could never differ. JAX's cannot change.
    """
    if new.table.buffers.file:  # whose places are no addresses
        return []
    ours, theirs = _addresses(new), _addresses(base)
    if not (common := set(ours.values()).intersection(theirs.values()) - {0}):
        return []
    learning = [ours.get(n) for n in _learning(new)] + [theirs.get(n) for n in _learning(base)]
    is_all = common.issuperset(ours.values()) and set(base.table.kinds) != {"jax"}
    if is_all or common.intersection(learning):
        return [name for name, address in theirs.items() if address in common]
    return []


def _live_in_file(new: Contents, base: Contents) -> list[str]:
    """Return the tensors of a file that are being written in place, through those of `new`."""
    table = base.table
    live = {
        k
        for k, b in table.unlocated().items()
        if b.tracks_writes or ((at := b.stored()) and at.unsealed)
    }
    if not live:
        return []
    views = [view for view, *_ in new.items.values() if not isinstance(view.buffer, LazyBuffer)]
    ours = Coverage([span for view in views for span in spans_of(view)])
    names = [name for name, k in zip(table.names, table.numbers, strict=True) if k in live]
    return [name for name in names if any(map(ours.count, spans_of(table[name].view)))]


def _addresses(contents: Contents) -> dict[str, int]:
    table = contents.table
    rows = zip(table.names, table.descs, places_of(table).tolist(), strict=True)
    return {name: address for name, desc, address in rows if desc.nbytes}


def _learning(contents: Contents) -> list[str]:
    """Return the parameters that require a gradient, alone or in a module."""
    table = contents.table
    names = [n for n, kind in zip(table.names, table.kinds, strict=True) if kind == "parameter"]
    pending = [contents.whole_structure()]
    while pending:
        pending += (inside := parts(node := pending.pop())).values()
        for prefix, module in parts(recipe_of(node).get("modules")).items():
            for name, learns in parts(parts(module).get("parameters")).items():
                names += references(inside.get(f"{prefix}.{name}".lstrip("."))) if learns else ()
    return names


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
