"""The adapter for Keras 3. Variables match by position, as their paths are not stable or unique."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmstore.memory.structure import Node, parts
from mmstore.networks.states import Open, State


def state_of(value: Any, saved: Node, loading: bool) -> State | None:
    """Return the state of `value` if it is a Keras layer, model, optimizer, metric or variable."""
    keras = sys.modules["keras"]
    if not hasattr(keras, "Variable"):  # Keras 2, or still being imported
        return None
    if isinstance(value, keras.Variable):

        def restore(new: Any) -> None:
            value.assign(new)

        array = np.empty(value.shape, value.dtype) if loading else value.numpy()
        role = "param" if value.trainable else "aux"
        return State(np.asarray(array), restore, role, copies=True, foreign="Keras")
    if isinstance(value, keras.optimizers.Optimizer):
        return _optimizer_state(value, saved)
    if isinstance(value, keras.metrics.Metric):
        return State({"variables": list(value.variables)}, _nothing, "aux")
    if not isinstance(value, keras.Layer):
        return None
    tree: dict[str, Any] = {"variables": list(value.variables)}
    optimizer, theirs = getattr(value, "optimizer", None), parts(saved).get("optimizer")
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        if loading:
            tree["optimizer"] = Open(None)  # a model that is not compiled has no use for it
    elif not loading or theirs is not None:
        if not optimizer.built and value.built and parts(theirs).get("built"):
            optimizer.build(value.trainable_variables)  # as its first step would
        tree["optimizer"] = optimizer
    return State(tree, _nothing, foreign="Keras")


def _optimizer_state(optimizer: Any, saved: Node) -> State:
    def objections(_: object) -> Iterator[str]:
        if parts(saved).get("built") and not optimizer.built:
            yield "the target is not built; call optimizer.build(model.trainable_variables) first"

    tree = {"built": optimizer.built, "variables": list(optimizer.variables)}
    return State(tree, _nothing, "optimizer", objections=objections, foreign="Keras")


def _nothing(_: object) -> None:
    """Restore a list of variables, each of which has already restored itself."""
