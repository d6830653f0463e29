"""Writing a `.params` file that MXNet 1.x loads."""

import struct
from collections.abc import Iterator, Mapping

from mmstore.errors import UnsupportedError
from mmstore.formats.mxnet import MAGIC
from mmstore.formats.mxnet.params import ROLES
from mmstore.formats.mxnet.records import DTYPE_NAMES, V2, V3
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, DType, dtype_name, is_float
from mmstore.memory.contents import Contents, Item
from mmstore.memory.reading import listing, warn
from mmstore.memory.streaming import Streamed, file_bundles
from mmstore.memory.structure import Items, Node, Ref, is_mapping, references
from mmstore.memory.writing import Writable
from mmstore.native.packing import stored_dtype

# MXNet 1.x lacks these, and the types beside them hold every value exactly.
_WIDER = {"int16": "int32", "uint16": "int32", "uint32": "int64"}
_CPU = (1, 0)


def write(contents: Contents, target: Writable, floats: DType | None) -> None:
    """Write the tensors row-major under their names, or without names if they are a list."""
    structure = contents.whole_structure()
    # What only a recipe has, such as a buffer that is not persistent, is not in a state dict.
    items = {name: contents.items[name] for name in references(structure, recipes=False)}
    dtypes = {name: stored_dtype(item, floats) for name, item in items.items()}
    descs = {
        name: Desc(item.view.desc.shape, _writable_dtype(dtypes[name], name, target))
        for name, item in items.items()
    }
    is_list = isinstance(structure, Items) and structure.items == list(map(Ref, items))
    widened = [name for name, desc in descs.items() if desc.dtype != dtypes[name]]
    # MXNet takes a V2 record of no axes for a missing array, and one version for the whole file.
    scalars = [name for name, desc in descs.items() if not desc.shape]
    lost = "; ".join(_losses(contents, items, widened, is_list or _is_flat(structure)))
    notes = [f"a .params file cannot hold {lost}. The native format can"] if lost else []
    if scalars:
        notes.append(f"MXNet loads it only under `mx.np_shape()`, since {listing(scalars)} is 0-d")
    if notes:
        warn(f"{target.name}: {'. '.join(notes)}")
    offset = 0

    def put(data: bytes | memoryview) -> None:
        nonlocal offset
        target.write(data, offset)
        offset += len(data)

    put(MAGIC + struct.pack("<Q", len(items)))
    for name, desc in descs.items():
        rank, code = len(desc.shape), DTYPE_NAMES.index(dtype_name(desc.dtype))
        put(
            struct.pack(f"<Iii{rank}qiii", V3 if scalars else V2, 0, rank, *desc.shape, *_CPU, code)
        )
        for slab in Streamed(items[name].view, desc, []).slabs():
            put(slab.data)
    names = [] if is_list else [name.encode() for name in items]
    put(b"".join([struct.pack("<Q", len(names)), *(struct.pack("<Q", len(n)) + n for n in names)]))


def _writable_dtype(dtype: DType, name: str, target: Writable) -> DType:
    own = dtype_name(dtype)
    if is_float(dtype) and dtype.itemsize == 1:
        return DTYPES["float32"]
    if own == "uint64" or own not in DTYPE_NAMES:
        raise UnsupportedError(
            f"{target.name}: tensor {name!r} is {own}, which MXNet does not have. "
            "Convert it, leave it out, or use another format"
        )
    return DTYPES[_WIDER.get(own, own)]


def _is_flat(structure: Node) -> bool:
    if not is_mapping(structure):
        return isinstance(structure, Ref)
    return all(isinstance(part, Ref) and key == part.name for key, part in structure.items)


def _losses(
    contents: Contents, items: Mapping[str, Item], widened: list[str], is_plain: bool
) -> Iterator[str]:
    if not is_plain or len(items) < len(contents.items):
        yield "nesting, or values that are not tensors"
    if tied := [member.name for bundle in file_bundles(items) for member in bundle.members[1:]]:
        yield f"the ties of {listing(tied)}, which are written as copies"
    if widened:
        yield f"the dtypes of {listing(widened)}, which are widened"
    # An array with no prefix is taken for a parameter anyway.
    if roles := [
        n for n, item in items.items() if item.role not in (None, ROLES.get(n[:4], "param"))
    ]:
        yield f"the roles of {listing(roles)}"
    if attrs := sorted({*contents.attrs, *(key for item in items.values() for key in item.attrs)}):
        yield f"the attributes {listing(attrs)}"
