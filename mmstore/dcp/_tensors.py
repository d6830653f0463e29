"""Distributed tensors: this rank's shards of one, and whether a state has any."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, empty
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from mmstore.contents.tree import CONTAINERS, MappingNode, children
from mmstore.errors import UnsupportedError
from mmstore.formats.sharded.index import Box
from mmstore.state.adapters.builtin import is_generator
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.torch_zero import is_consolidated, is_zero_redundancy
from mmstore.state.protocol import Replaceable
from mmstore.state.registry import registration
from mmstore.tensor.arrays import is_array


def is_distributed(value: object) -> bool:
    """Return whether `value` is a tensor of which other ranks may have other parts."""
    return isinstance(value, DTensor | ShardedTensor)


def world_size() -> int:
    """Return the number of ranks in the job, which is 1 if there is no job."""
    return dist.get_world_size() if dist.is_initialized() else 1


def local_parts(tensor: Any) -> list[tuple[Box, torch.Tensor]]:
    """Return each box of a distributed tensor that this rank has, unless it is empty."""
    found: list[tuple[Sequence[int], torch.Tensor]]
    if isinstance(tensor, ShardedTensor):
        found = [(s.metadata.shard_offsets, s.tensor) for s in tensor.local_shards()]
    elif any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedError(
            "this DTensor is partial, so no rank has its values; `redistribute` it first"
        )
    elif tensor.device_mesh.get_coordinate() is None:
        found = []
    else:
        shape, start = _place(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
        local = tensor._local_tensor
        if local.numel() and local.shape != shape:
            raise UnsupportedError(
                f"this rank's part of a DTensor has shape {tuple(local.shape)}, and its placements "
                f"say {shape}; pass `shape` and `stride` to DTensor.from_local"
            )
        found = [(start, local)]
    return [(Box(tuple(at), tuple(part.shape)), part) for at, part in found if part.numel()]


def mesh_leader(tensor: Any) -> int | None:
    """Return the lowest of the ranks that share a distributed tensor, or `None` if all do."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.size() >= world_size():
        return None
    return int(tensor.device_mesh.mesh.min())


def empty_like(model: DTensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a new tensor that is cut as `model` is, along the axes that they have in common."""
    if tuple(shape) == model.shape:
        return torch.empty_like(model, dtype=dtype, requires_grad=False)
    kept = [len(shape) == model.ndim and n == shape[a] for a, n in enumerate(model.shape)]
    placements = [p if hasattr(p, "dim") and kept[p.dim] else Replicate() for p in model.placements]
    return empty(tuple(shape), dtype=dtype, device_mesh=model.device_mesh, placements=placements)


# torch lists every index of the shard to find its first, which would show in a background save.
_place = functools.lru_cache(1024)(compute_local_shape_and_global_offset)


def own_part(
    state: Any, generators: list[Any] | None = None
) -> Literal["shards", "optimizer", "generators"] | None:
    """Return the first of these that shows `state` to differ between ranks.

    An "optimizer" is one of which this rank has only a part. Given a list, this collects the
    `generators`.
    """
    waiting, seen = [state], {}
    has_shards = has_optimizer = has_generator = False
    while waiting and not (has_shards and generators is None):
        value = waiting.pop()
        has_shards |= is_distributed(value) or isinstance(value, FSDPModule)
        if is_distributed(value) or is_array(value) or id(value) in seen:
            continue
        seen[id(value)] = value  # held, or its id could come again
        if isinstance(value, Replaceable):
            waiting.append(value.value)
        elif isinstance(value, torch.nn.Module):  # its state dict would take longer
            waiting += [*value._buffers.values(), *value._parameters.values(), *value.children()]
            waiting += map(vars(value).get, registration(type(value)).aux)
        elif isinstance(value, torch.optim.Optimizer):  # which may have no state yet
            has_optimizer |= is_zero_redundancy(value) and not is_consolidated(value)
            waiting += [group["params"] for group in value.param_groups]
        elif found := state_of(value):
            if is_generator(MappingNode(found.type or "", [])):
                has_generator = True
                if generators is not None:
                    generators.append(value)
            else:
                waiting.append(found.tree)
        elif isinstance(value, CONTAINERS):
            waiting += reversed([part for _, part in children(value)])
    if has_shards or world_size() == 1:
        return "shards" if has_shards else None
    return "optimizer" if has_optimizer else "generators" if has_generator else None
