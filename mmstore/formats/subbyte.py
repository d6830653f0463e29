"""Values of 4 or 6 bits, between one to a byte and packed with no gaps, lowest bits first.

That is the order of torch's float4_e2m1fn_x2. safetensors states none for its 6-bit types, whose
bytes survive a copy in any case.
"""

import math

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.copy.slabs import slabs_as
from mmstore.errors import MismatchError
from mmstore.files.local import Readable
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name

_STEP = 1 << 18  # values at a time, which fill whole bytes at any width


def pack(values: Array, bits: int) -> Array:
    """Return the bytes that flat uint8 `values` fill.

    >>> pack(np.array([1, 2], "u1"), 4).tobytes().hex(), pack(np.array([63, 0, 0, 1], "u1"), 6)
    ('21', array([63,  0,  4], dtype=uint8))
    """
    return _regrouped(values, bits, 8)


def unpack(data: Array, bits: int) -> Array:
    """Undo `pack`."""
    return _regrouped(data, 8, bits)


def _regrouped(parts: Array, old: int, new: int) -> Array:
    span = math.lcm(old, new)
    columns = parts.reshape(-1, span // old).T
    words = np.zeros(columns.shape[1], np.uint32)
    for index, column in enumerate(columns):
        words |= column.astype(np.uint32) << index * old
    pieces = [(words >> shift & 2**new - 1).astype(np.uint8) for shift in range(0, span, new)]
    return np.stack(pieces, axis=1).reshape(-1)


def unpacked(source: Readable, start: int, desc: Desc, bits: int, mode: str) -> View:
    """Return the row-major `desc` whose values are packed at `start`. None is read yet."""
    group = 8 // math.gcd(bits, 8)

    def read(out: Array, offset: int) -> None:
        for at in range(0, out.size, _STEP):
            part, skipped = out[at : at + _STEP], (offset + at) % group
            count = -(-(skipped + part.size) // group) * group
            data = np.empty(count * bits // 8, np.uint8)
            source.read_into(data, start + (offset + at - skipped) * bits // 8)
            part[:] = unpack(data, bits)[skipped : skipped + part.size]

    return View(desc, LazyBuffer(source.name, desc.nbytes, mode, read))


def packed_bytes(view: View, desc: Desc, bits: int, title: str) -> View:
    """Return the bytes that `view` fills as the row-major `desc`. Messages call it `title`."""
    flat, group = Desc(desc.nbytes * bits // 8, "uint8"), 8 // math.gcd(bits, 8)

    def fill(out: Array) -> None:
        rest: Array = np.empty(0, np.uint8)
        for slab in slabs_as(view, desc):
            for at in range(0, slab.size, _STEP):
                values = np.concatenate([rest, slab[at : at + _STEP]])
                if values.max() >> bits:
                    raise MismatchError(
                        f"{title} has the byte {values.max():#x}, which is no "
                        f"{dtype_name(desc.dtype)}. If it is packed already, save it as uint8"
                    )
                whole, rest = np.split(values, [values.size - values.size % group])
                data = pack(whole, bits)
                out[: data.size], out = data, out[data.size :]

    return View(flat, LazyBuffer.whole(title, flat.nbytes, "r", fill))
