"""A small network learns inside a file, is killed, and goes on with its weights intact."""

import multiprocessing
import tempfile
import warnings
from pathlib import Path

import numpy as np

import mmstore as mm

# The task: tell the points inside a circle from those outside it.
POINTS = np.random.default_rng(0).uniform(-1, 1, (512, 2)).astype("float32")
INSIDE = (np.hypot(*POINTS.T) < 0.8).astype("float32")[:, None]


def new_network(seed):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (2, 24), "b1": (24,), "w2": (24, 1), "b2": (1,)}
    return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}


def forward(net):
    hidden = np.tanh(POINTS @ net["w1"] + net["b1"])
    return hidden, 1 / (1 + np.exp(-(hidden @ net["w2"] + net["b2"])))


def accuracy(net):
    return np.mean((forward(net)[1] > 0.5) == INSIDE)


def train(path, pipe):
    net = new_network(seed=1)
    with mm.map_network(path, net):  # the arrays in `net` now are the file
        for _ in range(2000):
            hidden, output = forward(net)
            error = (output - INSIDE) / len(POINTS)
            back = error @ net["w2"].T * (1 - hidden**2)
            net["w2"] -= hidden.T @ error
            net["b2"] -= error.sum(0)
            net["w1"] -= POINTS.T @ back
            net["b1"] -= back.sum(0)
        pipe.send(net)  # a copy, to compare with
        pipe.recv()  # which waits for good: it never saves, flushes or closes


def same(a, b):
    return all(a[name].tobytes() == b[name].tobytes() for name in a)


def main(folder):
    ours, theirs = multiprocessing.Pipe()
    trainer = multiprocessing.Process(target=train, args=(folder / "live.mms", theirs))
    trainer.start()
    theirs.close()
    learned = ours.recv()
    trainer.kill()
    trainer.join()
    before, after = accuracy(new_network(seed=1)), accuracy(learned)
    print(f"1. Trained inside a mapped file: accuracy {before:.0%} -> {after:.0%}")
    print(f"2. Killed its process, which had no chance to save: exit code {trainer.exitcode}")

    net = new_network(seed=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was not closed")  # as we know
        mm.map_network(folder / "live.mms", net).close()
    assert same(net, learned)
    print(f"3. Reopened the file: every bit is there, accuracy {accuracy(net):.0%}")

    with open(folder / "sent.mms", "xb") as channel:
        mm.transfer(net, channel)
    with open(folder / "sent.mms", "rb") as channel:
        received = mm.transfer(channel, new_network(seed=3))
    assert same(received, learned)
    print("4. Sent it through a file channel into another network: identical, and verified")

    blocked = mm.repack(received["w1"], layout="BA4a16b")
    assert mm.repack(blocked, layout="C").numpy().tobytes() == learned["w1"].tobytes()
    print(f"5. Repacked w1 to {blocked.desc} and back: identical")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
