"""Comparing a rank's state with the file that another wrote, and making one checkpoint of both."""

import dataclasses
import os
import secrets
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import xxhash

from mmstore.api.location import reading
from mmstore.api.save import write
from mmstore.buffers.devices import allocate
from mmstore.contents.aliasing import Member, Packing
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, Path, decode, label, parts, references
from mmstore.copy.read import fetch
from mmstore.copy.write import Run, write_runs
from mmstore.dcp._plan import plan
from mmstore.dcp._shares import Share, digest, share_in
from mmstore.formats.sharded.index import RankWriter, commit, file_name
from mmstore.layout.desc import Desc
from mmstore.native.packing import pack
from mmstore.native.records import BLOCK
from mmstore.system.file import makedirs_synced

_SAME = "same"  # the attribute that lists the tensors left out of a rank's own values
_SUMS = "mmstore.checksums"  # in a coded file, whose own are those of the coded blocks
_DIGITS = 16


class _Nowhere:
    name = "nowhere"

    def write(self, data: object, offset: int) -> None:
        pass


def same_tensors(ours: Contents, file: Contents) -> set[str]:
    """Return the tensors that a native file has as we do, going by its checksums alone."""
    text, same = file.attrs.get(_SUMS), set()
    places = {name: _DIGITS * k for k, name in enumerate(sorted(file.items))}
    for (name, desc, offset), checksums in _checksums(ours):
        if theirs := file.items.get(name):
            if theirs.view.buffer.checks_reads and isinstance(text, str):
                found, checksums = text[places[name] : places[name] + _DIGITS], _brief(checksums)
            else:
                stored = theirs.view.buffer.stored()
                found = "".join(map(str, stored.sums)) if stored else ""
            if (theirs.view.desc, theirs.view.offset, found) == (desc, offset, checksums):
                same.add(name)
    return same


def checksum_attrs(contents: Contents) -> dict[str, Node]:
    """Return the attributes by which `same_tensors` can judge a coded file without reading it."""
    sums = {member.name: _brief(checksums) for member, checksums in _checksums(contents)}
    return {_SUMS: "".join([sums[name] for name in sorted(sums)])}


def _checksums(contents: Contents) -> Iterator[tuple[Member, str]]:
    """Yield the place of each tensor in a plain file, and the checksums of its extent there."""
    storages = Packing(contents.items)
    starts, _ = pack([storage.nbytes for storage in storages])
    sums = write_runs(_Nowhere(), list(map(Run.of, starts, storages)), BLOCK)
    for storage, checksums in zip(storages, sums, strict=True):
        yield from ((member, checksums) for member in storage.members)


def _brief(checksums: str) -> str:
    return xxhash.xxh3_64_hexdigest(checksums.encode())


def differences(
    ours: Node, theirs: Node, same: Container[str], ignored: Container[Path], path: Path = ()
) -> Iterator[str]:
    """Yield the places where two structures differ, or have a tensor that is not the `same`."""
    # Compared as text, where 1, 1.0 and True are not equal.
    is_equal = msgspec.json.encode(ours) == msgspec.json.encode(theirs)
    if path in ignored or (is_equal and all(name in same for name in references(ours))):
        return
    one, other = parts(ours, path), parts(theirs, path)
    is_alike = one and list(one) == list(other) and _shell(ours) == _shell(theirs)
    if not is_alike or any(n not in same for n in references(getattr(ours, "recipe", None))):
        yield label(path) if path else "the state"
    else:
        for key, part in one.items():
            yield from differences(part, other[key], same, ignored, (*path, key))


def _shell(node: Any) -> bytes:
    return msgspec.json.encode(msgspec.structs.replace(node, items=[]))


def write_own(directory: str, rank: int, ours: Contents, same: Sequence[str]) -> str:
    """Write `ours` but for the `same` tensors, and return its token. A commit sweeps the file."""
    token, nothing = secrets.token_hex(8), Item(allocate(Desc(0)))
    items = {**ours.items, **dict.fromkeys(same, nothing)}
    own = Contents(items, ours.structure, encode_attrs({_SAME: list(same)}))
    makedirs_synced(directory)
    write(own, os.path.join(directory, file_name(rank, token)), "native")
    return token


def combine(
    directory: str,
    file: Contents,
    tokens: Mapping[int, str],
    size: int,
    attrs: Mapping[str, Any],
    write_rank: RankWriter,
    holders: Mapping[str, int],
) -> None:
    """Commit a checkpoint of `size` ranks. Those with no token have just what `file` has."""
    fetch(file)
    hashed = {view: digest(view) for view in {item.view for item in file.items.values()}}

    @contextmanager
    def share(rank: int) -> Iterator[Share]:  # one at a time, or descriptors could run out
        if not tokens.get(rank):
            yield share_in(file, rank, {})
            return
        with reading(os.path.join(directory, file_name(rank, tokens[rank]))) as own:
            fetch(own)
            items = dict(own.items) | {name: file.items[name] for name in decode(own.attrs[_SAME])}
            yield share_in(dataclasses.replace(own, items=items), rank, {})

    reports = []
    for rank in range(size):
        with share(rank) as held:
            reports.append(held.report(size, hashed))
    index, duties = plan(reports, encode_attrs(attrs), directory, holders)
    for rank, names in enumerate(duties):
        with share(rank) as held:
            index.files.append(write_rank(directory, rank, held.chosen(names)))
    commit(directory, index)
