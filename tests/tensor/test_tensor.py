"""`Tensor` against NumPy, in every layout."""

import operator
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import mmstore as mm
from mmstore.native import records
from mmstore.testing import descs, tensors
from tests.bits import assert_same, noise
from tests.kernels import oracle

NUMBERS = descs(dtypes=st.sampled_from(["int16", "int64", ">i4", "uint8"]))
ANY = tensors() | tensors(descs=NUMBERS)
LAYOUTS = [None, "bca", (-30, 1, 6), "aBc4b", "ABc2b2a2b"]


def values(tensor):
    return oracle.read(tensor.buffer, tensor.desc)


def basic_keys(shape):
    return npst.basic_indices(shape, allow_newaxis=True)


@st.composite
def advanced_keys(draw, shape):
    """Draw integer arrays, lists and masks, mixed with slices, integers and new axes."""
    if not shape or draw(st.integers(0, 4)) == 0:
        return draw(npst.arrays(bool, shape[: draw(st.integers(0, len(shape)))]))
    key, count = [], draw(st.integers(0, 3))
    chosen = draw(st.integers(0, len(shape) - 1))
    for axis, size in enumerate(shape[: draw(st.integers(chosen + 1, len(shape)))]):
        index = st.integers(-size, size - 1) if size else st.nothing()
        picks = st.lists(index, min_size=count, max_size=count) if size else st.just([])
        options = picks | picks.map(lambda p: np.array(p, int)[:, None]) | npst.arrays(bool, size)
        key.append(draw(options if axis == chosen else options | index | st.slices(size)))
        key += [None] * (draw(st.integers(0, 5)) == 5)
    return tuple(key)


def descend(data, tensor, array):
    """Apply up to two basic indices to both, keeping views."""
    for _ in range(data.draw(st.integers(0, 2))):
        key = data.draw(basic_keys(array.shape))
        if isinstance(array[key], np.ndarray):
            tensor, array = tensor[key], array[key]
            assert isinstance(tensor, mm.Tensor)
            assert tensor.shape == array.shape
    return tensor, array


def assert_holds(tensor, expected):
    """Check the values, and that padding and gaps are still zero."""
    assert_same(values(tensor), expected)
    rest = tensor.buffer.copy()
    oracle.slots(rest, tensor.desc)[oracle.offsets(tensor.desc)] = bytes(tensor.dtype.itemsize)
    assert not rest.any()


def counting(layout, shape=(3, 6, 5), dtype="float32"):
    tensor = mm.zeros(mm.Desc(shape, dtype, layout))
    tensor[...] = array = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    return tensor, array


@settings(max_examples=max(300, settings().max_examples))
@given(ANY, st.data())
def test_reading_agrees_with_numpy(tensor, data):
    tensor, array = descend(data, tensor, values(tensor))
    assert_same(np.asarray(tensor), array)
    key = data.draw(basic_keys(array.shape) | advanced_keys(array.shape))
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            tensor[key]
        return
    assert_same(tensor[key], expected)
    assert isinstance(tensor[key], np.generic) == isinstance(expected, np.generic)


@settings(max_examples=max(300, settings().max_examples))
@given(ANY, st.data())
def test_assignment_agrees_with_numpy(whole, data):
    expected = values(whole)
    tensor, array = descend(data, whole, expected)
    key = data.draw(basic_keys(array.shape) | advanced_keys(array.shape))
    try:
        shape = array[key].shape
    except IndexError:
        with pytest.raises(IndexError):
            tensor[key] = 1
    else:
        shape = shape[data.draw(st.integers(0, len(shape))) :]
        value = noise(shape, array.dtype, seed=1)
        array[key] = value
        tensor[key] = value
    assert_holds(whole, expected)


@given(descs(shapes=st.sampled_from([(7, 900), (5, 9, 200)]), dtypes=st.just("int32")), st.data())
def test_a_write_to_a_store_renews_the_checksum_of_every_block_that_it_touches(path, desc, data):
    expected = noise(desc.shape, "int32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK", 4096)
        mm.save({"w": expected}, path, layouts={"w": desc.layout}, sync=False)
    with mm.open(path, "r+") as store:
        tensor, array = descend(data, store["w"], expected)
        key = data.draw(basic_keys(array.shape) | advanced_keys(array.shape))
        with suppress(IndexError):
            array[key] += 1
            tensor[key] += 1
    assert_same(mm.load(path)["w"], expected)


@given(ANY, st.data(), st.sampled_from(["assign", "transfer", "array"]))
def test_a_source_may_be_the_target_in_another_order(tensor, data, how):
    expected = values(tensor)
    key = (*(slice(None, None, data.draw(st.sampled_from([1, -1]))) for _ in tensor.shape), ...)
    if how == "transfer":
        mm.transfer(tensor[key], tensor)
    else:
        tensor[...] = tensor[key] if how == "assign" else np.asarray(tensor)[key]
    assert_holds(tensor, expected[key])


@given(tensors(descs=NUMBERS), st.data(), st.sampled_from(["add", "mul", "sub", "xor", "or"]))
def test_in_place_operators_agree_with_numpy(whole, data, name):
    expected = values(whole)
    tensor, array = descend(data, whole, expected)
    operate = getattr(operator, f"i{name}")
    flip = (*[slice(None, None, -1)] * array.ndim, ...)
    ours, theirs = data.draw(st.sampled_from([(3, 3), (tensor[flip], array[flip].copy())]))
    operate(array, theirs)
    assert operate(tensor, ours) is tensor
    assert_holds(whole, expected)


@given(tensors(descs=NUMBERS), st.data())
def test_augmented_assignment_to_any_index(tensor, data):
    expected = values(tensor)
    key = data.draw(basic_keys(tensor.shape) | npst.arrays(bool, tensor.shape[:1]))
    expected[key] ^= 5
    tensor[key] ^= 5
    assert_holds(tensor, expected)


@given(tensors(descs=NUMBERS), st.data())
def test_operators_and_ufuncs_give_what_numpy_gives(tensor, data):
    tensor, array = descend(data, tensor, values(tensor))
    for call in (
        lambda x: x + x,
        lambda x: 2 - x,
        lambda x: array * x,
        lambda x: x / 2,
        lambda x: x >= 7,
        lambda x: ~x,
        lambda x: divmod(x, 3),
        lambda x: np.add.reduce(x, axis=None),
        lambda x: np.sum(x, keepdims=True),
        lambda x: np.stack([x, x]),
    ):
        assert_same(call(tensor), call(array))
        assert not isinstance(call(tensor), mm.Tensor)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.add.at(x, ([0, 0, 2], [1, 1, 5]), 1),
        lambda x: np.negative(x, out=x, where=x > 40),
        lambda x: np.divmod(x[2], 4, out=(x[0], x[1])),
        lambda x: np.divmod(x[:, 5], 4, out=(x[:, 1], x[:, 2])),
        lambda x: np.divmod(x, 4, out=(None, x)),
        lambda x: np.add.accumulate(x, axis=1, out=x),
        lambda x: np.add.reduce(x[1:], axis=0, out=x[0]),
        lambda x: np.clip(x, 10, 20, out=x),
        lambda x: operator.imatmul(x[1], np.eye(5, dtype="float32")[::-1]),
        lambda x: [row.__setitem__(1, -1) for row in x],
        lambda x: x[0][1].__setitem__(2, -1),
        lambda x: x.__setitem__([2, 0, 1], x),
        lambda x: x.__setitem__(x > 50, 0),
        lambda x: x.__setitem__(0, [x[1, 0]] * 6),
        lambda x: x.__setitem__((np.int8(1), np.array(2)), 0.5),
    ],
)
def test_every_way_of_writing_goes_through(layout, change):
    tensor, array = counting(layout)
    before = array.copy()
    change(array)
    change(tensor)
    assert not np.array_equal(array, before)
    assert_holds(tensor, array)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x: x.__setitem__(3, 0), IndexError),
        (lambda x: x.__setitem__((0, -7), 0), IndexError),
        (lambda x: x.__setitem__((0, 0, 0, 0), 0), IndexError),
        (lambda x: x.__setitem__((..., ...), 0), IndexError),
        (lambda x: x.__setitem__([0, 3], 0), IndexError),
        (lambda x: x.__setitem__(1.0, 0), IndexError),
        (lambda x: x.__setitem__("a", 0), IndexError),
        (lambda x: x.__setitem__(np.ones(4, bool), 0), IndexError),
        (lambda x: x.__setitem__(slice(None, None, 0), 0), ValueError),
        (lambda x: x.__setitem__(0, np.ones(4)), ValueError),
        (lambda x: operator.iadd(x, 1j), TypeError),
        (lambda x: np.copyto(x, 1j), TypeError),
    ],
)
def test_a_write_that_cannot_be_made_raises_and_changes_nothing(layout, change, error):
    tensor, array = counting(layout)
    with pytest.raises(error):
        change(tensor)
    assert_holds(tensor, array)


def test_a_blocked_tensor_large_enough_for_the_kernels():
    tensor, array = counting("aBc16b", (40, 35, 30))
    assert_same(np.asarray(tensor), array)
    for x in (tensor, array):
        x += 1
        x[3:, 16:] = x[:-3, :19]
        x[:, 5] *= 2
    assert_holds(tensor, array)


def test_whole_blocks_share_memory_and_a_cut_says_how_to_copy():
    tensor, array = counting("aBc4b")
    assert np.shares_memory(tensor[1, 4:].buffer, tensor.buffer)
    cut = tensor[:, 1:3]
    assert cut.desc == mm.Desc((3, 2, 5))
    assert_same(mm.repack(cut).numpy(), array[:, 1:3])
    for call in (lambda: cut.buffer, cut.numpy, tensor.numpy, tensor.torch):
        with pytest.raises(mm.LayoutError, match="repack"):
            call()
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, copy=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_python_protocols(layout):
    tensor, array = counting(layout, dtype="int32")
    one = tensor[0, 0, 2, ...]
    assert (len(tensor), 89 in tensor, 90 in tensor) == (3, True, False)
    assert (int(one), float(one), complex(one), bool(one), "abc"[one]) == (
        2,
        2.0,
        2 + 0j,
        True,
        "c",
    )
    assert_same(list(reversed(tensor)), list(array[::-1]))
    assert_same(tensor[tensor[0, 0, :3]], array)
    assert np.array(tensor).flags.writeable
    for call in (lambda: len(one), lambda: hash(tensor), lambda: mm.Tensor(array)):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(ValueError, match="ambiguous"):
        bool(tensor)
