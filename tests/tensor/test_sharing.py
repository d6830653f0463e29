"""A `Tensor`'s memory in other hands: NumPy, torch, DLPack, pickles and copies."""

import copy
import gc
import io
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given

import mmstore as mm
from mmstore.testing import tensors
from tests.bits import DTYPES, NUMPY_DTYPES, SHARED_FLOATS, assert_same, noise
from tests.streams import run_python
from tests.systems import WINDOWS


def filled(dtype="float32", layout=None):
    tensor = mm.zeros(mm.Desc((3, 4), dtype, layout))
    tensor[...] = noise((3, 4), dtype)
    return tensor


@pytest.mark.parametrize("dtype", NUMPY_DTYPES + SHARED_FLOATS)
@pytest.mark.parametrize("share", [mm.Tensor.torch, torch.from_dlpack])
def test_torch_shares_memory(dtype, share):
    tensor = filled(dtype, "ba")
    shared = share(tensor)
    assert (shared.data_ptr(), shared.stride()) == (tensor.buffer.ctypes.data, (1, 3))
    assert_same(shared, noise((3, 4), dtype))
    del tensor
    gc.collect()
    assert_same(shared, noise((3, 4), dtype))


@pytest.mark.parametrize("dtype", SHARED_FLOATS)
def test_narrow_floats_mean_the_same_on_both_sides(dtype):
    tensor = mm.zeros(mm.Desc(3, dtype))
    tensor[:] = [0.5, 2, 4]
    assert tensor.torch().float().tolist() == [0.5, 2, 4]
    assert torch.utils.dlpack.from_dlpack(tensor.__dlpack__()).float().tolist() == [0.5, 2, 4]
    tensor.torch()[0] = 8
    tensor[1:] = torch.tensor([1.0, 0.25]).to(getattr(torch, dtype))
    assert tensor.numpy().astype("float32").tolist() == [8, 1, 0.25]


def test_a_dtype_that_torch_lacks_is_named():
    with pytest.raises(mm.UnsupportedError, match="float8_e3m4"):
        filled("float8_e3m4").torch()


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_shares_memory(dtype):
    tensor = filled(dtype, (-9, 2))
    tensor.numpy()[...] = noise((3, 4), dtype, seed=1)
    assert_same(tensor, noise((3, 4), dtype, seed=1))
    assert np.shares_memory(np.asarray(tensor), tensor.buffer)


def test_dlpack_to_numpy_keeps_the_read_only_flag(tmp_path):
    writable = mm.map_tensor(tmp_path / "x", mm.Desc(4), "w")
    np.from_dlpack(writable)[1] = 3
    frozen = np.from_dlpack(mm.map_tensor(tmp_path / "x", mm.Desc(4), "r"))
    assert frozen.tolist() == [0, 3, 0, 0]
    assert not frozen.flags.writeable


@pytest.mark.parametrize(
    ("dtype", "layout", "offset", "cause"),
    [
        ("float32", "aB2b", 0, "blocked"),
        ("float32", (-4, 1), 0, "negative"),
        (">f4", None, 0, "big-endian"),
        ("float32", None, 1, "aligned"),
    ],
)
def test_what_torch_cannot_share_is_refused_and_can_be_copied(path, dtype, layout, offset, cause):
    tensor = mm.map_tensor(path, mm.Desc((3, 4), dtype, layout), "w", offset)
    tensor[...] = expected = noise((3, 4))
    with pytest.raises(mm.LayoutError, match=f"{cause}.*repack"):
        tensor.torch()
    with pytest.raises(BufferError, match=f"{cause}.*repack"):
        torch.from_dlpack(tensor)
    assert_same(np.from_dlpack(tensor, copy=True), expected)
    assert_same(mm.repack(tensor, "C", "float32").torch(), expected)


@pytest.mark.parametrize("share", [mm.Tensor.torch, torch.from_dlpack])
def test_torch_never_sees_a_negative_stride(share):
    assert share(mm.zeros(mm.Desc((1, 2, 2), "float32", (-4, 1, 2)))).stride() == (4, 1, 2)


@pytest.mark.parametrize("share", [mm.Tensor.torch, torch.from_dlpack])
def test_torch_writing_to_a_read_only_mapping_harms_neither_process_nor_file(path, share):
    path.write_bytes(bytes(16))
    share(mm.map_tensor(path, mm.Desc(4), "r")).add_(1)
    assert path.read_bytes() == bytes(16)
    assert not np.asarray(mm.map_tensor(path, mm.Desc(4), "r")).any()


@given(tensors())
def test_copies_carry_their_values(tensor):
    tensor.attrs["unit"] = ["m"]
    for source in (tensor, tensor[1:] if tensor.shape else tensor[...]):
        for clone in (copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
            assert_same(clone, source)
            assert clone.desc.blocks == source.desc.blocks
            assert not np.shares_memory(clone.buffer, tensor.buffer)
            assert clone.buffer.flags.writeable
            clone.attrs["unit"].append("s")
            assert clone.attrs["unit"] == ["m", "s"]


@pytest.mark.parametrize("key", [np.s_[...], np.s_[5:], np.s_[::-3, 1:4]])
def test_a_mapped_tensor_reaches_a_worker_by_reference(path, key):
    tensor = mm.map_tensor(path, mm.Desc((500, 20), "int32", "aB8b"), "w", offset=3)
    data = ForkingPickler.dumps(tensor[key])
    tensor[...] = expected = noise((500, 20), "int32")
    assert len(data) < 1024
    found = pickle.loads(data)
    assert_same(found, expected[key])
    assert_same(pickle.loads(ForkingPickler.dumps(found)), expected[key])
    with pytest.raises(mm.UnsupportedError, match="mode 'r'"):
        found[0] = 0


def test_another_process_finds_a_pickled_tensor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensor = mm.map_tensor("x.npy", mm.Desc(3, "int8"), "w")
    tensor[:] = [1, 2, 3]
    monkeypatch.chdir("/")
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).numpy().tolist())"
    assert run_python(code, ForkingPickler.dumps(tensor[1:]).hex()).stdout == "[2, 3]\n"


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda path: path.write_bytes(bytes(4)), mm.CorruptError),
        (lambda path: mm.map_tensor(path, mm.Desc(8), "w"), mm.MismatchError),
        (lambda path: path.unlink(), FileNotFoundError),
    ],
)
def test_a_reference_to_a_file_that_has_changed_raises_when_it_is_used(path, change, error):
    data = ForkingPickler.dumps(mm.map_tensor(path, mm.Desc(8), "w"))
    change(path)
    stale = pickle.loads(ForkingPickler.dumps(pickle.loads(data)))
    for use in (np.asarray, np.sum, list, pickle.dumps, copy.copy, mm.Tensor.torch, mm.repack):
        with pytest.raises(error, match=path.name):
            use(stale)
    with pytest.raises(mm.UnsupportedError, match=path.name):
        stale[0] = 1


def test_multiprocessing_may_be_imported_after_the_tensor_is_made(path):
    code = """
        import sys, mmstore as mm
        tensor = mm.map_tensor(sys.argv[1], mm.Desc(9999), "w")
        assert "multiprocessing" not in sys.modules
        from multiprocessing.reduction import ForkingPickler
        print(len(ForkingPickler.dumps(tensor)))
    """
    assert int(run_python(code, path).stdout) < 1024


def test_a_stale_reference_fails_its_task_and_not_the_pool(path, posix_rename):
    mm.save({"w": np.ones(9)}, path)
    stale = mm.open(path)["w"]
    mm.save({"w": np.full(9, 2.0)}, path)
    with multiprocessing.get_context("spawn" if WINDOWS else "fork").Pool(1) as pool:
        with pytest.raises(mm.MismatchError, match="replaced"):
            pool.apply_async(np.sum, [stale]).get(60)
        assert pool.apply_async(np.sum, [mm.open(path)["w"]]).get(60) == 18


def through_joblib(tensor):
    pytest.importorskip("joblib").dump(tensor, file := io.BytesIO())
    return pytest.importorskip("joblib").load(io.BytesIO(file.getvalue()))


def through_torch(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def out_of_band(tensor):
    buffers = []
    return pickle.loads(pickle.dumps(tensor, 5, buffer_callback=buffers.append), buffers=buffers)


@pytest.mark.parametrize("layout", [None, "ba", "aB8b"])
@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        lambda x: pickle.loads(pickle.dumps(x)),
        out_of_band,
        through_joblib,
        through_torch,
    ],
)
def test_any_other_pickle_or_copy_keeps_the_values(tmp_path, clone, layout):
    desc, values = mm.Desc((5, 20), "int32", layout), noise((5, 20), "int32")
    with mm.open(tmp_path / "store.mms", "x") as store:
        for tensor in (store.create("x", desc), mm.map_tensor(tmp_path / "x", desc, "x")):
            tensor[...], tensor.attrs["unit"] = values, ["m"]
            whole, part = clone(tensor), clone(tensor[1:, 3:11])
            tensor[...] = 0
            assert_same([whole, part], [values, values[1:, 3:11]])
            whole[0], whole.attrs["unit"] = 1, ["s"]
            assert not np.any(tensor) and tensor.attrs["unit"] == part.attrs["unit"] == ["m"]
        clone(store["x"]).attrs["unit"].append("s")
        assert store["x"].attrs["unit"] == ["m"]


def test_private_changes_travel_by_value_and_a_copy_leaves_the_file(path):
    tensor = mm.map_tensor(path, mm.Desc(3, "int8"), "w")
    private = mm.map_tensor(path, tensor.desc, "c")
    private[0] = 7
    assert pickle.loads(ForkingPickler.dumps(private)).numpy().tolist() == [7, 0, 0]
    copy.deepcopy(tensor)[1] = 8
    copy.deepcopy(mm.map_tensor(path, tensor.desc, "r"))[1] = 8
    copy.copy(tensor)[2] = 9
    assert path.read_bytes() == bytes(3)


def test_arithmetic_does_not_leave_torch_unnoticed():
    ours, theirs = mm.zeros(mm.Desc(3)), torch.ones(3, requires_grad=True)
    for mixed in (lambda: theirs - ours, lambda: ours * theirs):
        with pytest.raises(mm.UnsupportedError, match=r"\.torch\(\)"):
            mixed()
    ours += theirs
    assert np.asarray(ours).tolist() == [1, 1, 1]


@pytest.mark.parametrize("mode", ["r+", "c", "r"])
def test_asarray_is_as_writable_as_a_memmap(path, mode):
    path.write_bytes(bytes(4))
    tensor = mm.map_tensor(path, mm.Desc(4, "int8"), mode)
    array = np.asarray(tensor[1:])
    assert array.flags.writeable == np.asarray(np.memmap(path, mode=mode)).flags.writeable
    if mode != "r":
        array[0] = 7
        assert (tensor[1], path.read_bytes()[1]) == (7, 7 * (mode == "r+"))
    assert np.asarray(mm.zeros(tensor.desc)).flags.writeable


def test_asarray_of_a_blocked_tensor_is_a_copy_that_refuses_writes():
    tensor = filled(layout="aB2b")
    assert not any(np.asarray(part).flags.writeable for part in (tensor, tensor[:, 1:3]))
