"""Loading `.npy` and IDX files."""

import gzip
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import mmstore as mm
from tests.bits import NUMPY_DTYPES, assert_same, noise
from tests.streams import Trickle, sources

IDX = b"\0\0\x0b\2" + struct.pack(">2I6h", 2, 3, 1, 2, 3, -4, 5, 600)


def npy_bytes(array, version=None):
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def with_header(text, version=b"\1\0"):
    return b"\x93NUMPY" + version + struct.pack("<H", len(text)) + text.encode() + bytes(64)


@given(
    npst.array_shapes(min_dims=0, min_side=0, max_dims=4),
    st.sampled_from([*NUMPY_DTYPES, ">f4", ">c16", ">u2"]),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_whatever_numpy_writes_loads(tmp_path, shape, dtype, order, version):
    array = noise(shape, dtype).copy(order)
    for source in sources(npy_bytes(array, version), tmp_path):
        assert_same(loaded := mm.load(source), array)
        assert loaded.flags.f_contiguous == array.flags.f_contiguous


@pytest.mark.parametrize("array", [np.array([{}]), np.array(["a"]), np.zeros(1, "i4,f4")])
def test_a_npy_file_of_other_things_is_refused(tmp_path, array):
    for source in sources(npy_bytes(array), tmp_path):
        with pytest.raises(mm.UnsupportedError, match="dtype"):
            mm.load(source)


@pytest.mark.parametrize(
    "data",
    [
        with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"),
        with_header("{'descr': '<f4', 'fortran_order': True, 'shape': (4294967296, 4294967296)}"),
        with_header("{'descr': 'what', 'fortran_order': False, 'shape': ()}"),
        with_header("{'descr': (), 'fortran_order': False, 'shape': ()}"),
        with_header("{'descr': '<f4', 'shape': ()}"),
        with_header("{'descr': '<f4', "),
        with_header("{[]: 1}"),
        with_header("print(1)"),
        with_header("-" * 9000 + "1"),
        with_header("1" + "+1" * 4900),
        with_header(" " * 20_000),
        with_header("{}", version=b"\x09\0"),
        b"\0\0\x08\3" + b"\xff" * 12,
    ],
    ids=lambda data: "",
)
def test_a_malformed_header_is_refused(tmp_path, data):
    for source in sources(data, tmp_path):
        with pytest.raises(mm.FormatError, match="header"):
            mm.load(source)


def test_arrays_saved_in_a_row_are_a_list_by_path_and_come_in_turn_from_a_channel(tmp_path):
    arrays = [noise((2, 3)).copy("F"), np.zeros(0, "u1"), np.array(7)]
    data = b"".join(map(npy_bytes, arrays))
    path, *channels = sources(data, tmp_path)
    assert_same(mm.load(path), arrays)
    assert list(mm.open(path)) == ["0", "1", "2"]
    assert_same(mm.load(mm.transfer(path, tmp_path / "copy.mms")), arrays)
    assert_same(mm.load(io.BytesIO(gzip.compress(data))), arrays)
    for channel in channels:
        assert_same([mm.load(channel) for _ in arrays], arrays)
    for size in (len(npy_bytes(arrays[0])) + 3, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(mm.CorruptError):
            mm.load(path)
    path.write_bytes(npy_bytes(arrays[0]) + bytes(100))
    assert_same(mm.load(path), np.load(path))


@pytest.mark.parametrize(
    ("state", "options", "cause"),
    [
        ({"w": np.ones(2), "step": 7}, {}, "values beside 'w'"),
        (np.ones(2), {"attrs": {"by": "me"}}, "no attributes"),
    ],
)
def test_a_npy_file_is_refused_what_it_would_drop(tmp_path, state, options, cause):
    with pytest.raises(mm.UnsupportedError, match=cause):
        mm.save(state, tmp_path / "a.npy", **options)
    assert not list(tmp_path.iterdir())


def test_idx_loads_in_native_byte_order_even_through_gzip(tmp_path):
    for source in (*sources(IDX, tmp_path), gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(IDX)))):
        loaded = mm.load(source)
        assert (loaded.tolist(), loaded.dtype) == ([[1, 2, 3], [-4, 5, 600]], np.int16)


def test_an_idx_file_of_one_byte_is_read_to_its_end_and_no_further():
    pipe = Trickle(b"\0\0\x08\1\0\0\0\1\7" + b"rest")
    assert (mm.load(pipe).tolist(), pipe.held) == ([7], b"rest")


@pytest.mark.parametrize("data", [IDX, npy_bytes(np.ones((2, 3)))], ids=["idx", "npy"])
def test_a_truncated_file_never_touches_the_target(tmp_path, data):
    target = np.zeros((2, 3))
    for size in range(len(data)):
        for source in sources(data[:size], tmp_path):
            with pytest.raises(mm.CorruptError if size >= 6 else mm.FormatError):
                mm.load(source, into=target)
    assert not target.any()
