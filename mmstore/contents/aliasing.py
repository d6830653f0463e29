"""Which tensors share bytes, and where a copy puts each so that it shares them too."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import View, shaped
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.table import Item, Table
from mmstore.layout.desc import Desc, assemble
from mmstore.layout.dtypes import DTYPES, Array, DType, native_order
from mmstore.layout.gaps import Lattice, lattices, may_leave_gaps
from mmstore.layout.geometry import is_dense, packed
from mmstore.system.mmap import Loan

_MAX_COMPARED = 256  # interleaved views; past this they all count as sharing
_MAX_WORK = 10_000  # steps for NumPy's exact overlap test


class Member(NamedTuple):
    """A tensor's place in a storage."""

    name: str
    desc: Desc
    offset: int


class Storage(NamedTuple):
    """One run of bytes for one or more tensors: `lead` zeros, then `source` as `desc`."""

    source: View
    desc: Desc
    members: list[Member]
    lead: int = 0

    @property
    def nbytes(self) -> int:
        """The length of the run."""
        return self.lead + self.desc.nbytes

    def is_verbatim(self) -> bool:
        """Return whether the run is the bytes of `source` as they are."""
        old, new = self.source.desc, self.desc
        return not self.lead and old == new and old.blocks == new.blocks and is_dense(new)

    def has_gaps(self) -> bool:
        """Return whether `source` may bring along bytes that are no element of any member.

        Those are what lies between views that overlap, and the padding of blocks.
        """
        if self.members and self.members[0].desc is not self.desc:  # they are views of a flat run
            return may_leave_gaps(self.elements(), self.nbytes)
        return self.desc.padded_shape != self.desc.shape and self.is_verbatim()

    def elements(self) -> list[Lattice]:
        """Return where in the run the members' elements are."""
        places = {member[1:] for member in self.members} or {(self.desc, self.lead)}
        return [lattice for desc, offset in places for lattice in lattices(desc, offset)]


class Packing:
    """Where a copy puts each row of `table`: `descs[r]`, `offsets[r]` bytes into `numbers[r]`.

    Those are storages, numbered in the order of their `firsts` rows, and of `sizes` bytes each.
    Tensors that share elements share one. Any other is packed, so a slice leaves its base behind.
    `layouts` gives some a new `Desc`, which the names tied to them follow. Tensors `from_file`, and
    those of a `LazyBuffer`, share only within one buffer and are never expanded.

    Most storages take one located tensor as it is, from its start in `starts`. One sort finds the
    rest, which overlap others or change on the way, and each has a `Storage` in `odd`. So do the
    names to `avoid`.
    """

    def __init__(
        self,
        items: Mapping[str, Item],
        layouts: Mapping[str, Desc] | None = None,
        *,
        from_file: bool = False,
        avoid: Container[str] = (),
    ) -> None:
        self.table = table = Table.of(items)
        count, buffers, layouts = len(table), table.buffers, layouts or {}
        if buffers.file and not from_file:  # a writer takes only addresses as they are
            avoid = table.rows
        numbers = np.array(table.numbers, np.int64)
        sizes = np.array([desc.nbytes for desc in table.descs], np.int64)
        starts = np.array(buffers.starts, np.int64)[numbers]
        keys = list(zip(map(id, table.descs), map(id, table.casts), strict=True))
        distinct = dict(zip(keys, zip(table.descs, table.casts, strict=True), strict=True))
        stays = {key: _stays(*pair) for key, pair in distinct.items()}
        is_plain = np.array([stays[key] for key in keys], bool) & (starts != 0)
        rows = zip(table.names, table.descs, table.numbers, strict=True)
        is_plain &= np.array(
            [d.nbytes == buffers.sizes[k] and not (n in avoid or n in layouts) for n, d, k in rows],
            bool,
        )
        if count > 1 and is_plain.any():
            is_plain &= ~_are_touching(places_of(table), sizes)
        others = dict(table.take(np.flatnonzero(~is_plain).tolist()))
        # Asking for the address of one would decode it.
        lazy = {
            n: i for n, i in others.items() if from_file or isinstance(i.view.buffer, LazyBuffer)
        }
        rest = {name: item for name, item in others.items() if name not in lazy}
        found = _storages(rest, layouts, False) + _storages(lazy, layouts, True)
        odd = {table.rows[storage.members[0].name]: storage for storage in found}
        is_first = is_plain.copy()
        is_first[list(odd)] = True
        self.numbers: list[int] = (np.cumsum(is_first) - 1).tolist()
        self.descs, self.offsets = list(table.descs), [0] * count
        self.firsts: list[int] = np.flatnonzero(is_first).tolist()
        self.sizes: list[int] = sizes[is_first].tolist()
        self.starts: list[int] = np.where(is_plain, starts, 0)[is_first].tolist()
        self.odd = {self.numbers[row]: storage for row, storage in odd.items()}
        for number, storage in self.odd.items():
            self.sizes[number] = storage.nbytes
            for name, desc, offset in storage.members:
                row = table.rows[name]
                self.numbers[row], self.descs[row], self.offsets[row] = number, desc, offset

    def __iter__(self) -> Iterator[Storage]:
        for number, row in enumerate(self.firsts):
            name = self.table.names[row]
            yield self.odd.get(number) or _alone(self.table.view(row), self.descs[row], [name])


def _stays(desc: Desc, cast: DType | None) -> bool:
    """Return whether a copy of such a tensor is its own bytes, with no gap among them."""
    dtype = native_order(desc.dtype if cast is None else cast)
    return bool(desc.nbytes) and not desc.blocks and packed(desc, dtype=dtype) is desc


def places_of(table: Table) -> Array:
    """Return where each row is among the located buffers, or 0 if it cannot be among them."""
    starts = np.array(table.buffers.starts, np.int64)[np.array(table.numbers, np.int64)]
    places = np.where(starts, starts + np.array(table.offsets, np.int64), 0)
    for row in np.flatnonzero(starts == 0).tolist() if table.buffers.file is None else ():
        if not isinstance((view := table.view(row)).buffer, LazyBuffer):
            places[row] = view.address
    return places


def _are_touching(places: Array, sizes: Array) -> Array:
    """Return which ranges are in a chain of overlapping ones."""
    order = np.argsort(places)
    stops = np.where(places, places + sizes, 0)[order]
    joins = places[order][1:] < np.maximum.accumulate(stops)[:-1]
    found = np.zeros(len(places), bool)
    found[order[1:][joins]] = found[order[:-1][joins]] = True
    return found


class _Group(NamedTuple):
    """Names for one and the same view, which starts at `start` in `space`."""

    space: int
    start: int
    view: View
    names: list[str]

    @property
    def stop(self) -> int:
        return self.start + self.view.desc.nbytes


def _storages(
    items: Mapping[str, Item], layouts: Mapping[str, Desc], from_file: bool
) -> list[Storage]:
    """Return the runs of bytes that hold `items`, as `Packing` describes them."""
    views = {name: item.view for name, item in items.items()}
    dtypes = {name: stored_dtype(item) for name, item in items.items()}
    starts = {
        name: (id(view.buffer), view.offset) if from_file else (0, view.address)
        for name, view in views.items()
    }
    touching = _touching(views, starts)
    found: dict[str, Storage] = {}  # by its first name
    groups: dict[Any, _Group] = {}
    for name, view in views.items():
        desc = view.desc
        if name in touching or name in layouts or (from_file and _is_expanded(desc)):
            key = (starts[name], desc, dtypes[name]) if desc.nbytes else name
            groups.setdefault(key, _Group(*starts[name], view, [])).names.append(name)
        else:
            found[name] = _alone(view, packed(desc, dtype=dtypes[name]), [name])
    order = {name: index for index, name in enumerate(views)} if groups else {}
    for storage in _joined(groups.values(), dtypes, layouts, from_file):
        storage.members.sort(key=lambda member: order[member.name])
        found[storage.members[0].name] = storage
    return [found[name] for name in views if name in found]


def _touching(views: Mapping[str, View], starts: Mapping[str, tuple[int, int]]) -> set[str]:
    """Return the names whose bytes, from a start in some space, reach into another's."""
    found: set[str] = set()
    reach, furthest = (-1, 0), ""
    for name in sorted(starts, key=starts.__getitem__):
        space, start = starts[name]
        if (space, start) < reach:
            found.update((name, furthest))
        if (stop := (space, start + views[name].desc.nbytes)) > reach:
            reach, furthest = stop, name
    return found


def _joined(
    groups: Iterable[_Group],
    dtypes: Mapping[str, DType],
    layouts: Mapping[str, Desc],
    from_file: bool,
) -> list[Storage]:
    result: list[Storage] = []
    # Views can stay overlapped only if the same cast applies to each element of them.
    compatible: dict[Any, list[_Group]] = defaultdict(list)
    for group in groups:
        old, new = group.view.desc.dtype, dtypes[group.names[0]]
        if layouts and (chosen := [layouts[name] for name in group.names if name in layouts]):
            split: dict[Desc, list[str]] = defaultdict(list)
            for name in group.names:
                split[layouts.get(name, chosen[0])].append(name)
            result += [_alone(group.view, desc, names) for desc, names in split.items()]
        else:
            cast = None if old == new else (old, new, group.start % old.itemsize)
            compatible[group.space, cast].append(group)
    for (_, cast), candidates in compatible.items():
        for sharing in _sharing(candidates):
            view, names = sharing[0].view, sharing[0].names
            if len(sharing) == 1 and not (from_file and _is_expanded(view.desc)):
                result.append(_alone(view, packed(view.desc, dtype=dtypes[names[0]]), names))
            else:
                result.append(_together(sharing, cast and cast[1], from_file))
    return result


def _is_expanded(desc: Desc) -> bool:
    return math.prod(desc.shape) * desc.dtype.itemsize > desc.nbytes


def _alone(view: View, desc: Desc, names: list[str]) -> Storage:
    return Storage(view, desc, [Member(name, desc, 0) for name in names])


def _together(groups: list[_Group], cast: DType | None, from_file: bool) -> Storage:
    first = min(groups, key=lambda group: group.start)
    start, nbytes = first.start, max(group.stop for group in groups) - first.start
    old = DTYPES["uint8"] if cast is None else first.view.desc.dtype
    new = old if cast is None else cast
    flat = Desc(nbytes // old.itemsize, old)
    if from_file:
        source = View(flat, first.view.buffer, start)
    else:
        source = View(flat, first.view.buffer.span(start, nbytes, groups))
    # A view of bytes may start the run in the middle of a wider view's element.
    widest = max(groups, key=lambda group: group.view.desc.dtype.itemsize)
    lead = (start - widest.start) % widest.view.desc.dtype.itemsize if cast is None else 0
    members = []
    for group in groups:
        desc = group.view.desc
        if cast is not None:
            desc = assemble(desc.shape, cast, desc.strides, desc.blocks)
        offset = lead + (group.start - start) // old.itemsize * new.itemsize
        members += [Member(name, desc, offset) for name in group.names]
    return Storage(source, Desc(flat.shape, new), members, lead)


def _sharing(groups: list[_Group]) -> Iterator[list[_Group]]:
    """Yield the sets of views that are joined by common elements."""
    cluster: list[_Group] = []
    reach = 0
    for group in sorted(groups, key=lambda group: group.start):
        if not group.view.desc.nbytes:
            yield [group]
            continue
        if cluster and group.start >= reach:
            yield from _components(cluster)
            cluster = []
        reach = max(reach, group.stop)
        cluster.append(group)
    yield from _components(cluster)


def _components(cluster: list[_Group]) -> list[list[_Group]]:
    """Split views whose spans overlap, as two columns' do, into those that really share."""
    if len(cluster) > _MAX_COMPARED:
        return [cluster]
    components: list[list[_Group]] = []
    for group in cluster:
        joined, apart = [group], []
        for component in components:
            if any(_share(group, other) for other in component):
                joined += component
            else:
                apart.append(component)
        components = [*apart, joined]
    return components


def _share(a: _Group, b: _Group) -> bool:
    if a.stop <= b.start or b.stop <= a.start:
        return False
    if a.view.desc.blocks or b.view.desc.blocks:
        return True
    # NumPy needs only addresses for this, so they need not be real ones.
    x, y = (
        shaped(g.view.desc, np.asarray(Loan(g.start + 1, g.stop - g.start, None, writable=False)))
        for g in (a, b)
    )
    try:
        return bool(np.shares_memory(x, y, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def stored_dtype(item: Item) -> DType:
    """Return the dtype of `item` in a copy."""
    return native_order(item.view.desc.dtype if item.cast is None else item.cast)
