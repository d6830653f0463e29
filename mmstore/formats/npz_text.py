"""The members of a `.npz` file that are not numbers, as plain values and back.

An array of text is a `str`, `bytes`, or nested lists of them. Any other file is its bytes.
"""

import io
import math
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.contents.tree import Encoder, Node, SequenceNode, decode, is_mapping
from mmstore.errors import FormatError
from mmstore.formats import npy
from mmstore.formats.zips import Member
from mmstore.layout.desc import MAX_RANK, Shape

MAX_TEXT = 16 << 20  # bytes in one file, since they all become Python values when it is opened
# The attribute that has the dtype and shape of each array whose value does not tell them, and
# `None` for each member that is no array.
FORMS = "npz_members"


class Text(NamedTuple):
    """The bytes of a member to be written, and whether they are a `.npy` file."""

    data: bytes
    is_array: bool


def read_text(member: Member, header: npy.Header) -> tuple[Node, Node]:
    """Return the value of an array of text, and its form if writing the value would change that."""
    data = member.read_all()
    try:
        # NumPy would make invalid strings of code points past Unicode's last.
        if header.dtype.kind == "U":
            codec = "utf-32-be" if header.dtype.byteorder == ">" else "utf-32-le"
            data[header.start :].decode(codec, "surrogatepass")
        array = np.load(io.BytesIO(data))
    except ValueError as error:
        raise FormatError(f"{member.name} is invalid: {error}. Save it again") from None
    value = array.tolist()
    is_plain = array.size and np.array(value).dtype == array.dtype
    form = None if is_plain else [array.dtype.str, list(array.shape)]
    return Encoder().encode(value), Encoder().encode(form)


def written_texts(contents: Contents, taken: Container[str]) -> dict[str, Text]:
    """Return a member for each top-level value that would be read back from one as it is."""
    if not is_mapping(top := contents.structure):
        return {}
    forms = decode(contents.attrs.get(FORMS))
    forms = forms if isinstance(forms, dict) else {}
    texts, room = {}, MAX_TEXT
    for key, node in top.items:
        if type(key) is not str or key in taken or (found := strings_of(node)) is None:
            continue
        shape, strings = found
        if forms.get(key, ()) is None and not shape and type(strings[0]) is bytes:
            if len(strings[0]) <= room:
                texts[key], room = Text(strings[0], False), room - len(strings[0])
            continue
        header = _header(shape, strings, forms.get(key))
        if header is None or header.footprint > room:
            continue
        array = np.array(strings, header.dtype).reshape(header.shape)
        if array.tolist() == decode(node):  # NumPy drops a NUL at the end of a string
            np.save(stream := io.BytesIO(), array)
            texts[key], room = Text(stream.getvalue(), True), room - header.footprint
    return texts


def strings_of(node: Node, depth: int = MAX_RANK) -> tuple[Shape, list[Any]] | None:
    """Return the shape and the elements of a string or of even lists of strings."""
    if type(node) is str or (isinstance(node, Scalar) and node.type in ("bytes", "str")):
        return (), [decode(node)]
    if not depth or not isinstance(node, SequenceNode) or node.type != "list":
        return None
    shapes, strings = set(), []
    for item in node.items:
        if (row := strings_of(item, depth - 1)) is None:
            return None
        shapes.add(row[0])
        strings += row[1]
    return ((len(node.items), *next(iter(shapes), ())), strings) if len(shapes) < 2 else None


def _header(shape: Shape, strings: list[Any], form: Any) -> npy.Header | None:
    """Return the `form` if the strings still fit it, and else what NumPy would make of them."""
    kinds = {"S" if type(string) is bytes else "U" for string in strings}
    longest = max([1, *map(len, strings)])
    with suppress(TypeError, ValueError):  # the attribute is the user's to change
        dtype, sizes = np.dtype(form[0]), tuple(map(int, form[1]))
        fits = math.prod(sizes) == len(strings) and sizes[: len(shape)] == shape
        if fits and dtype.kind in "SU" and kinds <= {dtype.kind} and min(sizes, default=0) >= 0:
            needed = np.dtype((dtype.type, longest))
            return npy.Header(sizes, False, max(dtype, needed, key=lambda d: d.itemsize), 0)
    if len(kinds) != 1:
        return None
    return npy.Header(shape, False, np.dtype(f"{kinds.pop()}{longest}"), 0)
