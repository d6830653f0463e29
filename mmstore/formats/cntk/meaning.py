"""What a CNTK dictionary is: a model, a trainer's state, or a user's own values."""

from typing import Any, TypeVar

from mmstore.buffers.base import View
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Encoder, Node, Path, TensorRef, label
from mmstore.formats.protobuf import CutShort, Invalid
from mmstore.native.records import MAX_MANIFEST

T = TypeVar("T")

_MODEL = {"inputs", "primitive_functions", "root", "type", "uid", "version"}
_TRAINER = {
    "DistributedState": "distributed_state",
    "ExternalState": "external_state",
    "Learners": "learners",
    "Version": "version",
}
_INPUT, _PARAMETER, _CONSTANT = 0, 2, 3
_ROLES = {_PARAMETER: "param", _CONSTANT: "aux"}


class _Arrays(Encoder):
    """Adds each array to `items` under its path. Without `refer`, only its name is left behind."""

    def __init__(self, items: dict[str, Item], *, refer: bool) -> None:
        super().__init__()
        self._items, self._refer, self._room = items, refer, MAX_MANIFEST
        self._clashes: dict[str, int] = {}

    def other(self, value: Any, path: Path) -> Node:
        if not isinstance(value, View):
            return super().other(value, path)
        name = wanted = label(path)
        self._room -= len(name)  # one long key above many arrays would fill the memory
        if self._room < 0:
            raise Invalid(f"its names take more than the limit of {MAX_MANIFEST:,} bytes")
        while name in self._items:
            self._clashes[wanted] = self._clashes.get(wanted, 1) + 1
            name = f"{wanted}~{self._clashes[wanted]}"
        self._items[name] = Item(value, role="optimizer" if path[0] == "learners" else None)
        return TensorRef(name) if self._refer else name


def contents_of(dictionary: dict[str, Any], name: str) -> Contents:
    """Return the contents of the file called `name`."""
    # A file that is cut between two entries is a valid dictionary, so only its keys can tell.
    keys = dictionary.keys()
    if dictionary.get("type") == "CompositeFunction" or keys <= {
        *_MODEL,
        "name",
        "stateful_functions",
    }:
        _require(dictionary, _MODEL)
        return _model(dictionary, name)
    if "Learners" in keys or keys <= _TRAINER.keys():
        # The first trainers wrote no version, and no distributed state.
        _require(dictionary, {*_TRAINER} if "Version" in keys else {"Learners", "ExternalState"})
        renamed = {old: new for old, new in _TRAINER.items() if new not in keys}
        dictionary = {renamed.get(key, key): value for key, value in dictionary.items()}
    items: dict[str, Item] = {}
    return Contents(items, _Arrays(items, refer=True).encode(dictionary), name=name)


def _require(dictionary: dict[str, Any], keys: set[str]) -> None:
    if missing := keys - dictionary.keys():
        raise CutShort(f"it lacks {min(missing)!r}, and so is probably cut short")


def _get(owner: Any, key: str, kind: type[T], default: T | None = None) -> T:
    value = owner.get(key, default) if isinstance(owner, dict) else None
    if not isinstance(value, kind):
        raise Invalid(f"a part of its graph has no {kind.__name__} called {key!r}")
    return value


def _model(graph: dict[str, Any], name: str) -> Contents:
    functions = _get(graph, "primitive_functions", list)
    layers = _layers(functions)
    items: dict[str, Item] = {}
    inputs, seen = {}, set()
    for variable in _get(graph, "inputs", list):
        uid, kind = _get(variable, "uid", str), _get(variable, "kind", int)
        own, shape = _get(variable, "name", str, ""), _get(variable, "shape", tuple)
        if uid in seen:
            raise Invalid(f"two variables have the uid {uid!r}")
        seen.add(uid)
        if kind == _INPUT:
            inputs[uid] = {"name": own, "shape": shape}
        elif kind in _ROLES:
            if not isinstance(view := variable.get("value"), View) or not _fits(view, shape):
                raise Invalid(f"variable {uid!r} has no array of its shape {shape}")
            labels = {"name": own, **layers.get(uid, {})}
            items[uid] = Item(view, None, _ROLES[kind], {k: v for k, v in labels.items() if v})
            variable["value"] = uid
    encoder = _Arrays(items, refer=False)
    attrs = {"inputs": encoder.encode(inputs), "graph": encoder.encode(graph, ("graph",))}
    if users := [_reported(f) for f in functions if f.get("type") == "UserDefinedFunction"]:
        attrs["user_functions"] = encoder.encode(users)
    return Contents(items, attrs=attrs, name=name)


def _fits(view: View, shape: Any) -> bool:
    """Return whether the array has the variable's shape, axes of size 1 aside."""
    stored, stated = ([n for n in sizes if n != 1] for sizes in (view.desc.shape, shape))
    return stored == stated or min(stated, default=0) < 0


def _layers(functions: list[Any]) -> dict[str, dict[str, str]]:
    """Return the name and type of each variable's innermost block, or innermost named one."""
    layers: dict[str, dict[str, str]] = {}
    for function in functions:  # a block comes after those inside it
        if kind := _get(function, "block_function_op_name", str, ""):
            layer = {"layer": _get(function, "name", str, ""), "layer_type": kind}
            for uid in _get(function, "inputs", list):
                if not isinstance(uid, str):
                    raise Invalid("a function's input is not a uid")
                if uid not in layers or (layer["layer"] and not layers[uid]["layer"]):
                    layers[uid] = layer
    return layers


def _reported(function: dict[str, Any]) -> dict[str, Any]:
    """Return what names a user function's code. It is text, and nothing is done with it."""
    state = _get(function, "user_defined_state", dict, {})
    native = bool(_get(function, "native", int, False))
    code = ("module", "op", "deserialize_method") if native else ("module", "class")
    names = {key: state[key] for key in code if isinstance(state.get(key), str)}
    uid, name = _get(function, "uid", str), _get(function, "name", str, "")
    return {"uid": uid, "name": name, "native": native, **names}
