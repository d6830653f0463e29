"""Sharded models and model directories, as the Hugging Face libraries write them."""

import json
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

import mmstore as mm
from tests.bits import assert_same
from tests.formats.optional import HAS_TORCH, optional, safetensors_torch, symlink, torch

STATE = {f"layers.{index}.weight": np.full((4, 4), index, "f4") for index in range(5)}
INDEX = "model.safetensors.index.json"
hub = optional("huggingface_hub", "torch")


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    places = {
        name: f"model-0000{at // 2 + 1}-of-00003.safetensors" for at, name in enumerate(STATE)
    }
    for file in set(places.values()):
        shard = {name: array for name, array in STATE.items() if places[name] == file}
        safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": 320}, "weight_map": places}, indent=2)
    )
    return folder


def load_sorted(path):
    return dict(sorted(mm.load(path).items()))


def edit_index(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"].update(changes)
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])
@pytest.mark.parametrize("size", [130, 10**6], ids=["shards", "whole"])
def test_a_directory_and_its_index_load(tmp_path, safe, size):
    state = {name: torch.tensor(array) for name, array in STATE.items()}
    hub.save_torch_state_dict(state, tmp_path, max_shard_size=size, safe_serialization=safe)
    (tmp_path / "config.json").write_text("{}")
    indexes = list(tmp_path.glob("*.index.json"))
    assert len(indexes) == (size == 130)
    for source in (tmp_path, *indexes):
        assert_same(load_sorted(source), STATE)
        assert_same(mm.load(source, into={n: torch.zeros(4, 4) for n in STATE}), STATE)


def test_metadata_becomes_attrs_and_the_index_may_be_missing(model):
    assert dict(mm.open(model).attrs) == {"format": "pt", "total_size": 320}
    (model / INDEX).unlink()
    assert_same(load_sorted(model), STATE)
    max(model.iterdir()).unlink()
    with pytest.raises(mm.CorruptError, match="2 of its 3 shards"):
        mm.open(model)


def test_the_links_of_the_hubs_cache_are_followed(model, tmp_path):
    cache = tmp_path / "models--a--b"
    for part in ("blobs", "refs", "snapshots/abc"):
        (cache / part).mkdir(parents=True)
    (cache / "refs/main").write_text("abc")
    for number, file in enumerate(sorted(model.iterdir())):
        file.rename(cache / f"blobs/{number}")
        symlink(cache / "snapshots/abc" / file.name, f"../../blobs/{number}")
    for source in (cache, cache / "snapshots/abc", cache / "snapshots/abc" / INDEX):
        assert_same(load_sorted(source), STATE)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.safetensors", "outside its directory"),
        (None, "outside its directory"),
        (INDEX, "JSON"),
        (3, "invalid index"),
    ],
)
def test_a_wrong_index_is_refused(model, shard, message):
    mm.save({"w": np.ones(1)}, outside := model.parent / "outside.safetensors")
    edit_index(model, w=shard or str(outside))
    with pytest.raises(mm.FormatError, match=message):
        mm.open(model)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("absent.safetensors", "is missing"), ("model-00001-of-00003.safetensors", "does not have")],
)
def test_a_stale_entry_fails_only_when_it_is_asked_for(model, path, shard, cause):
    edit_index(model, w=shard)
    store = mm.open(model)
    assert sorted(store) == [*STATE, "w"] and store.verify().damaged == ["w"]
    assert_same(dict(sorted(mm.load(model, select="layers.*").items())), STATE)
    for call in (
        lambda: np.asarray(store["w"]),
        lambda: mm.load(model),
        lambda: mm.load(model, mmap=True, framework="torch" if HAS_TORCH else "numpy"),
        lambda: mm.transfer(model, path),
    ):
        with pytest.raises(mm.CorruptError, match=f"tensor 'w' .*{shard}.*{cause}"):
            call()
    assert not path.exists()


def test_a_tensor_that_the_index_leaves_out_counts_unless_two_shards_have_it(model):
    first, second, _ = sorted(model.glob("*.safetensors"))
    extra = {"once": torch.ones(1), "twice": torch.ones(1)}
    for file, added in ((first, extra), (second, {"twice": torch.zeros(1)})):
        safetensors_torch.save_file(safetensors_torch.load(file.read_bytes()) | added, file)
    assert mm.load(model, select="once")["once"].tolist() == [1]
    with pytest.raises(mm.CorruptError, match="'twice' is in both"):
        mm.load(model)


def test_an_index_with_none_of_its_shards_is_refused(model):
    for file in model.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(mm.CorruptError, match=r"00001-of.*is missing"):
        mm.open(model)


def test_a_shard_that_was_never_downloaded_is_named(model):
    min(model.glob("*.safetensors")).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(mm.FormatError, match=r"00001-of.*Git LFS"):
        mm.open(model)


def test_a_directory_of_several_models_or_none_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError):
        mm.open(tmp_path)
    for name in "ab":
        mm.save({"w": np.ones(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(mm.FormatError, match="several models"):
        mm.open(tmp_path)


@pytest.mark.parametrize("name", ["", INDEX], ids=["directory", "index"])
def test_a_store_of_shards_pickles_refreshes_and_closes(model, name, monkeypatch):
    monkeypatch.chdir(model.parent)
    store = mm.open(os.path.join("model", name), "c")
    monkeypatch.chdir("/")
    store["layers.4.weight"][0] = 9
    store.refresh()
    assert store["layers.4.weight"].numpy()[0, 0] == 9
    data = pickle.dumps(store)
    assert_same(dict(pickle.loads(data)), STATE)
    assert_same(mm.load(store, mmap=True), STATE)

    new = {"layers.4.weight": torch.ones(2)}
    safetensors_torch.save_file(new, model / "new")
    (model / "new").replace(model / "model-00003-of-00003.safetensors")
    with pytest.raises(mm.MismatchError, match="replaced"):
        list(pickle.loads(data))
    store.refresh()
    assert_same(tensor := store["layers.4.weight"], new["layers.4.weight"])
    store.close()
    with pytest.raises(mm.UnsupportedError, match="closed"):
        tensor[0] = 1
    for mode in ("r+", "a"):
        with pytest.raises(mm.UnsupportedError, match="not a native file"):
            mm.open(model / name, mode)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_network_maps_its_shards(model, mode):
    network = {name: torch.empty(4, 4) for name in STATE}
    with mm.map_network(model, network, mode):
        assert_same(network, STATE)


def test_an_edited_index_is_read_as_python_would_read_it(model):
    index = {**json.loads((model / INDEX).read_text()), "metadata": {"loss": float("inf")}}
    (model / INDEX).write_text(json.dumps(index))
    assert mm.open(model).attrs["loss"] == float("inf")
    (model / INDEX).write_text("// mine\n" + json.dumps(index))
    with pytest.raises(mm.FormatError, match=r"invalid index of shards: .*line 1"):
        mm.open(model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_table_may_come_after_long_metadata(model, encoding):
    table = json.loads((model / INDEX).read_text())["weight_map"]
    index = {"metadata": {"card": "x" * 100_000}, "weight_map": table}
    (model / INDEX).write_text(json.dumps(index), encoding)
    for source in (model, model / INDEX):
        assert_same(load_sorted(source), STATE)
