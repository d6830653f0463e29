"""Flat dicts and modules of many ordinary arrays, to and from the tables of `native.crowds`.

Each call returns `None`, having changed nothing, for what the general pipeline must handle.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from mmstore.contents.tree import Encoder, Node, TensorRef, decode
from mmstore.errors import Error
from mmstore.interop.torch import torch_dtype
from mmstore.native import crowds
from mmstore.native.crowds import Crowd
from mmstore.native.reader import Reader
from mmstore.optional import if_imported, import_torch
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.migrate import has_other_versions
from mmstore.state.protocol import Known
from mmstore.system.mmap import address, prefer_huge_pages, shared_files
from mmstore.tensor.arrays import mark_changed
from mmstore.tensor.plain import as_plain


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


def load_crowd(
    engine: object, into: Any, framework: str | None, known: Known, *, verify: bool
) -> Any:
    """Return what `load` would make of an open file. A module's state is left in `known`."""
    if not isinstance(engine, Reader) or engine.count() < crowds.MANY:
        return None
    is_module = isinstance(into, if_imported("torch.nn", "Module"))
    if not (into is None or is_module or _is_large_dict(into)):
        return None
    try:
        crowd = crowds.as_crowd(engine, of_module=is_module)
    except (Error, ValueError, LookupError, RecursionError):
        return None
    if crowd and is_module:
        return _fill_module(crowd, into, known, verify)
    if crowd and into is not None:
        return into if _fill(crowd, into, verify) else None
    with suppress(Error, MemoryError, RuntimeError):  # the last is torch out of memory
        return crowd and _build(crowd, framework, verify)
    return None


def _is_large_dict(value: Any) -> bool:
    return type(value) in (dict, collections.OrderedDict) and len(value) >= crowds.MANY


def _build(crowd: Crowd, framework: str | None, verify: bool) -> Any:
    kind = framework or ("torch" if "torch" in crowd.kinds else "numpy")
    if crowd.kinds not in ({None}, {"torch"}) or kind not in ("numpy", "torch"):
        return None
    if kind == "numpy":
        arrays: list[Any] = [np.empty(desc.shape, desc.dtype) for desc in crowd.descs]
        targets = list(map(address, arrays))
    else:
        empty, dtypes = import_torch().empty, functools.cache(torch_dtype)
        arrays = [empty(d.shape, dtype=dtypes(d.dtype), device="cpu") for d in crowd.descs]
        targets = [tensor.data_ptr() for tensor in arrays]
        for target, desc in zip(targets, crowd.descs, strict=True):
            prefer_huge_pages(target, desc.nbytes)  # as NumPy does for its own
    if not crowd.read(targets, verify=verify):
        return None
    mapping = decode(crowd.mapping)
    mapping.update(zip(crowd.names, arrays, strict=True))
    return mapping


def _fill_module(crowd: Crowd, module: Any, known: Known, verify: bool) -> Any:
    saved = msgspec.structs.replace(crowd.mapping, items=[(n, TensorRef(n)) for n in crowd.names])
    if has_other_versions(saved):
        return None
    state = state_of(module, saved, dict(zip(crowd.names, crowd.descs, strict=True)).__getitem__)
    assert state
    known[id(module)] = state
    if state.handed or not _fill(crowd, state.tree, verify):
        return None
    state.restored(state.tree, ())
    return module


def _fill(crowd: Crowd, into: dict[Any, Any], verify: bool) -> bool:
    arrays = list(map(into.get, crowd.names))
    plain = as_plain(arrays, writable=True) if len(into) == len(arrays) else None
    if not plain or plain.descs != crowd.descs:
        return False
    if (shared := shared_files()) and crowd.local.identity in shared:
        return False
    if not crowd.read(plain.addresses, verify=verify, check_first=verify):
        return False
    if plain.kind == "torch":
        mark_changed(*arrays)
    return True
