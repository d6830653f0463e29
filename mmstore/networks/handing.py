"""New tensors for a state whose own code fills the target, as a module's load hooks do."""

from collections.abc import Mapping
from typing import Any

from mmstore.layout.dtypes import dtype_name
from mmstore.memory.contents import Item
from mmstore.memory.exchange import Target, as_target
from mmstore.memory.torch_exchange import import_torch
from mmstore.memory.view import View
from mmstore.networks.matching import Match
from mmstore.networks.slots import Slot


def hand_over(
    items: Mapping[str, Item], match: Match
) -> tuple[list[tuple[str, Slot]], list[tuple[View, Target]]]:
    """Put new tensors in each state's `handed`.

    Returns the slots that are still to be filled directly, and the copies into the new tensors.
    """
    boxes = {
        (*path, key): state.handed
        for _, state, path in match.states
        if state.handed
        for key in state.handed
    }
    if not boxes:
        return match.slots, []
    for path, box in boxes.items():
        box[path[-1]] = None
    tensors: dict[View, Any] = {}
    for name, slot in match.slots:
        if slot.path in boxes:
            if (view := items[name].view) not in tensors:
                tensors[view] = _empty(view, slot.value.dtype)
            boxes[slot.path][slot.path[-1]] = tensors[view]
    # torch copies nothing to a meta tensor.
    direct = [(n, slot) for n, slot in match.slots if slot.path not in boxes or slot.value.is_meta]
    return direct, [(view, as_target(tensor)) for view, tensor in tensors.items()]


def _empty(like: View, otherwise: Any) -> Any:
    """Return a tensor for the values of `like`, in their own dtype if torch has it."""
    dtype = getattr(torch := import_torch(), dtype_name(like.desc.dtype), otherwise)
    return torch.empty(like.desc.shape, dtype=dtype, device="cpu")
