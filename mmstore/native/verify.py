"""Checking every byte of a native file against its checksums."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mmstore import progress
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import RefusedBuffer
from mmstore.copy.read import read_blocks
from mmstore.errors import FormatError, UnknownNameError
from mmstore.files.local import LocalFile
from mmstore.native.reader import Reader

_STRETCH = 256 << 20  # bytes between two reports of progress; a multiple of every usual block


@dataclass(frozen=True)
class VerifyReport:
    """What `Store.verify` found. It is true if nothing is damaged.

    Attributes:
        damaged: The tensors that fail their checksums. One of a snapshot is `name@label`, and a
            snapshot's own manifest is `@label`.
        unsealed: The tensors that have no checksum, such as those being written in place.
        unreadable: The cause for each entry that is only listed, such as one of an unknown dtype.

    >>> import mmstore as mm, numpy as np
    >>> with mm.open("net.mms", "w") as store:
    ...     store["weight"] = np.ones(2)
    ...     store["weight"][0] = 5
    ...     store.verify()
    VerifyReport(damaged=[], unsealed=['weight'], unreadable={})
    """

    damaged: list[str]
    unsealed: list[str]
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.damaged

    def __bool__(self) -> bool:
        return self.ok


def failing(ranges: Iterable[tuple[Buffer, int, int]]) -> set[Buffer]:
    """Return the buffers whose ranges fail the checksums of their blocks, and report progress."""
    failed: set[Buffer] = set()
    batch, size = [], 0
    for buffer, first, last in ranges:
        for start in range(first, last, _STRETCH):
            batch.append((buffer, start, stop := min(start + _STRETCH, last)))
            size += stop - start
            if size >= _STRETCH:
                failed |= read_blocks(batch, {}, verify=True)
                progress.advance(size)
                batch, size = [], 0
    failed |= read_blocks(batch, {}, verify=True)
    progress.advance(size)
    return failed


def verify(local: LocalFile, at: str | None) -> VerifyReport:
    """Check the file as it is now: snapshot `at`, or else the tensors and every snapshot.

    A snapshot's damage is listed as `name@label`, or as `@label` if it is in the manifest.
    """
    report = VerifyReport([], [])
    verdicts: dict[object, list[str] | None] = {}

    def check(reader: Reader, suffix: str) -> None:
        manifest, items = reader.manifest, reader.contents().items
        buffers = {key: reader.buffer(key) for key in [manifest.tensors[n].extent for n in items]}
        known = {key: (manifest.extents[key], manifest.checksums.get(key)) for key in buffers}
        new = {key: buffer for key, buffer in buffers.items() if known[key] not in verdicts}
        progress.begin(
            f"Verifying{' a snapshot' * bool(suffix)}", sum(m.nbytes for m in new.values())
        )
        failed = failing([(m, 0, m.nbytes) for m in new.values()])
        for key, buffer in new.items():
            unsealed = key not in manifest.checksums or (buffer in failed and buffer.is_stale())
            damaged = report.damaged if buffer in failed else None
            verdicts[known[key]] = report.unsealed if unsealed else damaged
        for name, item in items.items():
            if isinstance(item.view.buffer, RefusedBuffer):
                report.unreadable[name + suffix] = item.view.buffer.cause
            if (names := verdicts[known[manifest.tensors[name].extent]]) is not None:
                names.append(name + suffix)

    current = Reader(local, at)
    check(current, "")
    for label in current.snapshots() if at is None else ():
        try:
            check(Reader(local, label), f"@{label}")
        except UnknownNameError:
            pass  # dropped meanwhile
        except FormatError:
            report.damaged.append(f"@{label}")
    return report
