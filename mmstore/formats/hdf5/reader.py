"""The objects of an HDF5 file, which are a graph, as a tree of tensors and values."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.fallible import FallibleBuffer
from mmstore.contents.encoder import Encoder
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MAX_DEPTH, MappingNode, Node, TensorRef, label
from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.files.local import Readable
from mmstore.formats.base import LEAVE_OUT, refused
from mmstore.formats.boxes import read_boxes
from mmstore.formats.hdf5.library import Library
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import as_dtype
from mmstore.layout.ranges import round_up
from mmstore.system.file import cut_short

# Gives a buffer that has (start, nbytes) of the file, and where in it they are.
Place: TypeAlias = Callable[[int, int], tuple[Buffer, int]]
_Object: TypeAlias = dict[str, Any]

_MAX_HOPS = 16  # soft links on the way to one object, as in libhdf5
# A few links to groups can stand for any number of names, and repeat any value.
_REPEATS = 2**20, 16
_MAX_BAND = 512 << 20
_SPARSE = 64  # times its file's size, past which little of a dataset can have been written


def read_objects(source: Readable, size: int, mode: str, place: Place) -> Contents:
    """Return the contents of the HDF5 file in the `size` bytes of `source`."""
    library = Library(source, size)
    try:
        tree = _Tree(library, source.name, size, mode, place)
    except BaseException:
        library.release()
        raise
    if not any(isinstance(item.view.buffer, _Decoded) for item in tree.items.values()):
        library.release()
    return Contents(tree.items, tree.root, tree.attrs, source.name)


class _Decoded(FallibleBuffer):
    """A dataset that is chunked, compact, unallocated, or of a type that needs converting."""

    def __init__(
        self, library: Library, file: str, mode: str, name: str, found: _Object, desc: Desc
    ) -> None:
        read = functools.partial(
            read_boxes, desc, functools.partial(library.read, found["path"], name)
        )
        super().__init__(file, desc.nbytes, mode, read)
        self._library, self._row = library, math.prod(desc.shape[1:]) * desc.dtype.itemsize
        self._band = (found["chunks"] or (0,))[0] * self._row
        self._decode_stored = functools.partial(library.decode_stored, found["path"], name)

    def try_decoding(self) -> None:
        # A file of a kilobyte can have terabytes of fill values, in which there is nothing to find.
        if self.nbytes > _SPARSE * self._library.size:
            self._decode_stored()
        else:
            super().try_decoding()

    def close(self) -> None:
        super().close()
        self._library.release()

    def _block(self) -> int:
        # Whole rows of chunks, so that each is decoded once. Failing that, whole rows of elements,
        # since a part of one costs as much as all the rows beside it.
        most = _MAX_BAND // self._row * self._row or _MAX_BAND
        return min(round_up(super()._block(), self._band or 1), most)


class _Tree:
    """`root`, with its `items`. A group's attributes are in `attrs`, after its path."""

    def __init__(self, library: Library, name: str, size: int, mode: str, place: Place) -> None:
        self.items: dict[str, Item] = {}
        self.attrs: dict[str, Node] = {}
        self._library, self._name, self._size = library, name, size
        self._mode, self._place = mode, place
        self._objects = library.objects()
        self._views: dict[int, View] = {}
        self._top = next(iter(self._objects))
        self._costs = {address: _cost(found) for address, found in self._objects.items()}
        self._room = _REPEATS[0] + _REPEATS[1] * sum(self._costs.values())
        self._hops = 0
        self.root = self._node(self._top, (), ())

    def _node(self, address: int, path: tuple[str, ...], above: tuple[int, ...]) -> Node:
        found = self._objects[address]
        if address in above:  # all that is in it has a name already
            return Scalar("opaque", "link to a group that contains it")
        self._room -= self._costs[address] + sum(map(len, path)) // 8
        if self._room < 0 or len(path) >= MAX_DEPTH:
            raise FormatError(
                f"{self._name}: its links repeat its parts past the limit for a file of its size, "
                f"or nest them past {MAX_DEPTH} levels. Read it with h5py"
            )
        attrs = {_text(key): _value(value) for key, value in found["attrs"].items()}
        if found["kind"] == "array":
            return self._array(address, path, attrs)
        if found["kind"] == "refused":
            return self._refused(path, found["shape"], found["cause"], attrs)
        self.attrs.update({"/".join((*path, key)): node for key, node in attrs.items()})
        if found["kind"] != "group":
            return _value(found.get("value", ...))
        pairs: dict[Node, Node] = {}
        for raw in found["links"]:
            key, self._hops = _text(raw), 0
            if key in pairs:
                raise FormatError(f"{self._name}: {label((*path, key))!r} is the name of two links")
            if isinstance(target := self._follow(address, raw), str):
                pairs[key] = self._refused((*path, key), (), target, {})
            else:
                pairs[key] = self._node(target, (*path, key), (*above, address))
        return MappingNode("dict", list(pairs.items()), _keras_order(found["attrs"]))

    def _follow(self, group: int, name: bytes) -> int | str:
        """Return the address that a link leads to, or why there is none."""
        link = self._objects[group].get("links", {}).get(name)
        self._hops += isinstance(link, bytes)
        if link is None or self._hops > _MAX_HOPS:
            return "is a soft link that leads nowhere"
        if not isinstance(link, bytes):
            return link  # type: ignore[no-any-return]
        self._room -= len(link) // 8
        at: int | str = self._top if link.startswith(b"/") else group
        for part in link.split(b"/"):
            if isinstance(at, int) and part not in (b"", b".") and self._room >= 0:
                at = self._follow(at, part)
        return at

    def _array(self, address: int, path: tuple[str, ...], attrs: dict[str, Node]) -> Node:
        found, name = self._objects[address], label(path)
        # Keras stores bfloat16 as opaque bytes, and says so in an attribute.
        is_bfloat = found["dtype"] in ("|V2", "<V2") and attrs.get("dtype") == "bfloat16"
        if is_bfloat:
            del attrs["dtype"]
        if address not in self._views:
            try:
                desc = Desc(found["shape"], as_dtype("bfloat16" if is_bfloat else found["dtype"]))
            except (UnsupportedError, LayoutError):
                cause = f"has type {found['dtype']} and shape {found['shape']}, as no tensor can"
                return self._refused(path, found["shape"], cause, attrs)
            if not desc.nbytes:
                view = View(desc, *self._place(0, 0))
            elif (start := found["offset"]) is None:
                view = View(
                    desc, _Decoded(self._library, self._name, self._mode, name, found, desc)
                )
            elif start + desc.nbytes > self._size:
                raise cut_short(self._name, self._size, start + desc.nbytes)
            else:
                view = View(desc, *self._place(start, desc.nbytes))
            self._views[address] = view
        self.items[name] = Item(self._views[address], attrs=attrs)
        return TensorRef(name)

    def _refused(
        self, path: tuple[str, ...], shape: tuple[int, ...], cause: str, attrs: dict[str, Node]
    ) -> Node:
        name = label(path)
        try:
            desc = Desc(shape, "uint8")
        except LayoutError:
            desc = Desc((), "uint8")
        item = refused(self._name, desc, f"{self._name}: {name!r} {cause}. {LEAVE_OUT}")
        self.items[name] = item._replace(attrs=attrs)
        return TensorRef(name)


def _text(name: str | bytes) -> str:
    data = name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
    return data.decode(errors="backslashreplace")


def _value(value: Any) -> Node:
    return Scalar("opaque", "HDF5 reference or type") if value is ... else Encoder().encode(value)


def _cost(value: Any) -> int:
    """Return about how many words of memory a description takes."""
    if isinstance(value, dict):
        return _cost([*value, *value.values()])
    if isinstance(value, list | tuple):
        return 1 + sum(map(_cost, value))
    return 1 + (len(value) // 8 if isinstance(value, str | bytes) else 0)


def _keras_order(attrs: dict[str, Any]) -> Node:
    """Return the order of layers or weights in Keras's legacy files, which its models go by."""
    for key in ("layer_names", "weight_names"):
        # A long list is cut into numbered pieces.
        keys = itertools.takewhile(attrs.__contains__, (f"{key}{k}" for k in itertools.count()))
        pieces = [attrs[key]] if key in attrs else [attrs[each] for each in keys]
        if pieces and all(isinstance(piece, list) for piece in pieces):
            return _value({key: [name for piece in pieces for name in piece]})
    return None
