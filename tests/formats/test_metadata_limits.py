"""A small compressed file cannot stand for a great deal of JSON."""

import gzip
import io
import zipfile

import numpy as np
import pytest

import mmstore as mm
from tests.streams import saved

STATE = {"w": np.ones(2), "text": 5 * 2**20 * "a"}


def deflated(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def packed(state, format, folder):
    if format == "zarr":
        mm.save(state, root := folder / "a.zarr")
        files = [file for file in root.rglob("*") if file.is_file()]
        return deflated({str(file.relative_to(root)): file.read_bytes() for file in files})
    if format == "npz":
        # Under a top-level key, the text would be an array.
        archive = zipfile.ZipFile(io.BytesIO(saved({"in": state}, format=format)))
        return deflated({name: archive.read(name) for name in archive.namelist()})
    return gzip.compress(saved(state, format=format), 1)


@pytest.mark.parametrize("format", ["native", "safetensors", "npz", "zarr"])
def test_metadata_is_limited_by_the_size_of_its_file(tmp_path, format):
    (path := tmp_path / "packed").write_bytes(packed(STATE, format, tmp_path))
    with pytest.raises(mm.FormatError, match=r"limit of .* for a file of its size"):
        mm.open(path)
    larger = {**STATE, "w": np.random.default_rng(0).random(1 << 13)}
    path.write_bytes(packed(larger, format, tmp_path))
    loaded = mm.load(path)
    assert loaded.get("in", loaded)["text"] == STATE["text"]
