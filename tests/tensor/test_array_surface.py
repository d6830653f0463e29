"""What the comparison with a memmap cannot show: views in any layout, seals, costs and errors."""

import gc
import operator
import random
import sys
import tracemalloc
import weakref
from collections import UserList

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import default_collate_fn_map

import mmstore as mm

VALUES = np.arange(120, dtype="f4").reshape(4, 6, 5)
STRIDED = [None, "bca", (-40, 6, 1)]
BLOCKED = ["aBc4b", "ABc2b2a2b"]
VIEWS = [
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: x.reshape(-1, 1, order="F"),
    lambda x: x.ravel("K"),
    lambda x: x[::-1],
    lambda x: x[..., 1:],
    lambda x: x[None].squeeze(),
    lambda x: x.view("i4"),
    lambda x: np.flip(x, -1),
    lambda x: np.moveaxis(x, 0, -1),
    lambda x: np.array_split(x, 2)[0],
    lambda x: np.atleast_3d(x),
]


def filled(layout):
    return mm.transfer(VALUES, mm.zeros(mm.Desc(VALUES.shape, "f4", layout)))


@settings(max_examples=150)
@given(st.sampled_from(STRIDED), st.lists(st.sampled_from(VIEWS), max_size=4))
def test_a_chain_of_views_writes_where_numpy_does(layout, steps):
    tensor, twin = filled(layout), filled(layout).numpy()
    ours, theirs = tensor, twin
    for step in steps:
        ours, theirs = step(ours), step(theirs)
    assert np.array_equal(ours, theirs) and ours.dtype == theirs.dtype
    ours[...] = theirs[...] = np.arange(theirs.size).reshape(theirs.shape) + 500
    assert np.array_equal(tensor, twin)


@settings(max_examples=150)
@given(st.sampled_from(BLOCKED), st.lists(st.sampled_from(VIEWS), max_size=3))
@example("aBc4b", [VIEWS[0], VIEWS[6], VIEWS[2]])
def test_a_view_of_a_blocked_tensor_writes_through_or_raises(layout, steps):
    tensor, twin = filled(layout), VALUES.copy()
    ours, theirs = tensor, twin
    for step in steps:
        ours, theirs = step(ours), step(theirs)
    assert np.array_equal(ours, theirs)
    try:
        ours[...] = 7
    except ValueError:
        assert np.array_equal(tensor, VALUES)
    else:
        theirs[...] = 7
        assert np.array_equal(tensor, twin)


def test_reading_a_writable_store_changes_no_byte_and_holds_no_loan(path):
    mm.save({"x": VALUES}, path)
    with mm.open(path, "r+") as store:
        before, x = path.read_bytes(), store["x"]
        kept = [view(x) for view in VIEWS]
        kept += [x.sum(), np.median(x), repr(x), x.flags.writeable, x.flat[3], x.data, x.real]
        kept += [next(x.flat), x.tolist(), np.concatenate([x, x]), next(iter(DataLoader(x, 2)))]
        assert path.read_bytes() == before
        with store.transaction():
            kept[0][0] = -1
    assert (mm.load(path)["x"][..., 0] == -1).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.fill(0),
        lambda x: x.sort(),
        lambda x: x.T.fill(0),
        lambda x: np.ravel(x).fill(0),
        lambda x: np.copyto(x, 0),
        lambda x: np.mean(VALUES, 0, out=x[0]),
        lambda x: VALUES.mean(0, out=x[0]),
        lambda x: operator.setitem(x.flat, 0, 1),
        lambda x: setattr(x, "flat", 1),
        lambda x: np.nan_to_num(x, copy=False),
    ],
)
def test_a_read_only_tensor_refuses_every_write(tmp_path, change):
    np.save(path := tmp_path / "x.npy", VALUES)
    tensor = mm.map_tensor(path, mode="r")
    with pytest.raises(ValueError, match=r"read-only|mode 'r'"):
        change(tensor)
    assert np.array_equal(tensor, VALUES) and not tensor.flags.writeable


def test_views_that_numpy_makes_read_only_stay_so():
    x = filled(None)
    windows = np.lib.stride_tricks.sliding_window_view(x, 2, 0)
    for view in (x.diagonal(), np.diag(x[0]), np.broadcast_to(x, (2, 4, 6, 5)), windows, x.imag):
        with pytest.raises(ValueError, match="read-only"):
            view[...] = 0
    with pytest.raises(AttributeError):
        x.flags.writeable = False


def test_an_address_is_given_only_where_no_write_needs_announcing(path):
    assert (x := filled(None)).ctypes.data == x.numpy().ctypes.data
    with mm.open(path, "w") as store:
        assert not hasattr(store.create("x", x.desc), "ctypes")


def test_no_call_keeps_a_tensor_alive():
    x = filled(None)
    alive = weakref.ref(x)
    gc.disable()
    try:
        np.add(np.concatenate([x, x])[:4], x.sum(), out=x).sort()
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_view_as_records_writes_through():
    x = filled(None)
    x.view([("row", "f4", 5)])["row"][0] = -1
    assert (x[0] == -1).all() and x[1:].min() == 30


def test_a_stored_tensor_shares_memory_with_each_of_its_arrays(path):
    mm.save({"x": VALUES}, path)
    with mm.open(path, "r+") as store:
        x = store["x"]
        for array in (np.asarray(x[1]), x[1].numpy()):
            assert np.shares_memory(x[:2], array) and not np.shares_memory(array, x[2:])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.linux
def test_no_read_only_view_lets_torch_break_a_checksum(path):
    mm.save({"x": VALUES}, path)
    with mm.open(path, "r+") as store:
        x = store["x"]
        assert np.array_equal(x[::-1, 1:].diagonal(), VALUES[::-1, 1:].diagonal())
        for view in (x.diagonal(), np.broadcast_to(x, x.shape), x.data, x.flat):
            torch.from_numpy(np.asarray(view)).add_(1)
    assert np.array_equal(mm.load(path)["x"], VALUES)


def test_tensors_in_any_container_or_as_a_template():
    x = filled("aBc4b")
    assert np.array_equal(np.stack(UserList([x[0], x[1]])), VALUES[:2])
    assert np.array_equal(np.asarray([1, 2], like=x), [1, 2])
    assert np.may_share_memory(x, x[1]) and not np.shares_memory(x[0], x[1])
    with pytest.raises(mm.LayoutError, match="may_share_memory"):
        np.shares_memory(x, x[1])


def test_a_view_belongs_to_the_tensor_that_it_was_taken_from(path):
    mm.save({"x": VALUES}, path)
    with mm.open(path, "r+") as store:
        whole, row = np.atleast_2d(store["x"], store["x"][1, 2])
        row[0, 0], whole[0, 0, 0] = -1, -2
    assert mm.load(path)["x"][[1, 0], [2, 0], 0].tolist() == [-1, -2]


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("layout", STRIDED + BLOCKED)
@pytest.mark.parametrize("part", [..., np.s_[:, 1:4], np.s_[2], np.s_[::-1, :, 1]])
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_a_shuffle_gives_the_order_that_an_array_gets(layout, part, generator):
    tensor, twin, ours, theirs = filled(layout), VALUES.copy(), generator(0), generator(0)
    for _ in range(4):
        ours.shuffle(tensor[part])
        theirs.shuffle(twin[part])
        assert np.array_equal(tensor, twin)


def test_assignments_that_only_look_like_a_shuffle_keep_their_meaning():
    tensor, twin = filled(None), VALUES.copy()
    for x in (tensor, twin):
        operator.setitem(x, 0, x[1])
        operator.setitem(x, 1, x[0])
        random.Random(0).shuffle(x)
    assert np.array_equal(tensor, twin)


@pytest.mark.parametrize("layout", [None, "bca", "aBc4b"])
@pytest.mark.parametrize("part", [..., np.s_[:, 1:, ::-1], np.s_[3, 5, 2, ...], np.s_[None, 2:2]])
@pytest.mark.parametrize("options", [{}, {"threshold": 5, "edgeitems": 1, "precision": 2}])
def test_values_print_as_numpy_prints_them(layout, part, options):
    values = np.random.default_rng(0).random((7, 30, 9), "f4")
    tensor = mm.transfer(values, mm.zeros(mm.Desc(values.shape, "f4", layout)))[part]
    with np.printoptions(**options):
        assert (str(tensor), f"{tensor}") == (str(values[part]), f"{values[part]}")
        assert repr(tensor) == f"<Tensor {tensor.desc!r}>\n{values[part]!s}"


@pytest.mark.parametrize("layout", [None, "aB16b"])
@pytest.mark.posix  # NTFS would write the 64 GiB of zeros
def test_describing_a_huge_tensor_takes_no_memory(tmp_path, layout):
    desc = mm.Desc((1 << 26, 1024), "uint8", layout)
    with open(path := tmp_path / "sparse.bin", "wb") as file:
        file.seek(desc.nbytes - 1)
        file.write(b"\x09")
    x = mm.map_tensor(path, desc, "r")
    tracemalloc.start()
    try:
        assert repr(x).endswith("0 0 9]]") and repr(x.T[3:]).endswith("0 0 9]]")
        assert (np.ndim(x), np.size(x), x.real.nbytes) == (2, 1 << 36, 1 << 36)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_too_many_axes_to_summarise_print_no_values():
    assert str(x := mm.zeros(mm.Desc((2,) * 20, "int8"))) == f"<Tensor {x.desc!r}>"


@pytest.mark.parametrize("dtype", ["bfloat16", ">i4"])
def test_a_loader_batches_a_tensor_that_is_older_than_torch(monkeypatch, dtype):
    with monkeypatch.context() as without_torch:
        without_torch.delitem(sys.modules, "torch.utils.data._utils.collate")
        default_collate_fn_map.pop(mm.Tensor, None)
        tensor = mm.repack(VALUES, "aBc4b", dtype)
    batches = list(DataLoader(tensor, batch_size=3))
    assert torch.cat(batches).float().tolist() == VALUES.tolist()
