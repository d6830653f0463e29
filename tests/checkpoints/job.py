"""What each rank of a `torchrun` job does in test_ranks.py: `job.py PHASE DIRECTORY`."""

import errno
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import mmstore as mm
from mmstore.checkpoints import manager, ranks
from mmstore.dcp._states import Ranks
from mmstore.memory.files import File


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
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager, "save", lambda *a, **k: writes.append(mm.save(*a, **k)))
        checkpoints.save(1, {"rank": rank})
    dist.barrier()
    assert len(writes) == (rank == 0) and checkpoints.load() == {"rank": 0}


def a_rank_with_a_directory_of_its_own_writes(folder):
    checkpoints = mm.Checkpoints(folder / str(dist.get_rank()))
    checkpoints.save(1, {"rank": dist.get_rank()})
    assert checkpoints.load() == {"rank": dist.get_rank()}


def each_rank_keeps_its_generator(folder):
    state = {"w": torch.ones(2), "rng": torch.Generator().manual_seed(dist.get_rank())}
    with mm.Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(state) is None
        checkpoints.save(1, state)
    with mm.Checkpoints(folder) as checkpoints:
        checkpoints.restore(fresh := {"w": torch.zeros(2), "rng": torch.Generator()})
    assert fresh["rng"].initial_seed() == dist.get_rank()


def one_rank_alone_waits_for_no_other(folder):
    if dist.get_rank() == 0:
        with mm.Checkpoints(folder) as checkpoints, pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranks, "_FOR_HIGHER", 0.1)
            state = {"rng": torch.Generator()}
            assert checkpoints.restore(state) is None
            checkpoints.save(1, {"w": torch.ones(2)}, wait=False)
            with pytest.warns(RuntimeWarning, match="not every rank came to save step 2"):
                checkpoints.save(2, state)
            with warnings.catch_warnings(action="error"):
                checkpoints.save(3, state)
            assert checkpoints.restore(state) == 3


def generators_are_kept_whenever_all_ranks_come(folder):
    rank = dist.get_rank()
    state = {"rng": torch.Generator().manual_seed(rank)}

    def save_on_rank_0(step):
        if rank == 0:
            with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="came"):
                patch.setattr(ranks, "_FOR_HIGHER", 0.1)
                checkpoints.save(step, state)
        dist.barrier()

    with mm.Checkpoints(folder) as checkpoints:
        dist.barrier()
        save_on_rank_0(1)
        if rank:  # too late
            checkpoints.save(1, state)
        dist.barrier()
        checkpoints.save(2, state)
        checkpoints.save(3, state)
        save_on_rank_0(3)
        found = [checkpoints.load(step)["rng"] for step in (1, 2, 3)]
    assert [g.initial_seed() for g in (found[0], *found[1].values(), found[2])] == [0, 0, 1, 0]


def generators_do_not_stop_a_save_to_a_url(_):
    checkpoints = mm.Checkpoints("memory://generators")
    dist.barrier()
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoints.save(1, {"rng": torch.Generator()})
    assert checkpoints.steps == ([] if dist.get_rank() else [1])
    assert any("only one rank's" in str(w.message) for w in caught) == bool(dist.get_rank())


def a_save_that_nobody_writes_is_not_silent(folder):
    checkpoints = mm.Checkpoints(folder)
    dist.barrier()
    with pytest.warns(RuntimeWarning, match="what rank 1 saves is not written"):
        if dist.get_rank():
            checkpoints.save(1, {})
            checkpoints.save(2, {})
        dist.barrier()
        checkpoints.close()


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
    """Step 1 is one file. Step 2 has generators, so each rank writes its own part."""
    state, own = zero_state(0), {"rng": torch.Generator().manual_seed(dist.get_rank())}
    zero_step(state)
    with pytest.raises(mm.UnsupportedError, match=r"'optimizer'.*consolidate_state_dict"):
        mm.save(state, folder / "never.mms")
    with mm.Checkpoints(folder) as checkpoints:
        state["optimizer"].consolidate_state_dict()
        checkpoints.save(1, state)
        checkpoints.save(2, state | own)
        expected = zero_step(state)
        for step, more in ((1, {}), (2, own)):
            for target in (zero_state(1), state):
                assert checkpoints.restore(target | more, step) == step
                assert zero_step(target) == expected


def a_zero_redundancy_optimizer_is_resharded(folder):
    zero_step(state := zero_state(0))
    expected = zero_step(state)
    with mm.Checkpoints(folder.parent / "a_zero_redundancy_optimizer_is_resumed") as checkpoints:
        for step in (1, 2):
            checkpoints.restore(fresh := zero_state(1), step)
            assert zero_step(fresh) == expected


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
    dist.group.WORLD.get_group_store().append("mmstore/groups/asking", "a-dead-rank ")
    time.sleep(0.1 * dist.get_rank())  # so that some look before others have written
    with mm.Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(state) == 1


def another_world_size_resumes(folder):
    expected = mm.load(folder.parent / "expected.mms")
    with mm.Checkpoints(folder.parent / CASES["save"][0].__name__) as checkpoints:
        state = new_state(2)
        assert checkpoints.restore(state) == 5
        assert whole(state) == expected[5]
        assert all(slot["step"] == 5 for slot in state["optimizer"].state.values())
        assert len(state["optimizer"].state) == 4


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
        generators_are_kept_whenever_all_ranks_come,
        generators_do_not_stop_a_save_to_a_url,
        a_save_that_nobody_writes_is_not_silent,
        a_state_dict_may_be_a_collective,
        a_zero_redundancy_optimizer_is_resumed,
        a_background_save_outlasts_the_process_group,
    ],
    "resume": [
        another_world_size_resumes,
        a_zero_redundancy_optimizer_is_resharded,
        a_single_file_is_resumed_as_shards,
        what_a_killed_job_left_in_the_store_does_no_harm,
    ],
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in CASES[sys.argv[1]]:
        dist.barrier()
        case(Path(sys.argv[2]) / case.__name__)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
