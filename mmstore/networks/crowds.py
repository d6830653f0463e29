"""Flat dicts of many small arrays, to and from the tables of `native.crowds`.

Each call returns `None`, having changed nothing, for what the general pipeline must handle.
"""

import collections
import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmstore.errors import Error
from mmstore.layout.desc import Desc
from mmstore.memory.plain import as_plain
from mmstore.memory.structure import Encoder, Node, decode
from mmstore.memory.torch_exchange import import_torch, torch_dtype
from mmstore.memory.view import address
from mmstore.memory.writing import Writable
from mmstore.native import crowds
from mmstore.native.crowds import Crowd


def _is_large_dict(value: Any) -> bool:
    return type(value) in (dict, collections.OrderedDict) and len(value) >= crowds.MANY


def crowd_writer(value: Any, attrs: Mapping[str, Node]) -> Callable[[Writable], None] | None:
    """Return the function that writes `value` as a native file."""
    if not _is_large_dict(value) or set(map(type, value)) != {str} or not "".join(value).isascii():
        return None
    arrays, attributes, hollow = value.copy(), getattr(value, "__dict__", {}), type(value)()
    if attributes.keys() - {"_metadata"} or not (plain := as_plain(arrays.values())):
        return None
    if not crowds.is_crowd([desc.nbytes for desc in plain.descs]):
        return None
    getattr(hollow, "__dict__", {}).update(attributes)
    structure = Encoder().encode(hollow)
    return lambda target: crowds.write_crowd(target, list(arrays), plain, structure, attrs)


def load_crowd(path: str, into: Any, framework: str | None, *, verify: bool) -> Any:
    """Return what `load` would."""
    if into is not None and not _is_large_dict(into):
        return None
    with crowds.opened(path) as crowd:
        try:
            if crowd:
                return (
                    _build(crowd, framework, verify) if into is None else _fill(crowd, into, verify)
                )
        except Error:
            if into is not None:  # the file was cut short just now, perhaps after a first write
                raise
    return None


def _build(crowd: Crowd, framework: str | None, verify: bool) -> Any:
    kind = framework or crowd.kind or "numpy"
    if crowd.kind not in (None, "torch") or kind not in ("numpy", "torch"):
        return None
    arrays, descs, starts = [], crowd.descs, crowd.starts
    for chunk in crowd.chunks(verify=verify):
        if chunk is None:
            return None
        group, data, first = chunk
        if kind == "numpy":
            views = (
                np.ndarray(descs[k].shape, descs[k].dtype, data, starts[k] - first) for k in group
            )
            arrays += [view.copy() for view in views]
        else:
            arrays += (new := [_maker(descs[k])() for k in group])
            _scatter(crowd, chunk, [tensor.data_ptr() for tensor in new])
    mapping = decode(crowd.mapping)
    mapping.update(zip(crowd.names, arrays, strict=True))
    return mapping


@functools.lru_cache(4096)
def _maker(desc: Desc) -> Callable[[], Any]:
    dtype = torch_dtype(desc.dtype)
    return functools.partial(import_torch().empty, desc.shape, dtype=dtype, device="cpu")


def _fill(crowd: Crowd, into: Any, verify: bool) -> Any:
    arrays = list(map(into.get, crowd.names))
    plain = as_plain(arrays, writable=True) if len(into) == len(arrays) else None
    if not plain or plain.descs != crowd.descs or (verify and not all(crowd.chunks(verify=True))):
        return None
    for chunk in crowd.chunks(verify=False):
        assert chunk
        _scatter(crowd, chunk, plain.addresses[chunk[0].start : chunk[0].stop])
    if plain.kind == "torch":
        import_torch().autograd.graph.increment_version(arrays)
    return into


def _scatter(crowd: Crowd, chunk: tuple[range, bytes, int], targets: list[int]) -> None:
    group, data, first = chunk
    base = address(np.frombuffer(data, np.uint8)) - first
    for k, target in zip(group, targets, strict=True):
        ctypes.memmove(target, base + crowd.starts[k], crowd.descs[k].nbytes)
