"""The files of a checkpoint's ranks, of which only a few are open at a time."""

import functools
import os
from collections.abc import Sequence

from mmstore.buffers.base import Stored, View
from mmstore.buffers.mapped import FileBuffer
from mmstore.errors import CorruptError
from mmstore.files.local import LocalFile
from mmstore.formats.sharded.index import RankFile, file_name
from mmstore.native.manifest import Manifest, read_manifest, split_sums
from mmstore.native.reader import read_root
from mmstore.system.file import File, cut_short

OPEN_FILES = 16  # there may be more ranks than a process has descriptors


class RankFiles:
    """Nothing changes these files once they are written, so reading them takes no locks."""

    def __init__(self, directory: str, files: Sequence[RankFile]) -> None:
        self._files = files
        self._manifests: dict[int, Manifest] = {}
        opener = functools.partial(_open, os.path.abspath(directory), files)
        self.local = functools.lru_cache(OPEN_FILES)(opener)

    def view(self, rank: int, name: str) -> View | None:
        """Return a slice over a memory of its own, or `None` if the file of `rank` lacks it."""
        local = self.local(rank)
        manifest = self._manifests.get(rank) or self._read_manifest(rank, local)
        if name not in manifest.tensors:
            return None
        return manifest.item(name, functools.partial(_Extent, local, manifest)).view

    def _read_manifest(self, rank: int, local: LocalFile) -> Manifest:
        root = read_root(local)
        manifest, chain = read_manifest(local, root.head, root.end)
        manifest.checked_ranges(chain, root.end)
        is_sealed = manifest.checksums.keys() >= manifest.extents.keys()
        if manifest.attrs.get("file") != file_name(rank, self._files[rank].token) or not is_sealed:
            raise CorruptError(
                f"{local.name} is not the file that was saved under this name. "
                "Copy the checkpoint again, or use an earlier one"
            )
        self._manifests[rank] = manifest
        return manifest


class _Extent(FileBuffer):
    __slots__ = ("_checks",)

    def __init__(self, local: LocalFile, manifest: Manifest, key: int) -> None:
        extent = manifest.extents[key]
        super().__init__(local, extent.start, extent.length)
        sums = split_sums(manifest.sums(key) or "")
        self._checks = Stored(local, extent.start, sums, manifest.block)

    def stored(self) -> Stored:
        return self._checks


def _open(directory: str, files: Sequence[RankFile], rank: int) -> LocalFile:
    path = os.path.join(directory, file_name(rank, files[rank].token))
    try:
        local = LocalFile(File.open(path, os.O_RDONLY))
    except FileNotFoundError:
        raise CorruptError(
            f"{path} is missing: the checkpoint was copied in part, or has been replaced or "
            "removed since it was opened. Copy it again, or open it again"
        ) from None
    if local.size() < files[rank].nbytes:
        raise cut_short(path, local.size(), files[rank].nbytes)
    return local
