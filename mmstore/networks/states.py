"""How an object that is not a plain container gives up its state and takes it back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from mmstore.layout.desc import Desc
from mmstore.memory.atoms import Atom
from mmstore.memory.structure import Items, Node, Pairs, Ref, check_depth, parts

# Stands for the node of a part that the source does not have.
ABSENT = Atom("absent", "")

Descs: TypeAlias = Callable[[str], Desc]


@dataclass(frozen=True, slots=True, eq=False)
class Open:
    """Part of a state that takes whatever a source has, where other parts are filled in place.

    An array that `fills` is still filled in place if the source has one just like it.
    """

    value: Any
    fills: bool = False


class Attempt(Protocol):
    """Encodes a value that belongs under `key`, or gives an opaque atom if that cannot be done."""

    def __call__(self, value: Any, key: str, refuse: Callable[[Any], bool]) -> Node: ...


class State(NamedTuple):
    """An object as a tree of containers, arrays and other objects."""

    tree: Any
    # Takes the tree once it is filled. Returns a replacement, or None if the object was changed.
    restore: Callable[[Any], Any]
    # The role of every tensor, or of those under each key.
    roles: str | Mapping[Any, str] | None = None
    # What its tensors load as, where that is not what they are in the tree.
    kind: str | None = None
    # The stored mapping's type and recipe.
    type: str | None = None
    recipe: Callable[[Attempt], Mapping[str, Any]] | None = None
    # What is wrong with the source, found before anything changes.
    objections: Callable[[Descs], Iterable[str]] | None = None
    # The source's node as the tree should be matched against it, if not as it is.
    saved: Node = None
    # Whether the tree's arrays are only copies, and if so of which framework's.
    copies: bool = False
    foreign: str | None = None


def plain_node(value: Any) -> Node:
    """Return the node for a recipe, which is dicts, lists, JSON's scalars and finished nodes."""
    if isinstance(value, Mapping):
        return Pairs("dict", [(key, plain_node(part)) for key, part in value.items()])
    if isinstance(value, list):
        return Items("list", list(map(plain_node, value)))
    node: Node = value
    return node


def recipe_of(node: Node) -> dict[Any, Node]:
    """Return the fields of the recipe of `node`, which are none for anything but an object."""
    return parts(node.recipe) if isinstance(node, Pairs) else {}


def is_code(node: Node) -> bool:
    """Return whether `node` stands for something that a file cannot hold, such as a function."""
    return isinstance(node, Atom) and node.type in ("callable", "opaque", ABSENT.type)


def is_object(node: Node) -> bool:
    """Return whether `node` was an object that only its class could make again."""
    return isinstance(node, Pairs) and node.recipe is not None


def contains(node: Node, test: Callable[[Node], bool], depth: int = 0) -> bool:
    """Return whether `node` or any part of it passes `test`."""
    check_depth(depth)
    return test(node) or any(contains(part, test, depth + 1) for part in parts(node).values())


def is_data(node: Node) -> bool:
    """Return whether `node` can be made again in full from the file alone."""
    return not contains(node, lambda part: is_code(part) or is_object(part))


def is_tensor(node: Node) -> bool:
    """Return whether `node` refers to a tensor."""
    return isinstance(node, Ref)
