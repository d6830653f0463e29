"""What each rank of a `torchrun` job does in test_ranks.py: `job.py PHASE DIRECTORY`."""

import contextlib
import copy
import errno
import io
import os
import sys
import threading
import time
import warnings
from pathlib import Path
from random import Random
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import mmstore as mm
from mmstore.checkpoints import Checkpoints, manager, ranks
from mmstore.checkpoints.catalog import ATTRIBUTE
from mmstore.dcp._group import Ranks
from mmstore.system.file import File
from tests.checkpoints import incremental_job
from tests.dcp.states import assert_same, gathered


def new_state(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    fully_shard(model)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.ones(2, 8)).square().mean().backward()
    state["optimizer"].step()
    state["step"] += 1
    return whole(state)


def whole(state):
    return {k: v.full_tensor().tolist() for k, v in state["model"].state_dict().items()}


def sharded_state_is_saved_pruned_and_resumed(folder):
    state, seen = new_state(0), {}
    with mm.Checkpoints(folder, keep=2, best="loss") as checkpoints:
        assert checkpoints.restore(state) is None
        for step, loss in enumerate([0.5, 0.1, 0.4, 0.3, 0.2], 1):
            seen[step] = train(state)
            checkpoints.save(step, state, metrics={"loss": loss}, wait=step == 1)
        seen[6] = train(state)
        assert (checkpoints.steps, checkpoints.best_step) == ([2, 4, 5], 2)
    with mm.Checkpoints(folder) as checkpoints:
        fresh = new_state(1)
        assert checkpoints.restore(fresh) == fresh["step"] == 5
        assert train(fresh) == seen[6]
    if dist.get_rank() == 0:
        mm.save(seen, folder.parent / "expected.mms")


def damage_in_one_rank_sends_all_to_an_older_step(folder):
    state = new_state(0)
    with mm.Checkpoints(folder, keep=2) as checkpoints:
        first = train(state)
        checkpoints.save(1, state)
        train(state)
        checkpoints.save(2, state)
        if dist.get_rank() == 1:
            (file,) = folder.glob("step-*2/rank-00001-*")
            shard = state["model"][0].weight.to_local().detach().numpy().tobytes()
            file.write_bytes(file.read_bytes().replace(shard, bytes(len(shard))))
        dist.barrier()
        with warnings.catch_warnings(record=True, action="always") as caught:
            fresh = new_state(1)
            assert checkpoints.restore(fresh) == 1
        assert whole(fresh) == first
        assert dist.get_rank() or any("step 2 is damaged" in str(w.message) for w in caught)
        with pytest.raises(mm.CorruptError, match="step 2 is damaged"):
            checkpoints.restore(state, 2)
        with pytest.raises(FileNotFoundError, match="Step 9"):
            checkpoints.restore(state, 9)
        with pytest.raises(mm.MismatchError):
            checkpoints.restore({**state, "more": torch.ones(1)})
        checkpoints.save(2, state)
        assert checkpoints.restore(fresh) == 2


def a_failure_on_one_rank_is_raised_on_all(folder):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    state = new_state(0)
    with mm.Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(1, state)
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                patch.setattr(File, "reserve", refuse)
            checkpoints.save(2, state, wait=False)
            with pytest.raises(OSError, match="No space"):
                checkpoints.wait()
        assert checkpoints.restore(state) == 1
        checkpoints.save(3, state)
        assert os.listdir(folder) == ["step-000000000003"]
    with pytest.raises(mm.UnsupportedError, match="not a URL"):
        mm.Checkpoints("memory://run").save(1, state)


def of_replicas_only_the_lowest_rank_writes(folder):
    checkpoints, rank, writes = mm.Checkpoints(folder), dist.get_rank(), []
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager, "save", lambda *a, **k: writes.append(mm.save(*a, **k)))
        for step in (1, 2):
            assert checkpoints.save(step, {"model": model, "step": step}, metrics={"rank": rank})
    assert len(writes) == 2 * (rank == 0) and checkpoints.load()["step"] == 2
    assert sorted(os.listdir(folder)) == ["step-000000000001.mms", "step-000000000002.mms"]
    assert mm.open(folder / os.listdir(folder)[0]).attrs[ATTRIBUTE]["metrics"] == {"rank": 0}


def own_state(rank, step=0):
    """Rank 1 has only what rank 0 has, when there is a rank 2 to differ from them."""
    own = rank if dist.get_world_size() == 2 else rank // 2
    norm = nn.BatchNorm1d(2)
    norm.running_mean += own
    shared = torch.full((3,), float(step))
    return {
        "tied": [shared, shared],
        "norm": norm,
        "expert": torch.full((2,), float(own + step)),
        "position": 1000 * own + step,
    }


def assert_has_own(checkpoints, step):
    found = own_state(9)
    assert checkpoints.restore(found, step) == step
    assert_same(gathered(found), gathered(own := own_state(dist.get_rank(), step)))
    assert_same(checkpoints.load(step), own | {"norm": own["norm"].state_dict()})


def each_rank_gets_its_own_values_however_late_it_comes(folder):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    for wait in (True, False):
        with mm.Checkpoints(run := folder / f"{last + 1}-{wait}", keep=3) as checkpoints:
            for step in (1, 2, 3):
                # At step 2 the ranks come together, and write no single file first.
                is_late = step != 2
                dist.barrier()
                if is_late and rank:
                    dist.barrier()
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(ranks, "_FOR_HIGHER", 0 if is_late else 60)
                    if not is_late:
                        patch.delattr(Checkpoints, "_prepare_file")
                    checkpoints.save(step, state := own_state(rank, step), wait=wait)
                    state["expert"] += 100
                if is_late and not rank:
                    dist.barrier()
                checkpoints.wait()
            dist.barrier()
            assert sorted(os.listdir(run)) == [f"step-{n:012}" for n in (1, 2, 3)]
            for step in (1, 2, 3):
                assert_has_own(checkpoints, step)
            with pytest.warns(RuntimeWarning, match="running_mean"):
                whole = mm.load(run / "step-000000000001")
            assert (whole["position"][0], whole["position"][last]) == (1, 1001)
            assert whole["expert"][last].tolist() == [2, 2] and whole["tied"][0] is whole["tied"][1]


def a_higher_rank_may_come_first(folder):
    rank = dist.get_rank()
    if not rank:
        dist.barrier()
    with mm.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, own_state(rank, 1), metrics={"rank": rank})
        if rank:
            dist.barrier()
        dist.barrier()
        checkpoints.save(2, own_state(rank, 2))
        assert_has_own(checkpoints, 1)
    assert mm.open(folder / "step-000000000001").attrs[ATTRIBUTE]["metrics"] == {"rank": 0}


def one_rank_does_not_replace_the_values_of_others(folder):
    rank = dist.get_rank()
    with mm.Checkpoints(folder, best="loss") as checkpoints:
        dist.barrier()
        checkpoints.save(1, own_state(rank, 1))
        if not rank:
            # Rank 1 has begun, however slow it is. The next save must wait for it to finish.
            assert not checkpoints._replicas._written.absent({1})
            with (
                mock.patch.object(ranks, "_FOR_ABSENT", 0),
                pytest.raises(mm.UnsupportedError, match="rank 1's own"),
            ):
                checkpoints.save(1, own_state(rank, 1), metrics={"loss": 1})
        checkpoints.save(2, norm := own_state(rank)["norm"])
        if not rank:  # only statistics differ
            checkpoints.save(2, norm, metrics={"loss": 2})
        dist.barrier()
        assert_has_own(checkpoints, 1)
        assert checkpoints.best_step == 2


def pruning_takes_no_statistics_of_another_rank(folder):
    state = own_state(dist.get_rank())
    for step in (1, 2, 3):
        with warnings.catch_warnings(action="error"), mm.Checkpoints(folder, keep=2) as checkpoints:
            dist.barrier()
            checkpoints.restore(state, 1 if step > 1 else None)
            dist.barrier()
            checkpoints.save(step, state)
    assert checkpoints.steps == [2, 3]


def rank_0_waits_for_the_others_without_close(folder):
    """It may serve the store, which would end with it."""
    checkpoints, rank = mm.Checkpoints(folder), dist.get_rank()
    dist.barrier()
    with mock.patch.object(ranks, "_FOR_HIGHER", 60):
        if rank:
            dist.barrier()
        checkpoints.save(1, {"position": rank})
        if not rank:
            dist.barrier()
        del checkpoints
    assert os.listdir(folder) == ["step-000000000001"]


def damage_to_the_values_of_one_rank_sends_all_back(folder):
    rank = dist.get_rank()
    with mm.Checkpoints(folder) as checkpoints:
        dist.barrier()
        for step in (1, 2):
            checkpoints.save(step, own_state(rank, step))
        if rank == 1:
            (file,) = folder.glob("step-*2/rank-00001-*")
            expert = torch.full((2,), 3.0).numpy().tobytes()
            file.write_bytes(file.read_bytes().replace(expert, bytes(8)))
        dist.barrier()
        with pytest.warns(RuntimeWarning, match="step 2 is damaged"):
            assert checkpoints.restore(own_state(9)) == 1


def a_forgotten_restore_is_refused_on_all_ranks(folder):
    for name, state in (("plain", {"w": torch.ones(2)}), ("shards", new_state(0))):
        with mm.Checkpoints(folder / name) as checkpoints:
            dist.barrier()
            checkpoints.save(1, state)
        with mm.Checkpoints(folder / name) as checkpoints:
            with pytest.raises(FileExistsError, match="neither written nor seen"):
                checkpoints.save(2, state)
            assert checkpoints.restore(state) == 1
            dist.barrier()  # or a slow rank would restore the step that the other saves next
            assert checkpoints.save(2, state)


def a_rank_with_a_directory_of_its_own_writes(folder):
    checkpoints = mm.Checkpoints(folder / str(dist.get_rank()))
    checkpoints.save(1, {"rank": dist.get_rank()})
    assert checkpoints.load() == {"rank": dist.get_rank()}


def each_rank_keeps_its_generator(folder):
    state = {"w": torch.ones(2), "rng": torch.Generator().manual_seed(dist.get_rank())}
    with mm.Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(state) is None
        dist.barrier()
        checkpoints.save(1, state)
    with mm.Checkpoints(folder) as checkpoints:
        checkpoints.restore(fresh := {"w": torch.zeros(2), "rng": torch.Generator()})
    assert fresh["rng"].initial_seed() == dist.get_rank()


def one_rank_alone_waits_for_no_other(folder):
    with mm.Checkpoints(folder) as checkpoints:
        if dist.get_rank() == 0:
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr(ranks, "_poll")
                for step in (1, 2):
                    checkpoints.save(step, {"w": torch.ones(2)})
        dist.barrier()
        assert checkpoints.restore({"w": torch.zeros(2)}) == 2


def the_generators_of_one_rank_are_not_given_to_others(folder):
    def new(rank):
        own = [torch.Generator().manual_seed(rank), np.random.default_rng(rank), Random(rank)]
        return {"own": own, "common": [torch.Generator().manual_seed(7), np.random.default_rng(7)]}

    def draws(some):
        return [
            g.random() if hasattr(g, "random") else torch.rand(1, generator=g).item() for g in some
        ]

    rank, saved = dist.get_rank(), new(0)
    draws(saved["own"] + saved["common"])
    for name, more in (("plain", {}), ("shards", {"model": new_state(0)["model"]})):
        with pytest.MonkeyPatch.context() as patch, mm.Checkpoints(folder / name) as checkpoints:
            patch.setattr(ranks, "_FOR_HIGHER", 0)
            if rank == 0:
                plain = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
                checkpoints.save(1, saved | dict.fromkeys(more, plain))
            dist.barrier()
            with warnings.catch_warnings(record=True, action="always") as caught:
                assert checkpoints.restore(found := new(rank) | more) == 1
        assert any("rank 1 did not save" in str(w.message) for w in caught) == bool(rank)
        assert draws(found["own"]) == draws(copy.deepcopy(new(1) if rank else saved)["own"])
        assert draws(found["common"]) == draws(copy.deepcopy(saved)["common"])


def no_random_state_of_another_rank_is_given_silently(folder):
    state = {
        "numpy": np.random.RandomState().get_state(),
        "pcg": np.random.default_rng().bit_generator.state,
        "python": Random().getstate(),
        "rng": np.random.default_rng(),
        "torch": torch.get_rng_state(),
        "weights": (3, torch.ones(5056)),
    }
    with mock.patch.object(ranks, "_FOR_HIGHER", 0), mm.Checkpoints(folder) as checkpoints:
        if not (rank := dist.get_rank()):
            checkpoints.save(1, state)
        dist.barrier()
        for read, more in ((checkpoints.load, "'rng', "), (lambda: checkpoints.restore(state), "")):
            with warnings.catch_warnings(record=True, action="always") as caught:
                read()
            named = f"gets the random state 'numpy', 'pcg', 'python', {more}'torch' of"
            assert any(named in str(w.message) for w in caught) == bool(rank)


class Shared(LocalFileSystem):
    """A directory behind a URL, which all ranks can see."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("shared://"))


def a_url_takes_replicas_and_refuses_values_of_their_own(folder):
    fsspec.register_implementation("shared", Shared)
    checkpoints, rank = mm.Checkpoints(f"shared://{folder}"), dist.get_rank()
    dist.barrier()
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoints.save(1, {"rng": torch.Generator(), "norm": own_state(rank)["norm"]})
    assert any("running statistics" in str(w.message) for w in caught) == bool(rank)
    refusal = pytest.raises(mm.UnsupportedError, match="rank 1 has its own 'expert', 'position'")
    with refusal if rank else contextlib.nullcontext():
        checkpoints.save(2, own_state(rank))


def a_rank_that_saves_alone_stands_in_for_the_lowest(folder):
    checkpoints = mm.Checkpoints(folder)
    dist.barrier()
    if dist.get_rank():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranks, "_FOR_ABSENT", 0.05)
            checkpoints.save(1, {})
        checkpoints.save(2, {})
    dist.barrier()
    assert checkpoints.steps == [1, 2]


def a_state_dict_may_be_a_collective(folder):
    class Gathered:
        def state_dict(self):
            dist.all_reduce(total := torch.ones(1))
            return {"total": total}

        def load_state_dict(self, new):
            self.total = new["total"].item()

    with mm.Checkpoints(folder) as checkpoints:
        dist.barrier()
        checkpoints.save(1, state := Gathered())
        dist.all_reduce(torch.tensor([100.0]))
        assert checkpoints.restore(state) == 1 and state.total == 2


def zero_state(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1 / (seed + 1))
    return {"model": model, "optimizer": optimizer}


def zero_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.ones(2, 8)).square().mean().backward()
    state["optimizer"].step()
    return [param.tolist() for param in state["model"].parameters()]


def a_zero_redundancy_optimizer_is_resumed(folder):
    """Step 1 is one file. At step 2 what was gathered is stale, so each rank writes its part."""
    zero_step(state := zero_state(0))
    with pytest.raises(mm.UnsupportedError, match=r"'optimizer'.*consolidate_state_dict"):
        mm.save(state, folder / "never.mms")
    with mm.Checkpoints(folder) as checkpoints:
        dist.barrier()
        state["optimizer"].consolidate_state_dict()
        checkpoints.save(1, state)
        expected = {1: zero_step(state)}
        checkpoints.save(2, state)
        expected[2] = zero_step(state)
        assert sorted(os.listdir(folder)) == ["step-000000000001.mms", "step-000000000002"]
        for step in (1, 2):
            for target in (zero_state(1), state):
                assert checkpoints.restore(target, step) == step
                assert zero_step(target) == expected[step]


def a_stale_consolidation_is_refused(folder):
    """Adam's step count shows it at first sight. SGD has none, and must have been seen before."""
    for kind, options in ((torch.optim.Adam, {}), (torch.optim.SGD, {"momentum": 0.9})):
        state = zero_state(0)
        state["optimizer"] = ZeroRedundancyOptimizer(state["model"].parameters(), kind, **options)
        zero_step(state)
        state["optimizer"].consolidate_state_dict()
        if options and not dist.get_rank():
            mm.save(state, io.BytesIO())
        zero_step(state)
        with pytest.raises(mm.UnsupportedError, match="consolidate_state_dict"):
            mm.save(state, io.BytesIO())
        state["optimizer"].consolidate_state_dict()
        if not dist.get_rank():
            mm.save(state, io.BytesIO())


def a_zero_redundancy_optimizer_is_resharded(folder):
    zero_step(state := zero_state(0))
    with mm.Checkpoints(folder.parent / "a_zero_redundancy_optimizer_is_resumed") as checkpoints:
        for step in (1, 2):
            checkpoints.restore(fresh := zero_state(1), step)
            assert zero_step(fresh) == zero_step(state)


class Pair(nn.Module):
    def __init__(self, seed, order="ab", rows=4):
        super().__init__()
        for name in order:
            torch.manual_seed(seed + ord(name))
            self.register_parameter(name, nn.Parameter(torch.randn(rows if name == "b" else 4, 4)))
        self.register_buffer("c", torch.randn(4, 4))
        self.register_buffer("derived", torch.ones(2), persistent=False)

    def forward(self):
        return self.a.square().sum() + self.b.sum()


def load_hooks_give_what_they_do_in_a_plain_load(folder):
    def swap(_, entries, *__):
        entries["a"], entries["b"] = entries["b"], entries["a"]

    def transpose(_, entries, *__):
        entries["c"] = entries["c"].T.clone().add_(entries["c"].mul_(2))

    def blend(module, entries, *_):
        entries["a"] = entries["a"] + module.a.detach()

    def turn_over(_, entries, *__):
        entries["a"] = entries["a"].T

    def new(seed, hook, wrap):
        model = wrap(Pair(seed))
        if hook is turn_over:
            model.register_state_dict_post_hook(hook)
        model.register_load_state_dict_pre_hook(hook)
        return model

    for hook in (swap, transpose, blend, turn_over):
        expected = new(1, hook, lambda model: model)
        expected.load_state_dict(new(0, hook, lambda model: model).state_dict())
        with mm.Checkpoints(folder / hook.__name__) as checkpoints:
            checkpoints.save(1, new(0, hook, fully_shard))
            checkpoints.restore(found := new(1, hook, fully_shard))
        assert_same(gathered(found), gathered(expected), (hook,))


def sharded_moments_follow_the_names_of_their_parameters(folder):
    def new(order):
        model = fully_shard(Pair(0, order, rows=6))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"]().backward()
        state["optimizer"].step()
        return gathered(state["model"])

    step(state := new("ab"))
    step(used := new("ba"))
    with mm.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state)
        expected = step(state)
        for target in (new("ba"), used):
            checkpoints.restore(target)
            assert_same(step(target), expected)


def a_background_save_outlasts_the_process_group(folder):
    """This ends the job."""
    checkpoints, ended, rank = mm.Checkpoints(folder), threading.Event(), dist.get_rank()
    state = {"model": new_state(0)["model"], "position": torch.tensor([rank])}
    with pytest.MonkeyPatch.context() as patch:
        save = Ranks.save
        patch.setattr(Ranks, "save", lambda *arguments: ended.wait(60) and save(*arguments))
        checkpoints.save(1, state, wait=False)
        dist.destroy_process_group()
        ended.set()
        checkpoints.close()
    assert checkpoints.load()["position"] == {0: 0, 1: 1}


def what_a_killed_job_left_in_the_store_does_no_harm(folder):
    """torchrun may keep its store when it restarts the ranks."""
    state, names = new_state(0), dist.distributed_c10d._world
    count = names.group_count
    with mm.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state)
    names.group_count = count  # as in a new process
    dist.distributed_c10d._get_default_store().append("mmstore/groups/asking", "a-dead-rank ")
    time.sleep(0.1 * dist.get_rank())  # so that some look before others have written
    with mm.Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(state) == 1


def a_failure_before_a_restart_is_not_heard_again(folder):
    with mm.Checkpoints(folder) as checkpoints, pytest.MonkeyPatch.context() as patch:
        dist.barrier()
        patch.setattr(File, "reserve", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        with pytest.raises(OSError, match="No space"):
            checkpoints.save(1, {"w": torch.ones(2)})
    dist.barrier()
    ranks._PROCESS += "new"  # as in a new process
    ranks._calls.clear()
    with mm.Checkpoints(folder) as checkpoints:
        dist.barrier()
        time.sleep(0 if dist.get_rank() else 0.1)
        checkpoints.save(1, own_state(dist.get_rank(), 1))
        dist.barrier()
        assert_has_own(checkpoints, 1)


def another_world_size_resumes(folder):
    expected = mm.load(folder.parent / "expected.mms")
    with mm.Checkpoints(folder.parent / CASES["save"][0].__name__) as checkpoints:
        state = new_state(2)
        assert checkpoints.restore(state) == 5
        assert whole(state) == expected[5]
        assert all(slot["step"] == 5 for slot in state["optimizer"].state.values())
        assert len(state["optimizer"].state) == 4


def own_values_are_refused_on_another_world_size(folder):
    saved = folder.with_name("each_rank_gets_its_own_values_however_late_it_comes")
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(mm.MismatchError, match=r"'expert'.* had its own value"),
    ):
        mm.Checkpoints(saved / "2-True").restore(own_state(0))


def a_single_file_is_resumed_as_shards(folder):
    plain = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    nn.init.ones_(plain[0].weight)
    with mm.Checkpoints(folder) as checkpoints:
        dist.barrier()
        checkpoints.save(1, {"model": plain})
        state = {"model": new_state(0)["model"]}
        assert checkpoints.restore(state) == 1
        assert whole(state)["0.weight"] == plain[0].weight.tolist()
        checkpoints.save(1, state)
        assert os.listdir(folder) == ["step-000000000001"]


CASES = {
    "save": [
        sharded_state_is_saved_pruned_and_resumed,
        damage_in_one_rank_sends_all_to_an_older_step,
        a_failure_on_one_rank_is_raised_on_all,
        of_replicas_only_the_lowest_rank_writes,
        a_rank_with_a_directory_of_its_own_writes,
        each_rank_keeps_its_generator,
        one_rank_alone_waits_for_no_other,
        each_rank_gets_its_own_values_however_late_it_comes,
        a_higher_rank_may_come_first,
        one_rank_does_not_replace_the_values_of_others,
        pruning_takes_no_statistics_of_another_rank,
        rank_0_waits_for_the_others_without_close,
        damage_to_the_values_of_one_rank_sends_all_back,
        a_forgotten_restore_is_refused_on_all_ranks,
        the_generators_of_one_rank_are_not_given_to_others,
        no_random_state_of_another_rank_is_given_silently,
        a_url_takes_replicas_and_refuses_values_of_their_own,
        a_rank_that_saves_alone_stands_in_for_the_lowest,
        a_state_dict_may_be_a_collective,
        a_zero_redundancy_optimizer_is_resumed,
        a_stale_consolidation_is_refused,
        load_hooks_give_what_they_do_in_a_plain_load,
        sharded_moments_follow_the_names_of_their_parameters,
        *incremental_job.SAVE,
        a_background_save_outlasts_the_process_group,
    ],
    "resume": [
        another_world_size_resumes,
        *incremental_job.RESUME,
        own_values_are_refused_on_another_world_size,
        each_rank_gets_its_own_values_however_late_it_comes,
        a_zero_redundancy_optimizer_is_resharded,
        a_single_file_is_resumed_as_shards,
        what_a_killed_job_left_in_the_store_does_no_harm,
        a_failure_before_a_restart_is_not_heard_again,
    ],
}

if __name__ == "__main__":
    ranks._FOR_ABSENT = 300  # a rank may be slow; a case in which one never comes lowers this
    dist.init_process_group("gloo")
    for case in CASES[sys.argv[1]]:
        dist.barrier()
        case(Path(sys.argv[2]) / case.__name__)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
