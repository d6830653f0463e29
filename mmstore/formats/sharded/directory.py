"""Changing a checkpoint's directory. It is the index that makes a checkpoint exist."""

import errno
import os
import re
import secrets
from collections.abc import Container, Mapping
from contextlib import suppress

from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node
from mmstore.copy.aliasing import to_storages
from mmstore.copy.read import fetch
from mmstore.errors import MismatchError
from mmstore.formats.sharded.index import INDEX, Index, RankFile, encode_index, file_name
from mmstore.native.one_pass import write_one_pass
from mmstore.system.atomic_file import AtomicFile, sweep_temporaries
from mmstore.system.file import Directory, File, makedirs_synced, naming

_RANK_FILE = re.compile(r"rank-[0-9]{5,}-[0-9a-f]{16}\.mms")


def write_rank(directory: str, rank: int, slices: Mapping[str, Item]) -> RankFile:
    """Write a rank's slices durably, under a new name that no index refers to yet."""
    token = secrets.token_hex(8)
    name = file_name(rank, token)
    path = os.path.join(directory, name)
    # With its name inside, a file cannot be mistaken for that of another rank or another save.
    attrs: dict[str, Node] = {"file": name}
    contents = Contents(dict(slices), attrs=attrs, name=path)
    fetch(contents)  # or damage in a mapped source would get a new checksum
    makedirs_synced(directory)
    with naming(path):
        folder = Directory(directory)
        file = File(folder.create(name), path, path)
    try:
        write_one_pass(file, contents, to_storages(contents.items), direct=True)
        file.sync()
        folder.sync()
        return RankFile(token, file.size())
    except BaseException:
        discard(directory, rank, token)
        raise
    finally:
        file.close()


def discard(directory: str, rank: int, token: str) -> None:
    """Remove the file of a save that will not be committed."""
    with suppress(OSError):  # the next commit sweeps it
        Directory(directory).remove(file_name(rank, token))


def commit(directory: str, index: Index) -> None:
    """Put `index` in place durably, and only then remove the files that it does not name."""
    names = {file_name(rank, file.token) for rank, file in enumerate(index.files)}
    if unseen := sorted(n for n in names if not os.path.exists(os.path.join(directory, n))):
        raise MismatchError(
            f"{directory}: the coordinator cannot see {unseen[0]}, so nothing was committed. Give "
            "all ranks the same path on a file system that they share, for one save at a time"
        )
    data = encode_index(index, directory)
    with AtomicFile(os.path.join(directory, INDEX)) as replacement:
        replacement.file.write(data, 0)
        replacement.publish()
    with suppress(OSError):  # the checkpoint is whole, and the next commit tries again
        _sweep(Directory(directory), names)


def remove(directory: str) -> None:
    """Remove a checkpoint, committed or not, and its directory unless that holds other files."""
    try:
        folder = Directory(directory)
    except FileNotFoundError:
        return
    with suppress(FileNotFoundError):
        folder.remove(INDEX)
    folder.sync()  # or a power cut could bring back an index whose files are gone
    _sweep(folder, ())
    sweep_temporaries(directory)
    try:
        os.rmdir(directory)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
            raise


def _sweep(folder: Directory, kept: Container[str]) -> None:
    for name in os.listdir(folder.path):
        if _RANK_FILE.fullmatch(name) and name not in kept:
            with suppress(FileNotFoundError):
                folder.remove(name)
