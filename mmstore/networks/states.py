"""How an object that is not a plain container gives up its state and takes it back."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Open(NamedTuple):
    """Part of a state that takes whatever a file has, where other parts are filled in place."""

    value: Any


class State(NamedTuple):
    """An object as a tree of containers and arrays.

    `restore` takes that tree once it has been filled. `roles` is the role of every tensor, or of
    those under each key. `objections` lists what is wrong with a saved tree, given with a `Desc`
    for each tensor.
    """

    tree: Any
    restore: Callable[[Any], object]
    roles: str | Mapping[Any, str] | None = None
    objections: Callable[[Any], Iterable[str]] | None = None


def state_of(value: Any) -> State | None:
    """Return the state of `value`, or `None` if no adapter knows it."""
    if not callable(getattr(type(value), "state_dict", None)):
        return None
    if "torch" in sys.modules:
        from mmstore.networks.torch import torch_state

        if state := torch_state(value):
            return state
    return State(Open(value.state_dict()), lambda tree: value.load_state_dict(tree))
