"""`convert`, and every command on every format that it writes."""

import os
from pathlib import Path

import fsspec
import numpy as np
import pytest
from safetensors.numpy import load_file

import mmstore as mm
from tests.bits import assert_same, noise
from tests.cli.support import flip
from tests.formats.optional import symlink
from tests.systems import WINDOWS

TENSORS = {"conv": noise((2, 3, 4, 5)), "ids": noise(7, "int64")}
OUTPUTS = {
    "native": ["o.mms"],
    "safetensors": ["o.safetensors"],
    "npz": ["o.npz"],
    "mxnet": ["o.params"],
    "zarr": ["o.zarr"],
    "tensorflow": ["o[1]", "--format", "tensorflow"],
}


@pytest.fixture(autouse=True)
def source(cli):
    mm.save(TENSORS, "a.mms")


@pytest.mark.parametrize("format", OUTPUTS)
def test_every_command_takes_what_convert_wrote(cli, format):
    name, *flags = OUTPUTS[format]
    result = cli("convert", "a.mms", name, *flags, "--json")
    assert (result.status, result.json["format"], result.json["tensors"]) == (0, format, 2)
    assert cli("info", name, "--json").json["format"] == format
    assert cli("diff", "a.mms", name).status == cli("verify", name).status == 0
    assert cli("show", name, "ids", "--json").json["tensors"][0]["first"] == list(TENSORS["ids"])
    assert cli("convert", name, "back.mms").status == 0
    assert_same([mm.load("back.mms")[key] for key in TENSORS], list(TENSORS.values()))


@pytest.mark.parametrize("format", OUTPUTS)
def test_nothing_is_replaced_without_force(cli, format):
    assert cli("convert", "a.mms", *OUTPUTS[format]).status == 0
    again = "convert", "a.mms", *OUTPUTS[format], "--select", "ids"
    assert "already exists; --force" in cli(*again).error
    assert len(mm.load(OUTPUTS[format][0])) == 2
    if WINDOWS and format == "zarr":
        assert "cannot replace a directory" in cli(*again, "--force").error
        assert len(mm.load(OUTPUTS[format][0])) == 2
        return
    assert cli(*again, "--force").status == 0
    assert list(mm.load(OUTPUTS[format][0])) == ["ids"]


@pytest.mark.parametrize("name", ["o", "o.index", "o.data-00000-of-00003"])
def test_a_tensorflow_checkpoint_exists_under_each_of_its_names(cli, name):
    mm.save({"old": np.ones(1)}, "o", format="tensorflow")
    assert "already exists" in cli("convert", "a.mms", name, "--format", "tensorflow").error
    assert list(mm.load("o")) == ["old"]


def test_a_link_to_nowhere_counts_as_existing(cli):
    symlink("o.mms", "elsewhere")
    assert "already exists" in cli("convert", "a.mms", "o.mms").error


def test_urls_are_read_written_and_protected(cli, tmp_path):
    url = f"memory://{tmp_path.name}/o.mms"
    try:
        assert cli("convert", "a.mms", url).status == 0
        assert "already exists" in cli("convert", "a.mms", url).error
        assert cli("diff", url, "a.mms").status == cli("verify", url).status == 0
        assert cli("convert", url, "b.mms").status == cli("diff", "a.mms", "b.mms").status == 0
        assert "URL" in cli("compact", url).error
    finally:
        fsspec.filesystem("memory").rm(url)


def test_dtype_layout_select_and_at(cli):
    weight = np.arange(120, dtype="f4").reshape(2, 3, 4, 5)
    state = {"net": {"a=b": weight, "tied": weight, "ids": np.arange(3), "n": 2}, "opt": weight + 1}
    mm.save(state, "run.mms", attrs={"k": 1})
    with mm.open("run.mms", "r+") as store:
        store.snapshot("best")
        store["net/ids"][0] = 9
        store.snapshot("last")
    flags = "--at best --select net --dtype float16 --layout */a=b=nhwc --layout */a=b=C"
    status, out, err = cli("convert", "run.mms", "o.mms", *flags.split())
    assert (status, out) == (0, "o.mms: wrote 3 tensors as native\n")
    assert "snapshots are not copied ('last')" in err and err.count("\n") == 1
    half = weight.astype("f2")
    loaded = mm.load("o.mms")
    assert_same(loaded, {"net": state["net"] | {"a=b": half, "tied": half}})
    assert np.shares_memory(loaded["net"]["a=b"], loaded["net"]["tied"])
    with mm.open("o.mms") as store:
        assert store["net/a=b"].desc.layout == "nhwc" and store.attrs == {"k": 1}


def test_other_programs_read_the_output(cli):
    cli("convert", "a.mms", "o.safetensors")
    cli("convert", "a.mms", "o.npy", "--select", "conv")
    cli("convert", "a.mms", "o.bin", "--format", "raw")
    assert_same(load_file("o.safetensors")["conv"], TENSORS["conv"])
    assert_same(np.load("o.npy"), TENSORS["conv"])
    assert Path("o.bin").read_bytes() == b"".join(array.tobytes() for array in TENSORS.values())


def test_a_file_converts_onto_itself_only_with_force_and_without_snapshots(cli):
    symlink("link.mms", "a.mms")
    assert "is the input itself" in cli("convert", "a.mms", "link.mms").error
    assert cli("convert", "a.mms", "link.mms", "-f", "--select", "ids").status == 0
    assert_same(mm.load("a.mms"), {"ids": TENSORS["ids"]})
    with mm.open("a.mms", "r+") as store:
        store.snapshot("best")
    assert "would lose its snapshots 'best'" in cli("convert", "a.mms", "link.mms", "-f").error


@pytest.mark.parametrize("name", ["o.mms", "o.safetensors", "o.npz"])
def test_the_input_is_closed_before_the_output_takes_its_place(cli, name):
    cli("convert", "a.mms", name)
    assert cli("convert", name, name, "-f", "--select", "ids")[::2] == (0, "")
    assert list(mm.load(name)) == ["ids"] and sorted(os.listdir()) == ["a.mms", name]


def test_a_directory_may_be_named_with_either_separator_at_its_end(cli):
    for name in ("a.zarr/", f"b.zarr{os.sep}"):
        assert cli("convert", "a.mms", name).out.endswith("as zarr\n")


def test_damage_does_not_get_a_new_checksum(cli):
    flip("a.mms", TENSORS["conv"])
    assert "checksum does not match for 'conv'" in cli("convert", "a.mms", "o.mms").error
    assert not os.path.exists("o.mms")
    assert cli("convert", "a.mms", "o.mms", "--select", "ids").status == 0


def test_a_device_needs_no_force(cli):
    assert cli("convert", "a.mms", os.devnull).status == 0


@pytest.mark.parametrize("where", ["file", "memory"])
def test_a_url_does_not_lose_its_own_snapshots(cli, where, tmp_path):
    with mm.open("a.mms", "r+") as store:
        store.snapshot("best")
    data, url = Path("a.mms").read_bytes(), f"{where}://{tmp_path}/a.mms"
    fs, path = fsspec.url_to_fs(url)
    fs.pipe(path, data)
    for source in [url, "a.mms"] if where == "file" else [url]:
        assert "would lose its snapshots 'best'" in cli("convert", source, url, "-f").error
    assert fs.cat(path) == data
    assert "regular file's path" in cli("compact", url).error
    fs.rm(path)


def test_a_file_does_not_lose_its_later_saves(cli):
    Path("two.mms").write_bytes(data := Path("a.mms").read_bytes() * 2)
    for output in ("two.mms", "first.mms"):
        result = cli("convert", "two.mms", output, "-f")
        assert result.status == 2 and "once for each" in result.err
    assert Path("two.mms").read_bytes() == data


@pytest.mark.parametrize("name", ["o.onnx", "o.GGUF", "o.pkl", "o.hdf5", "o.zarr.zip"])
def test_no_native_file_goes_under_another_formats_name(cli, name):
    assert "give --format" in cli("convert", "a.mms", name).error
    assert os.listdir() == ["a.mms"]


def test_dtype_takes_globs_and_refuses_an_overflow(cli):
    mm.save({"w": np.ones(2, "f4"), "big": np.full(2, 1e5, "f4"), "ids": np.arange(2)}, "b.mms")
    assert "give --dtype name globs" in cli("convert", "b.mms", "o", "--dtype", "float16").error
    assert "in --dtype matches no" in cli("convert", "b.mms", "o", "--dtype", "x=float16").error
    assert "either" in cli("convert", "b.mms", "o", "--dtype=w=int8", "--dtype=float16").error
    assert not os.path.exists("o")
    assert cli("convert", "b.mms", "o", "--dtype=w=float16", "--dtype=id*=uint8").status == 0
    assert [array.dtype for array in mm.load("o").values()] == ["float16", "float32", "uint8"]


def test_errors_speak_of_flags_and_of_empty_names(cli):
    assert "leave out --layout" in cli("convert", "a.mms", "o.zarr", "--layout", "ids=C").error
    assert "in --layout matches no" in cli("convert", "a.mms", "o", "--layout", "no=C").error
    for line in (["convert", "a.mms", ""], ["diff", "a.mms", ""], ["info", ""]):
        assert "the name is empty" in cli(*line).error


def test_an_exact_name_is_no_pattern(cli):
    one = np.ones(1)
    mm.save({"w[0]": one, "w0": one, "l[1]": {"a": one}, "l1": {"a": one}, "fc.w": one}, "a.mms")
    flags = ["--select", "w[0]", "--select", "l[1]"]
    listed = cli("info", "a.mms", "--json", *flags).json["tensors"]
    assert cli("convert", "a.mms", "o.mms", *flags).status == 0
    assert [tensor["name"] for tensor in listed] == list(mm.open("o.mms")) == ["w[0]", "l[1]/a"]
    assert cli("show", "a.mms", "w[01]", "--json").json["tensors"][0]["name"] == "w0"
    assert "did you mean 'fc.*'?" in cli("show", "a.mms", "fc").error


def test_a_copy_has_nothing_of_a_deleted_tensor(cli):
    table = np.zeros((100, 10))
    table[:, 9] = secret = np.float64(1234.5678)
    mm.save({"table": table, "x": table[:, :2], "y": table[:, 1:3]}, "changed.mms")
    with mm.open("changed.mms", "r+") as store:
        del store["table"]
    status, _, _ = cli("convert", "changed.mms", "public.mms")
    with open("public.mms", "rb") as file:
        assert status == 0 and secret.tobytes() not in file.read()
