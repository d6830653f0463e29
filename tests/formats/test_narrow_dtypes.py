"""The 4- and 6-bit types of safetensors, torch and ml_dtypes, and torch's other packed ones."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mmstore as mm
from mmstore.layout.dtypes import NARROW
from tests.bits import assert_same, noise
from tests.formats.optional import HAS_TORCH, safetensors_torch, torch
from tests.formats.test_safetensors import entry, file_of
from tests.streams import saved, sources

PAIRS = torch.float4_e2m1fn_x2 if HAS_TORCH else None
OF_TORCH = [name for name in NARROW if HAS_TORCH and hasattr(torch, name)]
OF_ML_DTYPES = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
OF_ML_DTYPES |= {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4)}
CODES = {"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}


def deserialize(data):
    return pytest.importorskip("safetensors", "0.6").deserialize(data)


def of_torch(name="float4_e2m1fn_x2", shape=(3, 4), seed=0):
    dtype = getattr(torch, name)
    return torch.from_numpy(noise(shape, f"uint{8 * dtype.itemsize}", seed)).view(dtype)


def of_ml_dtypes(name, shape=(3, 4)):
    return (noise(shape, "uint8") % 2 ** OF_ML_DTYPES[name]).view(getattr(ml_dtypes, name))


def bits(tensor):
    return tensor.dtype, tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).tolist()


def test_f4_is_what_the_library_gives_torch(tmp_path, path):
    state = {"q": of_torch(), "empty": of_torch(shape=(0, 2)), "norm": torch.ones(2)}
    data = safetensors_torch.save(state)
    for mmap in (False, True):
        for source in sources(data, tmp_path):
            loaded = mm.load(source, framework="torch", mmap=mmap)
            assert bits(loaded["q"]) == bits(state["q"]) and loaded["empty"].shape == (0, 2)
    path.write_bytes(data)
    tensor = mm.open(path)["q"]
    assert repr(tensor.desc) == "Desc((3, 4), 'float4_e2m1fn_x2')"
    assert "float4_e2m1fn_x2" in repr(tensor) and "float4_e2m1fn_x2" in tensor._repr_html_()
    for shared in (tensor.torch(), torch.from_dlpack(tensor), pickle.loads(pickle.dumps(tensor))):
        assert bits(torch.from_dlpack(shared)) == bits(state["q"])
    network = {"q": of_torch(seed=1)}
    with mm.map_network(path, network, "r"):
        assert bits(network["q"]) == bits(state["q"])
    mm.save({"q": tensor, "t": state["q"].T}, copy := tmp_path / "copy.safetensors")
    theirs = safetensors_torch.load_file(copy)
    assert (bits(theirs["q"]), bits(theirs["t"])) == (bits(state["q"]), bits(state["q"].T))


@pytest.mark.parametrize("shape", [(2, 6), (4, 3), (0, 3), (300_004,)])
@pytest.mark.parametrize("code", CODES)
def test_a_file_goes_through_a_native_one_byte_for_byte(tmp_path, path, code, shape):
    raw = noise(int(np.prod(shape)) * int(code[1]) // 8, "uint8").tobytes()
    data = file_of({"q": entry(0, len(raw), shape, code)}, raw)
    for source in sources(data, tmp_path):
        with mm.open(mm.transfer(source, path)) as store:
            assert store.verify().ok
            assert store["q"].shape == shape or (code == "F4" and shape[-1] % 2 == 0)
            again = saved(store, format="safetensors")
        assert deserialize(again) == deserialize(data)


@pytest.mark.parametrize("code", CODES)
def test_values_are_packed_lowest_bits_first_and_come_back(tmp_path, code):
    values, width = of_ml_dtypes(CODES[code], (6, 4)), int(code[1])
    state = {"q": values, "tied": values, "columns": values.T, "rows": values[1:3]}
    mm.save(state, file := tmp_path / "a.safetensors")
    number = sum(int(v) << width * i for i, v in enumerate(values.view("u1").flat))
    expected = {"shape": [6, 4], "dtype": code, "data": number.to_bytes(3 * width, "little")}
    assert dict(deserialize(file.read_bytes()))["q"] == expected
    mm.save(state, index := tmp_path / "b.safetensors.index.json", options={"max_shard_size": 1})
    for source in (index, *sources(file.read_bytes(), tmp_path)):
        assert_same(loaded := mm.load(source), state)
        assert loaded["q"] is loaded["tied"]
    assert not mm.open(file).attrs


def test_what_safetensors_cannot_pack_is_refused(tmp_path):
    for array, cause in (
        (of_ml_dtypes("float4_e2m1fn", 3), "whole bytes"),
        (of_ml_dtypes("float6_e2m3fn", 6), "whole bytes"),
        (of_torch()[0, 0], "whole bytes"),
        (np.full(2, 16, "u1").view(ml_dtypes.float4_e2m1fn), "0x10"),
        (of_ml_dtypes("int4"), "lacks"),
    ):
        with pytest.raises(mm.Error, match=f"'q'.*{cause}"):
            mm.save({"q": array}, tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())
    path = tmp_path / "bad"
    path.write_bytes(file_of({"q": entry(0, 2, [3], "F4")}, b"xy"))
    with pytest.raises(mm.FormatError, match="'q' end inside a byte"):
        mm.open(path)


@pytest.mark.parametrize("format", ["native", "npz", "tensorflow"])
def test_every_type_is_kept(path, format):
    tensors = {name: of_torch(name) for name in OF_TORCH}
    arrays = {name: of_ml_dtypes(name) for name in OF_ML_DTYPES}
    wide = of_torch(shape=(600, 1200))[:, ::2].T  # large enough for a kernel
    mm.save({"torch": tensors, "ml": arrays, "wide": wide}, path, format=format, dtype="float16")
    targets = {name: of_torch(name, seed=1) for name in OF_TORCH}
    mm.load(path, into={"torch": targets}, select="torch")
    for loaded in (mm.load(path, mmap=True), mm.load(path, dtype="float16")):
        assert_same(loaded["ml"], arrays)
        assert bits(loaded["wide"]) == bits(wide)
        for found in (loaded["torch"], targets):
            assert list(map(bits, found.values())) == list(map(bits, tensors.values()))


@pytest.mark.parametrize("name", ["pairs", "float6_e2m3fn", "int4"])
def test_no_cast_is_made(path, tmp_path, name):
    array = of_torch() if name == "pairs" else of_ml_dtypes(name)
    mm.save({"q": array, "f": np.ones((3, 4), "f4")}, path)
    narrow = mm.open(path)["q"].dtype
    for call in (
        lambda: mm.load(path, dtype={"q": "float32"}),
        lambda: mm.load(path, dtype={"f": narrow}),
        lambda: mm.load(path, into={"q": np.ones((3, 4), "u1"), "f": np.ones((3, 4), "f4")}),
        lambda: mm.repack(array, dtype="float32"),
        lambda: mm.Repack(mm.Desc(2, narrow), mm.Desc(2, narrow), scale=2),
        lambda: mm.open(path, "r+").append("q", np.ones((1, 4))),
    ):
        with pytest.raises(mm.UnsupportedError, match=r"cannot cast|never cast"):
            call()
    for file in ("a.npy", "a.params", "a.zarr"):
        with pytest.raises(mm.UnsupportedError, match=r"float4|float6|int4"):
            mm.save({"q": array}, tmp_path / file)


def test_the_error_of_a_cast_gives_the_values_of_pairs():
    pairs = torch.tensor([0x21, 0xF3], dtype=torch.uint8)
    with pytest.raises(mm.UnsupportedError) as caught:
        mm.repack(pairs.view(PAIRS), dtype="float32")
    names = {"b": pairs.numpy(), "numpy": np, "ml_dtypes": ml_dtypes}
    values = eval(str(caught.value).partition(", use ")[2], names)
    assert values.tolist() == [[0.5, 1], [1.5, -6]]


def test_the_frozen_files():
    folder = Path(__file__).parents[1] / "data/narrow-1"
    for name in ("narrow.mms", "narrow.safetensors", "narrow.safetensors.index.json"):
        loaded = mm.load(folder / name)
        pairs = loaded["pairs"]
        assert (
            bits(pairs) == (PAIRS, [[0x21, 0x43]]) if HAS_TORCH else pairs.tobytes() == b"\x21\x43"
        )
        assert loaded["float4"].astype("f4").tolist() == [[0.5, -6]]
        assert loaded["float6"].astype("f4").tolist() == [0.125, 1, -2, 7.5]
        assert loaded["tied"] is loaded["float4"] and loaded["step"] == 7
