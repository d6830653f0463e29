"""`open` and `Store`: many named tensors in one file."""

import copy
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from mmstore.api.attrs import Renames, StoreAttrs, TensorAttrs
from mmstore.contents.encoder import check_name
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import named
from mmstore.copy.read import fetch
from mmstore.errors import Error, LayoutError, MismatchError, UnsupportedError, an
from mmstore.files.local import LocalFile, open_same
from mmstore.files.stream import is_url, on_disk
from mmstore.formats.coded import CodedSource
from mmstore.formats.open import (
    absolute,
    birth_of,
    check_mode,
    open_base,
    open_file,
    open_object,
    open_path,
    refreshed,
)
from mmstore.formats.registry import ZARR
from mmstore.formats.source import Source
from mmstore.formats.versions import Version, deadline_after, wait_for_newer
from mmstore.layout.desc import Desc
from mmstore.native import edits, snapshots
from mmstore.native.append import append, resize
from mmstore.native.compact import compact
from mmstore.native.share import share
from mmstore.native.transaction import Transaction
from mmstore.native.verify import Report
from mmstore.native.writer import Writer
from mmstore.optional import if_imported
from mmstore.state.flatten import flatten
from mmstore.system.file import Identity, birth, closing_on_error
from mmstore.system.locks import FORK_GUARD
from mmstore.tensor.arrays import item_of
from mmstore.tensor.lists import array_of, is_listed
from mmstore.tensor.tensor import Tensor

_ZARR_TYPES = (("zarr.abc.store", "Store"), ("zarr", "Group"), ("zarr", "Array"))


class Store(MutableMapping[str, Tensor]):
    """The tensors of a file by name, as `open` gives them.

    Each change is one atomic, durable commit, unless it is inside `transaction()`. Writes to a
    tensor's elements go straight to the file. Threads may share a store.
    """

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # a mapping's own would compare tensors, which has no single answer
    _source: Source | None = None  # for `__del__`, if `__init__` raises
    # Gives the call that stores a mapped network's plain values, which lag behind its tensors.
    _catch_up: Callable[[], Callable[[], None] | None] | None = None
    _failure: Exception | None = None  # why an unpickled store could not be opened
    _base: Any = None  # as it was given to `open`
    _passed: Version | None = None  # a newer one that its mapped network could not move to
    _is_served_live = False  # whether a mapped network has its bytes, and has not been refreshed
    _ahead = 0  # of the file's own count of commits, which leaves some versions out

    def __init__(self, source: Source, born: Identity = (), base: Any = None, /) -> None:
        if not isinstance(source, Source):
            raise TypeError("a Store comes from mmstore.open")
        self._base = absolute(path_of(base)) if isinstance(base, str | os.PathLike) else base
        self._source, self._name = self._with_base(source), source.name
        self._path = source.origin if isinstance(source.origin, str) else absolute(source.name)
        self._born = born  # of the file at that path, from just before it was opened
        self._renames = Renames()

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """Named plain values that belong to the file. A change inside one is a commit too."""
        return StoreAttrs(self)

    @property
    def snapshots(self) -> list[str]:
        """The labels of the snapshots, oldest first."""
        return self._live().snapshots()

    @property
    def generation(self) -> int:
        """The number of the version that is open. It rises whenever this store gets a newer one.

        It starts as the file's count of commits, which is 0 in a foreign or compressed one. That
        leaves out a save over the path and a mapped network's `commit()`, so after either, two
        stores may have different numbers for one version.
        """
        return self._live().generation() + self._ahead

    def __getitem__(self, name: str) -> Tensor:
        item = self._live().item(name)
        return Tensor(
            item.view, kind=item.kind, role=item.role, attrs=TensorAttrs(self, name, item)
        )

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        edits.delete(self._writer(), name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._live().names())

    def __len__(self) -> int:
        return self._live().count()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._live().has(name)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Bind several names to copies of tensors, in one commit. Ties among them are kept.

        A list or a scalar gets the dtype that NumPy would give it, if that holds it exactly.
        """
        writer = self._writer()
        items = self._items(dict(other, **more))

        def change(txn: Transaction) -> None:
            # A tensor under its own name, as after `+=`, stays. Unless a new name is tied to it.
            own = {
                n
                for n, i in items.items()
                if writer.has(n) and writer.item(n).view.is_alias(i.view)
            }
            tied = {item.view.buffer for name, item in items.items() if name not in own}
            changed = {n: i for n, i in items.items() if n not in own or i.view.buffer in tied}
            fetch(Contents(changed))
            edits.put_in(writer, txn, changed)

        writer.edit(change)

    def setdefault(self, name: str, default: Any = None) -> Tensor:
        """Return the tensor called `name`, having stored `default` if there was none."""
        if name not in self:
            with self._writer().lock:
                if name not in self:
                    self[name] = default
        return self[name]

    def clear(self) -> None:
        """Remove every tensor and the structure around them, in one commit."""
        edits.clear(self._writer())

    def create(self, name: str, desc: Desc) -> Tensor:
        """Add a tensor of zeros, without holding it in memory, and return it."""
        if not isinstance(desc, Desc):
            raise UnsupportedError(f"create needs a Desc, such as Desc((2, 3)), got {desc!r}")
        edits.create(self._writer(), check_name(name, "a tensor's name"), desc)
        return self[name]

    def append(self, name: str, rows: Any) -> None:
        """Add rows along a tensor's first axis, in one commit. A new name is created.

        Args:
            name: The tensor.
            rows: An array or a nested list, with as many axes as the tensor. A vector also takes
                a scalar, and any tensor an empty list.

        Raises:
            MismatchError: If the other axes differ, or if the cast to the tensor's dtype would do
                more than round a float.
            BusyError: If the bytes must move while a writable array of them is alive.
        """
        writer = self._writer()
        with writer.lock:  # so that the dtype stays the one that a list is converted to
            if is_listed(rows) and name in self:
                desc = writer.manifest.desc(name)
                rows = array_of(rows, desc.dtype, self._name, name)
                rows = rows.reshape(0, *desc.shape[1:]) if rows.shape == (0,) else rows
            fetch(Contents(items := self._items({name: rows})))
            append(writer, name, items[name])

    def resize(self, name: str, rows: int) -> None:
        """Drop a tensor's last rows, or add rows of zeros, in one commit.

        Readers, snapshots and tensors from before keep the rows that are dropped.

        Args:
            name: The tensor.
            rows: The new length of its first axis.

        Raises:
            KeyError: If there is no such tensor.
            BusyError: If a writable array of it is alive, and it shrinks or must move to grow.
        """
        refusal = f"{self._name}: cannot resize {name!r} to {rows!r} rows"
        try:
            count = operator.index(rows)
        except TypeError:
            raise UnsupportedError(f"{refusal}; pass the length of the first axis") from None
        if count < 0:
            raise LayoutError(f"{refusal}; pass 0 or more")
        resize(self._writer(), name, count)

    def rename(self, old: str, new: str) -> None:
        """Give a tensor another name, in one commit and with no copy.

        It keeps its ties, role and attributes, and its `Tensor`s and arrays stay live.

        Raises:
            KeyError: If no tensor is called `old`.
            MismatchError: If another is called `new`.
            UnsupportedError: If it is an item of a list or a part of an object, or if a plain
                value has the new name.
        """
        writer, new = self._writer(), check_name(new, "a tensor's name")
        with writer.lock:
            edits.rename(writer, old, new)
            self._renames = self._renames.add(old, new)

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Make the changes in the block one commit, or none of them if it raises.

        Data goes to the file as it comes. Other threads see the old state, and wait to write.
        Raises `BusyError` while a writable array of the store is alive, which could write past it.
        """
        with self._writer().transaction():
            yield self

    @contextmanager
    def share(self, name: str) -> Iterator[Tensor]:
        """Give a tensor that worker processes, forked or spawned, can write to until the end.

        The end of the block waits for writes in progress, makes the tensor and its arrays
        read-only in every process, and seals it.

        Args:
            name: A tensor of the store, such as one from `create`.

        Raises:
            UnsupportedError: Inside a transaction, or if the store is read-only.
            BusyError: At the end, if a worker is stopped or stays in one write for a minute.

        Example::

            with store.share("features") as features, Pool() as pool:
                pool.starmap(fill_row, enumerate(features))
        """
        with share(self._writer(), name) as view:
            yield self[name]._over(view, ())

    def snapshot(self, label: str) -> None:
        """Keep the present state under `label`, in place of any snapshot that had that label."""
        self._store_network()
        snapshots.snapshot(self._writer(), check_name(label, "a snapshot's label"))

    def rollback(self, label: str) -> None:
        """Return to a snapshot's tensors, structure and attributes. Every snapshot is kept."""
        snapshots.rollback(self._writer(), label)

    def drop_snapshot(self, label: str) -> None:
        """Forget a snapshot."""
        snapshots.drop_snapshot(self._writer(), label)

    def refresh(self) -> None:
        """See the commits made since this store was opened, or the file that has replaced it."""
        old, born = self._live(), birth(self._path)
        version, generation = self._version(), self.generation
        if new := refreshed(old, self._path, is_reborn=born != self._born):
            self._move_to(self._with_base(new), born)
            old.drop_descriptors()
        if self._version() != version:
            self._rise_above(generation)
        self._passed, self._is_served_live = None, False

    def wait(self, timeout: float | None = None) -> bool:
        """Block until there is a newer version than the one that is open, for `refresh` to take.

        That is a commit, a mapped network's included, or a save that replaces the file or the
        directory. It looks about a hundred times a second, and Ctrl-C interrupts it.

        Args:
            timeout: The most seconds to wait. 0 only looks, and `None` has no limit.

        Returns:
            Whether there is one. It stays true until a refresh.

        Raises:
            UnsupportedError: If the store is closed, even by another thread meanwhile. Or if it
                can have no newer version: it is open for writing, at a snapshot, or has no path.

        Example::

            while store.wait():
                store.refresh()
                print(store.attrs["step"])
        """
        deadline = deadline_after(timeout)
        (source := self._live()).check_can_wait()
        if self._is_served_live and not (self._passed or source.hold_still()):
            return True  # what the network has is no version at all
        return wait_for_newer(lambda: self._passed or self._version(), deadline)

    def verify(self) -> Report:
        """Check every byte of the file as it is now.

        The report has `ok`, `damaged`, `unsealed` and `unreadable`.
        """
        return self._live().verify()

    def flush(self) -> None:
        """Make the writes to tensors' elements so far survive a power cut."""
        self._live().flush()

    def compact(self) -> None:
        """Replace the file with one that has no free space."""
        compact(self._writer())

    def as_zarr(self) -> Any:
        """Return a read-only Zarr store of the tensors as they are now, with nothing exported."""
        # Another process can open a file again, but cannot see this one's private changes.
        is_private = self._live().mode == "c"
        reopen = None if is_private else _Reopening(*self._reopening())
        return ZARR.module.as_zarr(self._contents(), reopen)

    def close(self) -> None:
        """Seal what was written in place, and release the file. Views stay readable."""
        source, self._source, self._passed = self._source, None, None
        if source:
            try:
                source.close()
            finally:
                source.drop_descriptors()

    # The default is there because module globals may be gone at exit.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._source and not is_finalizing():
            self._source.drop_descriptors()  # its arrays may live on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._source is None else f"{len(self):,} tensors"
        return f"<Store {self._name!r}, {state}>"

    def _ipython_key_completions_(self) -> list[str]:
        return [] if self._source is None else list(self)

    def _repr_html_(self) -> str | None:
        from mmstore.tensor.html import store_html

        return None if self._source is None else store_html(self._contents(), self.snapshots)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._name, *self._reopening())

    def _reopening(self) -> tuple[Callable[..., "Store"], tuple[Any, ...]]:
        """Return a call that opens the same files in another process."""
        source = self._live()
        if source.file:
            local = on_disk(source.file)
            return _reopen, (local.file.path, local.identity, source.at, self._base)
        if isinstance(source.origin, str):
            return _reopen_several, (source.origin, source.identity())
        return open, (source.origin,)

    def _with_base(self, source: Source) -> Source:
        """Return `source`, which if it is a delta reads from the base that `open` was given."""
        if isinstance(source, CodedSource) and (base := self._base) is not None:
            if isinstance(base, str):
                source.take_base(base, functools.partial(open_base, base, None))
            else:
                is_store = isinstance(base, Store)
                source.take_base(None, base._contents if is_store else lambda: flatten(base))
        return source

    def _version(self) -> Version:
        with FORK_GUARD:  # under which a store that is being closed drops its descriptor
            return self._live().version(self._path, self._born)

    def _move_to(self, source: Source, born: Identity) -> None:
        with FORK_GUARD:
            self._source, self._born, self._passed = source, born, None

    def _rise_above(self, generation: int) -> None:
        self._ahead += max(0, generation + 1 - self.generation)

    def _live(self) -> Source:
        if (source := self._source) is None:
            if self._failure:
                raise copy.copy(self._failure)  # or its traceback would grow with each use
            raise UnsupportedError(f"the store {self._name} is closed; open it again")
        return source

    def _store_network(self) -> None:
        if call := self._catch_up and self._catch_up():
            call()

    def _writer(self) -> Writer:
        return self._live().writer()

    def _contents(self) -> Contents:
        return self._live().contents()

    def _items(self, values: Mapping[Any, Any]) -> dict[str, Item]:
        items = {}
        for name, value in values.items():
            check_name(name, "a tensor's name")
            value = array_of(value, None, self._name, name) if is_listed(value) else value
            try:
                items[str(name)] = item_of(value)
            except Error as error:
                raise named(error, (name,)) from None
        return items


class _Reopening(NamedTuple):
    """Gives a store's contents in another process. Unlike the store, it pickles after `close`."""

    function: Callable[..., Store]
    arguments: tuple[Any, ...]

    def __call__(self) -> Contents:
        return self.function(*self.arguments)._contents()


@closing_on_error
def open(path: Any, mode: str = "r", *, at: str | None = None, base: Any = None) -> Store:
    """Open a file as a `Store`, at the same cost whatever the size of its data.

    `mode` is `"r"` to read, `"r+"` to change, `"a"` to change or create, `"w"` to replace, `"x"`
    to create, or `"c"` for private changes to elements. `at` names a snapshot to read.
    A foreign format opens with `"r"` or `"c"`, and so does a Zarr store, group or array.
    So does a compressed file or a delta, whose tensors are decoded as they are used. `base` is a
    path, a `Store` or a network, for a delta whose own base is not in its directory.
    """
    check_mode(mode)
    if is_zarr(path):
        return Store(open_object(ZARR, path, mode, at))
    born = birth_of(path := path_of(path))
    return Store(open_path(path, mode, at), born, base)


def is_zarr(value: object) -> bool:
    """Return whether `value` is a store, a group or an array of Zarr's, without importing it."""
    return "zarr" in sys.modules and any(
        isinstance(value, if_imported(module, name)) for module, name in _ZARR_TYPES
    )


def path_of(file: Any) -> str:
    """Return a local path as text."""
    if is_url(file):
        raise UnsupportedError(
            f"{file} is a URL, and only a local file can be mapped; read it with `load`, "
            "or copy it here with `transfer`"
        )
    if not isinstance(file, str | os.PathLike):
        raise UnsupportedError(
            f"expected a path, got {an(type(file).__name__)}; a file's bytes go in an io.BytesIO, "
            "which `load` reads"
        )
    return os.fsdecode(file)


def _unpickled(name: str, reopen: Callable[..., Store], arguments: tuple[Any, ...]) -> Store:
    """Open a store again. A failure waits for its first use, since here it would hang a `Pool`."""
    try:
        return reopen(*arguments)
    except (Error, OSError) as error:
        store = Store.__new__(Store)
        store._name, store._failure = name, copy.copy(error)  # without the frames
        return store


def _reopen(path: str, identity: Identity, at: str | None, base: Any = None) -> Store:
    born = birth(path)
    return Store(open_file(LocalFile(open_same(path, identity)), at), born, base)


def _reopen_several(path: str, identity: object) -> Store:
    source = open_path(path, "r", None)
    if source.identity() != identity:
        raise MismatchError(
            f"{path}: its files have been replaced since this store was pickled; open it again"
        )
    return Store(source)
