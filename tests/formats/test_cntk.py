"""CNTK models and trainer checkpoints: those that CNTK wrote, and crafted ones."""

import gzip
import io
import json
import os
import re
import struct
import sys

import numpy as np
import pytest

import mmstore as mm
from mmstore.formats import cntk
from tests.formats import wire
from tests.formats.wire import exactly, message, number
from tests.native.helpers import run_python
from tests.systems import WINDOWS

FIXTURES = wire.DATA / "cntk"
CASES = sorted(path.name.split(".")[0] for path in FIXTURES.glob("*.expected.json"))
GRID = np.arange(-12, 12).reshape(2, 3, 4)
CODES = {"float32": (1, 4), "float64": (2, 5), "float16": (4, 4), "int8": (5, 6), "int16": (6, 7)}


def facts(case):
    return json.loads((FIXTURES / f"{case}.expected.json").read_text())


def shape_of(shape):
    return message((1, b"".join(map(number, reversed(shape)))))


def array_of(code, shape, field, data):
    values = [] if data is None else [(field, message((1, data)))]
    return message((2, 11), (13, message((1, code), (3, shape_of(shape)), *values)))


def value(item, tail=None):
    """Encode a value. Bytes are one already, and arrays go to `tail` if there is one."""
    if isinstance(item, np.ndarray):
        code, field = CODES[item.dtype.name]
        data = item.astype("float32" if item.dtype == "float16" else item.dtype).tobytes()
        if item.dtype == "int16":
            data = b"".join(number(2 * n if n >= 0 else -2 * n - 1) for n in item.ravel().tolist())
        if tail is not None:
            tail.append(data)
        return array_of(code, item.shape, field, data if tail is None else None)
    if isinstance(item, float):
        return message((2, 4)) + b"\x35" + struct.pack("<f", item)
    if isinstance(item, tuple):
        return message((2, 7), (9, shape_of(item)))
    if isinstance(item, list):
        return message((2, 9), (11, message(*[(1, value(part, tail)) for part in item])))
    if isinstance(item, dict):
        return message((2, 10), (12, dictionary(item, tail)))
    if isinstance(item, bytes | None):
        return item or b""
    kind = 6 if isinstance(item, str) else 1 if isinstance(item, bool) else 2 if item < 0 else 3
    return message((2, kind), (kind + 2, item))


def dictionary(items, tail=None):
    return message((1, 2), *[(2, message((1, k), (2, value(v, tail)))) for k, v in items.items()])


def framed(items):
    head = dictionary(items, tail := [])
    return struct.pack("<II", 0x636E746B, len(head)) + head + b"".join(tail)


def model(*arrays, functions=(), **changes):
    inputs = [
        {"uid": f"P{n}", "kind": 2, "shape": array.shape, "value": array, **changes}
        for n, array in enumerate(arrays)
    ]
    top = {"version": 3, "type": "CompositeFunction", "uid": "C", "root": "F"}
    return {**top, "inputs": inputs, "primitive_functions": list(functions)}


@pytest.mark.parametrize("case", CASES)
def test_what_cntk_wrote_reads_and_converts(case, path):
    known = facts(case)
    mm.transfer(source := FIXTURES / known["files"][0], path)
    for file in (source, path):
        with mm.open(file) as store:
            tensors = {name: exactly(tensor) for name, tensor in store.items()}
            assert tensors == wire.expected_tensors(FIXTURES / f"{case}.expected.safetensors")
            if "variables" not in known:
                assert {tensor.role for tensor in store.values()} == {"optimizer"}
                continue
            kinds = {"param": "parameter", "aux": "constant"}
            found = {n: {"name": t.attrs["name"], "kind": kinds[t.role]} for n, t in store.items()}
            assert found == known["variables"]
            assert json.loads(json.dumps(store.attrs["inputs"])) == known["inputs"]


@pytest.mark.parametrize("case", [case for case in CASES if case.endswith("_ckp")])
def test_a_trainers_counters_and_external_state(case):
    known = facts(case)
    state = mm.load(FIXTURES / known["files"][0])
    assert state["external_state"] == known["external_state"]
    for name, expected in known["values"].items():
        found = state
        for key in name.split("/"):
            found = found[int(key) if isinstance(found, list) else key]
        assert (found, type(found)) == (expected, type(expected))


def test_layers_tell_repeated_names_apart():
    with mm.open(FIXTURES / "convbn.model") as store:
        assert store["Parameter160"].attrs == {
            "name": "W",
            "layer": "conv",
            "layer_type": "Convolution",
        }
        assert store["Parameter128"].attrs == {"name": "W", "layer": "z", "layer_type": "Dense"}
        graph = store.attrs["graph"]
        assert graph["root"] in [function["uid"] for function in graph["primitive_functions"]]


def test_user_functions_are_reported():
    (python,) = mm.open(FIXTURES / "user_function.model").attrs["user_functions"]
    (native,) = mm.open(FIXTURES / "native_user_function.model").attrs["user_functions"]
    assert (python["native"], python["module"], python["class"]) == (False, "__main__", "Square")
    assert (native["native"], native["op"]) == (True, "NativeUserTimesOp")
    assert "user_functions" not in mm.open(FIXTURES / "dense.model").attrs


def test_a_user_function_is_not_imported_and_its_arrays_are_kept(path, monkeypatch):
    (path.parent / "named_in_a_model.py").write_text("class Layer: pass")
    monkeypatch.syspath_prepend(path.parent)
    state = {"module": "named_in_a_model", "class": "Layer", "state": {"a": GRID.astype("f8")}}
    function = {"uid": "U", "type": "UserDefinedFunction", "user_defined_state": state}
    path.write_bytes(dictionary(model(functions=[function])))
    loaded = mm.load(path, rebuild=True)
    assert np.array_equal(loaded["graph/primitive_functions/0/user_defined_state/state/a"], GRID)
    assert "named_in_a_model" not in sys.modules


def test_every_dtype_and_type_of_value(path, monkeypatch):
    monkeypatch.setattr(cntk, "_PIECE", 7)
    arrays = {dtype: GRID.astype(dtype) for dtype in CODES}
    arrays["range"] = np.array([-32768, 32767, 64, -65, 8192, 0], np.int16)
    arrays["special"] = np.array([np.nan, -0.0, np.inf, 6e-8], np.float16)
    arrays |= {f"empty_{dtype}": np.zeros((0, 2), dtype) for dtype in CODES}
    values = {"int": -5, "size": 2**64 - 1, "no": False, "f": 0.5, "none": None, "é": [(-1, 3), {}]}
    path.write_bytes(dictionary({**arrays, **values}))
    loaded = mm.load(path)
    assert {name: exactly(loaded.pop(name)) for name in arrays} == {
        name: exactly(array) for name, array in arrays.items()
    }
    assert loaded == values


def test_integer_constants():
    (bytes_,), (words,) = (mm.load(FIXTURES / f"int{n}.model").values() for n in (8, 16))
    assert exactly(bytes_) == exactly(np.array([[-128, 127, 3], [0, -1, 64]], np.int8))
    assert exactly(words) == exactly(bytes_.astype(np.int16) * 200)


def test_float16_past_2_gib(path):
    stored = bytes.fromhex("003c43e8 004143e8 00c243e8 405643e8")  # from a file of CNTK 2.7
    path.write_bytes(framed(model(np.zeros(4, "f2")))[:-16] + stored)
    assert exactly(mm.load(path)["P0"]) == exactly(np.array([1, 2.5, -3, 100], np.float16))


def test_names_that_clash(path):
    path.write_bytes(dictionary({"a": {"b": np.zeros(1)}, "a/b": np.ones(1)}))
    assert list(mm.open(path)) == ["a/b", "a/b~2"] and mm.load(path)["a/b"] == 1


@pytest.mark.parametrize("encode", [dictionary, framed])
def test_arrays_are_the_bytes_of_the_file(path, encode):
    arrays = [GRID.astype("f4"), GRID.T.astype("i1"), np.zeros(0), GRID[1] / 7]
    path.write_bytes(data := encode(model(*arrays)))
    with mm.open(path) as store, open(path, "r+b") as file:
        views = [np.asarray(tensor) for tensor in store.values()]
        assert list(map(exactly, views)) == list(map(exactly, arrays))
        file.seek(data.index(arrays[3].tobytes()))
        file.write(bytes(96))
        file.flush()
        assert not views[3].any()


def test_a_model_past_2_gib_is_listed_without_being_read(path):
    large = {"uid": "large", "kind": 2, "shape": (2**16, 2**14)}
    graph = model(GRID.astype("f4"))
    graph["inputs"].insert(0, {**large, "value": array_of(1, large["shape"], 4, None)})
    data = framed(graph)
    with open(path, "wb") as file:
        file.write(data[:-96])
        file.seek(2**32, os.SEEK_CUR)
        file.write(data[-96:])
    with mm.open(path) as store:
        assert store["large"].shape == large["shape"] and np.array_equal(store["P0"], GRID)


@pytest.mark.parametrize(
    "items", [{"a": np.ones(2), "b": np.zeros(2)}, model(np.ones(2, "i2"))], ids=["order", "int16"]
)
def test_what_a_large_file_does_not_determine_is_refused(path, items):
    path.write_bytes(framed(items))
    with pytest.raises(mm.UnsupportedError, match="over 2 GiB"):
        mm.open(path)


def test_streams_and_gzip(path):
    data = (FIXTURES / "dtypes.model").read_bytes()
    expected = repr(mm.load(FIXTURES / "dtypes.model"))
    path.write_bytes(gzip.compress(data))
    source, sink = os.pipe()
    os.write(sink, data)
    os.close(sink)
    with open(source, "rb") as pipe:
        assert [repr(mm.load(file)) for file in (path, io.BytesIO(data), pipe)] == [expected] * 3


def nest(depth):
    data = b""
    for _ in range(depth):
        data = value([data])
    return {"a": data}


INCONSISTENT = {
    "limit of 100": dictionary(nest(100)),
    "nested past": dictionary(nest(2000)),
    "limit of 32": dictionary({"a": (1,) * 33}),
    "limit of 2**62": dictionary({"a": array_of(1, (2**40, 2**40), 4, b"")}),
    "has 8 bytes": dictionary({"a": array_of(1, (2**40,), 4, bytes(8))}),
    "has 0 bytes": dictionary({"a": array_of(2, (1,), 4, bytes(8))}),
    "dtype 9": dictionary({"a": array_of(9, (), 4, bytes(4))}),
    "int16 array": dictionary({"a": array_of(6, (2,), 7, b"\1\2\3")}),
    "values of an int16": dictionary({"a": array_of(6, (1,), 7, b"\xff\xff\x7f")}),
    "unknown type": dictionary({"a": message((2, 12))}),
    "is repeated": dictionary({"a": 1}) * 2,
    "two variables": dictionary(model(np.ones(1), np.ones(1), uid="same")),
    "no array of its shape": dictionary(model(np.ones((2, 3)), shape=(3, 2))),
    "no int called 'kind'": dictionary(model(np.ones(1), kind="2")),
    "accounts for": framed(model(np.ones(1))) + b"\0",
    "CNTK v1": "BCN\0BVersion".encode("utf-16-le"),
}


@pytest.mark.parametrize("cause", INCONSISTENT)
def test_inconsistent_files(path, cause):
    path.write_bytes(INCONSISTENT[cause])
    with pytest.raises(mm.FormatError, match=f"{path.name}.*{re.escape(cause)}"):
        mm.load(path)


def test_nesting_up_to_the_limit_converts(path):
    mm.transfer(io.BytesIO(dictionary(nest(99))), path)
    assert repr(mm.load(path)["a"]) == "[" * 99 + "None" + "]" * 99


@pytest.mark.parametrize(
    "name", ["native_user_function.model", "trainer_user_function.dnn.ckp", ""]
)
def test_each_truncation(path, name):
    path.write_bytes((FIXTURES / name).read_bytes() if name else framed(model(np.ones(5))))
    for size in reversed(range(0, path.stat().st_size, 13 if WINDOWS else 1)):  # Wine is slow
        os.truncate(path, size)
        with pytest.raises(mm.FormatError, match=path.name):
            mm.open(path)


def fuzz(count):
    """Load mutants, and return how many are accepted."""
    names = ["native_user_function.model", "trainer_user_function.dnn.ckp", "dtypes.model"]
    seeds = [(FIXTURES / name).read_bytes() for name in names]
    seeds += [framed(model(np.ones(2))), dictionary({t: GRID[0, 0].astype(t) for t in CODES})]
    accepted = 0
    for seed, data in enumerate(seeds):
        for mutant in wire.mutants(data, count, seed):
            if cntk.matches(mutant):
                try:
                    mm.load(io.BytesIO(mutant))
                    accepted += 1
                except (mm.FormatError, mm.UnsupportedError):
                    pass
    return accepted


def test_fuzzed_files():
    code = """
        from tests.formats.optional import limit_memory
        from tests.formats.test_cntk import fuzz
        limit_memory()
        print(fuzz(300))
    """
    assert 50 < int(run_python(code)) < 1200


def test_a_file_that_is_cut_short_counts_as_damaged(tmp_path):
    data = (FIXTURES / "dense.model").read_bytes()
    (tmp_path / "cut.model").write_bytes(data[: len(data) // 2])
    with pytest.raises(mm.CorruptError, match="cut short"):
        mm.open(tmp_path / "cut.model")
