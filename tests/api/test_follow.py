"""`mapped.refresh()`: a server is at one whole version, whichever way a trainer publishes."""

import contextlib
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.native import follow, shadow
from mmstore.state import steps
from mmstore.system import backend
from tests.api.test_map_network import is_mapped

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
            mm.save(state(step), name, **options)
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
    mm.save(state(2) | frozen, path, base=base)
    assert step_of(served) == 1 and mapped.refresh() and step_of(served) == 2
    assert np.array_equal(served["frozen"], frozen["frozen"])


@pytest.mark.linux
def test_the_memory_that_another_thread_may_be_reading_outlasts_one_refresh(path):
    def publish():
        mm.save(nn.Linear(4, 4), path)
        assert mapped.refresh()
        return Path("/proc/self/maps").read_text().count(f"{path} (deleted)")

    mm.save(nn.Linear(4, 4), path)
    mapped, _ = following(path, nn.Linear(4, 4))
    with ThreadPoolExecutor(1) as pool:
        counts = [pool.submit(publish).result() for _ in range(4)]
    assert counts[0] and len(set(counts)) == 1


@pytest.mark.parametrize("is_for_inference", [False, True])
def test_a_torch_model_keeps_its_parameters_and_ties(is_for_inference, path):
    def new(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.GRU(4, 3))
        model[2].weight = model[0].weight
        return model.eval()

    mm.save({"net": new(0), "other": torch.ones(2)}, path)
    with torch.inference_mode(is_for_inference):
        with torch.device("meta"):
            served = new(9)
        mapped, _ = following(path, served, root="net")
    weight, x = served[0].weight, torch.ones(2, 4)
    for seed, context in enumerate([contextlib.nullcontext, torch.inference_mode] * 2, 1):
        mm.save({"net": new(seed)}, path)
        with context():
            assert mapped.refresh()
        assert served[2].weight is served[0].weight is weight and is_mapped(weight, path)
        with torch.inference_mode(is_for_inference):
            assert torch.equal(served(x)[0], new(seed)(x)[0])


def test_a_server_follows_the_commits_of_a_store(path):
    with mm.open(path, "w") as store:
        mm.save(state(0), store)
        mapped, served = following(path)
        mm.save(state(1), store)
        assert step_of(served) == 0 and mapped.refresh() and step_of(served) == 1
        store.compact()
        assert mapped.refresh() and step_of(served) == 1 and is_mapped(served["a"], path)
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
    os.replace(left, path)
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


def tuning(device="cpu"):
    torch.manual_seed(0)
    frozen = nn.Linear(512, 1024, device=device).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(1024, 2, device=device))


def test_only_what_the_trainer_changes_is_copied(path):
    model = tuning()
    optimizer = torch.optim.Adam(model[1].parameters())
    with mm.map_network(path, {"model": model, "optimizer": optimizer}) as own:
        own.commit()
        mapped, served = following(path, tuning("meta"), root="model")
        for _ in range(3):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            own.commit()
            expected = model(torch.ones(512))
            optimizer.step()
            assert mapped.refresh() and torch.equal(served(torch.ones(512)), expected)
            assert is_mapped(served[0].weight, path) and not is_mapped(served[1].weight, path)


def test_a_table_that_is_committed_by_rows(path, monkeypatch):
    for module, name in ((shadow, "SMALL"), (steps, "SMALL"), (shadow, "_ALWAYS_READ")):
        monkeypatch.setattr(module, name, 8192)
    table = nn.Embedding(2000, 16, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 1)
    with mm.map_network(path, {"table": table, "optimizer": optimizer}) as own:
        own.commit()
        mapped, served = following(path, nn.Embedding(2000, 16), root="table")
        for row in range(0, 2000, 150):
            expected = table.weight.detach().clone()
            optimizer.zero_grad()
            table(torch.tensor(row)).sum().backward()
            optimizer.step()
            mapped.refresh()
            assert torch.equal(served.weight, expected)
            own.flush() if row % 4 == 2 and row > 1500 else own.commit()


def test_a_new_run_is_not_served_before_its_first_version(path):
    mm.save({"model": tuning()}, path)
    mapped, served = following(path, tuning("meta"), root="model")
    before = served[1].weight.clone()
    model = tuning("meta")
    run = {"model": model, "optimizer": torch.optim.SGD(model[1].parameters())}
    with mm.map_network(path, run, "w") as own:
        assert not mapped.refresh() and torch.equal(served[1].weight, before)
        nn.init.ones_(model[1].weight)
        assert not mapped.store.wait(0)
        own.commit()
        assert mapped.store.wait(0) and mapped.refresh() and served[1].weight.eq(1).all()
    mm.open(path, "w").close()
    assert not mapped.refresh() and served[1].weight.eq(1).all()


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
    damage(other, 1).replace(path)


def cut_short(path):
    mm.save(state(1), other := path.with_name("other.mms"))
    os.truncate(other, 20_000)
    other.replace(path)


def on_a_missing_base(path):
    noisy = state(1) | {"a": np.random.default_rng(0).random(SIZE)}
    mm.save(noisy, base := path.with_name("base.mms"))
    mm.save(noisy, path, base=base)
    base.unlink()


@pytest.mark.parametrize(
    ("publish", "error"),
    [
        (lambda path: mm.save(state(1) | {"b": np.ones(8)}, path), mm.MismatchError),
        (lambda path: mm.save(state(1) | {"b": np.ones(7, "f4")}, path), mm.MismatchError),
        (lambda path: mm.save({"a": np.ones(SIZE), "step": 1}, path), mm.MismatchError),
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
    mm.save(state(2), path)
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
    mm.save(state(1) | {"picky": {"version": 1}}, path)
    with pytest.raises(mm.MismatchError, match="not this one"):
        mapped.refresh()
    assert step_of(served) == 0


def test_a_file_that_torch_overwrites_is_served_from_a_copy(tmp_path):
    torch.save({"w": torch.zeros(SIZE)}, file := tmp_path / "m.pt")
    mapped, served = following(file, {"w": torch.empty(SIZE)})
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(mm.FormatError):
        mapped.refresh()
    torch.save({"w": torch.ones(SIZE)}, file)
    assert not served["w"].any() and mapped.refresh() and served["w"].all()


def test_a_directory_that_is_replaced_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    def replaced_once(*arguments, **options):
        monkeypatch.undo()
        mm.save(state(2), folder)

    mm.save(state(0), folder := tmp_path / "m.zarr")
    mapped, served = following(folder)
    mm.save(state(1), folder)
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


def test_a_refresh_inside_a_refresh_is_refused(path):
    mm.save(nn.Linear(2, 2), path)
    mapped, served = following(path, nn.Linear(2, 2))
    errors = []

    def hook(*_):
        with pytest.raises(mm.BusyError, match="already") as caught:
            mapped.refresh()
        errors.append(caught)

    served.register_load_state_dict_post_hook(hook)
    mm.save(new := nn.Linear(2, 2), path)
    assert mapped.refresh() and errors and torch.equal(served.weight, new.weight)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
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
