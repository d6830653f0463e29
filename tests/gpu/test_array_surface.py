"""NumPy's methods and functions on a `Tensor` that is on a GPU."""

import numpy as np
import pytest

import mmstore as mm
from mmstore.tensor import text

VALUES = np.random.default_rng(0).random((40, 50, 60), "f4")


@pytest.mark.parametrize("layout", ["bca", "aBc4b"])
def test_writes_reach_the_gpu_or_raise(gpu, layout):
    there, twin = mm.repack(VALUES[:3, :5, :2], layout, device="cuda"), VALUES[:3, :5, :2].copy()
    assert there.T.device == "cuda:0" and there.max() == twin.max()
    for x in (there, twin):
        x.sort(axis=1)
        x.T[0] = 2
        x.flat[3] = 4
        np.mean(VALUES[:3, :5, :2], 0, out=x[1])
    with pytest.raises(ValueError, match="read-only"):
        there.reshape(-1)[0] = 1
    np.testing.assert_array_equal(there, twin)


@pytest.mark.parametrize("layout", ["C", "aBc4b"])
def test_printing_fetches_only_the_corners(gpu, monkeypatch, layout):
    there, fetched, on_host = mm.repack(VALUES, layout, device="cuda"), [], text.on_host
    monkeypatch.setattr(text, "on_host", lambda v: fetched.append(v.desc.nbytes) or on_host(v))
    assert str(there[:, 1:]) == str(VALUES[:, 1:])
    assert 0 < sum(fetched) < VALUES.nbytes / 10
