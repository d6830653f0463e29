"""The files of a sharded checkpoint's ranks, and the bases beside it that they may need."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from mmstore.buffers.base import Stored, View
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents, Item
from mmstore.copy.base import Base
from mmstore.errors import CorruptError, Error
from mmstore.files.local import LocalFile
from mmstore.formats.sharded.index import RankFile, file_name
from mmstore.native.coded import coded_contents
from mmstore.native.manifest import Manifest, read_manifest, split_sums
from mmstore.native.reader import read_root
from mmstore.system.file import File, cut_short

OPEN_FILES = 16  # and as many bases; there may be more ranks than a process has descriptors
_AGAIN = "Copy the checkpoint again, or use an earlier one"


class RankFiles:
    """Nothing changes these files once they are written, so reading them takes no locks."""

    def __init__(self, directory: str, files: Sequence[RankFile]) -> None:
        self._files = files
        self._manifests: dict[int, Manifest] = {}
        self._bases: dict[int, Manifest] = {}
        cached = functools.lru_cache(OPEN_FILES)
        self.local = cached(functools.partial(_open_rank, os.path.abspath(directory), files))
        home = os.path.dirname(os.path.realpath(directory))
        self._base = cached(functools.partial(_open_base, home, files))

    def check(self, rank: int) -> None:
        """Raise `CorruptError` if the file of `rank` or its base is missing or cut short."""
        self.local(rank)
        if self._files[rank].base:
            read_root(self._base(rank))

    def view(self, rank: int, name: str) -> View | None:
        """Return a slice over a buffer of its own, or `None` if the file of `rank` lacks it."""
        local = self.local(rank)
        if (manifest := self._manifests.get(rank)) is None:
            manifest = _read(local, "file", file_name(rank, self._files[rank].token))
            if not manifest.checksums.keys() >= manifest.extents.keys():
                raise _not_as_saved(local)
            self._manifests[rank] = manifest
        return _view(local, manifest, name, functools.partial(self._base_of, rank, local))

    def _base_of(self, rank: int, delta: LocalFile) -> Base:
        if (name := self._files[rank].base) is None:
            raise _not_as_saved(delta)
        local = self._base(rank)
        if rank not in self._bases:
            self._bases[rank] = _read(local, "mmstore.base", name)
        return _RankBase(delta.name, local, self._bases[rank])


class _RankBase(Base):
    """A base in `local`. The index has named it, so one that does not fit is damaged."""

    def __init__(self, name: str, local: LocalFile, manifest: Manifest) -> None:
        def no_base() -> Base:
            raise _not_as_saved(local)

        def contents() -> Contents:
            views = {name: view(name) for name in manifest.tensors}
            return Contents({k: Item(v) for k, v in views.items() if v}, name=local.name)

        super().__init__(name, contents)
        self._view = view = functools.partial(_view, local, manifest, base=no_base)
        self._path = local.name

    def view(self, tensor: str, source: str) -> View | None:
        return self._view(source)

    def wrong(self, cause: str) -> Error:
        return CorruptError(
            f"{self._path} has changed since {self.name} was saved: {cause}. {_AGAIN}"
        )


class _Extent(FileBuffer):
    __slots__ = ("_checks",)

    def __init__(self, local: LocalFile, manifest: Manifest, key: int) -> None:
        extent = manifest.extents[key]
        super().__init__(local, extent.start, extent.length)
        sums = split_sums(manifest.sums(key) or "")
        self._checks = Stored(local, extent.start, sums, manifest.block)

    def stored(self) -> Stored:
        return self._checks


def _view(local: LocalFile, manifest: Manifest, name: str, base: Callable[[], Base]) -> View | None:
    if name not in manifest.tensors:
        return None
    if not manifest.coded:
        return manifest.item(name, functools.partial(_Extent, local, manifest)).view
    # Just this tensor, since a file's descriptor is not kept, and so neither are its buffers.
    key = manifest.tensors[name].extent
    coded = {key: manifest.coded[key]} if key in manifest.coded else {}
    names = [name, *[coding.tensor for coding in coded.values() if coding.tensor is not None]]
    part = dataclasses.replace(
        manifest,
        tensors={each: manifest.tensors[each] for each in names if each in manifest.tensors},
        extents={key: manifest.extents[key]} if key in manifest.extents else {},
        coded=coded,
    )
    needed = base() if len(names) > 1 else Base(local.name, lambda: Contents({}))
    return coded_contents(local, part, needed).items[name].view


def _read(local: LocalFile, attribute: str, name: str) -> Manifest:
    """Return the manifest of a file, which must have its own `name` in an `attribute`."""
    root = read_root(local)
    manifest, chain = read_manifest(local, root.head, root.end)
    manifest.checked_ranges(chain, root.end)
    if manifest.attrs.get(attribute) != name:
        raise _not_as_saved(local)
    return manifest


def _not_as_saved(local: LocalFile) -> CorruptError:
    return CorruptError(f"{local.name} is not the file that was saved under this name. {_AGAIN}")


def _open_rank(directory: str, files: Sequence[RankFile], rank: int) -> LocalFile:
    local = _open(path := os.path.join(directory, file_name(rank, files[rank].token)))
    if local.size() < files[rank].nbytes:
        raise cut_short(path, local.size(), files[rank].nbytes)
    return local


def _open_base(home: str, files: Sequence[RankFile], rank: int) -> LocalFile:
    return _open(os.path.join(home, files[rank].base or ""))


def _open(path: str) -> LocalFile:
    try:
        return LocalFile(File.open(path, os.O_RDONLY))
    except FileNotFoundError:
        raise CorruptError(
            f"{path} is missing: the checkpoint was copied in part, or has been replaced or "
            "removed since it was opened. Copy it again, or open it again"
        ) from None
