"""Looking at a run from outside: nothing is locked or changed, and its trainer may be saving."""

import functools
import os
from contextlib import suppress
from dataclasses import dataclass

from mmstore.checkpoints.bases import damage_in
from mmstore.checkpoints.catalog import PREFIX, Catalog, Entry, parse_name
from mmstore.checkpoints.folders import Folder, LocalFolder, RemoteFolder
from mmstore.checkpoints.history import Retention
from mmstore.errors import FormatError
from mmstore.files import fsspec as urls
from mmstore.files.stream import is_url

_SCANS = 5


@dataclass(frozen=True)
class Survey:
    """What has a checkpoint's name in `folder`, newest first."""

    folder: Folder
    entries: list[Entry]

    @property
    def latest(self) -> Entry | None:
        """The checkpoint that a run resumes from, unless damage is found in it then."""
        return next((entry for entry in self.entries if entry.is_sound), None)

    @property
    def retention(self) -> Retention:
        """How the run that saved last chose its best checkpoint, if its checkpoints say."""
        info = next((entry.info for entry in self.entries if entry.info), None)
        return Retention(None, (info and info.best) or None, (info and info.mode) or "min")

    @property
    def best(self) -> Entry | None:
        """The sound checkpoint with the best metric."""
        return next(iter(self.retention.ranking(self.entries)), None)

    @functools.cached_property
    def bases(self) -> dict[str, int]:
        """The size of each base in `folder` that some entry needs, by name, oldest first."""
        sizes = {}
        for name in sorted({name for entry in self.entries if entry.info for name in entry.bases}):
            with suppress(FileNotFoundError):
                sizes[name] = self.folder.local(name).size()
        return sizes

    def has_gone(self, entry: Entry) -> bool:
        """Return whether a checkpoint has been pruned or saved anew, which is no damage."""
        now = Catalog(self.folder).look(entry.name)
        return now is None or now.unfinished or now.identity != entry.identity


def run_folder(directory: str) -> Folder | None:
    """Return the folder at a path or a URL, if anything in it has a checkpoint's name."""
    path = urls.local_path(directory) if is_url(directory) else directory
    folder: Folder
    if path is None:
        if urls.kind_of(*urls.filesystem(directory), directory) != "directory":
            return None
        folder = RemoteFolder(directory, create=False)
    elif os.path.isdir(path):
        folder = LocalFolder(path)
    else:
        return None
    return folder if any(map(parse_name, folder.listing(PREFIX))) else None


def survey(folder: Folder) -> Survey:
    """Return what is in `folder` now, with the damage that shows without reading a tensor."""
    # All that one listing names may be pruned before it is read.
    scans = (Catalog(folder).scan() for _ in range(_SCANS))
    found = Survey(folder, next(filter(None, scans), []))
    catalog, damage = Catalog(folder), functools.cache(lambda path: damage_in(path, thorough=False))
    for entry in found.entries:
        if entry.is_sound:
            entry.damage = next(filter(None, map(damage, catalog.base_paths(entry))), None)
        if entry.sharded and entry.is_sound:
            from mmstore.formats.sharded.slices import Checkpoint

            try:
                Checkpoint(folder.path(entry.name)).check_files()
            except (FormatError, FileNotFoundError) as error:
                entry.damage = str(error)
    return Survey(folder, [e for e in found.entries if not (e.damage and found.has_gone(e))])
