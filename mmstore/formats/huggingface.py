"""Models as the Hugging Face hub has them: a directory, or a JSON index of shards beside it."""

import json
import os
import re
from pathlib import PurePosixPath
from typing import Any

import msgspec

from mmstore.contents.table import Contents
from mmstore.contents.tree import Node, encode_attrs
from mmstore.errors import CorruptError, FormatError, listing
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats import diagnose
from mmstore.formats.base import lazy_items
from mmstore.formats.registry import GZIP, NATIVE, detect, head_of
from mmstore.native.records import MAX_MANIFEST
from mmstore.system.file import File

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
_SNIFF = 64 << 10  # bytes of a JSON file in which to look for the table of an index


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def matches_path(path: str) -> bool:
    """Return whether `path` is a model's directory or an index of shards."""
    try:
        return bool(_candidates(_snapshot(path))) if os.path.isdir(path) else _is_index(path)
    except (OSError, ValueError):
        return False


def read_path(path: str, mode: str) -> Contents:
    """Return the tensors of every shard, with the metadata of them all as attributes."""
    if not os.path.isdir(path):
        return _read_index(path, mode)
    names = _candidates(folder := _snapshot(path))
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


def _snapshot(path: str) -> str:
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
    local = LocalFile(File.open(path, os.O_RDONLY))
    try:
        if local.size() > MAX_MANIFEST:
            raise ValueError(f"it is past the limit of {MAX_MANIFEST:,} bytes")
        # Not msgspec's parser: Python's writes NaN, and its errors give the line.
        index = msgspec.convert(json.loads(read_bytes(local, 0, local.size())), _Index)
        attrs = encode_attrs(index.metadata)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path}: invalid index of shards: {error}. Download it again") from None
    shards = {}
    for name in sorted(set(index.weight_map.values())):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise FormatError(
                f"{path}: its shard {name!r} lies outside its directory, so it is not opened. "
                "Put the shards beside the index, and name them so"
            )
        shards[name] = _read_shard(os.path.join(os.path.dirname(path), name), mode)
    for tensor, name in index.weight_map.items():
        if tensor not in shards[name].items:
            raise FormatError(
                f"{path} puts tensor {tensor!r} in {name!r}, which does not have it. "
                "Download the index and the shards of one revision"
            )
    return _merge(path, shards, index.weight_map, attrs)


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
    owners = dict(places)
    for name, shard in shards.items():
        attrs = {**shard.attrs, **attrs}
        for tensor in shard.items:
            if owners.setdefault(tensor, name) != name and tensor not in places:
                raise FormatError(
                    f"{path}: both {owners[tensor]!r} and {name!r} have tensor {tensor!r}. "
                    "Download the shards of one revision"
                )
    items = lazy_items(owners, lambda tensor: shards[owners[tensor]].items[tensor])
    return Contents(items, attrs=attrs, name=path)
