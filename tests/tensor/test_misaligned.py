"""Files that do not align their tensors, as the Hub's older ones do not, in the hands of torch."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.system.mmap import place_finder
from tests.bits import assert_same, noise

# After a header that ends on a multiple of two, the first is aligned and the others are not.
STATE = {"half": noise(4, "float16"), "weight": noise((3, 2)), "large": noise(2_200_000)}
SHARES = [mm.Tensor.torch, torch.from_dlpack]


@pytest.fixture
def file(tmp_path):
    table, end = {}, 0
    for name, array in STATE.items():
        offsets = [end, end := end + array.nbytes]
        code = f"F{8 * array.itemsize}"
        table[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(table).encode().ljust(402)
    data = b"".join(array.tobytes() for array in STATE.values())
    (path := tmp_path / "m.safetensors").write_bytes((402).to_bytes(8, "little") + header + data)
    return path


def is_mapped(tensor):
    return place_finder()(tensor.data_ptr()) is not None


def check_shared_where_aligned(tensors):
    assert_same(tensors, STATE)
    assert [is_mapped(tensor) for tensor in tensors.values()] == [True, False, False]
    assert not any(tensor.data_ptr() % tensor.itemsize for tensor in tensors.values())


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_store_gives_torch_every_tensor(file, share, mode):
    with mm.open(file, mode) as store:
        tensors = {name: share(store[name]) for name in store}
        column = store["weight"][1:, 1]
    check_shared_where_aligned(tensors)
    assert_same(share(column), STATE["weight"][1:, 1])


def test_each_copy_of_a_read_only_tensor_starts_from_the_file(file):
    for tensor in (mm.open(file)["weight"], mm.map_tensor(file, mm.Desc((3, 2)), "r", 418)):
        tensor.torch().zero_()
        assert_same([tensor.torch(), tensor], [STATE["weight"]] * 2)
        with pytest.raises(BufferError, match="aligned"):
            np.from_dlpack(tensor, copy=False)


@pytest.mark.parametrize("share", SHARES)
def test_private_writes_are_seen_on_both_sides_or_refused(file, share):
    store, before = mm.open(file, "c"), file.read_bytes()
    row = share(store["weight"][1])
    row[0], store["weight"][1, 1] = 5, 6
    assert row.tolist() == share(store["weight"])[1].tolist() == [5, 6]
    assert mm.load(store, select="half") and store["weight"][1].tolist() == [5, 6]
    array = store["large"].numpy()[5:]
    with pytest.raises((mm.LayoutError, BufferError), match="aligned"):
        share(store["large"])
    array[0] = 7
    del array
    assert share(store["large"])[5] == 7
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "use", [repr, str, np.sum, np.array, list, lambda x: x[0, 0], pickle.dumps]
)
def test_a_private_tensor_that_has_been_used_moves_with_its_writes(file, use):
    store = mm.open(file, "c")
    weight = store["weight"]
    use(weight)
    weight[0, 0] = 1
    row = weight[1]
    row[0] = 2
    shared = store["weight"].torch()
    weight[0, 1], row[1], shared[2] = 3, 4, 5
    assert shared.tolist() == weight.tolist() == [[1, 3], [2, 4], [5, 5]]
    assert weight[2, 0] == 5


def test_a_mapped_load_copies_only_what_torch_cannot_share(file):
    check_shared_where_aligned(mm.load(file, mmap=True, framework="torch"))
    array = mm.load(file, mmap=True)["large"]  # NumPy needs no alignment
    assert place_finder()(array.ctypes.data)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_network_is_bound_with_its_ties(file, mode, device):
    with torch.device(device):
        network = nn.Sequential()
        for name, array in STATE.items():
            dtype = getattr(torch, array.dtype.name)
            network._parameters[name] = nn.Parameter(torch.empty(array.shape, dtype=dtype))
    network.head = network.weight
    with mm.map_network(file, network, mode) as mapped:
        check_shared_where_aligned(dict(network.named_parameters()))
        assert network.head is network.weight
        if mode == "c":
            network.head.data[0, 0] = 7
            assert mapped.store["weight"][0, 0] == 7


def test_views_of_one_misaligned_storage_still_overlap(path):
    for name in ("a", "ab"):  # one of the two puts the storage at an odd place
        base = torch.arange(6.0)
        torch.save({name: base, "tail": base[2:]}, path, _use_new_zipfile_serialization=False)
        loaded = mm.load(path, mmap=True)
        loaded["tail"][0] = 9
        assert loaded[name].tolist() == [0, 1, 9, 3, 4, 5]
