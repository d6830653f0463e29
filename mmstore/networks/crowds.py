"""Flat dicts of many ordinary arrays, to and from the tables of `native.crowds`.

Each call returns `None`, having changed nothing, for what the general pipeline must handle.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mmstore.errors import Error
from mmstore.memory.advice import prefer_large_pages
from mmstore.memory.exchange import mark_changed
from mmstore.memory.plain import as_plain
from mmstore.memory.structure import Encoder, Node, decode
from mmstore.memory.torch_exchange import import_torch, torch_dtype
from mmstore.memory.view import address
from mmstore.memory.windows import shared_files
from mmstore.native import crowds
from mmstore.native.crowds import Crowd
from mmstore.native.reader import Reader


def crowd_writer(value: Any, attrs: Mapping[str, Node]) -> Callable[..., None] | None:
    """Return `write(file, direct=)`, which saves `value` as a native file."""
    if not _is_large_dict(value) or set(map(type, value)) != {str} or not "".join(value).isascii():
        return None
    arrays, attributes, hollow = value.copy(), getattr(value, "__dict__", {}), type(value)()
    if attributes.keys() - {"_metadata"} or not (plain := as_plain(arrays.values())):
        return None
    getattr(hollow, "__dict__", {}).update(attributes)
    with suppress(Error):
        structure = Encoder().encode(hollow)
        return functools.partial(crowds.write_crowd, list(arrays), plain, structure, attrs)
    return None


def load_crowd(engine: object, into: Any, framework: str | None, *, verify: bool) -> Any:
    """Return what `load` would make of an open file."""
    if not isinstance(engine, Reader) or engine.count() < crowds.MANY:
        return None
    if into is not None and not _is_large_dict(into):
        return None
    try:
        crowd = crowds.as_crowd(engine)
    except (Error, ValueError, LookupError, RecursionError):
        return None
    if crowd and into is not None:
        return _fill(crowd, into, verify)
    with suppress(Error, MemoryError, RuntimeError):  # the last is torch out of memory
        return crowd and _build(crowd, framework, verify)
    return None


def _is_large_dict(value: Any) -> bool:
    return type(value) in (dict, collections.OrderedDict) and len(value) >= crowds.MANY


def _build(crowd: Crowd, framework: str | None, verify: bool) -> Any:
    kind = framework or crowd.kind or "numpy"
    if crowd.kind not in (None, "torch") or kind not in ("numpy", "torch"):
        return None
    if kind == "numpy":
        arrays: list[Any] = [np.empty(desc.shape, desc.dtype) for desc in crowd.descs]
        targets = list(map(address, arrays))
    else:
        empty, dtypes = import_torch().empty, functools.cache(torch_dtype)
        arrays = [empty(d.shape, dtype=dtypes(d.dtype), device="cpu") for d in crowd.descs]
        targets = [tensor.data_ptr() for tensor in arrays]
        for target, desc in zip(targets, crowd.descs, strict=True):
            prefer_large_pages(target, desc.nbytes)  # as NumPy does for its own
    if not crowd.read(targets, verify=verify):
        return None
    mapping = decode(crowd.mapping)
    mapping.update(zip(crowd.names, arrays, strict=True))
    return mapping


def _fill(crowd: Crowd, into: Any, verify: bool) -> Any:
    arrays = list(map(into.get, crowd.names))
    plain = as_plain(arrays, writable=True) if len(into) == len(arrays) else None
    if not plain or plain.descs != crowd.descs or crowd.image.identity in shared_files():
        return None
    if not crowd.read(plain.addresses, verify=verify, check_first=verify):
        return None
    if plain.kind == "torch":
        mark_changed(*arrays)
    return into
