"""Where a walk through a target has got to, and which rule holds there."""

import enum
from typing import Any, NamedTuple

from mmstore.errors import UnsupportedError
from mmstore.memory.structure import MAX_DEPTH, Path, label
from mmstore.memory.view import CPU


class Rule(enum.Enum):
    """Who decides which tensors there are."""

    FIXED = enum.auto()  # in a framework's tree, such as a module's state dict
    TARGET = enum.auto()  # in plain containers, which can also gain plain values
    OBJECT = enum.auto()  # the same, but a placeholder takes what a first step would have made
    SOURCE = enum.auto()  # in what is `Open`


class Place(NamedTuple):
    """A `path` that is `depth` containers and objects down."""

    path: Path = ()
    depth: int = 0
    rule: Rule = Rule.TARGET
    selected: bool = True  # unless `select` has left it out
    device: str = CPU  # of new torch tensors that replace none
    # Optax keeps the caller's own containers in its state, so a load leaves those as they are.
    in_optax: bool = False

    def inside(self, *key: Any) -> "Place":
        """Return the place one level down: under `key`, or with none an object's state."""
        if self.depth > MAX_DEPTH:
            raise UnsupportedError(
                f"{label(self.path[:8])!r} of the target contains itself, or is nested past the "
                f"limit of {MAX_DEPTH} levels"
            )
        return Place(self.path + key, self.depth + 1, *self[2:])
