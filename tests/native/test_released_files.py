"""Files that a release wrote open whole, in this release and by the reader in the specification."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random
import runpy
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

import mmstore as mm
from tests.state.support import assert_same
from tests.test_docs import ROOT

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "version-1"
READER = str(ROOT / "docs/examples/reader.py")

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|deprecated|invariant)")

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16", "float8_e3m4"),
    *("float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "float8_e8m0fnu"),
]


def count(*shape):
    return np.arange(np.prod(shape), dtype="int32").reshape(shape)


def tensors():
    base = count(4, 6)
    return {
        **{name: np.array([1, 2, 4]).astype(name) for name in DTYPES},
        "base": base,
        "tied": base,
        "column": base[:, 2],
        "reversed": base[::-1],
        "fortran": count(3, 4).T,
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "tagged": count(5, 3),
        "untagged": count(2, 6),
        "long": count(2500),
    }


def values():
    return {
        "scalars": [None, True, -7, 2**100, 0.1, float("-inf"), 1j, "é", "\udcff", b"\0\xff"],
        "numpy": [np.float16(1.5), ml_dtypes.bfloat16(2), np.dtype(">i2"), np.int8],
        "torch": [torch.Size([2]), torch.bfloat16, torch.device("cpu")],
        "others": [
            bytearray(b"a"),
            range(3),
            slice(1),
            pathlib.Path("a"),
            pathlib.PurePosixPath("b"),
        ],
        "sequences": [(1,), {2}, frozenset([3]), collections.namedtuple("Pair", "a b")(4, 5)],
        "mappings": [
            collections.OrderedDict(a=1),
            collections.Counter([3]),
            argparse.Namespace(a=1),
        ],
        "deque": collections.deque([count(2)], 3),
        1: count(1),
        "1": count(3),
    }


def generators():
    legacy, bits = np.random.RandomState(3), np.random.SFC64(4)
    return [
        random.Random(1),
        np.random.default_rng(2),
        legacy,
        bits,
        torch.Generator().manual_seed(5),
    ]


@mm.register(name="released.Phase")
class Phase(enum.Enum):
    LATE = 2


@mm.register(name="released.Holder", aux=["mean"], version=2)
@dataclasses.dataclass
class Holder:
    weight: np.ndarray
    mean: np.ndarray
    function: object
    phase: Phase


@mm.register(name="released.Layer", aux=["attribute"])
class Layer(torch.nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.linear = self.again = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.constant_(self.linear.weight, fill)
        self.register_buffer("listed", torch.full((2,), fill))
        self.register_buffer("unlisted", torch.ones(2), persistent=False)
        self.attribute = torch.full((2,), fill)

    def forward(self, x):
        return self.again(x) + self.listed + self.unlisted + self.attribute


def network(fill):
    model, dense = Layer(fill), torch.tensor([[0, fill], [fill, 0]])
    optimizer = torch.optim.SGD(model.parameters(), fill, momentum=0.5)
    optimizer.state[model.linear.weight]["momentum_buffer"] = dense.clone()
    return {
        "model": model,
        "optimizer": optimizer,
        "holder": Holder(np.full(2, fill), np.full(1, fill), torch.tanh, Phase.LATE),
        "kinds": [torch.nn.Parameter(dense.clone(), learns) for learns in (True, False)],
        "special": [dense.to_sparse(), dense.to_sparse_csr(), dense.to_mkldnn()],
        "quantized": torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
    }


STORE = {
    "first": {"rows": count(1100, 2)[:1050], "gone": count(5), "edited": count(4)},
    "second": {"rows": count(1100, 2), "edited": np.int32([9, 1, 2, 3])},
    None: {"rows": count(1100, 2), "edited": np.int32([9, 8, 2, 3]), "new": count(2)},
}


@pytest.fixture(scope="module")
def specification():
    namespace = runpy.run_path(READER)
    return lambda name, at=None: namespace["read_tensors"]((FOLDER / name).read_bytes(), at)


def test_tensors(specification):
    loaded = mm.load(FOLDER / "tensors.mms")
    assert_same(loaded, tensors())
    assert_same(specification("tensors.mms"), tensors())
    assert loaded["tied"] is loaded["base"] and loaded["fortran"].flags.f_contiguous
    assert all(np.shares_memory(loaded[name], loaded["base"]) for name in ("column", "reversed"))
    store = mm.open(FOLDER / "tensors.mms")
    assert store.attrs == {"note": ("a", 1)} and store["tagged"].desc.layout == "BA2b4a"
    assert store["untagged"].desc.blocks == ((1, 4),) and store.verify().ok


def test_values():
    loaded = mm.load(FOLDER / "values.mms")
    found, expected = loaded.pop("generators"), generators()
    assert_same(loaded, values())
    assert [g.random() for g in found[:3]] == [g.random() for g in expected[:3]]
    assert found[3].random_raw() == expected[3].random_raw()
    assert torch.equal(found[4].get_state(), expected[4].get_state())


@pytest.mark.parametrize("rebuild", [False, True])
def test_network(rebuild):
    options = {"rebuild": True} if rebuild else {"into": network(0.0)}
    loaded, expected = mm.load(FOLDER / "network.mms", **options), network(2.0)
    assert loaded["model"](torch.ones(2)).tolist() == [9, 9]
    assert loaded["model"].again is loaded["model"].linear
    optimizer = loaded["optimizer"] if rebuild else loaded["optimizer"].state_dict()
    assert optimizer["param_groups"][0]["lr"] == 2
    assert_same(optimizer["state"], expected["optimizer"].state_dict()["state"])
    assert_same(vars(loaded["holder"]), vars(expected["holder"]))
    assert [parameter.requires_grad for parameter in loaded["kinds"]] == [True, False]
    assert_same([loaded["kinds"], loaded["special"]], [expected["kinds"], expected["special"]])
    assert loaded["quantized"].dequantize().tolist() == [[0, 2], [2, 0]]
    store = mm.open(FOLDER / "network.mms")
    names = ["model/linear.weight", "holder/mean", "optimizer/state/0/momentum_buffer"]
    assert [store[name].role for name in names] == ["param", "aux", "optimizer"]


def test_jax():
    key = {"impl": "threefry2x32", "data": np.uint32([0, 7])}
    assert_same(mm.load(FOLDER / "jax.mms", framework="numpy"), {"w": count(3), "key": key})


@pytest.mark.filterwarnings("ignore:.*unsealed")
@pytest.mark.parametrize("at", STORE)
@pytest.mark.parametrize("name", ["store.mms", "compacted.mms"])
def test_store(name, at, specification):
    assert_same(mm.load(FOLDER / name, at=at), STORE[at])
    assert_same(specification(name, at), STORE[at])
    store = mm.open(FOLDER / name, at=at)
    assert store.attrs == ({"kept": None, "dropped": 1} if at == "first" else {"kept": None})
    assert store.snapshots == ["first", "second"] and store["rows"].attrs == {"unit": "m"}
    report = store.verify()
    assert report.ok and report.unsealed == ["edited"] * (name == "store.mms" and at is None)


def test_a_released_store_can_be_changed(path):
    shutil.copyfile(FOLDER / "store.mms", path)
    with mm.open(path, "r+") as store:
        store.append("rows", count(1, 2))
        store.snapshot("third")
        store.rollback("first")
    assert_same(mm.load(path), STORE["first"])
    assert mm.load(path, at="third")["rows"].shape == (1101, 2) and mm.open(path).verify().ok


def test_two_networks():
    with open(FOLDER / "two.mms", "rb") as channel:
        assert_same([mm.load(channel), mm.load(channel)], [count(1), [count(2)]])


def test_the_specification_describes_what_is_written_today(path):
    namespace = runpy.run_path(READER)
    mm.save(tensors(), path, layouts={"tagged": "BA2b4a"})
    with mm.open(path, "r+") as store:
        store.snapshot("saved")
        store.append("long", count(3))
        del store["scalar"]
    expected = tensors()
    assert_same(namespace["read_tensors"](path.read_bytes(), "saved"), expected)
    expected["long"] = np.append(expected["long"], count(3))
    del expected["scalar"]
    assert_same(namespace["read_tensors"](path.read_bytes()), expected)


@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "bits4x2", "bits16", "uint3", "int7"])
def test_the_specification_reads_the_types_that_only_torch_has(path, name):
    torch, namespace = pytest.importorskip("torch"), runpy.run_path(READER)
    bits = np.arange(4, dtype="uint16" if name == "bits16" else "uint8")
    mm.save({"x": torch.from_numpy(bits).view(getattr(torch, name))}, path)
    assert_same(namespace["read_tensors"](path.read_bytes()), {"x": bits})
