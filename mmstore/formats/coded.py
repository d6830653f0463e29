"""A compressed file or a delta as a `Source`. It is read-only, and decoded as it is used."""

from collections.abc import Callable

from mmstore.contents.table import Contents
from mmstore.copy.decode import CodedBuffer
from mmstore.errors import MissingBaseError, UnknownNameError
from mmstore.files.local import LocalFile
from mmstore.formats.links import LinkedBase, Trail, against, place_of
from mmstore.formats.registry import NATIVE
from mmstore.formats.source import ForeignSource
from mmstore.native.coded import coded_contents
from mmstore.native.manifest import read_manifest
from mmstore.native.reader import has_later_file, not_writable, read_root
from mmstore.native.records import BaseLink
from mmstore.native.verify import VerifyReport
from mmstore.native.writer import Writer


class CodedSource(ForeignSource):
    """A coded file that was found at the absolute `path`. `open` is as for a `Trail`.

    `link` is what it records of its base, if it needs one.
    """

    def __init__(
        self,
        local: LocalFile,
        at: str | None,
        path: str | None,
        open: Callable[[str, str | None], Contents],
    ) -> None:
        if at is not None:
            raise UnknownNameError(f"{local.name} has no snapshot {at!r}; it has none")
        root = read_root(local)
        manifest, chain = read_manifest(local, root.head, root.end)
        manifest.checked_ranges(chain, root.end)
        place = path or place_of(local)
        base = LinkedBase(Trail(local.name, manifest.base or BaseLink(), place, open))
        contents = coded_contents(local, manifest, base, local.mode)
        super().__init__(NATIVE, contents, local.mode, file=local, end=root.end)
        self.link = manifest.base

    def take_base(self, path: str | None, get: Callable[[], Contents]) -> None:
        """Read from the base that a caller has passed. See `against`."""
        self._contents = against(self._contents, path, get)

    def verify(self) -> VerifyReport:
        """Check the base too. One that was a network in memory is listed, if it is not at hand."""
        try:
            return super().verify()
        except MissingBaseError as error:
            if error.is_file:
                raise
            cause = str(error)
        buffers = {name: item.view.buffer for name, item in self._contents.items.items()}
        extents = {name: b.extent for name, b in buffers.items() if isinstance(b, CodedBuffer)}
        damaged = [name for name, extent in extents.items() if not extent.check(base=False)]
        return VerifyReport(damaged, [], {name: cause for name, e in extents.items() if e.origin})

    def writer(self) -> Writer:
        raise not_writable(self.name)

    def has_later_saves(self) -> bool:
        assert self.file
        return has_later_file(self.file, self.end)
