"""Large transfers to and from files that the page cache does not have."""

import io
import mmap
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.copy import read as blocks
from mmstore.copy import readahead
from mmstore.files.local import LocalFile
from mmstore.system.file import File

fcntl = pytest.importorskip("fcntl")
RANDOM = np.random.default_rng(0)
STATE = {str(n): RANDOM.integers(0, 256, n, np.uint8) for n in (5, 9_000_001, 77, 600_000, 2 << 20)}


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return LocalFile(File.open(str(path), os.O_RDONLY))


def test_a_file_written_in_pieces_is_what_a_channel_gets(path):
    mm.save(STATE, path, sync=False)
    mm.save(STATE, channel := io.BytesIO())
    assert path.read_bytes() == channel.getvalue()


def test_a_load_from_the_disk_leaves_the_file_cached_and_unmapped(path, monkeypatch):
    mm.save(STATE, path)
    if not readahead.is_on_disk(evict(path), 0, 8 << 20):
        pytest.skip("this file system keeps every file in memory")
    calls, populate = [], readahead.populate
    monkeypatch.setattr(readahead, "populate", lambda *a: calls.append(a) or populate(*a))
    loaded = mm.load(path)
    assert calls and all(np.array_equal(loaded[name], STATE[name]) for name in STATE)
    assert str(path) not in Path("/proc/self/maps").read_text()
    calls.clear()
    mm.load(path)
    assert not calls


def test_an_image_that_fills_its_file_as_it_goes_is_never_read_past(path):
    class Lazy(LocalFile):
        def read_into(self, out, offset):
            out[:] = 7

    path.write_bytes(bytes(4 << 20))
    pages = np.frombuffer(mmap.mmap(-1, 3 << 20), np.uint8)
    readahead.PageReader().read(Lazy(evict(path).file), 0, 2 << 20, pages)
    assert (pages[: 2 << 20] == 7).all()


def test_pages_of_a_partly_cached_file_bypass_the_cache_only_where_it_lacks_them(path, monkeypatch):
    monkeypatch.setattr(readahead, "_REGION", size := 4 << 20)
    path.write_bytes(data := RANDOM.bytes(3 * size))
    image = evict(path)
    if not (readahead.is_on_disk(image, 0, size) and image.file.direct(os.O_RDONLY)):
        pytest.skip("this file system cannot be read past its cache")
    with open(path, "r+b", 0) as file:  # a read would also fetch its neighbours
        os.pwrite(file.fileno(), data[size : 2 * size], size)
    cached, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *a: cached.append(a[2]) or read_into(*a))
    reader, pages = readahead.PageReader(), np.frombuffer(mmap.mmap(-1, size), np.uint8)
    for start in range(7, len(data), size // 2):
        nbytes = min(size // 2, len(data) - start)
        reader.read(image, start, nbytes, pages)
        assert pages[7 : 7 + nbytes].tobytes() == data[start : start + nbytes]
    assert cached == [size + 7, size + size // 2 + 7]


def test_reading_ahead_keeps_its_distance_and_ends_with_the_reader(monkeypatch):
    def read():
        for wanted in (readahead._LEAD, readahead._LEAD + 1):
            while len(fetched) < wanted:
                time.sleep(0.001)
            time.sleep(0.02)
            assert sorted(fetched) == spans[:wanted]
            if wanted == readahead._LEAD:
                ahead.advance()
        raise KeyboardInterrupt

    spans, fetched = [("file", k << 22, k + 1 << 22) for k in range(100)], []
    monkeypatch.setattr(readahead, "is_on_disk", lambda *_: True)
    monkeypatch.setattr(readahead, "cache", lambda *span: fetched.append(span))
    with pytest.raises(KeyboardInterrupt):
        (ahead := readahead.ReadAhead(spans)).beside(read)
    assert len(fetched) <= readahead._LEAD + 2


@pytest.mark.parametrize(("sync", "is_amd"), [(False, False), (False, True), (True, False)])
def test_a_large_file_of_ragged_tensors_is_what_a_channel_gets(path, monkeypatch, sync, is_amd):
    monkeypatch.setattr("mmstore.copy.write.is_amd", lambda: is_amd)
    sizes = [*RANDOM.integers(1, 70_000, 300), (4 << 20) + 1, 9, 4 << 20, 17 << 20, 3]
    state = {str(k): RANDOM.integers(1, 256, n, np.uint8) for k, n in enumerate(sizes)}
    cached, write = [], File.write

    def counted(file, data, offset):
        if not fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_DIRECT:
            cached.append(len(data))
        write(file, data, offset)

    monkeypatch.setattr(File, "write", counted)
    mm.save(state, path, sync=sync)
    mm.save(state, channel := io.BytesIO())
    assert path.read_bytes() == channel.getvalue()
    if sync and File.open(str(path), os.O_RDONLY).direct():
        assert sum(cached) < sum(sizes) / 3


def test_ctrl_c_ends_a_load_from_the_disk_at_the_next_batch(path, monkeypatch):
    def advance(ahead):
        if not steps:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        steps.append(step(ahead))
        return steps[-1]

    mm.save({"a": np.ones(20 << 20, np.uint8)}, path, sync=False)
    steps, step = [], readahead.ReadAhead.advance
    monkeypatch.setattr(readahead, "is_on_disk", lambda *_: True)
    monkeypatch.setattr(readahead.ReadAhead, "advance", advance)
    monkeypatch.setattr(blocks, "threads_for", lambda _: 1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mm.load(path, into={"a": (target := np.zeros(20 << 20, np.uint8))}, verify=False)
    finally:
        signal.signal(signal.SIGINT, before)
    assert steps and not target[8 << 20 :].any()
