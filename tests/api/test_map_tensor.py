"""`map_tensor`, checked by reading and writing the file with plain Python and NumPy."""

import errno
import gc
import gzip
import io
import os
import pickle
import struct
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import mmstore as mm
from mmstore.system import backend
from mmstore.testing import descs
from tests.bits import assert_same, noise
from tests.kernels import oracle
from tests.streams import run_python

FOUR = mm.Desc(4, "uint8")


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "é x.bin").write_bytes(b"abcdefgh")
    return tmp_path / "é x.bin"


def idx_bytes(array, code):
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


@given(descs(), st.integers(0, 9) | st.sampled_from([4095, 4096, 70_001]))
def test_the_file_has_each_element_where_the_desc_says(tmp_path, desc, offset):
    file, values = tmp_path / "x.bin", noise(desc.shape, desc.dtype)
    file.write_bytes(b"\xff" * offset)
    tensor = mm.map_tensor(file, desc, "a", offset)
    assert file.read_bytes() == b"\xff" * offset + bytes(desc.nbytes)
    tensor[...] = values
    tensor.flush()
    assert_same(oracle.read(np.frombuffer(file.read_bytes()[offset:], "u1"), desc), values)
    assert file.read_bytes()[:offset] == b"\xff" * offset
    assert_same(mm.map_tensor(file, desc, "r", offset), values)


@pytest.mark.parametrize(
    ("mode", "seen", "after"),
    [
        ("r+", b"abcd", b"Xbcdefgh"),
        ("a", b"abcd", b"Xbcdefgh"),
        ("c", b"abcd", b"abcdefgh"),
        ("w", bytes(4), b"X\0\0\0"),
    ],
)
def test_modes_on_an_existing_file(raw, mode, seen, after):
    tensor = mm.map_tensor(raw, FOUR, mode)
    assert tensor.buffer.tobytes() == seen
    tensor[0] = ord("X")
    tensor.flush()
    assert (tensor[0], raw.read_bytes()) == (ord("X"), after)


@pytest.mark.parametrize("mode", ["a", "w", "x"])
def test_modes_that_create(path, mode):
    mm.map_tensor(path, FOUR, mode, 2)[3] = 1
    assert path.read_bytes() == bytes([0, 0, 0, 0, 0, 1])
    assert os.listdir(path.parent) == [path.name]


def test_modes_that_refuse(raw, path):
    with pytest.raises(FileExistsError):
        mm.map_tensor(raw, FOUR, "x")
    for mode in ("r", "r+", "c"):
        with pytest.raises(FileNotFoundError):
            mm.map_tensor(path, FOUR, mode)
    for mode in ("r", "r+", "a", "w", "c"):
        with pytest.raises(IsADirectoryError):
            mm.map_tensor(path.parent, FOUR, mode)
    assert os.listdir(raw.parent) == [raw.name]


@pytest.mark.parametrize("layout", [None, "A4a"])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__(0, 1),
        lambda x: x[1:].__setitem__([0], 1),
        lambda x: x[1:].__iadd__(1),
        lambda x: np.add.at(x, [0], 1),
        lambda x: mm.transfer(np.ones(4), x),
    ],
)
def test_a_read_only_mapping_refuses_every_write(raw, layout, write):
    tensor = mm.map_tensor(raw, mm.Desc(4, "uint8", layout), "r")
    with pytest.raises(mm.UnsupportedError, match=r"x\.bin.*'r\+'"):
        write(tensor)
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensor.buffer.flags.writeable = True
    assert tensor.buffer.tobytes() == b"abcd"


def test_mode_w_leaves_old_mappings_their_bytes(raw, posix_rename):
    old = mm.map_tensor(raw, mm.Desc(8, "uint8"))
    mm.map_tensor(raw, mm.Desc(0), "w")
    assert (old.buffer.tobytes(), raw.read_bytes()) == (b"abcdefgh", b"")


@pytest.mark.parametrize("mode", ["r", "r+", "a", "c"])
@pytest.mark.parametrize("offset", [0, 7])
def test_a_region_that_straddles_the_end_gives_both_sizes(raw, mode, offset):
    with pytest.raises(mm.MismatchError, match=rf"x\.bin.* {offset + 12} bytes.* has 8"):
        mm.map_tensor(raw, mm.Desc(3), mode, offset)
    assert raw.read_bytes() == b"abcdefgh"


def test_only_mode_a_extends(raw):
    with pytest.raises(mm.MismatchError):
        mm.map_tensor(raw, FOUR, "r+", 8)
    mm.map_tensor(raw, FOUR, "a", 10)[:] = 65
    assert raw.read_bytes() == b"abcdefgh\0\0AAAA"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((FOUR, "rw"), mm.UnsupportedError),
        (((2, 2), "w"), mm.UnsupportedError),
        ((None, "w"), mm.UnsupportedError),
        ((None, "r+"), mm.FormatError),
        ((FOUR, "w", -1), mm.LayoutError),
        ((FOUR, "a", 1.0), mm.LayoutError),
        ((FOUR, "a", 2**64), mm.LayoutError),
    ],
)
def test_bad_arguments_change_nothing(raw, arguments, error):
    with pytest.raises(error):
        mm.map_tensor(raw, *arguments)
    assert raw.read_bytes() == b"abcdefgh"
    assert os.listdir(raw.parent) == [raw.name]


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.linux
def test_a_full_disk_is_an_error_from_the_call(raw, monkeypatch, mode):
    def reserve(fd, offset, nbytes, real=backend.allocate):
        if nbytes > 100:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, offset, nbytes)

    monkeypatch.setattr(backend, "allocate", reserve)
    with pytest.raises(OSError, match=r"No space.*x\.bin"):
        mm.map_tensor(raw, mm.Desc(1000), mode, 8)
    assert raw.read_bytes() == b"abcdefgh"


@pytest.mark.posix
def test_a_sparse_file_gets_its_disk_space_before_it_can_be_written(path):
    with open(path, "wb") as stream:
        stream.truncate(1 << 20)
    mm.map_tensor(path, mm.Desc(1 << 20, "uint8"))
    assert path.stat().st_blocks * 512 >= 1 << 20


@pytest.mark.parametrize("how", ["wb", "w+b", "ab", "xb"])
def test_an_open_file_is_flushed_and_left_where_it_was(path, how):
    with open(path, how) as stream:
        stream.write(b"head")
        first, second = (mm.map_tensor(stream, FOUR, "a", offset) for offset in (0, 4))
        assert stream.tell() == 4
    first[0] = second[3] = ord("!")
    assert path.read_bytes() == b"!ead\0\0\0!"
    assert pickle.loads(pickle.dumps(first))[1] == ord("e")


def test_a_file_with_no_name_pickles_by_value():
    with tempfile.TemporaryFile() as stream:
        tensor = mm.map_tensor(stream, FOUR, "w")
    tensor[1] = 2
    assert pickle.loads(pickle.dumps(tensor)).numpy().tolist() == [0, 2, 0, 0]


def test_open_files_that_cannot_be_mapped(raw):
    with open(raw, "rb") as stream:
        assert mm.map_tensor(stream, FOUR, "r", 4).buffer.tobytes() == b"efgh"
        with pytest.raises(mm.UnsupportedError, match="only to read"):
            mm.map_tensor(stream, FOUR)
    with open(raw, "r+b") as stream, pytest.raises(mm.UnsupportedError, match="not empty"):
        mm.map_tensor(stream, FOUR, "w")
    with open(raw) as text, gzip.open(raw) as packed:
        for stream in (text, packed, io.BytesIO(b"abcd")):
            with pytest.raises(mm.UnsupportedError, match="cannot be mapped"):
                mm.map_tensor(stream, FOUR, "r")


@pytest.mark.parametrize("mode", ["r", "r+", "c", "a"])
@pytest.mark.parametrize("desc", [FOUR, None])
@pytest.mark.posix
def test_a_named_pipe_is_refused_without_waiting(path, mode, desc):
    os.mkfifo(path)
    with pytest.raises(mm.UnsupportedError, match="cannot be mapped"):
        mm.map_tensor(path, desc, mode)
    with pytest.raises(mm.UnsupportedError, match="cannot be mapped"):
        mm.map_tensor(path, FOUR, "w")
    assert path.is_fifo()


def test_two_mappings_in_one_process_see_each_other(path):
    a = mm.map_tensor(path, mm.Desc((2, 3), "int32"), "w")
    b = mm.map_tensor(path, mm.Desc((3, 2), "int32", "ba"))
    watcher = mm.map_tensor(path, a.desc, "r").numpy()
    assert not watcher.any()
    a[0, 2], b[0, 1] = 5, 6
    assert watcher.tolist() == a.numpy().tolist() == b.numpy().T.tolist() == [[0, 0, 5], [6, 0, 0]]


@pytest.mark.parametrize("layout", [None, "A8a"])
@pytest.mark.parametrize("how", ["assign", "add", "transfer", "pick"])
@pytest.mark.parametrize("shift", [1, -1])
def test_one_mapping_may_be_the_source_of_another_that_overlaps_it(path, layout, how, shift):
    n = 40_000
    (expected := np.arange(n + 2, dtype="int32")).tofile(path)
    desc = mm.Desc(n, "int32", layout)
    source, target = (
        mm.map_tensor(path, desc, "r", 4),
        mm.map_tensor(path, desc, "r+", 4 + 4 * shift),
    )
    if how == "add":
        target += source
    elif how == "transfer":
        mm.transfer(source, target)
    else:
        target[np.arange(n) if how == "pick" else ...] = source
    region = expected[1 + shift :][:n]
    region[:] = expected[1:-1] + region * (how == "add")
    assert_same(np.fromfile(path, "int32"), expected)


def test_a_write_reaches_another_process_and_survives_its_kill(path):
    ours = mm.map_tensor(path, FOUR, "w")
    ours[0] = 20
    child = """
        import os, sys, mmstore as mm
        x = mm.map_tensor(sys.argv[1], mm.Desc(4, "uint8"))
        x[1] = x[0] + 1
        x.numpy()[2] = 22
        os.kill(os.getpid(), 9)
    """
    assert run_python(child, path).returncode in (-9, 9)  # as POSIX and Windows report it
    assert ours.numpy().tolist() == list(path.read_bytes()) == [20, 21, 22, 0]


@pytest.mark.linux
def test_an_array_outlives_its_tensor_and_its_file_and_holds_no_descriptor(raw):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    arrays = [mm.map_tensor(raw, FOUR)[1:].numpy() for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= before
    raw.unlink()
    assert arrays[0].tobytes() == b"bcd"
    del arrays
    with open("/proc/self/maps") as maps:
        assert str(raw) not in maps.read()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["bool", "float16", ">i4", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3, 4)])
def test_npy_files_in_both_directions(tmp_path, shape, dtype, order):
    array = noise(shape, dtype).copy(order)
    np.save(theirs := tmp_path / "theirs.npy", array)
    tensor = mm.map_tensor(theirs)
    assert_same(tensor, array)
    tensor[...] = noise(shape, dtype, seed=1)
    assert_same(np.load(theirs), noise(shape, dtype, seed=1))
    for _ in range(2):
        mm.map_tensor(tmp_path / "ours.npy", tensor.desc, "a")[...] = array
    loaded = np.load(tmp_path / "ours.npy")
    assert_same(loaded, array)
    assert (loaded.dtype, loaded.flags.f_contiguous) == (array.dtype, array.flags.f_contiguous)


def test_the_second_array_of_a_npy_file_maps_by_its_offset(path):
    with open(path, "wb") as stream:
        np.save(stream, np.arange(3))
        offset = stream.tell()
        np.save(stream, np.eye(2))
    assert_same(
        [mm.map_tensor(path), mm.map_tensor(path, offset=offset)], [np.arange(3), np.eye(2)]
    )


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")]
)
def test_idx_files_in_both_directions(tmp_path, path, code, dtype):
    array = noise((3, 2, 5), dtype)
    path.write_bytes(idx_bytes(array, code))
    assert_same(mm.map_tensor(path, mode="r"), array)
    assert_same(mm.map_tensor(path, mm.Desc(array.shape, dtype)), array)
    for name in ("x.idx", "train-images-idx3-ubyte"):
        mm.map_tensor(tmp_path / name, mm.Desc(array.shape, dtype), "x")[...] = array
        assert (tmp_path / name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["x.npy", "x.idx"])
def test_files_with_a_header_are_held_to_it(tmp_path, name):
    mm.map_tensor(file := tmp_path / name, mm.Desc((2, 3)), "w")
    for desc in (mm.Desc((3, 2)), mm.Desc((2, 3), "int32"), mm.Desc((2, 3), layout="ba")):
        with pytest.raises(mm.MismatchError, match="header says"):
            mm.map_tensor(file, desc, "a")
    for desc in (mm.Desc((2, 3), layout="aB2b"), mm.Desc(2, "bfloat16")):
        with pytest.raises(mm.Error, match=name):
            mm.map_tensor(file, desc, "w")
    for size in (file.stat().st_size - 1, 10):
        os.truncate(file, size)
        for desc in (None, mm.Desc((2, 3))):
            with pytest.raises(mm.CorruptError, match="cut short"):
                mm.map_tensor(file, desc, "a")


@pytest.mark.parametrize("start", [b"\0\0\x08\x01", b"\2" + bytes(7) + b"{}", b"\x1f\x8b", b"<"])
def test_raw_data_that_starts_like_a_header_is_still_raw(path, start):
    path.write_bytes(data := start.ljust(40, b"\1"))
    for size in (16, 40):
        assert mm.map_tensor(path, mm.Desc(size, "uint8")).buffer.tobytes() == data[:size]


@pytest.mark.parametrize("desc", [None, FOUR])
@pytest.mark.parametrize("save", [mm.save, save_file])
def test_a_file_of_named_tensors_is_never_taken_for_raw_bytes(path, save, desc):
    save({"w": np.ones(9)}, path)
    with pytest.raises(mm.FormatError, match=r"mmstore\.open"):
        mm.map_tensor(path, desc)


@pytest.mark.parametrize("desc", [None, FOUR])
def test_a_download_that_is_still_compressed(tmp_path, desc):
    (file := tmp_path / "x-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(noise(4, "u1"), 8)))
    with pytest.raises(mm.FormatError, match="gzip"):
        mm.map_tensor(file, desc)
