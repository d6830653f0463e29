import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmstore as mm
from tests.kernels import oracle
from tests.layout.strategies import descs, shapes

IMAGES = np.arange(2 * 20 * 3 * 5, dtype=np.float32).reshape(2, 20, 3, 5)
PLAIN, BLOCKED = mm.Desc(IMAGES.shape), mm.Desc(IMAGES.shape, layout="nChw16c")


@given(st.data(), shapes(), st.sampled_from(["uint8", "float32", ">i2", "complex128"]))
def test_any_tensor_repacks_to_any_layout_and_keeps_every_bit(data, shape, dtype):
    source = mm.zeros(data.draw(descs(shape, dtype)))
    source.buffer[:] = oracle.noise(source.desc.nbytes)
    values = oracle.read(source.buffer, source.desc)
    layout = data.draw(descs(shape, dtype, writable=True)).layout
    for result in (mm.repack(source), mm.repack(source, layout or "C")):
        expected = np.zeros(result.desc.nbytes, np.uint8)
        oracle.slots(expected, result.desc)[oracle.offsets(result.desc)] = oracle.slots(
            values, result.desc
        )
        assert np.array_equal(result.buffer, expected)
        assert not np.shares_memory(result.buffer, source.buffer)


def test_an_argument_left_out_keeps_what_the_source_has():
    blocked = mm.repack(IMAGES, "nChw16c")
    assert blocked.desc == BLOCKED
    halved = mm.repack(blocked, dtype=torch.bfloat16)
    assert halved.desc == mm.Desc(IMAGES.shape, "bfloat16", "nChw16c")
    plain = mm.repack(halved, layout="C", device="cpu")
    np.testing.assert_array_equal(plain.numpy(), IMAGES.astype(ml_dtypes.bfloat16), strict=True)


def test_channels_last_stays_channels_last():
    source = torch.from_numpy(IMAGES).contiguous(memory_format=torch.channels_last)
    result = mm.repack(source.requires_grad_(), dtype="float16")
    assert result.desc == mm.Desc(IMAGES.shape, "float16", "nhwc")
    assert torch.equal(result.torch(), source.half())


@pytest.mark.parametrize(
    "source",
    [
        IMAGES.T,
        IMAGES[:, ::-3, :, 1:],
        np.broadcast_to(IMAGES[:1], (7, 20, 3, 5)),
        IMAGES.astype(">f8"),
        np.frombuffer(b"\0" + IMAGES.tobytes(), np.float32, offset=1),
        np.array([(1, 2.5), (3, 4.5)], "u1,f4")["f1"],
        np.float32(2.5),
        IMAGES[:0],
    ],
)
def test_awkward_arrays_give_their_logical_values(source):
    result = mm.repack(source, "C", "float16")
    np.testing.assert_array_equal(result.numpy(), source.astype(np.float16), strict=True)


def test_lazy_torch_tensors_give_their_values():
    assert mm.repack(torch.tensor([1 + 2j]).conj()).numpy().tolist() == [1 - 2j]


def test_a_view_that_cuts_through_a_block_can_be_read_and_filled():
    tensor, part = mm.repack(IMAGES, "nChw16c"), IMAGES[:, 3:19]
    np.testing.assert_array_equal(mm.repack(tensor[:, 3:19]).numpy(), part)
    mm.Repack(mm.Desc(part.shape), mm.Desc(part.shape), scale=2)(part.copy(), tensor[:, 3:19])
    np.testing.assert_array_equal(
        tensor[:, 2:], IMAGES[:, 2:] * np.r_[1, [2] * 16, 1][:, None, None]
    )


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (IMAGES, {"layout": "nwc"}, mm.LayoutError),
        (IMAGES, {"layout": (0, 15, 5, 1)}, mm.LayoutError),
        (IMAGES, {"dtype": "str"}, mm.UnsupportedError),
        (IMAGES, {"device": "cuda"}, mm.DeviceError),
        (IMAGES * 1j, {"dtype": "float32"}, mm.UnsupportedError),
        ([1, 2], {}, mm.UnsupportedError),
    ],
)
def test_repack_refuses_bad_arguments(source, options, error):
    with pytest.raises(error):
        mm.repack(source, **options)


def test_zeros_is_zero_even_in_reused_memory():
    for _ in range(3):
        tensor = mm.zeros(BLOCKED)
        assert (tensor.desc, tensor.buffer.size, tensor.buffer.any()) == (BLOCKED, 3840, False)
        tensor.buffer[:] = 255
        del tensor


def test_zeros_refuses_bad_arguments():
    with pytest.raises(mm.UnsupportedError, match="expected a Desc"):
        mm.zeros((2, 3))
    with pytest.raises(mm.DeviceError):
        mm.zeros(PLAIN, "cuda:0")


def test_a_plan_runs_many_times_on_arrays_of_any_kind():
    plan, target = mm.Repack(PLAIN, BLOCKED), mm.zeros(BLOCKED)
    sources = (IMAGES, torch.from_numpy(IMAGES + 1), mm.repack(IMAGES + 2))
    for k, (source, back) in enumerate(
        zip(sources, [torch.empty(IMAGES.shape), mm.zeros(PLAIN), IMAGES * 0], strict=True)
    ):
        target.buffer[:] = 255
        assert plan(source, target) is target
        assert np.array_equal(target.buffer, oracle.write(IMAGES + k, BLOCKED))
        assert plan.reverse()(target, back) is back
        np.testing.assert_array_equal(back, IMAGES + k)


def test_a_plan_between_parts_of_one_tensor_touches_only_its_target():
    tensor = mm.repack(np.arange(12, dtype=np.float32).reshape(4, 3))
    source, target = tensor[2], tensor[0]
    mm.Repack(source.desc, target.desc, scale=2)(source, target)
    assert tensor.numpy().ravel().tolist() == [12, 14, 16, *range(3, 12)]


def test_reverse_divides_by_the_scale():
    plan = mm.Repack(mm.Desc(3), mm.Desc(3, "int8"), scale=4)
    stored = plan(np.float32([0.3, -1, 100]), np.empty(3, np.int8))
    assert stored.tolist() == [1, -4, 127]
    assert plan.reverse()(stored, np.empty(3, np.float32)).tolist() == [0.25, -1, 31.75]
    with pytest.raises(mm.UnsupportedError, match="no reverse"):
        mm.Repack(PLAIN, PLAIN, scale=0).reverse()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_reverse_undoes_each_channels_scale_and_zero_point(dtype):
    values, scale = np.float32([[0, 0.5], [-1, 2]]), np.float32([[2], [4]])
    plan = mm.Repack(mm.Desc((2, 2)), mm.Desc((2, 2), dtype), scale=scale, zero_point=[8, 16])
    scale[:] = 0  # the plan has its own copy
    plan = pickle.loads(pickle.dumps(plan))
    stored = plan(values, np.empty((2, 2), dtype))
    assert stored.tolist() == ([[8, 17], [4, 24]] if dtype == "uint8" else [[-16, -31], [-36, -56]])
    assert np.array_equal(plan.reverse()(stored, np.empty_like(values)), values)


def test_a_desc_gives_both_the_layout_and_the_dtype():
    desc, values = mm.Desc((2, 3), "int8", "aB4b"), np.float32([[1, 2, 3], [4, 5, 6]])
    made = mm.repack(values, desc, scale=[[1], [10]])
    assert made.desc is desc and made.buffer.tolist() == [1, 2, 3, 0, 40, 50, 60, 0]
    with pytest.raises(mm.MismatchError, match="contradicts"):
        mm.repack(values, desc, "uint8")
    with pytest.raises(mm.MismatchError, match=r"shape \(3, 2\) into \(2, 3\)"):
        mm.repack(values.T, desc)


def test_scaling_integers_needs_a_dtype():
    with pytest.raises(mm.UnsupportedError, match="needs a `dtype`"):
        mm.repack(np.uint8([255]), scale=1 / 255)


@pytest.mark.parametrize("groups", [2, 8])
def test_a_grouped_desc_takes_torchs_weight_and_its_scales(groups, path):
    weight = torch.nn.Conv2d(8, 8, 3, groups=groups).weight
    scale = 127 / weight.abs().amax((1, 2, 3), keepdim=True)  # which requires a gradient
    desc = mm.Desc((groups, 8 // groups, 8 // groups, 3, 3), "int8", "gOIhw2i8o4i")
    made, expected = mm.repack(weight, desc, scale=scale), (weight * scale).round().to(torch.int8)
    assert np.array_equal(np.asarray(made), expected.reshape(desc.shape))
    mm.save({"weight": made}, path)
    assert np.array_equal(mm.load(path)["weight"], expected)


def test_a_plan_can_go_to_another_process():
    plan = pickle.loads(pickle.dumps(mm.Repack(mm.Desc(1), mm.Desc(1, "int8"), scale=4)))
    assert plan(np.float32([2]), np.empty(1, np.int8)).tolist() == [8]


def test_a_plan_transposes_in_place():
    square = np.arange(70 * 70, dtype=np.float32).reshape(70, 70)
    expected = square.T.copy()
    mm.Repack(mm.Desc((70, 70)), mm.Desc((70, 70), layout="ba"))(square, square.T)
    np.testing.assert_array_equal(square, expected)


def test_a_plan_leaves_the_gaps_of_an_equal_target_alone():
    padded = mm.Desc((2, 3), "uint8", "aB4b")
    target = mm.zeros(mm.Desc.blocked((2, 3), "uint8", (4, 1), []))
    target.buffer[:] = 9
    mm.Repack(mm.Desc((2, 3), "uint8"), padded)(np.ones((2, 3), np.uint8), target)
    assert target.buffer.tolist() == [1, 1, 1, 9, 1, 1, 1, 9]


def test_autograd_notices_a_write():
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    mm.Repack(mm.Desc(3), mm.Desc(3))(np.zeros(3, np.float32), weight)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.parametrize("wrong", [IMAGES[:1], IMAGES.astype("i4"), np.asfortranarray(IMAGES)])
def test_a_plan_refuses_what_it_was_not_made_for(wrong):
    plan, target, wrong = mm.Repack(PLAIN, PLAIN, scale=2), mm.zeros(PLAIN), wrong.copy("K")
    before = wrong.copy()
    with pytest.raises(mm.MismatchError, match="plan's source"):
        plan(wrong, target)
    with pytest.raises(mm.MismatchError, match="plan's target"):
        plan(IMAGES, wrong)
    assert not target.buffer.any() and np.array_equal(wrong, before)


def test_a_plan_refuses_a_read_only_target():
    with pytest.raises(mm.UnsupportedError, match="read-only"):
        mm.Repack(mm.Desc(1), mm.Desc(1))(np.ones(1, "f4"), np.frombuffer(bytes(4), "f4"))


def test_a_plan_is_checked_when_it_is_made():
    with pytest.raises(mm.LayoutError):
        mm.Repack(PLAIN, mm.Desc(3))
    with pytest.raises(mm.UnsupportedError, match="expected a Desc"):
        mm.Repack(IMAGES, PLAIN)
    with pytest.raises(mm.UnsupportedError, match="scale"):
        mm.Repack(PLAIN, PLAIN, scale=float("nan"))


def test_a_plan_between_two_mappings_of_one_file(tmp_path):
    values = np.arange(70 * 70, dtype=np.float32).reshape(70, 70)
    values.tofile(tmp_path / "square")
    rows, columns = (
        mm.map_tensor(tmp_path / "square", mm.Desc((70, 70), layout=tag)) for tag in ("ab", "ba")
    )
    mm.Repack(rows.desc, columns.desc)(rows, columns)
    assert (tmp_path / "square").read_bytes() == values.T.tobytes()


@given(st.data(), shapes(), st.sampled_from(["uint8", ">i2", "complex128"]))
def test_a_plan_writes_through_numpy_arrays_in_any_axis_order(data, shape, dtype):
    def array(seed):
        order = data.draw(st.permutations(range(len(shape))))
        values = np.arange(seed, seed + math.prod(shape)).astype(dtype)
        values = values.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        return values, mm.Desc(shape, dtype, [step // values.itemsize for step in values.strides])

    (source, old), (target, new) = array(0), array(1)
    assert mm.Repack(old, new)(source, target) is target
    assert np.array_equal(target, source)


def test_a_plan_refuses_a_mapping_that_is_read_only(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(PLAIN.nbytes))
    target = mm.map_tensor(tmp_path / "zeros", PLAIN, mode="r")
    with pytest.raises(mm.UnsupportedError, match="mapped with mode 'r'"):
        mm.Repack(PLAIN, target.desc)(IMAGES, target)
    assert not target.buffer.any()
