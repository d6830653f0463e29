"""The bytes of a storage, a slab at a time, so that memory does not grow with a tensor."""

import itertools
from collections.abc import Iterator

import numpy as np

from mmstore.buffers.base import CPU, Buffer, View, view_of_array
from mmstore.buffers.lazy import LazyBuffer, new_space
from mmstore.buffers.mapped import FileBuffer
from mmstore.buffers.slicing import SLAB, pieces
from mmstore.contents.aliasing import Storage
from mmstore.copy.gather import gather, gather_cost
from mmstore.copy.run import converted
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.gaps import zero_gaps
from mmstore.layout.geometry import is_dense

_READ = 16 << 20  # bytes read at a time
# Turning a tall matrix reads all of it for each few columns. Past this, its mapping is far quicker.
_MAX_PASSES = 16
_MAX_PART = 64 << 20  # a larger one, which blocks kept from being cut, would be held twice


def slabs(storage: Storage) -> Iterator[Array]:
    """Yield the bytes of `storage` in order and on the host, converting a slab at a time.

    Gaps are zeros, since what the source has there was not asked for, and may be private.
    """
    lead = [np.zeros(storage.lead, np.uint8)] if storage.lead else []
    found = itertools.chain(lead, _read(storage.source, storage.desc))
    return zero_gaps(found, storage.elements()) if storage.nbytes and storage.has_gaps() else found


def slabs_as(view: View, desc: Desc) -> Iterator[Array]:
    """Yield the bytes that `view` has when it is laid out as `desc`."""
    return slabs(Storage(view, desc, []))


def allocates(storage: Storage) -> bool:
    """Return whether `slabs` yields new memory."""
    buffer = storage.source.buffer
    is_here = buffer.device == CPU and not isinstance(buffer, FileBuffer | LazyBuffer)
    return not (is_here and storage.is_verbatim()) or storage.has_gaps()


def _read(source: View, desc: Desc) -> Iterator[Array]:
    """Read a source that is in a file, which is then neither mapped nor kept decoded."""
    old, buffer, offset = source
    stored = buffer.stored() if isinstance(buffer, FileBuffer | LazyBuffer) else None
    if stored is None or stored.shadowed or not old.nbytes:
        yield from _converted(source, desc)
    elif _keeps_order(source, desc) and not (isinstance(buffer, LazyBuffer) and buffer.is_whole):
        for start in range(0, old.nbytes, _READ):
            data = np.empty(min(_READ, old.nbytes - start), np.uint8)
            stored.source.read_into(data, stored.start + offset + start)
            flat = Desc(data.size // old.dtype.itemsize, old.dtype)
            yield from _converted(View(flat, Buffer(data)), Desc(flat.shape, desc.dtype))
    elif isinstance(buffer, LazyBuffer) or old.nbytes <= 4 * _READ:
        data = new_space(stored.source.name, old.nbytes)
        stored.source.read_into(data, stored.start + offset)
        yield from _converted(View(old, Buffer(data)), desc)
    else:
        yield from _gathered(source, desc) or _converted(source, desc)


def _keeps_order(source: View, desc: Desc) -> bool:
    """Return whether each element stays where it is, whatever happens to its type."""
    old = source.desc
    is_plain = not (old.blocks or desc.blocks) and is_dense(old) and old.strides == desc.strides
    return is_plain or Storage(source, desc, []).is_verbatim()


def _gathered(source: View, desc: Desc) -> Iterator[Array] | None:
    """Return slabs that are each read from all over the source, if that is worth it."""
    if not is_dense(desc):
        return None
    parts = list(pieces(View(desc, source.buffer), source, 2 * _READ, in_order=True))
    if max([part.desc.nbytes for part, _ in parts]) > _MAX_PART:
        return None
    if sum([gather_cost(old.desc) for _, old in parts]) > _MAX_PASSES * source.desc.nbytes:
        return None

    def slab(part: View, old: View) -> Array:
        values = gather(old, tuple(map(range, old.desc.shape)))
        return converted(view_of_array(values), part.desc).bytes()

    return itertools.starmap(slab, parts)


def _converted(source: View, desc: Desc) -> Iterator[Array]:
    if Storage(source, desc, []).is_verbatim():
        if source.buffer.device == CPU:
            yield source.bytes()
            return
        source = source.flat()
        desc = source.desc
    if not is_dense(desc):
        yield converted(source, desc).bytes()
        return
    for part, counterpart in pieces(View(desc, source.buffer), source, SLAB, in_order=True):
        yield converted(counterpart, part.desc).bytes()
