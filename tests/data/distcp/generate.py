"""Writes both directories with torch's FileSystemWriter: torchrun --nproc-per-node 4 generate.py"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2))
grid = torch.arange(35.0).reshape(5, 7)
state = {
    "model": {
        "tiles": distribute_tensor(grid, mesh, [Shard(0), Shard(1)]),
        "columns": distribute_tensor(grid.bfloat16(), mesh, [Replicate(), Shard(1)]),
        "few": distribute_tensor(torch.arange(2), mesh, [Shard(0), Shard(0)]),
        "whole": grid + 1,
    },
    "step": 7,
    f"rank{dist.get_rank()}": dist.get_rank(),
}
dcp.save(state, checkpoint_id="four_ranks")
own = {"position": dist.get_rank(), "noise": grid[0] + dist.get_rank()}
dcp.save(state | own, checkpoint_id="no_collectives", use_collectives=False)
dist.destroy_process_group()
