"""NumPy's `.npy`: a short header and one dense array."""

import io
import math
import re
import tokenize
from collections.abc import Mapping
from typing import NamedTuple

from numpy.lib import format as numpy_format

from mmstore.buffers.base import View
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MappingNode, Node, SequenceNode, TensorRef, check_depth, parts
from mmstore.copy.write import write_in_order
from mmstore.errors import Error, FormatError, LayoutError, UnsupportedError, listing, warn
from mmstore.files.local import LocalFile, Readable, Writable, read_bytes
from mmstore.formats.base import Locate, lone_tensor, row_major
from mmstore.layout.desc import Desc, tag_strides
from mmstore.layout.dtypes import DType, is_extended
from mmstore.layout.tags import Tag

_MAX_HEADER = 10_000  # NumPy's own limit
# A long double is x86's 80 bits or ARM's 128 under one code, which NumPy on Windows does not know.
_LONG_DOUBLE = re.compile(rb"(?<='descr': )'[<>](f12|f16|c24|c32)'")
# The header is a Python literal. The last two are how the parser refuses deep nesting.
_BAD_LITERAL = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    tokenize.TokenError,
    MemoryError,
    RecursionError,
)


class Header(NamedTuple):
    """What a file says of its array, which may not be a tensor, and where the data starts."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: DType
    start: int

    @property
    def nbytes(self) -> int:
        """The length of the data."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def footprint(self) -> int:
        """About the bytes that the array takes as nested lists, which even an empty one does."""
        return math.prod([abs(n) or 1 for n in self.shape]) * (self.dtype.itemsize + 8)

    def desc(self, name: str) -> Desc:
        """Return the description, or raise an error about the file called `name`."""
        try:
            strides = _fortran_strides(self.shape) if self.fortran else None
            return Desc(self.shape, self.dtype, strides)
        except UnsupportedError as error:
            bare = self.dtype.kind == "V" and self.dtype.names is None
            hint = (
                ". NumPy writes bfloat16 and the 8-bit floats as bare bytes: give map_tensor "
                f"their Desc and offset={self.start}"
            )
            raise UnsupportedError(f"{name}: {error}{hint if bare else ''}") from None
        except LayoutError as error:
            raise _invalid(name, error) from None


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return head.startswith(numpy_format.MAGIC_PREFIX)


def parse_header(source: Readable, at: int = 0) -> Header:
    """Return the header that starts `at` an offset, whatever the dtype."""
    version = read_bytes(source, at, 8)[6]
    width = 2 if version == 1 else 4
    length = int.from_bytes(read_bytes(source, at + 8, width), "little")
    parse = (
        numpy_format.read_array_header_1_0 if version == 1 else numpy_format.read_array_header_2_0
    )
    if version not in (1, 2, 3) or length > _MAX_HEADER:
        raise FormatError(
            f"{source.name}: a .npy header of version {version} and {length:,} bytes is not "
            f"supported; the limits are version 3 and {_MAX_HEADER:,} bytes"
        )
    text = read_bytes(source, at + 8 + width, length)
    text = _LONG_DOUBLE.sub(_as_bytes, text)
    header = io.BytesIO(len(text).to_bytes(width, "little") + text)
    try:
        return Header(*parse(header), at + 8 + width + length)
    except _BAD_LITERAL as error:
        raise _invalid(source.name, error) from None


def _as_bytes(found: re.Match[bytes]) -> bytes:
    kind, size = b"float" if found[1][:1] == b"f" else b"complex", int(found[1][1:])
    return b"[('%s%d', 'V%d')]" % (kind, 8 * size, size)


def read_header(source: Readable) -> tuple[Desc, int]:
    """Return the array's description and where its data starts."""
    header = parse_header(source)
    return header.desc(source.name), header.start


def read(source: Readable, locate: Locate) -> tuple[Contents, int]:
    """Return the array, and where the file ends."""
    return lone_tensor(source.name, *read_header(source), locate)


def read_all(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Like `read`, but give a list if `numpy.save` was called several times on one open file."""
    contents, end = read(source, locate)
    items, size, magic = list(contents.items.values()), source.size(), numpy_format.MAGIC_PREFIX
    while end < size and magic.startswith(read_bytes(source, end, min(size - end, len(magic)))):
        header = parse_header(source, end)
        desc = header.desc(source.name)
        items.append(Item(View(desc, locate(header.start, desc.nbytes))))
        end = header.start + desc.nbytes
    if len(items) > 1:
        named = {str(index): item for index, item in enumerate(items)}
        contents = Contents(named, SequenceNode("list", [*map(TensorRef, named)]), name=source.name)
    return contents, end


def write(
    contents: Contents,
    target: Writable,
    *,
    direct: bool = False,
    layouts: Mapping[str, Desc] | None = None,
) -> None:
    """Write the one tensor of `contents`, which may have labels and no other value."""
    descs = written_descs(contents, layouts or {})
    if len(descs) != 1:
        raise UnsupportedError(
            f"{target.name}: a .npy file holds one tensor, and there are {len(descs):,}"
            f"{': ' if descs else ''}{listing(list(descs))}. Save one of them, or use '.npz'"
        )
    ((name, desc),) = descs.items()
    header, item = header_for(target.name, name, desc), contents.items[name]
    if _has_values(contents.structure):
        raise UnsupportedError(
            f"{target.name}: a .npy file would lose the values beside {name!r}. "
            "Save that tensor alone, or use '.npz'"
        )
    lost = [] if isinstance(contents.structure, TensorRef) else [f"the structure around {name!r}"]
    if attrs := [*contents.attrs, *item.attrs]:
        lost.append(f"the attributes {listing(attrs)}")
    if lost:
        warn(f"{target.name}: a .npy file loses {' and '.join(lost)}; '.npz' would keep it all")
    write_in_order(target, header, [(item.view, desc)], direct=direct)


def written_descs(contents: Contents, layouts: Mapping[str, Desc]) -> dict[str, Desc]:
    """Return how each tensor is written: column-major if it is so now, as by NumPy."""
    descs = {}
    for name, item in contents.items.items():
        old, new = item.view.desc, row_major(item)
        columns = _fortran_strides(old.shape) if old.layout is not None else None
        is_fortran = columns is not None and old == Desc(old.shape, old.dtype, columns)
        descs[name] = Desc(new.shape, new.dtype, columns) if is_fortran else new
    return {**descs, **layouts}


def header_for(file: str, name: str, desc: Desc, *, bits: bool = False) -> bytes:
    """Return the header for the tensor `name`. With `bits`, a type that NumPy lacks is void."""
    try:
        return new_header(desc, bits=bits)[0]
    except Error as error:
        raise type(error)(f"{file}: tensor {name!r}: {error}") from None


def new_header(desc: Desc, *, bits: bool = False) -> tuple[bytes, Desc]:
    """Return the header of a new file, and how that file holds `desc`."""
    if is_extended(desc.dtype) and not bits:
        raise UnsupportedError(
            f"a .npy file cannot record {desc.dtype}; cast it to float32, or use another format"
        )
    fortran = desc != Desc(desc.shape, desc.dtype)
    if fortran and desc != Desc(desc.shape, desc.dtype, _fortran_strides(desc.shape)):
        raise LayoutError(
            f"a .npy file is row-major or column-major, not {desc}; use a raw file or a store"
        )
    header = io.BytesIO()
    code = f"|V{desc.dtype.itemsize}" if is_extended(desc.dtype) else desc.dtype.str
    fields = {"descr": code, "fortran_order": fortran, "shape": desc.shape}
    numpy_format.write_array_header_1_0(header, fields)
    return header.getvalue(), desc


def _has_values(node: Node, depth: int = 0) -> bool:
    """Return whether there is more than tensors, and the `None` that a selection leaves."""
    if isinstance(node, SequenceNode | MappingNode):
        check_depth(depth)
        return any(_has_values(part, depth + 1) for part in parts(node).values())
    return not isinstance(node, TensorRef | None)


def _fortran_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tag_strides(shape, Tag(tuple(reversed(range(len(shape)))), ()))


def _invalid(name: str, error: BaseException) -> FormatError:
    return FormatError(f"{name}: invalid .npy header: {error}. Save it again")
