"""Training that can be killed at any moment, and ends with the same bits as if it never was.

Run `python resume.py DIRECTORY`, kill it, and run it again. DIRECTORY may be a URL.
"""

import sys

import torch
from torch import nn

import mmstore as mm


def train(directory: str, steps: int = 5000) -> dict:
    torch.set_num_threads(1)  # sums that are split over threads can differ in their last bits
    torch.manual_seed(0)
    inputs = torch.randn(4096, 16)
    targets = inputs.sin().sum(1, keepdim=True)

    model = nn.Sequential(
        nn.Linear(16, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    sampler = torch.Generator().manual_seed(1)
    # All that the next step depends on. Dropout draws from torch's default generator.
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "sampler": sampler,
        "dropout": torch.default_generator,
    }

    with mm.Checkpoints(directory, every=10, keep=2, best="loss") as checkpoints:
        done = checkpoints.restore(state) or 0
        print(f"Starting after step {done}", flush=True)
        for step in range(done + 1, steps + 1):
            batch = torch.randint(len(inputs), (64,), generator=sampler)
            loss = nn.functional.mse_loss(model(inputs[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            checkpoints.save(step, state, metrics={"loss": loss}, wait=False)
    print(f"Kept steps {checkpoints.steps}; the best is {checkpoints.best_step}", flush=True)
    return state


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else "checkpoints")
