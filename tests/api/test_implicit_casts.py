"""A cast that nobody spelled out only rounds, and `dtype=` takes only what it is meant for."""

import io
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.buffers.base import view_of_array
from mmstore.copy import casts
from mmstore.layout.dtypes import DTYPES
from tests.bits import assert_same
from tests.streams import Trickle, saved, sources

EDGES = [0, 1, 0.5, 0.001, 255, 257, 448, 480, 2049, 65504, 65520, 3.4e38, 1e300, math.inf]
EDGES += [2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]
EDGES += [-edge for edge in EDGES] + [math.nan]
REAL = [name for name in DTYPES if "complex" not in name]


def edges_of(name):
    if "float" in name:
        with np.errstate(all="ignore"):
            return np.array(EDGES, "float64").astype(name)
    low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
    return np.array([e for e in EDGES if type(e) is int and low <= e <= high], name)


def survives(old, new, is_rounding):
    """Python compares its integers and floats exactly."""
    if is_rounding:
        return (math.isfinite(old) and math.isfinite(new)) or repr(old) == repr(new)
    return old == new


@pytest.mark.parametrize("old", REAL)
def test_every_pair_of_types_refuses_exactly_what_the_cast_would_change(old):
    values = edges_of(old)
    for new in REAL:
        with np.errstate(all="ignore"):
            results = casts.cast(values, DTYPES[new]).tolist()
        is_rounding = "float" in old and "float" in new
        fine = np.array(
            [survives(*pair, is_rounding) for pair in zip(values.tolist(), results, strict=True)]
        )
        casts.check_casts("", [casts.Cast("w", view_of_array(values[fine]), DTYPES[new])])
        finite = values[fine & np.isfinite(values.astype("float64"))]
        for bad in values[~fine]:
            among = view_of_array(np.concatenate([finite, [bad], finite]).astype(old))
            with pytest.raises(mm.MismatchError):
                casts.check_casts("", [casts.Cast("w", among, DTYPES[new])])


LOSSES = [
    (np.array([0, 0.3], "f4"), "int8"),
    (np.array([1, 70000], ">i4"), "int16"),
    (np.array([1, 2**24 + 1]), "float32"),
    (np.array([1, 2**24 + 1]), "complex64"),
    (np.array([1, np.nan]), "int64"),
    (np.array([1, 2], "u1"), "bool"),
    (np.array([-np.inf, 1e5], "f4"), "float16"),
    (np.array([1, np.inf], "f2"), "float8_e4m3fn"),
    (np.array([1, 1e300j]), "complex64"),
]


@pytest.mark.parametrize(("values", "dtype"), LOSSES)
def test_a_loss_is_refused_before_anything_changes(tmp_path, values, dtype):
    state, target = {"a": np.ones(2), "w": values}, {"a": np.zeros(2), "w": np.zeros(2, dtype)}
    np.savez_compressed(packed := io.BytesIO(), **state)
    mm.save(state, url := f"memory://{tmp_path.name}/a.mms")
    files = [*sources(saved(state), tmp_path), io.BytesIO(packed.getvalue()), url]
    for source in (state, *files, mm.open(files[0])):
        with pytest.raises(mm.MismatchError, match=f"'w' has the .* which {dtype} cannot hold"):
            mm.transfer(source, target)
    for source in (files[0], Trickle(saved(state, format="npz"))):
        with pytest.raises(mm.MismatchError):
            mm.load(source, into=target, verify=False, strict=False)
    assert not target["a"].any() and not target["w"].any()
    with mm.open(tmp_path / "rows.mms", "w") as store:
        store["w"] = target["w"]
        with pytest.raises(mm.MismatchError, match=r"rows\.mms: 'w'"):
            store.append("w", values)
        store.append("w", np.array([1]))
        assert store["w"].numpy().tolist() == [0, 0, 1]


def test_floats_are_rounded_and_whole_numbers_may_change_type():
    state = {"w": np.array([0.1, 1e-9, np.nan, -np.inf]), "n": np.array([3.0]), "i": np.array([9])}
    target = {"w": np.ones(4, "f2"), "n": np.zeros(1, "u1"), "i": np.zeros(1, "f2")}
    mm.transfer(state, target)
    for name, array in target.items():
        np.testing.assert_array_equal(array, state[name].astype(array.dtype))


def test_only_a_transfer_between_two_tensors_saturates():
    values = np.array([300.0, -1, 2.5])
    assert mm.transfer(values, np.zeros(3, "u1")).tolist() == [255, 0, 2]
    assert mm.transfer(mm.repack(values), torch.zeros(3, dtype=torch.uint8)).tolist() == [255, 0, 2]
    for source in ([values], io.BytesIO(saved(values))):
        with pytest.raises(mm.MismatchError):
            mm.transfer(source, np.zeros(3, "u1"))


@pytest.mark.parametrize("layout", ["C", "ba", "aB16b"])
def test_one_value_is_found_in_a_large_tensor_in_bounded_memory(path, layout):
    values = np.ones((2000, 4001), "float32")
    values[1999, 3999] = 1e5
    mm.save({"w": values}, path, layouts={"w": layout}, sync=False)
    target = {"w": np.zeros(values.shape, "float16")}
    tracemalloc.start()
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(mm.MismatchError, match="100000"):
            patch.setattr(casts, "threads_for", lambda _: 2)
            mm.load(path, into=target, verify=False)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_cast_that_can_lose_nothing_reads_nothing(monkeypatch):
    monkeypatch.setattr(casts, "_read", None)
    for old, new in [("f4", "f4"), ("f2", "bfloat16"), ("bfloat16", "f4"), ("i2", "f4")]:
        data = saved(np.ones(3, old), dtype={"*": new})
        assert mm.load(io.BytesIO(data), into=np.zeros(3, "f8")).tolist() == [1, 1, 1]


def test_a_broadcast_is_checked_once():
    endless = view_of_array(np.broadcast_to(np.array([1, 1e5]), (2**40, 2))[:, :1])
    casts.check_casts("", [casts.Cast("w", endless, DTYPES["float16"])])


def test_many_tensors_a_meta_module_and_a_checkpoint_are_checked_too(tmp_path, path):
    mm.save({str(n): np.full(2, n * 3) for n in range(100)}, path)
    with pytest.raises(mm.MismatchError, match="'86'"):
        mm.load(path, into={str(n): np.zeros(2, "u1") for n in range(100)})
    model = nn.Linear(1, 1)
    nn.init.constant_(model.bias, 1e5)
    run = mm.Checkpoints(tmp_path / "run")
    run.save(1, model, wait=True)
    for device in ("cpu", "meta"):
        with pytest.raises(mm.MismatchError, match="'bias'"):
            run.restore(nn.Linear(1, 1, dtype=torch.float16, device=device))


class Rotary(nn.Linear):
    def __init__(self, dtype=None):
        super().__init__(2, 2, dtype=dtype)
        self.register_buffer("mean", torch.rand(2))
        self.register_buffer("table", torch.tensor([1 / 3, 1e9]), persistent=False)


def training(dtype=None, gradient=1e-4):
    optimizer = torch.optim.Adam((model := Rotary(dtype)).parameters())
    for param in model.parameters():
        param.grad = torch.full_like(param, gradient)
    optimizer.step()
    return {"model": model, "adam": optimizer}


def test_an_optimizers_state_does_not_overflow_into_its_parameters_dtype():
    target = training(torch.float16, 1)
    before = target["model"].weight.clone()
    with pytest.raises(mm.MismatchError, match="exp_avg_sq"):
        mm.transfer(training(gradient=1e5), target)
    assert target["model"].weight.equal(before)
    mm.transfer(training(gradient=10), target)


@pytest.mark.parametrize("format", ["native", "safetensors", "npz", "zarr", "tensorflow"])
def test_dtype_takes_the_weights_and_nothing_else(tmp_path, format):
    run = training()
    state = {**run, "plain": run["adam"].state_dict(), "opt_state": [np.full(1, 1e9, "f4")]}
    state["fp8"] = np.ones(2, ml_dtypes.float8_e4m3fn)
    mm.save(state, path := tmp_path / "run", format=format, dtype="float16")
    dtypes = {name: tensor.dtype for name, tensor in mm.open(path).items()}
    halves = {name for name, dtype in dtypes.items() if dtype == "float16"}
    assert halves == {"model/weight", "model/bias", "model/mean"}
    assert dtypes["fp8"] == "float8_e4m3fn"
    assert dtypes.get("model/table") == ("float32" if format == "native" else None)
    assert_same(mm.load(path)["plain"]["state"], state["plain"]["state"])


def test_dtype_knows_an_optimizers_state_that_was_taken_apart():
    state = training()["adam"].state_dict()["state"]
    flat = {name: torch.tensor(1e-9) for name in ("optimizer.w.v", "w.exp_avg_sq", "step.weight")}
    loaded = mm.load(io.BytesIO(saved({"moments": state, **flat})), dtype="float16")
    assert_same(loaded.pop("moments"), state)
    assert [name for name, value in loaded.items() if not value] == ["step.weight"]


def test_a_load_finds_the_optimizer_in_torchs_file_even_under_select(tmp_path):
    run = {name: part.state_dict() for name, part in training().items()}
    torch.save(run, path := tmp_path / "run.pt")
    for select in (None, ["model", "adam/state"]):
        loaded = mm.load(path, dtype="float16", select=select)
        assert loaded["model"]["weight"].dtype == torch.float16
        assert_same(loaded["adam"]["state"], run["adam"]["state"])


@pytest.mark.parametrize("format", ["native", "safetensors", "npy", "npz", "mxnet", "zarr", "raw"])
def test_dtype_refuses_an_overflow_before_it_writes(tmp_path, format):
    for dtype in ("float16", {"tensor": "uint8"}):
        with pytest.raises(mm.MismatchError, match=r"'tensor'.*100000.*name globs"):
            mm.save(np.array([1e5]), tmp_path / "a", format=format, dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_a_load_refuses_an_overflow_too(tmp_path):
    for source in sources(saved({"w": np.array([1e5])}), tmp_path):
        with pytest.raises(mm.MismatchError, match=r"'w'.*100000"):
            mm.load(source, dtype="float16")


def test_globs_cast_exactly_what_they_name_and_the_first_counts():
    w = np.ones(2, "f4")
    state = {"w": w, "tied": w, "w_scale": w.copy(), "ids": np.arange(2), "z": np.ones(1, "c8")}
    state["optimizer"] = {"m": np.ones(2, ml_dtypes.float8_e5m2)}
    globs = {"w_scale": "float64", "w*": torch.bfloat16, "ids": np.uint8, "*/m": "float16"}
    for file, options in [(saved(state, dtype=globs), {}), (saved(state), {"dtype": globs})]:
        loaded = mm.load(io.BytesIO(file), **options)
        assert loaded.pop("optimizer")["m"].dtype == "float16"
        assert [a.dtype for a in loaded.values()] == ["bfloat16", "f4", "f8", "u1", "c8"]
    for call in (saved, lambda state, **options: mm.load(io.BytesIO(saved(state)), **options)):
        with pytest.raises(mm.MismatchError, match=r"'typo\*' in `dtype` matches no tensor"):
            call(state, dtype={"w": "float16", "typo*": "float16"})
        with pytest.raises(mm.UnsupportedError, match=r"'z'.*imaginary"):
            call(state, dtype={"z": "float32"})
