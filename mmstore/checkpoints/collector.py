"""Removing the bases that nothing needs. The caller has the directory's lock, if it has one."""

from collections.abc import Iterable
from contextlib import suppress

from mmstore.checkpoints import bases
from mmstore.checkpoints.catalog import Catalog, Entry, parse_name, read_head
from mmstore.checkpoints.folders import Listed, LocalFolder, unless_in_use
from mmstore.errors import FormatError, UnsupportedError
from mmstore.formats import native
from mmstore.formats.registry import head_of


def collect(catalog: Catalog) -> None:
    """Remove each base that no step needs or may need, and that no other file there names."""
    if not (catalog.bases and (unneeded := _unneeded(catalog))):  # so most saves list nothing
        return
    catalog.scan()
    # Both before and after, since a signal handler may have saved a step that the scan has missed.
    folder, unneeded = catalog.folder, (unneeded & _unneeded(catalog)) - _named_by_others(catalog)
    if names := sorted([name for name in unneeded if _is_ours(catalog, name)]):
        # Or a power cut could bring back a step that was pruned or replaced, without its base.
        folder.sync([entry.name for entry in catalog.entries.values() if entry.ranks])
        for name in names:
            with unless_in_use():
                folder.remove(name)
                catalog.bases.pop(name, None)


def _unneeded(catalog: Catalog) -> set[str]:
    entries = list(catalog.entries.values())
    names = catalog.bases.keys() - {name for entry in entries for name in entry.bases}
    if not isinstance(catalog.folder, LocalFolder):
        names &= catalog.familiar  # with no lock, any other may be of a save in flight
    # What cannot be read may be mended, and ranks may be making a directory of one's file.
    unknown = max([e.step for e in entries if _is_unread(e) or e.unfinished], default=-1)
    return {name for name in names if (bases.first_step(name) or 0) > unknown}


def _is_unread(entry: Entry) -> bool:
    return bool(entry.damage) and not (entry.info or entry.bases or entry.listed.is_link)


def _named_by_others(catalog: Catalog) -> set[str]:
    """Return the bases of files under other names, such as a step that was copied to best.mms."""
    found: set[str] = set()
    for name, listed in catalog.folder.listing("").items():
        if parse_name(name) is None and name not in catalog.bases:
            found.update(_bases_of(catalog, name, listed))
    return found


def _bases_of(catalog: Catalog, name: str, listed: Listed) -> Iterable[str]:
    if listed.version is None:  # a link that leads nowhere
        return ()
    entry = Entry(name, -1, listed.is_directory, listed)
    with suppress(FormatError, UnsupportedError, FileNotFoundError, PermissionError):
        catalog.inspect(entry)
    return entry.bases


def _is_ours(catalog: Catalog, name: str) -> bool:
    """Return whether this is a base that was written here, or what damage has left of one."""
    listed = catalog.bases.get(name)
    if listed is None or listed.is_link or listed.is_directory:
        return False
    entry = Entry(name, -1, False, listed)
    with suppress(UnsupportedError, FileNotFoundError):
        local = catalog.folder.local(name)
        try:
            return read_head(entry, local).attrs.get(bases.ATTRIBUTE) == name
        except FormatError:
            return entry.wreck or native.matches(head_of(local))
    return False
