"""gzip is unpacked only as far as the headers inside it lead."""

import gzip
import io
import itertools
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.files.local import BytesFile
from mmstore.formats import gzip as gzipped
from mmstore.system.file import File
from tests.api.servers import Web, serving
from tests.formats.optional import torch

DATA = Path(__file__).parents[1] / "data"
SLACK, MB = 64 << 10, 1 << 20
ZEROS = gzip.compress(bytes(MB))


class Pipe(io.RawIOBase):
    def __init__(self, pieces):
        self.pieces, self.rest = iter(pieces), b""

    def readable(self):
        return True

    def readinto(self, out):
        self.rest = self.rest or next(self.pieces, b"")
        count = min(len(out), len(self.rest))
        out[:count], self.rest = self.rest[:count], self.rest[count:]
        return count


@pytest.fixture(autouse=True)
def written(monkeypatch):
    """The sizes of the writes to any file. A test fails at once if they get out of hand."""
    sizes, write = [], File.write

    def counting(file, data, *args, **kwargs):
        sizes.append(len(data))
        assert sum(sizes) < 64 * MB
        return write(file, data, *args, **kwargs)

    monkeypatch.setattr(gzipped, "SLACK", SLACK)
    monkeypatch.setattr(File, "write", counting)
    return sizes


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


def zip64_in_a_stream(array, stream):
    np.save(member := io.BytesIO(), array)
    with (
        zipfile.ZipFile(out := Unseekable(), "w") as z,
        z.open("w.npy", "w", force_zip64=True) as f,
    ):
        f.write(member.getvalue())
    stream.write(out.getvalue())


WRITERS = {
    **{
        format: lambda array, stream, format=format: mm.save({"w": array}, stream, format=format)
        for format in ("native", "safetensors", "npz", "mxnet")
    },
    "npy": lambda array, stream: np.save(stream, array),
    "idx": lambda a, stream: stream.write(b"\0\0\x08\x01" + a.size.to_bytes(4) + a.tobytes()),
    "savez": lambda array, stream: np.savez(stream, w=array),
    "zip64": zip64_in_a_stream,
    "torch": lambda array, stream: torch.save({"w": torch.tensor(array)}, stream),
    "old-torch": lambda array, stream: torch.save(
        {"w": torch.tensor(array)}, stream, _use_new_zipfile_serialization=False
    ),
}


def packed(format, array):
    WRITERS[format](array, stream := io.BytesIO())
    return gzip.compress(stream.getvalue(), 1)


@pytest.mark.parametrize("format", WRITERS)
def test_a_file_far_larger_than_its_gzip_loads(format):
    array = np.zeros(3 * MB, "uint8")
    array[5000:5004] = list(b"PK\x07\x08")  # which does not end a member of a zip archive
    data = packed(format, array)
    for source in (io.BytesIO(data), Pipe([data])):
        found = mm.load(source, framework="numpy")
        assert np.array_equal(found["w"] if isinstance(found, dict) else found, array)


@pytest.mark.parametrize("format", WRITERS)
def test_bytes_far_past_the_headers_are_refused(path, written, format):
    start = packed(format, np.ones(300_000, "uint8"))
    path.write_bytes(start + ZEROS * 1000)
    for source in (path, Pipe(itertools.chain([start], itertools.repeat(ZEROS)))):
        written.clear()
        with pytest.raises(mm.FormatError, match=r"headers account for 3\d\d,.*unpack it first"):
            mm.load(source)
        assert sum(written) < 3 * MB


def test_the_headers_of_every_frozen_file_account_for_nearly_all_of_it():
    checked = set()
    for path in [p for name in ("torch", "mxnet", "cntk") for p in (DATA / name).glob("*.*")]:
        try:
            mm.open(path).close()
        except (mm.Error, UserWarning):
            continue
        data = path.read_bytes()
        length = gzipped.length_of(BytesFile(data + bytes(SLACK), path.name, 0))
        assert len(data.rstrip(b"\0")) - 100 <= length <= len(data), path.name
        checked.add(path.parent.name)
    assert len(checked) == 3


@pytest.mark.parametrize("start", [b"", b"PK\x03\x04", b"\x08\x02\x12\x01\x0a", b"\x1f\x8b\x08"])
def test_what_only_starts_like_a_file_is_refused(path, written, start):
    path.write_bytes(gzip.compress(start) + ZEROS * 1000)
    for source in (path, Pipe(itertools.chain([gzip.compress(start)], itertools.repeat(ZEROS)))):
        with pytest.raises(mm.FormatError):
            mm.load(source)
    assert sum(written) < 5 * MB


def test_a_header_that_says_more_than_there_can_be_is_refused(path, written):
    header = gzip.compress(b"\0\0\x08\x02" + (2**30).to_bytes(4) * 2)
    path.write_bytes(header + ZEROS * 1000)
    with pytest.raises(mm.CorruptError, match="cannot hold"):
        mm.open(path)
    with pytest.raises(OSError, match="TMPDIR"):
        mm.load(Pipe(itertools.chain([header], itertools.repeat(ZEROS))))


def test_padding_is_passed_over_but_not_for_ever():
    data = packed("npy", np.ones(3))
    assert mm.load(Pipe([data, bytes(1000)])).tolist() == [1, 1, 1]
    with pytest.raises(mm.CorruptError, match="zeros follow"):
        mm.load(Pipe(itertools.chain([data], itertools.repeat(bytes(1000)))))


def test_raw_bytes_unpack_to_the_size_of_their_target():
    target = np.ones(3 * MB, "uint8")
    assert not mm.load(Pipe([ZEROS] * 3), format="raw", into=target).any()
    with pytest.raises(mm.MismatchError, match="the file has more"):
        mm.load(Pipe(itertools.repeat(ZEROS)), format="raw", into=target)


@pytest.mark.parametrize("how", ["sized", "unsized", "encoded"])
def test_a_url_has_the_same_limit(written, how):
    pytest.importorskip("aiohttp")

    def answer(handler):
        headers = {"Content-Encoding": "gzip"} if how == "encoded" else {}
        handler.answer(200, server.files[handler.path], headers, sized=how != "unsized")
        return True

    good = packed("npy", array := np.frombuffer(os.urandom(200_000), "uint8"))
    with serving(Web, "http") as server:
        server.files.update({"/good": good, "/bad": good + ZEROS * 1000})
        server.fault = answer
        assert np.array_equal(mm.load(f"{server.url}/good"), array)
        with pytest.raises(mm.FormatError, match=f"{server.url}/bad: its headers account for"):
            mm.load(f"{server.url}/bad")
