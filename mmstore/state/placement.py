"""Where a network that is mapped under other names than its own lies in its file.

The file keeps its names, and all that the network does not take. So the same call resumes it.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from mmstore.contents.groups import NAME_PART, grouped
from mmstore.contents.moves import (
    Assembly,
    Leaf,
    leaves,
    places,
    relabelled,
    tensor_names,
    with_params_moved,
    with_part,
)
from mmstore.contents.names import Exclusion, Names, entry_of, replaced, unwrapped
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import (
    ABSENT,
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    label,
    map_references,
    parts,
    references,
)
from mmstore.errors import Error, UnsupportedError
from mmstore.interop.torch import is_meta
from mmstore.state.flatten import Flattened

_USE_LOAD = "Copy it with mmstore.load(file, into=network, ...), and map a new file"


class Placement:
    """The way back from a network's names to those in `stored`, which is `None` for a new file.

    `kept` names the file's tensors that are not the network's.
    """

    def __init__(self, names: Names, source: str, stored: Contents | None = None) -> None:
        self._names, self._source = names, source
        self._known: dict[str, str] = {}  # the name in the entry, for each of the network's
        self._rest: tuple[list[Leaf], list[Leaf]] = [], []  # before the network, and after it
        self._likes: dict[str, Leaf] = {}
        self._is_new = stored is None
        if stored is None:
            keys = tuple(names.root.strip("/").split("/")) if names.root else ()
            self._entry = Leaf("", None, keys, keys, (MappingNode("dict", []),) * len(keys))
            self._given, self.kept = dict[str, str](), list[str]()
            return
        self._entry = entry_of(stored, names.root or "")[0]
        self._likes = places(self._entry.node)
        renamed, origins = names.traced(stored)
        left = Exclusion(names.exclude).without(renamed, gaps=True).whole_structure()
        self._given = {x.name: origins[x.name] for x in leaves(left) if _is_in(x, origins)}
        taken, inside, side = set(self._given.values()), set[str](), 0
        for leaf in leaves(self._entry.node):
            if leaf.name in taken:
                side = 1
                inside.update(references(leaf.node))
            else:
                self._rest[side].append(leaf)
        self.kept = [name for name in stored.items if name not in inside]

    def follow(self, present: Container[str]) -> None:
        """Forget the tensors beside the network that the program has deleted from the store."""
        if not (gone := {name for name in self.kept if name not in present}):
            return
        self.kept = [name for name in self.kept if name not in gone]
        for side in self._rest:
            side[:] = [leaf for leaf in side if gone.isdisjoint(references(leaf.node))]
        owners = [_without(owner, gone) for owner in self._entry.owners]
        self._entry = self._entry._replace(owners=tuple(owners))

    def place(self, flat: Flattened, item: Callable[[str], Item]) -> Flattened:
        """Give `flat` the file's names, and the rest of the file, whose tensors `item` finds."""
        exclusion = Exclusion(self._names.exclude)
        own = exclusion.without(flat.contents, gaps=True)
        if self._is_new:
            exclusion.check(self._source, flat.contents.items)
            self._is_new = False
        self._check_nothing_learns(flat, own)
        found = [leaf for leaf in leaves(own.whole_structure()) if leaf.node is not ABSENT]
        if all(leaf.name in self._known for leaf in found):
            contents, new = self._stored(own, self._known, item)
        else:
            contents, new = self._learn(own, [leaf.name for leaf in found], item)
        flat.contents = contents
        flat.arrays = {new[name]: array for name, array in flat.arrays.items() if name in new}
        return flat

    def _check_nothing_learns(self, flat: Flattened, own: Contents) -> None:
        stored = {id(array) for name, array in flat.arrays.items() if name in own.items}
        left = {name: array for name, array in flat.arrays.items() if id(array) not in stored}
        if lost := [n for n, a in left.items() if getattr(a, "requires_grad", 0) or is_meta(a)]:
            raise UnsupportedError(
                f"{self._source}: `exclude` keeps {grouped(lost)} out of the file, so what it "
                f"learns would be lost. {_USE_LOAD}; or give it values and freeze it"
            )

    def _learn(
        self, own: Contents, names: list[str], item: Callable[[str], Item]
    ) -> tuple[Contents, dict[str, str]]:
        """Find names in the file for the network's new ones, such that the options undo them."""
        bare, given = unwrapped(names), unwrapped(self._given)
        aliases = {given[name]: old for name, old in self._given.items()}
        known = {n: old for n in names if (old := aliases.get(bare[n]) or self._given.get(n))}
        known |= self._known
        failure: Error | None = None
        for prefixes in self._ways_back(known):
            guess = {name: known.get(name) or _changed(name, prefixes) for name in names}
            try:
                contents, new = self._stored(own, guess, item)
                origins = self._names.traced(contents)[1]
            except Error as error:
                failure = failure or error
                continue
            again = unwrapped(origins)
            back = {old: (name, again[name]) for name, old in origins.items()}
            lost = [n for n in names if not {n, bare[n]}.intersection(back.get(guess[n], ()))]
            if not lost:
                self._known = known | guess
                return contents, new
        unplaced = [name for name in names if name not in known]
        raise UnsupportedError(
            f"{self._source}: with {self._names or 'these wrappers'}, no name in the file would be "
            f"read back as {grouped(unplaced or names)}, so it could not be resumed. {_USE_LOAD}"
        ) from failure

    def _ways_back(self, known: Mapping[str, str]) -> Iterator[dict[str, str]]:
        """Yield guesses, as prefixes: that a name goes where its neighbours do, and the inverse."""
        neighbours: dict[str, str] = {}
        for new, old in known.items():
            news, olds = NAME_PART.findall(new), NAME_PART.findall(old)
            neighbours[f"{new}/"] = f"{old}/"
            while news and olds and news.pop() == olds.pop():
                neighbours.setdefault("".join(news), "".join(olds))
        yield neighbours
        if isinstance(rename := self._names.rename, Mapping):
            yield {new: old for old, new in rename.items()}
        yield {}

    def _stored(
        self, own: Contents, names: Mapping[str, str], item: Callable[[str], Item]
    ) -> tuple[Contents, dict[str, str]]:
        """Return the whole file for the network `own`, and the name there of each tensor."""
        entry, structure = self._entry, own.whole_structure()
        moves = [(leaf, names[leaf.name]) for leaf in leaves(structure) if leaf.node is not ABSENT]
        new = tensor_names(
            (leaf, label((*entry.path, name) if leaf.path else entry.path)) for leaf, name in moves
        )
        own = relabelled(own, structure, new)
        node = own.structure
        if any(self._rest) or self._names.exclude or any(x.name != name for x, name in moves):
            found = [leaf for leaf in leaves(node) if leaf.node is not ABSENT]
            moves = [(leaf, names[leaf.name]) for leaf in found]
            before, after = ([(leaf, leaf.name) for leaf in side] for side in self._rest)
            node = Assembly([*before, *moves, *after], self._source, self._likes).structure
            node = with_params_moved(node, moves)
            if not (self._likes or entry.node is None) and [*parts(node)] == [label(())]:
                node = parts(node)[label(())]  # the entry is one value, with no key
        for key, stored, owner in [*zip(entry.path, entry.keys, entry.owners, strict=True)][::-1]:
            node = _holding(owner, key, stored, node)
        items = {**own.items, **{name: item(name) for name in self.kept}}
        return Contents(items, node, name=self._source), new


def _is_in(leaf: Leaf, origins: Mapping[str, str]) -> bool:
    return leaf.node is not ABSENT and leaf.name in origins


def _without(node: Node, gone: Container[str]) -> Node:
    """Return `node` without the keys of some tensors, and with `None` where one has no key."""
    if not isinstance(node, MappingNode) or node.recipe:
        return map_references(node, lambda ref: None if ref.name in gone else ref)
    pairs = [(k, v) for k, v in node.items if not (isinstance(v, TensorRef) and v.name in gone)]
    return MappingNode(node.type, [(k, _without(v, gone)) for k, v in pairs], node.metadata)


def _changed(name: str, prefixes: Mapping[str, str]) -> str:
    old = max(filter(name.startswith, prefixes), key=len, default=None)
    return name if old is None else replaced(name, old, prefixes[old])


def _holding(owner: Node, key: Any, stored: Node, part: Node) -> Node:
    """Return the container `owner` with `part` under `key`."""
    if isinstance(owner, SequenceNode):
        return SequenceNode(owner.type, [*(parts(owner) | {key: part}).values()], owner.fields)
    return with_part(owner, stored, part) if parts(owner) else MappingNode("dict", [(stored, part)])
