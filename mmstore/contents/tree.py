"""The tagged tree that holds plain Python values around tensors, with their types and no pickle."""

import argparse
import collections
import functools
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeGuard

import msgspec

from mmstore.contents.configs import (
    Config,
    Mark,
    config_children,
    is_config,
    make_config,
)
from mmstore.contents.partials import (
    PARTIAL,
    NamedFunction,
)
from mmstore.contents.scalars import Scalar, scalar_value
from mmstore.contents.standard import defined_enum
from mmstore.errors import Error, FormatError, UnsupportedError
from mmstore.optional import import_torch

MAX_DEPTH = 100

Path: TypeAlias = tuple[Any, ...]
# Stands for the node of a part that the source does not have.
ABSENT = Scalar("absent", "")
PER_RANK = "per_rank"  # the type of a mapping from each rank of a job to the value that it had
# The type of an entry that cannot be read. Its text is a name, and on the next line the reason.
# One that holds tensors is a mapping of them, whose first part is such a value.
UNKNOWN = "unknown"
CLASS_KEY = "<class>"  # of that first part


# A tree has no cycle. With `gc=False`, a large one does not set off a full garbage collection.
class TensorRef(
    msgspec.Struct, tag="tensor", tag_field="tag", array_like=True, frozen=True, gc=False
):
    """The tensor called `name`."""

    name: str


class SequenceNode(
    msgspec.Struct, tag="sequence", tag_field="tag", array_like=True, frozen=True, gc=False
):
    """A list, a tuple or a set. `fields` has a named tuple's name and then its fields."""

    type: str
    items: "list[Node]"
    fields: tuple[str, ...] = ()


class MappingNode(
    msgspec.Struct, tag="mapping", tag_field="tag", array_like=True, frozen=True, gc=False
):
    """A mapping, or an object as the mapping of its parts.

    `metadata` is what torch hangs on a state dict. `recipe` says what the object was, and may
    refer to more tensors.
    """

    type: str
    items: "list[tuple[Node, Node]]"
    metadata: "Node" = None
    recipe: "Node" = None


Node: TypeAlias = bool | int | float | str | TensorRef | Scalar | SequenceNode | MappingNode | None

CONTAINERS = (dict, list, tuple, Mapping, argparse.Namespace)

# Commonest by far, and no subclass, so they are spared the questions that other values are asked.
BARE = frozenset([dict, list, tuple])
SCALARS = frozenset([bool, int, float, str, type(None)])

_VALUE = operator.itemgetter(1)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS = {"ordered_dict": collections.OrderedDict, "counter": collections.Counter, "dict": dict}
# What a file can name as the factory of a defaultdict. Any other is code.
FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        bool,
        int,
        float,
        str,
        collections.deque,
        *_SEQUENCES.values(),
        *MAPPINGS.values(),
    )
}


def is_mapping(node: Node) -> TypeGuard[MappingNode]:
    """Return whether keys can be added to `node` and removed from it."""
    return isinstance(node, MappingNode) and node.type in (*MAPPINGS, "default_dict", "namespace")


def label(path: Path) -> str:
    """Return the name of the value at `path`.

    >>> label(("model", "fc.weight")), label(())
    ('model/fc.weight', 'tensor')
    """
    text = "/".join(map(str, path)) if path else "tensor"
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the key and the value of each part of a mapping, a namespace or a sequence."""
    if isinstance(value, dict):  # which is much the quickest to tell
        return iter(value.items())
    if type(value) not in BARE and is_config(value):
        return config_children(value)
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, argparse.Namespace):
        return iter(vars(value).items())
    return zip(getattr(value, "_fields", range(len(value))), value, strict=True)


class Decoder:
    """Turns nodes into Python values. Without `torch`, its types come back as plain ones."""

    def __init__(self, tensor: Callable[[str], Any] | None = None, *, torch: bool = True) -> None:
        self.tensor, self.torch = tensor, torch

    def decode(self, node: Node, path: Path = ()) -> Any:
        """Return the value of `node`, or raise `FormatError`."""
        if isinstance(node, TensorRef):
            if self.tensor is None:
                raise FormatError(f"tensor {node.name!r} stands where only plain values can")
            return self.tensor(node.name)
        if not isinstance(node, (Scalar, SequenceNode, MappingNode)):
            return node
        check_depth(len(path))
        try:
            return self.unknown(node, path) if node.type == UNKNOWN else self.build(node, path)
        except Error:
            raise
        except (
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            RuntimeError,
            struct.error,
        ) as error:
            raise FormatError(
                f"the stored {node.type!r} at {label(path)!r} is invalid ({error!r})"
            ) from error

    def unknown(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        """Refuse an entry that cannot be read. A subclass may give something in its place."""
        raise unknown_error(node, path)

    def build(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        """Return the value of a tagged node. A subclass adds objects by overriding this."""
        if isinstance(node, Scalar):
            try:
                return scalar_value(node, self.torch)
            except UnsupportedError as error:
                raise named(error, path) from None
        if is_config_node(node):
            return make_config(self.config(node, path))
        values = {key: self.decode(part, (*path, key)) for key, part in parts(node, path).items()}
        if isinstance(node, SequenceNode):
            return _sequence(node, list(values.values()), self.torch)
        if node.type == PARTIAL:
            return self.partial(node, values)
        if node.metadata is None:
            return _mapping(node, values, None)
        return _mapping(node, values, decode(node.metadata, path=(*path, "_metadata")))

    def config(self, node: Any, path: Path) -> Config:
        """Return the data of a node that was saved from a config."""
        check_depth(len(path))
        values = {
            key: (self.config if is_config_node(part) else self.decode)(part, (*path, key))
            for key, part in parts(node, path).items()
        }
        if type(node) is MappingNode:
            return Config(values, msgspec.json.decode(str(node.metadata), type=Mark))
        items = _SEQUENCES[node.type](values.values())
        return Config(items, msgspec.json.decode(node.fields[0], type=Mark))

    def partial(self, node: MappingNode, fields: dict[str, Any]) -> Any:
        """Return a partial, which raises when it is called if it is not what was saved."""
        name = str(fields["func"])
        function = scalar_value(Scalar("function", name), self.torch)
        if contains(node, self.is_approximate):
            function = NamedFunction(name, "the class of an object among its arguments")
        return functools.partial(function, *fields["args"], **fields["keywords"])

    def is_approximate(self, node: Node) -> bool:
        """Return whether `node` decodes to something that only describes what was saved."""
        if isinstance(node, Scalar) and node.type == "enum_member":
            return defined_enum(node.text.partition(":")[0]) is None
        return is_object(node) or is_code(node)


def decode(node: Node, *, path: Path = ()) -> Any:
    """Return the value of a node that holds no tensor."""
    return Decoder().decode(node, path)


def parts(node: Node, path: Path = ()) -> dict[Any, Node]:
    """Return the parts of a mapping or a sequence by key. Any other node has none."""
    if isinstance(node, SequenceNode):
        named = len(set(node.fields[1:])) == len(node.items)
        return dict(zip(node.fields[1:] if named else itertools.count(), node.items, strict=False))
    if not isinstance(node, MappingNode):
        return {}
    try:
        found = {k if type(k) is str else _key(k, path): v for k, v in node.items}
    except Error:
        raise
    except (TypeError, ValueError):
        found = {}
    if len(found) < len(node.items):
        raise FormatError(
            f"the mapping at {label(path)!r} has a key that is repeated or unhashable"
        )
    return found


def _key(node: Node, path: Path) -> Any:
    if type(node) is int:
        return node
    return Decoder(torch=bool(sys.modules.get("torch"))).decode(node, (*path, ""))


def check_depth(depth: int) -> None:
    """Refuse a stored structure that is nested too deeply."""
    if depth > MAX_DEPTH:
        raise FormatError(f"the structure is nested past the limit of {MAX_DEPTH} levels")


def references(node: Node, *, recipes: bool = True) -> list[str]:
    """Return the name of each tensor under `node`, with or without those in recipes."""
    names: list[str] = []
    _collect([node], names, 0, recipes)
    return names


def _collect(nodes: Iterable[Node], names: list[str], depth: int, recipes: bool) -> None:
    for node in nodes:
        if type(node) is TensorRef:
            names.append(node.name)
        elif type(node) is MappingNode:
            check_depth(depth)
            _collect(map(_VALUE, node.items), names, depth + 1, recipes)
            if recipes and node.recipe:
                _collect([node.recipe], names, depth + 1, recipes)
        elif type(node) is SequenceNode:
            check_depth(depth)
            _collect(node.items, names, depth + 1, recipes)


def map_references(node: Node, change: Callable[[TensorRef], Node]) -> Node:
    """Return `node` with what `change` gives for each tensor, those in recipes included."""
    if isinstance(node, TensorRef):
        return change(node)
    if isinstance(node, SequenceNode):
        return SequenceNode(
            node.type, [map_references(item, change) for item in node.items], node.fields
        )
    if isinstance(node, MappingNode):
        pairs = [(key, map_references(part, change)) for key, part in node.items]
        return MappingNode(node.type, pairs, node.metadata, map_references(node.recipe, change))
    return node


def _sequence(node: SequenceNode, items: list[Any], torch: bool) -> Any:
    if node.type == "torch.Size":
        return import_torch().Size(items) if torch else tuple(items)
    if node.type == "namedtuple":
        # Finding the original class would take an import, so this is a new one just like it.
        return _namedtuple(node.fields)._make(items)
    return _SEQUENCES[node.type](items)


@functools.lru_cache(256)
def _namedtuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(fields[0], fields[1:], rename=True)


def _mapping(node: MappingNode, pairs: dict[Any, Any], metadata: Any) -> Any:
    if node.type == "namespace":
        namespace = argparse.Namespace()
        vars(namespace).update(pairs)
        return namespace
    if node.type == "default_dict":
        return collections.defaultdict(FACTORIES[metadata], pairs)
    mapping = MAPPINGS.get(node.type, dict)(pairs)  # an object is the dict of its parts
    if metadata is not None and node.type == "ordered_dict":
        mapping._metadata = metadata
    return mapping


_BRANCHES = (SequenceNode, MappingNode)


def plain_node(value: Any) -> Node:
    """Return the node for a recipe, which is dicts, lists, JSON's scalars and finished nodes."""
    if type(value) is dict:
        return MappingNode("dict", [(key, plain_node(part)) for key, part in value.items()])
    if type(value) is list:
        return SequenceNode("list", list(map(plain_node, value)))
    node: Node = value
    return node


def recipe_of(node: Node) -> dict[Any, Node]:
    """Return the fields of the recipe of `node`, which are none for anything but an object."""
    return parts(node.recipe) if isinstance(node, MappingNode) and node.recipe else {}


def is_code(node: Node) -> bool:
    """Return whether `node` stands for something that a file cannot hold, such as a function."""
    return isinstance(node, Scalar) and node.type in ("callable", "opaque", ABSENT.type)


def is_object(node: Node) -> bool:
    """Return whether `node` was an object that only its class could make again."""
    return (
        isinstance(node, MappingNode) and bool(node.recipe) and not recipe_of(node).keys() <= {"id"}
    )


def contains(node: Node, test: Callable[[Node], bool], depth: int = 0) -> bool:
    """Return whether `node` or any part of it passes `test`."""
    if test(node):
        return True
    if isinstance(node, _BRANCHES) and node.items:
        check_depth(depth + 1)
        for item in node.items:
            part = item[1] if isinstance(item, tuple) else item
            if contains(part, test, depth + 1) if isinstance(part, _BRANCHES) else test(part):
                return True
    return False


def is_data(node: Node) -> bool:
    """Return whether `node` can be made again in full from the file alone."""
    return not contains(node, _is_not_data)


def _is_not_data(node: Node) -> bool:
    if isinstance(node, Scalar):
        return node.type == UNKNOWN or is_code(node)
    return is_object(node)


def is_unknown(node: Node) -> bool:
    """Return whether `node` is an entry that cannot be read."""
    return isinstance(node, Scalar | MappingNode) and node.type == UNKNOWN


def unknown_parts(node: Node) -> tuple[str, str]:
    """Return the quoted name of what an entry that cannot be read was, and the reason."""
    first = node.items[0][1] if isinstance(node, MappingNode) and node.items else node
    name, _, reason = (first.text if isinstance(first, Scalar) else "").partition("\n")
    return name, reason


def unknown_error(node: Node, path: Path) -> UnsupportedError:
    """Return the error for asking for an entry that cannot be read."""
    reason = unknown_parts(node)[1]
    if isinstance(node, MappingNode):
        reason += ". `mmstore.open` gives the tensors in it"
    name = label(path).removesuffix(f"/{CLASS_KEY}")  # as `exclude` takes it
    if not path or name == CLASS_KEY:
        return UnsupportedError(f"it {reason}")
    return UnsupportedError(
        f"{name!r:.200} {reason}. To read the rest, leave it out with `select` or `exclude`"
    )


def is_config_node(node: Node) -> bool:
    """Return whether `node` was a config of OmegaConf's."""
    if type(node) is MappingNode:
        return node.type == "dict" and type(node.metadata) is str
    return type(node) is SequenceNode and node.type in ("list", "tuple") and bool(node.fields)


def without_configs(node: Node, depth: int = 0) -> Node:
    """Return `node` as plain containers, if it was a config."""
    if not is_config_node(node):
        return node
    check_depth(depth)
    if type(node) is MappingNode:
        return MappingNode("dict", [(k, without_configs(v, depth + 1)) for k, v in node.items])
    assert type(node) is SequenceNode
    return SequenceNode(node.type, [without_configs(item, depth + 1) for item in node.items])


def is_partial_node(node: Node) -> bool:
    """Return whether `node` was a `functools.partial`."""
    return type(node) is MappingNode and node.type == PARTIAL


def is_per_rank(node: Node) -> TypeGuard[MappingNode]:
    """Return whether `node` stands for values that differed between the ranks that saved them."""
    return isinstance(node, MappingNode) and node.type == PER_RANK


def is_tensor(node: Node) -> bool:
    """Return whether `node` refers to a tensor."""
    return isinstance(node, TensorRef)


def named(error: Error, path: Path) -> Error:
    """Return `error` with the name of the value that caused it."""
    return type(error)(f"{label(path)!r}: {error}")
