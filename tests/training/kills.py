"""Kill a training run at random times, and compare each resumption with a run that never stopped.

python -m tests.training.kills gru --kills 2000 --directory /path/to/test
"""

import argparse
import collections
import copy
import hashlib
import random
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mmstore as mm
from tests.training.support import KILLED, PROCESSES


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.gru = nn.GRU(16, 96, 2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(96, 4)

    def forward(self, x):
        return self.head(self.gru(self.embed(x))[0][:, -1])


def conv():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * 36, 128), nn.Linear(128, 4))


def table():
    """Large enough that a commit reads only the rows of the step, and not the frozen half."""
    tables = [
        nn.EmbeddingBag(150_000, 16, sparse=True),
        nn.Linear(16, 150_000).requires_grad_(False),
    ]
    model = nn.Sequential(tables[0], nn.Linear(16, 4))
    model.register_parameter("frozen", tables[1].weight)
    return model


MODELS = {"conv": conv, "gru": Recurrent, "table": table}
BATCHES = {
    "conv": lambda generator: torch.randn(4, 3, 8, 8, generator=generator),
    "gru": lambda generator: torch.randint(50, (4, 5), generator=generator),
    "table": lambda generator: torch.randint(150_000, (16, 8), generator=generator),
}


def new_run(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    kind = torch.optim.SGD if name == "table" else torch.optim.AdamW
    optimizer = kind(model.parameters(), 1e-3)
    return {
        "model": model,
        "average": None if name == "table" else copy.deepcopy(model).requires_grad_(False),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.99),
        "rng": [torch.default_generator, np.random.default_rng(0), random.Random(0)],
        "step": 0,
        "losses": collections.deque(maxlen=3),
    }


def step(name, run, *, commits):
    """Without `commits` the instant is the start of the forward pass, so no draw comes before."""
    generator = None if commits else torch.Generator().manual_seed(run["step"])
    output = run["model"](BATCHES[name](generator))
    loss = (output - run["rng"][1].random() - run["rng"][2].random()).square().mean()
    run["optimizer"].zero_grad()
    loss.backward()
    run["optimizer"].step()
    run["scheduler"].step()
    if run["average"]:
        for mean, new in zip(run["average"].parameters(), run["model"].parameters(), strict=True):
            mean.data.lerp_(new.data, 0.1)
    run["losses"].append(loss.item())
    run["step"] += 1


def digest(value):
    """The same for a run and for what `load` makes of it."""
    if hasattr(value, "state_dict"):
        return digest(value.state_dict())
    if isinstance(value, torch.Generator):
        return digest(value.get_state())
    if isinstance(value, torch.Tensor):
        return digest(value.detach().numpy())
    if isinstance(value, np.ndarray):
        return hashlib.md5(value).hexdigest()
    if isinstance(value, dict):
        return digest(sorted((str(key), digest(part)) for key, part in value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return hashlib.md5(repr(list(map(digest, value))).encode()).hexdigest()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return repr(value.getstate() if isinstance(value, random.Random) else value)


def configure():
    warnings.simplefilter("error", RuntimeWarning)
    torch.set_num_threads(1)  # OpenMP does not survive a fork


def train(name, path, progress, commits):
    configure()
    run = new_run(name)
    progress[1] = 1
    with mm.map_network(path, run) as mapped:
        progress[1] = 2
        while True:
            step(name, run, commits=commits)
            if commits:
                mapped.commit()
                progress[0] = run["step"]
            else:
                progress[0] = max(progress[0], run["step"] - 1)
            progress[1] += 1
            if run["step"] % 13 == 0:
                mapped.flush()


def soak(name, kills, folder, *, commits):
    """Return how many kills came in each phase: while the file was being opened, or in the loop."""
    path, rng, phases = folder / "live.mms", random.Random(0), collections.Counter()
    progress = PROCESSES.RawArray("q", 2)  # a step that must not be lost; the phase
    with mm.map_network(folder / "warm.mms", run := new_run(name)):  # or each child would import
        step(name, run, commits=commits)
    unbroken, seconds = new_run(name), {}
    for kill in range(kills):
        progress[1] = 0
        child = PROCESSES.Process(target=train, args=(name, path, progress, commits), daemon=True)
        child.start()
        # In the opening, or in one of the first steps after it, for as long as that last took.
        for phase in range(1, last := rng.randint(2, 5) if kill else 5):
            start = time.perf_counter()
            while progress[1] < phase:
                assert child.is_alive(), "the run has ended by itself"
                time.sleep(0.0005)
            seconds[phase - 1] = time.perf_counter() - start
        time.sleep(rng.uniform(0, 1.5 * seconds.get(last - 1, seconds[last - 2])))
        child.kill()
        child.join()
        assert child.exitcode == KILLED
        phases["opening" if progress[1] < 2 else "training"] += 1
        found = mm.load(path)
        assert progress[0] <= found["step"] <= progress[0] + 2, (kill, progress[0], found["step"])
        progress[0] = found["step"]
        for _ in range(found["step"] - unbroken["step"]):
            step(name, unbroken, commits=commits)
        wrong = [key for key in unbroken if digest(found[key]) != digest(unbroken[key])]
        assert not wrong, f"kill {kill} left {wrong} as they never were at step {found['step']}"
    phases["steps"] = unbroken["step"]
    return phases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--automatic", action="store_true", help="never call commit()")
    args = parser.parse_args()
    configure()
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        print(dict(soak(args.model, args.kills, Path(folder), commits=not args.automatic)))


if __name__ == "__main__":
    main()
