"""Taking a tree apart into named leaves, and putting those together under other names."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import msgspec

from mmstore.contents.configs import Mark
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    MAX_DEPTH,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    check_depth,
    is_config_node,
    is_mapping,
    label,
    map_references,
    parts,
    plain_node,
    recipe_of,
    references,
)
from mmstore.errors import MismatchError

# Activation checkpointing and FSDP leave these out of a state dict, but not out of a recipe.
_UNLISTED = re.compile(r"(?:^|\.)_(?:checkpoint|fsdp)_wrapped_module(?=\.|$)")
_OBSTACLE = "its parts have been given other names"
# A key, its stored form, and the depth of the old key that it stands for.
_Step: TypeAlias = tuple[Any, Node, int | None]


class Leaf(NamedTuple):
    """What has a name and is not taken apart. `path` leads to it through the containers `owners`.

    `keys` is the path as it is stored. State that a module keeps outside its state dict is in a
    `table` of its recipe.
    """

    name: str
    node: Node
    path: Path = ()
    keys: tuple[Node, ...] = ()
    owners: tuple[Node, ...] = ()
    table: str | None = None

    def inside(self, key: Any, stored: Node, node: Node, table: str | None = None) -> "Leaf":
        """Return a part of this container."""
        path, owners = (*self.path, key), (*self.owners, self.node)
        return Leaf(label(path), node, path, (*self.keys, stored), owners, table)


def is_branch(node: Node) -> bool:
    """Return whether the parts of `node` have names. A sparse tensor is nothing in part."""
    if isinstance(node, SequenceNode):
        is_nest = any(isinstance(i, TensorRef | SequenceNode | MappingNode) for i in node.items)
        return is_nest and node.type in ("list", "tuple", "namedtuple")
    return is_mapping(node) or (isinstance(node, MappingNode) and node.type == "object")


def leaves(node: Node) -> list[Leaf]:
    """Return the tensors and the other values under `node`, in order."""
    return list(_leaves(Leaf(label(()), node)))


def places(node: Node) -> dict[str, Leaf]:
    """Return every leaf and container under `node`, by name."""
    found = list(branches(Leaf("", node)))
    for here in found:
        check_depth(len(here.path))
        found += () if here.table else branches(here)
    return {here.name: here for here in found}


def _leaves(here: Leaf) -> Iterator[Leaf]:
    check_depth(len(here.path))
    if not (inner := list(branches(here))):
        yield here
    for part in inner:
        yield from [part] if part.table else _leaves(part)


def branches(here: Leaf) -> Iterator[Leaf]:
    """Yield what is directly under a container."""
    if not is_branch(node := here.node):
        return
    found = parts(node, here.path)
    stored = [key for key, _ in node.items] if isinstance(node, MappingNode) else found
    for (key, part), key_node in zip(found.items(), stored, strict=True):
        yield here.inside(key, key_node, part)
    for prefix, module in modules_of(node).items():
        for table, name, part in _state_in(parts(module)):
            key = dotted(prefix, name)
            yield here.inside(key, key, part, table)


def modules_of(node: Node) -> dict[str, Node]:
    """Return the recipe of each torch module in `node`, by its prefix in the state dict."""
    found = parts(recipe_of(node).get("modules")).items()
    return {listed(str(prefix)): module for prefix, module in found}


def listed(prefix: str) -> str:
    """Return a module's path as a state dict has it.

    >>> listed("0._checkpoint_wrapped_module.norm")
    '0.norm'
    """
    return _UNLISTED.sub("", prefix).removeprefix(".") if "_wrapped_" in prefix else prefix


def _state_in(module: dict[Any, Node]) -> Iterator[tuple[str, str, Node]]:
    marked = list(parts(module.get("aux")).values())
    for table in ("attrs", "buffers"):
        for name, node in parts(module.get(table)).items():
            if references(node) or (table == "attrs" and name in marked):
                yield table, str(name), node


def dotted(prefix: str, name: str) -> str:
    """Return the key of `name` in the module at `prefix`. Either may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


def prefix_pairs(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Yield the modules that hold one key, under its old name and its new, innermost first.

    >>> list(prefix_pairs("model.fc.weight", "fc.weight"))
    [('model.fc', 'fc'), ('model', '')]
    """
    olds, news = old.split(".")[:-1], new.split(".")[:-1]
    yield ".".join(olds), ".".join(news)
    while olds and news and olds.pop() == news.pop():
        yield ".".join(olds), ".".join(news)


@dataclasses.dataclass(slots=True, eq=False)
class _Folder:
    """A container in the making. Its `sources` are the old ones that gave it parts."""

    parts: "dict[Any, tuple[Node, _Folder | Leaf]]" = dataclasses.field(default_factory=dict)
    marked: list[tuple[str, Leaf]] = dataclasses.field(default_factory=list)
    sources: dict[int, Node] = dataclasses.field(default_factory=dict)
    stayed: Node = None  # the container that was here before
    like: Node = None  # the container that the result is to be like
    is_rekeyed: bool = False
    recipes: dict[str, Node] = dataclasses.field(default_factory=dict)
    metadata: dict[str, Node] = dataclasses.field(default_factory=dict)


class Assembly:
    """A tree of `moves`, each a leaf and its new name. Leaves may come from several trees.

    A container keeps its type, and goes where its parts go. Two leaves in one place are an error.
    A name that is in `likes`, or under one that is, takes the keys and the sequences of that.
    """

    def __init__(
        self,
        moves: Iterable[tuple[Leaf, str]],
        source: str,
        likes: Mapping[str, Leaf] | None = None,
    ) -> None:
        self._source, self._top, self._likes = source, _Folder(), likes or {}
        self._homes: dict[int, tuple[Node, dict[str, tuple[_Folder, str]]]] = {}
        self._whole: Leaf | None = None
        taken: dict[str, Leaf] = {}
        for leaf, name in moves:
            first = leaf if leaf.table else taken.setdefault(name, leaf)
            if first is not leaf and first.name != leaf.name:
                raise self._collision(first, leaf, name)
            self._place(leaf, name)
        for owner, homes in self._homes.values():
            _send_modules(owner, homes)
        self.structure = self._whole.node if self._whole else _node(self._top)

    def _collision(self, first: "Leaf | _Folder", second: Leaf, name: str) -> MismatchError:
        while isinstance(first, _Folder):
            first = next(iter([*first.parts.values(), *first.marked]))[1]
        return MismatchError(
            f"{self._source}: `rename` gives {first.name!r} and {second.name!r} one place, "
            f"{name!r}, so one would be lost. Rename the other too"
        )

    def _place(self, leaf: Leaf, name: str) -> None:
        if not leaf.path and name == leaf.name:
            self._whole = leaf
            return
        (steps, like), folder = self._alike(_route(leaf, name)), self._top
        if len(steps) > MAX_DEPTH:
            raise MismatchError(
                f"{self._source}: `rename` nests {leaf.name!r} past the limit of {MAX_DEPTH} levels"
            )
        for depth, (key, stored, at) in enumerate(steps):
            if depth < len(like):
                folder.like = like[depth]
            if at is not None:
                folder.sources.setdefault(id(owner := leaf.owners[at]), owner)
                folder.is_rekeyed |= key != leaf.path[at]
                if at == depth and all(steps[k][0] == leaf.path[k] for k in range(depth)):
                    folder.stayed = owner if folder.stayed is None else folder.stayed
                if isinstance(key, str) and isinstance(old := leaf.path[at], str):
                    self._follow(owner, old, folder, key)
            if depth < len(steps) - 1:
                inner = folder.parts.setdefault(key, (stored, _Folder()))[1]
                if not isinstance(inner, _Folder):
                    raise self._collision(inner, leaf, label(tuple(s[0] for s in steps[:-1])))
                folder = inner
            elif leaf.table:
                folder.marked.append((str(key), leaf))
            elif (other := folder.parts.setdefault(key, (stored, leaf))[1]) is not leaf:
                raise self._collision(other, leaf, name)

    def _alike(self, steps: list[_Step]) -> tuple[list[_Step], tuple[Node, ...]]:
        for count in range(len(steps) if self._likes else 0, 0, -1):
            if like := self._likes.get(label(tuple([step[0] for step in steps[:count]]))):
                depths = [step[2] for step in steps[:count]]
                if count != len(like.path):
                    depths = [*[None] * (len(like.path) - 1), depths[-1]]
                start = zip(like.path, like.keys, depths, strict=True)
                return [*start, *steps[count:]], (*like.owners, like.node)
        return steps, ()

    def _follow(self, owner: Node, old: str, folder: _Folder, new: str) -> None:
        """Note where a key of a state dict goes, for what is recorded of its modules."""
        if isinstance(owner, MappingNode) and (owner.recipe or owner.metadata):
            homes = self._homes.setdefault(id(owner), (owner, {}))[1]
            for before, after in prefix_pairs(old, new):
                homes.setdefault(before, (folder, after))


def _route(leaf: Leaf, name: str) -> list[_Step]:
    """Return the path that `name` spells, with as much of the leaf's own as it can keep."""
    texts = [label((key,)) for key in leaf.path]
    same = [(key, leaf.keys[at], at) for at, key in enumerate(leaf.path)]
    if name == leaf.name:
        return [*same]
    start, stop = 0, len(texts)
    while start < stop - 1 and name.startswith(f"{texts[start]}/"):
        name, start = name[len(texts[start]) + 1 :], start + 1
    while start < stop and f"/{name}".endswith(f"/{texts[stop - 1]}"):
        name, stop = name[: -len(texts[stop - 1]) - 1], stop - 1
    # Where keys have slashes, as in a flat file, they go on having them.
    is_flat = any("/" in text for text in texts[start:stop])
    new: list[Any] = [] if not name else [name] if is_flat else name.split("/")
    middle: list[_Step] = [(key, key, None) for key in new]
    if middle and start < stop:
        is_index = type(leaf.path[stop - 1]) is int and re.fullmatch(r"0|[1-9]\d{0,17}", new[-1])
        key = int(new[-1]) if is_index else new[-1]
        middle[-1] = key, key, stop - 1
    return [*same[:start], *middle, *same[stop:]]


def _send_modules(owner: Node, homes: Mapping[str, tuple[_Folder, str]]) -> None:
    """Give each module's recipe and `_metadata` to the folder that has its keys."""
    assert isinstance(owner, MappingNode)
    metadata = {listed(str(prefix)): node for prefix, node in parts(owner.metadata).items()}
    for is_recipe, table in ((True, modules_of(owner)), (False, metadata)):
        # One with no keys of its own goes with its parent, and gives way to one that has some.
        for prefix in sorted(table, key=lambda prefix: prefix not in homes):
            parent = prefix
            while parent and parent not in homes:
                parent = parent.rpartition(".")[0]
            if parent in homes:
                folder, new = homes[parent]
                new = dotted(new, prefix[len(parent) :].removeprefix("."))
                (folder.recipes if is_recipe else folder.metadata).setdefault(new, table[prefix])


def _node(folder: _Folder) -> Node:
    pairs = {
        key: (stored, _node(part) if isinstance(part, _Folder) else part.node)
        for key, (stored, part) in folder.parts.items()
    }
    sources = list(folder.sources.values())
    old = folder.stayed if folder.stayed is not None or len(sources) != 1 else sources[0]
    if is_branch(like := folder.like) and pairs.keys() == (keys := parts(like)).keys():
        if folder.is_rekeyed or len(sources) > 1:
            pairs = {key: pairs[key] for key in keys}
        is_sequence = isinstance(like, SequenceNode) and not is_config_node(old)
        if is_sequence or (_is_plain(old) and _is_plain(like)):
            old = like
    return relinked(_container(folder, old, pairs), old)


def _is_plain(node: Node) -> bool:
    """Return whether a container records nothing but its class."""
    has_more = isinstance(node, MappingNode) and (node.recipe or node.metadata)
    return not (has_more or is_config_node(node))


def relinked(new: Node, old: Node) -> Node:
    """Return `new`, which is made of the container `old`.

    If it is a config that has changed, its interpolations could now lead to another value or to
    none. So they give way to the values that they had.
    """
    if not is_config_node(new) or new == old:
        return new
    assert isinstance(new, MappingNode | SequenceNode)
    text = str(new.metadata) if isinstance(new, MappingNode) else new.fields[0]
    with suppress(msgspec.DecodeError):  # which whoever makes the config reports
        text = msgspec.json.encode(Mark(msgspec.json.decode(text, type=Mark).omegaconf)).decode()
    if isinstance(new, MappingNode):
        return MappingNode(new.type, new.items, text, new.recipe)
    return SequenceNode(new.type, new.items, (text,))


def _container(folder: _Folder, old: Node, pairs: dict[Any, tuple[Node, Node]]) -> Node:
    """Return a container like `old`, of `pairs`: for each key, its stored form and its part."""
    if isinstance(old, SequenceNode):
        keys = list(parts(old))
        if pairs.keys() == set(keys):
            return SequenceNode(old.type, [pairs[key][1] for key in keys], old.fields)
        if pairs.keys() == set(range(len(pairs))):
            return SequenceNode(old.type, [pairs[key][1] for key in range(len(pairs))])
    items = list(pairs.values())
    old = old if isinstance(old, MappingNode) else MappingNode("dict", [])
    count = len(items) + len(folder.marked)
    is_intact = len(folder.sources) == 1 and count == len(list(branches(Leaf("", old))))
    has_modules = folder.recipes or folder.metadata or folder.marked
    if (is_intact and not folder.is_rekeyed) or not has_modules:
        is_module = not is_intact and modules_of(old)
        return MappingNode(old.type, items, old.metadata, None if is_module else old.recipe)
    if old.type not in ("dict", "ordered_dict") or (old.recipe and not modules_of(old)):
        return MappingNode(old.type, items, old.metadata, old.recipe)
    metadata = MappingNode("ordered_dict", [*folder.metadata.items()]) if folder.metadata else None
    is_like = is_intact and [key for key, _ in items] == [*parts(folder.like)]
    recipe = _recipe_like(folder, old) if is_like else None
    return MappingNode("ordered_dict", items, metadata, recipe or _recipe(folder, old))


def _recipe_like(folder: _Folder, old: MappingNode) -> Node:
    """Return a recipe that can still be rebuilt, if the modules are those of `folder.like`."""
    theirs = {p: parts(m) for p, m in parts(recipe_of(folder.like).get("modules")).items()}
    ours = {prefix: parts(module) for prefix, module in folder.recipes.items()}

    def outline(fields: dict[Any, Node]) -> tuple[Any, ...]:
        return fields.get("class"), *[[*parts(fields.get(t))] for t in ("parameters", "buffers")]

    if not ours or ours.keys() != theirs.keys():
        return None
    if any(outline(ours[prefix]) != outline(theirs[prefix]) for prefix in ours):
        return None
    for key, leaf in folder.marked:
        prefix, _, name = key.rpartition(".")
        if parts(ours.get(prefix, {}).get(leaf.table)).get(name) != leaf.node:
            return None
    for prefix, fields in ours.items():
        fields.pop("children", None)
        fields.update([pair for pair in theirs[prefix].items() if pair[0] == "children"])
    return plain_node({**recipe_of(old), "modules": {prefix: ours[prefix] for prefix in theirs}})


def _recipe(folder: _Folder, old: MappingNode) -> Node:
    """Return the recipe of a state dict whose keys have changed. It serves `into` alone."""
    if not (folder.recipes or folder.marked):
        return None
    modules: dict[str, dict[Any, Any]] = {"": {"class": "module", "id": None}}
    for prefix, module in folder.recipes.items():
        fields: dict[Any, Any] = parts(module)
        moved = {(table, name) for table, name, _ in _state_in(fields)}
        for table in fields.keys() & {"attrs", "buffers"}:
            fields[table] = {
                k: v for k, v in parts(fields[table]).items() if (table, k) not in moved
            }
        modules[prefix] = {
            key: part for key, part in fields.items() if key not in ("aux", "children")
        }
    for key, leaf in folder.marked:
        prefix, _, name = key.rpartition(".")
        fields = modules.setdefault(prefix, {"class": "module", "id": None})
        fields.setdefault(leaf.table, {})[name] = leaf.node
        before, _, own = str(leaf.path[-1]).rpartition(".")
        if own in parts(parts(modules_of(leaf.owners[-1]).get(before)).get("aux")).values():
            fields.setdefault("aux", []).append(name)
    for prefix in list(modules):  # an upgrade of a class finds each module through its parent
        while prefix:
            parent, _, name = prefix.rpartition(".")
            fields = modules.setdefault(parent, {"class": "module", "id": None})
            fields.setdefault("children", {})[name], prefix = prefix, parent
    marked = {prefix: {**fields, "obstacle": _OBSTACLE} for prefix, fields in modules.items()}
    return plain_node({**recipe_of(old), "modules": marked})


def tensor_names(moves: Iterable[tuple[Leaf, str]]) -> dict[str, str]:
    """Return the new name of each tensor in some leaves."""
    names: dict[str, str] = {}
    for leaf, name in moves:
        for old in references(leaf.node):
            if name == leaf.name:
                names.setdefault(old, old)
            elif old.startswith(leaf.name):  # and goes on, if it is a part of the leaf
                names.setdefault(old, name + old[len(leaf.name) :])
            else:
                names.setdefault(old, name)
    taken: set[str] = set()
    for old, first in names.items():
        others = (f"{first}~{count}" for count in itertools.count(2))
        names[old] = first if first not in taken else next(n for n in others if n not in taken)
        taken.add(names[old])
    return names


def relabelled(contents: Contents, structure: Node, names: Mapping[str, str]) -> Contents:
    """Return the tensors of `structure`, a new tree for `contents`, under their new `names`."""
    table = contents.table
    table = table.take([row for row, name in enumerate(table.names) if name in names])
    table = dataclasses.replace(table, names=[names[name] for name in table.names])
    structure = map_references(structure, lambda ref: TensorRef(names[ref.name]))
    structure = map_optimizers(structure, lambda node: _following(node, names))
    return dataclasses.replace(contents, items=table, structure=structure)


def moved(contents: Contents, moves: list[tuple[Leaf, str]]) -> Contents:
    """Return some leaves of `contents` under new names. Ties hold, and no byte moves."""
    structure = with_params_moved(Assembly(moves, contents.name).structure, moves)
    return relabelled(contents, structure, tensor_names(moves))


def with_params_moved(structure: Node, moves: list[tuple[Leaf, str]]) -> Node:
    """Change the `param_names` of optimizers as the keys of state dicts change, if all agree."""
    keys: dict[Any, Any] = {}
    for leaf, name in moves:
        if leaf.path and isinstance(leaf.node, TensorRef):
            key = name.rpartition("/")[2]
            keys[leaf.path[-1]] = key if keys.get(leaf.path[-1], key) == key else leaf.path[-1]
    return map_optimizers(structure, lambda node: with_param_names(node, keys))


def map_optimizers(node: Node, change: Callable[[MappingNode], Node]) -> Node:
    """Return `node` with what `change` gives for the state dict of each torch optimizer."""
    if isinstance(node, SequenceNode):
        return SequenceNode(node.type, [map_optimizers(i, change) for i in node.items], node.fields)
    if not isinstance(node, MappingNode):
        return node
    if any(key == "param_groups" for key, _ in node.items):
        return change(node)
    pairs = [(key, map_optimizers(part, change)) for key, part in node.items]
    return MappingNode(node.type, pairs, node.metadata, node.recipe)


def _following(optimizer: MappingNode, names: Mapping[str, str]) -> Node:
    """Have the state of each parameter follow that parameter to its new name."""
    if "names" not in (recipe := recipe_of(optimizer)):
        return optimizer
    new = [names.get(n) if isinstance(n, str) else None for n in parts(recipe["names"]).values()]
    return with_recipe(optimizer, {**recipe, "names": new})


def with_recipe(node: MappingNode, fields: dict[Any, Any]) -> MappingNode:
    """Return `node` with another recipe."""
    return MappingNode(node.type, node.items, node.metadata, plain_node(fields))


def with_part(node: Node, key: Any, part: Node) -> Node:
    """Return a mapping with `part` in place of what it has under `key`."""
    if not isinstance(node, MappingNode):
        return node
    pairs = [(stored, part if stored == key else old) for stored, old in node.items]
    return MappingNode(node.type, pairs, node.metadata, node.recipe)


def with_param_names(optimizer: Node, new: Mapping[Any, Any]) -> Node:
    """Return the state dict of an optimizer with `new` names for some of its `param_names`."""
    if not isinstance(groups := parts(optimizer).get("param_groups"), SequenceNode):
        return optimizer
    changed = []
    for group in groups.items:
        old = parts(parts(group).get("param_names")).values()
        names = [new.get(name, name) if isinstance(name, str) else name for name in old]
        changed.append(with_part(group, "param_names", plain_node(names)) if names else group)
    return with_part(optimizer, "param_groups", SequenceNode(groups.type, changed, groups.fields))
