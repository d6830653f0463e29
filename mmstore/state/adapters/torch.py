"""The adapter for torch: modules, optimizers, generators and the tensors that are not dense."""

from typing import Any

from mmstore.contents.tree import Node
from mmstore.interop.torch import using_gpus_of
from mmstore.optional import import_torch
from mmstore.state.adapters import objects, torch_subclass
from mmstore.state.adapters.builtin import whole
from mmstore.state.adapters.torch_module import module_state
from mmstore.state.adapters.torch_optimizer import optimizer_state
from mmstore.state.adapters.torch_tensors import build_tensor, packed_state, tensor_state
from mmstore.state.protocol import Descs, State


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of `value` if it is one of torch's."""
    with using_gpus_of([value]):
        return _state_of(value, saved, descs)


def _state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    torch = import_torch()
    if torch_subclass.is_wrapper(value):
        return torch_subclass.wrapper_state(value, saved)
    if isinstance(value, torch_subclass.Blank):
        return torch_subclass.blank_state(value, saved)
    if isinstance(value, torch.Tensor):
        return tensor_state(value, saved)
    if isinstance(value, torch.ScriptObject):
        return packed_state(value, saved)
    if isinstance(value, torch.nn.Module):
        return module_state(value, saved, descs)
    if isinstance(value, torch.optim.Optimizer):
        return optimizer_state(value, saved, to_load=descs is not None)
    if isinstance(value, torch.Generator):

        def restore(new: Any) -> None:
            value.set_state(_generator_state(new) if isinstance(new, dict) else new.get_state())

        fields = {"device": value.device.type, "state": bytes(value.get_state().tolist())}
        return whole("torch.Generator", fields, restore, saved, "device")
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
        return objects.stateful(value, saved, descs, "optimizer")
    return None


def build(kind: str, fields: dict[str, Any]) -> Any:
    """Return the generator or the tensor that `fields` describe."""
    if kind != "torch.Generator":
        return build_tensor(kind, fields)
    torch = import_torch()
    if fields["device"] != "cpu":  # this machine may have no such device
        return fields
    return torch.Generator().set_state(_generator_state(fields))


def _generator_state(fields: dict[str, Any]) -> Any:
    torch = import_torch()
    return torch.tensor(list(fields["state"]), dtype=torch.uint8, device="cpu")
