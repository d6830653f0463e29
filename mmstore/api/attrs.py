"""The attributes of a store and of its tensors, whose values write their changes through."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from mmstore.contents.configs import is_config, plain_config
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Item
from mmstore.contents.tracked import catch_up, plain, track
from mmstore.contents.tree import SCALARS, Node, Path, decode, label
from mmstore.errors import UnsupportedError
from mmstore.formats.source import Source
from mmstore.native import edits
from mmstore.native.in_place import LiveBuffer
from mmstore.native.writer import Writer

_NO_DEFAULT: Any = object()


class Renames:
    """The end of a store's list of renames. Only the tensors taken before keep the rest alive."""

    __slots__ = ("next",)

    def __init__(self) -> None:
        self.next: tuple[str, str, Renames] | None = None

    def add(self, old: str, new: str) -> "Renames":
        """Record a rename, and return the new end."""
        self.next = old, new, Renames()
        return self.next[2]


class _Store(Protocol):
    """What attributes need of a `Store`."""

    _name: str
    _source: Source | None
    _renames: Renames

    def _live(self) -> Source: ...

    def _writer(self) -> Writer: ...


class Attrs(MutableMapping[str, Any]):
    """Named plain values. A change to one that was read, at any depth, is a commit or an error."""

    _store: _Store
    _path: Path  # for messages

    @abstractmethod
    def _nodes(self) -> Mapping[str, Node]: ...

    @abstractmethod
    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None: ...

    def __getitem__(self, key: str) -> Any:
        if type(node := self._nodes()[key]) in SCALARS:
            return node
        # A value that can never be changed need not keep the file open.
        attrs = self if self._is_writable() else None
        return track(node, _Attribute(self._store._name, (*self._path, key), attrs))

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self._change({}, [key])

    def __contains__(self, key: object) -> bool:
        return key in self._nodes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes())

    def __len__(self) -> int:
        return len(self._nodes())

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._plain(),)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set several attributes in one commit."""
        values = dict(plain_config(other) if is_config(other) else other, **more)
        encode_attrs(values)  # first, since it refuses a cycle
        catch_up(values)
        self._change(encode_attrs(values), ())

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Return the attribute `key`, having stored `default` if there was none."""
        if key not in self:
            with self._store._writer().lock:
                if key not in self:
                    self[key] = default
        return self[key]

    def pop(self, key: str, default: Any = _NO_DEFAULT) -> Any:
        """Remove an attribute, and return a plain copy of its value."""
        if key not in self and default is not _NO_DEFAULT:
            return default
        return plain(super().pop(key))

    def popitem(self) -> tuple[str, Any]:
        """Remove the first attribute, and return its name and a plain copy of its value."""
        key, value = super().popitem()
        return key, plain(value)

    def clear(self) -> None:
        """Remove every attribute in one commit."""
        self._change({}, list(self))

    def _plain(self) -> dict[str, Any]:
        return {key: decode(node) for key, node in self._nodes().items()}

    def _is_writable(self) -> bool:
        return (source := self._store._source) is not None and source.is_writable()


class _Attribute(NamedTuple):
    """The owner of a value that was read from `attrs`, or with `None` from a read-only store."""

    where: str
    path: Path
    attrs: Attrs | None

    def lock(self) -> AbstractContextManager[object]:
        return self._writable()._store._writer().lock

    def get(self) -> Node:
        return self._writable()._nodes()[self.path[-1]]

    def set(self, node: Node) -> None:
        self._writable()._change({self.path[-1]: node}, ())

    def _writable(self) -> Attrs:
        if self.attrs is None or not self.attrs._is_writable():
            raise UnsupportedError(
                f"{self.where}: a change to {label(self.path)!r} would not reach the file, since "
                "the store is read-only or closed. Read it from a store that is open with mode "
                "'r+', or change a copy.deepcopy of it"
            )
        return self.attrs


class StoreAttrs(Attrs):
    """`Store.attrs`."""

    _path = ("attrs",)

    def __init__(self, store: _Store) -> None:
        self._store = store

    def _nodes(self) -> Mapping[str, Node]:
        return self._store._live().attrs()

    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None:
        edits.change_attrs(self._store._writer(), assigned, removed)


class TensorAttrs(Attrs):
    """`Tensor.attrs` of a store's tensor. They follow a rename, and can always be read."""

    def __init__(self, store: _Store, name: str, item: Item) -> None:
        self._store, self._item, self._path = store, item, (name, "attrs")
        # Every name that it has had, since a rollback or a failed transaction can undo a rename.
        self._names: tuple[str, ...] = (name,)
        self._renames = store._renames

    def _find(self) -> str | None:
        """Return the name that the tensor has now, if it is still in the store."""
        renames = self._renames
        while renames.next:
            old, new, renames = renames.next
            if old in self._names and new not in self._names:
                self._names = (new, *self._names)
        self._renames, source = renames, self._store._source
        for name in self._names:
            if source and source.has(name):
                item = source.item(name)
                mine, theirs = self._item.view.buffer, item.view.buffer
                if theirs is mine or (isinstance(theirs, LiveBuffer) and theirs.continues(mine)):
                    self._item = item
                    return name
        return None

    def _nodes(self) -> Mapping[str, Node]:
        self._find()
        return self._item.attrs

    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None:
        writer = self._store._writer()
        with writer.lock:
            if (name := self._find()) is None:
                raise UnsupportedError(
                    f"{writer.local.name}: {self._names[0]!r} has been replaced or deleted; "
                    "take it from the store again"
                )
            attrs = {**self._item.attrs, **assigned}
            for key in removed:
                del attrs[key]
            edits.set_tensor_attrs(writer, name, attrs)
            self._find()
