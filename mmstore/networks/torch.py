"""torch modules and optimizers."""

from typing import Any

from mmstore.memory.torch_exchange import import_torch
from mmstore.networks.states import Open, State


def torch_state(value: Any) -> State | None:
    """Return the state of a module or an optimizer."""
    torch = import_torch()
    if isinstance(value, torch.nn.Module):
        tree = value.state_dict(keep_vars=True)
        roles = {
            k: "param" if isinstance(v, torch.nn.Parameter) else "aux" for k, v in tree.items()
        }
        for key in tree:
            if key.rpartition(".")[2] == "_extra_state":
                tree[key] = Open(tree[key])
        return State(tree, lambda filled: value.load_state_dict(filled, strict=False), roles)
    return None
