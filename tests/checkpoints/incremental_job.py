"""The cases of job.py that save with `incremental`."""

import errno
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import mmstore as mm
from mmstore.checkpoints import ranks
from mmstore.copy.decode import CodedExtent
from mmstore.dcp import Reader
from mmstore.formats.sharded import index, read_index
from tests.checkpoints.tuning import FROZEN, assert_equal, born, rot, tuned
from tests.dcp.states import assert_same, gathered


def adapted(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 2))
    fully_shard(model)
    return {"model": model, "optimizer": torch.optim.Adam(model[1].parameters())}


def trained(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(2, 256)).square().mean().backward()
        state["optimizer"].step()
    return state


def base_of(folder, step, rank):
    return folder / read_index(str(folder / f"step-{step:012}")).files[rank].base


def each_rank_stores_its_frozen_shards_once(folder):
    for compress in (False, True):
        run, state = folder / str(compress), adapted(0)
        for step in (1, 2, 3):
            with mm.Checkpoints(run, keep=2, incremental=True, compress=compress) as checkpoints:
                checkpoints.restore(state := adapted(step - 1))
                checkpoints.save(step, trained(state), wait=step == 2)
        dist.barrier()
        assert born(run) == [1, 1] and checkpoints.steps == [2, 3]
        assert all(file.stat().st_size < 20_000 for file in run.glob("step-*/rank-*"))
        expected = gathered(trained(adapted(0), 3))
        assert_same(gathered(state), expected)
        assert_same(mm.load(run / "step-000000000003")["model"], gathered(state["model"]))


def incremental_shards_are_resharded_and_get_new_bases(folder):
    for compress in (False, True):
        run = folder.with_name(each_rank_stores_its_frozen_shards_once.__name__) / str(compress)
        saved = mm.load(run / "step-000000000003")["model"]
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        columns = {
            "model": {"0.weight": distribute_tensor(torch.zeros(256, 256), mesh, [Shard(1)])}
        }
        dcp.load(columns, storage_reader=Reader(run / "step-000000000003"))
        assert torch.equal(columns["model"]["0.weight"].full_tensor(), saved["0.weight"])
        with mm.Checkpoints(run, keep=1, incremental=True, compress=compress) as checkpoints:
            state = adapted(9)
            assert checkpoints.restore(state) == 3
            assert_same(gathered(state["model"]), saved)
            checkpoints.save(4, trained(state))
            checkpoints.restore(fresh := adapted(8))
        assert born(run) == [4, 4, 4]
        assert_same(gathered(fresh), gathered(state))


def damage_to_the_base_of_one_rank_is_healed_before_pruning(folder):
    state, rank = adapted(0), dist.get_rank()
    with mm.Checkpoints(folder, keep=2, incremental=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, trained(state))
        if rank:
            rot(str(base_of(folder, 2, 1)))
        dist.barrier()
        with pytest.raises(mm.CorruptError, match="every checkpoint is damaged"):
            mm.Checkpoints(folder).restore(state)
        with warnings.catch_warnings(record=True, action="always") as caught:
            checkpoints.save(3, trained(state))
        assert rank or "the steps that need it (1, 2)" in str(caught[0].message)
        assert born(folder) == [1, 1, 3] and len(list(folder.glob("step-*"))) == 3
        dist.barrier()
        checkpoints.save(4, trained(state))
        assert base_of(folder, 4, 0).name.startswith("base-000000000001") and born(folder) == [1, 3]
        fresh = adapted(1)
        assert checkpoints.restore(fresh) == 4
        assert_same(gathered(fresh), gathered(state))


def the_ranks_share_out_the_check_of_older_bases(folder):
    state, rank = adapted(0), dist.get_rank()
    for step in (1, 2):
        with mm.Checkpoints(folder, incremental=step == 2) as checkpoints:
            checkpoints.restore(state)
            checkpoints.save(step, trained(state))
    if rank:
        rot(str(base_of(folder, 2, 1)))
    with mm.Checkpoints(folder, keep=2) as checkpoints, warnings.catch_warnings(action="ignore"):
        checkpoints.restore(state, 1)
        with mock.patch.object(mm.checkpoints.bases, "damage_in", None):  # as rank 0 alone would
            checkpoints.save(3, state)
        assert rank or checkpoints.steps == [1, 3]


def a_failure_on_one_rank_frees_the_bases_of_all(folder):
    failing = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with (
        mm.Checkpoints(folder, incremental=True) as checkpoints,
        mock.patch.object(index, "write_coded", failing if dist.get_rank() else index.write_coded),
        pytest.raises(OSError, match="No space"),
    ):
        checkpoints.save(1, adapted(0))
    dist.barrier()
    assert os.listdir(folder) == []


def replicas_share_a_delta_without_reading_it(folder):
    with mm.Checkpoints(folder, incremental=True) as checkpoints:
        dist.barrier()
        for step in (1, 2):
            with mock.patch.object(
                CodedExtent, "block", None if dist.get_rank() else CodedExtent.block
            ):
                checkpoints.save(step, tuned(step))
        dist.barrier()
        assert_equal(checkpoints.load(), tuned(2))
    assert born(folder) == [1] and len(list(folder.glob("step-*.mms"))) == 2


def ranks_with_values_of_their_own_store_frozen_weights_once(folder):
    def own(step):
        return tuned(step) | {"adapter": tuned(step + 10 * dist.get_rank())["adapter"]}

    for last in (1, 3):
        with mm.Checkpoints(run := folder / str(last), incremental=True) as checkpoints:
            for step in range(1, last + 1):
                # Except at step 2, rank 1 is late, and makes a directory of rank 0's file.
                is_late = step != 2
                dist.barrier()
                if is_late and dist.get_rank():
                    dist.barrier()
                with mock.patch.object(ranks, "_FOR_HIGHER", 0 if is_late else 60):
                    checkpoints.save(step, own(step))
                if is_late and not dist.get_rank():
                    dist.barrier()
        dist.barrier()
        assert born(run) == [1, 1] and not list(run.glob("step-*.mms"))
        assert sum(file.stat().st_size for file in run.glob("base-*")) < 1.2 * FROZEN
        for step in range(1, last + 1):
            found = tuned(0, merges=5)
            assert checkpoints.restore(found, step) == step
            assert_equal(found, own(step))


def frozen_replicas_stay_with_their_rank_whatever_the_loads(folder):
    def own(step):
        return {"queue": torch.ones(1 + (step + dist.get_rank()) % 2)} | tuned(step)

    with mm.Checkpoints(folder, incremental=True) as checkpoints:
        for step in (1, 2, 3):
            dist.barrier()
            checkpoints.save(step, own(step))
        dist.barrier()
        assert_equal(checkpoints.load(), own(3))
    assert born(folder) == [1, 1]
    assert all(file.stat().st_size < 20_000 for file in folder.glob("step-*/rank-*"))


SAVE = [
    each_rank_stores_its_frozen_shards_once,
    damage_to_the_base_of_one_rank_is_healed_before_pruning,
    the_ranks_share_out_the_check_of_older_bases,
    a_failure_on_one_rank_frees_the_bases_of_all,
    replicas_share_a_delta_without_reading_it,
    ranks_with_values_of_their_own_store_frozen_weights_once,
    frozen_replicas_stay_with_their_rank_whatever_the_loads,
]
RESUME = [incremental_shards_are_resharded_and_get_new_bases]
