"""Which checkpoint to resume from, and what to say of those that are passed over."""

import errno
from collections.abc import Mapping, Sequence

from mmstore.checkpoints.catalog import Catalog, Entry
from mmstore.errors import CorruptError, warn


def choose(
    catalog: Catalog, step: int | None, failures: Mapping[str, str]
) -> tuple[Entry | None, Sequence[Entry]]:
    """Return the next checkpoint to try and all that there are, or raise if none is left."""
    entries = [entry for entry in catalog.scan() if entry.mark or entry.damage]
    for entry in entries:
        entry.damage = failures.get(entry.name, entry.damage)
    wanted = [entry for entry in entries if step in (None, entry.step)]
    if sound := next((entry for entry in wanted if entry.is_sound), None):
        return sound, entries
    if wanted:
        what = "every checkpoint is" if step is None else f"step {step} is"
        causes = "".join(f"\n  {entry.damage}" for entry in wanted[:20])
        raise CorruptError(
            f"{catalog.folder.name}: {what} damaged. Copy the files again, or move them away "
            f"to start afresh:{causes}"
        )
    if step is not None:
        there = ", ".join(str(entry.step) for entry in entries[:20] if entry.is_sound) or "none"
        cause = f"Step {step} has no checkpoint; the newest are {there}"
        raise FileNotFoundError(errno.ENOENT, cause, catalog.folder.name)
    return None, entries


def accept(catalog: Catalog, name: str, step: int | None) -> None:
    """Note that `name` has been read, and warn of the newer ones that could not be."""
    entries = catalog.scan()
    if read := next((entry for entry in entries if entry.name == name), None):
        read.verified = True
        for newer in entries[: entries.index(read)] if step is None else []:
            if newer.damage:
                warn(f"step {newer.step} is damaged, so step {read.step} is used: {newer.damage}")
