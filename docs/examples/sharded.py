"""Train with FSDP2 on any number of ranks, resuming from the newest checkpoint.

torchrun --standalone --nproc-per-node=2 sharded.py run 20
torchrun --standalone --nproc-per-node=3 sharded.py run 40
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import mmstore as mm

directory, steps = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
state = {"model": model, "optimizer": optimizer}

# Every rank makes the same calls.
with mm.Checkpoints(directory, keep=2, every=10) as checkpoints:
    done = checkpoints.restore(state) or 0
    for step in range(done + 1, steps + 1):
        # The step decides the batch, so no rank has state that another world size could not use.
        batch = torch.randn(96, 8, generator=torch.Generator().manual_seed(step))
        x = batch.tensor_split(ranks)[rank]
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(step, state, wait=False)
        if rank == 0 and step in (done + 1, steps):
            print(f"step {step} on {ranks} ranks: loss {loss.item():.3f}")

dist.destroy_process_group()
