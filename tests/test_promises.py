"""Promises of the manual that span several packages, each checked through the public calls."""

import errno
import os
import stat
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.native import records
from mmstore.system import backend
from mmstore.system.file import File
from tests.api.test_map_network import in_file, is_mapped, states
from tests.native.fuzzing import chain
from tests.native.helpers import PAGE, Child, flip, noise, report, run_python, values
from tests.state.support import assert_same, round_trip, small_net, train

DATA = Path(__file__).parent / "data"


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated|invariant)")
def test_tensors_that_are_not_dense_are_read_without_torch(path):
    dense = torch.tensor([[0, 1.5, 0], [2, 0, 3]])
    scales, zeros = torch.tensor([0.5, 0.25]).double(), torch.tensor([0, 2])
    state = {
        "coo": torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2, 3], (2,)),
        "csr": dense.to_sparse_csr(),
        "tensor": torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
        "channel": torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        "onednn": dense.to_mkldnn(),
    }
    mm.save(state, path)
    code = """
        sys.modules["torch"] = None
        coo, csr, *quantized, onednn = mm.load(sys.argv[1]).values()
        print(np.bincount(coo["indices"][0], coo["values"]).tolist())
        print(*(csr[key].tolist() for key in ("crow_indices", "col_indices", "values")))
        for q in quantized:
            print(((q["values"].T - q["zero_point"]) * q["scale"]).T.tolist())
        print(onednn.tolist())
    """
    expected = ["[3.0, 3.0]", "[0, 1, 3] [1, 0, 2] [1.5, 2.0, 3.0]", *[str(dense.tolist())] * 3]
    assert run_python(code, path).splitlines() == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_cross_between_numpy_and_torch_with_no_copy(path, dtype):
    ours, theirs = getattr(ml_dtypes, dtype), getattr(torch, dtype)
    mm.save({"numpy": np.ones(2, ours), "torch": torch.ones(2).to(theirs)}, path)
    tensor = mm.load(path, mmap=True, framework="torch")["numpy"]
    array = mm.load(path, mmap=True, framework="numpy")["torch"]
    with mm.open(path, "r+") as store:
        store["numpy"].numpy()[0] = 2
        store["torch"].torch()[0] = 4
    assert (tensor.dtype, tensor.float().tolist()) == (theirs, [2, 1])
    assert (array.dtype, array.astype(float).tolist()) == (ours, [4, 1])


def test_a_mismatch_lists_every_tensor_however_many_there_are():
    def tensors(stem, size):
        return {f"{stem}{index}": np.zeros(size) for index in range(60)}

    saved, target = tensors("wide", 3) | tensors("old", 1), tensors("wide", 4) | tensors("new", 1)
    with pytest.raises(mm.MismatchError) as caught:
        round_trip(saved, into=target)
    error = caught.value
    assert sorted(error.missing + error.unexpected + error.mismatched) == sorted(saved | target)


def test_keras_variables_with_one_path_are_matched_by_position(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    code = """
        import keras
        def new():
            layer = keras.Layer()
            layer.parts = [keras.layers.Dense(2, name="same") for _ in range(2)]
            for part in layer.parts:
                part.build((1, 2))
            layer.build((1, 2))
            return layer

        source, target = new(), new()
        mm.transfer(mm.transfer(source, sys.argv[1]), target)
        pairs = zip(source.weights, target.weights)
        print(len({w.path for w in source.weights}), [a.value.equal(b.value) for a, b in pairs])
    """
    assert run_python(code, tmp_path / "net.mms") == "2 [True, True, True, True]\n"


def test_a_full_disk_leaves_the_old_state_even_where_none_can_be_mounted(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def assign():
        with mm.open(path, "r+") as store:
            store["a"] = np.zeros(5000)

    mm.save({"a": np.ones(1)}, path)
    for call in ("allocate", "write"):
        monkeypatch.setattr(backend, call, refuse)
    for change in (assign, lambda: mm.save({"a": np.zeros(5000)}, path)):
        with pytest.raises(OSError, match=path.name) as caught:
            change()
        assert caught.value.errno == errno.ENOSPC
        assert mm.load(path) == {"a": [1]} and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_snapshot_notices_what_has_been_unbound(path, dtype):
    model = small_net()
    run = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}
    with mm.map_network(path, run) as mapped:
        model.half().to(dtype)
        mapped.snapshot("cast")
        assert_same(mm.load(path, at="cast"), states(run))
        assert all(is_mapped(tensor, path) for tensor in model.state_dict().values())
        train(*run.values(), 2)
        assert_same(in_file(path), states(run))


FOREIGN = ["exports-1/state.safetensors", "exports-1/state.npz", "exports-1/state.zarr"]
FOREIGN += ["torch/train_adam.pt", "mxnet/gluon_convbn.params", "tensorflow/keras_model.index"]
FOREIGN += ["cntk/dense.model", "sharded-1/checkpoint", "new.npy", "new.idx"]


@pytest.mark.filterwarnings("ignore:.*running statistics")
@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_file_opens_to_read_and_for_private_writes(tmp_path, name):
    file = DATA / name
    if name.startswith("new"):
        mm.map_tensor(file := tmp_path / name, mm.Desc((2, 3)), "x")
    with mm.open(file, "c") as private, mm.open(file) as store:
        key = next(k for k, t in store.items() if t.dtype.name == "float32" and all(t.shape))
        before = np.array(store[key])
        private[key][...] = 77
        with pytest.raises(mm.UnsupportedError, match="mode"):
            store[key][...] = 0
        assert (np.asarray(private[key]) == 77).all()
    assert np.array_equal(mm.open(file)[key], before)


def test_mapped_views_of_a_load_are_not_verified(path):
    mm.save(array := noise(0, 100), path)
    flip(path, array)
    assert mm.load(path, mmap=True)[0] == array[0] ^ 1


def test_each_further_clash_of_names_takes_the_next_number(path):
    mm.save({"a/b/c": np.ones(1), "a": {"b/c": np.zeros(1), "b": {"c": np.full(1, 2)}}}, path)
    assert values(path) == {"a/b/c": [1], "a/b/c~2": [0], "a/b/c~3": [2]}


@pytest.mark.parametrize("how", ["save", "commit"])
def test_extents_are_aligned_and_small_ones_packed(path, how):
    sizes = [3, 65, 100, 1, 70_001, 200_003]
    tensors = {str(size): noise(size, size) for size in sizes}
    if how == "save":
        mm.save(tensors, path)
    else:
        with mm.open(path, "x") as store:
            store.update(tensors)
    extents = [e for record in chain(path.read_bytes()) for e in record.get("extents", {}).values()]
    starts = {length: start for start, length, _ in extents}
    assert [starts[size] % (64 if size < 1 << 16 else PAGE) for size in sizes] == [0] * 6
    assert np.ptp([starts[size] for size in sizes[:4]]) < 6 * 64


def test_a_file_records_the_size_of_its_checksum_blocks(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "BLOCK", PAGE)
        mm.save({"a": (array := noise(0, 3 * PAGE))}, path)
    with mm.open(path, "r+") as store:
        store["a"][PAGE] = array[PAGE] = 0
    assert np.array_equal(mm.load(path)["a"], array) and report(path) == ([], [])


def test_a_save_has_no_name_until_its_bytes_are_on_the_disk(path, monkeypatch):
    listings, sync = [], File.sync

    def listed(file):
        if stat.S_ISREG(os.fstat(file.fd).st_mode):
            listings.append(os.listdir(path.parent))
        sync(file)

    try:
        os.close(os.open(path.parent, os.O_TMPFILE | os.O_RDWR))
    except OSError:
        pytest.skip("this file system has no O_TMPFILE")
    monkeypatch.setattr(File, "sync", listed)
    for _ in range(2):
        mm.save(np.ones(1), path)
    assert listings == [[], [path.name]]


def test_many_tensors_are_unsealed_in_one_commit_and_load_with_one_warning(path, monkeypatch):
    syncs, counts = [], []
    monkeypatch.setattr(os, "fsync", syncs.append)
    for count in (2, 40):
        syncs.clear()
        with mm.map_network(path, [torch.ones(2) for _ in range(count)], "w"):
            counts.append(len(syncs))
            with pytest.warns(RuntimeWarning, match="unsealed") as caught:
                mm.load(path)
            assert (len(report(path)[1]), len(caught)) == (count, 1)
    assert counts[0] == counts[1] > 0


@pytest.mark.posix
def test_a_forked_child_shares_a_mapped_tensor(path):
    tensor = mm.map_tensor(path, mm.Desc(2, "uint8"), "x")
    Child(lambda _: tensor.__setitem__(0, 7)).join()
    assert tensor[0] == 7 and path.read_bytes() == bytes([7, 0])


def test_a_view_of_a_closed_store_sees_later_writes_in_place(path):
    mm.save({"a": np.zeros(2)}, path)
    with mm.open(path, "r+") as store:
        view = store["a"].numpy()
    owned = mm.load(path)["a"]
    with mm.open(path, "r+") as later:
        later["a"][0] = 5
    assert (view[0], owned[0]) == (5, 0)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_file_larger_than_memory_can_be_mapped(path, mode):
    size = 1 << 41
    with open(path, "wb") as stream:
        stream.truncate(size)  # a hole, which takes no space
    try:
        assert mm.map_tensor(path, mm.Desc(size, "uint8"), mode)[-1] == 0
    finally:
        path.unlink()


def test_torch_gets_a_storage_for_each_tensor(path):
    """Or `torch.save` and `deepcopy` of one tensor would take the whole file along."""
    mm.save(small_net(), path)
    mm.map_network(path, served := small_net(1), "r")
    tensors = [tensor.torch() for tensor in mm.open(path).values()]
    tensors += [*mm.load(path, mmap=True).values(), *served.state_dict().values()]
    assert [t.untyped_storage().nbytes() for t in tensors] == [t.nbytes for t in tensors]


def test_a_kernel_is_made_with_no_compiler_at_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = """
        array = np.arange(1 << 18, dtype="float32").reshape(4, 64, 32, 32)
        print(np.array_equal(mm.repack(array, "nhwc"), array))
    """
    assert run_python(code) == "True\n" and list(tmp_path.rglob("*.nbc"))
