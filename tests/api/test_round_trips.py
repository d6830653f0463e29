"""Properties of saving and loading, over trees, layouts, ties and sizes."""

import io
import itertools
import math
import os
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import mmstore as mm
from mmstore.copy import read, slabs
from mmstore.testing import assert_round_trips, descs, networks, tensors
from tests.bits import assert_same, noise
from tests.kernels import oracle
from tests.streams import Trickle, saved, sources

MIB = 1 << 20


@st.composite
def views(draw):
    """Draw views of one buffer, with any dtype, offset and strides, that may overlap anyhow."""
    buffer, result = noise(160, "uint8"), []
    for _ in range(draw(st.integers(1, 5))):
        dtype = np.dtype(draw(st.sampled_from(["f4", "f4", "f8", "i2", "u1"])))
        shape = draw(npst.array_shapes(min_dims=0, max_dims=2, max_side=3))
        strides = [draw(st.integers(-2, 2)) * dtype.itemsize for _ in shape]
        offset = 64 + draw(st.integers(0, 3)) * draw(st.sampled_from([dtype.itemsize] * 3 + [1]))
        result.append(np.ndarray(shape, dtype, buffer, offset, strides))
    return result


def sharing(arrays):
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]


@given(networks())
def test_any_network_comes_back_from_any_source(tmp_path, network):
    data = saved(network)
    for source in sources(data, tmp_path):
        assert_same(mm.load(source), network)
    assert bytes(mm.transfer(io.BytesIO(data), Trickle()).held) == data


@given(networks(max_leaves=4))
def test_any_network_passes_the_shipped_check(network):
    assert_round_trips(network)


@given(views(), st.sampled_from([0, 1, 2]), st.booleans())
def test_views_share_exactly_what_they_shared(tmp_path, arrays, route, mmap):
    loaded = mm.load(sources(saved(arrays), tmp_path)[route], mmap=mmap)
    assert_same(loaded, arrays)
    assert sharing(loaded) == sharing(arrays)
    for side in (arrays, loaded):
        if any(sharing(arrays)[: len(arrays) - 1]):  # the first is tied, so it is not packed
            side[0][...] = 1
    assert_same(loaded, arrays)


@given(views(), st.data())
def test_overlapping_views_load_cast_narrowed_or_as_torch(arrays, data):
    file = saved(arrays)
    assert_same(mm.load(Trickle(file), framework="torch"), arrays)
    index = data.draw(st.integers(0, len(arrays) - 1))
    assert_same(mm.load(Trickle(file), select=str(index))[index], arrays[index])
    for loaded in (mm.load(Trickle(file), dtype="f8"), mm.load(Trickle(saved(arrays, dtype="f8")))):
        for new, old in zip(loaded, arrays, strict=True):
            assert new.dtype == ("f8" if old.dtype.kind == "f" else old.dtype)
            with np.errstate(invalid="ignore"):
                assert np.array_equal(new, old, equal_nan=True)


def test_more_interleaved_views_than_are_compared_one_by_one():
    columns = list(noise((3, 300)).T)
    assert_same(loaded := mm.load(Trickle(saved(columns))), columns)
    assert not any(sharing(loaded[:20]))


@given(npst.array_shapes(max_dims=5, max_side=3), st.data())
def test_a_dense_tensor_keeps_its_strides(shape, data):
    array = noise(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    tensor = torch.from_numpy(array.copy("K"))
    new_array, new_tensor = mm.load(Trickle(saved([array, tensor])))
    assert_same([new_array, new_tensor], [array, array])
    assert (new_array.strides, new_tensor.stride()) == (array.strides, tensor.stride())


@given(tensors(), st.data(), st.sampled_from([1, 64, 32 * MIB]))
def test_any_layout_is_stored_as_any_other_in_slabs_of_any_size(path, tensor, data, slab):
    values = oracle.read(tensor.buffer, tensor.desc)
    others = descs(shapes=st.just(tensor.shape), dtypes=st.just(tensor.dtype))
    stored, target = data.draw(others), mm.zeros(data.draw(others))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabs, "SLAB", slab)
        path.write_bytes(saved(tensor, layouts={"*": stored.layout}))
    with mm.open(path) as store:
        assert store["tensor"].desc == stored
        assert_same(oracle.read(store["tensor"].buffer, stored), values)
    assert_same(mm.load(path), values)
    mm.transfer(Trickle(path.read_bytes()), target)
    assert_same(oracle.read(target.buffer, target.desc), values)


@pytest.fixture(scope="module")
def large():
    """Tensors on each side of the 4 MiB block, and past the 32 MiB of slabs and direct writes."""
    base = np.random.default_rng(0).integers(0, 2**63, 9 * MIB).view("uint32")
    tree = {str(n): base.view("uint8")[7 : 7 + 4 * MIB + n].copy() for n in (-1, 0, 1)}
    return {**tree, "small": np.arange(3), "strided": base.reshape(9 * 256, -1)[::-1, 1::2]}


def assert_equal(got, expected):
    assert list(got) == list(expected)
    assert [key for key in got if not np.array_equal(got[key], expected[key])] == []


def test_large_tensors_through_a_path(path, large):
    mm.save(large, path)
    assert_equal(mm.load(path), large)
    assert_equal(
        mm.load(path, into={k: np.zeros(a.shape, a.dtype) for k, a in large.items()}), large
    )
    identical = path.read_bytes() == saved(large)
    assert identical, "direct writes from several threads should give a channel's bytes"


def test_large_tensors_are_converted_a_slab_at_a_time(large, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", MIB)
    with open(os.devnull, "wb") as sink:
        tracemalloc.start()
        mm.save(large, sink)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < large["strided"].nbytes / 2


def test_a_large_copy_runs_on_threads_and_may_overlap():
    array = np.arange(3 * MIB + 1, dtype="int32")
    assert np.array_equal(mm.transfer(array, np.empty_like(array)), array)
    mm.transfer(array[:-1], array[1:])
    assert np.array_equal(array[1:], np.arange(3 * MIB))


@pytest.mark.parametrize("limit", [0, math.inf], ids=["in a file", "in memory"])
@pytest.mark.parametrize("spoiled", [None, 0, 4 * MIB - 1, 4 * MIB, 9 * MIB - 1])
def test_a_pipe_is_held_until_every_block_has_verified(monkeypatch, limit, spoiled):
    monkeypatch.setattr(read, "_HOLD_IN_MEMORY", limit)
    tree = {"first": np.ones(3), "none": np.ones(0), "w": np.arange(9 * MIB // 4, dtype="int32")}
    target = {key: np.zeros_like(array) for key, array in tree.items()}
    data = bytearray(saved(tree))
    if spoiled is None:
        assert_equal(mm.load(Trickle(data), into=target), tree)
        return
    data[data.index(tree["w"][:99].tobytes()) + spoiled] ^= 1
    with pytest.raises(mm.CorruptError, match="for 'w'"):
        mm.load(Trickle(data), into=target)
    assert not any(array.any() for array in target.values())
