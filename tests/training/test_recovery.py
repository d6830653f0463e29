"""What a mapped network resumes from. A copy of an open file is what a kill would leave."""

import copy
import errno
import io
import os
import pickle
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.native.shadow import Shadow
from mmstore.system.file import File
from tests.training.kills import digest, new_run, step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROOT = Path(__file__).parents[2]


def killed(path):
    return Path(shutil.copy(path, path.with_name("killed.mms")))


def counters():
    return {"a": np.zeros(4), "b": np.zeros(4), "step": 0}


def count(run, *, half=False):
    run["a"] += 1
    if not half:
        run["b"] += 1
        run["step"] += 1


def values(run):
    return run["a"][0], run["b"][0], run["step"]


def resumed(path, run, mode="a", **options):
    mm.map_network(path, run, mode, **options).close()
    return run


def features(path):
    return struct.unpack_from("<I", path.read_bytes(), 12)[0]


def test_every_way_of_reading_gives_the_last_commit(path):
    with mm.map_network(path, run := counters()) as mapped:
        for _ in range(3):
            count(run)
            mapped.commit()
        count(run, half=True)
        assert values(mm.load(path, verify=False)) == (4, 3, 3)  # beside a live writer
        left = killed(path)
    before = left.read_bytes()
    read, write = os.pipe()
    with open(read, "rb") as source, open(write, "wb") as sink:
        # A pipe may hold as little as a page.
        threading.Thread(target=lambda: (sink.write(before), sink.close())).start()
        assert values(mm.load(source)) == (3, 3, 3)
    assert values(mm.load(left)) == values(mm.load(io.BytesIO(before))) == (3, 3, 3)
    assert values(resumed(left, counters(), "r")) == (3, 3, 3)
    report = mm.open(left).verify()
    assert report.ok and not report.unsealed and left.read_bytes() == before
    assert features(left) == 2 and features(path) == 0
    mm.open(left, "r+").close()
    assert features(left) == 0 and values(resumed(left, counters())) == (3, 3, 3)


def test_a_commit_does_not_sync(path, monkeypatch):
    with mm.map_network(path, run := counters()) as mapped, monkeypatch.context() as patch:
        patch.setattr(File, "sync", lambda _: pytest.fail("synced"))
        for _ in range(3):
            count(run)
            mapped.commit()
    assert values(mm.load(path)) == (3, 3, 3)


def test_while_the_shadow_is_written_the_live_tensors_count(path, monkeypatch):
    real, seen = Shadow._mirror, []

    def mirror(self, extents, copies):
        real(self, extents[:1], copies)
        seen.append(values(mm.load(killed(path))))
        if len(seen) == 1:
            raise KeyboardInterrupt
        real(self, extents, copies)

    with mm.map_network(path, run := counters()) as mapped:
        count(run)
        monkeypatch.setattr(Shadow, "_mirror", mirror)
        with pytest.raises(KeyboardInterrupt):
            mapped.commit()
        count(run, half=True)
        assert seen == [(1, 1, 1)] * 2 and values(mm.load(killed(path))) == (1, 1, 1)


def test_an_exception_leaves_the_last_commit(path):
    with pytest.raises(KeyboardInterrupt), mm.map_network(path, run := counters()) as mapped:
        count(run)
        mapped.commit()
        count(run, half=True)
        raise KeyboardInterrupt
    assert values(run) == (2, 1, 1) and values(resumed(path, counters())) == (1, 1, 1)


def test_so_does_closing_in_a_finally(path):
    mapped = mm.map_network(path, run := counters())
    with pytest.raises(KeyboardInterrupt):
        try:
            count(run)
            mapped.commit()
            count(run, half=True)
            raise KeyboardInterrupt
        finally:
            mapped.close()
    assert values(mm.load(path)) == (1, 1, 1)


def test_a_step_that_was_cut_short_is_not_sealed(path, monkeypatch):
    mapped = mm.map_network(path, run := new_run("conv"))
    step("conv", run, commits=True)
    mapped.commit()
    expected = digest(run)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch.Tensor, "addcdiv_", lambda *_, **__: 1 / 0)
        step("conv", run, commits=True)
    with pytest.warns(RuntimeWarning, match="cut short"):
        mapped.close()
    assert digest(resumed(path, run)) == expected  # as when a notebook's cell is run again
    assert all(param.grad is None for param in run["model"].parameters())


def test_a_server_follows_its_trainer_through_a_kill(path):
    with pytest.raises(KeyboardInterrupt), mm.map_network(path, run := counters()) as mapped:
        served = resumed(path, counters(), "r")
        mapped.commit()
        count(run, half=True)
        raise KeyboardInterrupt
    with mm.map_network(path, run := counters()):
        assert served["a"][0] == 0
        count(run), count(run)
        assert served["a"][0] == served["b"][0] == 2


@pytest.mark.parametrize(("recover", "expected"), [("commit", (1, 1, 1)), ("latest", (3, 2, 1))])
def test_with_no_commit_the_caller_chooses(recover, expected, path):
    with mm.map_network(path, run := counters()) as mapped:
        assert values(resumed(killed(path), counters())) == (0, 0, 0)  # nothing to choose yet
        count(run)
        mapped.snapshot("one")
        count(run), count(run, half=True)
        left = killed(path)
    before = left.read_bytes()
    for mode in ("a", "r"):
        with pytest.raises(mm.MismatchError, match="recover='latest'"):
            mm.map_network(left, counters(), mode)
    for refused in (mm.load, lambda file: mm.open(file, "r+")):
        with pytest.raises(mm.MismatchError, match="recover='commit'"):
            refused(left)
    convert = [sys.executable, "-m", "mmstore", "convert", left, path.with_name("copy.mms")]
    assert b"recover=" in subprocess.run(convert, capture_output=True).stderr
    assert not path.with_name("copy.mms").exists()
    assert values(mm.load(left, at="one")) == (1, 1, 1) and left.read_bytes() == before
    assert values(resumed(left, counters(), "r", recover=recover)) == expected
    assert values(resumed(left, counters(), recover=recover)) == values(mm.load(left)) == expected


def test_a_flush_is_a_commit(path):
    with mm.map_network(path, run := counters()) as mapped:
        count(run)
        mapped.flush()
        count(run, half=True)
        assert values(resumed(killed(path), counters())) == (1, 1, 1)


def test_arrays_alone_keep_each_write_until_they_commit(path):
    def new():
        return {"a": np.zeros(4)}

    with mm.map_network(path, run := new()) as mapped:
        mapped.flush()
        run["a"] += 1
        with pytest.warns(RuntimeWarning, match="part of a step"):
            assert resumed(killed(path), new())["a"][0] == 1
        with pytest.raises(mm.MismatchError, match="no commit"):
            resumed(killed(path), new(), recover="commit")
        assert features(path) == 0
        mapped.commit()
        run["a"] += 1
        assert resumed(killed(path), new())["a"][0] == 1
    with mm.map_network(path, run := new()):  # the file knows that its program commits
        run["a"] += 1
        assert resumed(killed(path), new())["a"][0] == 2


def test_plain_values_beside_tensors_that_a_store_left_unsealed(path):
    mm.save(counters(), path)
    with mm.open(path, "r+") as store:
        store["a"][0] = 5
        left = killed(path)
    with pytest.raises(mm.MismatchError, match="recover='latest'"):
        mm.map_network(left, counters())
    assert values(resumed(left, counters(), recover="latest")) == (5, 0, 0)
    with pytest.raises(mm.UnsupportedError, match="'commit' or 'latest'"):
        mm.map_network(left, counters(), recover=True)


def test_a_reader_is_not_told_that_a_live_writer_has_died(path):
    with mm.map_network(path, {"w": np.ones(2)}), mm.map_network(f"{path}2", counters()):
        assert resumed(path, {"w": np.zeros(2)}, "r")["w"][0] == 1
        assert values(resumed(f"{path}2", counters(), "r")) == (0, 0, 0)
        with pytest.warns(RuntimeWarning, match="a writer has the file open"):
            mm.load(path)
        with pytest.warns(RuntimeWarning, match="did not close"):
            mm.load(killed(path))


def test_a_second_writer_is_told_whose_the_first_is(path):
    opening = f"import mmstore; mmstore.open({str(path)!r}, 'a')"
    with mm.open(path, "a"):
        with pytest.raises(mm.BusyError, match="in this process"):
            mm.open(path, "a")
        other = subprocess.run([sys.executable, "-c", opening], capture_output=True, text=True)
    assert "another writer has" in other.stderr


def test_a_replaced_array_is_committed_and_the_old_one_is_left_alone(path):
    with mm.map_network(path, run := counters()) as mapped:
        history = []
        for number in range(1, 5):
            history += [run["a"]] * (number % 2)
            run["a"], run["step"] = run["a"] + 1, number
            run[f"new{number}"] = np.ones(number)
            mapped.commit()
            assert digest(mm.load(killed(path))) == digest(run)
            run["a"] = run["a"] * 1
            mapped.commit()
        assert [array[0] for array in history] == [0, 2]


def test_a_commit_binds_what_a_full_disk_left_unbound(path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    with mm.map_network(path, run := counters()) as mapped:
        count(run, half=True)
        run["a"], run["b"] = run["b"], run["a"]
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr("mmstore.state.binding.mark_dirty", full)
            mapped.commit()
        mapped.commit()
        count(run)
    assert values(mm.load(path)) == (1, 2, 1)


def test_what_is_put_in_the_store_by_hand_survives(path):
    with mm.map_network(path, run := counters()) as mapped:
        count(run)
        mapped.commit()
        mapped.store["notes"], mapped.store.attrs["loss"] = np.arange(3), 0.5
        count(run, half=True)
        with pytest.raises(mm.BusyError):
            mapped.store.compact()
        left = killed(path)
    assert values(state := mm.load(left)) == (1, 1, 1) and state["notes"].tolist() == [0, 1, 2]
    assert mm.open(left).attrs["loss"] == 0.5


def test_damage_to_the_base_is_reported(path):
    with mm.map_network(path, run := counters()) as mapped:
        run["a"][:] = 0.123
        mapped.flush()
        data = path.read_bytes().replace(run["a"].tobytes(), bytes(32))
    path.write_bytes(data)
    with pytest.raises(mm.CorruptError, match="'a'"):
        mm.load(path)


def test_a_closed_file_is_no_larger_than_its_data(path):
    with mm.map_network(path, run := new_run("gru")):
        step("gru", run, commits=False), step("gru", run, commits=False)
    mm.save(run, saved := path.with_name("saved.mms"))
    assert path.stat().st_size < 1.2 * saved.stat().st_size
    assert digest(mm.load(path)) == digest(run)


def forward(run):
    return run["model"](torch.ones(2, 3, 8, 8))


def test_an_optimizer_is_committed_at_the_next_forward_pass(path):
    with mm.map_network(path, run := new_run("conv")):
        for _ in range(3):
            before = digest(run)
            step("conv", run, commits=False)
            assert digest(mm.load(killed(path))) == before
        before = digest(run)
        with torch.inference_mode():
            forward(run)
        assert digest(mm.load(killed(path))) == before
        assert not any(module._forward_pre_hooks for module in run["model"].modules())


def test_without_a_module_it_is_committed_before_the_next_step(path):
    weight = nn.Parameter(torch.zeros(2))
    run = {"w": weight, "optimizer": torch.optim.SGD([weight], 1.0), "step": 0}
    with mm.map_network(path, run):
        for _ in range(3):
            weight.grad = -torch.ones(2)
            run["optimizer"].step()
            run["step"] += 1
        state = mm.load(killed(path))
    assert state["step"] == state["w"][0] == 2


def test_passes_that_are_no_instant_do_not_commit(path):
    with mm.map_network(path, run := new_run("conv")):
        step("conv", run, commits=False)
        other = dict(run["average"].named_parameters())
        torch.func.functional_call(run["model"], other, torch.ones(2, 3, 8, 8))
        (thread := threading.Thread(target=forward, args=[run])).start()
        thread.join()
        run["model"].load_state_dict(run["average"].state_dict())
        with torch.no_grad():
            forward(run)
        assert mm.load(killed(path))["step"] == 0


def test_a_program_that_commits_is_not_committed_for(path):
    with mm.map_network(path, run := new_run("conv")) as mapped:
        mapped.commit()
        for number in range(1, 6):
            step("conv", run, commits=True)
            if number == 3:
                mapped.commit()
        left = killed(path)
    with mm.map_network(left, run := new_run("conv")):
        for expected in (3, 3, 3, 3, 7):  # nor when it resumes, until it has missed its turn
            step("conv", run, commits=True)
            shutil.copy(left, path)
            assert mm.load(path)["step"] == expected


def test_an_optimizer_that_takes_anothers_place_is_followed(path):
    with mm.map_network(path, run := new_run("conv")):
        step("conv", run, commits=False)
        forward(run)
        run["optimizer"] = torch.optim.SGD(run["model"].parameters(), 1e-3)
        for _ in range(3):
            expected = digest(run)
            step("conv", run, commits=False)
        assert digest(mm.load(killed(path))) == expected


def test_the_store_of_a_network_gives_its_present_values(path):
    with mm.map_network(path, run := counters()) as mapped:
        count(run)
        mapped.store.snapshot("one")
        count(run)
        assert values(mm.load(mapped.store)) == (2, 2, 2)
    assert values(mm.load(path, at="one")) == (1, 1, 1)


def test_weights_that_are_set_after_mapping_are_committed_by_the_first_pass(path):
    with mm.map_network(path, run := new_run("conv")):
        run["model"][0].weight.data.fill_(3)
        forward(run)
        assert mm.load(killed(path))["model"]["0.weight"].eq(3).all()


def test_a_module_can_be_copied_saved_and_compiled_between_steps(path):
    with mm.map_network(path, run := new_run("conv")):
        step("conv", run, commits=False)
        model = run["model"]
        mm.save(model, saved := io.BytesIO())
        pickled = pickle.dumps(model)
        assert b"mmstore." not in pickled
        rebuilt = mm.load(io.BytesIO(saved.getvalue()), rebuild=True)
        for other in (copy.deepcopy(model), pickle.loads(pickled), rebuilt):
            assert forward({"model": other}).shape == (2, 4)
        assert mm.load(killed(path))["step"] == 0
        compiled = {**run, "model": torch.compile(model, backend="eager", fullgraph=True)}
        for _ in range(2):
            step("conv", compiled, commits=False)
            run["step"] += 1
        assert mm.load(killed(path))["step"] == 2


@pytest.mark.posix
@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_step_in_a_forked_child_raises(is_mapped, path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with mm.map_network(path, [model, optimizer] if is_mapped else model):
        if not (child := os.fork()):
            try:
                torch.optim.SGD(copy.deepcopy(model).parameters()).step()
                with pytest.raises(mm.UnsupportedError, match="forked"):
                    optimizer.step()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        optimizer.step()


LEFT_OPEN = """
import signal, sys, numpy as np, mmstore as mm
run = {"a": np.zeros(4), "b": np.zeros(4), "step": 0}
mapped = mm.map_network(sys.argv[1], run)
run["a"] += 1; run["b"] += 1; run["step"] += 1
"""


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", (1, 1, 1)),
        (
            "mapped.commit(); mapped.close(); m = mm.map_network(sys.argv[1], run); run['a'] += 1",
            (2, 1, 1),
        ),
        ("mapped.commit(); run['a'] += 1", (1, 1, 1)),
        ("run['a'] += 1; 1 / 0", None),
        ("run['a'] += 1; signal.signal(15, lambda *_: sys.exit()); signal.raise_signal(15)", None),
    ],
)
def test_a_network_that_is_left_open_at_exit(ending, expected, path):
    subprocess.run([sys.executable, "-c", LEFT_OPEN + ending, path], capture_output=True)
    if expected:
        assert values(mm.load(path)) == expected
    else:
        with pytest.raises(mm.MismatchError, match="recover="):
            mm.load(path)
