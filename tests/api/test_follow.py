"""`mapped.refresh()`: a server is at one whole version, whichever way a trainer publishes."""

import contextlib
import gc
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.checkpoints.folders import discard
from mmstore.native import follow, shadow
from mmstore.system import backend
from tests.systems import WINDOWS
from tests.training.support import is_mapped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SIZE = 20_000  # elements, so that an extent has its pages to itself


def state(step):
    return {"a": np.full(SIZE, float(step)), "b": np.full(7, float(step)), "step": step}


def advance(run, *, half=False):
    run["a"] += 1
    if not half:
        run["b"] += 1
        run["step"] += 1


def step_of(run):
    """Return the step that all of `run` is at."""
    assert set(run["a"].tolist()) == set(run["b"].tolist()) == {run["step"]}
    return run["step"]


def following(path, network=None, **options):
    mapped = mm.map_network(path, network := network or state(-1), "r", **options)
    mapped.refresh()
    return mapped, network


def make_way(path):
    """Windows may refuse to replace what a server has mapped, so there it is removed first."""
    if WINDOWS and os.path.isdir(path):
        shutil.rmtree(path)
    elif WINDOWS:
        discard(*os.path.split(os.path.abspath(path)))
    return path


def replace(state, path, **options):
    mm.save(state, make_way(path), **options)


def damage(path, value):
    data = bytearray(path.read_bytes())
    data[data.index(np.full(100, float(value)).tobytes()) + 99] ^= 1
    path.with_name("new").write_bytes(data)
    return path.with_name("new")


@pytest.mark.parametrize(
    ("name", "opened", "options"),
    [
        ("m.mms", "m.mms", {}),
        ("m.mms", "m.mms", {"compress": True}),
        ("m.mms", "m.mms", {"base": "base.mms"}),
        ("model.mms", ".", {}),
        ("m.safetensors", "m.safetensors", {}),
        ("m.npz", "m.npz", {}),
        ("m.zarr", "m.zarr", {}),
        ("model.safetensors.index.json", ".", {"options": {"max_shard_size": 99}}),
    ],
)
def test_a_server_follows_saves(name, opened, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mm.save(state(2), "base.mms")
    mm.save(state(0), name, **options)
    with mm.map_network(opened, served := state(-1), "r") as mapped:
        for step in (1, 2, 3):
            assert not mapped.refresh() and not mapped.store.wait(0)
            earlier, generation = served["a"], mapped.store.generation
            replace(state(step), name, **options)
            assert step_of(served) == step - 1
            assert mapped.store.wait(0) and mapped.refresh()
            assert mapped.store.generation == generation + 1
            assert step_of(served) == mapped.store["b"][0] == step and earlier[-1] == step - 1
            assert not served["a"].flags.writeable
    assert step_of(served) == 3


@pytest.mark.parametrize("kind", [os.fspath, mm.open, mm.load])
def test_a_server_follows_deltas_whose_base_is_elsewhere(kind, tmp_path):
    frozen = {"frozen": np.random.default_rng(0).random(SIZE)}
    mm.save(state(0) | frozen, base := tmp_path / "base.mms")
    (tmp_path / "run").mkdir()
    mm.save(state(1) | frozen, path := tmp_path / "run/m.mms", base=base)
    served = state(-1) | {"frozen": np.zeros(SIZE)}
    with pytest.raises(mm.MismatchError, match="Pass that as `base`"):
        mm.map_network(path, served, "r")
    mapped, _ = following(path, served, base=kind(base))
    replace(state(2) | frozen, path, base=base)
    assert step_of(served) == 1 and mapped.refresh() and step_of(served) == 2
    assert np.array_equal(served["frozen"], frozen["frozen"])


@pytest.mark.usefixtures("posix_rename")
def test_a_server_follows_saves_over_the_file_that_it_maps(path):
    mm.save(state(0), path)
    mapped, served = following(path)
    mm.save(state(1), path)
    assert step_of(served) == 0 and mapped.refresh() and step_of(served) == 1


def test_a_server_follows_the_commits_of_a_store(path):
    with mm.open(path, "w") as store:
        mm.save(state(0), store)
        mapped, served = following(path)
        mm.save(state(1), store)
        assert step_of(served) == 0 and mapped.refresh() and step_of(served) == 1
        try:
            store.compact()
        except mm.BusyError:  # a file system with no POSIX rename
            assert WINDOWS and not mapped.refresh()
        else:
            assert mapped.refresh()
        assert step_of(served) == 1 and is_mapped(served["a"], path)
        with store.transaction():
            store["a"][...] = 2
            assert not mapped.refresh()
            mm.save(state(2), store)
        assert step_of(served) == 1 and mapped.refresh() and step_of(served) == 2
        assert mapped.store.generation == store.generation


def test_writes_in_place_are_no_version_until_they_are_sealed(path):
    mm.save(state(0), path)
    mapped, served = following(path)
    with mm.open(path, "r+") as store:
        store["a"][...] = 1
        assert not mapped.refresh() and not mapped.store.wait(0) and step_of(served) == 0
        with pytest.raises(mm.BusyError, match="changing 'a' in place"):
            following(path)
        store["b"] = np.ones(7)
        with pytest.raises(mm.BusyError, match="changing 'a' in place"):
            mapped.refresh()
        left = shutil.copy(path, path.with_name("killed.mms"))
        assert step_of(served) == 0
    assert mapped.refresh() and served["a"][0] == served["b"][0] == 1
    os.replace(left, make_way(path))
    with pytest.raises(mm.MismatchError, match="was not closed"):
        mapped.refresh()


def test_a_server_follows_a_trainer_in_the_file_through_its_runs(path):
    mm.save(state(0), path)
    mapped, served = following(path)
    for ending in ("close", "kill", "close"):
        with contextlib.suppress(KeyboardInterrupt), mm.map_network(path, run := state(-1)) as own:
            for publish in (own.commit, own.flush, own.commit, own.flush, own.flush, own.commit):
                before = run["step"]
                advance(run)
                publish()
                assert step_of(served) == before
                advance(run, half=True)
                assert mapped.store.wait(0) and mapped.refresh() and step_of(served) == before + 1
                assert not mapped.store.wait(0) and not mapped.refresh()
                run["a"] -= 1
            if ending == "kill":
                advance(run, half=True)
                raise KeyboardInterrupt
        mapped.refresh()
        assert step_of(served) == before + 1
    assert served["step"] == 18 and mm.open(path).verify().ok


def test_a_version_outlasts_any_number_of_flushes_and_its_handle(path):
    with mm.map_network(path, run := state(0)) as own:
        advance(run), own.flush()
        mapped, served = following(path)
        mapped.close()
        assert is_mapped(served["a"], path)
        for _ in range(4):
            advance(run), own.commit(), own.flush()
            assert step_of(served) == 1


@pytest.mark.posix
def test_a_forked_worker_keeps_its_version_when_its_parent_has_gone(path):
    mm.save(state(0), path)
    mapped, served = following(path)
    read, write = os.pipe()
    if not (child := os.fork()):
        os.read(read, 1)
        os._exit(int(served["a"].any()))
    try:
        del mapped, served
        with mm.open(path, "r+") as store:
            store["a"][...] = 1
    finally:
        os.write(write, b"x"), os.close(read), os.close(write)
    assert os.waitpid(child, 0)[1] == 0


def test_waiting_is_following_too(path):
    mm.save(state(0), path)
    mapped = mm.map_network(path, served := state(-1), "r")
    assert not mapped.store.wait(0)
    with mm.map_network(path, run := state(-1)) as own:
        own.commit()
        advance(run, half=True)
        assert step_of(served) == 0
        late = mm.map_network(path, served := state(-1), "r")
        assert late.store.wait(0) and late.refresh() and step_of(served) == 0
        assert not late.store.wait(0)


@pytest.mark.parametrize("cause", ["speed", "memory"])
def test_a_trainer_that_cannot_be_caught_is_followed_by_its_flushes(cause, path, monkeypatch):
    def overtaken(*arguments, **options):
        advance(run), own.commit()
        return read(*arguments, **options)

    read = follow.read_blocks
    with mm.map_network(path, run := state(0)) as own:
        mapped, served = following(path)
        monkeypatch.setattr(follow, "_SECONDS", 0)
        if cause == "speed":
            monkeypatch.setattr(follow, "read_blocks", overtaken)
        else:
            monkeypatch.setattr(follow, "physical_memory", lambda: SIZE)
        advance(run), own.commit()
        with pytest.raises(mm.BusyError, match=r"commits faster.*flush"):
            mapped.refresh()
        assert step_of(served) == 0
        own.flush()
        flushed = run["step"]
        advance(run), own.commit()
        assert mapped.refresh() and step_of(served) == flushed and mapped.store.wait(0)


@pytest.mark.parametrize("publish", ["commit", "flush"])
def test_a_commit_during_the_copy_is_taken_in_its_place(publish, path, monkeypatch):
    def overtaken_once(*arguments, **options):
        monkeypatch.undo()
        advance(run), own.commit(), getattr(own, publish)(), advance(run, half=True)
        return follow.read_blocks(*arguments, **options)

    with mm.map_network(path, run := state(0)) as own:
        mapped, served = following(path)
        advance(run), own.commit()
        monkeypatch.setattr(follow, "read_blocks", overtaken_once)
        assert mapped.refresh() and step_of(served) in (1, 2)
        mapped.refresh()
        assert step_of(served) == 2


def test_a_commit_whose_shadow_is_half_written_is_taken_from_the_live_bytes(path, monkeypatch):
    def halfway(local, moves, *, pad):
        mirror(local, moves[:1], pad=pad)
        seen.append((mapped.refresh(), step_of(served)))
        mirror(local, moves[1:], pad=pad)

    mirror, seen = shadow.mirror, []
    with mm.map_network(path, run := state(0)) as own:
        mapped, served = following(path)
        advance(run)
        with monkeypatch.context() as patch:
            patch.setattr(shadow, "mirror", halfway)
            own.commit()
    assert seen == [(True, 1)]


def test_a_commit_that_is_nowhere_whole_is_refused(path, monkeypatch):
    with mm.map_network(path, run := state(0)) as own:
        mapped, served = following(path)
        advance(run)
        with monkeypatch.context() as patch:
            patch.setattr(shadow, "mirror", lambda *_, **__: None)
            own.commit()
        advance(run, half=True)
        with pytest.raises(mm.CorruptError, match="last commit does not match for 'a'"):
            mapped.refresh()
        assert step_of(served) == 0


def damaged(path):
    mm.save(state(1), other := path.with_name("other.mms"))
    damage(other, 1).replace(make_way(path))


def cut_short(path):
    mm.save(state(1), other := path.with_name("other.mms"))
    os.truncate(other, 20_000)
    other.replace(make_way(path))


def on_a_missing_base(path):
    noisy = state(1) | {"a": np.random.default_rng(0).random(SIZE)}
    mm.save(noisy, base := path.with_name("base.mms"))
    replace(noisy, path, base=base)
    base.unlink()


@pytest.mark.parametrize(
    ("publish", "error"),
    [
        (lambda path: replace(state(1) | {"b": np.ones(8)}, path), mm.MismatchError),
        (lambda path: replace(state(1) | {"b": np.ones(7, "f4")}, path), mm.MismatchError),
        (lambda path: replace({"a": np.ones(SIZE), "step": 1}, path), mm.MismatchError),
        (on_a_missing_base, mm.MismatchError),
        (damaged, mm.CorruptError),
        (cut_short, mm.CorruptError),
    ],
)
def test_a_failed_refresh_leaves_the_old_version(publish, error, path):
    mm.save(state(0), path)
    mapped, served = following(path)
    publish(path)
    assert mapped.store.wait(0)
    for _ in range(2):
        with pytest.raises(error):
            mapped.refresh()
        assert step_of(served) == mapped.store["a"][0] == 0 and not mapped.store.wait(0)
    replace(state(2), path)
    assert mapped.store.wait(0) and mapped.refresh() and step_of(served) == 2


@pytest.mark.parametrize("is_first", [True, False])
def test_a_network_that_refuses_half_way_is_put_back(is_first, path):
    class Picky:
        version = 0

        def state_dict(self):
            return {"version": self.version}

        def load_state_dict(self, saved):
            if saved["version"] == 1:
                raise ValueError("not this one")
            self.version = saved["version"]

    mm.save(state(0) | {"picky": {"version": 0}}, path)
    mapped = mm.map_network(path, served := state(-1) | {"picky": Picky()}, "r")
    assert is_first or not mapped.refresh()
    replace(state(1) | {"picky": {"version": 1}}, path)
    with pytest.raises(mm.MismatchError, match="not this one"):
        mapped.refresh()
    assert step_of(served) == 0


def test_a_file_that_numpy_overwrites_is_served_from_a_copy(tmp_path):
    np.savez(file := tmp_path / "m.npz", w=np.zeros(SIZE))
    mapped, served = following(file, {"w": np.empty(SIZE)})
    for step in (1, 2):
        np.savez(file, w=np.full(SIZE, float(step)))
        assert (served["w"] == step - 1).all() and mapped.refresh() and (served["w"] == step).all()


def test_a_directory_that_is_replaced_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    def replaced_once(*arguments, **options):
        monkeypatch.undo()
        replace(state(2), folder)

    mm.save(state(0), folder := tmp_path / "m.zarr")
    mapped, served = following(folder)
    replace(state(1), folder)
    monkeypatch.setattr("mmstore.api.follow.fetch", replaced_once)
    assert mapped.refresh() and step_of(served) == 2


def test_without_range_locks_a_server_copies(path, monkeypatch):
    monkeypatch.setattr(backend, "has_range_locks", False)
    mm.save(state(0), path)
    mapped, served = following(path)
    with mm.open(path, "r+") as store:
        store["a"][...] = 1
    assert step_of(served) == 0 and mapped.refresh() and served["a"][0] == 1


def test_only_an_open_network_in_mode_r_refreshes(path):
    for mode in ("w", "c"):
        mapped = mm.map_network(path, state(0), mode)
        with mapped, pytest.raises(mm.UnsupportedError, match="needs mode 'r'"):
            mapped.refresh()
    mapped, _ = following(path)
    mapped.close()
    with pytest.raises(mm.UnsupportedError, match="closed"):
        mapped.refresh()


@pytest.mark.skipif(sys.platform != "linux", reason="it counts in /proc")
@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("way", ["save", "store", "train", "compress"])
def test_old_versions_are_let_go_with_no_collection(way, kind, path):
    def publish(step):
        advance(run)
        if way == "train":
            own.commit() if step % 2 else own.flush()
        else:
            mm.save(run, own if way == "store" else path, compress=way == "compress", sync=False)
        assert mapped.refresh()

    def used():
        maps = Path("/proc/self/maps").read_text().count(str(path.parent))
        return len(os.listdir("/proc/self/fd")), maps

    kind = pytest.importorskip("torch").from_numpy if kind == "torch" else np.asarray
    mm.save(run := state(0), path)
    network = {key: kind(value) if key != "step" else 0 for key, value in state(0).items()}
    mapped, served = following(path, network)
    opening = {"train": lambda: mm.map_network(path, run), "store": lambda: mm.open(path, "r+")}
    with opening.get(way, contextlib.nullcontext)() as own:
        gc.collect(), gc.disable()
        try:
            list(map(publish, range(20)))
            before = used()
            list(map(publish, range(100)))
            assert all(new <= old + 1 for new, old in zip(used(), before, strict=True))
        finally:
            gc.enable()
        assert step_of(served) == 120 and path.stat().st_size < 8 * run["a"].nbytes


@pytest.mark.parametrize("options", [{"compress": True}, {"base": "base.mms"}])
def test_a_coded_file_maps_only_to_be_read(options, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    mm.save(state(0), "base.mms")
    mm.save(state(1), path, **options)
    before = path.read_bytes()
    for mode in ("a", "r+"):
        with pytest.raises(mm.UnsupportedError, match="mmstore convert"):
            mm.map_network(path, state(0), mode)
    for mode in ("r", "c", "r+", "a"):
        with pytest.raises(mm.FormatError, match=r"mmstore\.open"):
            mm.map_tensor(path, mode=mode, dtype="uint8")
    with mm.map_network(path, run := state(0), "c"):
        advance(run)
    assert step_of(run) == 2 and path.read_bytes() == before
