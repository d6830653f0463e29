"""`open` and `Store`: many named tensors in one file."""

import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from mmstore.contents.configs import is_config, plain_config
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, check_name, decode, encode_attrs, named
from mmstore.copy.read import fetch
from mmstore.errors import Error, MismatchError, UnsupportedError, an
from mmstore.files.local import LocalFile, open_same
from mmstore.files.stream import is_url, on_disk
from mmstore.formats.open import absolute, check_mode, open_file, open_object, open_path, refreshed
from mmstore.formats.registry import ZARR
from mmstore.formats.source import Source
from mmstore.layout.desc import Desc
from mmstore.native import edits, snapshots
from mmstore.native.append import append
from mmstore.native.compact import compact
from mmstore.native.in_place import LiveBuffer
from mmstore.native.transaction import Transaction
from mmstore.native.verify import Report
from mmstore.native.writer import Writer
from mmstore.optional import if_imported
from mmstore.system.file import Identity, birth
from mmstore.tensor.arrays import item_of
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

    def __init__(self, source: Source, born: Identity = (), /) -> None:
        if not isinstance(source, Source):
            raise TypeError("a Store comes from mmstore.open")
        self._source, self._name = source, source.name
        self._path = source.origin if isinstance(source.origin, str) else absolute(source.name)
        self._born = born  # of the file at that path, from just before it was opened

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """Named plain values that belong to the file."""
        return StoreAttrs(self)

    @property
    def snapshots(self) -> list[str]:
        """The labels of the snapshots, oldest first."""
        return self._live().snapshots()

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
        """Bind several names to copies of tensors, in one commit. Ties among them are kept."""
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
        """Add `rows` along a tensor's first axis, cast to its dtype. A new name is created."""
        writer, items = self._writer(), self._items({name: rows})
        fetch(Contents(items))
        append(writer, name, items[name])

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Make the changes in the block one commit, or none of them if it raises.

        Data goes to the file as it comes. Other threads see the old state, and wait to write.
        """
        with self._writer().transaction():
            yield self

    def snapshot(self, label: str) -> None:
        """Keep the present state under `label`, in place of any snapshot that had that label."""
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
        if new := refreshed(old, self._path, is_reborn=born != self._born):
            self._source, self._born = new, born
            old.drop_descriptors()

    def verify(self) -> Report:
        """Check every byte of the file as it is now. The report has `ok`, `damaged`, `unsealed`."""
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
        reopen = None if is_private else _Reopening(*self.__reduce__())
        return ZARR.module.as_zarr(self._contents(), reopen)

    def close(self) -> None:
        """Seal what was written in place, and release the file. Views stay readable."""
        source, self._source = self._source, None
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

    def _repr_html_(self) -> str | None:
        from mmstore.tensor.html import store_html

        return None if self._source is None else store_html(self._contents(), self.snapshots)

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._live()
        if source.file:
            local = on_disk(source.file)
            return _reopen, (local.file.path, local.identity, source.at)
        if isinstance(source.origin, str):
            return _reopen_several, (source.origin, source.identity())
        return open, (source.origin,)

    def _live(self) -> Source:
        if (source := self._source) is None:
            raise UnsupportedError(f"the store {self._name} is closed; open it again")
        return source

    def _writer(self) -> Writer:
        return self._live().writer()

    def _contents(self) -> Contents:
        return self._live().contents()

    def _items(self, values: Mapping[Any, Any]) -> dict[str, Item]:
        items = {}
        for name, value in values.items():
            check_name(name, "a tensor's name")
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


def open(path: Any, mode: str = "r", *, at: str | None = None) -> Store:
    """Open a file as a `Store`, at the same cost whatever the size of its data.

    `mode` is `"r"` to read, `"r+"` to change, `"a"` to change or create, `"w"` to replace, `"x"`
    to create, or `"c"` for private changes to elements. `at` names a snapshot to read.
    A foreign format opens with `"r"` or `"c"`, and so does a Zarr store, group or array.
    """
    check_mode(mode)
    if is_zarr(path):
        return Store(open_object(ZARR, path, mode, at))
    born = birth(path := path_of(path))
    return Store(open_path(path, mode, at), born)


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


def _reopen(path: str, identity: Identity, at: str | None) -> Store:
    born = birth(path)
    return Store(open_file(LocalFile(open_same(path, identity)), at), born)


def _reopen_several(path: str, identity: object) -> Store:
    source = open_path(path, "r", None)
    if source.identity() != identity:
        raise MismatchError(
            f"{path}: its files have been replaced since this store was pickled; open it again"
        )
    return Store(source)


class Attrs(MutableMapping[str, Any]):
    """Named plain values. A value that is read is a copy, so assign it again to change it."""

    @abstractmethod
    def _nodes(self) -> Mapping[str, Node]: ...

    @abstractmethod
    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None: ...

    def __getitem__(self, key: str) -> Any:
        return decode(self._nodes()[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._change(encode_attrs({key: value}), ())

    def __delitem__(self, key: str) -> None:
        self._change({}, [key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes())

    def __len__(self) -> int:
        return len(self._nodes())

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set several attributes in one commit."""
        other = plain_config(other) if is_config(other) else other
        self._change(encode_attrs(dict(other, **more)), ())

    def clear(self) -> None:
        """Remove every attribute in one commit."""
        self._change({}, list(self))


class StoreAttrs(Attrs):
    """`Store.attrs`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def _nodes(self) -> Mapping[str, Node]:
        return self._store._live().attrs()

    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None:
        edits.change_attrs(self._store._writer(), assigned, removed)


class TensorAttrs(Attrs):
    """`Tensor.attrs` of a store's tensor. They stay readable when it leaves the store."""

    def __init__(self, store: Store, name: str, item: Item) -> None:
        self._store, self._name, self._item = store, name, item

    def _is_current(self) -> bool:
        source = self._store._source
        if source is None or not source.has(self._name):
            return False
        item = source.item(self._name)
        old, new = self._item.view.buffer, item.view.buffer
        if current := new is old or (isinstance(new, LiveBuffer) and new.continues(old)):
            self._item = item
        return current

    def _nodes(self) -> Mapping[str, Node]:
        self._is_current()
        return self._item.attrs

    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None:
        writer = self._store._writer()
        with writer.lock:
            if not self._is_current():
                raise UnsupportedError(
                    f"{writer.local.name}: {self._name!r} has been replaced or deleted; "
                    "take it from the store again"
                )
            attrs = {**self._item.attrs, **assigned}
            for key in removed:
                del attrs[key]
            edits.set_tensor_attrs(writer, self._name, attrs)
            self._is_current()
