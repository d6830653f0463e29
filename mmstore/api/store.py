"""`open` and `Store`: many named tensors in one file."""

import copy
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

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
    Mode,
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
from mmstore.native.verify import VerifyReport
from mmstore.native.writer import Writer
from mmstore.optional import if_imported
from mmstore.state.flatten import flatten
from mmstore.system.file import Identity, birth, closing_on_error
from mmstore.system.locks import FORK_GUARD
from mmstore.tensor.arrays import item_of
from mmstore.tensor.lists import array_of, is_listed
from mmstore.tensor.tensor import Tensor

if TYPE_CHECKING:
    import zarr
    from zarr.abc.store import Store as ZarrStore

    ZarrObject: TypeAlias = ZarrStore | zarr.Group | zarr.Array[Any]
else:  # Zarr is slow to import
    ZarrObject = ZarrStore = Any

_ZARR_TYPES = (("zarr.abc.store", "Store"), ("zarr", "Group"), ("zarr", "Array"))


class Store(MutableMapping[str, Tensor]):
    """The tensors of a file by name, as `open` gives them: a mutable mapping and a context manager.

    Each change is one atomic, durable commit, unless it is inside `transaction()`. Writes to a
    tensor's elements go straight to the file. A store is thread-safe. Any change to one that is
    read-only, and any use of one that is closed, raises `UnsupportedError`.

    >>> import mmstore as mm, numpy as np
    >>> with mm.open("log.mms", "w") as store:
    ...     store["weight"] = np.ones(2)
    ...     store.snapshot("start")
    ...     store["weight"][0] = 5
    ...     store.append("losses", [0.9, 0.7])
    ...     print(store["weight"], store["losses"])
    ...     store.rollback("start")
    ...     print(store["weight"], list(store))
    [5. 1.] [0.9 0.7]
    [1. 1.] ['weight']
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

        Args:
            other: A mapping, or pairs, of names and arrays. A list or a scalar gets the dtype that
                NumPy would give it, if that holds it exactly.
            **more: Further arrays by name.

        Raises:
            UnsupportedError: A name is not text, or a value is not an array of numbers.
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
        """Store an array unless its name is taken.

        Args:
            name: The tensor's name.
            default: What to store if there is no such tensor, as for `update`.

        Returns:
            The tensor that now has this name.

        Raises:
            UnsupportedError: `default` is needed, and is not an array of numbers.
        """
        if name not in self:
            with self._writer().lock:
                if name not in self:
                    self[name] = default
        return self[name]

    def clear(self) -> None:
        """Remove every tensor and the structure around them, in one commit."""
        edits.clear(self._writer())

    def create(self, name: str, desc: Desc) -> Tensor:
        """Add a tensor of zeros, without holding it in memory.

        Args:
            name: A name that no tensor has.
            desc: Its shape, dtype and layout.

        Returns:
            The new tensor, mapped from the file.

        Raises:
            MismatchError: The name is taken.
            OSError: The disk has no room for it.
        """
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
            MismatchError: The other axes differ, or the cast to the tensor's dtype would do more
                than round a float.
            LayoutError: The first axis is blocked.
            BusyError: The bytes must move while a writable array of them is alive.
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
            KeyError: There is no such tensor.
            LayoutError: `rows` is negative, or the first axis is blocked.
            BusyError: A writable array of it is alive, and it shrinks or must move to grow.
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

        Args:
            old: Its name now.
            new: A name that no other tensor has.

        Raises:
            KeyError: No tensor is called `old`.
            MismatchError: Another is called `new`.
            UnsupportedError: It is an item of a list or a part of an object, or a value that is
                not a tensor has the new name.
        """
        writer, new = self._writer(), check_name(new, "a tensor's name")
        with writer.lock:
            edits.rename(writer, old, new)
            self._renames = self._renames.add(old, new)

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Make the changes in a `with` block one commit, or none of them if it raises.

        Data goes to the file as it comes, and writes to elements are atomic too. Other threads
        see the old state, and wait to write. An inner transaction can fail alone.

        Returns:
            A context manager that gives this store.

        Raises:
            BusyError: A writable array of the store is alive, which could write past the block.

        >>> import mmstore as mm
        >>> with mm.open("log.mms", "w") as store, store.transaction():
        ...     store.append("losses", 0.9)
        ...     store.attrs["step"] = 1
        """
        with self._writer().transaction():
            yield self

    @contextmanager
    def share(self, name: str) -> Iterator[Tensor]:
        """Let worker processes, forked or spawned, write to a tensor during a `with` block.

        The end of the block waits for writes in progress, makes the tensor and its arrays
        read-only in every process, and computes its checksums.

        Args:
            name: A tensor of the store, such as one from `create`.

        Returns:
            A context manager that gives the `Tensor`. Send that, or slices of it, to the workers.

        Raises:
            KeyError: There is no such tensor.
            UnsupportedError: Inside a transaction.
            BusyError: At the end, if a worker is stopped or stays in one write for a minute.

        >>> import mmstore as mm, numpy as np
        >>> with mm.open("features.mms", "w") as store:
        ...     store["x"] = np.zeros((2, 3))
        ...     with store.share("x") as x:
        ...         done = list(map(np.copyto, x, [1, 2]))  # or a process pool's `map`
        ...     store["x"].tolist()
        [[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]
        """
        with share(self._writer(), name) as view:
            yield self[name]._over(view, ())

    def snapshot(self, label: str) -> None:
        """Keep the present state in the file. Tensors are shared with it until they change.

        Args:
            label: The snapshot's name. One that has it is replaced.

        Raises:
            UnsupportedError: Inside a transaction.
        """
        self._store_network()
        snapshots.snapshot(self._writer(), check_name(label, "a snapshot's label"))

    def rollback(self, label: str) -> None:
        """Return to a snapshot's tensors, structure and attributes. Every snapshot is kept.

        Args:
            label: One of `snapshots`.

        Raises:
            KeyError: There is no such snapshot.
            BusyError: A writable array is alive whose bytes would be dropped.
        """
        snapshots.rollback(self._writer(), label)

    def drop_snapshot(self, label: str) -> None:
        """Forget a snapshot, and free what only it needed.

        Args:
            label: One of `snapshots`.

        Raises:
            KeyError: There is no such snapshot.
        """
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
            UnsupportedError: The store is closed, even by another thread meanwhile. Or it can
                have no newer version: it is open for writing, at a snapshot, or has no path.

        >>> import mmstore as mm
        >>> with mm.open("log.mms", "w") as writer, mm.open("log.mms") as reader:
        ...     writer.attrs["step"] = 1
        ...     if reader.wait(timeout=5):
        ...         reader.refresh()
        ...     reader.attrs["step"]
        1
        """
        deadline = deadline_after(timeout)
        (source := self._live()).check_can_wait()
        if self._is_served_live and not (self._passed or source.hold_still()):
            return True  # what the network has is no version at all
        return wait_for_newer(lambda: self._passed or self._version(), deadline)

    def verify(self) -> VerifyReport:
        """Check every byte of the file as it is now, snapshots included.

        Returns:
            A `VerifyReport`, which is true if no tensor is damaged.
        """
        return self._live().verify()

    def flush(self) -> None:
        """Make the writes to tensors' elements so far survive a power cut."""
        self._live().flush()

    def compact(self) -> None:
        """Replace the file with one that has no free space. The disk needs room for both.

        Raises:
            BusyError: A writable array of the store is alive.
            UnsupportedError: Inside a transaction.
        """
        compact(self._writer())

    def as_zarr(self) -> ZarrStore:
        """Return a read-only Zarr store of the tensors as they are now, with nothing exported."""
        # Another process can open a file again, but cannot see this one's private changes.
        is_private = self._live().mode == "c"
        reopen = None if is_private else _Reopening(*self._reopening())
        store: ZarrStore = ZARR.module.as_zarr(self._contents(), reopen)
        return store

    def close(self) -> None:
        """Checksum what was written in place, and release the file. Views stay readable."""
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
def open(
    path: str | os.PathLike[str] | ZarrObject,
    mode: Mode = "r",
    *,
    at: str | None = None,
    base: Any = None,
) -> Store:
    """Open a file of any format as a `Store`, at the same cost whatever the size of its data.

    Args:
        path: A local path, or a store, group or array of Zarr's.
        mode: `"r"` to read, `"r+"` to change, `"a"` to change or create, `"w"` to replace, `"x"` to
            create, or `"c"` for copy-on-write changes to elements. A new file is native, so its
            suffix may not be another format's. Other formats, compressed files and deltas open
            with `"r"` or `"c"`.
        at: The label of a snapshot to read, with `"r"` or `"c"`.
        base: A path, a `Store` or a network, for a delta whose own base is not in its directory.

    Returns:
        A `Store`. Close a writable one, or use `with`, to let the next writer in.

    Raises:
        BusyError: `mode` writes, and the file has a writer already.
        FormatError: The file is in no known format, or is damaged.
        KeyError: There is no snapshot `at`.
        UnsupportedError: `path` is a URL or a pipe, or the file cannot be opened in this mode.
        OSError: The file is missing, or exists in mode `"x"`.

    >>> import mmstore as mm, numpy as np
    >>> with mm.open("net.mms", "a") as store:
    ...     store["fc/weight"] = np.ones((4, 3))
    >>> with mm.open("net.mms") as store:
    ...     store["fc/weight"].shape
    (4, 3)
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
