"""`map_tensor(file, dtype=, shape=)`, against `np.memmap`."""

import numpy as np
import pytest

import mmstore as mm

VALUES = np.arange(24, dtype="u2")


@pytest.fixture
def raw(tmp_path):
    VALUES.tofile(path := tmp_path / "tokens.bin")
    return path


@pytest.mark.parametrize("mode", ["r", "r+", "a", "c"])
@pytest.mark.parametrize(("dtype", "offset"), [("u2", 0), (np.uint8, 0), (">u2", 12), ("f4", 24)])
@pytest.mark.parametrize("shape", [None, -1, (-1, 3), [2, -1, 1], np.array([-1, 3])])
def test_the_length_comes_from_the_file(raw, mode, dtype, offset, shape):
    expected = np.memmap(raw, dtype, "r", offset).reshape(-1 if shape is None else shape)
    tensor = mm.map_tensor(raw, mode=mode, offset=offset, dtype=dtype, shape=shape)
    assert tensor.desc == mm.Desc(expected.shape, dtype)
    assert tensor.tobytes() == expected.tobytes()


def test_a_whole_shape_may_leave_bytes_over_or_make_a_file(raw, tmp_path):
    assert mm.map_tensor(raw, dtype="u2", shape=5).tolist() == [0, 1, 2, 3, 4]
    assert mm.map_tensor(raw, dtype="u2", shape=()).item() == 0
    assert mm.map_tensor(raw, offset=48, dtype="u2", shape=(-1, 4)).shape == (0, 4)
    mm.map_tensor(tmp_path / "new.npy", mode="x", dtype="i1", shape=(2, 1))[1] = 3
    assert np.load(tmp_path / "new.npy").tolist() == [[0], [3]]


def test_an_open_file_and_an_empty_one(raw):
    with open(raw, "rb") as file:
        assert mm.map_tensor(file, mode="r", dtype="bfloat16").shape == (24,)
    raw.write_bytes(b"")
    assert mm.map_tensor(raw, dtype="u2").shape == (0,)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "u2", "shape": (-1, 5)}, mm.MismatchError, r"tokens.bin.*10.*shape=\(4, 5\)"),
        ({"dtype": "u2", "offset": 1}, mm.MismatchError, "47 bytes"),
        ({"dtype": "u2", "offset": 50}, mm.MismatchError, "past its end"),
        ({"dtype": "u2", "shape": 25}, mm.MismatchError, "has 48"),
        ({"dtype": "u2", "shape": (-1, -1)}, mm.LayoutError, "one size of -1"),
        ({"dtype": "u2", "shape": -2}, mm.LayoutError, "negative"),
        ({"dtype": "u2", "shape": (-1, 0)}, mm.LayoutError, "any length"),
        ({"dtype": "u2", "shape": 2.0}, mm.LayoutError, "integers"),
        ({"dtype": "U3"}, mm.UnsupportedError, "not supported"),
        ({"shape": 24}, mm.UnsupportedError, "needs a dtype"),
        ({"desc": mm.Desc(2), "dtype": "u2"}, mm.UnsupportedError, "neither"),
        ({"desc": np.uint16}, mm.UnsupportedError, "dtype="),
        ({"dtype": "u2", "mode": "w"}, mm.UnsupportedError, "every size"),
        ({"dtype": "u2", "mode": "a", "offset": 48}, mm.UnsupportedError, "every size"),
    ],
)
def test_what_does_not_fit_raises_and_leaves_the_file(raw, options, error, words):
    with pytest.raises(error, match=words):
        mm.map_tensor(raw, **options)
    assert raw.read_bytes() == VALUES.tobytes()


@pytest.mark.parametrize("name", ["table.npy", "table.bin"])
def test_a_header_is_never_taken_for_values(tmp_path, name):
    with open(path := tmp_path / name, "wb") as file:
        np.save(file, table := np.asfortranarray(VALUES.reshape(4, 6)))
    for shape in (None, (-1, 6), (4, 6)):
        assert np.array_equal(mm.map_tensor(path, dtype="u2", shape=shape), table)
    for options in (
        {"dtype": "u1"},
        {"dtype": "u2", "shape": -1},
        {"dtype": "u2", "shape": (6, 4)},
    ):
        with pytest.raises(mm.MismatchError, match=r"header says.*offset=128"):
            mm.map_tensor(path, **options)
    assert mm.map_tensor(path, offset=128, dtype="u2").shape == (24,)


@pytest.mark.parametrize("name", ["a.mms", "a.safetensors", "a.npz"])
def test_a_file_of_named_tensors_is_refused(tmp_path, name):
    mm.save({"x": VALUES}, path := tmp_path / name)
    with pytest.raises(mm.FormatError, match=r"mmstore\.open"):
        mm.map_tensor(path, dtype="u1")
