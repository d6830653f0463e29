"""A file gets the elements that were saved, and none of the bytes that lie between them."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmstore as mm
from mmstore.layout import gaps
from mmstore.layout.geometry import axis_offsets, origin
from tests.bits import assert_same
from tests.streams import saved

SECRET = 1234.5


def columns():
    table = np.arange(1000.0).reshape(100, 10)
    table[:, 3:] = SECRET
    return {"x": table[:, 0:2], "y": table[::-1, 1:3]}


def leaks(data, dtype="f8"):
    return np.full(2, SECRET, dtype).tobytes() in data


def in_a_store(state, path):
    with mm.open(path, "w") as store:
        store.update(state)


def over_a_store(state, path):
    with mm.open(path, "w") as store:
        mm.save(state, store)


def as_a_checkpoint(state, path, **options):
    with mm.Checkpoints(path.parent / "run") as checkpoints:
        checkpoints.save(1, state, **options)
    max((path.parent / "run").glob("*.mms")).rename(path)


WRITERS = {
    "save": mm.save,
    "channel": lambda state, path: path.write_bytes(saved(state)),
    "update": in_a_store,
    "replace": over_a_store,
    "checkpoint": as_a_checkpoint,
    "background": lambda state, path: as_a_checkpoint(state, path, wait=False),
    "mapped": lambda state, path: mm.map_network(path, state).close(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_overlapping_columns_stay_tied_and_leave_the_others_behind(path, writer):
    WRITERS[writer](columns(), path)
    assert not leaks(path.read_bytes())
    assert_same(loaded := mm.load(path), columns())
    assert np.shares_memory(loaded["x"], loaded["y"])


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_copy_of_a_file_leaves_them_behind(path, dtype):
    table = columns()["x"].base.reshape(100, 10)
    mm.save({"table": table, "x": table[:, 0:2], "y": table[::-1, 1:3]}, path)
    with mm.open(path, "r+") as store:
        del store["table"]
        data = saved(store, dtype=dtype)
    assert not leaks(data, dtype or "f8")
    assert_same(mm.load(io.BytesIO(data))["y"], columns()["y"].astype(dtype or "f8"))


def test_the_padding_of_a_mapped_tensor_is_left_behind(path):
    np.full((2, 16), SECRET).tofile(path)
    assert not leaks(saved(mm.map_tensor(path, mm.Desc((2, 1), "float64", "aB16b")), format="raw"))


def test_a_cast_leaves_them_behind_too():
    assert not leaks(saved(columns(), dtype="float32"), "f4")


def test_views_that_are_too_many_to_compare():
    table = np.full((3, 900), SECRET)
    table[:, ::3] = 1
    assert not leaks(saved([table[:, k] for k in range(0, 900, 3)]))


@pytest.mark.parametrize("format", ["native", "raw"])
def test_the_padding_of_blocks_is_written_as_zeros(format):
    tensor = mm.repack(np.ones((2, 3)), "aB16b")
    clean, padded = saved(tensor, format=format), tensor.buffer.view("f8")
    padded[padded == 0] = SECRET
    assert leaks(tensor.buffer.tobytes()) and saved(tensor, format=format) == clean


@st.composite
def descs(draw):
    shape = draw(st.tuples(*[st.integers(1, 7)] * 3))
    tags = st.sampled_from(["aBc4b", "ABc2b3a2b", "cBa8b", "Abc7a"])
    layout = draw(tags | st.tuples(*[st.integers(-12, 12)] * 3))
    return mm.Desc(shape, draw(st.sampled_from(["int8", "int32"])), layout)


@given(st.lists(st.tuples(descs(), st.integers(0, 40)), min_size=1, max_size=3), st.integers(9, 99))
def test_exactly_the_bytes_of_the_elements_are_kept(places, slab):
    expected = np.zeros(max(offset + desc.nbytes for desc, offset in places), np.uint8)
    data = (np.arange(expected.size) % 255 + 1).astype(np.uint8)
    for desc, offset in places:
        elements = origin(desc) + sum(np.ix_(*[axis_offsets(desc, axis) for axis in range(3)]))
        at = offset + elements[..., None] * desc.dtype.itemsize + np.arange(desc.dtype.itemsize)
        expected[at] = data[at]
    kept = [lattice for place in places for lattice in gaps.lattices(*place)]
    slabs = np.split(data, range(slab, data.size, slab))
    assert_same(np.concatenate(list(gaps.zero_gaps(slabs, kept))), expected)
    assert gaps.may_leave_gaps(kept, data.size) or expected.all()
