"""The Zarr 3 metadata that stands for a `Contents`, in an export and in `as_zarr` alike."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np

from mmstore.contents.table import Contents
from mmstore.contents.tree import Node
from mmstore.formats.extras import encode_extras
from mmstore.formats.zarr import attributes
from mmstore.formats.zarr.attributes import RECORD
from mmstore.formats.zarr.paths import ancestors, assign
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DType, dtype_name, is_float

Document: TypeAlias = dict[str, Any]

VERSION = 1
MAX_DOCUMENT = 256 << 20
DIMENSIONS = "dimension_names"  # the attribute of a tensor that stands for Zarr 3's field
XARRAY_DIMENSIONS = "_ARRAY_DIMENSIONS"  # where xarray has them in Zarr 2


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
        shown, inexact = attributes.split(contents.attrs)
        items = {
            n: item._replace(attrs=attributes.split(item.attrs)[1])
            for n, item in contents.items.items()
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
    dtype, shown = desc.dtype, attributes.split(attrs)[0]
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


def encode(document: Document) -> bytes:
    """Return the text of a `zarr.json`."""
    return msgspec.json.format(msgspec.json.encode(document))


def _names_axes(names: object, shape: Shape) -> bool:
    fits = isinstance(names, list) and len(names) == len(shape)
    return fits and all(isinstance(name, str | None) for name in names)  # type: ignore[attr-defined]
