"""A Zarr on a web server that refuses, fails for a while, or ignores Range."""

import numpy as np
import pytest
import zarr

import mmstore as mm
from mmstore.files import fsspec as urls
from mmstore.formats.zarr import reader
from tests.api.servers import Web, serving

pytest.importorskip("aiohttp")

VALUES = np.arange(4096.0).reshape(64, 64)


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(urls, "PAUSES", (0, 0))
    zarr.create_array(store := {}, data=VALUES, chunks=(8, 64), shards=(64, 64), compressors=None)
    with serving(Web, "http") as server:
        server.files.update({f"/a.zarr/{key}": data.to_bytes() for key, data in store.items()})
        yield server


@pytest.mark.parametrize("key", ["zarr.json", "c/0/0"])
@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (503, ConnectionError)])
def test_a_refusal_is_neither_damage_nor_a_missing_chunk(web, key, status, error):
    web.fault = lambda handler: handler.path.endswith(key) and not handler.answer(status)
    with pytest.raises(error, match=f"HTTP {status}.*a.zarr/{key}"):
        mm.load(f"{web.url}/a.zarr")


def test_a_transient_fault_is_waited_out(web):
    web.fault = lambda handler: len(web.requests) % 2 and not handler.answer(429)
    assert np.array_equal(mm.load(f"{web.url}/a.zarr"), VALUES)


@pytest.mark.parametrize("ranges", [True, False])
def test_parts_of_a_shard_are_right_whether_or_not_ranges_are_served(web, monkeypatch, ranges):
    monkeypatch.setattr(reader._Bands, "_band_shape", lambda *_: (8, 64))
    web.ranges = ranges
    assert np.array_equal(mm.load(f"{web.url}/a.zarr"), VALUES)
    assert web.sent < 1.5 * VALUES.nbytes


def test_a_url_may_be_longer_than_a_path():
    mm.save({"a": np.ones(2)}, url := f"memory://{'x' * 5000}/a.zarr")
    assert mm.load(url)["a"].tolist() == [1, 1]
