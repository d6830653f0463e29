"""Large transfers to and from files that the page cache does not have."""

import io
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.memory import uncached
from mmstore.memory.files import File
from mmstore.memory.images import Image

RANDOM = np.random.default_rng(0)
STATE = {str(n): RANDOM.integers(0, 256, n, np.uint8) for n in (5, 9_000_001, 77, 600_000, 2 << 20)}


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return Image(File.open(str(path), os.O_RDONLY))


def test_a_file_written_in_pieces_is_what_a_channel_gets(path):
    mm.save(STATE, path, sync=False)
    mm.save(STATE, channel := io.BytesIO())
    assert path.read_bytes() == channel.getvalue()


def test_a_load_from_the_disk_leaves_the_file_cached_and_unmapped(path, monkeypatch):
    mm.save(STATE, path)
    if not uncached.is_on_disk(evict(path), 0, 8 << 20):
        pytest.skip("this file system keeps every file in memory")
    calls, populate = [], uncached.advice.populate
    monkeypatch.setattr(uncached.advice, "populate", lambda *a: calls.append(populate(*a)))
    loaded = mm.load(path)
    assert calls and all(np.array_equal(loaded[name], STATE[name]) for name in STATE)
    assert str(path) not in Path("/proc/self/maps").read_text()
    calls.clear()
    mm.load(path)
    assert not calls


def test_an_image_that_fills_its_file_as_it_goes_is_never_read_past(path):
    class Lazy(Image):
        def read_into(self, out, offset):
            out[:] = 7

    path.write_bytes(bytes(4 << 20))
    pages = np.frombuffer(mmap.mmap(-1, 3 << 20), np.uint8)
    uncached.PageReader().read(Lazy(evict(path).file), 0, 2 << 20, pages)
    assert (pages[: 2 << 20] == 7).all()
