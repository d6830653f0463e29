"""The attributes of a store and of its tensors, as mappings that commit each change."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from mmstore.contents.table import Item
from mmstore.contents.tree import Node, decode, encode_attrs
from mmstore.errors import UnsupportedError
from mmstore.native import edits
from mmstore.native.live import LiveBuffer

if TYPE_CHECKING:
    from mmstore.api.store import Store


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
        self._change(encode_attrs(dict(other, **more)), ())

    def clear(self) -> None:
        """Remove every attribute in one commit."""
        self._change({}, list(self))


class StoreAttrs(Attrs):
    """`Store.attrs`."""

    def __init__(self, store: "Store") -> None:
        self._store = store

    def _nodes(self) -> Mapping[str, Node]:
        return self._store._live().attrs()

    def _change(self, assigned: Mapping[str, Node], removed: Iterable[str]) -> None:
        edits.change_attrs(self._store._writer(), assigned, removed)


class TensorAttrs(Attrs):
    """`Tensor.attrs` of a store's tensor. They stay readable when it leaves the store."""

    def __init__(self, store: "Store", name: str, item: Item) -> None:
        self._store, self._name, self._item = store, name, item

    def _is_current(self) -> bool:
        engine = self._store._engine
        if engine is None or not engine.has(self._name):
            return False
        item = engine.item(self._name)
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
