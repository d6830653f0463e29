"""Replacing a bundle's two files so that at every moment the prefix is the old bundle or the new.

Only the index can change in one step, and the old one needs its data until then. But a data file's
name holds the number of files that the index states. So the new data first takes a name with a
number that is not in use, under an index that states that number, and then moves to the usual one.
"""

import errno
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from mmstore.errors import UnsupportedError
from mmstore.formats.tensorflow.paths import DATA, INDEX, data_path, is_table
from mmstore.formats.tensorflow.writer import Writer
from mmstore.system.atomic_file import NO_LINKS, AtomicFile, inherit_permissions, lock_path
from mmstore.system.file import Directory, File, naming
from mmstore.system.locks import NO_LOCKS


def replace_bundle(prefix: str, writer: Writer, *, sync: bool) -> None:
    """Write `prefix.index` and its data file, and remove the data files of the old bundle."""
    if os.path.islink(prefix + INDEX):
        raise UnsupportedError(
            f"{prefix}{INDEX} is a symbolic link, and writing through it would part the index from "
            "its data. Save to the prefix that it points to, or remove it"
        )
    folder, stem = os.path.split(prefix)
    usual = data_path(stem, 0, 1)
    with naming(prefix), _turn(os.path.join(folder, f".{stem}.lock")), ExitStack() as stack:
        directory = Directory(folder or os.curdir)
        old = [
            n for n in os.listdir(directory.path) if n.startswith(stem) and DATA.match(n, len(stem))
        ]
        shards = next(n for n in itertools.count(1) if data_path(stem, 0, n) not in old)
        first = data_path(stem, 0, shards)
        data = stack.enter_context(AtomicFile(data_path(prefix, 0, shards)))
        for name in old[:1]:  # a private checkpoint stays private
            inherit_permissions(data.file.fd, os.path.join(folder, name))
        writer.write_data(data.file)
        # All is written before any name changes, so that a full disk changes nothing.
        indexes = {}
        for count in {shards, 1}:
            indexes[count] = stack.enter_context(AtomicFile(prefix + INDEX, locked=True))
            indexes[count].file.write(writer.index(count), 0)
        data.publish(sync=sync)
        indexes[shards].publish(sync=sync)
        for name in old:
            directory.remove(name)
        if shards > 1 and _link(directory, first, usual):
            if sync:
                directory.sync()  # or a power cut could keep the index and lose that name
            indexes[1].publish(sync=sync)
            directory.remove(first)


def check_prefix(prefix: str) -> None:
    """Refuse a prefix that would not find the bundle, or whose index is some other file."""
    if os.path.isdir(prefix) or not os.path.basename(prefix):
        cause = "A TensorFlow checkpoint is named by a prefix, such as DIRECTORY/model"
        raise IsADirectoryError(errno.EISDIR, cause, prefix)
    if os.path.exists(prefix):
        raise UnsupportedError(
            f"{prefix} is a file, which would be read in place of a TensorFlow checkpoint with "
            "that prefix. Remove it, or choose another prefix"
        )
    is_there = os.path.isfile(index := prefix + INDEX) and not os.path.islink(index)
    if is_there and os.path.getsize(index) and not is_table(index):
        cause = "Not replacing a file that is not TensorFlow's. Choose another prefix, or remove it"
        raise FileExistsError(errno.EEXIST, cause, index)


@contextmanager
def _turn(path: str) -> Iterator[None]:
    """Wait for other saves to this prefix, which could mix one's index with another's data."""
    lock = None
    while lock is None:
        File.open(path, os.O_CREAT | os.O_RDWR).close()
        try:
            lock = lock_path(path, brief=True)[1]
        except FileNotFoundError:  # the save before this one has just ended
            continue
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            break
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)
        if lock:
            lock.release()


def _link(directory: Directory, old: str, new: str) -> bool:
    """Give a file a second name. Where files cannot have two, the bundle is whole as it is."""
    try:
        directory.link(old, new)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return False
    return True
