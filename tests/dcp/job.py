"""What each rank runs under torchrun: `python -m tests.dcp.job FOLDER CHECK...`.

A launch costs seconds, so it runs many checks, and each leaves a file when it has passed.
"""

import datetime
import errno
import os
import shutil
import signal
import sys
import threading
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mmstore as mm
from mmstore.checkpoints.staging import Staging
from mmstore.dcp import LoadPlanner, Reader, SavePlanner, Writer
from mmstore.dcp._group import Ranks
from mmstore.dcp._tensors import own_part
from mmstore.system.file import File
from tests.dcp.states import (
    assert_same,
    blank_values,
    flip,
    gathered,
    train,
    training_state,
    values,
    whole_tensors,
)


class Job:
    def __init__(self, folder):
        self.folder, self.rank, self.size = folder, dist.get_rank(), dist.get_world_size()
        self.line = init_device_mesh("cpu", (self.size,))
        shape = (2, 2) if self.size == 4 else (1, self.size)
        self.grid = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
        self.ranks = Ranks()

    def spread(self, tensors, *, crosswise=False):
        rows, columns = (Shard(1), Shard(0)) if crosswise else (Shard(0), Shard(1))
        places = {
            "rows": (self.line, [rows]),
            "columns": (self.line, [columns]),
            "grid": (self.grid, [rows, columns]),
            "hybrid": (self.grid, [Replicate(), rows]),
            "everywhere": (self.line, [Replicate()]),
            "scalar": (self.line, [Replicate()]),
        }
        return {
            name: distribute_tensor(
                tensor, *places.get(name, (self.line, [Shard(0)])), src_data_rank=None
            )
            for name, tensor in tensors.items()
        }

    def blank(self, **options):
        return self.spread({n: torch.zeros_like(t) for n, t in whole_tensors().items()}, **options)

    def fsdp(self, seed):
        def wrap(model):
            fully_shard(model.block, mesh=self.line)
            return fully_shard(model, mesh=self.line)

        return training_state(seed, wrap)

    def save(self, state, name):
        dcp.save(state, storage_writer=Writer(self.folder / name), planner=SavePlanner())

    def load(self, state, name):
        dcp.load(state, storage_reader=Reader(self.folder / name), planner=LoadPlanner())
        return state

    def once(self, call):
        """Call on the first rank, while the others wait."""
        dist.barrier()
        if not self.rank:
            call()
        dist.barrier()

    def save_tensors(self):
        self.save({"tensors": self.spread(whole_tensors()), **values()}, "tensors")

    def load_tensors(self):
        for crosswise in (False, True):
            state = {"tensors": self.blank(crosswise=crosswise), **blank_values()}
            found = gathered(self.load(state, "tensors"))
            assert_same(found, {"tensors": whole_tensors(), **values()})

    def give_meta_tensors_memory(self):
        state = {"tensors": self.spread({"rows": torch.empty(10, 6, device="meta")})}
        with pytest.raises(mm.UnsupportedError, match="to_empty"):
            self.ranks.restore(self.folder / "tensors", state)
        found = gathered(self.load(state, "tensors"))
        assert_same(found, {"tensors": {"rows": whole_tensors()["rows"]}})

    def save_with_the_default_planner(self):
        state = {"tensors": self.spread(whole_tensors()), "sub": {3: (1, 2)}, "own": self.rank}
        with mock.patch("torch.save", side_effect=AssertionError):
            dcp.save(state, storage_writer=Writer(self.folder / "default"))

    def load_with_the_default_planner(self):
        state = {"tensors": self.blank(), "sub": {3: None}}
        with mock.patch("torch.load", side_effect=AssertionError):
            dcp.load(state, storage_reader=Reader(self.folder / "default"))
        assert_same(gathered(state), {"tensors": whole_tensors(), "sub": {3: (1, 2)}})

    def save_in_the_background(self):
        state = {"tensors": self.spread(whole_tensors())}
        path = self.folder / "async"
        future = dcp.async_save(state, storage_writer=Writer(path), planner=SavePlanner())
        state["tensors"]["large"].zero_()
        future.result()
        assert_same(mm.load(path), {"tensors": whole_tensors()})

    def read_only_the_blocks_needed(self):
        state, counts, read = {"tensors": {"large": self.blank()["large"]}}, [], File.read_into

        def counted(file, out, offset):
            counts.append(len(out))
            read(file, out, offset)

        with mock.patch.object(File, "read_into", counted):
            self.load(state, "tensors")
        needed = state["tensors"]["large"].to_local().nbytes
        slack = (0 if 4 % self.size == 0 else 8 << 20) + (128 << 10)
        assert needed <= sum(counts) <= needed + slack

    def keep_the_values_of_each_rank(self):
        def own(rank):
            random = torch.Generator().manual_seed(rank).get_state()
            return {"position": 100 * rank, "random": random, "seen": torch.ones(rank + 1)}

        self.save({"rows": self.spread(whole_tensors())["rows"], **own(self.rank)}, "own")
        state = {"position": -1, "random": own(9)["random"], "seen": torch.zeros(self.rank + 1)}
        assert_same(self.load(state, "own"), own(self.rank))

    def refuse_the_values_of_other_ranks(self):
        for key, value in (("position", -1), ("random", torch.get_rng_state())):
            state = {"rows": self.blank()["rows"], key: value}
            with pytest.raises(dcp.CheckpointException, match=f"'{key}' had its own.*the 4 ranks"):
                self.load(state, "own")
            assert not state["rows"].full_tensor().any()
        state = self.load({"rows": self.blank()["rows"]}, "own")
        assert_same(gathered(state), {"rows": whole_tensors()["rows"]})

    def keep_the_tensors_of_each_team(self):
        """Pipeline stages use one key for different tensors, and data replicas for the same."""
        stage, mesh = self.rank // 2, self.grid["inner"]

        def state(scale):
            def spread(tensor):
                return distribute_tensor(tensor * scale, mesh, [Shard(0)], src_data_rank=None)

            return {
                "own": spread(torch.arange(5.0 + stage)),
                "same": spread(torch.arange(4.0)),
                f"layer{stage}": spread(torch.ones(3) + stage),
            }

        path = self.folder / "teams"
        self.ranks.save(state(1), path)
        assert_same(gathered(self.ranks.restore(path, state(0))), gathered(state(1)))
        assert_same(gathered(self.load(state(0), "teams")), gathered(state(1)))
        whole = mm.load(path)
        assert [len(tensor) for tensor in whole["own"].values()] == [5, 5, 6, 6]
        assert whole["same"].tolist() == [0, 1, 2, 3] and whole["layer1"].tolist() == [2, 2, 2]

    def resume_bit_for_bit(self):
        state = {**self.fsdp(0), "rng": torch.Generator().manual_seed(self.rank)}
        assert own_part(state) == own_part({"optimizer": state["optimizer"]}) == "shards"
        assert own_part({"rng": state["rng"]}) == "generators" and not own_part(training_state(0))
        for _ in range(2):
            train(state, state["rng"])
        saved = gathered({key: state[key] for key in ("model", "optimizer", "scheduler", "step")})
        self.once(lambda: torch.save(saved, self.folder / "fsdp.pt"))
        staged = self.ranks.stage(state, Staging().stage)
        arguments = staged, self.folder / "fsdp", {"loss": 0.5}
        (thread := threading.Thread(target=self.ranks.save, args=arguments)).start()
        for _ in range(2):
            train(state, state["rng"])
        thread.join()
        expected = gathered({**state, "rng": state["rng"].get_state()})
        fresh = {**self.fsdp(1), "rng": torch.Generator()}
        for target in (fresh, state):  # one whose optimizer has no state yet, and one that has
            self.ranks.restore(self.folder / "fsdp", target)
            assert target["model"].calls == target["step"] == 2
            for _ in range(2):
                train(target, target["rng"])
            assert_same(gathered({**target, "rng": target["rng"].get_state()}), expected)

    def save_other_kinds_of_sharding(self):
        """FSDP over tensor parallelism interleaves its placements, and ShardedTensor is older."""

        def build(seed):
            torch.manual_seed(seed)
            return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 6))

        def state(seed):
            styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            model = parallelize_module(build(seed), self.grid["inner"], styles)
            rows = torch.arange(8.0).reshape(4, 2)[self.rank, None] * (seed == 0)
            shards = [sharded_tensor.Shard.from_tensor_and_offsets(rows, [self.rank, 0], self.rank)]
            old = sharded_tensor.init_from_local_shards(shards, 4, 2)
            return {"model": fully_shard(model, mesh=self.grid["outer"]), "old": old}

        path, expected = self.folder / "kinds", gathered(build(0))
        for save in (lambda: self.ranks.save(state(0), path), lambda: self.save(state(0), "kinds")):
            save()
            whole = {"model": expected, "old": torch.arange(8.0).reshape(4, 2)}
            assert_same(gathered(mm.load(path)), whole)
            for found in (self.ranks.restore(path, state(1)), self.load(state(1), "kinds")):
                assert_same(gathered(found["model"]), expected)
                assert_same(found["old"].local_tensor(), whole["old"][self.rank, None])

    def resume_other_optimizers(self):
        """Their state has other shapes than the parameters, and a plain object beside it."""
        for kind in (torch.optim.NAdam, torch.optim.SGD, Factored):
            state, fresh = self.fsdp(0), self.fsdp(1)
            for each in (state, fresh):
                options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
                each["optimizer"] = kind(each["model"].parameters(), lr=0.1, **options)
                each["scheduler"] = torch.optim.lr_scheduler.StepLR(each["optimizer"], 1)
                each["meter"] = types.SimpleNamespace(total=torch.zeros(2))
            state["meter"].total += 3
            train(state, torch.Generator())
            self.ranks.save(state, self.folder / "other")
            self.ranks.restore(self.folder / "other", fresh)
            for each in (state, fresh):
                train(each, torch.Generator())
                assert each.pop("meter").total.tolist() == [3, 3]
            assert_same(gathered(fresh), gathered(state))

    def reshard_a_training_state(self):
        state = {**self.fsdp(1), "rng": torch.Generator()}
        before = gathered(state["model"])
        with pytest.raises(mm.MismatchError, match="'rng' had its own value on each rank"):
            self.ranks.restore(self.folder / "fsdp", state)
        assert_same(gathered(state["model"]), before)
        del state["rng"]
        with pytest.warns(RuntimeWarning, match=r"running_mean.*first rank's"):
            self.ranks.restore(self.folder / "fsdp", state)
        assert_same(gathered(state), torch.load(self.folder / "fsdp.pt", weights_only=False))
        for param, moments in state["optimizer"].state.items():
            assert moments["exp_avg"].placements == param.placements
            assert not isinstance(moments["step"], DTensor)
        train(state, torch.Generator())

    def shard_a_single_file(self):
        plain = training_state(2)
        train(plain, torch.Generator())
        self.once(lambda: mm.save(plain, self.folder / "plain.mms"))
        state = self.ranks.restore(self.folder / "plain.mms", self.fsdp(3))
        assert_same(gathered(state), gathered(plain))
        train(state, torch.Generator())

    def save_a_stateful_wrapper(self):
        train(state := self.fsdp(0), torch.Generator())
        self.save({"app": App(state)}, "app")
        self.ranks.save({"app": App(state)}, self.folder / "app-state")
        expected = gathered(App(state))
        self.once(lambda: torch.save(expected, self.folder / "app.pt"))
        fresh = self.fsdp(1)
        self.save({"optimizer": state["optimizer"]}, "optimizer")
        with pytest.raises(dcp.CheckpointException, match="'optimizer/state' is empty"):
            self.load({"optimizer": fresh["optimizer"]}, "optimizer")

    def load_a_stateful_wrapper(self):
        expected = torch.load(self.folder / "app.pt")
        for name in ("app", "app-state"):  # either way of saving suits either way of loading
            assert_same(gathered(self.load({"app": App(self.fsdp(1))}, name)["app"]), expected)
            state = self.ranks.restore(self.folder / name, {"app": App(self.fsdp(1))})
            assert_same(gathered(state["app"]), expected)

    def refuse_damage_on_every_rank(self):
        def damage():
            shutil.copytree(self.folder / "tensors", self.folder / "damaged", dirs_exist_ok=True)
            (last,) = (self.folder / "damaged").glob("rank-00003-*")
            flip(last, last.stat().st_size - (64 << 10))  # rows that only the last rank reads

        self.once(damage)
        state = {"tensors": self.blank(), **blank_values()}
        with pytest.raises(mm.CorruptError, match=r"rank-00003.*'tensors/large'"):
            self.ranks.restore(self.folder / "damaged", state)
        assert state["step"] == 0 and not any(t.to_local().any() for t in state["tensors"].values())
        with pytest.raises(dcp.CheckpointException, match=r"CorruptError.*'tensors/large'"):
            self.load(state, "damaged")

    def fail_together_and_keep_the_old_checkpoint(self):
        path, last = self.folder / "kept", self.rank == self.size - 1
        self.ranks.save({"step": 1}, path)
        names = sorted(os.listdir(path))
        full = OSError(errno.ENOSPC, "No space left on device")
        with (
            mock.patch.object(File, "reserve", side_effect=full if last else None),
            pytest.raises(OSError, match="No space"),
        ):
            self.ranks.save({"step": 2}, path)
        with pytest.raises(mm.UnsupportedError, match="'step'"):
            state = {"step": threading.Lock() if last else 2}
            self.ranks.save(self.ranks.stage(state, Staging().stage), path)
        with pytest.raises(mm.MismatchError, match="do not make up 'rows'"):
            self.ranks.save({} if last else {"rows": self.blank()["rows"]}, path)
        with pytest.raises(mm.UnsupportedError, match=r"'sum'.*partial"):
            self.ranks.save(
                {"sum": DTensor.from_local(torch.ones(2), self.line, [Partial()])}, path
            )
        with pytest.raises(mm.UnsupportedError, match=r"'rows'.*mmstore\.Checkpoints"):
            mm.save({"rows": self.blank()["rows"]}, self.folder / "never.mms")
        with pytest.raises(mm.MismatchError, match="cannot see rank-00001"):
            self.ranks.save({"step": 2}, self.folder / f"local-{self.rank}")
        dist.barrier()
        assert sorted(os.listdir(path)) == names and mm.load(path) == {"step": 1}

    def resume_through_checkpoints(self):
        state, fresh = self.fsdp(0), self.fsdp(1)
        with mm.Checkpoints(self.folder / "run", keep=1) as checkpoints:
            for step in (1, 2):
                train(state, torch.Generator())
                checkpoints.save(step, state, wait=False)
            assert checkpoints.restore(fresh) == 2
        assert_same(gathered(fresh), gathered(state))

    def die_in_a_first_save(self):
        self.die_in_saving("first")

    def die_in_overwriting(self):
        self.once(lambda: shutil.copytree(self.folder / "tensors", self.folder / "overwritten"))
        self.die_in_saving("overwritten")

    def die_in_saving(self, name):
        """The last rank is killed with its file half written, once the others' are complete."""
        write, state = File.write, {"tensors": self.blank()}
        group = dist.new_group()

        def dying(file, data, offset):
            write(file, data, offset)
            dist.barrier(group)
            os.kill(os.getpid(), signal.SIGKILL)

        def finishing(writer, *arguments):
            result = write_data(writer, *arguments)
            dist.barrier(group)
            return result

        if self.rank == self.size - 1:
            File.write = dying
        else:
            write_data, Writer.write_data = Writer.write_data, finishing
        self.save(state, name)


class Factored(torch.optim.Optimizer):
    """Keeps one number for each row of a parameter, as Adafactor does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            rows = param.grad.square().sum(1, True) if param.ndim == 2 else param.grad.square()
            self.state[param]["rows"] = rows = rows + self.state[param].get("rows", 1)
            param -= self.defaults["lr"] * param.grad / rows


class App:
    """The wrapper that users of DCP write around a model and its optimizer."""

    def __init__(self, state):
        self.parts = state["model"], state["optimizer"]

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, new):
        set_state_dict(
            *self.parts, model_state_dict=new["model"], optim_state_dict=new["optimizer"]
        )


def main(folder, *checks):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    job = Job(Path(folder))
    for check in checks:
        getattr(job, check)()
        job.once((job.folder / f"{check}-on-{job.size}.passed").touch)
    job.ranks.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
