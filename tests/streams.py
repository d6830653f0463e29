"""Channels of every make, each of which carries what one function writes to another."""

import gzip
import io
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mmstore as mm


class Trickle(io.RawIOBase):
    """A queue of bytes that cannot seek, and moves at most `limit` of them in one call."""

    def __init__(self, data=b"", limit=1 << 30):
        self.held, self.limit = bytearray(data), limit

    def readable(self):
        return True

    def writable(self):
        return True

    def write(self, data):
        self.held += data[: self.limit]
        return min(len(data), self.limit)

    def readinto(self, out):
        count = min(len(out), len(self.held), self.limit)
        out[:count] = self.held[:count]
        del self.held[:count]
        return count


class Bare:
    """The least that can pass for a file: `read`, and a `write` that keeps its argument."""

    def __init__(self):
        self.pieces = []

    def write(self, data):
        self.pieces.append(data)

    def read(self, size):
        if not self.pieces:
            return b""
        data = bytes(self.pieces.pop(0))
        if data[size:]:
            self.pieces.insert(0, data[size:])
        return data[:size]


def saved(obj, **options):
    stream = io.BytesIO()
    mm.save(obj, stream, **options)
    return stream.getvalue()


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def _between(sender, receiver, write, read):
    """Closing each end when its side stops keeps a failure from hanging the other."""

    def send():
        with suppress(BrokenPipeError, ConnectionResetError), sender:
            write(sender)

    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send)
        try:
            with receiver:
                return read(receiver)
        finally:
            sent.result()


def _pipe(buffering, blocking):
    def carry(folder, write, read):
        out, into = os.pipe()
        if not blocking:
            os.set_blocking(out, False)
            os.set_blocking(into, False)
        return _between(open(into, "wb", buffering), open(out, "rb", buffering), write, read)

    return carry


def _socket(blocking=True, as_file=False):
    def carry(folder, write, read):
        a, b = socket.socketpair()
        with a, b:
            a.setblocking(blocking)
            b.setblocking(blocking)
            if not as_file:
                return _between(a, b, write, read)
            sender, receiver = a.makefile("wb"), b.makefile("rb")
        return _between(sender, receiver, write, read)

    return carry


def _file(opener, **options):
    def carry(folder, write, read):
        with opener(folder / "channel", "wb", **options) as stream:
            write(stream)
        with opener(folder / "channel", "rb", **options) as stream:
            return read(stream)

    return carry


def _one_object(make):
    def carry(folder, write, read):
        write(stream := make())
        if getattr(stream, "seekable", bool)():
            stream.seek(0)
        try:
            return read(stream)
        finally:
            getattr(stream, "close", bool)()

    return carry


def _path(folder, write, read):
    write(folder / "net.mms")
    return read(str(folder / "net.mms"))


def _named_pipe(folder, write, read):
    os.mkfifo(fifo := folder / "fifo")
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(write, fifo)
        result = read(fifo)
        sent.result()
    assert fifo.is_fifo()
    return result


CHANNELS = {
    "file": _file(open),
    "unbuffered file": _file(open, buffering=0),
    "gzip": _file(gzip.open, compresslevel=1),
    "BytesIO": _one_object(io.BytesIO),
    "temporary file": _one_object(tempfile.NamedTemporaryFile),
    "spooled file": _one_object(tempfile.SpooledTemporaryFile),
    "short pieces": _one_object(lambda: Trickle(limit=61)),
    "bare object": _one_object(Bare),
    "pipe": _pipe(-1, True),
    "unbuffered pipe": _pipe(0, True),
    "non-blocking pipe": _pipe(-1, False),
    "non-blocking unbuffered pipe": _pipe(0, False),
    "socket": _socket(),
    "non-blocking socket": _socket(blocking=False),
    "socket file": _socket(as_file=True),
    "non-blocking socket file": _socket(blocking=False, as_file=True),
}
if not hasattr(os, "set_blocking"):  # as on Windows before Python 3.12
    del CHANNELS["non-blocking pipe"], CHANNELS["non-blocking unbuffered pipe"]
ROUTES = {"path": _path, **CHANNELS} | (
    {"named pipe": _named_pipe} if hasattr(os, "mkfifo") else {}
)


def sources(data, folder, name="file.bin"):
    """Return the same bytes as a path, as bytes in memory and as a channel that cannot seek."""
    (folder / name).write_bytes(data)
    return [folder / name, io.BytesIO(data), Trickle(data, limit=1000)]
