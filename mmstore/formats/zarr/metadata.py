"""The Zarr 3 metadata that stands for a `Contents`: chunk grid, attributes, groups and strings."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from mmstore.contents.encoder import encode_attrs
from mmstore.contents.scalars import Scalar, is_text, scalar_value
from mmstore.contents.table import Contents
from mmstore.contents.tree import MappingNode, Node, Path, SequenceNode, is_mapping, label, parts
from mmstore.formats.base import strings_of
from mmstore.formats.metadata import ELSEWHERE, encode_extras
from mmstore.formats.zarr.paths import ancestors, assign
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, DType, dtype_name, is_float

Box: TypeAlias = tuple[slice, ...]
# The group attribute that holds a `Record`. xarray leaves out those that start with "_nc", and
# would otherwise copy it to each dataset computed from this one, of which it is not true.
RECORD = "_nc_mmstore"
# The store's attribute that has those of each array of strings, which is no tensor to carry them.
STRINGS = "zarr_strings"
_NO_JSON = object()
Document: TypeAlias = dict[str, Any]
VERSION = 1
MAX_DOCUMENT = 256 << 20
DIMENSIONS = "dimension_names"  # the attribute of a tensor that stands for Zarr 3's field
XARRAY_DIMENSIONS = "_ARRAY_DIMENSIONS"  # where xarray has them in Zarr 2
MAX_STRINGS = 1 << 16  # in one array
_MAX_WRITTEN = 16 << 20  # bytes; well within what is read back. More stay in the metadata
_STRING_COST = 32  # on top of its length


def cell_shape(
    desc: Desc, nbytes: int, unit: Shape | None = None, order: Sequence[int] | None = None
) -> Shape:
    """Return the shape of a cell of at most `nbytes`: a multiple of `unit`, and at least one.

    It fills the axes from the last of `order` to the first, so by default it is one run of a
    row-major array. Cells are of even size, since Zarr pads the last to the size of the others.

    >>> cell_shape(Desc((7, 10, 100), "int8"), 900), cell_shape(Desc((7, 9), "int8"), 40, (2, 9))
    ((1, 5, 100), (4, 9))
    """
    cell = list(unit or [1] * len(desc.shape))
    room = max(1, nbytes // desc.dtype.itemsize // math.prod(cell))
    for axis in reversed(order or range(len(cell))):
        units = max(1, -(-desc.shape[axis] // cell[axis]))
        cuts = -(-units // room)
        cell[axis] *= -(-units // cuts)
        room = max(1, room // units)
    return tuple(cell)


def cell_counts(shape: Shape, cell: Shape) -> Shape:
    """Return the number of cells along each axis."""
    return tuple([-(-size // step) for size, step in zip(shape, cell, strict=True)])


def cell_indices(shape: Shape, cell: Shape) -> Iterator[Shape]:
    """Yield the index of every cell, in row-major order."""
    return itertools.product(*map(range, cell_counts(shape, cell))) if all(shape) else iter(())


def box_at(index: Iterable[int], shape: Shape, cell: Shape) -> Box:
    """Return the part of an array that is in one cell.

    >>> box_at((1,), (5,), (3,))
    (slice(3, 5, None),)
    """
    axes = zip(index, shape, cell, strict=True)
    return tuple([slice(at * step, min(size, (at + 1) * step)) for at, size, step in axes])


def box_shape(box: Box) -> Shape:
    """Return the shape of a box."""
    return tuple([side.stop - side.start for side in box])


def split_attrs(attrs: Mapping[str, Node]) -> tuple[dict[str, Any], dict[str, Node]]:
    """Return what Zarr's users see of `attrs`, and those that it does not give back exactly.

    >>> shown, inexact = split_attrs(encode_attrs({"a": [1], "b": (2,), "c": b"3"}))
    >>> shown, list(inexact)
    ({'a': [1], 'b': [2]}, ['b', 'c'])
    """
    shown = {key: value for key, node in attrs.items() if (value := _json(node)) is not _NO_JSON}
    shown.pop(RECORD, None)
    shown.pop(STRINGS, None)
    back = encode_attrs(shown)
    return shown, {k: node for k, node in attrs.items() if k not in back or back[k] != node}


def merge_attrs(found: Mapping[str, Node], exact: Mapping[str, Node]) -> dict[str, Node]:
    """Undo `split_attrs`. If another program has changed an attribute since, its value counts."""
    shown = encode_attrs(split_attrs(exact)[0])
    kept = {key: node for key, node in exact.items() if found.get(key) == shown.get(key)}
    return {**found, **kept}


def _json(node: Node) -> Any:
    if isinstance(node, SequenceNode):
        items = [_json(item) for item in node.items]
        return _NO_JSON if any(item is _NO_JSON for item in items) else items
    if isinstance(node, MappingNode):
        pairs = {k: _json(value) for k, value in node.items if isinstance(k, str)}
        whole = len(pairs) == len(node.items) and all(v is not _NO_JSON for v in pairs.values())
        return pairs if whole else _NO_JSON
    if isinstance(node, Scalar) and node.type.startswith("numpy."):
        scalar: np.generic = scalar_value(node, False)
        value = scalar.item()
        return value if not isinstance(value, complex) and math.isfinite(value) else _NO_JSON
    return node if isinstance(node, bool | int | float | str | None) else _NO_JSON


class Record(msgspec.Struct, omit_defaults=True):
    """What mmstore wrote below a group.

    `arrays` has their paths in order, and `names` the tensor's name for each path that is not
    its name. `complete` is false while a copy to object storage is under way.
    """

    version: int
    arrays: list[str] = []
    names: dict[str, str] = {}
    extras: str | None = None
    complete: bool = True


class Hierarchy:
    """The root group's document, the paths of the other groups, and each path's tensor.

    `strings` has the paths of the arrays of strings that are written beside the tensors.
    """

    def __init__(self, contents: Contents, strings: Collection[str] = ()) -> None:
        paths = assign([*contents.items, *strings])
        self.items = {paths[name]: item for name, item in contents.items.items()}
        arrays = [*self.items, *[paths[name] for name in strings]]
        self.groups = list(dict.fromkeys([g for path in arrays for g in ancestors(path)[1:]]))
        shown, inexact = split_attrs(contents.attrs)
        items = {
            n: item._replace(attrs=split_attrs(item.attrs)[1]) for n, item in contents.items.items()
        }
        rest = dataclasses.replace(contents, items=items, attrs=inexact)
        names = {path: name for name, path in paths.items() if path != name}
        record = Record(VERSION, arrays, names, encode_extras(rest, ordered=True))
        self.root = group_document({**shown, RECORD: msgspec.to_builtins(record)})


def group_document(attrs: Mapping[str, Any] | None = None) -> Document:
    """Return the metadata of a group."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attrs or {}}


def array_document(
    desc: Desc, attrs: Mapping[str, Node], cell: Shape, codecs: list[Document]
) -> Document:
    """Return the metadata of an array that has one key for each `cell`."""
    dtype, shown = desc.dtype, split_attrs(attrs)[0]
    given = [shown.get(key) for key in (DIMENSIONS, XARRAY_DIMENSIONS)]
    names = next((n for n in given if _names_axes(n, desc.shape)), default_dimensions(desc))
    if names is given[0] and names != default_dimensions(desc):
        del shown[DIMENSIONS]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": desc.shape,
        "data_type": dtype_name(dtype),
        "chunk_grid": codec("regular", chunk_shape=cell),
        "chunk_key_encoding": codec("default", separator="/"),
        "fill_value": fill_value(dtype),
        "codecs": codecs,
        "attributes": shown,
        "dimension_names": names,
    }


def codec(name: str, **configuration: Any) -> Document:
    """Return Zarr's spelling of a codec or a grid."""
    return {"name": name, "configuration": configuration} if configuration else {"name": name}


def fill_value(dtype: DType) -> Any:
    """Return what other readers get for a lost chunk: a value that is noticed, and so not zero.

    Zarr also deletes a chunk that is assigned the fill value, which zeros often would be.
    """
    if dtype.kind in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return "NaN" if is_float(dtype) else ["NaN", "NaN"] if dtype.kind == "c" else False


def default_dimensions(desc: Desc) -> list[str]:
    """Return names for the axes. xarray needs them, and needs one size for a name in a group."""
    return [f"dim{axis}_{size}" for axis, size in enumerate(desc.shape)]


def encode_document(document: Document) -> bytes:
    """Return the text of a `zarr.json`."""
    return msgspec.json.format(msgspec.json.encode(document))


def _names_axes(names: object, shape: Shape) -> bool:
    fits = isinstance(names, list) and len(names) == len(shape)
    return fits and all(isinstance(name, str | None) for name in names)  # type: ignore[attr-defined]


class Strings(NamedTuple):
    """An array of strings, and the attributes that it had in the Zarr that it came from."""

    values: Array
    attrs: dict[str, Node]


def take_strings(contents: Contents) -> tuple[Contents, dict[str, Strings]]:
    """Return the arrays of strings by their paths, and the contents with a mark in their places."""
    labels = parts(contents.attrs.get(STRINGS))
    found: dict[str, Strings] = {}
    room = _MAX_WRITTEN

    def collect(node: Node, path: Path) -> None:
        nonlocal room
        if is_mapping(node):
            for key, part in node.items:
                if type(key) is str and "/" not in key:
                    collect(part, (*path, key))
        elif path and (name := label(path)) not in contents.items:
            shape, strings = strings_of(node) or ((), [])
            is_array = 0 < len(strings) <= MAX_STRINGS and (shape or name in labels)
            if not (
                is_array and all(type(string) is str and is_text(string) for string in strings)
            ):
                return
            if (cost := sum([len(string.encode()) + _STRING_COST for string in strings])) <= room:
                values = np.array(strings, "T").reshape(shape)
                found[name], room = Strings(values, parts(labels.get(name))), room - cost

    def marked(node: Node, path: Path) -> Node:
        if not is_mapping(node):
            return ELSEWHERE if label(path) in found else node
        pairs = [
            (key, marked(part, (*path, key)) if type(key) is str and "/" not in key else part)
            for key, part in node.items
        ]
        return msgspec.structs.replace(node, items=pairs)

    collect(contents.structure, ())
    if not found:
        return contents, {}
    # The record has no names for these, so each must be able to have its name as its path.
    paths = assign([*contents.items, *found])
    found = {name: strings for name, strings in found.items() if paths[name] == name}
    return dataclasses.replace(contents, structure=marked(contents.structure, ())), found
