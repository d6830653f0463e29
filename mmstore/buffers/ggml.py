"""The values of GGML's quantized blocks, which the `gguf` package computes a piece at a time."""

import functools
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import Stored, View
from mmstore.buffers.fallible import FallibleBuffer
from mmstore.errors import MismatchError, UnsupportedError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name
from mmstore.optional import import_extra

_PIECE = 1 << 17  # values at a time, so that the library's temporaries stay in the cache


class Blocks(NamedTuple):
    """Rows of blocks of the GGML type `kind`. Messages call them `title`."""

    view: View
    kind: str
    is_big_endian: bool
    title: str


class Dequantized(FallibleBuffer):
    """The values of `blocks`, as `desc`. Every refusal waits until they are wanted."""

    def __init__(self, name: str, blocks: Blocks, desc: Desc) -> None:
        super().__init__(name, desc.nbytes, "r", functools.partial(_read, blocks, desc))
        self.blocks, self._desc = blocks, desc

    def stored(self) -> Stored | None:
        ours, theirs = super().stored(), self.blocks.view.buffer.stored()
        if ours and theirs:
            return ours._replace(unsealed=theirs.unsealed, doubt=theirs.doubt)
        return ours

    def check(self) -> bool | None:
        buffer = self.blocks.view.buffer
        stored = buffer.stored()
        verdict = _holds(stored, buffer.nbytes) if stored and stored.sums else buffer.check()
        if verdict is not False:
            _codec(self.blocks, self._desc)
        return verdict

    def rehearse(self, verify: bool) -> None:
        _codec(self.blocks, self._desc)
        if self._desc.dtype == np.float16:  # the one type that the values can overflow
            self.try_decoding()

    def is_only_in_file(self) -> bool:
        return self.blocks.view.buffer.is_only_in_file()

    def is_stale(self) -> bool:
        return self.blocks.view.buffer.is_stale()


def _holds(stored: Stored, nbytes: int) -> bool:
    for at, expected in zip(range(0, nbytes, stored.block), stored.sums, strict=False):
        data = np.empty(min(stored.block, nbytes - at), np.uint8)
        stored.source.read_into(data, stored.start + at)
        if expected and xxhash.xxh3_64_hexdigest(data.data) != expected:
            return False
    return True


def _codec(blocks: Blocks, desc: Desc) -> tuple[Any, int, int]:
    """Return the function that dequantizes, and the values and the bytes in one block."""
    gguf, old = import_extra("gguf", "gguf", blocks.title), blocks.view.desc
    try:
        kind = gguf.GGMLQuantizationType[blocks.kind]
        count, size = gguf.GGML_QUANT_SIZES[kind]
        decode = functools.partial(gguf.quants.dequantize, qtype=kind)
        decode(np.zeros((1, size), np.uint8))
    except (KeyError, NotImplementedError):
        raise UnsupportedError(
            f"{blocks.title} has the type {blocks.kind}, which the installed gguf cannot "
            "dequantize. Upgrade that package, or leave the tensor out"
        ) from None
    if blocks.is_big_endian:
        raise UnsupportedError(
            f"{blocks.title} is from a big-endian file, and gguf dequantizes only little-endian "
            "blocks. Run `gguf-convert-endian FILE little` on a copy of that file"
        )
    is_whole = not desc.shape[-1] % count and desc.shape[-1] // count * size == old.shape[-1]
    if not is_whole or old != Desc(old.shape, old.dtype) or blocks.view.buffer.device != "cpu":
        raise UnsupportedError(
            f"{blocks.title} is {old}, which is not whole rows of {blocks.kind} blocks in host "
            "memory. Dequantize the tensor as its GGUF file has it"
        )
    return decode, count, size


def _read(blocks: Blocks, desc: Desc, out: Array, offset: int) -> None:
    decode, count, size = _codec(blocks, desc)
    width, step = count * desc.dtype.itemsize, _PIECE // count
    (_, buffer, base), end = blocks.view, offset + out.size
    stored, stop = buffer.stored(), -(-end // width)
    for first in range(offset // width, stop, step):
        packed, at = np.empty(min(step, stop - first) * size, np.uint8), base + first * size
        if stored and not stored.shadowed:  # and so no page stays mapped
            stored.source.read_into(packed, stored.start + at)
        else:
            packed[:] = buffer.data[at : at + packed.size]
        with np.errstate(all="ignore"):
            exact = decode(packed.reshape(1, -1)).reshape(-1)
            values = exact.astype(desc.dtype, copy=False)
        if desc.dtype == np.float16 and (lost := np.isinf(values) & np.isfinite(exact)).any():
            raise MismatchError(
                f"{blocks.title} has the value {exact[lost][0].item()!r}, which "
                f"{dtype_name(desc.dtype)} cannot hold. Choose a wider type"
            )
        start = first * width
        low, high = max(start, offset), min(start + values.nbytes, end)
        out[low - offset : high - offset] = values.view(np.uint8)[low - start : high - start]
