"""The index, which says which rank's file has each slice. Committing it makes a checkpoint."""

import collections
import errno
import itertools
import math
import os
import re
import secrets
import struct
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple, TypeAlias

import msgspec
import xxhash

from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node
from mmstore.copy.read import fetch
from mmstore.errors import CorruptError, FormatError, MismatchError, UnsupportedError
from mmstore.files.local import read_bytes
from mmstore.native.coded import write_coded
from mmstore.native.one_pass import write_one_pass
from mmstore.native.records import MAX_MANIFEST, BaseLink, Size, check_size
from mmstore.system.atomic_file import AtomicFile, sweep_temporaries
from mmstore.system.file import Directory, File, makedirs_synced, naming
from mmstore.system.names import remove_unless_busy

INDEX = "index.mmsi"

_MAGIC = b"\x89MMI\r\n\x1a\n"
_PLAIN, _CODED = 1, 2  # versions. The second is written only if some rank's file is coded
_HEADER = struct.Struct("<8s8sI")  # the magic, the checksum of all that follows it, the version
_CHECKED_FROM = 16
_MAX_CUT_AXES = 8  # checking a tiling takes a step for each corner of each slice

Shape: TypeAlias = tuple[Size, ...]
_RANK_FILE = re.compile(r"rank-[0-9]{5,}-[0-9a-f]{16}\.mms")
_BaseName: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"^base-[0-9]{12}-[0-9a-f]{16}\.mms\Z")]


class Box(NamedTuple):
    """The elements of a tensor from `start` on that make up `shape`."""

    start: tuple[int, ...]
    shape: tuple[int, ...]


class Slice(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A box of a tensor, which the file of `rank` has."""

    rank: Size
    start: Shape
    shape: Shape


class RankFile(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The random part of a file's name, which no other save repeats, and its length.

    One that is `coded` may be a delta against `base`, a file beside the checkpoint's directory.
    """

    token: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    nbytes: Size
    coded: bool = False
    base: _BaseName | None = None


class Entry(msgspec.Struct, omit_defaults=True, frozen=True):
    """A whole tensor. Its slices are named after `source`, if not after itself."""

    dtype: str
    shape: Shape
    tiling: Size
    source: str | None = None
    distributed: bool = False
    kind: str | None = None
    role: str | None = None
    attrs: dict[str, Node] = {}


class Index(msgspec.Struct):
    """Tensors that are cut alike share a tiling, so the size is not ranks times tensors."""

    files: Annotated[list[RankFile], msgspec.Meta(min_length=1)]
    tilings: list[tuple[Slice, ...]]
    tensors: dict[str, Entry]
    structure: Node
    attrs: dict[str, Node] = {}


RankWriter: TypeAlias = Callable[[str, int, Mapping[str, Item]], RankFile]  # as `write_rank` is
_DECODER = msgspec.json.Decoder(Index)


def file_name(rank: int, token: str) -> str:
    """Return the name of a rank's file in the directory."""
    return f"rank-{rank:05}-{token}.mms"


def slice_name(source: str, start: Sequence[int]) -> str:
    """Return the name of a slice in its rank's file.

    >>> slice_name("model/fc.weight", (8, 0))
    'model/fc.weight@8,0'
    """
    return f"{source}@{','.join(map(str, start))}"


def encode_index(index: Index, name: str) -> bytes:
    """Return the bytes of the index of the checkpoint called `name`."""
    version = _CODED if any(file.coded for file in index.files) else _PLAIN
    if version == _PLAIN:
        index = msgspec.structs.replace(index, files=[(f.token, f.nbytes) for f in index.files])
    data = _HEADER.pack(_MAGIC, b"", version) + msgspec.json.encode(index)
    check_size(len(data), name)
    checked = data[_CHECKED_FROM:]
    return _MAGIC + xxhash.xxh3_64_digest(checked) + checked


def read_index(directory: str) -> Index:
    """Return the index in `directory`, having checked its checksum and its version."""
    path = os.path.join(directory, INDEX)
    try:
        file = File.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):  # Windows gives the first for both
        if os.path.isfile(directory):
            raise FormatError(
                f"{directory} is one file, not a sharded checkpoint. Read it with `mmstore.load`, "
                "or into a sharded state with `Checkpoints.restore`"
            ) from None
        if not os.path.isdir(directory):
            raise
        raise FormatError(
            f"{directory} has no {INDEX}, so it is not a sharded checkpoint, or its save did not "
            "finish. Use an earlier one, or torch's FileSystemReader if that is what it needs"
        ) from None
    data = read_bytes(file, 0, min(file.size(), MAX_MANIFEST))
    magic, checksum, version = _HEADER.unpack_from(data.ljust(_HEADER.size))
    if magic != _MAGIC or xxhash.xxh3_64_digest(data[_CHECKED_FROM:]) != checksum:
        raise CorruptError(f"{path}: the index is damaged or cut short. Copy the checkpoint again")
    if version not in (_PLAIN, _CODED):
        raise UnsupportedError(
            f"{path} has version {version}, and this release reads up to {_CODED}. Upgrade mmstore"
        )
    try:
        return _DECODER.decode(data[_HEADER.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(directory, str(error)) from None


def invalid(directory: str, cause: str) -> FormatError:
    """Return the error for an index that has the right checksum and breaks the rules."""
    return FormatError(f"{directory}: the index is invalid: {cause}. Save the checkpoint again")


def tiling_fault(shape: Shape, slices: Sequence[Slice]) -> str | None:
    """Return why `slices` do not hold each element of `shape` exactly once, if they do not.

    >>> tiling_fault((4,), [Slice(0, (0,), (2,)), Slice(1, (1,), (2,))])
    'its slices overlap or leave a gap'
    """
    for piece in slices:
        if not len(piece.start) == len(piece.shape) == len(shape) or not all(
            0 < n <= size - at for at, n, size in zip(piece.start, piece.shape, shape, strict=True)
        ):
            return f"the slice at {piece.start} of shape {piece.shape} is not a part of {shape}"
    if not math.prod(shape):
        return None
    cut = [axis for axis, n in enumerate(shape) if any(s.shape[axis] != n for s in slices)]
    if len(cut) > _MAX_CUT_AXES:
        return f"it is cut along more than {_MAX_CUT_AXES} axes"
    # Give a box's corners alternating signs. Those of a tiling add up to those of the whole.
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for piece, sign in [(Slice(0, (0,) * len(shape), shape), -1), *((s, 1) for s in slices)]:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corner = [piece.start[a] + f * piece.shape[a] for a, f in zip(cut, far, strict=True)]
            corners[tuple(corner)] += -sign if sum(far) % 2 else sign
    return "its slices overlap or leave a gap" if any(corners.values()) else None


def write_rank(
    directory: str,
    rank: int,
    slices: Mapping[str, Item],
    *,
    compress: bool = False,
    base: tuple[str, Contents] | None = None,
) -> RankFile:
    """Write a rank's slices durably, under a new name that no index refers to yet.

    `base` is the name of a durable file beside `directory`, and what it holds.
    """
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
        if base:
            link = BaseLink(f"../{base[0]}")
            write_coded(file, contents, None, base[1], link, quick=not compress)
        elif compress:
            write_coded(file, contents)
        else:
            write_one_pass(file, contents, direct=True)
        file.sync()
        folder.sync()
        return RankFile(token, file.size(), bool(compress or base), base[0] if base else None)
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
    names = [n for n in os.listdir(folder.path) if _RANK_FILE.fullmatch(n) and n not in kept]
    if busy := remove_unless_busy(folder, names):
        cause = "The file is open or mapped, so it cannot be removed yet"
        raise OSError(errno.EBUSY, cause, os.path.join(folder.path, busy[0]))
