"""Streams: file-like objects, pipes and sockets, and the temporary files that spool them."""

import errno
import io
import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from mmstore.errors import CorruptError, FormatError, UnsupportedError
from mmstore.files.local import BytesFile, LocalFile
from mmstore.layout.desc import MAX_BYTES
from mmstore.optional import if_imported
from mmstore.system.file import Bytes, File, cut_short, is_regular, wait_until_ready
from mmstore.system.threads import CHUNK

_URL = re.compile(r"[a-zA-Z][\w+.-]+(::[\w+.-]+)*://")
_METADATA_BASE, _METADATA_PER_BYTE = 4 << 20, 32  # the names of tensors compress about 20 times


def is_url(file: object) -> bool:
    """Return whether `file` is text that starts with a protocol.

    >>> [is_url(file) for file in ("s3://bucket/a.mms", "runs/a://b", "a.mms")]
    [True, False, False]
    """
    return isinstance(file, str) and _URL.match(file) is not None


def is_stream(value: object) -> bool:
    """Return whether `value` is a socket or has a file's `read` or `write`."""
    # A network may have layers called `read` and `write`, a mapping may offer keys as methods,
    # and some path classes have such methods too.
    if isinstance(value, Mapping | os.PathLike) or hasattr(type(value), "state_dict"):
        return False
    methods = ("read", "readinto", "write")
    return _is_socket(value) or any(callable(getattr(value, m, 0)) for m in methods)


def _is_socket(value: object) -> bool:
    return isinstance(value, if_imported("socket", "socket"))


def stream_name(stream: Any) -> str:
    """Return what messages call `stream`."""
    name = getattr(stream, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes) else f"<{type(stream).__name__}>"


def regular_descriptor(stream: Any) -> int | None:
    """Return the descriptor of the file on disk whose very bytes `stream` reads and writes."""
    stream = _unwrapped(stream)
    # Not any `fileno`: a gzip file has one too.
    buffered = type(stream) in (io.BufferedReader, io.BufferedRandom, io.BufferedWriter)
    if type(stream.raw if buffered else stream) is not io.FileIO:
        return None
    fd: int = stream.fileno()
    return fd if is_regular(fd) else None


def _unwrapped(stream: Any) -> Any:
    is_wrapper = isinstance(stream, if_imported("tempfile", "_TemporaryFileWrapper"))
    return stream.file if is_wrapper else stream


def unpacking_errors() -> tuple[type[Exception], ...]:
    """Return what a stream that unpacks raises at damage."""
    return (EOFError, zlib.error, *if_imported("gzip", "BadGzipFile"))


def stream_as_file(stream: Any, mode: str) -> LocalFile | None:
    """Return what is left to read of `stream`, if it allows random access."""
    if type(stream) is io.BytesIO:
        return BytesFile(stream.getvalue(), stream_name(stream), stream.tell())
    fd = regular_descriptor(stream)
    if fd is None:
        return None
    stream.flush()
    return LocalFile(File.behind(fd, stream_name(stream), os.O_RDONLY), mode, stream.tell())


class Stream:
    """A stream, read or written at offsets that only go forward. It never reads ahead."""

    def __init__(self, stream: Any, action: str) -> None:
        self.name = stream_name(stream)
        self._stream = stream
        self.position = 0
        self._peeked = b""
        if isinstance(_unwrapped(stream), io.TextIOBase):
            raise UnsupportedError(
                f"{self.name} is a text stream; open it in binary mode, or pass its `buffer`"
            )
        if _is_socket(stream):
            return
        able = getattr(stream, {"read": "readable", "write": "writable"}[action], None)
        if not (able() if able else hasattr(stream, action) or hasattr(stream, action + "into")):
            raise UnsupportedError(f"{self.name} is not open to {action}; open it in such a mode")

    def peek(self, nbytes: int) -> bytes:
        """Return the first `nbytes`, or all that there is, and keep them for `read_into`."""
        while len(self._peeked) < nbytes:
            piece = memoryview(bytearray(nbytes - len(self._peeked)))
            if not (count := self._read_some(piece)):
                break
            self._peeked += piece[:count]
        return self._peeked[:nbytes]

    def read_into(self, out: Bytes, offset: int) -> None:
        """Skip to `offset` and fill `out`, or raise `CorruptError` if the stream ends first."""
        while self.position < offset:
            self.read_into(bytearray(min(offset - self.position, CHUNK)), self.position)
        assert offset == self.position
        rest = memoryview(out)  # type: ignore[arg-type]
        while rest:
            if not (count := self.read_some(rest[:CHUNK])):
                raise cut_short(self.name, self.position, offset + len(out))
            rest = rest[count:]

    def read_some(self, out: memoryview) -> int:
        """Put the next bytes at the start of `out`, and return how many: none at the end."""
        if self._peeked:
            count = min(len(out), len(self._peeked))
            out[:count], self._peeked = self._peeked[:count], self._peeked[count:]
        else:
            count = self._read_some(out)
        self.position += count
        return count

    def write(self, data: Bytes, offset: int) -> None:
        """Write zeros up to `offset`, and then all of `data`."""
        stream = self._stream
        if self.position < offset:
            self.write(bytes(offset - self.position), self.position)
        assert offset == self.position
        # A copy for a writer of unknown make, which may keep what it is given.
        known = _is_socket(stream) or type(stream).__module__ in ("_io", "socket")
        rest = memoryview(data)  # type: ignore[arg-type]
        while rest:
            piece = rest if known else bytes(rest[: 1 << 20])
            try:
                count = (stream.send if _is_socket(stream) else stream.write)(piece)
            except BlockingIOError as error:
                count = getattr(error, "characters_written", 0)
                self._wait(write=True)
            else:
                if count == 0:
                    raise OSError(errno.EIO, "The channel takes no more bytes", self.name)
                if count is None and isinstance(stream, io.RawIOBase):
                    count = 0
                    self._wait(write=True)
                count = len(piece) if count is None else count
            rest, self.position = rest[count:], self.position + count

    def flush(self, *, sync: bool) -> None:
        """Pass on what is buffered, and with `sync` to the disk if there is one behind it."""
        while hasattr(self._stream, "flush"):
            try:
                self._stream.flush()
                break
            except BlockingIOError:
                self._wait(write=True)
        if sync and (fd := regular_descriptor(self._stream)) is not None:
            File.duplicate(fd, self.name).sync()

    def _read_some(self, out: memoryview) -> int:
        stream = self._stream
        while True:
            count: int | None = None
            try:
                if _is_socket(stream):
                    count = stream.recv_into(out)
                elif hasattr(stream, "readinto"):
                    count = stream.readinto(out)
                elif (piece := stream.read(len(out))) is not None:
                    count = len(piece)
                    out[:count] = piece
            except BlockingIOError:
                pass
            except unpacking_errors() as error:
                raise CorruptError(
                    f"{self.name}: the compressed data is cut short or damaged ({error}). "
                    "Copy or download it again"
                ) from None
            if count is not None:
                return count
            self._wait(write=False)

    def _wait(self, *, write: bool) -> None:
        """Wait until a non-blocking stream can go on."""
        try:
            fd = self._stream.fileno()
        except (AttributeError, OSError):
            raise BlockingIOError(errno.EAGAIN, "The channel would block", self.name) from None
        wait_until_ready(fd, write=write)


def temporary_file(name: str) -> LocalFile:
    """Return an empty file that vanishes with its last view, to hold what a stream sent."""
    return LocalFile(File.temporary(name), "r+")


def spool(
    stream: Stream,
    head: bytes,
    size: int | None,
    limit: int = MAX_BYTES,
    each: Callable[[int], None] | None = None,
) -> LocalFile:
    """Return a copy of the first `size` bytes of `stream`, of which `head` has been read.

    Without a `size` it is a copy of all that is left, or of the first `limit` bytes of that.
    `each` hears how many bytes each piece has.
    """
    local = temporary_file(stream.name)
    local.file.write(head, 0)
    piece, offset = memoryview(bytearray(CHUNK)), len(head)
    stop = limit if size is None else size
    while offset < stop and (count := stream.read_some(piece[: stop - offset])):
        local.file.write(piece[:count], offset)
        offset += count
        if each:
            each(count)
    if size is not None and offset < size:
        raise cut_short(stream.name, offset, size)
    local.make_read_only()
    return local


class FileStream(io.RawIOBase):
    """A `LocalFile` as a seekable file-like object, for the parsers of the standard library."""

    def __init__(self, local: LocalFile) -> None:
        self._local, self._size, self._at = local, local.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        # A length from a damaged file must not decide how much is allocated.
        left = max(0, self._size - self._at)
        return super().read(left if size is None or size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        if out := memoryview(buffer)[: max(0, self._size - self._at)]:
            self._local.read_into(out, self._at)
        self._at += len(out)
        return len(out)


class GunzippedFile(LocalFile):
    """A temporary `file` with the bytes that were inside gzip: in a file, or in a stream."""

    def __init__(self, file: File, packed: LocalFile | Stream, base: int = 0) -> None:
        super().__init__(file, packed.mode if isinstance(packed, LocalFile) else "r", base)
        self.packed = packed

    def drop_descriptor(self, stop: int = 0) -> None:
        super().drop_descriptor(stop)
        if isinstance(self.packed, LocalFile):
            self.packed.drop_descriptor()


def on_disk(local: LocalFile) -> LocalFile:
    """Return the file that was opened to get `local`."""
    packed = local.packed if isinstance(local, GunzippedFile) else local
    return packed if isinstance(packed, LocalFile) else local


def packed_size(local: LocalFile) -> int:
    """Return how many bytes were read to get `local`, which for gzip may be a thousandth."""
    packed = local.packed if isinstance(local, GunzippedFile) else local
    return packed.size() if isinstance(packed, LocalFile) else packed.position


def check_metadata(name: str, nbytes: int, local: object) -> None:
    """Refuse `nbytes` of JSON that are out of all proportion to the file that they came from.

    Parsed, each byte can take 70, and deflate packs a thousand in one.
    """
    if isinstance(local, LocalFile) and nbytes > _METADATA_BASE:
        limit = _METADATA_BASE + _METADATA_PER_BYTE * packed_size(local)
        if nbytes > limit:
            raise FormatError(
                f"{name}: its metadata unpacks to {nbytes:,} bytes or more, past the limit of "
                f"{limit:,} for a file of its size. If you trust it, decompress it first"
            )
