"""The `checkpoint-N` folders of a run: writing one whole, checking, choosing and rotating."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmstore.checkpoints.folders import discard, unless_in_use
from mmstore.checkpoints.trainer import STATE, TRAINING, native_files
from mmstore.errors import CorruptError, FormatError, warn
from mmstore.formats.open import MODEL
from mmstore.hf._models import check_intact
from mmstore.system.atomic_directory import clear_abandoned, replacing_directory
from mmstore.system.file import makedirs_synced

_NAME = re.compile(r"checkpoint-([0-9]+)")


def folder_for(run: str | Path, step: int) -> Path:
    """Return the folder of a step, by the Trainer's own rule."""
    return Path(run, f"checkpoint-{step}")


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Give an empty folder, which takes the place of `folder` once it is whole and durable."""
    earlier = set(os.listdir(folder)) if folder.is_dir() else set()
    made: list[Path] = []

    def keep_additions(old: str) -> None:
        # A callback may put its own files there in the meantime.
        for name in set(os.listdir(old)) - earlier if made else ():
            Path(old, name).replace(made[0] / name)

    makedirs_synced(str(folder.parent))
    clear_abandoned(str(folder.parent))
    with replacing_directory(str(folder), keep_additions) as new:
        made.append(Path(new))
        yield made[0]


def is_ours(folder: str | Path) -> bool:
    """Return whether the mixin wrote `folder`, and not the Trainer alone."""
    return Path(folder, TRAINING).exists() or Path(folder, MODEL).exists()


def check(folder: Path) -> None:
    """Raise `FormatError` unless one of our checkpoints has all that was saved, intact."""
    for file in native_files(folder):
        check_intact(file)


def newest_intact(run: str, needs_optimizer: bool) -> Path | None:
    """Return the checkpoint to resume from. Damaged ones after it are renamed, with a warning."""
    damaged: dict[Path, str] = {}
    for _, folder in sorted(_folders(run), reverse=True):
        try:
            if is_ours(folder):
                check(folder)
            else:
                _check_theirs(folder, needs_optimizer)
        except FormatError as error:
            damaged[folder] = str(error)
            continue
        for path, cause in damaged.items():
            # Under its own name it would count as the newest, and push good ones out.
            aside = tempfile.mkdtemp(prefix=f"damaged-{path.name}-", dir=run)
            os.rmdir(aside)  # Windows renames nothing over a directory, even an empty one
            path.rename(aside)
            warn(f"{cause}. That checkpoint is now {aside}, and the run resumes from {folder}")
        return folder
    if damaged:
        raise CorruptError("\n  ".join([f"{run} has no intact checkpoint:", *damaged.values()]))
    return None


def rotate(run: str, limit: int | None, step: int, best: str | None) -> None:
    """Delete the oldest checkpoints past `limit`, but never that of `step` or the `best`."""
    if not limit or limit < 0:
        return
    # After SIGTERM the Trainer makes the folder of a later step, and fails if it is gone.
    found = [(at, path) for at, path in _folders(run) if at <= step or (path / STATE).exists()]
    # First what a kill has left half deleted, and then what an earlier run has left ahead of us.
    found.sort(key=lambda f: ((f[1] / STATE).exists(), f[0] <= step, f[0]))
    kept = {folder_for(run, step).name, best and Path(best).name}
    spare = [folder for _, folder in found if folder.name not in kept]
    for folder in spare[: max(len(found) - limit, 0)]:
        if not folder.is_symlink():
            # Windows keeps a file that is in use. The next rotation then starts with its folder.
            with unless_in_use():
                discard(str(folder), STATE)
                shutil.rmtree(folder, ignore_errors=True)


def _folders(run: str) -> list[tuple[int, Path]]:
    named = [(_NAME.fullmatch(path.name), path) for path in Path(run).glob("checkpoint-*")]
    return [(int(match[1]), path) for match, path in named if match and path.is_dir()]


def _check_theirs(folder: Path, needs_optimizer: bool) -> None:
    # The Trainer writes its state last, and passes over a missing optimizer in silence.
    for name in (STATE, "optimizer.pt") if needs_optimizer else (STATE,):
        if not (folder / name).exists():
            raise CorruptError(f"{folder} is not a whole checkpoint: it has no {name}")
