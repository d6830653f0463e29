"""Models as the Hugging Face hub has them: a directory, or a JSON index of shards beside it."""

import json
import os
import re
from typing import Any

import msgspec

from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node
from mmstore.errors import BusyError, CorruptError, FormatError, listing
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats import diagnose
from mmstore.formats.base import LEAVE_OUT, lazy_items, refused
from mmstore.formats.metadata import apply_extras, is_extras
from mmstore.formats.registry import GZIP, NATIVE, detect, head_of
from mmstore.formats.safetensors import EXTRAS_KEY
from mmstore.layout.desc import Desc
from mmstore.native.records import MAX_MANIFEST
from mmstore.system.file import File
from mmstore.system.names import stays_inside

# In the order in which transformers looks for them.
_USUAL = [
    f"{stem}{suffix}"
    for stem in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
    )
    for suffix in ("", ".index.json")
]
_SUFFIXES = (".safetensors.index.json", ".bin.index.json", ".safetensors")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")
_ATTEMPTS = 20  # at opening shards that a save is replacing
_SNIFF = 64 << 10  # bytes of a JSON file in which to look for the table of an index


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def matches_path(path: str) -> bool:
    """Return whether `path` is a model's directory or an index of shards."""
    try:
        return bool(_candidates(snapshot_of(path))) if os.path.isdir(path) else _is_index(path)
    except (OSError, ValueError):
        return False


def read_path(path: str, mode: str) -> Contents:
    """Return the tensors of every shard, with the metadata of them all as attributes."""
    if not os.path.isdir(path):
        return _read_index(path, mode)
    names = _candidates(folder := snapshot_of(path))
    if len(names) == 1 and not _SHARD.fullmatch(names[0]):
        file = os.path.join(folder, names[0])
        return _read_index(file, mode) if _is_index(file) else _read_shard(file, mode)
    series = {match and match.groups() for match in map(_SHARD.fullmatch, names)}
    if len(series) != 1 or not (found := series.pop()):
        raise FormatError(f"{path} has several models: {listing(names)}. Pass the path of one")
    if len(names) != int(found[1]):
        raise CorruptError(
            f"{path} has {len(names)} of its {int(found[1])} shards. Download the others"
        )
    return _merge(path, {n: _read_shard(os.path.join(folder, n), mode) for n in names}, {}, {})


def write_path(contents: Contents, path: str, /, *, sync: bool, **options: Any) -> None:
    """Write safetensors shards, and their index at `path`."""
    from mmstore.formats.hub_writer import write

    write(contents, path, sync, options)


def files_at(path: str) -> list[str]:
    """Return the shards that `write_path` would replace."""
    from mmstore.formats.hub_writer import shards_at

    return shards_at(path)


def snapshot_of(path: str) -> str:
    """Return `path`, or the main revision in it if it is a model's folder in the hub's cache."""
    if not os.path.isfile(reference := os.path.join(path, "refs", "main")):
        return path
    with open(reference, "rb") as file:
        revision = file.read(100).strip()
    return os.path.join(path, "snapshots", revision.decode()) if revision.isalnum() else path


def _candidates(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    choices = [[name] for name in _USUAL if name in names]
    choices += [[name for name in names if name.endswith(suffix)] for suffix in _SUFFIXES]
    return next(filter(None, choices), [])


def _is_index(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(_SNIFF).removeprefix(b"\xef\xbb\xbf")
    # Any one may be missing: it was renamed, has a comment on top, or has long metadata first.
    signs = [path.endswith(".index.json"), head.lstrip().startswith(b"{"), b'"weight_map"' in head]
    return sum(signs) >= 2 and b"\0" not in head


def _read_index(path: str, mode: str) -> Contents:
    # A save replaces the index before any shard, so under an index that stays, none has changed.
    for _ in range(_ATTEMPTS):
        local = LocalFile(File.open(path, os.O_RDONLY))
        try:
            contents = _read_shards(path, local, mode)
        except (CorruptError, FileNotFoundError):
            if local.file.is_at(path):
                raise
        else:
            if local.file.is_at(path):
                return contents
    raise BusyError(f"{path} is being replaced over and over. Open it when the saves have ended")


def _read_shards(path: str, local: LocalFile, mode: str) -> Contents:
    try:
        if local.size() > MAX_MANIFEST:
            raise ValueError(f"it is past the limit of {MAX_MANIFEST:,} bytes")
        # Not msgspec's parser: Python's writes NaN, and its errors give the line.
        index = msgspec.convert(json.loads(read_bytes(local, 0, local.size())), _Index)
        attrs = encode_attrs(index.metadata)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path}: invalid index of shards: {error}. Download it again") from None
    files = {}
    for name in sorted(set(index.weight_map.values())):
        if not stays_inside(name):
            raise FormatError(
                f"{path}: its shard {name!r} lies outside its directory, so it is not opened. "
                "Put the shards beside the index, and name them so"
            )
        files[name] = os.path.join(os.path.dirname(path), name)
    # With no shard at all there is nothing to read, and `_read_shard` says so.
    present = [name for name, file in files.items() if os.path.isfile(file)] or files
    shards = {name: _read_shard(files[name], mode) for name in present}
    if not (isinstance(extras := attrs.get(EXTRAS_KEY), str) and is_extras(extras)):
        return _merge(path, shards, index.weight_map, attrs)
    del attrs[EXTRAS_KEY]
    return apply_extras(_merge(path, shards, index.weight_map, attrs), extras, mode=mode)


def _read_shard(path: str, mode: str) -> Contents:
    if not os.path.isfile(path):
        raise CorruptError(f"{path!r}, a part of the model, is missing. Download it")
    local = LocalFile(File.open(path, os.O_RDONLY), mode)
    format = detect(head := head_of(local))
    if format is NATIVE or (format is None and head.startswith(GZIP)):
        raise FormatError(
            f"{path} is a native or a gzip file, not a shard. Open it by its own path"
        )
    if format is None:
        raise diagnose.unrecognised(head, path)
    return format.read(local, alone=True)[0]


def _merge(
    path: str, shards: dict[str, Contents], places: dict[str, str], attrs: dict[str, Node]
) -> Contents:
    """Join the shards. As in transformers, a tensor that the index leaves out counts too."""
    owners, rivals = dict(places), {}
    for name, shard in shards.items():
        attrs = {**shard.attrs, **attrs}
        for tensor in shard.items:
            if owners.setdefault(tensor, name) != name and tensor not in places:
                rivals[tensor] = name

    def item(tensor: str) -> Item:
        name, remedy = owners[tensor], "Download the index and the shards of one revision"
        if name not in shards:
            cause, remedy = f"is in the shard {name!r}, which is missing", "Download it"
        elif tensor not in shards[name].items:
            cause = f"is put in {name!r}, which does not have it"
        elif tensor in rivals:
            cause = f"is in both {name!r} and {rivals[tensor]!r}"
        else:
            return shards[name].items[tensor]
        cause = f"{path}: tensor {tensor!r} {cause}. {remedy}. {LEAVE_OUT}"
        return refused(path, Desc(1, "uint8"), cause, CorruptError)

    return Contents(lazy_items(owners, item), attrs=attrs, name=path)
