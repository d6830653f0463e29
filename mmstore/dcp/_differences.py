"""Finding what each rank has of its own in a state, without asking another rank."""

from typing import Any, Literal

import torch
from torch.distributed.fsdp import FSDPModule

from mmstore.contents.tree import CONTAINERS, MappingNode, children
from mmstore.dcp._tensors import is_distributed, world_size
from mmstore.state.adapters.builtin import is_generator
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.torch_zero import is_consolidated, is_zero_redundancy
from mmstore.state.protocol import Replaceable
from mmstore.state.registry import registration
from mmstore.tensor.arrays import is_array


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
