"""What else gets saved under a model's name."""

import gzip
import io
import pickle

import numpy as np
import pytest

import mmstore as mm
from tests.streams import saved, sources

IMPOSTORS = [
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    (b"<!DOCTYPE html><title>404</title>", "HTML"),
    (b"\xef\xbb\xbf\r\n  <html>" + b" " * 9000, "HTML"),
    (b'{"error": "Entry not found"}', "JSON"),
    (gzip.compress(b"data", mtime=0), "gzip"),
    (b"PK\3\4" + bytes(30), "zip archive"),
    (pickle.dumps([1]), "pickle"),
    (b"\x89HDF\n\x1a\n" + bytes(30), "HDF5"),
    (saved(np.ones(2)).replace(b"\r\n", b"\n"), "text mode"),
    (b"", "empty"),
    (bytes(10_000), "not an mmstore"),
    (b"Entry not found", "not an mmstore"),
]


@pytest.mark.parametrize(("data", "what"), IMPOSTORS, ids=[what for _, what in IMPOSTORS])
def test_the_message_says_what_the_file_is(tmp_path, data, what):
    target = np.zeros(2)
    for source in sources(data, tmp_path, "model.safetensors"):
        with pytest.raises(mm.FormatError, match=what):
            mm.load(source, into=target)
    for call in (mm.open, mm.map_tensor):
        with pytest.raises(mm.FormatError, match=rf"model\.safetensors.*{what}"):
            call(tmp_path / "model.safetensors")
    assert not target.any()


def test_an_onnx_model_is_named():
    # The start of what onnx.save writes: the version, the producer, and a graph with one node.
    data = b'\x08\x08\x12\x07pytorch\x1a\x032.1:\x11\n\x0c\n\x01w\x12\x01y"\x04Relu\x12\x01g'
    with pytest.raises(mm.FormatError, match=r"(?s)an ONNX model.*onnx\.load\(path\)"):
        mm.load(io.BytesIO(data))


def test_a_directory_opens_by_its_native_model(tmp_path):
    mm.save({"w": np.zeros(2)}, tmp_path / "model.mms")
    assert list(mm.load(tmp_path)) == ["w"]
    with pytest.raises(mm.UnsupportedError, match="the source itself"):
        mm.transfer(tmp_path, tmp_path / "model.mms")
    mm.save({"w": np.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(mm.FormatError, match="several models"):
        mm.load(tmp_path)
