"""A few bytes of a Zarr cannot take much memory or time, whichever codec or link they use."""

import gzip
import json
import os
import shutil
import tracemalloc
import zipfile
from contextlib import contextmanager

import numcodecs
import numpy as np
import pytest
import zarr

import mmstore as mm
from mmstore.formats.zarr import nodes, reader
from tests.bits import assert_same
from tests.formats.optional import symlink
from tests.systems import WINDOWS

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")

VALUES, HUGE = np.arange(4, dtype="f4"), np.zeros(4 << 20, "f4")
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
COMPRESSORS = ["blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


@contextmanager
def refused_cheaply(error=mm.FormatError, match="limit"):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=match):
            yield
        # That is what lzma's own tables take, and less than any of the inputs stands for.
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def version_2(path, chunk, **fields):
    path.mkdir(exist_ok=True)
    document = {"zarr_format": 2, "shape": [4], "chunks": [4], "dtype": "<f4", "order": "C"}
    rest = {"fill_value": None, "compressor": None, "filters": None}
    (path / ".zarray").write_text(json.dumps({**document, **rest, **fields}))
    (path / "0").write_bytes(chunk)
    return path


def version_3(path, chunk, *codecs, cell=4):
    (path / "c").mkdir(parents=True, exist_ok=True)
    document = {"zarr_format": 3, "node_type": "array", "shape": [4], "data_type": "float32"}
    grid = {"name": "regular", "configuration": {"chunk_shape": [cell]}}
    rest = {"chunk_grid": grid, "chunk_key_encoding": {"name": "default"}, "fill_value": 0}
    (path / "zarr.json").write_text(json.dumps({**document, **rest, "codecs": codecs}))
    (path / "c/0").write_bytes(chunk)
    return path


def named(name, **options):
    return {"name": f"numcodecs.{name}", "configuration": options}


def sharding(*codecs):
    options = {"chunk_shape": [4], "codecs": codecs, "index_codecs": [BYTES]}
    return {"name": "sharding_indexed", "configuration": options}


def shard(chunk):
    return chunk + np.array([0, len(chunk)], "<u8").tobytes()


def each_place(path, name, chunk):
    """Yield the array with `chunk` at each place where a codec can be."""
    yield version_2(path / "compressor", chunk, compressor={"id": name})
    yield version_2(path / "filter", chunk, filters=[{"id": name}])
    codecs = [BYTES, named(name)] if name in COMPRESSORS else [named(name)]
    yield version_3(path / "plain", chunk, *codecs)
    yield version_3(path / "shard", shard(chunk), sharding(*codecs))
    yield version_3(path / "two", gzip.compress(chunk), *codecs, named("gzip"))


@pytest.mark.parametrize("name", [*COMPRESSORS, "pcodec", "zfpy"])
def test_no_codec_expands_a_chunk_past_its_shape(tmp_path, name):
    if name not in numcodecs.registry.codec_registry:
        pytest.skip(f"{name} is not installed")
    codec = numcodecs.get_codec({"id": name})
    for path in each_place(tmp_path, name, bytes(codec.encode(VALUES))):
        assert_same(mm.load(path), VALUES)
    for path in each_place(tmp_path, name, bytes(codec.encode(HUGE))):
        with refused_cheaply(mm.CorruptError):
            mm.load(path)


@pytest.mark.parametrize("name", ["bz2", "gzip", "lzma", "zstd"])
def test_nor_do_many_small_streams(path, name):
    chunk = bytes(numcodecs.get_codec({"id": name}).encode(bytes(32 << 10))) * 512
    with refused_cheaply():
        mm.load(version_3(path, chunk, BYTES, named(name)))


def test_a_zstd_frame_need_not_state_its_size(path):
    def frame(blocks):
        return b"\x28\xb5\x2f\xfd\0\x58" + blocks + b"\1\0\0"

    codecs = BYTES, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
    stored = (VALUES.nbytes << 3).to_bytes(3, "little") + VALUES.tobytes()
    assert_same(mm.load(version_3(path, frame(stored), *codecs)), VALUES)
    for kind, content in ((1, b"\0"), (2, bytes(9))):
        block = ((1 << 17 if kind == 1 else 9) << 3 | kind << 1).to_bytes(3, "little") + content
        with refused_cheaply():
            mm.load(version_3(path, frame(block * 128), *codecs))


def test_filters_do_not_multiply_a_chunk(tmp_path):
    widen = {"encode_dtype": "u1", "decode_dtype": "f8"}
    for filters in ([{"id": "packbits"}] * 8, [{"id": "astype", **widen}] * 8):
        with refused_cheaply():
            mm.load(version_2(tmp_path / "2", bytes(16), filters=filters))
    wide = named("astype", encode_dtype="u1", decode_dtype="S9000000")
    with refused_cheaply(match="elements take"):
        mm.load(version_3(tmp_path / "3", bytes(4), wide, BYTES))


def test_a_chunk_is_not_far_larger_than_its_array(path):
    version_3(path, gzip.compress(VALUES.tobytes() + bytes(4000)), BYTES, named("gzip"), cell=1004)
    assert_same(mm.load(path), VALUES)
    with refused_cheaply(match="limit .* Read it with Zarr"):
        mm.load(version_3(path, gzip.compress(HUGE), BYTES, named("gzip"), cell=1 << 30))


def test_strings_have_a_limit_in_all(path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_TEXT", 100_000)
    group = zarr.create_group(path)
    group.create_array("fits", data=np.array(["x" * 40_000] * 2, "T"), chunks=(1,))
    group.create_array("long", data=np.array(["x" * (16 << 20)], "T"))
    group.create_array("more", data=np.array(["x" * 4000] * 9, "T"), chunks=(1,))
    group.create_array("unset", shape=(60_000,), dtype=str, fill_value="x" * 1000)
    assert mm.load(path, select="fits") == {"fits": ["x" * 40_000] * 2}
    for name in ("long", "more", "unset"):
        with refused_cheaply(mm.UnsupportedError):
            mm.load(path, select=name)


def test_a_count_of_strings_is_not_taken_on_trust(path):
    version_2(path, (1 << 24).to_bytes(4, "little"), dtype="|O", filters=[{"id": "vlen-utf8"}])
    with refused_cheaply(match="cut short"):
        mm.open(path)


@pytest.mark.parametrize("key", ["zarr.json", "c/0"])
@pytest.mark.parametrize("stated", [None, 16], ids=["true size", "false size"])
def test_a_member_of_a_zip_is_not_inflated_past_what_it_is_for(path, key, stated, monkeypatch):
    monkeypatch.setattr(nodes, "MAX_DOCUMENT", 1 << 20)
    version_3(path, VALUES.tobytes(), BYTES)
    with zipfile.ZipFile(file := path.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("zarr.json", "c/0"):
            archive.writestr(name, (path / name).read_bytes() + b" " * (20 << 20) * (name == key))
        archive.getinfo(key).file_size = stated or archive.getinfo(key).file_size
    for source in (file, zarr.storage.ZipStore(file)):
        with refused_cheaply(match="CRC" if stated else "limit"):
            mm.load(source)


@pytest.mark.parametrize("key", ["zarr.json", "c/0"])
def test_a_file_that_is_huge_or_a_pipe_is_not_read(path, key):
    zarr.create_group(path)
    file = version_3(path / "x", VALUES.tobytes(), BYTES) / key
    os.truncate(file, 300 << 20)
    with refused_cheaply():
        mm.load(path)
    if WINDOWS:  # where no pipe lies in a directory
        return
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(mm.FormatError, match="'x'"):
        mm.load(path)


@pytest.mark.parametrize("links", ["a", "ab"])
def test_links_are_followed_but_not_in_a_loop(path, links):
    zarr.create_group(path).create_group("v1").create_array("x", data=VALUES)
    symlink(path / "latest", "v1")
    assert_same(mm.load(path), {"latest": {"x": VALUES}, "v1": {"x": VALUES}})
    shutil.rmtree(path / "v1")
    for name in links:
        symlink(path / name, ".")
    with pytest.raises(mm.FormatError, match=r"symbolic links.*limit"):
        mm.open(path)


def test_links_that_double_each_level_are_refused(path):
    for level in range(30):
        zarr.create_group(path / str(level))
        for name in "ab":
            symlink(path / str(level) / name, f"../{level + 1}")
    with pytest.raises(mm.FormatError, match=r"symbolic links.*limit"):
        mm.open(path / "0")


def test_a_store_that_lists_for_ever_is_refused(monkeypatch):
    class Endless(zarr.storage.MemoryStore):
        async def get(self, key, *arguments, **options):
            return await super().get(key.rpartition("/")[2], *arguments, **options)

        async def list_dir(self, prefix):
            yield "a"
            yield "b"

    monkeypatch.setattr(nodes, "_MAX_GROUPS", 50)
    with pytest.raises(mm.FormatError, match="limit of 50 groups"):
        mm.open(zarr.create_group(Endless()))
