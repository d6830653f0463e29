"""The adapter for torch: modules, optimizers, generators and the tensors that are not dense."""

import sys
from collections.abc import Iterator
from typing import Any

from mmstore.errors import UnsupportedError, an
from mmstore.layout.dtypes import as_dtype
from mmstore.memory.structure import Node, decode, parts
from mmstore.memory.torch_exchange import import_torch, is_torch, torch_dtype
from mmstore.networks import objects, torch_tensors
from mmstore.networks.builtin import whole
from mmstore.networks.registry import registration
from mmstore.networks.states import Descs, Open, State, recipe_of
from mmstore.networks.torch_modules import common_device, module_state


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of `value` if it is one of torch's."""
    torch = import_torch()
    if isinstance(value, torch.Tensor):
        return torch_tensors.state_of(value, saved)
    if isinstance(value, torch.nn.Module):
        return module_state(value, saved, descs)
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_state(value, saved, to_load=descs is not None)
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
        return torch_tensors.build(kind, fields)
    torch = import_torch()
    if fields["device"] != "cpu":  # this machine may have no such device
        return fields
    return torch.Generator().set_state(_generator_state(fields))


def _generator_state(fields: dict[str, Any]) -> Any:
    torch = import_torch()
    return torch.tensor(list(fields["state"]), dtype=torch.uint8, device="cpu")


def is_zero_redundancy(value: Any) -> bool:
    """Return whether `value` is an optimizer of whose state each rank has a part."""
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(value, getattr(module, "ZeroRedundancyOptimizer", ()))


def _state_dict(optimizer: Any, *, to_load: bool) -> Any:
    if not is_zero_redundancy(optimizer):
        return optimizer.state_dict()
    if to_load:  # its own method raises until the state has been gathered
        return import_torch().optim.Optimizer.state_dict(optimizer)
    try:
        return optimizer.state_dict()
    except RuntimeError as error:
        raise UnsupportedError(
            "this rank has only a part of the optimizer's state; call its "
            "consolidate_state_dict() on all ranks before each save, and save on rank 0"
        ) from error


def _optimizer_state(optimizer: Any, saved: Node, *, to_load: bool) -> State:
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    shapes = [[] if _is_lazy(p) else list(p.shape) for p in params]
    header = objects.header(registration(type(optimizer)))
    recipe = recipe_of(saved)
    own = {name: torch_dtype(as_dtype(d)) for name, d in parts(recipe.get("dtypes")).items()}

    def objections() -> Iterator[str]:
        theirs = [parts(group) for group in parts(parts(saved).get("param_groups")).values()]
        old = [len(parts(group.get("params"))) for group in theirs]
        new = [len(group["params"]) for group in groups]
        if old != new or "state" not in parts(saved):
            yield f"its groups have {old} parameters, the target's {new}"
            return
        lacking = sorted({key for key in optimizer.defaults for g in theirs if key not in g})
        if lacking and recipe.get("class", header["class"]) != header["class"]:
            yield f"it is {an(recipe['class'])}, which lacks the target's {', '.join(lacking)}"
        for index, shape in enumerate(decode(recipe.get("shapes")) or ()):
            if index < len(shapes) and shape != shapes[index] and not _is_lazy(params[index]):
                yield f"its parameter {index} has shape {shape}, the target's {shapes[index]}"

    def restore(new: dict[str, Any]) -> None:
        optimizer.load_state_dict(new)
        # That call casts all state to its parameter's dtype, which would round the float32
        # moments of a bfloat16 model.
        keys = [key for group in new["param_groups"] for key in group["params"]]
        for key, param in zip(keys, params, strict=True):
            for name, part in (new["state"].get(key) or {}).items() if own else ():
                if name in own and is_torch(part):
                    device = optimizer.state[param][name].device
                    optimizer.state[param][name] = part.to(device, own[name])

    return State(
        Open(_state_dict(optimizer, to_load=to_load)),
        restore,
        "optimizer",
        recipe=lambda _: {**header, "shapes": shapes, "dtypes": _own_dtypes(optimizer)},
        objections=objections,
        device=common_device(params),
    )


def _own_dtypes(optimizer: Any) -> dict[str, str]:
    """Return the dtype of each kind of state that does not have its parameter's."""
    return {
        name: str(part.dtype).removeprefix("torch.")
        for param, state in optimizer.state.items()
        if is_torch(param) and isinstance(state, dict)
        for name, part in state.items()
        if isinstance(name, str) and is_torch(part) and part.dtype != param.dtype
    }


def _is_lazy(param: Any) -> bool:
    return bool(import_torch().nn.parameter.is_lazy(param))
