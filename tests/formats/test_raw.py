"""Headerless files, as Deep Diamond writes a network."""

import gzip
import io

import numpy as np
import pytest

import mmstore as mm
from tests.bits import assert_same, noise
from tests.formats.optional import nn, torch
from tests.streams import saved, sources


def network():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 2))
    model(torch.rand(4, 2, 2, 2))
    return model


def joined(tensors):
    return b"".join(tensor.numpy().tobytes() for tensor in tensors)


def test_a_network_is_its_tensors_in_order(tmp_path):
    source = network().to(memory_format=torch.channels_last)
    data = saved(source, format="raw")
    assert data == joined(source.state_dict().values())
    for content in (data, gzip.compress(data)):
        for file in sources(content, tmp_path):
            loaded = mm.load(file, into=network(), format="raw")
            assert_same(loaded.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("name", "data", "remedy"),
    [
        ("w.bin", np.arange(8, dtype="i4").tobytes(), "format='raw'"),
        ("notes", b"thirty-two letters, all of text\n", "text"),
        ("model.mms", bytes(32), "damaged"),
    ],
)
def test_the_right_size_does_not_make_a_file_raw(tmp_path, name, data, remedy):
    target = {"w": np.ones(8, "f4")}
    for file in sources(data, tmp_path, name):
        with pytest.raises(mm.FormatError, match="not an mmstore file"):
            mm.transfer(file, target)
    with pytest.raises(mm.FormatError, match=remedy) as caught:
        mm.load(tmp_path / name, into=target)
    assert ("format='raw'" in str(caught.value)) == name.endswith(".bin")
    assert target["w"].tolist() == [1] * 8


@pytest.mark.parametrize("format", ["npy", "safetensors", "mxnet"])
def test_descs_of_a_files_size_do_not_make_its_header_numbers(tmp_path, format):
    data = saved(np.ones(2), format=format)
    for file in sources(data, tmp_path):
        with pytest.raises(mm.MismatchError, match="has shape"):
            mm.load(file, into=mm.Desc(len(data), "u1"))


def test_batch_normalization_may_lack_torchs_counter():
    state = network().state_dict()
    data = joined(tensor for name, tensor in state.items() if "num_batches" not in name)
    assert_same(mm.load(io.BytesIO(data), into=network(), format="raw").state_dict(), state)


def test_descs_say_how_the_bytes_lie(tmp_path, path):
    values = [noise((3, 20)), noise(3, "bfloat16"), noise((2, 3), "int16")]
    tensors = [mm.repack(values[0], "aB16b"), mm.repack(values[1]), mm.repack(values[2], "ba")]
    mm.save(tensors, path, format="raw")
    data = path.read_bytes()
    assert data == b"".join(tensor.buffer.tobytes() for tensor in tensors)
    assert data == saved(values, format="raw", layouts={"0": "aB16b", "2": "ba"})
    descs = [tensor.desc for tensor in tensors]
    for file in sources(data, tmp_path):
        loaded = mm.transfer(file, descs)
        assert_same(loaded, values)
        assert [tensor.desc for tensor in loaded] == descs
    loaded = mm.load(io.BytesIO(b"\0\1\0\2\0\3\0\4"), into={"w": mm.Desc((2, 2), ">i2", (1, 2))})
    assert loaded["w"].numpy().tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("change", [-1, 1, 10_000])
@pytest.mark.parametrize("format", [None, "raw"])
def test_another_size_is_refused_and_the_target_is_untouched(tmp_path, change, format):
    target = {"w": np.zeros(4)}
    for into in (target, [mm.Desc(8)]) if format else ([mm.Desc(8)],):
        for file in sources(b"\7" * (32 + change), tmp_path):
            with pytest.raises(mm.MismatchError, match=rf"32 bytes.* has ({32 + change:,}|more)"):
                mm.load(file, into=into, format=format)
    assert not target["w"].any()


@pytest.mark.parametrize("start", [b"<\1", b"{\0", b"\x80\2\1", b"PK"], ids=repr)
def test_bytes_that_only_start_like_text_or_a_pickle_are_raw(tmp_path, start):
    data = start.ljust(64, b"\5")
    for file in sources(data, tmp_path):
        assert mm.load(file, into=mm.Desc(64, "u1")).buffer.tobytes() == data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<html>Not found</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (saved(np.ones(2))[:9000], "cut short|has shape"),
        (bytes(8192 - 64) + saved(np.ones(2))[8192 - 64 :], "damaged"),
        (b"\0" * 8 + saved(np.ones(2))[8:4110] + b"\xff" * 200, "damaged"),
    ],
    ids=["page", "pointer", "truncated", "no roots", "bad roots"],
)
def test_other_things_of_the_right_size_are_raw_only_if_named(tmp_path, data, message):
    for into in (np.zeros(len(data), "u1"), mm.Desc(len(data), "u1")):
        for file in sources(data, tmp_path):
            with pytest.raises(mm.Error, match=message):
                mm.load(file, into=into)
        for file in sources(data, tmp_path):
            assert np.asarray(mm.load(file, into=into, format="raw")).tobytes() == data


def test_a_named_format_is_checked(tmp_path):
    for file in sources(data := saved(np.ones(2), format="npy"), tmp_path):
        with pytest.raises(mm.FormatError, match="has format 'npy', not 'native'"):
            mm.load(file, format="native")
    assert mm.load(io.BytesIO(data), format="npy").tolist() == [1, 1]
    with pytest.raises(mm.UnsupportedError, match="`into`"):
        mm.load(io.BytesIO(data), format="raw")
    with pytest.raises(mm.UnsupportedError, match="not one of"):
        mm.load(io.BytesIO(data), format="onnx")
