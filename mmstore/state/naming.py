"""What a match does about names on the target's side: wrappers, and `exclude`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from mmstore.contents.moves import is_branch, with_part, with_recipe
from mmstore.contents.names import Exclusion
from mmstore.contents.table import Table
from mmstore.contents.tree import (
    ABSENT,
    CONTAINERS,
    MAX_DEPTH,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    children,
    label,
    parts,
    recipe_of,
    references,
)
from mmstore.interop.torch import is_torch
from mmstore.optional import if_imported
from mmstore.state import wrappers
from mmstore.state.protocol import Replaceable, tensor_key
from mmstore.state.targets import Assignment


class Naming:
    """Puts saved nodes under the target's keys, and keeps count of what is excluded.

    `left_out` has the target's excluded parts by name, and `spared` the saved tensors for those.
    """

    def __init__(
        self, top: Node, items: Table, assignment: Assignment, exclusion: Exclusion, renamed: bool
    ) -> None:
        self._top, self._items, self._assignment = top, items, assignment
        self._exclusion, self._is_renamed = exclusion, renamed
        self._module = if_imported("torch.nn", "Module")
        self._optimizer = if_imported("torch.optim", "Optimizer")
        self.is_rekeyed = False  # whether the two sides differ in their wrappers
        self.left_out: dict[str, Any] = {}
        self.spared: set[str] = set()

    def for_object(self, value: Any, saved: Node, path: Path) -> Node:
        """Return `saved` as the adapter of a torch module or optimizer is to see it."""
        if isinstance(value, self._module):
            node = self._or_flat(saved, path)
            new, doubts = wrappers.for_module(value, node, is_renamed=self._is_renamed)
            return self._chosen(saved, node, new, doubts, path)
        if isinstance(value, self._optimizer):
            return self._without_shapes(wrappers.for_optimizer(value, saved))
        return self.closed(saved) if value is None else saved

    def for_keys(self, keys: Mapping[Any, Any], saved: Node, path: Path) -> Node:
        """Return `saved` under the `keys` of a dict that may be a wrapper's state dict."""
        node = self._or_flat(saved, path)
        new, doubts = wrappers.for_keys(keys, node)
        return self._chosen(saved, node, new, doubts, path)

    def _or_flat(self, saved: Node, path: Path) -> Node:
        return self._flat.get(label(path)) if saved is ABSENT and path else saved

    def _chosen(self, saved: Node, node: Node, new: Node, doubts: list[str], path: Path) -> Node:
        problem = (
            "it may be a wrapper's prefix or the target's own child, and neither fits all names "
            "under it. Say which with `rename`, or `exclude` those that do not belong"
        )
        self._assignment.problems += [(label((*path, f"{p}.")), problem) for p in doubts]
        if new is node:
            return saved
        self.is_rekeyed |= parts(new).keys() != parts(node).keys()
        return new

    @functools.cached_property
    def _flat(self) -> dict[str, Node]:
        """The state dicts that a flat file has under whole names, such as `model/fc.weight`."""
        found: dict[str, list[tuple[Node, Node]]] = {}
        for name, node in parts(self._top).items():
            if type(name) is str and "/" in name and type(node) is TensorRef:
                folder, _, key = name.rpartition("/")
                found.setdefault(folder, []).append((key, node))
        return {folder: MappingNode("dict", items) for folder, items in found.items()}

    def excluded(self, ours: Mapping[Any, Any], theirs: Mapping[Any, Node], path: Path) -> set[Any]:
        """Return the keys of a container of the target that are to stay as they are."""
        keys = self._exclusion.among(path, ours) if self._exclusion else set()
        for key in keys:
            self.left_out[label((*path, key))] = ours[key]
            self.spared.update(references(theirs.get(key)))
        return keys

    def closed(self, saved: Node) -> Node:
        """Return a node that is to be made anew, without the gaps that `exclude` has left in it."""
        if not (self._exclusion and is_branch(saved)):
            return saved
        if isinstance(saved, SequenceNode):
            items = [None if part is ABSENT else self.closed(part) for part in saved.items]
            return msgspec.structs.replace(saved, items=items)
        assert isinstance(saved, MappingNode)
        pairs = [(key, self.closed(part)) for key, part in saved.items if part is not ABSENT]
        return msgspec.structs.replace(saved, items=pairs)

    def _without_shapes(self, optimizer: Node) -> Node:
        """Forget the shapes of excluded parameters, which the target's need not have."""
        recipe = recipe_of(optimizer) if self._exclusion else {}
        if not (isinstance(optimizer, MappingNode) and "shapes" in recipe):
            return optimizer
        names = parts(recipe.get("names")).items()
        gone = {at for at, name in names if isinstance(name, str) and name not in self._items}
        shapes = {at: shape for at, shape in parts(recipe["shapes"]).items() if at not in gone}
        return with_recipe(optimizer, {**recipe, "shapes": shapes})

    def without_state(self, optimizer: Any, saved: Node) -> Node:
        """Leave out the state of excluded parameters. `saved` has them in the target's order."""
        if not (self.left_out and isinstance(optimizer, self._optimizer)):
            return saved
        out = {tensor_key(tensor) for _, tensor in self.tensors_left_out()}
        top = parts(saved)
        groups = parts(top.get("param_groups")).values()
        keys = [key for group in groups for key in parts(parts(group).get("params")).values()]
        params = [param for group in optimizer.param_groups for param in group["params"]]
        gone = [key for key, param in zip(keys, params, strict=False) if tensor_key(param) in out]
        if not gone or not isinstance(state := top.get("state"), MappingNode):
            return saved
        self.spared.update(n for key, part in state.items if key in gone for n in references(part))
        kept = [pair for pair in state.items if pair[0] not in gone]
        return with_part(saved, "state", MappingNode("dict", kept + [(k, ABSENT) for k in gone]))

    def tensors_left_out(self) -> list[tuple[str, Any]]:
        """Return the excluded torch tensors, but for those that are filled through a tie."""
        found = [(n, t) for n, value in self.left_out.items() for t in self._tensors(value, 0)]
        filled = [dest.value for _, dest in self._assignment.pairs] if found else []
        keys = set(map(tensor_key, filled))
        return [(name, tensor) for name, tensor in found if tensor_key(tensor) not in keys]

    def _tensors(self, value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, self._module):
            yield from value.parameters()
        elif isinstance(value, CONTAINERS) and depth < MAX_DEPTH:
            for _, part in children(value):
                yield from self._tensors(part, depth + 1)
        elif is_torch(value):
            yield value


def as_it_is(value: Any) -> Any:
    """Return what an excluded part of a state's tree goes back as."""
    return value.value if isinstance(value, Replaceable) else value
