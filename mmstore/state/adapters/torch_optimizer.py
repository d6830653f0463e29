"""The state of a torch optimizer, and which parameter each part of it belongs to."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from mmstore.contents.quantized import is_subclass
from mmstore.contents.tree import MappingNode, Node, SequenceNode, decode, parts, recipe_of
from mmstore.errors import an
from mmstore.interop.torch import is_meta, is_torch, torch_dtype
from mmstore.layout.dtypes import as_dtype
from mmstore.optional import import_torch
from mmstore.state.adapters import objects, torch_subclass, torch_zero
from mmstore.state.adapters.torch_module import common_device
from mmstore.state.protocol import Filled, RecipeWriter, Replaceable, State, tensor_key
from mmstore.state.registry import registration


def optimizer_state(optimizer: Any, saved: Node, *, to_load: bool) -> State:
    """Return the state of an optimizer. To load, it is `arranged` once the model has matched."""
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    shapes = [[] if _is_lazy(p) else list(p.shape) for p in params]
    header = objects.header(registration(type(optimizer)))
    recipe = recipe_of(saved)
    own = {name: torch_dtype(as_dtype(d)) for name, d in parts(recipe.get("dtypes")).items()}

    def arranged(filled: Filled) -> State:
        old = [len(parts(group.get("params"))) for group in _groups(saved)]
        new = [len(group["params"]) for group in groups]
        if old != new or "state" not in parts(saved):
            lines = [f"its groups have {old} parameters, the target's {new}"]
            return state._replace(objections=lambda: lines)
        order, lines = _order(optimizer, saved, filled)
        node = _reordered(saved, order)
        blank = torch_subclass.Blank(torch_subclass.packages_of([type(optimizer)]), device)
        return state._replace(
            tree=Replaceable(_with_blanks(tree.value, node, blank)),
            objections=lambda: lines or objections(order),
            saved=node,
        )

    def objections(order: list[int]) -> Iterator[str]:
        lacking = sorted(
            {key for key in optimizer.defaults for g in _groups(saved) if key not in g}
        )
        if lacking and recipe.get("class", header["class"]) != header["class"]:
            yield f"it is {an(recipe['class'])}, which lacks the target's {', '.join(lacking)}"
        theirs = parts(recipe.get("shapes"))
        for param, ours, index in zip(params, shapes, order, strict=True):
            if index in theirs and (shape := decode(theirs[index])) != ours and not _is_lazy(param):
                yield f"its parameter {index} has shape {shape}, the target's {ours}"

    def restore(new: dict[str, Any]) -> None:
        optimizer.load_state_dict(new)
        # That call casts all state to its parameter's dtype, which would round the float32
        # moments of a bfloat16 model.
        keys = [key for group in new["param_groups"] for key in group["params"]]
        for key, param in zip(keys, params, strict=True):
            saved_state = new["state"].get(key)
            for name, part in saved_state.items() if isinstance(saved_state, dict) else ():
                if torch_subclass.is_wrapper(part):
                    if optimizer.state[param][name].device == part.device:
                        optimizer.state[param][name] = part
                elif name in own and is_torch(part):
                    # One name may have 8-bit codes for large parameters, and floats for small.
                    is_cast = part.is_floating_point() and own[name].is_floating_point
                    device = optimizer.state[param][name].device
                    dtype = own[name] if is_cast else part.dtype
                    optimizer.state[param][name] = part.to(device, dtype)

    def written(writer: RecipeWriter) -> dict[str, Any]:
        names = writer.names_of(params)
        return {**header, "shapes": shapes, "dtypes": _own_dtypes(optimizer), "names": names}

    tree, device = (
        Replaceable(torch_zero.state_dict(optimizer, to_load=to_load)),
        common_device(params),
    )
    state = State(tree, restore, "optimizer", recipe=written, device=device)
    is_fresh = to_load and all(map(_has_no_steps, optimizer.state.values()))
    return state._replace(arranged=arranged, is_fresh=is_fresh)


def _with_blanks(tree: Any, saved: Node, blank: torch_subclass.Blank) -> Any:
    """Return a state dict with a `Blank` for each wrapper tensor, which a first step would make."""
    states = parts(parts(saved).get("state"))
    blanks = {
        key: {**tree["state"].get(key, {}), **dict.fromkeys(names, blank)}
        for key, state in states.items()
        if (names := [name for name, node in parts(state).items() if is_subclass(node)])
    }
    return {**tree, "state": {**tree["state"], **blanks}} if blanks else tree


def _has_no_steps(state: Any) -> bool:
    """Return whether a parameter's state is as the constructor made it, as Adagrad's is."""
    step = state.get("step") if isinstance(state, dict) else None
    return not state or is_meta(step) or (step is not None and not step)


def _order(optimizer: Any, saved: Node, filled: Filled) -> tuple[list[int], list[str]]:
    """Return the saved position of each parameter, and why they cannot be paired if they cannot."""
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    homes = [index for index, group in enumerate(groups) for _ in group["params"]]
    in_order = list(range(len(params)))
    positions = {tensor_key(param): index for index, param in enumerate(params)}
    places = {name: positions.get(tensor_key(array)) for name, array in filled.arrays.items()}
    theirs: list[Any] = list(parts(recipe_of(saved).get("names")).values())
    if len(theirs) != len(params) or not any(name in places for name in theirs):
        theirs = [n for group in _groups(saved) for n in parts(group.get("param_names")).values()]
        ours = [name for group in groups for name in group.get("param_names", ())]
        if not (len(set(ours)) == len(theirs) == len(params) and set(ours) == set(theirs)):
            return in_order, _doubts(places, homes, filled.names)
        places = {name: index for index, name in enumerate(ours)}
    found = {place: at for at, name in enumerate(theirs) if (place := places.get(name)) is not None}
    # Parameters with no name on one side keep their order.
    left = iter(sorted(set(in_order) - set(found.values())))
    order = [found[index] if index in found else next(left) for index in in_order]
    known = set(places.values())
    for index, at in enumerate(order):
        if index not in found and index in known and theirs[at] in places:
            return in_order, [
                f"it has the state of {theirs[at]!r}, which the target's does not train"
            ]
        if homes[index] != homes[at]:
            return in_order, [
                f"{theirs[at]!r} is in its group {homes[at]}, and in the target's {homes[index]}"
            ]
    if order != in_order and isinstance(optimizer, import_torch().optim.LBFGS):
        return in_order, ["its history joins the parameters in another order than the target's"]
    return order, []


def _doubts(places: Mapping[Any, int | None], homes: list[int], names: list[str]) -> list[str]:
    """Object to state without names if the optimizer follows a model whose order has changed."""
    ours, theirs = (
        sorted(
            dict.fromkeys([place for name in side if (place := places.get(name)) is not None]),
            key=homes.__getitem__,
        )
        for side in (places, names)
    )
    if ours == theirs or ours != sorted(ours):
        return []
    return [
        "it does not name its parameters, and the saved model has them in another order than the "
        "target. Define them in the saved order, or load the optimizer by itself to go by position"
    ]


def _reordered(saved: Node, order: list[int]) -> Node:
    """Return a saved state dict in which each position has the state that `order` gives it."""
    if order == sorted(order) or not isinstance(saved, MappingNode):
        return saved
    top, groups = parts(saved), _groups(saved)
    keys = [key for group in groups for key in parts(group.get("params")).values()]
    moved = {keys[at]: key for key, at in zip(keys, order, strict=True)}
    states = [(moved.get(key, key), node) for key, node in parts(top["state"]).items()]
    top["state"] = MappingNode("dict", states)
    names = [name for group in groups for name in parts(group.get("param_names")).values()]
    if len(names) == len(order):
        sources = iter(order)
        for group in groups:
            count = len(parts(group["params"]))
            group["param_names"] = SequenceNode(
                "list", [names[next(sources)] for _ in range(count)]
            )
        top["param_groups"] = SequenceNode(
            "list", [MappingNode("dict", list(g.items())) for g in groups]
        )
    return msgspec.structs.replace(saved, items=list(top.items()))


def _groups(saved: Node) -> list[dict[Any, Node]]:
    return [parts(group) for group in parts(parts(saved).get("param_groups")).values()]


def _own_dtypes(optimizer: Any) -> dict[str, str]:
    """Return the dtype of each kind of state that does not have its parameter's."""
    return {
        name: str(part.dtype).removeprefix("torch.")
        for param, state in optimizer.state.items()
        if is_torch(param) and isinstance(state, dict)
        for name, part in state.items()
        if isinstance(name, str) and is_torch(part) and part.dtype != param.dtype
        if not torch_subclass.is_wrapper(part)
    }


def _is_lazy(param: Any) -> bool:
    return bool(import_torch().nn.parameter.is_lazy(param))
