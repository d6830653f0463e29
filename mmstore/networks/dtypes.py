"""Which tensors the `dtype` of `save` and `load` casts."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from mmstore.errors import MismatchError, UnsupportedError
from mmstore.layout.dtypes import DType, as_dtype, check_cast, is_float
from mmstore.memory.contents import Contents
from mmstore.memory.reading import listing
from mmstore.memory.structure import Items, Node, Pairs, check_depth, parts, references
from mmstore.networks.selecting import matcher
from mmstore.networks.states import recipe_of

# One floating type for the weights, or any type for each name glob.
Choice: TypeAlias = DType | dict[str, DType] | None

# Plain containers have no roles, so only convention tells what is an optimizer's.
_OPTIMIZER_KEY = re.compile(
    r"(^|[/.])((opt_state|optim|optimizers?)(_state\w*)?[/.]"
    r"|((max_)?exp_avg(_sq)?|exp_inf|momentum_buffer|square_avg|step)$)"
)
_STATE_DICT_KEYS = {"state", "param_groups"}


def as_choice(dtype: Any) -> Choice:
    """Return the argument `dtype` with NumPy's types, or raise `UnsupportedError`."""
    if dtype is None:
        return None
    if isinstance(dtype, Mapping):
        return {glob: as_dtype(each) for glob, each in dtype.items()}
    if not is_float(floats := as_dtype(dtype)):
        raise UnsupportedError(
            f"`dtype` casts floating tensors to another floating type, not to {floats}; "
            f"name the tensors for any other cast, as in dtype={{'labels': '{floats}'}}"
        )
    return floats


def with_casts(contents: Contents, choice: Choice) -> Contents:
    """Return `contents` with a `cast` for each tensor that `choice` takes."""
    if choice is None:
        return contents
    if isinstance(choice, dict):
        casts = _named(contents, choice)
    else:
        casts = dict.fromkeys(_weights(contents), choice)
    items = {name: item._replace(cast=casts.get(name)) for name, item in contents.items.items()}
    return dataclasses.replace(contents, items=items)


def names_for(glob: str, contents: Contents, option: str) -> list[str]:
    """Return the tensors that a glob in the argument `option` names, which must be some."""
    names = [glob] if glob in contents.items else list(filter(matcher([glob]), contents.items))
    if not names:
        raise MismatchError(
            f"{contents.name}: the glob {glob!r} in `{option}` matches no tensor; "
            f"the names are {listing(list(contents.items))}"
        )
    return names


def _named(contents: Contents, choice: Mapping[str, DType]) -> dict[str, DType]:
    casts: dict[str, DType] = {}
    for glob, dtype in choice.items():
        casts = dict.fromkeys(names_for(glob, contents, "dtype"), dtype) | casts
    for name, dtype in casts.items():
        try:
            check_cast(contents.items[name].view.desc.dtype, dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{contents.name}: {name!r}: {error}") from None
    return casts


def _weights(contents: Contents) -> Iterator[str]:
    """Yield the floating tensors that a change of precision is meant for.

    Second moments vanish in float16 and step counts stall. A table that a constructor computes
    would differ from the constructor's own. An 8-bit float is quantized, and would only grow.
    """
    spared = set(_spared(contents.structure, 0))
    for name, item in contents.items.items():
        is_optimizers = item.role == "optimizer" or (not item.role and _OPTIMIZER_KEY.search(name))
        is_wide = is_float(dtype := item.view.desc.dtype) and dtype.itemsize > 1
        if is_wide and not is_optimizers and name not in spared:
            yield name


def _spared(node: Node, depth: int) -> Iterator[str]:
    """Yield the tensors of torch optimizers' state dicts, and buffers that are not persistent."""
    check_depth(depth)
    inner: list[Node] = node.items if isinstance(node, Items) else []
    if isinstance(node, Pairs):
        if {key for key, _ in node.items if isinstance(key, str)} >= _STATE_DICT_KEYS:
            yield from references(node)
            return
        for module in parts(recipe_of(node).get("modules")).values():
            yield from references(parts(module).get("buffers"))
        inner = [node.recipe, *[part for _, part in node.items]]
    for part in inner:
        if isinstance(part, Items | Pairs):
            yield from _spared(part, depth + 1)
