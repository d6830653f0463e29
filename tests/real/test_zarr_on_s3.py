"""Zarr on object storage, against the server of `test_s3`."""

import numpy as np
import pytest
import zarr

import mmstore as mm
from tests.bits import assert_same, noise
from tests.real.test_s3 import fs, prefix  # noqa: F401


def test_an_export_is_kept_read_and_checked(fs, prefix):  # noqa: F811
    url, tree = f"{prefix}/run.zarr", {"a b+c": {"x": noise((50, 40))}, "..": np.ones(2), "step": 3}
    mm.save({"old": np.ones(3)}, url)
    with pytest.raises(FileExistsError, match="remove it first"):
        mm.save(tree, url)
    assert list(mm.load(url)) == ["old"]
    fs.rm(url, recursive=True)
    mm.save(tree, url, options={"chunk_bytes": 1000, "shard_bytes": 3000})
    assert_same(mm.load(url), tree)
    assert not fs.isfile(f"{url}/old/c/0")
    assert_same(zarr.open_group(url, mode="r")["a b+c/x"][3:9], tree["a b+c"]["x"][3:9])
    with pytest.raises(FileExistsError, match="not a Zarr"):
        mm.save(tree, prefix, format="zarr")
    fs.rm_file(f"{url}/a b+c/x/c/1/0")
    with pytest.raises(mm.CorruptError, match="missing"):
        mm.load(url)
