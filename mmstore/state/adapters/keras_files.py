"""A Keras model, arranged as Keras's own HDF5 files have it.

`.weights.h5` and `.keras` name each layer by its place among the model's attributes. The legacy
`.h5` lists the layers in order. Each layer takes its values as it does from Keras's own loader.
"""

import collections
import importlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmstore.contents.tree import (
    ABSENT,
    MappingNode,
    Node,
    check_depth,
    contains,
    is_tensor,
    parts,
    references,
)
from mmstore.state.protocol import State

_TOP = "top_level_model_weights"
_OLD_LAYERS = "_layer_checkpoint_dependencies"  # as Keras 2.12 and 2.13 called `layers`


def file_state(keras: Any, layer: Any, saved: Node) -> State | None:
    """Return the state to load into, if `saved` is from one of Keras's own files."""
    top = parts(saved)
    if _listed(saved, "layer_names") or _listed(top.get("model_weights"), "layer_names"):
        return _legacy_state(keras, layer, saved)
    is_ours = "variables" in top or not top.keys() & {"vars", "layers", _OLD_LAYERS}
    return None if is_ours else _state(keras, layer, saved)


def _state(keras: Any, model: Any, saved: Node) -> State:
    saved = _with_tensors(saved, 0)
    theirs = parts(saved).get("optimizer")
    optimizer, stand_in = _optimizers(keras, model, len(references(parts(theirs).get("vars"))))
    tree: dict[str, Any] = {}
    paths = []
    for path, part in _saveables(model, {id(optimizer): stand_in}):
        own: dict[str, Any] = {}
        if references(theirs) or path[:1] != ("optimizer",):
            getattr(part, "save_own_variables", len)(own)
        if own:
            paths.append(path)
            _inside(tree, path)["vars"] = {key: _copy(keras, value) for key, value in own.items()}

    def restore(new: dict[str, Any]) -> None:
        if stand_in is not optimizer:
            optimizer.build(model.trainable_variables)
        found = dict(_saveables(model, {}))
        for path in paths:
            found[path].load_own_variables(_inside(new, path)["vars"])

    # A model that is not compiled has no use for the first. Only Keras 2 wrote the second.
    ignored = {"optimizer", "metrics"} - tree.keys()
    return State(tree, restore, saved=saved, ignored=ignored, foreign="Keras")


def _saveables(model: Any, swaps: dict[int, Any]) -> list[tuple[tuple[str, ...], Any]]:
    """Return the path in a file of each layer, optimizer and so on, where Keras first meets it."""
    saving = importlib.import_module("keras.src.saving.saving_lib")
    saveable = importlib.import_module("keras.src.saving.keras_saveable").KerasSaveable
    seen: dict[int, Any] = {}  # with the values, so that no id is used again

    def visit(value: Any, path: tuple[str, ...], lists: set[int]) -> Iterator[Any]:
        value = swaps.get(id(value), value)
        if isinstance(value, saveable) and id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            for name, part in saving._walk_saveable(value):
                yield from visit(part, (*path, name), set())
        elif isinstance(value, list | tuple | dict) and id(value) not in lists:
            lists.add(id(value))
            used: collections.Counter[str] = collections.Counter()
            for part in value.values() if isinstance(value, dict) else value:
                if isinstance(part, (saveable, list, tuple, dict)):
                    kind = type(part).__name__ if isinstance(part, saveable) else "container"
                    name = saving.naming.to_snake_case(kind)
                    key = f"{name}_{used[name]}" if used[name] else name
                    used[name] += 1
                    yield from visit(part, (*path, key), lists)

    return list(visit(model, (), set()))


def _with_tensors(node: Node, depth: int) -> Node:
    """Return `node` without the groups of layers that have no variables."""
    check_depth(depth)
    if not isinstance(node, MappingNode):
        return node
    pairs = [
        ("layers" if key == _OLD_LAYERS else key, _with_tensors(part, depth + 1))
        for key, part in node.items
        if contains(part, lambda each: not isinstance(each, MappingNode))
    ]
    return MappingNode(node.type, pairs)


def _legacy_state(keras: Any, model: Any, saved: Node) -> State:
    top = parts(saved)
    is_model = not _listed(saved, "layer_names")
    weights = top["model_weights"] if is_model else saved
    groups = parts(weights)
    names = [n for n in _listed(weights, "layer_names") if _listed(groups.get(n), "weight_names")]
    layers = [part for part in model.layers if part.weights] if hasattr(model, "layers") else []
    slots = [
        (name, groups[name], part.trainable_weights + part.non_trainable_weights)
        for name, part in zip(names, layers, strict=False)
    ]
    if _TOP in groups:
        own = model._trainable_variables + model._non_trainable_variables
        slots.append((_TOP, groups[_TOP], own))
    theirs = top.get("optimizer_weights") if is_model else None
    optimizer, stand_in = _optimizers(keras, model, len(_listed(theirs, "weight_names")))
    ignored = {"optimizer_weights"}
    if optimizer is not None and contains(theirs, is_tensor):
        slots.append(("optimizer_weights", theirs, stand_in.variables))
        ignored.clear()
    tree: dict[str, Any] = {}
    sources: dict[str, Node] = {}
    problems = [f"it has {len(names)} layers with weights, the target {len(layers)}"]
    problems *= len(names) != len(layers)
    for name, group, variables in slots:
        if len(keys := _listed(group, "weight_names")) != len(variables):
            problems.append(f"{name!r} has {len(keys)} weights, the target's {len(variables)}")
        elif _is_reordered(keys, [variable.path for variable in variables]):
            problems.append(
                f"{name!r} has its weights in another order than the target's. The file lists the "
                "trainable ones first, so build and freeze the layers as when it was saved"
            )
        for key, variable in zip(keys, variables, strict=False):
            node = group
            for part in key.split("/"):
                node = parts(node).get(part, ABSENT)
            tree[f"{name}/{key}"], sources[f"{name}/{key}"] = _copy(keras, variable), node
    if ignored and theirs is not None:
        sources["optimizer_weights"] = theirs

    def restore(new: dict[str, Any]) -> None:
        if stand_in is not optimizer:
            optimizer.build(model.trainable_variables)
        for name, group, variables in slots:
            variables = optimizer.variables if group is theirs else variables
            for key, variable in zip(_listed(group, "weight_names"), variables, strict=True):
                variable.assign(new[f"{name}/{key}"])
        finalize(model)

    arranged = MappingNode("dict", list(sources.items()))
    return State(
        tree, restore, objections=lambda: problems, saved=arranged, ignored=ignored, foreign="Keras"
    )


def _is_reordered(old: list[str], new: list[str]) -> bool:
    """Return whether two lists of paths evidently name the same variables in different orders.

    Keras numbers layers as they are made, as in `dense_7`, so of those only the order counts.
    """

    def places(paths: list[str], depth: int) -> list[tuple[str, ...]]:
        ends = [path.removesuffix(":0").split("/")[-depth:] for path in paths]
        layers = sorted({end[0] for end in ends}, key=lambda name: (len(name), name))
        kinds, ranks = collections.Counter[str](), {}
        for layer in layers:
            kinds[kind := re.sub(r"_\d+$", "", layer)] += 1
            ranks[layer] = f"{kind} {kinds[kind]}"
        return [(ranks[end[0]], *end[1:]) for end in ends]

    pairs = ((places(old, depth), places(new, depth)) for depth in (1, 2))
    return any(one != other and sorted(one) == sorted(other) for one, other in pairs)


def finalize(layer: Any) -> None:
    """Update the layers that compute from copies of their variables, as Normalization does."""
    for part in layer._flatten_layers():
        if part.built and hasattr(part, "finalize_state"):
            part.finalize_state()


def _optimizers(keras: Any, model: Any, count: int) -> tuple[Any, Any]:
    """Return the model's optimizer, and one like it that has the `count` variables of the file.

    Those may not exist yet, and the target may not change before all has matched.
    """
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        return None, None
    if optimizer.built or not model.built or count <= len(optimizer.variables):
        return optimizer, optimizer
    stand_in = type(optimizer).from_config(optimizer.get_config())
    stand_in.build(model.trainable_variables)
    return optimizer, stand_in


def _listed(node: Node, key: str) -> list[str]:
    """Return the names that the reader of HDF5 has noted on a group, in their order."""
    noted = parts(node.metadata).get(key) if isinstance(node, MappingNode) else None
    return [name for name in parts(noted).values() if isinstance(name, str)]


def _inside(tree: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    for key in path:
        tree = tree.setdefault(key, {})
    return tree


def _copy(keras: Any, value: Any) -> Any:
    """Return the present values, which stay where a partial load has no others."""
    return np.array(keras.ops.convert_to_numpy(value))
