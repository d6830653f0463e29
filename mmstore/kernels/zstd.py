"""Single zstd frames, through the zstandard package or else the standard library.

zstandard writes straight into an array, but has no wheel for free-threaded Python. No marker can
tell that build from the other, so from Python 3.14, which has `compression.zstd`, it is optional.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import Array

WINDOW_LOG = 20
_MAGIC = b"\x28\xb5\x2f\xfd"
# Exponents and steps have a skewed histogram and no repeats, so matching is all but off.
_UNMATCHED = {"strategy": 1, "min_match": 7, "hash_log": 6, "window_log": WINDOW_LOG}  # 1 is fast


class FrameError(ValueError):
    """A frame breaks the rules of zstd. The message is only the cause."""


class Frame(NamedTuple):
    """What the headers of a frame and of its blocks state, in bytes."""

    content_size: int | None
    window_size: int
    end: int  # past the bytes given, if those are cut short


def parse_frame(frame: memoryview) -> Frame:
    """Read the headers that RFC 8878 specifies, and no content. Raises `FrameError`.

    >>> parse_frame(memoryview(b"\\x28\\xb5\\x2f\\xfd\\x20\\x05\\x2b\\x00\\x00a"))
    Frame(content_size=5, window_size=5, end=10)
    """
    if len(frame) < 6 or frame[:4] != _MAGIC:
        raise FrameError("it does not start with a frame's header")
    flags = frame[4]
    is_one_segment, has_checksum = flags >> 5 & 1, flags >> 2 & 1
    width = (is_one_segment, 2, 4, 8)[flags >> 6]
    at = 6 - is_one_segment + (0, 1, 2, 4)[flags & 3] + width  # past a dictionary's number too
    size = int.from_bytes(frame[at - width : at], "little") + (256 if width == 2 else 0)
    window = size if is_one_segment else (8 + (frame[5] & 7)) << 7 + (frame[5] >> 3)
    is_last = 0
    while not is_last and at <= len(frame):
        header = int.from_bytes(frame[at : at + 3], "little")
        is_last, is_run = header & 1, header >> 1 & 3 == 1
        at += 3 + (1 if is_run else header >> 3)
    return Frame(size if width else None, window, at + 4 * has_checksum)


class Zstd(Protocol):
    """Compresses and decompresses, for one caller at a time."""

    def compress(self, data: Array, room: Array, matches: bool) -> Array | None:
        """Return a frame, which may lie in `room`, or None unless it is shorter than `room`.

        It states the length of `data`. Repeats are sought only with `matches`.
        """

    def decompress(self, frame: memoryview, data: Array) -> bool:
        """Fill `data`, and return whether the frame had enough. Raises `FrameError`."""


class _Package:
    def __init__(self, zstandard: Any) -> None:
        self._zstandard = zstandard
        self._compressors: dict[bool, Any] = {}
        self._decompressor: Any = None

    def compress(self, data: Array, room: Array, matches: bool) -> Array | None:
        if matches not in self._compressors:
            parameters = self._zstandard.ZstdCompressionParameters(**_UNMATCHED)
            options = {"level": 1} if matches else {"compression_params": parameters}
            self._compressors[matches] = self._zstandard.ZstdCompressor(**options)
        # Unlike `compress`, a reader allocates nothing, and stops when it is out of room.
        size = self._compressors[matches].stream_reader(data.data, size=len(data)).readinto(room)
        return room[:size] if size < len(room) else None

    def decompress(self, frame: memoryview, data: Array) -> bool:
        if self._decompressor is None:
            self._decompressor = self._zstandard.ZstdDecompressor(max_window_size=1 << WINDOW_LOG)
        try:
            return bool(self._decompressor.stream_reader(frame).readinto(data) == len(data))
        except self._zstandard.ZstdError as error:
            raise FrameError(error) from None


class _Standard:
    def __init__(self, zstd: Any) -> None:
        self._zstd = zstd
        self._compressors: dict[bool, Any] = {}

    def compress(self, data: Array, room: Array, matches: bool) -> Array | None:
        if matches not in self._compressors:
            chosen = {"compression_level": 1} if matches else _UNMATCHED
            options = {self._zstd.CompressionParameter[name]: n for name, n in chosen.items()}
            self._compressors[matches] = self._zstd.ZstdCompressor(options=options)
        compressor = self._compressors[matches]
        frame = compressor.compress(data.data, compressor.FLUSH_FRAME)
        return np.frombuffer(frame, np.uint8) if len(frame) < len(room) else None

    def decompress(self, frame: memoryview, data: Array) -> bool:
        decompressor = self._zstd.ZstdDecompressor()  # each takes only one frame
        try:
            content = decompressor.decompress(frame, len(data))
        except self._zstd.ZstdError as error:
            raise FrameError(error) from None
        if not decompressor.eof or len(content) != len(data):
            return False
        data[:] = np.frombuffer(content, np.uint8)
        return True


def new_zstd() -> Zstd:
    """Return new contexts. Raises `UnsupportedError` if this Python has no zstd."""
    return _library()()


@functools.cache
def _library() -> Callable[[], Zstd]:
    from mmstore.kernels.cpu.compiler import COMPILING

    with COMPILING:  # a child forked during the import would inherit its lock
        for name, kind in (("zstandard", _Package), ("compression.zstd", _Standard)):
            try:
                return functools.partial(kind, importlib.import_module(name))
            except ImportError:
                continue
    raise UnsupportedError(
        "compressed files and deltas need zstd, and this Python has no `compression.zstd`; "
        "install it with `pip install zstandard`"
    )
