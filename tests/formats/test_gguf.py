"""GGUF files that the gguf package wrote, with its own reader and `dequantize` as the oracle."""

import gzip
import io
import struct
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

import mmstore as mm
from tests.formats.libraries import Q, blocks, descriptors, small_gguf, write_gguf
from tests.formats.optional import symlink
from tests.streams import Trickle, saved, sources

VALUES = np.random.default_rng(0).normal(size=(4, 64)).astype("f4")
PACKED = gguf.quants.quantize(VALUES, Q.Q8_0)
EXACT = gguf.quants.dequantize(PACKED, Q.Q8_0)
KINDS = [kind for kind in gguf.quants._type_traits if kind is not Q.BF16]


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "m.gguf", {"q": (PACKED, Q.Q8_0), "w": VALUES})


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_tensors_and_metadata(tmp_path, order):
    tensors = {t: np.arange(24).reshape(2, 3, 4).astype(t) for t in ("f2", "f4", "f8", "i1", "i8")}
    halves = VALUES.astype("bfloat16")

    def prepare(writer):
        writer.add_custom_alignment(256)
        writer.add_array("tokens", ["a", "é", ""])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_array("raw", [b"a"])
        writer.add_uint64("large", 2**64 - 1)
        writer.add_float32("infinite", np.inf)
        writer.add_bool("flag", True)

    both = {**tensors, "bf": (halves.view("u2"), Q.BF16)}
    path = write_gguf(tmp_path / "m.gguf", both, prepare, endianess=order)
    with mm.open(path) as store:
        assert list(store) == list(both)
        for name, array in {**tensors, "bf": halves}.items():
            assert store[name].dtype.name == array.dtype.name
            np.testing.assert_array_equal(store[name].numpy(), array)
        assert store["f4"].numpy().ctypes.data % 256 == 0
        assert store.attrs["tokens"] == ["a", "é", ""] and store.attrs["nested"] == [[1, 2], [3]]
        assert [store.attrs[key] for key in ("large", "infinite", "flag")] == [2**64 - 1, np.inf, 1]


def test_tensors_are_mapped_and_blocks_are_bytes(model):
    with mm.open(model) as store:
        assert store["q"].attrs == {"ggml_type": "Q8_0", "logical_shape": (4, 64)}
        np.testing.assert_array_equal(store["q"].numpy(), PACKED, strict=True)
        mapped = store["w"].numpy()
        with open(model, "r+b") as file:
            file.seek(gguf.GGUFReader(model).tensors[1].data_offset)
            file.write(struct.pack("<f", 7))
        assert mapped[0, 0] == 7


def test_every_type_dequantizes_as_the_library_does(tmp_path):
    tensors = {kind.name: (blocks(kind), kind) for kind in KINDS}
    found = mm.load(write_gguf(tmp_path / "m.gguf", tensors), dtype="float32")
    with np.errstate(all="ignore"):
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(found[name], gguf.dequantize(*tensor), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", {"q": "float8_e4m3fn"}])
def test_a_cast_gives_values_from_every_kind_of_source(tmp_path, model, dtype):
    expected = EXACT.astype(dtype["q"] if isinstance(dtype, dict) else dtype)
    mm.transfer(model, tmp_path / "m.safetensors")
    with mm.open(model) as store:
        copies = [model.read_bytes(), saved(store), (tmp_path / "m.safetensors").read_bytes()]
        mm.save(store, tmp_path / "cast.mms", dtype=dtype)
    for data in copies:
        for source in sources(data, tmp_path):
            assert mm.load(source, dtype=dtype)["q"].tobytes() == expected.tobytes()
    with mm.open(tmp_path / "cast.mms") as store:
        assert not store["q"].attrs and store["q"].numpy().tobytes() == expected.tobytes()


def test_globs_leave_other_blocks_as_they_are(model):
    for dtype in ({"w": "float16"}, {"q": "uint8"}):
        np.testing.assert_array_equal(mm.load(model, dtype=dtype)["q"], PACKED, strict=True)
    with pytest.raises(mm.MismatchError, match="int32 cannot hold"):
        mm.load(model, dtype={"q": "int32"})


def test_a_target_gets_values_or_bytes_and_never_bytes_as_values(tmp_path, model):
    with mm.open(model) as store:
        native = saved(store)
        np.testing.assert_array_equal(mm.transfer(store["q"][1:3], np.zeros((2, 64))), EXACT[1:3])
        with pytest.raises(mm.UnsupportedError, match="bytes are not its values"):
            mm.repack(store["q"], dtype="float32")
        with pytest.raises(mm.UnsupportedError, match="not whole rows"):
            mm.transfer(store["q"][:, :34], np.zeros((4, 64)))
    for data in (model.read_bytes(), native):
        for expected in (EXACT, PACKED):
            for source in sources(data, tmp_path):
                target = {"q": np.zeros_like(expected), "w": np.zeros_like(VALUES)}
                np.testing.assert_array_equal(mm.load(source, into=target)["q"], expected)
        with pytest.raises(mm.MismatchError, match="shape"):
            mm.load(io.BytesIO(data), into={"q": np.zeros(PACKED.shape), "w": VALUES.copy()})


def test_a_released_copy_still_dequantizes():
    found = mm.load(Path(__file__).parents[1] / "data/gguf-1/blocks.mms", dtype="float32")
    np.testing.assert_array_equal(found["q"], np.arange(-127, 127, 4, "f4").reshape(2, 32))


def test_damaged_blocks_of_a_native_copy_are_not_dequantized(tmp_path, model):
    with mm.open(model) as store:
        data = bytearray(saved(store))
    data[data.index(PACKED.tobytes()) + 5] ^= 1
    for source in sources(bytes(data), tmp_path):
        with pytest.raises(mm.CorruptError, match="'q'"):
            mm.load(source, dtype="float32")


@pytest.mark.parametrize("verify", [True, False])
def test_what_cannot_be_dequantized_changes_no_target(tmp_path, verify):
    large = gguf.quants.quantize(VALUES * 1e5, Q.Q8_0)
    for tensor, shape, cause in (
        ((large, Q.Q8_0), VALUES.shape, "float16 cannot hold"),
        ((blocks(Q.Q8_K), Q.Q8_K), (3, 512), "cannot dequantize"),
    ):
        path = write_gguf(tmp_path / "m.gguf", {"w": VALUES, "q": tensor})
        target = {"w": np.zeros_like(VALUES), "q": np.zeros(shape, "f2")}
        with pytest.raises(mm.Error, match=f"'q'.*{cause}"):
            mm.load(path, into=target, verify=verify)
        assert not target["w"].any()
        with pytest.raises(mm.Error, match=f"'q'.*{cause}"):
            mm.load(path, dtype="float16", verify=verify)


@pytest.mark.filterwarnings("ignore:.*loses the structure")
@pytest.mark.parametrize("name", ["q.npy", "q.params"])
def test_a_format_without_attributes_takes_values_and_not_blocks(tmp_path, model, name):
    with mm.open(model) as store:
        with pytest.raises(mm.UnsupportedError, match=r"'q' are quantized blocks.*dtype"):
            mm.save({"q": store["q"]}, tmp_path / name)
        assert not (tmp_path / name).exists()
        mm.save({"q": store["q"]}, tmp_path / name, dtype="float32")
    with mm.open(tmp_path / name) as store:
        np.testing.assert_array_equal(*[tensor.numpy() for tensor in store.values()], EXACT)


def test_dequantizing_keeps_no_second_copy(tmp_path):
    packed = np.tile(PACKED, (1024, 32))
    path = write_gguf(tmp_path / "m.gguf", {"q": (packed, Q.Q8_0)})
    target = np.zeros((4096, 2048), "bfloat16")
    tracemalloc.start()
    try:
        mm.load(path, into=target)
        assert tracemalloc.get_traced_memory()[1] < target.nbytes / 2
    finally:
        tracemalloc.stop()
    assert target.tobytes() == np.tile(EXACT.astype("bfloat16"), (1024, 32)).tobytes()


def test_what_cannot_be_dequantized_fails_only_then(tmp_path):
    tensors = {"q": (PACKED, Q.Q8_0), "w": VALUES}
    big = write_gguf(tmp_path / "big.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    odd = write_gguf(tmp_path / "odd.gguf", {**tensors, "q": (blocks(Q.Q8_K), Q.Q8_K)})
    for path, cause in ((big, "big-endian"), (odd, "Q8_K")):
        assert mm.load(path)["q"].dtype == np.uint8
        assert list(mm.load(path, dtype="float32", select="w")) == ["w"]
        with pytest.raises(mm.UnsupportedError, match=cause):
            mm.load(path, dtype="float32")


def patched(path, tensor, part, value):
    reader = gguf.GGUFReader(path, "r+")
    reader.tensors[tensor].field.parts[part][0] = value
    reader.data.flush()
    return path


@pytest.mark.parametrize("index", [0, 1])
def test_an_unknown_type_is_listed(model, index):
    name, other = ("q", "w")[index], ("w", "q")[index]
    with mm.open(patched(model, index, 4, 999)) as store:
        assert list(store) == ["q", "w"] and list(mm.load(store, select=other)) == [other]
        for call in (lambda: mm.load(store), store[name].numpy, lambda: saved(store)):
            with pytest.raises(mm.UnsupportedError, match=f"'{name}' has the GGML type 999"):
                call()


@pytest.mark.parametrize(
    ("tensor", "part", "value", "cause"),
    [(1, 5, 0, "overlaps"), (1, 5, 2**40, "cut short|has only"), (0, 3, 33, "not whole")],
)
def test_a_bad_table_is_refused(model, tensor, part, value, cause):
    with pytest.raises(mm.FormatError, match=cause):
        mm.open(patched(model, tensor, part, value))


def test_limits_and_cuts(tmp_path):
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<I", 9)
    for data in (
        b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
        start + struct.pack("<IQ", 0, 2**40),
        start + struct.pack("<IQ", 9, 1) * 200,
        gzip.compress(start + struct.pack("<IQ", 8, 2**20) + bytes(8 << 20), 1),
    ):
        with pytest.raises(mm.FormatError, match="past the limit"):
            mm.load(io.BytesIO(data))
    data = small_gguf(tmp_path / "m.gguf").read_bytes()
    for size in range(8, len(data) - 32, 7):
        with pytest.raises(mm.FormatError):
            mm.load(io.BytesIO(data[:size]))


def test_a_split_model_is_whole_or_refused(tmp_path):
    tensors = {"a": VALUES, "q": (PACKED, Q.Q8_0), "c": VALUES + 1}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    parts, before = sorted(tmp_path.iterdir()), descriptors()
    parts[0].rename(tmp_path / "blob")
    symlink(parts[0], "blob")
    for part in parts:
        with mm.open(part) as store:
            assert list(store) == list(tensors) and store.attrs == {"general.architecture": "llama"}
            np.testing.assert_array_equal(mm.load(store, dtype="float32")["q"], EXACT)
            np.testing.assert_array_equal(store["c"].numpy(), VALUES + 1)
    assert descriptors() == before
    with pytest.raises(mm.UnsupportedError, match="one of the 3 parts"):
        mm.load(Trickle(parts[0].read_bytes()))
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(mm.FormatError, match="is not part 3"):
        mm.open(parts[0])
    parts[2].unlink()
    with pytest.raises(mm.CorruptError, match=r"00003-of-00003.*missing"):
        mm.open(parts[0])


def test_the_missing_library_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(mm.UnsupportedError, match=r"m\.gguf.*mmstore\[gguf\]"):
        mm.open(model)
