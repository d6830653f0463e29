"""A trainer and two servers that follow it: one maps its file, and one gets deltas on a socket.

Run `python follow.py`. Each server says which versions it has served, and checks that each was
whole: the trainer publishes what its model answers to a fixed request along with the weights.
"""

import copy
import multiprocessing
import socket
import tempfile
from pathlib import Path

import torch
from torch import nn

import mmstore as mm

STEPS = 30
REQUEST = torch.arange(8)


def new_state() -> dict:
    torch.set_num_threads(1)  # sums that are split over threads can differ in their last bits
    model = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 1))
    return {"model": model, "answer": torch.zeros(8, 1), "step": 0}


@torch.no_grad()
def serve(state: dict) -> int:
    """Answer a request, and return the version that did."""
    assert torch.equal(state["model"](REQUEST), state["answer"]), "this is half a version"
    return state["step"]


def report(how: str, served: set[int]) -> None:
    """Print a line in one write, since both servers may end at once."""
    print(f"By {how}: {len(served)} whole versions, up to step {max(served)}\n", end="", flush=True)


def serve_by_mapping(path: Path) -> None:
    """Share the trainer's file. Versions that come while this is busy are skipped."""
    with torch.device("meta"):
        state = new_state()
    with mm.map_network(path, state, "r") as mapped:
        mapped.refresh()  # from here on the network holds still between refreshes
        served = {serve(state)}
        while state["step"] < STEPS:
            mapped.store.wait()
            mapped.refresh()
            served.add(serve(state))
    report("mapping", served)


def serve_by_deltas(channel: socket.socket) -> None:
    """Keep a copy, as on another machine. Each delta builds on the last, so none is skipped."""
    state, served = new_state(), set()
    while state["step"] < STEPS:
        mm.load(channel, into=state)  # which writes only the elements that have changed
        served.add(serve(state))
    report("deltas", served)


def train(path: Path) -> None:
    state = new_state()
    model, sent = state["model"], None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state["answer"] = model(REQUEST).detach()

    spawn, (channel, far_end) = multiprocessing.get_context("spawn"), socket.socketpair()
    servers = [
        spawn.Process(target=serve_by_mapping, args=[path], daemon=True),
        spawn.Process(target=serve_by_deltas, args=[far_end], daemon=True),
    ]
    with mm.map_network(path, state) as mapped, channel:
        mapped.commit()
        with far_end:
            for server in servers:
                server.start()
        while state["step"] < STEPS:
            tokens = torch.randint(4096, (32,))
            optimizer.zero_grad()
            nn.functional.mse_loss(model(tokens), tokens[:, None] / 4096).backward()
            optimizer.step()
            state["answer"].copy_(model(REQUEST).detach())
            state["step"] += 1

            mapped.commit()  # for the first server
            mm.save(state, channel, base=sent)  # for the second, and whole the first time
            sent = copy.deepcopy(state)
        for server in servers:
            server.join()
    assert [server.exitcode for server in servers] == [0, 0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder, "run.mms"))
