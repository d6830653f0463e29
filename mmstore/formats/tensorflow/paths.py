"""Finding a bundle's prefix from any of the names that people use for it."""

import os
import re
import sys

from mmstore.errors import FormatError, listing
from mmstore.files.local import read_bytes
from mmstore.formats.tensorflow.bundle import MAGIC
from mmstore.system.file import File
from mmstore.system.names import stays_inside

INDEX = ".index"
DATA = re.compile(r"\.data-\d{5,}-of-\d{5,}\Z")

_STATE = "checkpoint"  # the text file that names a directory's newest prefix
_STATE_HEAD = 64 << 10
_NEWEST = re.compile(
    rb"""^(?:\xef\xbb\xbf)?\s*model_checkpoint_path\s*:\s*(["'])((?:\\.|[^\\\n])*?)\1""",
    re.MULTILINE,
)
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_SAVED_MODEL = os.path.join("variables", "variables")


def data_path(prefix: str, shard: int, shards: int) -> str:
    """Return the path of one of a bundle's data files."""
    return f"{prefix}.data-{shard:05}-of-{shards:05}"


def prefix_of(path: str) -> str:
    """Return the prefix of a bundle, given that or the name of one of its files."""
    return path.removesuffix(INDEX) if path.endswith(INDEX) else DATA.sub("", path)


def find_index(path: str) -> str | None:
    """Return the table that `path` stands for, or `None` if it has no sign of being a checkpoint.

    Raises `FormatError` if it has, but does not lead to exactly one.
    """
    if os.path.isdir(path):
        return _in_directory(path)
    if not os.path.exists(path):
        # Other programs have files of that name too, and beside one the path is just missing.
        index = path + INDEX
        is_ours = os.path.isfile(index) and (os.path.getsize(index) < 2 or is_table(index))
        return index if is_ours else None
    if not os.path.isfile(path):
        return None
    if shard := DATA.search(path):
        if not os.path.isfile(index := path[: shard.start()] + INDEX):
            raise FormatError(
                f"{path} is a TensorFlow data file, which cannot be read without its index. "
                f"Put {os.path.basename(index)} beside it"
            )
        return index
    if is_table(path):
        return path
    folder, name = os.path.split(path)
    if name == _STATE:
        return _newest(folder)
    if name.endswith(".meta"):  # the graph that a Saver writes beside a bundle
        index = path.removesuffix(".meta") + INDEX
    else:
        index = os.path.join(folder, _SAVED_MODEL + INDEX) if name == "saved_model.pb" else ""
    return index if os.path.isfile(index) else None


def is_table(path: str) -> bool:
    """Return whether the file at `path` is an index, or what is left of one."""
    file = File.open(path, os.O_RDONLY)
    size = file.size()
    if size >= len(MAGIC) and read_bytes(file, size - len(MAGIC), len(MAGIC)) == MAGIC:
        return True
    # One that is cut short still starts with the empty key.
    return path.endswith(INDEX) and size > 1 and read_bytes(file, 0, 2) == b"\0\0"


def _in_directory(folder: str) -> str | None:
    if index := _newest(folder):
        return index
    if os.path.isfile(index := os.path.join(folder, _SAVED_MODEL + INDEX)):
        return index
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(INDEX)]
    found = sorted(path for path in paths if os.path.isfile(path) and is_table(path))
    if len(found) > 1:
        names = [os.path.basename(path).removesuffix(INDEX) for path in found]
        raise FormatError(
            f"{folder} has the TensorFlow checkpoints {listing(names)}, and no file "
            f"{_STATE!r} that says which is the newest. Add one of those names to the path"
        )
    return found[0] if found else None


def _newest(folder: str) -> str | None:
    """Return the table that a directory's state file names, if it has one."""
    if not os.path.isfile(state := os.path.join(folder, _STATE)):
        return None
    file = File.open(state, os.O_RDONLY)
    if not (line := _NEWEST.search(read_bytes(file, 0, min(file.size(), _STATE_HEAD)))):
        return None
    named = _ESCAPE.sub(_unescaped, line[2]).decode(sys.getfilesystemencoding(), "surrogateescape")
    # It is often an absolute path, from before the directory was moved or copied. So only its
    # last parts count, which also keeps a file from sending us anywhere outside the directory.
    parts = re.split(r"[/\\]", named)
    tails = [parts[start:] for start in range(max(0, len(parts) - 8), len(parts))]
    for tail in (tail for tail in tails if tail[0] and stays_inside("/".join(tail))):
        prefix = os.path.join(folder, *tail)
        if os.path.isfile(prefix + INDEX):
            return prefix + INDEX
        if os.path.isfile(prefix) and is_table(prefix):
            return prefix
    raise FormatError(
        f"{state} names the TensorFlow checkpoint {named[-500:]!r}, which is not in that "
        "directory. Pass the path of the checkpoint's .index file"
    )


def _unescaped(escape: re.Match[bytes]) -> bytes:
    text = escape[1]
    controls = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
    return bytes([int(text, 8)]) if len(text) == 3 else controls.get(text, text)
