"""The accounts of a match: arrays to fill, values to create, and what the target holds twice."""

import collections
import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from mmstore.buffers.base import CPU
from mmstore.buffers.lazy import check_not_refused
from mmstore.contents.blocks import dequantize
from mmstore.contents.table import Table
from mmstore.contents.tree import (
    ABSENT,
    MAX_DEPTH,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    contains,
    is_per_rank,
    label,
    named,
    parts,
    recipe_of,
    references,
)
from mmstore.errors import Error, MismatchError, UnsupportedError, warn
from mmstore.interop.detect import device_of, is_cupy
from mmstore.interop.torch import is_meta, is_torch
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import check_copy, groups_remedy
from mmstore.optional import if_imported
from mmstore.state.allocate import TORCH_KINDS
from mmstore.state.grouped import own_shapes, regroup, torch_shape, torch_shape_of
from mmstore.state.protocol import Verdict
from mmstore.state.report import Match, summary
from mmstore.state.unflatten import Rebuilder
from mmstore.tensor.arrays import Target, locate

# Puts values in place, and returns what the part has become.
Finish: TypeAlias = Callable[[], Any]


class MatchMode(enum.Enum):
    """Who decides which tensors there are."""

    FIXED = enum.auto()  # in a framework's tree, such as a module's state dict
    TARGET = enum.auto()  # in plain containers, which can also gain plain values
    OBJECT = enum.auto()  # the same, but a placeholder takes what a first step would have made
    SOURCE = enum.auto()  # in what is `Replaceable`


class Cursor(NamedTuple):
    """A `path` that is `depth` containers and objects down."""

    path: Path = ()
    depth: int = 0
    rule: MatchMode = MatchMode.TARGET
    selected: bool = True  # unless `select` has left it out
    device: str = CPU  # of new torch tensors that replace none
    # Optax keeps the caller's own containers in its state, so a load leaves those as they are.
    in_optax: bool = False

    def inside(self, *key: Any) -> "Cursor":
        """Return the place one level down: under `key`, or with none an object's state."""
        if self.depth > MAX_DEPTH:
            raise UnsupportedError(
                f"{label(self.path[:8])!r} of the target contains itself, or is nested past the "
                f"limit of {MAX_DEPTH} levels"
            )
        return Cursor(self.path + key, self.depth + 1, *self[2:])


class Destination(msgspec.Struct, eq=False, gc=False):
    """An existing array. Once `describe` has seen it, it has a `desc`, and an `address` if located.

    Any other is filled through its `target`, which `make` gives when someone asks.
    """

    path: Path
    value: Any
    make: Callable[[Any], Target]
    desc: Any = None
    address: int = 0
    owner: Any = None
    made: Target | None = None

    @property
    def target(self) -> Target:
        """The way to fill the array."""
        self.made = self.made or self.make(self.value)
        return self.made

    def __call__(self) -> Any:
        """Return the array, as the `Finish` of one that is filled in place."""
        return self.value

    def identity(self) -> tuple[int, Desc | None]:
        """Return a value that is equal for tied arrays."""
        if self.address:
            return self.address, self.desc
        view = self.target.view
        if self.target.put or not view.desc.nbytes:
            return id(self.value), None
        return view.address, view.desc

    def allocation(self) -> tuple[int, int]:
        """Return the identity and the size of the memory that the array is all or part of."""
        whole = getattr(self.value, "_local_tensor", self.value)  # a DTensor has no storage
        if is_torch(whole):
            return whole.untyped_storage().data_ptr(), whole.untyped_storage().nbytes()
        if not (isinstance(whole, np.ndarray) or is_cupy(whole)):
            whole = self.target.view.buffer
        return id(_root(whole)), _root(whole).nbytes


Pair: TypeAlias = tuple[str, Destination]  # with the name of its source


def describe(dests: Sequence[Destination]) -> None:
    """Give each destination its `desc`, or raise by name for one that cannot be filled."""
    found = locate([dest.value for dest in dests], writable=True)
    for dest, desc, address, owner in zip(dests, *found, strict=True):
        dest.address, dest.owner = address, owner
        try:
            dest.desc = desc if address else dest.target.desc
        except Error as error:
            raise named(error, dest.path) from None


def may_be_tied(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs whose array starts where that of another does."""
    starts = [dest.address or dest.identity()[0] for _, dest in pairs]
    counts = collections.Counter(starts)
    return [pair for pair, start in zip(pairs, starts, strict=True) if counts[start] > 1]


def is_parameter(array: Any) -> bool:
    """Return whether `array` is a parameter of torch's, which every state dict has."""
    return isinstance(array, if_imported("torch.nn", "Parameter"))


def _root(array: Any) -> Any:
    while isinstance(base := getattr(array, "base", None), np.ndarray) or is_cupy(base):
        array = base
    return array


class Assignment:
    """`pairs` of a name in `items` and the array that it fills, and the names that are `fresh`."""

    def __init__(self, items: Table, source: str, *, strict: bool, ungroups: bool) -> None:
        self._items, self._source, self._strict = items, source, strict
        self._ungroups = ungroups
        self.pairs: list[Pair] = []
        self.unmatched: list[Destination] = []
        self.fresh: set[str] = set()
        self.aliases: dict[str, Any] = {}  # tensors that are one of the target's arrays
        self.problems: list[tuple[str, str]] = []  # each a name, and what is wrong with it
        self.missing: list[str] = []
        self.extra: list[str] = []
        self.notes: dict[str, str] = {}  # on some of those that are missing or extra
        self.refusals: list[Error] = []  # for the problems that have an error of their own
        self.cause: Exception | None = None  # of one of the problems
        self.skipped: list[str] = []  # saved tensors that have a place, and do not get there
        self._attributes: set[Destination] = set()
        self._replaceable: set[Destination] = set()
        self._replaced: set[Destination] = set()
        self._filled: set[Destination] = set()
        self._apart: set[str] = set()

    def add(
        self, dest: Destination, name: str | None, *, replaceable: bool, is_attribute: bool
    ) -> None:
        """Record an array and its source, if the structure gave it one."""
        if name is None:
            self.unmatched.append(dest)
        else:
            self.pairs.append((name, dest))
        if replaceable:
            self._replaceable.add(dest)
        if is_attribute:
            self._attributes.add(dest)

    def refuse(self, name: str, error: Error) -> None:
        """Record that `name` cannot be loaded, for a reason that is no mismatch."""
        self.refusals.append(error)
        self.problems.append((name, str(error).removeprefix(f"{self._source}: ")))

    def accept(self, verdict: Verdict, path: Path) -> None:
        """Record what the object at `path` has found out by itself."""
        self.extra += [label((*path, key)) for key in verdict.unexpected]
        self.problems += [(label((*path, key)), text) for key, text in verdict.mismatched]
        self._apart.update(verdict.apart)
        self.cause = self.cause or verdict.cause

    def attributes(self) -> list[Pair]:
        """Return those of `pairs` that were reached through an object's attribute."""
        return [pair for pair in self.pairs if pair[1] in self._attributes]

    def tied(self) -> set[str]:
        """Return the names that fill an array which another name fills too."""
        pairs = may_be_tied(self.pairs)
        counts = collections.Counter([dest.identity() for _, dest in pairs])
        return {name for name, dest in pairs if counts[dest.identity()] > 1}

    def is_filled(self, dest: Destination) -> bool:
        """Return whether `dest` has a source."""
        return dest in self._filled

    def is_replaced(self, dest: Destination) -> bool:
        """Return whether a new array takes the place of `dest`."""
        return dest in self._replaced

    def conclude(self, offered: set[str]) -> None:
        """Settle what the walk through the structure could not, given all the source's names."""
        describe([*self.unmatched, *[dest for _, dest in self.pairs]])
        self._spare_borrowed()
        unclaimed = offered - {name for name, _ in self.pairs} - self.fresh
        lacking = []
        for dest in self.unmatched:  # a flat file may still have it, under its whole name
            if (name := label(dest.path)) in unclaimed:
                unclaimed.remove(name)
                self.pairs.append((name, dest))
            else:
                lacking.append(dest)
        # A file that cannot hold ties has only one of their names, which fills them all.
        sources = {dest.identity(): name for name, dest in self.pairs} if lacking else {}
        for dest in lacking:
            if dest.identity() in sources:
                self.pairs.append((sources[dest.identity()], dest))
            else:
                self.missing.append(label(dest.path))
        self.extra += [name for name in self._items if name in unclaimed]
        self._filled = {dest for _, dest in self.pairs}
        dequantize(self._items, [(n, dest.desc.dtype) for n, dest in self.pairs], self._source)
        if self._ungroups:
            self._regroup()
        self._keep_ties()
        self._compare()

    def _regroup(self) -> None:
        """Add or drop the axis of groups of each source whose target differs only by that."""
        table = self._items
        shapes = {name: shape for name, shape in own_shapes(table).items() if name in self.fresh}
        for name, dest in self.pairs:
            old, new = table.descs[row := table.rows[name]], dest.desc.shape
            if old.shape != new and (
                torch_shape(old, table.attrs[row], table.kinds[row]) == new
                or torch_shape_of(dest.value) == old.shape
            ):
                shapes[name] = new
        regroup(table, shapes, self._source)

    def _compare(self) -> None:
        descs, rows = self._items.descs, self._items.rows
        olds, news = [descs[rows[name]] for name, _ in self.pairs], [d.desc for _, d in self.pairs]
        keys, fitting = zip(map(id, olds), map(id, news), strict=True), set()
        for (name, dest), old, new, key in zip(self.pairs, olds, news, keys, strict=True):
            if key in fitting:
                continue
            if old.shape != new.shape:
                try:
                    check_not_refused(self._items[name].view.buffer)
                    text = f"has shape {old.shape}, the target {new.shape}"
                    self.problems.append((name, text + groups_remedy(old, new)))
                except Error as error:
                    self.refuse(name, error)
                continue
            try:
                check_copy(old, new)
                fitting.add(key)
            except Error as error:
                self.refuse(name, named(error, dest.path))

    def is_unrelated(self) -> bool:
        """Return whether both sides have tensors, and none in common."""
        return bool(self.unmatched and self.extra and not self.loaded())

    def loaded(self) -> list[str]:
        """Return the saved tensors that have a place, without those that stand for numbers."""
        return [name for name, _ in self.pairs if not name.endswith("\0")] + list(self.fresh)

    def differences(self, *, spare: bool, strict: bool) -> Match:
        """Return what stands in the way of a load. With `spare` the source may have more."""
        if not (self.problems or self.missing or self.extra):
            return Match(self._source, [], [], [], {}, "")
        reasons: dict[str, str] = {}
        for name, text in dict.fromkeys(self.problems):  # a tie repeats one
            reasons[name] = f"{reasons[name]}; {text}" if name in reasons else text
        is_strict = strict or self.is_unrelated()
        missing = self.missing if is_strict else []
        extra = self.extra if is_strict and (not spare or self.is_unrelated()) else []
        # The parts of a quantized tensor that differs have been reported with it.
        extra = [name for name in extra if name.rpartition("/")[0] not in reasons]
        remedy = "Build the target like the source"
        if self.cause:
            remedy = (
                "These are the names before any hook has run. Correct the code that raised, or "
                "give it a source that it takes"
            )
        elif self.is_unrelated():
            remedy = (
                "No name matches. Nest the target as the source is, as in {'model': model} "
                "if its names start with 'model/', or else pass the bare model"
            )
        elif self._strict and not all(is_parameter(dest.value) for dest in self._on_meta()):
            remedy += (
                ". A meta tensor that is not in a state dict needs its constructor to run on "
                "another device, or mmstore.register(cls, aux=[...]) before the save"
            )
        if self._replaceable:
            remedy += ". An object's caches are left out by mmstore.register(cls, skip=[...])"
        notes = {name: self.notes[name] for name in (*missing, *extra) if name in self.notes}
        return Match(self._source, missing, extra, list(reasons), notes | reasons, remedy)

    def report(self, dropped: list[str]) -> None:
        """Say what a finished load has left out. The target's own code has `dropped` some."""
        if self._strict:
            if dropped:
                raise MismatchError(
                    f"{self._source}: a hook or a loader of the target left out the saved "
                    f"{summary(dropped)}. The rest has been filled"
                )
            return
        groups = {
            "missing from the source": self.missing,
            "extra in the source": self.extra,
            "dropped by a hook or a tie": [*dropped, *self.skipped],
            "still on the meta device": [label(dest.path) for dest in self._on_meta()],
        }
        if lines := [f"{title}: {summary(n, self.notes)}" for title, n in groups.items() if n]:
            warn("\n  ".join([f"{self._source} was loaded in part:", *lines]))

    def _on_meta(self) -> list[Destination]:
        return [d for d in self.unmatched if not self.is_filled(d) and is_meta(d.value)]

    def _spare_borrowed(self) -> None:
        """Replace an attribute that is a slice of someone else's array, such as the last batch."""
        if not self._replaceable:
            return
        held: dict[int, int] = collections.Counter()
        dests = [*self.unmatched, *(dest for _, dest in self.pairs)]
        for dest in {dest.identity(): dest for dest in dests}.values():
            held[dest.allocation()[0]] += dest.desc.nbytes
        for name, dest in self.pairs:
            whole, nbytes = dest.allocation()
            learns = getattr(dest.value, "requires_grad", False) and dest.value.is_leaf
            if dest in self._replaceable and held[whole] < nbytes and not learns:
                self._replaced.add(dest)
                self.fresh.add(name)
        self.pairs = [(name, dest) for name, dest in self.pairs if not self.is_replaced(dest)]

    def _keep_ties(self) -> None:
        """Let a new tensor that the source ties to a filled one be that very array."""
        table, rows = self._items, self._items.rows
        wanted = {table.numbers[rows[name]] for name in self.fresh}
        pairs = [(rows[name], dest) for name, dest in self.pairs] if wanted else []
        filled = {
            table.view(row): dest.value for row, dest in pairs if table.numbers[row] in wanted
        }
        for name in self.fresh - self._apart if filled else ():
            item = table[name]
            array = None if item.kind == "jax" else filled.get(item.view)
            if array is not None and is_torch(array) == (item.kind in TORCH_KINDS):
                self.aliases[name] = array.detach() if item.kind == "torch" else array
                self.fresh.remove(name)


class NewValues:
    """Nodes to be made anew. Their tensors are `fresh` in `assignment`. Some go to `devices`."""

    def __init__(self, items: Table, assignment: Assignment) -> None:
        self._items, self._assignment = items, assignment
        self.devices: dict[str, str] = {}
        self.arrays: dict[str, Any] = {}
        self._nodes: list[tuple[Node, Path]] = []
        self._values: list[Any] = []

    def add(self, saved: Node, place: Cursor) -> Finish:
        """Return a call that gives the value of `saved`, once `make` has made it."""
        if contains(saved, is_per_rank):
            problem = (
                "had its own value on each rank, so it takes as many ranks as saved it. "
                "Leave it out of the target, and set it anew"
            )
            self._assignment.problems.append((label(place.path), problem))
        self._assignment.fresh.update(names := references(saved))
        for name in names if place.device != CPU else ():
            item = self._items[name]
            # torch keeps an optimizer's step count on the CPU unless it is told otherwise.
            if item.kind in TORCH_KINDS and (item.view.desc.shape or item.role != "optimizer"):
                self.devices[name] = place.device
        self._nodes.append((saved, place.path))
        index = len(self._nodes) - 1
        return lambda: self._values[index]

    def follow_device(self, old: Any, saved: Node) -> None:
        """Put what replaces the array `old` where that is."""
        for name in references(saved):
            self.devices.pop(name, None)
            if (device := device_of(old)) != CPU:
                self.devices[name] = device

    def make(self, arrays: Mapping[str, Any]) -> None:
        """Make every value, around the new `arrays`."""
        self.arrays = {**arrays, **self._assignment.aliases}
        decoder = Rebuilder(self.arrays.__getitem__)
        self._values = [decoder.decode(node, path) for node, path in self._nodes]


@dataclass(slots=True)
class Occurrence:
    """One place of `value`. It `needs_copy` if another place keeps `value`, with other values."""

    value: Any
    saved: Node
    path: Path
    can_copy: bool
    needs_copy: bool = False


class Repeats:
    """The occurrences of each mutable value in a target."""

    def __init__(self, items: Table) -> None:
        self._items = items
        self._found: dict[int, list[Occurrence]] = collections.defaultdict(list)

    def add(self, value: Any, saved: Node, place: Cursor, *, can_copy: bool = True) -> Occurrence:
        """Record that `value` is to be changed in place, to take `saved`."""
        occurrence = Occurrence(value, saved, place.path, can_copy, place.in_optax and can_copy)
        if not occurrence.needs_copy:
            self._found[id(value)].append(occurrence)
        return occurrence

    def exist(self) -> bool:
        """Return whether any value occurs twice."""
        return any(len(places) > 1 for places in self._found.values())

    def settle(self, tied: Set[str], immutable: Iterable[Path]) -> list[tuple[str, str]]:
        """Decide which places need a copy, and return a problem for each that cannot have one.

        `tied` names the tensors that fill one array, and so are compared by value later.
        `immutable` has the paths of the arrays that are replaced and not filled.
        """
        problems = []
        above = {path[:depth] for path in immutable for depth in range(len(path))}
        for places in self._found.values():
            if len(places) == 1:
                continue
            # A place with no source shares what is filled, and keeps what would be replaced.
            places = [p for p in places if self._has_source(p) or (p.can_copy and p.path in above)]
            # The program's own variable is likeliest to be the one nearest the top.
            places.sort(key=lambda place: len(place.path))
            for other in places[1:]:
                if self._differ(places[0], other, tied):
                    other.needs_copy = other.can_copy
                    if not other.can_copy:
                        problem = (
                            f"{label(places[0].path)!r} and {label(other.path)!r} are one object "
                            "in the target, and have different values in the source"
                        )
                        problems.append((label(places[0].path), problem))
        return problems

    def _has_source(self, place: Occurrence) -> bool:
        if place.saved is not ABSENT:
            return True
        prefix = label(place.path) + "/"  # a flat file has its tensors under their whole names
        return any(name.startswith(prefix) for name in self._items)

    def _differ(self, one: Occurrence, other: Occurrence, tied: Set[str]) -> bool:
        if self._has_source(one) != self._has_source(other):
            return True
        if one.saved is ABSENT or other.saved is ABSENT:
            prefixes = (label(one.path) + "/", label(other.path) + "/")
            return any(name.startswith(prefixes) and name not in tied for name in self._items)
        first, second = (recipe_of(place.saved).get("id") for place in (one, other))
        if first is not None and first == second:
            return False
        return self._digest(one.saved, tied) != self._digest(other.saved, tied)

    def _digest(self, node: Node, tied: Set[str]) -> Hashable:
        if isinstance(node, TensorRef):
            return None if node.name in tied else self._items[node.name].view
        if isinstance(node, SequenceNode | MappingNode):
            return node.type, *[(key, self._digest(n, tied)) for key, n in parts(node).items()]
        return repr(node)  # since 1, 1.0 and True are equal
