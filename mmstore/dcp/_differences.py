"""Finding what each rank has of its own in a state, without asking another rank."""

from typing import Any, Literal

import torch
from torch.distributed.fsdp import FSDPModule

from mmstore.dcp._tensors import is_distributed, world_size
from mmstore.memory.exchange import is_array
from mmstore.memory.structure import CONTAINERS, Pairs, children
from mmstore.networks.adapters import state_of
from mmstore.networks.builtin import is_generator
from mmstore.networks.states import Open


def own_part(state: Any) -> Literal["shards", "generators"] | None:
    """Return what makes `state` differ between ranks. Shards count before random generators."""
    waiting, seen, has_generator = [state], {}, False
    while waiting:
        value = waiting.pop()
        if is_distributed(value) or isinstance(value, FSDPModule):
            return "shards"
        if is_array(value) or id(value) in seen:
            continue
        seen[id(value)] = value  # held, or its id could come again
        if isinstance(value, Open):
            waiting.append(value.value)
        elif isinstance(value, torch.nn.Module):  # its state dict would take longer
            waiting += [*value._buffers.values(), *value._parameters.values(), *value.children()]
        elif isinstance(value, torch.optim.Optimizer):  # which may have no state yet
            waiting += [group["params"] for group in value.param_groups]
        elif found := state_of(value):
            has_generator |= is_generator(Pairs(found.type or "", []))
            waiting.append(found.tree)
        elif isinstance(value, CONTAINERS):
            waiting += reversed([part for _, part in children(value)])
    return "generators" if has_generator and world_size() > 1 else None
