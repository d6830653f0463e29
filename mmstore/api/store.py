"""`open` and `Store`: many named tensors in one file."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from mmstore.api import opening
from mmstore.api.attrs import StoreAttrs, TensorAttrs
from mmstore.api.engines import Engine, absolute, open_engine, open_path
from mmstore.api.foreign import Foreign
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import check_name, named
from mmstore.copy.read import fetch
from mmstore.errors import Error, MismatchError, UnsupportedError
from mmstore.files.local import LocalFile, open_same
from mmstore.formats import detect
from mmstore.layout.desc import Desc
from mmstore.native import edits, snapshots
from mmstore.native.append import append
from mmstore.native.compact import compact
from mmstore.native.reader import Reader
from mmstore.native.transaction import Transaction
from mmstore.native.verify import Report, verify
from mmstore.native.writer import Writer
from mmstore.system.file import Identity, birth
from mmstore.tensor.arrays import item_of
from mmstore.tensor.tensor import Tensor


class Store(MutableMapping[str, Tensor]):
    """The tensors of a file by name, as `open` gives them.

    Each change is one atomic, durable commit, unless it is inside `transaction()`. Writes to a
    tensor's elements go straight to the file. Threads may share a store.
    """

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # a mapping's own would compare tensors, which has no single answer
    _engine: Engine | None = None  # for `__del__`, if `__init__` raises

    def __init__(self, engine: Engine, born: Identity = (), /) -> None:
        if not isinstance(engine, Reader | Foreign):
            raise TypeError("a Store comes from mmstore.open")
        self._engine = engine
        self._name = engine.local.name
        origin = opening.origin_of(engine)
        self._path = origin if isinstance(origin, str) else absolute(self._name)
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
        if new := opening.refreshed(old, self._path, is_reborn=born != self._born):
            self._engine, self._born = new, born
            old.drop_descriptors()

    def verify(self) -> Report:
        """Check every byte of the file as it is now. The report has `ok`, `damaged`, `unsealed`."""
        engine = self._live()
        if isinstance(engine, Foreign):
            return engine.verify()
        return verify(opening.fresh_image(engine.local), engine.at)

    def flush(self) -> None:
        """Make the writes to tensors' elements so far survive a power cut."""
        if isinstance(engine := self._live(), Writer) and not engine.local.why_read_only():
            engine.flush()

    def compact(self) -> None:
        """Replace the file with one that has no free space."""
        compact(self._writer())

    def as_zarr(self) -> Any:
        """Return a read-only Zarr store of the tensors as they are now, with nothing exported."""
        # Another process can open a file again, but cannot see this one's private changes.
        is_private = self._live().local.mode == "c"
        reopen = None if is_private else _Reopening(*self.__reduce__())
        return detect.module_of("zarr").as_zarr(self._contents(), reopen)

    def close(self) -> None:
        """Seal what was written in place, and release the file. Views stay readable."""
        engine, self._engine = self._engine, None
        if engine:
            try:
                engine.close()
            finally:
                engine.drop_descriptors()

    # The default is there because module globals may be gone at exit.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._engine and not is_finalizing():
            self._engine.drop_descriptors()  # its arrays may live on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._engine is None else f"{len(self):,} tensors"
        return f"<Store {self._name!r}, {state}>"

    def _repr_html_(self) -> str | None:
        from mmstore.tensor.html import store_html

        return None if self._engine is None else store_html(self._contents(), self.snapshots)

    def __reduce__(self) -> tuple[Any, ...]:
        engine = self._live()
        if isinstance(origin := opening.origin_of(engine), LocalFile):
            return _reopen, (origin.file.path, origin.identity, engine.at)
        assert isinstance(engine, Foreign)
        if isinstance(origin, str):
            return _reopen_several, (origin, engine.identity())
        return open, (origin[0],)

    def _live(self) -> Engine:
        if (engine := self._engine) is None:
            raise UnsupportedError(f"the store {self._name} is closed; open it again")
        return engine

    def _writer(self) -> Writer:
        if isinstance(engine := self._live(), Foreign):
            raise opening.not_native(self._name)
        if not isinstance(engine, Writer):
            raise UnsupportedError(
                f"{self._name} is open with mode {engine.local.mode!r}, so nothing can be "
                "committed to it; open it with mode 'r+'"
            )
        with engine.lock:  # or another thread's commit in flight would look like a failed one
            engine.check_open()
        return engine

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
    born = birth(os.fsdecode(path)) if isinstance(path, str | os.PathLike) else ()
    return Store(opening.engine_for(path, mode, at), born)


def _reopen(path: str, identity: Identity, at: str | None) -> Store:
    born = birth(path)
    return Store(open_engine(LocalFile(open_same(path, identity)), at), born)


def _reopen_several(path: str, identity: object) -> Store:
    engine = open_path(path, "r", None)
    if not isinstance(engine, Foreign) or engine.identity() != identity:
        raise MismatchError(
            f"{path}: its files have been replaced since this store was pickled; open it again"
        )
    return Store(engine)
