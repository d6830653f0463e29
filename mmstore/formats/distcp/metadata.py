"""The pickled `Metadata` of a checkpoint, checked. It is only parsed, and no object is built."""

import io
import itertools
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from mmstore.contents.tree import MAX_DEPTH, label
from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.files.stream import FileStream
from mmstore.formats.sharded.index import Slice, tiling_fault
from mmstore.formats.unpickling.builder import naming, typed
from mmstore.formats.unpickling.parser import Call, Limits, parse
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.system.file import File
from mmstore.system.names import stays_inside

Key = str | int


class Record(NamedTuple):
    """Where one `torch.save` is. `is_transformed` says that an extension has compressed it."""

    file: str
    start: int
    nbytes: int
    is_transformed: bool


class Entry(NamedTuple):
    """A tensor of `shape` with a record for each slice, or with no shape any other value."""

    path: tuple[Key, ...]
    shape: Shape | None
    slices: list[Slice]  # whose `rank` is the index of the record
    records: list[Record]
    copies: list[tuple[Record, Record]]  # what two ranks each wrote, which ought to be equal


def read_metadata(name: str, files: list[str]) -> tuple[list[Entry], dict[str, int]]:
    """Return the entries, in the order of the state that was saved, and the size of each data file.

    `files` are the metadata of the checkpoint `name`: one for all ranks, or one for each.
    """
    by_path: dict[tuple[Key, ...], list[Entry]] = {}
    records: list[Record] = []
    for file in files:
        entries, own = _read(LocalFile(File.open_regular(file)))
        records += own
        for entry in entries:
            by_path.setdefault(entry.path, []).append(entry)
    try:
        _check_apart([record for record in records if record.nbytes])
        entries = [_joined(group) for group in by_path.values()]
    except ValueError as error:
        raise FormatError(
            f"{name}: its metadata is invalid: {error}. Copy all the files of one save"
        ) from None
    return entries, {record.file: record.start + record.nbytes for record in sorted(records)}


def _joined(group: list[Entry]) -> Entry:
    """Return one entry for what the ranks have under one path."""
    whole, title = Entry(group[0].path, group[0].shape, [], [], []), repr(label(group[0].path))
    seen: dict[tuple[Shape, Shape] | None, Record] = {}
    for entry in group:
        if entry.shape != whole.shape:
            raise ValueError(f"its ranks give {title:.200} different shapes")
        for piece, record in itertools.zip_longest(entry.slices, entry.records):
            if (box := (piece.start, piece.shape) if piece else None) in seen:
                whole.copies.append((seen[box], record))
                continue
            if piece:
                whole.slices.append(Slice(len(whole.records), piece.start, piece.shape))
            whole.records.append(seen.setdefault(box, record))
    fault = whole.shape is not None and tiling_fault(whole.shape, whole.slices)
    if fault or not whole.records:
        raise ValueError(f"tensor {title:.200}: {fault or 'it has no slices'}")
    return whole


def _read(local: LocalFile) -> tuple[list[Entry], list[Record]]:
    with naming(local):
        root = parse(io.BufferedReader(FileStream(local)), local.size(), Limits(local)).root
        try:
            return _entries(_fields(root, "Metadata"))
        except (TypeError, ValueError, LookupError) as error:
            cause = f"it lacks {error!s:.200}" if isinstance(error, KeyError) else f"{error!s:.300}"
            raise FormatError(
                f"it is not the metadata that torch's FileSystemWriter writes ({cause}). "
                "Copy the checkpoint again"
            ) from None


def _entries(top: dict[str, Any]) -> tuple[list[Entry], list[Record]]:
    records: dict[tuple[str, Shape | None], Record] = {}
    for index, info in _pairs(top["storage_data"]):
        key = _fields(index, "MetadataIndex")
        start = None if key.get("offset") is None else _shape(key["offset"])
        records[typed(key["fqn"], str), start] = _record(_fields(info, "_StorageInfo"))
    described, listed = _dict(top["state_dict_metadata"]), list(records.values())
    plan = top.get("planner_data")
    paths = _dict(plan) if _is(plan, "dict") else {}  # another planner may have anything there
    entries = []
    # The ranks share out what they all have, so only the planner has the order.
    for name in {**dict.fromkeys(key for key in paths if key in described), **described}:
        path = _path(name, paths.get(name))
        if _is(described[name], "BytesStorageMetadata"):
            entries.append(Entry(path, None, [], [records[name, None]], []))
            continue
        fields = _fields(described[name], "TensorStorageMetadata")
        entry = Entry(path, shape := _shape(fields["size"]), [], [], [])
        Desc(shape, "complex128")
        for chunk in typed(fields["chunks"], list):
            box = _fields(chunk, "ChunkStorageMetadata")
            start, extent = _shape(box["offsets"]), _shape(box["sizes"])
            if all(extent):  # a rank may have no rows
                entry.slices.append(Slice(len(entry.records), start, extent))
                entry.records.append(records.pop((name, start)))
            elif not all(shape):
                entry.records.append(records[name, start])
                break
        entries.append(entry)
    return entries, listed


def _record(fields: dict[str, Any]) -> Record:
    file = typed(fields["relative_path"], str)
    if len(file) >= 4096 or not (stays_inside(file) and file.isprintable()):
        raise ValueError(f"its file {file!r:.200} lies outside its directory, so it is not opened")
    start, nbytes = typed(fields["offset"], int), typed(fields["length"], int)
    if not 0 <= start <= start + nbytes < 2**63:
        raise ValueError(f"a range of {file!r:.200} is invalid")
    return Record(
        str(PurePosixPath(file)), start, nbytes, bool(fields.get("transform_descriptors"))
    )


def _check_apart(records: list[Record]) -> None:
    """Or a small file could have one long pickle read any number of times."""
    for one, other in itertools.pairwise(sorted(records)):
        if one.file == other.file and one.start + one.nbytes > other.start:
            raise ValueError(
                f"two entries overlap in {one.file!r:.200}, as with the safetensors serialization, "
                "which FileSystemReader does not read either"
            )


def _path(name: str, path: Any) -> tuple[Key, ...]:
    """Return the keys that `name` was joined from, if the planner has kept them."""
    is_path = type(path) is tuple and 0 < len(path) < MAX_DEPTH and type(path[0]) is str
    if is_path and all(type(key) is str or (type(key) is int and key >= 0) for key in path):
        texts = list(map(str, path))
        if sum(map(len, texts)) <= len(name) and ".".join(texts) == name:
            return tuple(path)
    return (name,)


def _is(value: Any, kind: str) -> bool:
    return type(value) is Call and value.name.rpartition(".")[2] == kind


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    flat = typed(value, Call).pairs
    return list(zip(flat[::2], flat[1::2], strict=True))


def _dict(value: Any) -> dict[str, Any]:
    return {key: part for key, part in _pairs(value) if type(key) is str}


def _fields(value: Any, kind: str) -> dict[str, Any]:
    if not _is(value, kind) or len(typed(value.state, Call).pairs) > 200:
        raise TypeError(f"something else stands for a {kind}")
    return _dict(value.state)


def _shape(value: Any) -> Shape:
    (sizes,) = value.args if _is(value, "Size") else (value,)
    if len(typed(sizes, tuple, list)) > MAX_RANK or not all(
        type(n) is int and 0 <= n < 2**63 for n in sizes
    ):
        raise ValueError("a size or an offset is invalid")
    return tuple(sizes)
