"""Kill Trainer runs with SIGKILL, resume them, and print whether each ends as an unbroken one.

The libraries are imported once, and each run is a fork.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch

import mmstore as mm
from tests.hf import runs

# With the call at which to die: among the second checkpoint's files, at a rename, and in rotation.
_POINTS = [("fsync", 18), ("rename", 3), ("rmdir", 6)]


def forked(calls):
    pids = []
    for call in calls:
        if not (pid := os.fork()):
            try:
                call()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        pids.append(pid)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def die_at(name, number):
    real, count = getattr(os, name), itertools.count(1)

    def call(*args, **kwargs):
        if next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    setattr(os, name, call)


def train(folder, model, *, resume=None, point=None, rank=None, callbacks=()):
    options = {}
    if rank is not None:
        os.environ.update(WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
        meeting = f"file://{folder}-{bool(resume)}.meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        options = {"ddp_backend": "gloo"}
    run = runs.trainer(
        folder, model, collator=runs.masking, save_total_limit=2, callbacks=callbacks, **options
    )
    torch.manual_seed(rank or 0)
    if point:
        die_at(*point)
    try:
        run.train(resume)
    except runs.Stopped:
        return
    mm.save(runs.ending(run), f"{folder}-{rank or 0}.mms")


def main(top):
    torch.set_num_threads(1)
    found = {}
    for model in (runs.gpt2, runs.lora):
        whole = top / model.__name__
        assert forked([lambda: train(whole, model)]) == [0]  # noqa: B023
        for point in _POINTS:
            folder = top / f"{model.__name__}-{point[0]}"
            assert forked([lambda: train(folder, model, point=point)]) == [-9]  # noqa: B023
            assert forked([lambda: train(folder, model, resume=True)]) == [0]  # noqa: B023
            same = runs.is_identical(mm.load(f"{whole}-0.mms"), mm.load(f"{folder}-0.mms"))
            found[folder.name] = same, sorted(os.listdir(folder))

    def job(name, **options):
        calls = [lambda r=r: train(top / name, runs.gpt2, rank=r, **options) for r in (0, 1)]
        assert forked(calls) == [0, 0]

    job("whole"), job("ddp", callbacks=[runs.StopAt(4)]), job("ddp", resume=True)
    pairs = [[mm.load(top / f"{name}-{r}.mms") for name in ("whole", "ddp")] for r in (0, 1)]
    found["ddp"] = all(runs.is_identical(*pair) for pair in pairs), sorted(os.listdir(top / "ddp"))
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
