"""The base of a delta: where it is found, how it is checked, and what keeps it."""

import copy
import io
import os
import pickle
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
from torch import nn

import mmstore as mm
from mmstore.copy import decode
from mmstore.formats.links import link_to
from mmstore.system.file import File
from tests.api.deltas import MIB, SMALL, flip, network, nudged, pair, size, weights
from tests.bits import assert_same
from tests.streams import saved


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("how", ["target", "network", "file", "linked"])
@pytest.mark.parametrize("name", ["w", "frozen"])
def test_a_wrong_base_leaves_the_target_untouched(name, how, verify):
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base=old if how == "target" else "b.mms")
    old[name][-1, -1] = 7
    mm.save(old, "b.mms" if how == "linked" else "other.mms")
    base, target = {"network": old, "file": "other.mms"}.get(how), copy.deepcopy(old)
    with pytest.raises(mm.MismatchError, match=f"'{name}' has other values"):
        mm.load("d.mms", into=target, base=base, verify=verify)
    assert_same(target, old)
    if how != "target":
        with pytest.raises(mm.MismatchError, match="not saved against"):
            mm.load("d.mms", base=base, verify=verify)


def test_a_base_that_changes_with_the_network_is_not_leaned_on():
    model, frozen = network(), network().requires_grad_(False)
    for new, base in (
        (model, model),
        (model, model.state_dict()),
        ({"model": model, "other": weights(9)}, {"model": dict(model.state_dict())}),
        ({"other": weights(9), **model.state_dict()}, {"run": [model]}),
        (dict(model.named_parameters()), dict(model.state_dict())),
        (model.state_dict(), model.state_dict()),
        (frozen, frozen.state_dict()),
        (arrays := {"0.weight": weights(9000, "f4"), "step": 1}, arrays),
        ({**arrays, "step": 2}, arrays),
    ):
        with pytest.warns(RuntimeWarning, match=r"own memory.*0\.weight'.*deepcopy"):
            mm.save(new, "d.mms", base=base, dtype="bfloat16")
        assert_same(mm.load("d.mms"), mm.load(io.BytesIO(saved(new, dtype="bfloat16"))))
    tuned = nn.Sequential(*frozen, nn.Linear(200, 2))
    mm.save(tuned, "d.mms", base=frozen)
    assert size("d.mms") < SMALL + 2000
    assert_same(mm.load("d.mms", base=frozen), tuned.state_dict())


def test_the_file_that_a_network_trains_in_is_not_leaned_on():
    with mm.map_network("live.mms", model := network()) as mapped:
        mapped.snapshot("first")
        for k, base in enumerate(("live.mms", mapped.store)):
            with pytest.warns(RuntimeWarning, match="own memory"):
                mm.save(model, f"{k}.mms", base=base)
        mm.save(model, "2.mms", base=mm.open("live.mms", at="first"))
        assert size("2.mms") < SMALL
        model[2].weight.data += 1
    for k in range(3):
        assert_same(mm.load(f"{k}.mms"), network().state_dict())


def test_a_wrong_base_of_another_precision_says_so():
    old = weights(5000, "f4")
    with pytest.raises(mm.MismatchError, match="is bfloat16 where the delta has float32"):
        mm.load(io.BytesIO(saved(nudged(old), base=old)), into=old.astype("bfloat16"))


def test_a_base_in_the_hubs_cache_is_its_revision():
    old, new = pair()
    for revision, state in (("aaa", old), ("bbb", {"w": old["w"] * 2})):
        os.makedirs(f"models--a--b/snapshots/{revision}")
        mm.save(state, f"models--a--b/snapshots/{revision}/model.safetensors")
    os.mkdir("models--a--b/refs")
    Path("models--a--b/refs/main").write_text("aaa")
    mm.save(new, "d.mms", base="models--a--b")
    Path("models--a--b/refs/main").write_text("bbb")
    assert_same(mm.load("d.mms"), new)


def test_a_base_that_lacks_a_tensor_or_has_no_values_is_wrong():
    old, new = pair()
    mm.save(new, "d.mms", base=old)
    with pytest.raises(mm.MismatchError, match="no tensor 'w'"):
        mm.load("d.mms", base={"frozen": old["frozen"]})
    with pytest.raises(mm.MismatchError, match=r"its 'w' is .*\(5, 1000\)"):
        mm.load("d.mms", base={**old, "w": old["w"][:5]})
    with pytest.raises(mm.MismatchError, match="not its base"):
        mm.load(io.BytesIO(saved(network(), base=network())), into=network().to("meta"))


def test_a_missing_base_is_named_unless_the_target_is_it():
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    os.remove("b.mms")
    zeros = {name: np.zeros_like(old[name]) for name in ("w", "frozen")} | {"step": 0}
    for options in ({}, {"into": zeros}, {"into": old, "base": "b.mms"}):
        with pytest.raises(FileNotFoundError, match=r"b\.mms") as caught:
            mm.load("d.mms", **options)
        assert isinstance(caught.value, mm.MismatchError)
    assert not zeros["w"].any() and zeros["step"] == 0
    assert mm.match("d.mms", zeros) and list(mm.open("d.mms")) == ["w", "frozen"]
    assert_same(mm.load("d.mms", into=old), new)


def test_damage_is_found_in_a_delta_and_in_its_base():
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    for path, offset in (("d.mms", 9000), ("b.mms", MIB)):
        flip(path, offset)
        target = {**copy.deepcopy(old), "w": old["w"] * 0}
        with pytest.raises(mm.CorruptError, match=f"{path}: the checksum does not match for 'w'"):
            mm.load("d.mms", into=target)
        assert not target["w"].any()
        assert mm.open("d.mms").verify().damaged == ["w"]
        assert_same(mm.load("d.mms", select="frozen"), {"frozen": new["frozen"]})
        flip(path, offset)
    flip("b.mms", MIB)
    with pytest.raises(mm.CorruptError, match=r"b\.mms"):
        mm.save(new, "e.mms", base="b.mms")
    assert not os.path.exists("e.mms")


def test_a_compressed_base_is_checked_without_being_decoded():
    old, new = pair()
    mm.save(old, "b.mms", compress=True)
    mm.save(new, "d.mms", base="b.mms")
    zeros = {name: np.zeros_like(old[name]) for name in ("w", "frozen")} | {"step": 0}
    with mock.patch.object(decode.codec, "decode", wraps=decode.codec.decode) as counted:
        assert_same(mm.load("d.mms", into=copy.deepcopy(zeros)), new)
    assert counted.call_count == 2 * (3 + 2)  # each block of each file, once
    flip("b.mms", MIB)
    with pytest.raises(mm.CorruptError, match=r"b\.mms"):
        mm.load("d.mms", into=zeros)
    mm.save({**old, "frozen": nudged(old["frozen"])}, "b.mms", compress=True)
    with pytest.raises(mm.MismatchError, match="'frozen' has other values"):
        mm.load("d.mms", into=zeros)
    assert not (zeros["w"].any() or zeros["frozen"].any())


def test_a_directory_can_be_moved_and_reached_through_links():
    old, new = pair()
    os.makedirs("run/bases")
    mm.save(old, "run/bases/b.mms")
    os.symlink("bases/b.mms", "run/current.mms")
    mm.save(new, "run/d.mms", base="run/current.mms")
    os.remove("run/current.mms")
    os.rename("run", "moved")
    os.symlink("moved/d.mms", "latest.mms")
    with open("moved/d.mms", "rb") as file:
        for source in ("moved/d.mms", "latest.mms", file, f"file://{os.getcwd()}/latest.mms"):
            assert_same(mm.load(source), new)
    # As in the hub's cache, where each name is a link to a blob.
    os.makedirs("blobs"), os.makedirs("snapshot/bases")
    for name, blob in (("d.mms", "1"), ("bases/b.mms", "2")):
        os.rename(f"moved/{name}", f"blobs/{blob}")
        os.symlink(os.path.abspath(f"blobs/{blob}"), f"snapshot/{name}")
    assert_same(mm.load("snapshot/d.mms"), new)


def test_a_path_outside_the_directory_is_followed_only_if_it_is_passed():
    old, new = pair()
    newer = {**new, "w": nudged(new["w"], seed=2)}
    os.mkdir("run")
    mm.save(old, "b.mms")
    mm.save(new, "run/1.mms", base="b.mms")
    with pytest.raises(mm.MismatchError, match=r"'\.\./b\.mms', which is outside"):
        mm.load("run/1.mms")
    assert_same(mm.load("run/1.mms", base="b.mms"), new)
    with pytest.raises(mm.MismatchError, match="outside"):
        mm.save(newer, "run/2.mms", base="run/1.mms")
    with mm.open("run/1.mms", base="b.mms") as first:
        mm.save(newer, "run/2.mms", base=first)
        assert_same(pickle.loads(pickle.dumps(first))["w"], new["w"])
    assert_same(mm.load("run/2.mms", base="b.mms"), newer)
    mm.save(old, "run/b.mms")
    mm.save(new, "run/3.mms", base="run/b.mms")
    os.remove("run/b.mms")
    os.symlink("../b.mms", "run/b.mms")
    with pytest.raises(mm.MismatchError, match="outside"):
        mm.load("run/3.mms")


def test_a_snapshot_is_a_base_while_its_store_moves_on():
    old, new = pair()
    with mm.open("s.mms", "w") as store:
        mm.transfer(old, store).snapshot("first")
        mm.save(new, "d.mms", base=mm.open("s.mms", at="first"))
        store["w"] = old["w"] * 2
        assert_same(mm.load("d.mms"), new)
        store.drop_snapshot("first")
    with pytest.raises(mm.MismatchError, match="no snapshot 'first'"):
        mm.load("d.mms")


def test_chains_load_up_to_their_limit():
    state = {"w": weights(5000)}
    mm.save(state, "0.mms")
    for step in range(1, decode.MAX_DELTAS + 1):
        state = {"w": nudged(state["w"], seed=step)}
        mm.save(state, f"{step}.mms", base=f"{step - 1}.mms")
    assert_same(mm.load(last := f"{decode.MAX_DELTAS}.mms"), state)
    with pytest.raises(mm.UnsupportedError, match="limit of 64 deltas"):
        mm.save(state, "next.mms", base=last)
    with pytest.raises(mm.MismatchError, match="not saved against"):
        mm.load(last, base="0.mms")
    mm.transfer(last, "whole.mms")
    assert Path("whole.mms").read_bytes() == saved(state)


def test_a_save_never_replaces_what_its_delta_needs():
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    os.link("b.mms", "linked.mms")
    for path in ("d.mms", "b.mms", "./linked.mms"):
        with pytest.raises(mm.UnsupportedError, match="holds the base"):
            mm.save(new, path, base="d.mms")
    assert_same(mm.load("d.mms"), new)
    os.rename("d.mms", "b.mms")
    with pytest.raises(mm.MismatchError, match="whose place it has taken"):
        mm.load("b.mms")


@pytest.mark.parametrize("part", [..., np.s_[::2]])
def test_a_save_never_replaces_the_file_that_its_base_is_mapped_from(part):
    old, new = pair()
    mm.save(old, "b.mms")
    mapped = mm.load("b.mms", mmap=True)["w"][part]
    with pytest.raises(mm.UnsupportedError, match="holds the base"):
        mm.save(new["w"][part], "b.mms", base=mapped)
    for _ in range(2):
        mm.save(new["w"][part], "d.mms", base=mapped)


@pytest.mark.parametrize(
    "url", ["https://me:secret@host", "ftp://me:secret?@host/a.mms", "https://host/a.mms#secret"]
)
def test_no_secret_of_a_url_is_recorded(url):
    for delta in (None, "d.mms", "https://host/d.mms"):
        assert link_to(url, delta).path in ("host", "a.mms")


def test_urls():
    old, new = pair()
    fs, run = fsspec.filesystem("memory"), "memory://deltas/run"
    try:
        mm.save(old, f"{run}/b.safetensors")
        mm.save(new, f"{run}/d.mms", base=f"{run}/b.safetensors")
        assert fs.size(f"{run}/d.mms") < 3 * SMALL
        assert_same(mm.load(f"{run}/d.mms"), new)
        with pytest.raises(mm.UnsupportedError, match="holds the base"):
            mm.save(new, f"{run}/d.mms", base=f"{run}/d.mms")
        mm.save(new, "local.mms", base=f"{run}/b.safetensors")
        assert_same(mm.load("local.mms", base=f"{run}/b.safetensors"), new)
        os.mkdir("sub"), mm.save(old, "b.mms"), mm.save(new, "sub/d.mms", base="b.mms")
        fs.put("b.mms", "/deltas/b.mms"), fs.put("sub/d.mms", "/deltas/run/up.mms")
        with pytest.raises(mm.MismatchError, match="outside"):
            mm.load(f"{run}/up.mms")
    finally:
        fs.rm("/deltas", recursive=True)


@pytest.mark.parametrize("name", ["b.safetensors", "b.zarr"])
def test_a_synced_save_syncs_every_file_of_its_base(name, monkeypatch):
    old, new = pair()
    mm.save(old, name, sync=False)
    synced = set()
    monkeypatch.setattr(File, "sync", lambda file: synced.add(file.path))
    mm.save(new, "d.mms", base=name)
    files = {str(p.resolve()) for p in [Path(name), *Path(name).rglob("*")] if p.is_file()}
    assert files and files <= synced
