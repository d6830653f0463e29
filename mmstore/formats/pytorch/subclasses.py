"""A pickled wrapper subclass of torch's `Tensor`, as data that names its classes."""

from typing import Any

from mmstore.contents.quantized import SUBCLASS
from mmstore.contents.scalars import Scalar
from mmstore.errors import UnsupportedError
from mmstore.formats.unpickling.builder import Builder, Unknown, Whole, typed
from mmstore.state.protocol import RecipeWriter
from mmstore.tensor.tensor import Tensor

MAKER = "torch._utils._rebuild_wrapper_subclass"
_MAX_DEPTH = 20  # of the objects in its attributes


def wrapper(
    kind: Unknown,
    state: Any,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    learns: bool,
    builder: Builder,
) -> Whole:
    """Return a tensor of class `kind`, whose `state` is its attributes."""
    if kind.name.startswith("torch.distributed."):
        raise UnsupportedError(f"{kind.name!r:.200} is spread over ranks; gather it before saving")
    attributes = _attributes(state)
    is_parameter = attributes.pop("_is_param", False)
    inner = {name: part for name, part in attributes.items() if _has_tensor(part)}
    rest = _setting({k: v for k, v in attributes.items() if k not in inner}, builder, 0)

    def recipe(writer: RecipeWriter) -> dict[str, Any]:
        outside = {"class": kind.name, "dtype": dtype, "shape": [*shape], "strides": [*strides]}
        own = {"learns": learns} if is_parameter else {}
        return {**outside, **own, "attributes": writer.attempt(rest, "attributes", None)}

    return Whole(SUBCLASS, inner, recipe)


def _attributes(state: Any) -> dict[str, Any]:
    """The state of a class with `__slots__` is a pair."""
    tables = [typed(table or {}, dict) for table in (state if type(state) is tuple else [state])]
    return {typed(name, str): part for table in tables for name, part in table.items()}


def _has_tensor(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_has_tensor, value.values() if type(value) is dict else value))
    return isinstance(value, Tensor | Whole)


def _setting(value: Any, builder: Builder, depth: int) -> Any:
    """Return `value` with a record of each object in it, such as an enum or a dataclass."""
    builder.spend(1)
    if depth > _MAX_DEPTH:
        raise UnsupportedError(f"its attributes are nested past the limit of {_MAX_DEPTH} levels")
    if type(value) in (list, tuple):
        return type(value)([_setting(part, builder, depth + 1) for part in value])
    if type(value) is dict:
        return {key: _setting(part, builder, depth + 1) for key, part in value.items()}
    if isinstance(value, Tensor | Whole):
        raise UnsupportedError("it keeps a tensor inside another object")
    if not isinstance(value, Unknown):
        return value
    if (parts := value.parts) is None:
        return Scalar("callable", value.name)
    builder.spend(value.cost)
    if parts.items or parts.pairs or (parts.args and parts.state is not None):
        raise UnsupportedError(f"one of its attributes {value.reason}")
    name, form, fields = value.name, "call", {"args": parts.args}
    match parts.args:
        case (Unknown() as kind, str(member)) if name == "builtins.getattr":  # some Pythons' enums
            name, form, fields = kind.name, "enum", {"name": member}  # type: ignore[dict-item]
        case ():
            form, fields = "object", _attributes(parts.state)
    return Whole(form, _setting(fields, builder, depth + 1), lambda _: {"class": name})
