"""One odd value among many ordinary arrays is a row like any other."""

import collections
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.copy import plan, read, write
from mmstore.native import manifest, records
from mmstore.state import restore
from tests.gpu.samples import assert_same

SHAPES = [(), (1,), (3, 1, 5), (17,), (64,)]
DTYPES = [torch.float32, torch.int8, torch.float64, torch.bool, torch.bfloat16]


def tensors(seed=0):
    torch.manual_seed(seed)
    state = {
        f"layer/{k}": torch.randint(0, 9, SHAPES[k % 5]).to(DTYPES[k // 5 % 5]) for k in range(100)
    }
    return {**state, "page": torch.rand(20_000), "": torch.rand(2)}


def arrays(seed=0):
    return {name: np.array(mm.repack(tensor)) for name, tensor in tensors(seed).items()}


def ordered(seed=0):
    state = collections.OrderedDict(tensors(seed))
    state._metadata = {"": {"version": 1}}
    return state


def saved(value, **options):
    mm.save(value, channel := io.BytesIO(), **options)
    return channel.getvalue()


@pytest.fixture(autouse=True, params=["tiny", "large"])
def both_ways(request, monkeypatch):
    """Move the bytes as if the tensors were tiny, and as if some took several checksums."""
    if request.param == "large":
        monkeypatch.setattr(records, "BLOCK", 16 << 10)


@pytest.mark.parametrize("make", [tensors, arrays, ordered])
def test_the_file_and_what_it_loads_as_are_the_usual_ones(path, make, monkeypatch):
    monkeypatch.setattr(plan, "CHUNK", 3000)
    monkeypatch.setattr(write, "CHUNK", 3000)
    state, target = make(), make(1)
    expected = saved(state, attrs={"epoch": 3})
    mm.save(state, path, attrs={"epoch": 3})
    assert path.read_bytes() == expected
    results = [mm.load(path), mm.load(path, verify=False), mm.load(path, into=target)]
    as_torch, as_numpy = (mm.load(path, framework=name) for name in ("torch", "numpy"))
    assert results[2] is target
    for result in results:
        assert type(result) is type(state) and saved(result, attrs={"epoch": 3}) == expected
    assert_same(as_torch, tensors())
    assert saved(dict(as_numpy)) == saved(arrays())
    assert all(array.flags.owndata and array.flags.writeable for array in as_numpy.values())


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


def zero_gradient():
    values = torch.ones(300, requires_grad=True)
    return torch.autograd.grad(torch.sgn(values).sum(), values)[0]


ODD = {
    "tied": lambda state: state["page"],
    "overlapping": lambda state: state["page"][5:9],
    "turned": lambda _: torch.rand(3, 4).T,
    "sliced": lambda _: torch.rand(8)[::2],
    "empty": lambda _: torch.rand(0),
    "conjugate": lambda _: torch.rand(3, dtype=torch.complex64).conj(),
    "sparse": lambda _: torch.eye(3).to_sparse(),
    "parameter": lambda _: torch.nn.Parameter(torch.rand(3)),
    "numpy": lambda _: np.ones(3),
    "number": lambda _: 7,
    "large": lambda _: torch.rand(1_100_000),
}


@pytest.mark.parametrize("odd", ODD)
def test_one_odd_value_gets_its_usual_care(path, odd):
    def make(seed):
        return (state := tensors(seed)) | {"odd": ODD[odd](state)}

    mm.save(state := make(0), path)
    loaded = mm.load(path)
    assert path.read_bytes() == saved(state) == saved(loaded)
    new, old = (torch.as_tensor(side["odd"]).to_dense() for side in (loaded, state))
    assert torch.equal(new, old)
    assert saved(mm.load(path, into=make(1))) == saved(state)


@pytest.mark.parametrize("key", [7, "é", "\ud800"], ids=["integer", "accent", "surrogate"])
def test_one_odd_key_is_kept(path, key):
    mm.save(state := {key: np.ones(2), **arrays()}, path)
    assert path.read_bytes() == saved(state) and key in mm.load(path)


@pytest.mark.parametrize("value", [np.ones(3, ">f4"), np.broadcast_to(np.ones(1), 3)], ids=str)
def test_one_odd_array_is_converted(path, value):
    mm.save({**arrays(), "odd": value}, path)
    loaded = mm.load(path)["odd"]
    assert loaded.tolist() == [1, 1, 1] and loaded.dtype.isnative and loaded.flags.c_contiguous


@pytest.mark.parametrize("make", [dict, tensors])
def test_a_gradient_that_has_no_memory_is_saved_as_zeros(path, make):
    mm.save(make() | {"odd": zero_gradient(), "part": zero_gradient()[7:]}, path)
    assert torch.equal(mm.load(path)["odd"], torch.zeros(300))
    assert torch.equal(mm.load(path)["part"], torch.zeros(293))
    with pytest.raises(mm.UnsupportedError, match=r"'odd'.*no memory"):
        mm.load(path, into=make() | {"odd": zero_gradient(), "part": torch.ones(293)})


def test_running_out_of_memory_gets_the_usual_error(path, monkeypatch):
    def empty(shape, *more, real=np.empty):
        return real(1 << 60, np.uint8) if shape == (20_000,) else real(shape, *more)

    mm.save(arrays(), path)
    monkeypatch.setattr(np, "empty", empty)
    with pytest.raises(mm.Error, match=r"does not fit in memory.*'page'"):
        mm.load(path)


def test_what_cannot_be_saved_is_refused_by_name(path):
    for state in (tensors() | {"odd": freed()}, arrays() | {"odd": np.zeros(1, "i4,f4")}):
        with pytest.raises(mm.UnsupportedError, match="'odd'"):
            mm.save(state, path)


def test_a_module_loads_without_its_unlisted_buffers(path):
    module = torch.nn.ParameterList([torch.rand(2) for _ in range(100)])
    module.register_buffer("table", torch.ones(2), persistent=False)
    mm.save(module, path)
    assert list(mm.load(path)) == list(module.state_dict())


def test_damage_is_named_and_the_target_untouched(path):
    mm.save(state := arrays(), path)
    data = bytearray(path.read_bytes())
    data[data.index(state["page"].tobytes()) + 9] ^= 1
    path.write_bytes(data)
    for into in (None, target := arrays(1)):
        with pytest.raises(mm.CorruptError, match="'page'"):
            mm.load(path, into=into)
    assert saved(target) == saved(arrays(1))


def test_a_target_that_differs_is_refused_or_converted_as_usual(path):
    mm.save(arrays(), path)
    frozen = np.zeros(20_000, np.float32)
    frozen.flags.writeable = False
    for change, error in (
        ({"more": np.ones(1)}, mm.MismatchError),
        ({"page": np.ones(5, np.float32)}, mm.MismatchError),
        ({"page": frozen}, mm.UnsupportedError),
    ):
        with pytest.raises(error):
            mm.load(path, into=arrays(1) | change)
    wide = mm.load(path, into=arrays(1) | {"page": np.zeros(20_000)})["page"]
    np.testing.assert_array_equal(wide, arrays()["page"])


def test_autograd_notices_the_write(path):
    mm.save(tensors(), path)
    target = tensors(1)
    loss = (torch.ones(2, requires_grad=True) * target[""]).sum()
    mm.load(path, into=target)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_store_that_has_been_changed_loads_as_it_is_now(path):
    mm.save(state := arrays(), path)
    with mm.open(path, "r+") as store:
        store["layer/3"] = state["layer/3"] = np.arange(17, dtype=np.float32)
        store["page"][0] = state["page"][0] = 5
    assert saved(mm.load(path)) == saved(state)


@pytest.mark.parametrize("into", [None, tensors])
def test_a_file_is_parsed_once(path, into, monkeypatch):
    mm.save(state := tensors() | {"step": 7}, path)
    real, calls = manifest.read_record, []
    monkeypatch.setattr(manifest, "read_record", lambda *a: calls.append(a[1]) or real(*a))
    assert saved(mm.load(path, into=into and into(1))) == saved(state)
    assert len(calls) == len(set(calls)) > 0


@pytest.mark.parametrize("moment", ["stride", "data_ptr", "is_conj", "untyped_storage"])
def test_a_parameter_that_is_repointed_meanwhile_is_not_read_where_it_was(moment, monkeypatch):
    heap, real = np.ones(100), getattr(torch.Tensor, moment)
    weight = torch.nn.Parameter(torch.from_numpy(lent := heap[:]))
    weakref.finalize(lent, heap.fill, -1)  # as the next owner of freed memory would
    del lent

    def then_repoint(tensor):
        result, _ = real(tensor), monkeypatch.undo()
        weight.data = torch.ones(100, dtype=torch.float64)
        return result

    monkeypatch.setattr(torch.Tensor, moment, then_repoint)
    assert mm.load(io.BytesIO(saved({"weight": weight})))["weight"].eq(1).all()


@pytest.mark.parametrize("into", [False, True])
def test_an_append_during_a_load_stays_out_of_the_array(path, into, monkeypatch):
    filled, real = [], plan.Moves.add

    def append_first(moves, key, buffer, wanted, out, *, verify):
        if out:
            store.append("x", np.full(1000, 2.0))
        real(moves, key, buffer, wanted, out, verify=verify)
        filled.extend(size for size, at in zip(moves.sizes, moves.addresses, strict=True) if at)
        assert sum(filled) <= 80  # before any is carried out

    with mm.open(path, "w") as store:
        store["x"] = np.ones(10)
        monkeypatch.setattr(plan.Moves, "add", append_first)
        assert mm.load(store, into={"x": np.zeros(10)} if into else None)["x"].tolist() == [1] * 10
    assert filled == [80]


def test_an_append_before_a_load_reads_stays_out_of_the_array(path, monkeypatch):
    def append_first(table, outs, *, verify):
        monkeypatch.setattr(read, "plan_read", plan.plan_read)
        store.append("x", np.full(1000, 2.0))
        moves = plan.plan_read(table, outs, verify=verify)
        assert [size for size, at in zip(moves.sizes, moves.addresses, strict=True) if at] == [80]
        return moves

    with mm.open(path, "w") as store:
        store["x"] = np.ones(10)
        monkeypatch.setattr(read, "plan_read", append_first)
        assert mm.load(store)["x"].tolist() == [1] * 10


def test_counters_with_the_same_name_keep_their_own_values():
    target = {"a/b": np.zeros((), int), "a": {"b": np.zeros((), int)}}
    assert mm.transfer({"a/b": 1, "a": {"b": 2}}, target) == {"a/b": 1, "a": {"b": 2}}


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_a_dtype_that_has_no_hash_is_refused_by_name():
    with pytest.raises(mm.UnsupportedError, match="'text': StringDType"):
        saved({"text": np.array(["a"], np.dtypes.StringDType(na_object=[]))})


def test_a_store_loads_while_another_thread_appends(path):
    with mm.open(path, "w") as store, ThreadPoolExecutor(1) as pool:
        store["x"] = row = np.ones((1, 1024))
        appends = [pool.submit(store.append, "x", row) for _ in range(100)]
        while not appends[-1].done():
            assert (mm.load(store)["x"] == 1).all()


def test_an_extent_that_moves_during_a_load_is_not_reused(path, monkeypatch):
    def move_first(moves):
        store.append("x", np.ones(20_000))
        for k in range(4):
            store[f"new/{k}"] = np.zeros(20_000)
        return read.run_moves(moves)

    with mm.open(path, "w") as store:
        store["x"] = np.ones(20_000)
        monkeypatch.setattr(restore, "run_moves", move_first)
        assert (mm.load(store, into={"x": np.empty(20_000)})["x"] == 1).all()
