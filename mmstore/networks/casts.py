"""The casts that filling a target implies, which are checked before it changes."""

from collections.abc import Iterator
from typing import Any

from mmstore.layout.dtypes import DType, as_dtype
from mmstore.memory.contents import Contents
from mmstore.memory.imported import if_imported
from mmstore.memory.lossy import Cast, check_casts
from mmstore.memory.structure import Node, parts, references
from mmstore.networks.matching import Match
from mmstore.networks.states import recipe_of


def check_match(contents: Contents, match: Match) -> None:
    """Raise `MismatchError` if a fetched tensor has a value that its target's dtype cannot hold."""
    items = match.items
    wanted = [(name, slot.target.desc.dtype) for name, slot in match.slots]
    casts = [
        Cast(name.rstrip("\0"), items[name].view, dtype)
        for name, dtype in [*wanted, *optimizer_casts(contents, match)]
        if items[name].view.desc.dtype != dtype
    ]
    check_casts(contents.name, casts)


def optimizer_casts(contents: Contents, match: Match) -> Iterator[tuple[str, DType]]:
    """Yield each tensor of a torch optimizer's state, and what `load_state_dict` will make it."""
    optimizer = if_imported("torch.optim", "Optimizer")
    for value, state, path in match.states:
        if isinstance(value, optimizer):
            node = contents.whole_structure()
            for key in path:
                node = parts(node).get(key)
            found = _state_dtypes(value, node if state.saved is None else state.saved, node)
            yield from ((name, dtype) for name, dtype in found if name in match.fresh)


def _state_dtypes(optimizer: Any, node: Node, whole: Node) -> Iterator[tuple[str, DType]]:
    states, groups = (parts(parts(node).get(key)) for key in ("state", "param_groups"))
    keys = [key for group in groups.values() for key in parts(parts(group).get("params")).values()]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    kept = {"step", *parts(recipe_of(whole).get("dtypes"))}
    for key, param in zip(keys, params, strict=False):
        if isinstance(key, int | str) and param.is_floating_point():
            for field, part in parts(states.get(key)).items():
                if field not in kept:
                    yield from ((name, as_dtype(param.dtype)) for name in references(part))
