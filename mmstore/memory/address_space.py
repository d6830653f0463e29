"""Which files this process has mapped, whoever mapped them."""

import bisect
import os
from collections.abc import Sequence
from pathlib import Path

# Memory that processes share has a name too: Python's own, or one that has been unlinked.
_SHARED_MEMORY, _UNLINKED = b"/dev/shm/psm_", b" (deleted)"


def shared_file_at(addresses: Sequence[int]) -> list[str | None]:
    """Return the path of the file that a write to each of `addresses` would change, or `None`."""
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, access, *_, path = line.split(maxsplit=5)
        is_file = path.startswith(b"/") and not path.startswith(_SHARED_MEMORY)
        if is_file and access.endswith(b"s") and not path.endswith(_UNLINKED):
            start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
            spans.append((start, stop, os.fsdecode(path)))

    def find(address: int) -> str | None:
        index = bisect.bisect(spans, address, key=lambda span: span[0])
        return spans[index - 1][2] if index and address < spans[index - 1][1] else None

    return list(map(find, addresses))
