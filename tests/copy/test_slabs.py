"""A large tensor goes from file to file in another layout, and is not mapped on the way."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmstore as mm
from mmstore.buffers.base import View
from mmstore.buffers.mapped import FileBuffer
from mmstore.copy import gather as boxes
from mmstore.copy import slabs
from mmstore.copy.run import converted
from mmstore.layout.geometry import is_dense
from tests.bits import noise
from tests.layout.strategies import descs, shapes
from tests.streams import saved


def forbid_mapping(patch):
    real = View.bytes

    def checked(view):
        assert not isinstance(view.buffer, FileBuffer), "the source was read through its mapping"
        return real(view)

    patch.setattr(View, "bytes", checked)


@settings(max_examples=100, deadline=None)
@given(shapes(), st.data(), st.sampled_from([1, 64]), st.sampled_from([0, 4096]))
def test_any_layout_is_gathered_into_any_other(tmp_path_factory, shape, data, slab, gap):
    old, new = (data.draw(descs(shape, "float32")) for _ in range(2))
    (path := tmp_path_factory.getbasetemp() / "source.bin").unlink(missing_ok=True)
    path.write_bytes(noise(old.nbytes + 1, "uint8").tobytes())
    source = mm.map_tensor(path, old, "r")._view
    new = new if is_dense(new) else mm.Desc(shape)
    expected = converted(source, new).bytes().tobytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabs, "_READ", slab)
        patch.setattr(slabs, "_MAX_PASSES", 1 << 40)
        patch.setattr(boxes, "_GAP", gap)
        assert b"".join(map(np.ndarray.tobytes, slabs.slabs_as(source, new))) == expected


@pytest.mark.parametrize("layout", ["nhwc", "nChw16c", "chwn"])
def test_a_new_layout_touches_no_mapped_page(path, monkeypatch, layout):
    mm.save(state := {"x": noise((4, 20, 64, 64))}, path)
    options = {"layouts": {"x": layout}, "dtype": "float64"}
    expected = saved(state, **options)
    monkeypatch.setattr(slabs, "_READ", 1 << 17)
    with mm.open(path) as store:
        forbid_mapping(monkeypatch)
        assert saved(store, **options) == expected


def test_a_tall_matrix_is_not_read_once_for_each_column(path, monkeypatch):
    mm.save(state := {"x": noise((4096, 100))}, path)
    expected = saved(state, layouts={"x": "ba"})
    monkeypatch.setattr(slabs, "_READ", 1 << 13)
    monkeypatch.setattr(slabs, "gather", None)
    assert saved(mm.open(path), layouts={"x": "ba"}) == expected


def test_a_part_that_cannot_be_cut_is_not_held_twice(path, monkeypatch):
    mm.save(state := {"x": noise((1, 16, 32, 32))}, path, layouts={"x": "nChw16c"})
    monkeypatch.setattr(slabs, "_READ", 1 << 12)
    monkeypatch.setattr(slabs, "_MAX_PART", 1 << 14)
    monkeypatch.setattr(slabs, "gather", None)
    data = saved(mm.open(path), format="raw", layouts={"x": "nchw"})
    assert data == state["x"].tobytes()
