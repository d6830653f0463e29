"""States, damage and a disk that can be held up, for the tests of checkpoints."""

import fsspec
import numpy as np

import mmstore as mm


def state_at(step):
    return {"w": np.full(5000, step, "float32"), "step": step}


def filled(directory, steps, **options):
    """Return a `Checkpoints` that has saved `steps`: a list, or a dict that gives their losses."""
    checkpoints = mm.Checkpoints(directory, **options)
    if checkpoints.steps:  # the oldest, which leaves the newer ones unverified
        checkpoints.load(checkpoints.steps[0])
    for step in steps:
        metrics = {"loss": steps[step]} if isinstance(steps, dict) else None
        checkpoints.save(step, state_at(step), metrics=metrics)
    return checkpoints


def resumed(checkpoints, step=None):
    """Return the step that `restore` gives, having checked the values."""
    target = state_at(-1)
    found = checkpoints.restore(target, step)
    assert (
        target["step"] == (-1 if found is None else found) == target["w"].min() == target["w"].max()
    )
    return found


def file_of(directory, step):
    return f"{directory}/step-{step:012}.mms"


def names_in(directory):
    fs, path = fsspec.url_to_fs(str(directory))
    return sorted(name.rpartition("/")[2] for name in fs.ls(path, detail=False))


def steps_in(directory):
    return [int(name[5:17]) for name in names_in(directory) if name.endswith(".mms")]


def get(file):
    fs, path = fsspec.url_to_fs(file)
    return fs.cat_file(path)


def put(file, data):
    fs, path = fsspec.url_to_fs(file)
    fs.pipe_file(path, data)


def _flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "rotted-data": lambda data: _flipped(data, 20_000),
    "rotted-checksums": lambda data: _flipped(data, len(data) - 5),
    "truncated": lambda data: data[:20_000],
    "rotted-manifest": lambda data: _flipped(data, 8300),
    "zeroed": lambda data: bytes(len(data)),
    "empty": lambda data: b"",
}


def damage(directory, step, kind="rotted-data"):
    file = file_of(directory, step)
    put(file, DAMAGE[kind](get(file)))
