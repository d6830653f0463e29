"""The adapter for torch: modules, optimizers, generators and the tensors that are not dense."""

from collections.abc import Iterator
from typing import Any

from mmstore.memory.structure import Node, decode, parts
from mmstore.memory.torch_exchange import import_torch, is_torch
from mmstore.networks import objects, torch_tensors
from mmstore.networks.builtin import whole
from mmstore.networks.registry import registration
from mmstore.networks.states import State, recipe_of
from mmstore.networks.torch_modules import module_state


def state_of(value: Any, saved: Node, loading: bool) -> State | None:
    """Return the state of `value` if it is one of torch's."""
    torch = import_torch()
    if isinstance(value, torch.Tensor):
        return torch_tensors.state_of(value, saved)
    if isinstance(value, torch.nn.Module):
        return module_state(value, saved, loading)
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_state(value, saved)
    if isinstance(value, torch.Generator):

        def restore(new: Any) -> None:
            value.set_state(new.get_state())

        fields = {"device": value.device.type, "state": bytes(value.get_state().tolist())}
        return whole("torch.Generator", fields, restore, saved, "device")
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
        return objects.stateful(value, "optimizer")
    return None


def build(kind: str, fields: dict[str, Any]) -> Any:
    """Return the generator or the tensor that `fields` describe."""
    if kind != "torch.Generator":
        return torch_tensors.build(kind, fields)
    torch = import_torch()
    if fields["device"] != "cpu":
        return fields
    return torch.Generator().set_state(torch.tensor(list(fields["state"]), dtype=torch.uint8))


def _optimizer_state(optimizer: Any, saved: Node) -> State:
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    shapes = [[] if _is_lazy(p) else list(p.shape) for p in params]
    dtypes = [str(param.dtype).removeprefix("torch.") for param in params]
    header = objects.header(registration(type(optimizer)))
    recipe = recipe_of(saved)

    def objections(_: object) -> Iterator[str]:
        theirs = [parts(group) for group in parts(parts(saved).get("param_groups")).values()]
        old = [len(parts(group.get("params"))) for group in theirs]
        new = [len(group["params"]) for group in groups]
        if old != new or "state" not in parts(saved):
            yield f"its groups have {old} parameters, the target's {new}"
            return
        lacking = sorted({key for key in optimizer.defaults for g in theirs if key not in g})
        if lacking and recipe.get("class", header["class"]) != header["class"]:
            yield f"it is a {recipe['class']}, which lacks the target's {', '.join(lacking)}"
        for index, shape in enumerate(decode(recipe.get("shapes")) or ()):
            if index < len(shapes) and shape != shapes[index] and not _is_lazy(params[index]):
                yield f"its parameter {index} has shape {shape}, the target's {shapes[index]}"

    def restore(new: dict[str, Any]) -> None:
        optimizer.load_state_dict(new)
        # That call casts all state to its parameter's dtype, which would round the float32
        # moments of a bfloat16 model. Only a model whose own dtype has changed needs the cast.
        keys = [key for group in new["param_groups"] for key in group["params"]]
        saved_dtypes = decode(recipe.get("dtypes")) or ()
        for key, param, old, dtype in zip(keys, params, saved_dtypes, dtypes, strict=False):
            for name, part in new["state"].get(key, {}).items() if old == dtype else ():
                now = optimizer.state[param].get(name)
                if is_torch(part) and is_torch(now) and now.dtype != part.dtype:
                    optimizer.state[param][name] = part.to(now.device)

    return objects.stateful(optimizer, "optimizer")._replace(
        restore=restore,
        recipe=lambda _: {**header, "shapes": shapes, "dtypes": dtypes},
        objections=objections,
    )


def _is_lazy(param: Any) -> bool:
    return bool(import_torch().nn.parameter.is_lazy(param))
