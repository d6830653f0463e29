"""Files written by the real safetensors library, and ones that it would refuse."""

import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors

import mmstore as mm
from tests.bits import NUMPY_DTYPES, SHARED_FLOATS, assert_same, noise
from tests.formats.optional import nn, safetensors_torch, torch
from tests.streams import sources


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, stop, shape=None, dtype="U8"):
    shape = [stop - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def by_name(tensors):
    return dict(sorted(tensors.items()))


def test_every_dtype_and_shape(tmp_path):
    tensors = {"0-d": torch.tensor(1.5), "empty": torch.zeros(0, 3), "": torch.ones(1)}
    for name in sorted({*NUMPY_DTYPES, *SHARED_FLOATS} - {"complex128"}):
        dtype = getattr(torch, name)
        bits = noise((3, 5 * dtype.itemsize), "bool" if name == "bool" else "uint8")
        tensors[f"é/{name}.weight"] = torch.from_numpy(bits).view(dtype)
    data = safetensors_torch.save(tensors)
    for options in ({}, {"mmap": True}, {"framework": "torch"}):
        for source in sources(data, tmp_path):
            loaded = mm.load(source, **options)
            assert_same(by_name(loaded), by_name(tensors))
            assert type(loaded["0-d"]) is (torch.Tensor if "framework" in options else np.ndarray)


def test_metadata_becomes_attrs_and_survives_conversion(tmp_path, path):
    file = tmp_path / "m.safetensors"
    safetensors_torch.save_file({"w": torch.ones(2)}, file, {"format": "pt", "é": "1"})
    for name in (file, mm.transfer(file, path)):
        with mm.open(name) as store:
            assert dict(store.attrs) == {"format": "pt", "é": "1"}
            assert store["w"].numpy().tolist() == [1, 1]


def test_a_file_with_no_tensors(tmp_path):
    for data in (safetensors_torch.save({}), file_of({})):
        assert [mm.load(source) for source in sources(data, tmp_path)] == [{}] * 3


def test_a_tied_model_loads_from_the_one_name_that_the_library_keeps(path):
    def build():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    safetensors_torch.save_model(source := build(), str(path))
    assert_same(mm.load(path, into=build()).state_dict(), source.state_dict())


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_data_that_is_unaligned_and_out_of_order(tmp_path, framework):
    pytest.importorskip(framework)
    header = {"b": entry(1, 9, [1], "F64"), "none": entry(1, 1), "a": entry(0, 1)}
    data = file_of(header, b"\7" + struct.pack("<d", 2.5))
    expected = safetensors_torch.load(data)
    for mmap in (False, True):
        for source in sources(data, tmp_path):
            loaded = mm.load(source, framework=framework, mmap=mmap)
            assert_same(by_name(loaded), by_name(expected))


MALFORMED = {
    "not JSON": (file_of(b'{"w": '), "invalid"),
    "not UTF-8": (file_of(b'{"\xff": 1}'), "invalid"),
    "deep nesting": (file_of(b'{"w":' + b"[" * 100_000), "invalid"),
    "huge header": (struct.pack("<Q", 2**31) + b"{}", "limit"),
    "header past the end": (struct.pack("<Q", 999) + b"{}", "cut short"),
    "metadata of numbers": (file_of({"__metadata__": {"a": 1}}), "invalid"),
    "entry of another type": (file_of({"w": 3}), "'w'"),
    "no offsets": (file_of({"w": {"dtype": "U8", "shape": []}}, b"x"), "'w'"),
    "fractional size": (file_of({"w": entry(0, 2, [2.5])}, b"xy"), "'w'"),
    "negative size": (file_of({"w": entry(0, 2, [-1, -2])}, b"xy"), "'w'"),
    "overflowing size": (file_of({"w": entry(0, 0, [2**62, 4])}), "'w'"),
    "wrong size": (file_of({"w": entry(0, 2, [2], "F32")}, b"xy"), "'w'"),
    "negative offset": (file_of({"w": entry(-2, 0)}, b"xy"), "'w'"),
    "gap": (file_of({"v": entry(0, 1), "w": entry(2, 3)}, b"xyz"), "'w'"),
    "overlap": (file_of({"v": entry(0, 2), "w": entry(1, 3)}, b"xyz"), "'w'"),
    "unknown dtype, backwards": (file_of({"w": entry(0, -1, [], "I3")}), "'w'"),
    "data past the end": (file_of({"w": entry(0, 2)}, b"x"), "cut short"),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_file_is_refused(tmp_path, fault):
    data, message = MALFORMED[fault]
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    for source in sources(data, tmp_path):
        with pytest.raises(mm.FormatError, match=message):
            mm.load(source)


@pytest.mark.parametrize("size", [0, 3])
def test_an_unknown_dtype_fails_only_when_it_is_asked_for(tmp_path, path, size):
    data = file_of({"w": entry(0, size, [8], "I3"), "v": entry(size, size + 1)}, b"x" * size + b"y")
    for source in sources(data, tmp_path):
        assert mm.load(source, select="v")["v"].tobytes() == b"y"
    for source in sources(data, tmp_path):
        assert mm.load(source, into={"v": np.zeros(1, "u1")}, select="v")["v"].tobytes() == b"y"
    for call in (
        mm.load,
        lambda source: mm.load(source, mmap=True),
        lambda source: mm.load(source, verify=False),
        lambda source: mm.transfer(source, path),
    ):
        for source in sources(data, tmp_path):
            with pytest.raises(mm.UnsupportedError, match=r"'w' has dtype 'I3'.*\(8,\).*select"):
                call(source)
    assert not path.exists()
    path.write_bytes(data)
    report = (store := mm.open(path)).verify()
    assert list(store) == ["w", "v"] and report.ok and list(report.unreadable) == ["w"]


def test_bytes_after_the_data_are_refused_in_a_file_of_its_own(path):
    path.write_bytes(file_of({"w": entry(0, 1)}, b"xy"))
    with pytest.raises(mm.FormatError, match="accounts for"):
        mm.load(path)


def test_a_truncated_file_never_touches_the_target(tmp_path):
    data = safetensors_torch.save({"a": torch.ones(2), "b": torch.ones(2)})
    target = {"a": torch.zeros(2), "b": torch.zeros(2)}
    for size in range(len(data)):
        for source in sources(data[:size], tmp_path):
            with pytest.raises(mm.FormatError):
                mm.load(source, into=target)
    assert not target["a"].any()


def test_a_copy_of_a_tensor_needs_no_mapping_and_shows_private_changes(tmp_path):
    state = {"w": np.arange(6.0).reshape(2, 3), "one": np.array(7), "none": np.ones((0, 2))}
    mm.save(state, path := tmp_path / "a.safetensors")
    store = mm.open(path)
    for name, array in state.items():
        np.testing.assert_array_equal(np.array(store[name]), array, strict=True)
    assert np.array(store["w"][1], "int8").tolist() == [3, 4, 5]
    if sys.platform == "linux":
        assert str(path) not in Path("/proc/self/maps").read_text()
    private = mm.open(path, "c")["w"]
    private[0] = 9
    assert np.array(private)[0].tolist() == [9, 9, 9]
