"""TensorFlow checkpoints: `PREFIX.index`, a sorted table, and the data files it points into."""

import errno
import glob

from mmstore.contents.table import Contents
from mmstore.errors import FormatError
from mmstore.formats.tensorflow.paths import INDEX, find_index, prefix_of
from mmstore.system.base import os_error


def matches_path(path: str) -> bool:
    """Return whether `path` is a checkpoint's prefix, one of its files, or its directory."""
    try:
        return find_index(path) is not None
    except FormatError:
        return True  # `read_path` says what is wrong with it
    except (OSError, ValueError):
        return False


def read_path(path: str, mode: str) -> Contents:
    """Return the tensors under their keys, with string tensors as values beside them."""
    from mmstore.formats.tensorflow.reader import read_bundle

    if (index := find_index(path)) is None:
        raise os_error(errno.ENOENT, path)
    return read_bundle(index, mode)


def files_at(path: str) -> list[str]:
    """Return the index and the data files that `write_path` would replace."""
    prefix = prefix_of(path)
    return [prefix + INDEX, *glob.glob(f"{glob.escape(prefix)}.data-*-of-*")]


def write_path(contents: Contents, path: str, *, sync: bool) -> None:
    """Write a bundle. `path` is its prefix, or the name of one of its files."""
    from mmstore.formats.tensorflow.writer import Writer, check_prefix, replace_bundle

    prefix = prefix_of(path)
    if path != prefix + INDEX:
        check_prefix(prefix)
    replace_bundle(prefix, Writer(contents, prefix), sync=sync)
