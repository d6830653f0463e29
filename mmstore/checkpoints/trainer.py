"""What shows that a folder of `mmstore.hf.TrainerMixin` is whole. It needs no framework."""

import hashlib
import os
import re
from pathlib import Path

import xxhash

from mmstore.api.store import open as open_store
from mmstore.errors import CorruptError
from mmstore.formats.open import MODEL

TRAINING = "training.mms"  # the optimizer, the scheduler, the generators and `checksums`
STATE = "trainer_state.json"
PLACEHOLDERS = ("optimizer.pt", "scheduler.pt")  # beside an adapter, to stop the plain Trainer
# The files besides ours from which a run resumes.
_PATTERNS = (STATE, "**/adapter_model.*")


def is_checkpoint(folder: Path) -> bool:
    """Return whether `folder` is the mixin's, and not just a model or a user's `training.mms`."""
    training, state, model = [os.path.isfile(folder / name) for name in (TRAINING, STATE, MODEL)]
    if re.fullmatch("checkpoint-[0-9]+", os.path.basename(os.path.abspath(folder))):
        return training or (model and state)  # it may have lost a part
    return training and state


def checksums(folder: Path) -> dict[str, str]:
    """Return the checksum of each file from which a run resumes, and which has none inside."""
    files = [file for pattern in _PATTERNS for file in sorted(folder.glob(pattern))]
    return {file.relative_to(folder).as_posix(): _checksum(file) for file in files}


def native_files(folder: Path) -> list[Path]:
    """Return the weights and the training state, having checked the files that `checksums` has.

    Raises `CorruptError` if one of those has changed, or if any part is missing.
    """
    with open_store(_present(folder / TRAINING)) as store:
        saved, weights = store.attrs.get("checksums"), store.attrs.get("weights")
    if not (isinstance(saved, dict) and isinstance(weights, str)):
        raise CorruptError(f"{folder / TRAINING} does not list the parts of a checkpoint")
    now = checksums(folder)
    for name, checksum in saved.items():
        if now.get(name) != checksum:
            file = _present(folder / str(name))
            raise CorruptError(f"{file} has been changed or damaged since it was saved")
    return [_present(folder / Path(weights).name), folder / TRAINING]


def _present(file: Path) -> Path:
    if not file.is_file():
        raise CorruptError(f"{file}, a part of the checkpoint, is missing")
    return file


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()
