"""Large tables and frozen tensors: not copied at each step, and never resumed as a mix."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from mmstore.native.shadow import Shadow
from tests.training.kills import digest
from tests.training.test_recovery import killed, resumed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROWS = 20_000  # 10 MB, which is past what each commit reads anyway


def new_run(kind=torch.optim.SGD, device="cpu", rows=ROWS, **options):
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Embedding(rows, 128, sparse=True)
    return {"model": model, "optimizer": kind(model.parameters(), 0.1, **options), "step": 0}


def step(run, count=10):
    generator = torch.Generator().manual_seed(run["step"])
    rows = torch.randint(run["model"].num_embeddings, (count,), generator=generator)
    run["optimizer"].zero_grad()
    (run["model"](rows) - 1).square().sum().backward()
    run["optimizer"].step()
    run["step"] += 1


def train(mapped, run, steps):
    for _ in range(steps):
        step(run)
        mapped.commit()


def with_frozen():
    run = new_run(rows=50)
    run["model"].frozen = nn.Parameter(torch.zeros(ROWS, 128), requires_grad=False)
    run["optimizer"].add_param_group({"params": [run["model"].frozen]})
    return run


@pytest.fixture
def hashed(monkeypatch):
    """The number of bytes that each call has read in full."""
    real, sizes = Shadow._hash, []

    def spy(self, extents, *rest):
        sizes.append(sum(tracked.live.size for tracked in extents))
        return real(self, extents, *rest)

    monkeypatch.setattr(Shadow, "_hash", spy)
    return sizes


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_a_commit_reads_only_the_rows_of_its_steps(kind, path, hashed):
    heap = new_run(kind)
    with mm.map_network(path, run := new_run(kind)) as mapped:
        for _ in range(2):
            train(mapped, run, 2)
            hashed.clear()
            step(run), train(mapped, run, 1)
            assert sum(hashed) < 1000
            expected = digest(run)
            step(run)
            assert digest(mm.load(killed(path))) == expected
            mapped.flush()
            assert digest(mm.load(killed(path))) == digest(run)
            if run["step"] == 5:  # past the commit that reads everything
                train(mapped, run, 2)
    for _ in range(run["step"]):
        step(heap)
    assert digest(mm.load(path)) == digest(heap)


def test_momentum_moves_rows_that_the_gradient_lacks(path):
    with mm.map_network(path, run := new_run(momentum=0.9)) as mapped:
        train(mapped, run, 4)
        expected = digest(run["model"])
        step(run)
        assert digest(mm.load(killed(path))["model"]) == expected


def test_a_frozen_tensor_has_one_copy_and_is_not_read(path, hashed):
    with mm.map_network(path, run := with_frozen()) as mapped:
        train(mapped, run, 2)
        hashed.clear()
        train(mapped, run, 3)
        assert sum(hashed) < 100_000 and path.stat().st_size < 2.1 * ROWS * 512
        run["model"].frozen.requires_grad_()
        expected = digest(run)
        run["model"].frozen.grad = torch.ones(ROWS, 128)
        run["optimizer"].step()
        assert digest(mm.load(killed(path))) == expected
        mapped.commit()
        assert digest(mm.load(killed(path))) == digest(run)


def target(run):
    return getattr(run["model"], "frozen", run["model"].weight)


@pytest.mark.parametrize("new", [new_run, with_frozen])
@pytest.mark.parametrize(
    "change", [lambda t: t.data.add_(1), lambda t: t.detach()[77].add_(1)], ids=["dense", "counted"]
)
def test_a_change_outside_a_step_is_noticed(new, change, path):
    with mm.map_network(path, run := new()) as mapped:
        train(mapped, run, 3)
        change(target(run))
        train(mapped, run, 1)
        expected = digest(run)
        step(run)
        assert digest(mm.load(killed(path))) == expected


@pytest.mark.parametrize("new", [new_run, with_frozen])
def test_a_change_that_no_commit_saw_is_never_resumed_from(new, path):
    with mm.map_network(path, run := new()) as mapped:
        train(mapped, run, 2)
        mapped.flush()
        flushed = digest(run)
        target(run).data[77, 5] += 1
        train(mapped, run, 2)
        run["optimizer"].zero_grad()
        run["model"](torch.tensor([77 % run["model"].num_embeddings])).sum().backward()
        run["optimizer"].step()  # which must not pass for the cause of the difference
        with pytest.raises(mm.MismatchError, match=r"has changed outside.*recover="):
            resumed(killed(path), new())
        assert digest(resumed(killed(path), new(), recover="commit")) == flushed
        target(run).data[99, 5] += 1
        train(mapped, run, 4)  # one of which reads everything
        assert digest(mm.load(killed(path))) == digest(run)


@pytest.mark.linux
def test_after_a_power_cut_a_row_may_be_newer_than_its_announcement(path, monkeypatch):
    with mm.map_network(path, run := new_run()) as mapped:
        train(mapped, run, 2)
        mapped.flush()
        flushed = digest(run)
        train(mapped, run, 1)
        with monkeypatch.context() as patch:
            patch.setattr("mmstore.system.file.File.write", lambda *_: None)
            step(run)
        monkeypatch.setattr("mmstore.native.journal.boot_id", lambda: "another")
        assert digest(resumed(killed(path), new_run())) == flushed


def with_a_closure(run):
    def closure():
        run["optimizer"].zero_grad()
        run["model"](torch.tensor([next(rows)])).sum().backward()

    rows = iter([97 * run["step"]])
    run["optimizer"].step(closure)
    run["step"] += 1


def sparse_then_dense(run):
    step(run)
    run["model"].weight.grad = torch.ones(ROWS, 128)
    run["optimizer"].step()


@pytest.mark.parametrize("change", [with_a_closure, sparse_then_dense])
def test_a_step_whose_rows_are_not_known_is_resumed_from(change, path):
    with mm.map_network(path, run := new_run()) as mapped:
        train(mapped, run, 3)
        for _ in range(2):
            expected = digest(run)
            change(run)
            assert digest(mm.load(killed(path))) == expected
            mapped.commit()


def test_an_average_of_a_few_rows_is_seen_from_the_first_step(path):
    with mm.map_network(path, run := with_frozen()) as mapped:
        mapped.commit(), mapped.flush()
        for _ in range(4):
            target(run).data[77, 5] += 1
            train(mapped, run, 1)
            assert digest(mm.load(killed(path))) == digest(run)


def test_state_that_does_not_start_as_zero_is_in_the_first_instant(path):
    def new(device):
        return new_run(torch.optim.Adagrad, device, 9, initial_accumulator_value=0.5)

    mm.save({"model": (heap := new("cpu"))["model"]}, path)
    with mm.map_network(path, new("meta")):
        assert digest(mm.load(killed(path))) == digest(heap)


def test_an_average_that_is_updated_now_and_then_stops_being_trusted(path):
    with mm.map_network(path, run := with_frozen()) as mapped:
        for _ in range(2):
            target(run).data.add_(1)
            train(mapped, run, 3)
        expected = digest(run)
        target(run).data[: ROWS // 2].add_(1)
        assert digest(mm.load(killed(path))) == expected


def test_many_steps_between_commits_outgrow_the_slot(path, monkeypatch):
    monkeypatch.setattr("mmstore.native.shadow._ANNOUNCEMENTS", 0)
    with mm.map_network(path, run := new_run()) as mapped:
        train(mapped, run, 2)
        expected = digest(run)
        for _ in range(5):
            step(run, 2000)
        assert digest(mm.load(killed(path))) == expected


def anonymous():
    """Return the bytes of the heap that are in memory, which only Linux tells."""
    if sys.platform != "linux":
        return 0
    line = Path("/proc/self/status").read_text().split("RssAnon:")[1]
    return int(line.split()[0]) << 10


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.SparseAdam, {}), (torch.optim.Adagrad, {"initial_accumulator_value": 0.5})],
)
def test_a_meta_table_starts_and_resumes_off_the_heap(kind, options, path):
    rows, heap = 5 * ROWS, new_run(kind, rows=5 * ROWS, **options)
    heap["model"].weight.data.zero_()
    for _ in range(4):
        step(heap)
    before = anonymous()
    for is_second in (False, True):
        run = new_run(kind, "meta", rows, **options)
        with mm.map_network(path, run) as mapped:
            assert mapped.resumed == is_second
            train(mapped, run, 2)
            mapped.close(copy=False)
        assert anonymous() - before < rows * 512 / 2
    assert digest(run) == digest(mm.load(path)) == digest(heap)
    step(run)
    assert digest(mm.load(path)) == digest(heap)


def test_arrays_stay_writable_on_private_mappings(path):
    mm.map_network(path, run := {"w": np.ones(3)}).close(copy=False)
    run["w"] += 1
    assert run["w"][0] == 2 and mm.load(path)["w"][0] == 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_run_has_not_resumed_if_it_died_while_setting_its_weights(device, path):
    def has_resumed(file):
        with mm.map_network(file, new_run(device=device, rows=9)) as again:
            if not again.resumed and file.name == "killed.mms":  # and it dies once more
                assert not has_resumed(Path(shutil.copy(file, path.with_name("again.mms"))))
            return again.resumed

    with mm.map_network(path, run := new_run(device=device, rows=9)):
        assert not has_resumed(killed(path))
        run["model"].reset_parameters()
        assert not has_resumed(killed(path))
        expected = digest(run)
        step(run)
        assert digest(mm.load(killed(path))) == expected and has_resumed(killed(path))
    assert has_resumed(path)


def test_a_dense_write_does_not_hide_an_earlier_one_that_no_commit_saw(path):
    with mm.map_network(path, run := with_frozen()) as mapped:
        train(mapped, run, 2)
        target(run).data[77, 5] += 1
        train(mapped, run, 1)
        target(run).data.add_(1)
        with pytest.raises(mm.MismatchError, match="recover="):
            resumed(killed(path), with_frozen())


def test_a_flush_before_the_first_update_of_an_average_leaves_no_doubt(path):
    with mm.map_network(path, run := with_frozen()) as mapped:
        train(mapped, run, 3)
        mapped.flush()
        expected = digest(run)
        target(run).data[: ROWS // 3].add_(1)
        assert digest(resumed(killed(path), with_frozen())) == expected


def test_meta_tensors_that_zeros_would_get_wrong_are_refused(path):
    with torch.device("meta"):
        derived, viewed = nn.Linear(2, 2), nn.Linear(2, 2)
        derived.register_buffer("angles", torch.arange(2), persistent=False)
        viewed.other = nn.Parameter(viewed.weight.T)
    for model, cause in ((derived, "no state dict"), (viewed, "view of another")):
        with pytest.raises(mm.UnsupportedError, match=cause):
            mm.map_network(path, model)
    assert not path.exists()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_a_fresh_optimizer_joins_a_file(kind, device, path):
    mm.save({"model": (heap := new_run(kind, rows=99))["model"]}, path)
    step(heap)
    if heap["optimizer"].state:
        with pytest.raises(mm.MismatchError, match="'optimizer'"):
            mm.map_network(path, heap)
    with pytest.raises(mm.MismatchError, match="'more'"):
        mm.map_network(path, new_run(kind, rows=99) | {"more": np.ones(2)})
    with mm.map_network(path, run := new_run(kind, device, 99)):
        step(run)
    assert digest(mm.load(path)) == digest(heap)


def written():
    return int(Path("/proc/self/io").read_text().split("write_bytes:")[1].split()[0])


@pytest.mark.linux
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_sparse_steps_dirty_their_own_pages(device, path):
    if device == "meta":
        mm.save({"model": new_run(rows=5 * ROWS)["model"]}, path)
    with mm.map_network(path, run := new_run(device=device, rows=5 * ROWS)) as mapped:
        train(mapped, run, 2)
        mapped.flush()
        os.sync()
        before = written()
        step(run, 100)
        mapped.commit()
        # A page of each row in the table and in its shadow, and a slot.
        assert written() - before < 3 * 100 * 4096
