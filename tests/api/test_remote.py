import functools
import gc
import gzip
import http.server
import io
import itertools
import sys
import threading
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import torch
from fsspec.implementations.memory import MemoryFileSystem

import mmstore as mm
from mmstore.files import fsspec as urls
from mmstore.files.stream import Stream

URL = "watched://run/a.mms"
PAGE = 64 << 10


class Watched(MemoryFileSystem):
    """A file system in memory that logs each range, and calls `before` ahead of reading it."""

    protocol = "watched"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("watched://"))

    def cat_file(self, path, start=None, end=None):
        self.before(start, end)
        data = super().cat_file(path, start, end)
        self.ranges.append((start or 0, len(data)))
        return data

    def fetched(self):
        """Return how many bytes have been read, having checked that none was read twice."""
        ranges, self.ranges = sorted(self.ranges), []
        assert all(a + n <= b for (a, n), (b, _) in itertools.pairwise(ranges))
        return sum(count for _, count in ranges)


@pytest.fixture(autouse=True)
def fs(monkeypatch):
    monkeypatch.setattr(urls, "PAUSES", (0,))
    fsspec.register_implementation("watched", Watched, clobber=True)
    fs = fsspec.filesystem("watched")
    fs.store, fs.pseudo_dirs, fs.ranges, fs.before = {}, [""], [], lambda *_: None
    yield fs
    fs.store.clear()


def arrays(seed=0, count=6, size=300_000):
    rng = np.random.default_rng(seed)
    return {f"layer{k}": rng.random(size + k, "float32") for k in range(count)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), array)


WRITERS = {
    "native": mm.save,
    "safetensors": safetensors.numpy.save_file,
    "npz": lambda state, path: np.savez(path, **state),
    "compressed-npz": lambda state, path: np.savez_compressed(path, **state),
    "torch": lambda state, path: torch.save({k: torch.tensor(v) for k, v in state.items()}, path),
}


def upload(fs, folder, format, state):
    WRITERS[format](state, path := folder / ("a.npz" if "npz" in format else "a"))
    fs.pipe_file(URL, path.read_bytes())


@pytest.mark.parametrize("format", WRITERS)
def test_no_byte_is_fetched_twice_and_select_fetches_little(fs, tmp_path, format):
    upload(fs, tmp_path, format, state := arrays())
    assert_same(mm.load(URL), state)
    assert fs.fetched() <= fs.size(URL)
    assert_same(mm.load(URL, into=arrays(1)), state)
    assert fs.fetched() <= fs.size(URL)
    assert_same(mm.load(URL, select="layer2"), {"layer2": state["layer2"]})
    # A zip archive has a header before each member.
    pages = 2 if format in ("native", "safetensors") else 4 + len(state)
    assert fs.fetched() <= state["layer2"].nbytes + pages * PAGE


@pytest.mark.parametrize("format", ["native", "safetensors", "npz"])
@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_url_gets_the_bytes_that_a_channel_does(tmp_path, protocol, format):
    url, state = f"{protocol}://{tmp_path}/é [1].{format}", arrays(size=10)
    mm.save(arrays(1), url)
    mm.save(state, url)
    mm.save(state, stream := io.BytesIO(), format=format)
    fs, name = fsspec.url_to_fs(url)
    assert fs.cat_file(name) == stream.getvalue()
    assert_same(mm.load(url), state)
    fs.rm_file(name)


def test_small_tensors_share_requests(fs):
    mm.save(state := arrays(count=2000, size=100), URL)
    assert_same(mm.load(URL), state)
    assert len(fs.ranges) < 10


def test_a_large_tensor_comes_in_parallel_pieces_with_little_memory(fs):
    mm.save(array := np.arange(20 << 20, dtype="int32"), URL)
    meeting, met = threading.Barrier(4, timeout=60), []

    def meet(start, end):
        assert end - start <= 8 << 20
        if end - start > 1 << 20 and not met:
            met.append(meeting.wait())

    fs.before = meet
    tracemalloc.start()
    try:
        found = mm.load(URL)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes + (70 << 20)
    finally:
        tracemalloc.stop()
    assert met and np.array_equal(found, array)


def test_a_changed_store_and_its_snapshots_load(fs, path, tmp_path):
    with mm.open(path, "w") as store:
        store.update(old := arrays())
        store.snapshot("old")
        store["layer1"] = new = np.ones(3)
    fs.pipe_file(URL, path.read_bytes())
    assert_same(mm.load(URL, at="old"), old)
    assert_same(mm.load(mm.transfer(URL, tmp_path / "copy.mms")), {**old, "layer1": new})
    with pytest.raises(mm.MismatchError, match=r"a.mms has no snapshot 'new'"):
        mm.load(URL, at="new")


def test_ties_empty_tensors_and_gzip(fs):
    base = np.arange(10.0)
    mm.save(state := {"a": base[:6], "b": base[4:], "none": np.ones(0)}, URL)
    assert_same(found := mm.load(URL), state)
    assert np.shares_memory(found["a"], found["b"])
    fs.pipe_file(URL, gzip.compress(fs.cat_file(URL)))
    assert_same(mm.load(URL), state)


@pytest.mark.parametrize("cut", [False, True], ids=["rotted", "truncated"])
def test_damage_is_refused_and_the_target_untouched(fs, cut):
    mm.save(arrays(), URL)
    data = fs.cat_file(URL)
    fs.pipe_file(URL, data[:-99] if cut else data[:2_000_000] + b"rot" + data[2_000_003:])
    with pytest.raises(mm.CorruptError, match=f"{URL}.*{'cut short' if cut else 'layer1'}"):
        mm.load(URL, into=(target := arrays(1)))
    assert_same(target, arrays(1))


@pytest.mark.parametrize("format", ["native", "safetensors", "torch"])
@pytest.mark.parametrize("size", [300_000, 10], ids=["same-size", "shorter"])
def test_an_object_replaced_in_mid_read_gives_no_mixed_values(fs, tmp_path, format, size):
    def replace(start, _):
        if len(fs.ranges) >= 1 and 0 < start < 6_000_000:
            fs.before = lambda *_: None
            upload(fs, tmp_path, format, arrays(1, size=size))

    upload(fs, tmp_path, format, arrays())
    fs.before = replace
    assert_same(mm.load(URL), arrays(1, size=size))


def test_an_object_that_is_always_being_replaced_is_busy(fs, tmp_path):
    upload(fs, tmp_path, "safetensors", arrays())
    fs.before = lambda start, _: start and upload(fs, tmp_path, "safetensors", arrays())
    with pytest.raises(mm.BusyError, match="replaced while it was being read"):
        mm.load(URL, into=(target := arrays(1)))
    assert_same(target, arrays(1))


@pytest.mark.parametrize("format", WRITERS)
def test_a_failed_download_leaves_the_target_untouched(fs, tmp_path, format):
    def drop(start, end):
        if start <= 5_000_000 < end:
            raise ConnectionResetError

    upload(fs, tmp_path, format, arrays())
    fs.before = drop
    with pytest.raises(ConnectionResetError):
        mm.load(URL, into=(target := arrays(1)))
    assert_same(target, arrays(1))


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("protocol", ["watched", "file"])
def test_a_failed_upload_leaves_the_old_object(tmp_path, monkeypatch, protocol, failure):
    url, write = f"{protocol}://{tmp_path}/a.mms", Stream.write
    mm.save(arrays(), url)

    def failing(channel, data, offset):
        write(channel, data, offset)
        assert_same(mm.load(url), arrays())
        if offset > 2_000_000:
            raise failure

    monkeypatch.setattr(Stream, "write", failing)
    with pytest.raises(failure):
        mm.save(arrays(1), url)
    gc.collect()
    assert_same(mm.load(url), arrays())
    assert len(fsspec.filesystem(protocol).ls(str(tmp_path))) == 1


def test_a_web_server_that_ignores_ranges_is_read(tmp_path):
    mm.save(state := arrays(), tmp_path / "a.mms")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            assert_same(mm.load(f"http://127.0.0.1:{server.server_port}/a.mms?download=1"), state)
        finally:
            server.shutdown()


def test_a_chained_url_is_read(fs):
    mm.save(state := arrays(), stream := io.BytesIO())
    with fs.open("a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.mms", stream.getvalue())
    assert_same(mm.load("zip://a.mms::watched://a.zip"), state)


def test_what_is_not_a_file_is_named(fs):
    with pytest.raises(FileNotFoundError, match=URL):
        mm.load(URL)
    fs.pipe_file(URL, b"")
    with pytest.raises(mm.FormatError, match=f"{URL} is empty"):
        mm.load(URL)
    with pytest.raises(mm.UnsupportedError, match="is a directory"):
        mm.load("watched://run")
    with pytest.raises(IsADirectoryError):
        mm.save({}, "watched://run")


MAPPERS = {
    "open": mm.open,
    "mmap": lambda url: mm.load(url, mmap=True),
    "map_tensor": lambda url: mm.map_tensor(url, mm.Desc(1)),
    "map_network": lambda url: mm.map_network(url, {}),
}


@pytest.mark.parametrize("call", MAPPERS)
def test_mapping_a_url_points_to_load(call):
    mm.save(arrays(size=1), URL)
    with pytest.raises(mm.UnsupportedError, match="load"):
        MAPPERS[call](URL)


def test_a_missing_package_is_named(monkeypatch):
    absent = {"class": "no_such_package.FileSystem", "err": "Install nosuchfs"}
    monkeypatch.setitem(sys.modules["fsspec.registry"].known_implementations, "absent", absent)
    with pytest.raises(mm.UnsupportedError, match=r"absent://.*Install nosuchfs"):
        mm.load("absent://a.mms")
    with pytest.raises(mm.UnsupportedError, match="not known"):
        mm.save({}, "unheard://a.mms")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(mm.UnsupportedError, match=r"mmstore\[fsspec\]"):
        mm.Checkpoints("memory://run")
