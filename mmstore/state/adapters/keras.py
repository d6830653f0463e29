"""The adapter for Keras 3. Variables match by position, as their paths are not stable or unique."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmstore.contents.tree import Node, decode, parts
from mmstore.errors import an
from mmstore.state.adapters.keras_files import file_state, finalize
from mmstore.state.protocol import Descs, Replaceable, State

_NOT_SETTINGS = ("name", "learning_rate")  # the rate is a variable, or a schedule, which is code


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of `value` if it is a Keras layer, model, optimizer, metric or variable."""
    keras = sys.modules["keras"]
    if not hasattr(keras, "Variable"):  # Keras 2, or still being imported
        return None
    if isinstance(value, keras.Variable):

        def restore(new: Any) -> None:
            value.assign(new)

        array = np.empty(value.shape, value.dtype) if descs else value.numpy()
        role = "param" if value.trainable else "aux"
        return State(
            np.asarray(array), restore, role, copies=True, foreign="Keras", is_variable=True
        )
    if isinstance(value, keras.optimizers.Optimizer):
        return _optimizer_state(value, saved)
    if isinstance(value, keras.metrics.Metric):
        return State({"variables": list(value.variables)}, lambda _: None, "aux")
    if not isinstance(value, keras.Layer):
        return None
    return file_state(keras, value, saved) or _layer_state(keras, value, saved, bool(descs))


def _layer_state(keras: Any, layer: Any, saved: Node, loading: bool) -> State:
    names = [variable.name for variable in layer.variables]
    tree: dict[str, Any] = {"variables": list(layer.variables), "names": names}
    wrappers = (
        p for p in layer._flatten_layers() if isinstance(p, keras.layers.TorchModuleWrapper)
    )
    if modules := [wrapper.module for wrapper in wrappers]:  # whose buffers are no variables
        tree["modules"] = modules
    optimizer, theirs = getattr(layer, "optimizer", None), parts(saved).get("optimizer")
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        if loading:
            tree["optimizer"] = Replaceable(None)  # a model that is not compiled has no use for it
    elif loading and not optimizer.built and layer.built and parts(theirs).get("built"):
        # Its variables do not exist yet, and the target may not change before all has matched.
        tree["optimizer"] = type(optimizer).from_config(optimizer.get_config())
        tree["optimizer"].build(layer.trainable_variables)
    elif not loading or theirs is not None:
        tree["optimizer"] = optimizer
    stand_in = tree.get("optimizer")

    def objections() -> Iterator[str]:
        old = list(parts(parts(saved).get("names")).values())
        if old != names and sorted(map(str, old)) == sorted(names):
            yield f"its variables are in the order {old}, the target's {names}"

    def restore(_: object) -> None:
        if optimizer is not None and stand_in is not optimizer and hasattr(stand_in, "variables"):
            _set_settings(optimizer, _settings(stand_in))
            optimizer.build(layer.trainable_variables)
            optimizer.set_weights([variable.numpy() for variable in stand_in.variables])  # type: ignore[union-attr]
        finalize(layer)

    return State(tree, restore, objections=objections, foreign="Keras")


def _optimizer_state(optimizer: Any, saved: Node) -> State:
    kind = type(optimizer).__name__

    def objections() -> Iterator[str]:
        if (theirs := decode(parts(saved).get("class", kind))) != kind:
            yield f"it is {an(theirs)}, the target {an(kind)}"
        if parts(saved).get("built") and not optimizer.built:
            yield "the target is not built; call optimizer.build(model.trainable_variables) first"

    tree = {
        "class": kind,
        "built": optimizer.built,
        "settings": Replaceable(_settings(optimizer)),  # each release has others
        "variables": list(optimizer.variables),
    }
    return State(
        tree,
        lambda new: _set_settings(optimizer, new["settings"]),
        "optimizer",
        objections=objections,
        foreign="Keras",
    )


def _settings(optimizer: Any) -> dict[str, Any]:
    """Return the numbers that steer an optimizer, such as its betas and its weight decay."""
    return {
        name: value
        for name, value in optimizer.get_config().items()
        if isinstance(value, int | float | None)
        and name not in _NOT_SETTINGS
        and name in vars(optimizer)
    }


def _set_settings(optimizer: Any, settings: dict[str, Any]) -> None:
    for name in _settings(optimizer).keys() & settings.keys():
        setattr(optimizer, name, settings[name])
