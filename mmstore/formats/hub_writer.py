"""Writing safetensors shards and their index, which at every moment is the old model or the new.

Only the index can change in one step, and the old one needs its shards until then, under names
that the new ones may want. So those first take hidden names, under an index that lists these, and
then move to the usual ones.
"""

import dataclasses
import itertools
import json
import numbers
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from decimal import Decimal
from typing import Any

from mmstore.contents.table import Contents
from mmstore.errors import BusyError, UnsupportedError, listing, warn
from mmstore.files.local import LocalFile
from mmstore.formats.base import PIECE, read_pieces
from mmstore.formats.metadata import NO_EXTRAS, encode_extras
from mmstore.formats.safetensors import EXTRAS_KEY, Tensors, listed, text_attrs, write_table
from mmstore.layout.desc import Desc
from mmstore.native.records import check_size
from mmstore.system.atomic_file import NO_LINKS, AtomicFile, inherit_permissions
from mmstore.system.file import Directory, File, naming
from mmstore.system.names import folded, remove_unless_busy, saving_files, starting_with

_SHARD, _INDEX = ".safetensors", ".safetensors.index.json"
_OPTION, _DEFAULT = "max_shard_size", "5GB"  # as in huggingface_hub
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([KMGT])(I?)B|B)?\s*")
_ADDED = ["format", "total_size"]  # for other programs, and not to be read back
_RESERVED = {*_ADDED, EXTRAS_KEY, "dtype"}  # transformers would cast the model to a "dtype"


def write(contents: Contents, path: str, sync: bool, options: Mapping[str, Any]) -> None:
    """Write the shards and the index, and remove the shards of an earlier save."""
    limit = _limit(options, path)
    _check_target(path)
    tensors, inline = listed(contents, path)
    shards = _split(tensors, limit)
    metadata = _index_metadata(contents, tensors, inline)
    with naming(path), saving_files(*_folder_and_stem(path)):
        _sweep(path, _hidden_at(path))  # of a killed save, which may have filled the disk
        _replace(path, shards, metadata, {"format": "pt", **text_attrs(contents)}, sync=sync)


def shards_at(path: str) -> list[str]:
    """Return the numbered shards that are named after the index at `path`."""
    return _matching(path, "", r"(\.safetensors)?-[0-9]+-of-[0-9]+\.safetensors")


def _hidden_at(path: str) -> list[str]:
    return _matching(path, ".", r"-[0-9]+\.mmstore-[0-9]+\.safetensors")


def _matching(path: str, before: str, after: str) -> list[str]:
    folder, stem = _folder_and_stem(path)
    start, matches = before + stem, re.compile(after).fullmatch
    names = starting_with(folder, start) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if matches(name, len(start))]


def _folder_and_stem(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    return folder or os.curdir, name[: -len(_INDEX)]


def _limit(options: Mapping[str, Any], path: str) -> int:
    """Return the bytes of tensors that a shard may have.

    >>> [_limit({"max_shard_size": size}, "") for size in (7, "1.1 kb", "2MiB")]
    [7, 1100, 2097152]
    """
    if unknown := [name for name in options if name != _OPTION]:
        raise UnsupportedError(
            f"{path}: shards have no option {unknown[0]!r}; their only one is {_OPTION}"
        )
    size = given = options.get(_OPTION, _DEFAULT)
    if isinstance(given, str) and (match := _SIZE.fullmatch(given.upper())):
        power = " KMGT".index(match[2] or " ")
        size = Decimal(match[1]) * (1024 if match[3] else 1000) ** power
    is_number = isinstance(size, numbers.Real | Decimal) and not isinstance(size, bool)
    if not (is_number and 1 <= size < float("inf")):
        raise UnsupportedError(
            f"{path}: {_OPTION} must be a positive number of bytes, or text such as '5GB' or "
            f"'500MiB', got {given!r:.80}"
        )
    return int(size)


def _check_target(path: str) -> None:
    if not path.lower().endswith(_INDEX):
        raise UnsupportedError(f"{path}: the index of shards must have a name like model{_INDEX}")
    if os.path.islink(path):
        raise UnsupportedError(
            f"{path} is a symbolic link, as in the hub's cache, and writing through it would part "
            "the index from its shards. Save to another directory, or remove the link"
        )
    if os.path.isfile(single := path[: -len(_INDEX)] + _SHARD):
        raise UnsupportedError(
            f"{path}: loaders would take {single} in place of the shards. Save to another "
            "directory, or first give that file another suffix, such as .old"
        )


def _split(tensors: Tensors, limit: int) -> list[Tensors]:
    """Return the tensors in order. One that is past the limit has a shard to itself."""
    shards: list[Tensors] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor[1].nbytes > limit:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor[1].nbytes
    return shards


def _index_metadata(contents: Contents, tensors: Tensors, inline: dict[str, Desc]) -> object:
    """Return the attributes that are text or integers as they are, and all else under one key."""
    attrs = contents.attrs
    plain = {k: v for k, v in attrs.items() if isinstance(v, str | int) and k not in _RESERVED}
    rest = dataclasses.replace(contents, attrs={k: v for k, v in attrs.items() if k not in plain})
    extras = encode_extras(rest, ordered=True, added=_ADDED, inline=inline) or json.dumps(
        json.loads(NO_EXTRAS) | {"added": _ADDED}, separators=(",", ":")
    )
    total = sum([desc.nbytes for _, desc, _, _ in tensors.values()])
    return {"total_size": total, **plain, EXTRAS_KEY: extras}


def _index(path: str, metadata: object, shards: list[Tensors], files: list[str]) -> bytes:
    names = map(os.path.basename, files)
    places = {tensor: name for shard, name in zip(shards, names, strict=True) for tensor in shard}
    text = json.dumps({"metadata": metadata, "weight_map": places}, indent=2) + "\n"
    check_size(len(text), path)
    return text.encode()


def _replace(
    path: str, shards: list[Tensors], metadata: object, header: dict[str, str], *, sync: bool
) -> None:
    (folder, stem), old, stale = _folder_and_stem(path), shards_at(path), _hidden_at(path)
    directory = Directory(folder)
    starts = [f"{stem}-{number:05}" for number in range(1, len(shards) + 1)]
    first = usual = [os.path.join(folder, f"{s}-of-{len(shards):05}{_SHARD}") for s in starts]
    if old or os.path.exists(path):
        tags = (f".mmstore-{number}{_SHARD}" for number in itertools.count())
        tag = next(tag for tag in tags if not any(file.endswith(tag) for file in stale))
        first = [os.path.join(folder, f".{start}{tag}") for start in starts]
    try:
        with ExitStack() as stack:
            # All is written before the model changes, so that a full disk changes nothing.
            indexes = []
            for files in (first, usual) if first is not usual else (usual,):
                indexes.append(index := stack.enter_context(AtomicFile(path, locked=True)))
                index.file.write(_index(path, metadata, shards, files), 0)
            for shard, file in zip(shards, first, strict=True):
                with closing(AtomicFile(file)) as atomic:  # or a sweep's removal would wait
                    for earlier in (old or stale)[:1]:  # a private model stays private
                        inherit_permissions(atomic.file.fd, earlier)
                    write_table(atomic.file, shard, header, direct=sync)
                    atomic.publish(sync=sync)
            indexes[0].publish(sync=sync)
            indexes[0].close()
            # All of them first, for programs that list the directory.
            busy = remove_unless_busy(directory, map(os.path.basename, old))
            if first is not usual and not busy:
                for hidden, file in zip(first, usual, strict=True):
                    _link_or_copy(directory, hidden, file, sync=sync)
                if sync:
                    directory.sync()  # or a power cut could keep the index and lose those names
                try:
                    indexes[1].publish(sync=sync)
                except BusyError:
                    busy = [os.path.basename(path)]
    except BaseException:
        _sweep(path, [*stale, *first])
        raise
    _sweep(path, _hidden_at(path))
    if busy:
        warn(
            f"{path}: the new model is whole, but its shards have hidden names, since the old "
            f"{listing(busy, 3)} could not make way, being open or mapped. Load it by its index, "
            "and save it again once they are closed"
        )


def _link_or_copy(directory: Directory, old: str, new: str, *, sync: bool) -> None:
    try:
        directory.link(os.path.basename(old), os.path.basename(new))
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        source = LocalFile(File.open(old, os.O_RDONLY))
        with AtomicFile(new) as atomic:
            inherit_permissions(atomic.file.fd, old)
            for number, piece in enumerate(read_pieces(source, 0, source.size())):
                atomic.file.write(piece, number * PIECE)
            atomic.publish(sync=sync)


def _sweep(path: str, files: list[str]) -> None:
    """Remove those of `files` that the index does not need. The next save gets any that stay."""
    with suppress(OSError):
        needed = _listed_in(path) if files else set()
        for folder, name in map(os.path.split, files):
            if folded(name) not in needed:
                remove_unless_busy(Directory(folder), [name])


def _listed_in(path: str) -> set[str]:
    """Return the shards of the index at `path`, folded. One that is absent or invalid has none."""
    invalid = ValueError, LookupError, TypeError, AttributeError, RecursionError
    with suppress(FileNotFoundError, *invalid), open(path, "rb") as index:
        return set(map(folded, json.load(index)["weight_map"].values()))
    return set()
