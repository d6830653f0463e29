"""The commit protocol: the order of writes and syncs that no power cut can tear."""

import errno
import os
from contextlib import suppress

from mmstore.errors import MismatchError
from mmstore.layout.ranges import PAGE, round_up
from mmstore.native import records
from mmstore.native.manifest import Manifest
from mmstore.native.records import NewRecord, encode_record
from mmstore.native.superblock import SLOTS, Link, Root
from mmstore.system.file import Directory, File

_SPARE_RECORDS = 16  # changes allowed beyond those that the whole record's size pays for


class Chain:
    """The `links` of a whole record and of the changes that follow it."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self._bytes = self._change_pages = 0

    def add(self, link: Link, *, whole: bool) -> None:
        """Add a change, or start anew with a whole record."""
        if whole:
            self.links, self._bytes, self._change_pages = [link], link.length, 0
        else:
            self.links.append(link)
            self._bytes += link.length
            self._change_pages += round_up(link.length, PAGE)

    def encode_next(
        self, change: NewRecord | None, manifest: Manifest, generation: int, name: str
    ) -> tuple[bytes, bool]:
        """Return the record of `manifest`, as `change` if it may be, and whether it is whole."""
        if change and self._can_extend(len(data := encode_record(change, name))):
            return data, False
        return encode_record(manifest.whole(generation), name), True

    def _can_extend(self, nbytes: int) -> bool:
        """Return whether the next record may be a change of `nbytes`, and need not be whole.

        A whole record is due once the changes take as much room as the last whole one, which keeps
        both the cost of a commit and the cost of opening in proportion.
        """
        budget = self.links[0].length + _SPARE_RECORDS * PAGE
        return (
            self._change_pages + round_up(nbytes, PAGE) <= budget
            and self._bytes + nbytes <= records.MAX_MANIFEST
            and len(self.links) < records.MAX_CHAIN
        )


class CommitProtocol:
    """The roots and the record chain of a file that is open for writing."""

    def __init__(self, file: File, slots: list[Root | None], root: Root, chain: list[Link]) -> None:
        self.file = file
        self.root, self.chain = root, Chain()
        for link in chain:
            self.chain.add(link, whole=link is chain[0])
        self.in_doubt = False
        self._name_is_durable = self._aligned = False
        # One that never had a name, such as a memfd, has none to lose.
        self._path = file.path if file.path and file.is_at(file.path) else None
        for offset, slot in zip(SLOTS, slots, strict=True):
            if slot != root:
                self._align(offset)

    def check(self) -> None:
        """Raise `OSError` if an earlier failure has left unknown what the disk holds."""
        if self.in_doubt:
            cause = (
                "A commit or sync failed or was cut short, so the store must be closed and reopened"
            )
            raise OSError(errno.EIO, cause, self.file.name)

    def check_name(self) -> None:
        """Raise `MismatchError` if whoever opens the file's path would not find a commit.

        A file that has only been moved takes its commits along.
        """
        file, path = self.file, self._path
        with suppress(PermissionError):  # the process has given up the right to look
            if path is None or file.is_at(path):
                return
            is_replaced = os.path.exists(path)
            if is_replaced or not ((moved := file.path_now()) and file.is_at(moved)):
                raise MismatchError(
                    f"{file.name}: the file has been {'replaced' if is_replaced else 'removed'} "
                    "since it was opened, so changes to this store do not reach that path. Open it "
                    "again; until this store is closed, mmstore.save(store, path) can copy it"
                )

    def _align(self, offset: int) -> None:
        """Make both slots hold the newest root on the disk, by writing the one that may not."""
        # A killed writer may have left the other slot unsynced, and both could then tear.
        self.sync()
        self.file.write(self.root.encode(), offset)
        # If that writer's sync failed, the other slot is right in memory only, and the disk has a
        # root whose pages are about to be reused.
        self.sync()
        self._aligned = True

    def publish(self, head: Link, end: int, *, whole: bool, features: int) -> None:
        """Make the record at `head`, which has been written with its data, the file's state.

        This leaves `in_doubt` set. The caller clears it once its own state agrees with the disk's.
        """
        root = Root(head, end, read_features=features)
        if not self._aligned:
            # The slots read alike, but an earlier writer's failed sync may have dropped the copy.
            self._align(SLOTS[1])
        # Or a power cut could leave a root that points at bytes which never arrived.
        self.sync()
        self.in_doubt = True
        self.file.write(root.encode(), SLOTS[0])
        # The commit is durable here. The other slot must not be touched before, or both could tear.
        self.file.sync()
        # The copy lets either slot rot. The next commit's first sync covers it.
        self.file.write(root.encode(), SLOTS[1])
        self.root = root
        self.chain.add(head, whole=whole)

    def sync(self) -> None:
        """Sync the file. After a failure the kernel has dropped the pages, so a retry would lie."""
        self.check()
        try:
            self.file.sync()
            if not self._name_is_durable and self.file.path:
                # Whoever made the file may not have synced its name, and commits would go with it.
                with suppress(PermissionError, FileNotFoundError):
                    Directory(os.path.dirname(self.file.path)).sync()
                self._name_is_durable = True
        except OSError:
            self.in_doubt = True
            raise
