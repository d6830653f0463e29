"""Shards that mmstore writes, read by transformers, by the safetensors library and by mmstore."""

import errno
import gc
import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy

import mmstore as mm
from mmstore.formats import huggingface
from mmstore.system.file import Directory, File
from tests.bits import assert_same
from tests.formats.optional import PRIVATE, optional, symlink, torch
from tests.systems import WINDOWS

INDEX = "model.safetensors.index.json"


@pytest.fixture
def index(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / INDEX


def state(value, count=3):
    return {f"w{number}": np.full(4, value, "float32") for number in range(count)}


def save(obj, index, size=16, **options):
    mm.save(obj, index, options={"max_shard_size": size}, **{"sync": False, **options})


def names(count):
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def files(index):
    return sorted(os.listdir(index.parent))


def by_library(index):
    places = json.loads(index.read_text())["weight_map"]
    return {n: safetensors.numpy.load_file(index.parent / file)[n] for n, file in places.items()}


@pytest.mark.parametrize(("size", "count"), [("5GB", 1), ("1KB", 9)])
def test_transformers_opens_a_model_with_tied_weights(index, size, count):
    transformers = optional("transformers", "torch")
    GPT2Config, GPT2LMHeadModel = transformers.GPT2Config, transformers.GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = GPT2LMHeadModel(config).eval()
    config.save_pretrained(index.parent)
    save(
        torch.compile(model, backend="eager") if count > 1 else model,
        index,
        size,
        attrs={"dtype": "float16"},
    )
    assert files(index) == ["config.json", *names(count), INDEX]
    loaded, report = GPT2LMHeadModel.from_pretrained(index.parent, output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(mm.load(index, into=GPT2LMHeadModel(config)).state_dict(), model.state_dict())


def test_structure_ties_and_attrs_come_back(index):
    weight = torch.arange(12.0).reshape(4, 3)
    obj = {"net": {"a": weight, "b": np.ones(2), "c": weight, "row": weight[1]}, "step": (7, "x")}
    attrs = {"by": "me", "total_parameters": 14, "total_size": [1], "format": 2, "rate": 0.5}
    save(obj, index, 30, attrs=attrs)
    for source in (index, index.parent):
        assert_same(loaded := mm.load(source), obj)
        assert loaded["net"]["a"] is loaded["net"]["c"]
        assert loaded["net"]["row"].data_ptr() == loaded["net"]["a"][1].data_ptr()
        assert dict(mm.open(source).attrs) == attrs
    metadata = json.loads(index.read_text())["metadata"]
    assert (metadata["total_size"], metadata["total_parameters"]) == (124, 14)


@pytest.mark.parametrize("obj", [{}, state(1), np.ones(2), [1, 2]], ids=str)
def test_a_plain_save_has_one_shard_and_no_attrs(index, obj):
    mm.save(obj, index, format="safetensors")
    assert files(index) == [*names(1), INDEX] and not mm.open(index).attrs
    assert_same(mm.load(index), obj)


@pytest.mark.parametrize(
    ("size", "count"), [(2000, 2), (2e3, 2), ("2KB", 2), ("1.999 kb", 3), ("3000", 1), ("1KiB", 3)]
)
def test_sizes(index, size, count):
    save(obj := {name: np.ones(1000, "uint8") for name in "abc"}, index, size)
    assert files(index) == [*names(count), INDEX]
    assert_same(by_library(index), obj)


@pytest.mark.parametrize("size", [0, -1, True, None, "", "5 gigs", "0.1B", float("nan"), [1]])
def test_a_bad_size_is_refused(index, size):
    with pytest.raises(mm.UnsupportedError, match="max_shard_size must be"):
        save(state(1), index, size)
    assert not files(index)


def test_what_would_mislead_is_refused_before_anything_changes(index):
    with pytest.raises(mm.UnsupportedError, match="no option 'size'"):
        mm.save(state(1), index, options={"size": 1})
    with pytest.raises(mm.UnsupportedError, match="'z' has dtype complex128"):
        save({**state(1), "z": np.ones(1, complex)}, index)
    with pytest.raises(mm.UnsupportedError, match="must have a name"):
        save(state(1), index.parent / "model", format="hub")
    mm.save(state(1), single := index.parent / "model.safetensors")
    with pytest.raises(mm.UnsupportedError, match=r"take .*model\.safetensors in place"):
        save(state(2), index)
    symlink(index, single.rename(index.parent / "blob"))
    with pytest.raises(mm.UnsupportedError, match="symbolic link"):
        save(state(2), index)
    assert files(index) == ["blob", INDEX]


@pytest.mark.parametrize("links", [True, False])
def test_a_save_replaces_its_own_source_and_nothing_else(index, links, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if not links:
        monkeypatch.setattr(Directory, "link", link)
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    others = ["model.fp16-00001-of-00001.safetensors", "other-00001-of-00003.safetensors"]
    for name in others:
        (index.parent / name).touch()
    save(state(1), index)
    (index.parent / names(3)[0]).chmod(0o600)
    with mm.open(index) as store:
        save(store, index, 32, dtype="float64")
        assert_same(dict(store), state(1))
    assert files(index) == sorted([*names(3), INDEX, *others])
    mm.transfer(index, index)
    assert files(index) == sorted([*names(1), INDEX, *others])
    assert_same(by_library(index), {name: a.astype("f8") for name, a in state(1).items()})
    assert (index.parent / names(1)[0]).stat().st_mode & 0o777 == PRIVATE


def before_each_operation(patch, call):
    def wrapped(real):
        return lambda *arguments, **options: (call(), real(*arguments, **options))[1]

    patch.setattr(os, "fsync", lambda fd: None)
    for cls, methods in {
        File: "write sync",
        Directory: "link rename rename_sparing remove",
    }.items():
        for name in methods.split():
            patch.setattr(cls, name, wrapped(getattr(cls, name)))


def value_in(index):
    assert_same(loaded := mm.load(index.parent), by_library(index))
    (value,) = {float(array[0]) for array in loaded.values()}
    return value, len(loaded)


@pytest.mark.parametrize("count", [2, 3])
def test_a_kill_at_any_point_leaves_one_model_and_the_next_save_no_litter(index, count):
    save(state(1, 2), index)
    left = []

    def keep():
        left.append(shutil.copytree(index.parent, f"{index.parent}{len(left)}"))

    with pytest.MonkeyPatch.context() as patch:
        before_each_operation(patch, keep)
        save(state(2, count), index, sync=True)
    indexes = [type(index)(folder, INDEX) for folder in left]
    assert set(map(value_in, indexes)) == {(1, 2), (2, count)}
    for each in indexes:
        save(state(3, 1), each)
        assert files(each) == [*names(1), INDEX] and value_in(each) == (3, 1)


@pytest.mark.parametrize("has_old", [True, False])
def test_a_failure_at_any_point_leaves_one_model(index, has_old):
    def fail():
        if next(verdicts, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    seen = set()
    for fail_at in range(100):
        if WINDOWS:  # where a file that the last traceback has open keeps its directory
            gc.collect()
        shutil.rmtree(index.parent)
        index.parent.mkdir()
        if has_old:
            save(state(1, 2), index)
        before, verdicts = files(index), iter([*[False] * fail_at, True])
        with pytest.MonkeyPatch.context() as patch:
            before_each_operation(patch, fail)
            try:
                save(state(2, 2), index, sync=True)
                if any(verdicts):  # and not one that has only left a temporary for the next
                    break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        seen.add(found := value_in(index) if index.exists() else None)
        assert found == (2, 2) or files(index) == before
    assert seen == {(1, 2) if has_old else None, (2, 2)} and 8 < fail_at < 99


def test_a_reader_never_mixes_the_shards_of_two_saves(index, monkeypatch):
    def read_shard(path, mode):
        if path.endswith(names(3)[1]):
            monkeypatch.undo()
            with suppress(*[mm.BusyError] * WINDOWS):  # where the reader may keep its index
                save(state(2), index)
                saved.append(2)
        return real(path, mode)

    save(state(1), index)
    real, saved = huggingface._read_shard, [1]
    monkeypatch.setattr(huggingface, "_read_shard", read_shard)
    assert_same(mm.load(index), state(saved[-1]))


def test_a_wrapped_module_is_saved_under_the_names_that_transformers_knows(index):
    def network():
        inner = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})  # which is no wrapper
        return torch.nn.ModuleDict({"body": inner, "head": torch.nn.Linear(2, 2)})

    model = network()
    model.head.weight = model.body.module.weight
    expected = model.state_dict()
    model["body"] = torch.nn.DataParallel(model.body)
    save(wrapped := torch.nn.DataParallel(model), index)
    assert_same(by_library(index), {name: value.numpy() for name, value in expected.items()})
    assert (loaded := mm.load(index))["head.weight"] is loaded["body.module.weight"]
    assert_same(mm.load(index, into=network()).state_dict(), expected)
    mm.save(wrapped, native := index.with_name("wrapped.mms"))
    assert list(by_library(mm.transfer(native, index))) == list(expected)
    save(wrapped.state_dict(), index)
    assert list(by_library(index)) == list(wrapped.state_dict())


def test_a_shard_size_for_one_file_names_the_index(index):
    with pytest.raises(mm.UnsupportedError, match=f"for shards.*{INDEX}"):
        save(state(1), index.parent / "model.safetensors")
