"""Dense tensors in the forms that other tools get wrong."""

import io
import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from tests.bits import DTYPES, NUMPY_DTYPES, SHARED_FLOATS, assert_same, noise
from tests.streams import Trickle, saved


@pytest.fixture(params=["path", "mmap", "pipe"])
def reload(request, path):
    def reload(obj, **options):
        file = Trickle() if request.param == "pipe" else path
        mm.save(obj, file, sync=False)
        return mm.load(file, mmap=request.param == "mmap", **options)

    return reload


def misaligned(array):
    return np.ndarray(array.shape, array.dtype, bytearray(b"\0" + array.tobytes()), 1)


def field(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("x", array.dtype)])
    records["x"] = array
    return records["x"]


FORMS = {
    "column-major": np.asfortranarray,
    "sliced": lambda a: a[1:, ::2, 1:3],
    "reversed": lambda a: a[::-1, :, ::-2],
    "broadcast": lambda a: np.broadcast_to(a[:, :1], (2, 3, 6, 5)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a, 2, axis=1),
    "big-endian": lambda a: a.byteswap().view(a.dtype.newbyteorder()),
    "misaligned": misaligned,
    "field of records": field,
    "0-d": lambda a: a[1, 2, 3, ...],
    "zero-size": lambda a: a[::-1, :0],
}


@pytest.mark.parametrize("form", FORMS)
def test_awkward_arrays_keep_their_values(reload, form):
    arrays = [FORMS[form](noise((3, 4, 5), dtype)) for dtype in NUMPY_DTYPES]
    assert_same(loaded := reload(arrays), arrays)
    assert all(a.dtype.isnative and a.flags.aligned and a.flags.writeable for a in loaded)
    assert_same(reload(arrays, framework="torch"), arrays)


def test_broadcast_arrays_are_saved_without_a_warning(reload):
    with warnings.catch_warnings(action="error"):
        loaded = reload(np.meshgrid([1, 2], [3, 4, 5], copy=False))
    assert_same(loaded, np.meshgrid([1, 2], [3, 4, 5]))


def test_every_dtype_keeps_every_bit(reload):
    arrays = {dtype: noise((40, 50), dtype).T for dtype in DTYPES}
    arrays["nan"] = np.array([0x7F800001, 0xFFC12345, 0x80000000], "u4").view("f4")
    assert_same(reload(arrays), arrays)
    shared = {dtype: arrays[dtype] for dtype in NUMPY_DTYPES + SHARED_FLOATS}
    assert_same(tensors := reload(shared, framework="torch"), shared)
    assert_same(reload(tensors, framework="numpy"), shared)


@pytest.mark.parametrize(
    "empty", [{}, [], (), None, {"a": {}}, torch.zeros(0, 3), torch.tensor(-0.0)]
)
def test_nothing_much_comes_back_as_it_was(reload, empty):
    assert_same(loaded := reload(empty), empty)
    assert type(loaded) is type(empty)


def test_channels_last_stays_channels_last(reload):
    tensors = [torch.zeros(2, 3, n, n).to(memory_format=torch.channels_last) for n in (4, 1)]
    assert [t.stride() for t in reload(tensors)] == [t.stride() for t in tensors]
    target = torch.ones(2, 3, 4, 4)
    assert mm.transfer(tensors[0], target).is_contiguous()


def test_a_slice_keeps_its_axis_order_even_with_a_new_axis(reload):
    cut = np.asfortranarray(noise((6, 5)))[::2]
    assert [a.flags.f_contiguous for a in (reload(cut), reload(cut[:, None]))] == [True, True]


def test_lazy_tensors_are_their_values_in_both_directions(reload):
    z = torch.tensor([1 + 2j, 3 - 4j])
    lazy = {
        "z": z,
        "conj": z.conj(),
        "neg": z.conj().imag,
        "grad": z.real.clone().requires_grad_() * 2,
    }
    assert lazy["conj"].is_conj() and lazy["neg"].is_neg()
    assert {key: t.tolist() for key, t in reload(lazy).items()} == {
        "z": [1 + 2j, 3 - 4j],
        "conj": [1 - 2j, 3 + 4j],
        "neg": [-2, 4],
        "grad": [2, 6],
    }
    assert mm.transfer(z, torch.zeros_like(z).conj()).tolist() == z.tolist()
    assert mm.transfer(z.real, torch.zeros_like(z).conj().imag).tolist() == [1, 3]


def test_parameters_keep_requires_grad(reload):
    loaded = reload([nn.Parameter(torch.ones(2), requires_grad=flag) for flag in (True, False)])
    assert [(type(p), p.requires_grad) for p in loaded] == [
        (nn.Parameter, True),
        (nn.Parameter, False),
    ]


def test_tied_weights_are_stored_once_and_come_back_tied(reload):
    weight = torch.from_numpy(noise((100, 100)))
    tree = {"embed": weight, "head": weight.detach(), "t": weight.T, "equal": weight.clone()}
    assert saved(tree).count(noise((100, 100)).tobytes()) == 2
    assert_same(loaded := reload(tree), tree)
    loaded["embed"][0, 1] = 5
    assert loaded["head"][0, 1] == loaded["t"][1, 0] == 5 != loaded["equal"][0, 1]


def test_a_tied_model_refuses_weights_that_differ():
    tied, loose = (nn.Sequential(nn.Linear(3, 3, False), nn.Linear(3, 3, False)) for _ in "ab")
    tied[1].weight = tied[0].weight
    with pytest.raises(mm.MismatchError, match="ties them"):
        mm.load(io.BytesIO(saved(loose)), into=tied)
    mm.load(io.BytesIO(saved(tied)), into=loose)
    assert_same([layer.weight for layer in loose], [tied[0].weight] * 2)


def test_rnn_weights_that_are_slices_of_one_buffer(reload):
    source, target = nn.LSTM(3, 4, 2), nn.LSTM(3, 4, 2)
    for model in (source, target):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1
    assert_same(reload(source), source.state_dict())
    mm.load(Trickle(saved(source)), into=target)
    assert_same(flat, nn.utils.parameters_to_vector(source.parameters()))


def test_a_small_slice_leaves_its_base_behind():
    base = noise((1000, 1000))
    tree = [base[5], base[6:, 0], base[6:, 1], torch.from_numpy(base)[:2, :2]]
    assert len(saved(tree)) < 40_000


@pytest.mark.parametrize(
    "value",
    [
        np.ma.masked_array([1, 2], [True, False]),
        np.array([None, 1]),
        np.zeros(2, "i4,f4"),
        np.zeros(2, np.longdouble),
        torch.zeros(2, device="meta"),
    ],
    ids=["masked", "object", "structured", "long double", "meta"],
)
def test_other_arrays_are_refused_by_name_before_anything_is_written(path, value):
    for file in (path, pipe := Trickle()):
        with pytest.raises(mm.UnsupportedError, match="'net/1/bad'"):
            mm.save({"net": [np.ones(3), {"bad": value}]}, file)
    assert (os.listdir(path.parent), pipe.held) == ([], b"")
