"""Transactions: uncommitted changes to a manifest, and the thread or task that owns them."""

import collections
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mmstore.contents.tree import Node
from mmstore.copy.plan import SUM
from mmstore.errors import BusyError
from mmstore.native.manifest import Manifest, split_sums
from mmstore.native.records import Entry, Extent, NewRecord, Record
from mmstore.native.structure import Structure
from mmstore.native.superblock import Link
from mmstore.system.process import interrupting
from mmstore.system.threads import acting_thread

K = TypeVar("K")
V = TypeVar("V")

_REMOVED: Any = object()
_TRAINING = ("journal", "interval", "blank")  # fields that a manifest and a record have alike
# The outermost transactions that belong to this task. Another thread can have a copy: from
# `asyncio.to_thread`, or because new threads inherit the context, as they can since Python 3.14.
_claims: "ContextVar[tuple[weakref.ref[Transaction], ...]]" = ContextVar("claims", default=())


class Overlay(MutableMapping[K, V]):
    """`base` as it will be after `merge`.

    >>> base = {"a": 1, "b": 2}
    >>> changed = Overlay(base)
    >>> changed["c"] = changed.pop("a")
    >>> dict(changed), base
    ({'b': 2, 'c': 1}, {'a': 1, 'b': 2})
    """

    def __init__(self, base: MutableMapping[K, V]) -> None:
        self.base = base
        self.cleared = False
        self._changes: dict[K, V] = {}

    def __getitem__(self, key: K) -> V:
        if key not in self._changes and not self.cleared:
            return self.base[key]
        if (value := self._changes[key]) is _REMOVED:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._changes[key] = value

    def __delitem__(self, key: K) -> None:
        self[key]
        if self._inherits(key):
            self._changes[key] = _REMOVED
        else:
            del self._changes[key]

    def __iter__(self) -> Iterator[K]:
        if not self.cleared:
            yield from (key for key in self.base if self._changes.get(key) is not _REMOVED)
        yield from (key for key in self._changes if not self._inherits(key))

    def __len__(self) -> int:
        added = sum(not self._inherits(key) for key in self._changes)
        return (0 if self.cleared else len(self.base)) + added - len(self.removed())

    def clear(self) -> None:
        self._changes.clear()
        self.cleared = True

    def assigned(self) -> dict[K, V]:
        """Return the keys that were set, with their values."""
        return {key: value for key, value in self._changes.items() if value is not _REMOVED}

    def removed(self) -> list[K]:
        """Return the keys of `base` that were removed one by one."""
        return [key for key, value in self._changes.items() if value is _REMOVED]

    def is_changed(self) -> bool:
        """Return whether `merge` has anything to do."""
        return self.cleared or bool(self._changes)

    def merge(self) -> None:
        """Make the changes in `base`."""
        if self.cleared:
            self.base.clear()
        for key in self.removed():
            del self.base[key]
        self.base.update(self.assigned())

    def _inherits(self, key: K) -> bool:
        return not self.cleared and key in self.base


@dataclass
class UnsealedExtent:
    """What the writer knows of an unsealed extent: its old checksums, and which are now void."""

    sums: str = ""
    dirty: set[int] = field(default_factory=set)
    loans: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)

    def known_sums(self, blocks: int) -> list[str | None]:
        """Return the checksum of each block that still has one."""
        sums = split_sums(self.sums)
        return [sums[i] if i < len(sums) and i not in self.dirty else None for i in range(blocks)]


@dataclass
class Tables:
    """A manifest, and what only its writer keeps beside it."""

    manifest: Manifest
    users: MutableMapping[int, int]  # how many tensors each extent has
    unsealed: MutableMapping[int, UnsealedExtent]


class Transaction(Tables):
    """`base` with changes on top, which `merge` passes down. It may be the base of another.

    An `explicit` transaction is a user's transaction, and any other is a single operation.
    """

    def __init__(self, base: Tables, *, explicit: bool = False) -> None:
        old = base.manifest
        self.base, self.explicit = base, explicit
        self.tensors, self.extents = Overlay(old.tensors), Overlay(old.extents)
        self.checksums, self.attrs = Overlay(old.checksums), Overlay(old.attrs)
        self.snapshots = Overlay(old.snapshots)
        self._stored: list[Overlay[Any, Any]] = [
            self.tensors,
            self.extents,
            self.checksums,
            self.attrs,
            self.snapshots,
        ]
        self._private = Overlay(base.users), Overlay(base.unsealed)
        manifest = Manifest(old.name, old.block, old.next_extent, old.structure, *self._stored)
        for name in _TRAINING:
            setattr(manifest, name, getattr(old, name))
        super().__init__(manifest, *self._private)
        self.is_open = explicit  # whether operations may join it
        self.has_ended = False
        self.thread = 0  # whose it is, if it is an outermost one
        self.born: set[int] = set()  # the starts of the extents that were written for it

    def set_tensor(self, name: str, entry: Entry | None) -> None:
        """Bind or remove a name. An extent goes when its last tensor does."""
        old = self.tensors.get(name)
        if entry is None:
            del self.tensors[name]
        else:
            self.tensors[name] = entry
            self.users[entry.extent] = self.users.get(entry.extent, 0) + 1
        if old is not None:
            self.users[old.extent] -= 1
            if not self.users[old.extent]:
                self._drop_extent(old.extent)

    def set_all(self, entries: dict[str, Entry], structure: Structure) -> None:
        """Replace every tensor, recording only what differs. Extents that none uses go."""
        for name in [name for name in self.tensors if name not in entries]:
            del self.tensors[name]
        if list(entries)[: len(self.tensors)] != list(self.tensors):
            self.tensors.clear()  # only a whole record can change the order
        for name, entry in entries.items():
            if entry.attrs or self.tensors.get(name) != entry:  # among attributes, 1 == True
                self.tensors[name] = entry
        self.users.clear()
        self.users.update(collections.Counter(entry.extent for entry in entries.values()))
        for key in [key for key in self.extents if key not in self.users]:
            self._drop_extent(key)
        if bytes(structure.text) != bytes(self.manifest.structure.text):
            self.manifest.structure = structure

    def restate_structure(self) -> None:
        """Have the record hold all of the structure, and not what was pruned from it."""
        self.manifest.structure = Structure(self.manifest.structure.text, self.manifest.name)

    def set_attrs(self, attrs: Mapping[str, Node]) -> None:
        """Replace every attribute."""
        for name in list(self.attrs):
            del self.attrs[name]
        self.attrs.update(attrs)

    def add_extent(self, key: int, extent: Extent, sums: str | None = None) -> None:
        """Record an extent that this transaction wrote, with its checksums if they are new."""
        self.extents[key] = extent
        if sums is not None:
            self.checksums[key] = sums
        if extent.capacity:
            self.born.add(extent.start)

    def is_changed(self) -> bool:
        """Return whether there is anything to commit."""
        is_same = self.manifest.structure is self.base.manifest.structure and not self._training()
        return not is_same or any(table.is_changed() for table in self._stored)

    def change(self, parent: Link) -> NewRecord | None:
        """Return the record that follows `parent`, or `None` if only a whole one will do."""
        if any(table.cleared for table in self._stored):
            return None
        record: NewRecord = Record(parent.generation + 1, parent)
        record.next_extent = self.manifest.next_extent
        record.tensors, record.extents = _changes(self.tensors), _changes(self.extents)
        record.snapshots, record.checksums = _changes(self.snapshots), _changes(self.checksums)
        record.attrs, record.removed_attrs = self.attrs.assigned(), self.attrs.removed()
        for key, sums in self.checksums.assigned().items():
            # An append changes only the last block, so its cost need not grow with the tensor.
            if (kept := self.checksums.base.get(key, "")[:-SUM]) and sums.startswith(kept):
                record.checksums[key] = (len(kept) // SUM, sums[len(kept) :])
        if (new := self.manifest.structure) is not (old := self.base.manifest.structure):
            if pruned := new.pruned_since(old):
                record.pruned = pruned
            else:
                record.structure = new.text
        for name, value in self._training().items():
            setattr(record, name, value)
        return record

    def merge(self) -> None:
        """Make the changes in `base`."""
        for table in (*self._stored, *self._private):
            table.merge()
        self.base.manifest.structure = self.manifest.structure
        self.base.manifest.next_extent = self.manifest.next_extent
        for name, value in self._training().items():
            setattr(self.base.manifest, name, value)
        if isinstance(self.base, Transaction):
            self.base.born |= self.born

    def _training(self) -> dict[str, Any]:
        """Return those of a mapped network's fields that have been set."""
        new = {name: getattr(self.manifest, name) for name in _TRAINING}
        return {k: value for k, value in new.items() if value is not getattr(self.base.manifest, k)}

    def _drop_extent(self, key: int) -> None:
        for table in (self.users, self.unsealed, self.extents, self.checksums):
            table.pop(key, None)


def known_sums(tables: Tables, key: int) -> Sequence[str | None]:
    """Return the checksum of each block of an extent, or `None` where it may have changed."""
    manifest = tables.manifest
    if (sums := manifest.sums(key)) is not None:
        return split_sums(sums)
    return tables.unsealed[key].known_sums(-(-manifest.extents[key].length // manifest.block))


def _changes(table: Overlay[Any, Any]) -> dict[Any, Any]:
    return {**dict.fromkeys(table.removed()), **table.assigned()}


def claim(txn: Transaction) -> None:
    """Make an outermost transaction the caller's."""
    txn.thread = acting_thread()
    others = [c for c in _claims.get() if (other := c()) and not other.has_ended]
    _claims.set((*others, weakref.ref(txn)))


def is_outside(transactions: Sequence[Transaction]) -> bool:
    """Return whether a transaction is open that belongs to another thread or task."""
    if not transactions or transactions[0].has_ended:
        return False
    first = transactions[0]
    return first.thread != acting_thread() or not any(c() is first for c in _claims.get())


def own_transactions(transactions: Sequence[Transaction]) -> Iterator[Transaction]:
    """Yield the caller's transactions, innermost first."""
    transactions = tuple(transactions)  # another thread may start one meanwhile
    mine = () if is_outside(transactions) else transactions
    return (txn for txn in reversed(mine) if not txn.has_ended)


def check_can_begin(transactions: Sequence[Transaction], name: str) -> None:
    """Raise `BusyError` unless the caller may start a transaction on top of these."""
    if is_outside(transactions):
        raise BusyError(
            f"{name}: another task of this thread has a transaction open, and "
            "this change would share its fate. Do not await inside a transaction"
        )
    check_not_interrupting(transactions, name)


def check_not_interrupting(transactions: Sequence[Transaction], name: str) -> None:
    """Raise `BusyError` if the innermost transaction is being changed or committed."""
    if transactions and not (transactions[-1].is_open or transactions[-1].has_ended):
        raise interrupting(name, "the store")
