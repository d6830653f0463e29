"""What an export keeps in a format's metadata: structure, ties, kinds, roles and attributes."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec
import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer, StreamBuffer
from mmstore.contents.aliasing import Member, Packing
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import FLAT, Contents, Item
from mmstore.contents.tree import (
    MappingNode,
    Node,
    Path,
    TensorRef,
    is_mapping,
    label,
    parts,
    references,
)
from mmstore.copy.slabs import slabs_as
from mmstore.errors import Error, FormatError, LayoutError, UnsupportedError, listing, warn
from mmstore.formats.base import PIECE, lazy_items
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, Array, DType, dtype_name
from mmstore.layout.geometry import strided
from mmstore.native.records import check_size

_VERSION = 1
_keeps_ties = ContextVar("mmstore.keeps_ties", default=True)
# Stands in the structure for a value that the format holds under its name.
ELSEWHERE = Scalar("opaque", "value that is a member of the file")
ARRAY_ELSEWHERE = Scalar("opaque", "array that is a member of the file")  # which stays an array


class _Tie(msgspec.Struct, array_like=True, frozen=True):
    """A tensor is a view of the row-major tensor `base`. Both numbers count elements."""

    base: str
    offset: int
    strides: tuple[int, ...]


class _Tensor(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """`dtype` is what the bits mean, if the format was told of another type of that width."""

    kind: str | msgspec.UnsetType | None = msgspec.UNSET
    role: str | None = None
    attrs: dict[str, Node] | None = None
    dtype: str | None = None
    tie: _Tie | None = None


class _Inline(msgspec.Struct, array_like=True, frozen=True):
    """A row-major tensor that is here, and not among the format's own."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class _Extras(msgspec.Struct, omit_defaults=True):
    """`kind` and `role` hold for each tensor that has no entry, and `kind` for one without it."""

    version: int
    kind: str | None = None
    role: str | None = None
    tensors: dict[str, _Tensor] = {}
    order: list[str] = []
    structure: Node = FLAT
    attrs: dict[str, Node] = {}
    added: list[str] = []
    inline: dict[str, _Inline] = {}


NO_EXTRAS = msgspec.json.encode(_Extras(_VERSION))
_DECODER = msgspec.json.Decoder(_Extras)


def encode_extras(
    contents: Contents,
    *,
    ordered: bool = False,
    dtypes: Mapping[str, DType] | None = None,
    added: Sequence[str] = (),
    inline: Mapping[str, Desc] | None = None,
) -> str | None:
    """Return JSON for all that a table of row-major arrays lacks, or `None` if it lacks nothing.

    Every name is to be written with its own values. `ordered` says that the format keeps their
    order. `dtypes` has the true type of each tensor that is written as plain bits. `added` names
    attributes that are written only for other programs, and are not to be read back.
    The tensors in `inline` go into the JSON, with those descriptions, and are not to be written.
    """
    items, ties, dtypes = contents.items, _ties(contents), dtypes or {}
    labels = collections.Counter([(item.kind, item.role) for item in items.values()])
    kind, role = max(labels, key=labels.__getitem__, default=(None, None))
    extras = _Extras(_VERSION, kind, role, attrs=dict(contents.attrs))
    for name, item in items.items():
        if (item.kind, item.role) != (kind, role) or item.attrs or name in ties or name in dtypes:
            extras.tensors[name] = _Tensor(
                msgspec.UNSET if item.kind == kind else item.kind,
                item.role,
                dict(item.attrs) or None,
                dtype_name(dtypes[name]) if name in dtypes else None,
                ties.get(name),
            )
    if not ordered and len(items) > 1:
        extras.order = list(items)
    extras.structure = top = contents.structure
    if is_mapping(top) and top.items == [(name, TensorRef(name)) for name in items]:
        extras.structure = msgspec.structs.replace(top, items=[])  # where they go anyway
    if extras == _Extras(_VERSION):
        return None
    extras.added = list(added)
    for name, desc in (inline or {}).items():
        data = b"".join([slab.tobytes() for slab in slabs_as(items[name].view, desc)])
        extras.inline[name] = _Inline(dtype_name(desc.dtype), desc.shape, data)
    text = msgspec.json.encode(extras)
    check_size(len(text), contents.name)
    return text.decode()


def is_extras(text: str) -> bool:
    """Return whether some metadata is what `encode_extras` returns."""
    return text.startswith('{"version":')


def has_ties(text: str) -> bool:
    """Return whether `apply_extras` may have to read tensors for this metadata."""
    return '"tie":[' in text


@contextmanager
def without_ties() -> Iterator[None]:
    """Give each tied name its own bytes in the exports opened meanwhile, which reads none."""
    token = _keeps_ties.set(False)
    try:
        yield
    finally:
        _keeps_ties.reset(token)


def array_members(text: str) -> set[str]:
    """Return the top-level keys that some metadata marks as `ARRAY_ELSEWHERE`."""
    try:
        top = _DECODER.decode(text).structure if ARRAY_ELSEWHERE.text in text else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):  # which `apply_extras` reports
        return set()
    return (
        {str(k) for k, node in top.items if node == ARRAY_ELSEWHERE} if is_mapping(top) else set()
    )


def apply_extras(
    contents: Contents,
    text: str | bytes,
    *,
    texts: Mapping[str, Node] | None = None,
    mode: str = "r",
) -> Contents:
    """Return `contents` as it was before the export that `text` describes.

    Another program may have changed the tensors since and kept the text. So a tie holds only if
    both names still have the same bytes, which are read when the tied item is first asked for.
    A structure that no longer fits gives way to a flat dict, with a warning.
    `texts` are the file's members that are plain values. `mode` is that of the file, for the
    tensors that are in the text.
    """
    try:
        extras = _DECODER.decode(text)
        placed = set(references(extras.structure))
    except (msgspec.DecodeError, UnicodeError, RecursionError, FormatError) as error:
        raise _invalid(contents, str(error)) from None
    if extras.version != _VERSION:
        raise UnsupportedError(
            f"{contents.name}: its mmstore metadata has version {extras.version}; upgrade mmstore"
        )
    found = contents.items
    if extras.inline:
        inline = {name: _unfolded(contents, name, t, mode) for name, t in extras.inline.items()}
        names, listed = dict.fromkeys([*found, *inline]), found
        found = lazy_items(names, lambda name: inline.get(name) or listed[name])
    structure = _fitted(contents.name, extras.structure, placed, found, texts or {})
    views_of = collections.defaultdict(list)
    for name, entry in extras.tensors.items() if _keeps_ties.get() else ():
        if not (entry.tie and name in found and entry.tie.base in found):
            continue
        if not isinstance(found[name].view.buffer, StreamBuffer):  # which cannot be compared
            views_of[entry.tie.base].append(name)

    def own(name: str) -> View:
        entry = extras.tensors.get(name)
        return _retyped(found[name].view, entry.dtype) if entry else found[name].view

    def viewed(name: str) -> View:
        tie = extras.tensors[name].tie
        return _tied(own(name), own(tie.base), tie) if tie and tie.base in views_of else own(name)

    def labelled(name: str) -> Item:
        item = found[name]
        if name in views_of and not item.view.buffer.why_read_only():
            for other in views_of[name]:  # now, since a private write would pass for an edit
                view_of(other)
        if (entry := extras.tensors.get(name)) is None:
            return Item(item.view, extras.kind, extras.role, item.attrs)
        kind = extras.kind if entry.kind is msgspec.UNSET else entry.kind
        return Item(view_of(name), kind, entry.role, {**item.attrs, **(entry.attrs or {})})

    view_of = functools.cache(viewed)
    first = [name for name in extras.order if name in found]
    attrs = {key: node for key, node in contents.attrs.items() if key not in extras.added}
    return dataclasses.replace(
        contents,
        items=lazy_items(dict.fromkeys([*first, *found]) if first else found, labelled),
        structure=structure,
        attrs={**extras.attrs, **attrs},
    )


def _fitted(
    file: str, top: Node, placed: set[str], names: Collection[str], texts: Mapping[str, Node]
) -> Node:
    """Return the saved structure with all that the file has now, or else a flat dict of it."""
    added = dict(texts)
    if is_mapping(top):
        top = _filled(top, added, ())
        used = {key for key, _ in top.items if type(key) is str}
        homeless = [key for key in added if key in used or key in names]
        homeless += [name for name in used if name in names and name not in placed]
    else:
        homeless = [*[name for name in names if name not in placed], *added]
    lost = sorted([name for name in placed if name not in names])
    if not (homeless or lost):
        if not (added and is_mapping(top)):
            return top
        tensors = [] if top.items else [(name, TensorRef(name)) for name in names]
        return msgspec.structs.replace(top, items=[*top.items, *tensors, *added.items()])
    cause = f"has no place for {listing(homeless)}" if homeless else f"lacks {listing(lost)}"
    warn(
        f"{file}: another program has added or removed tensors since mmstore wrote it. What was "
        f"saved {cause}, so the tensors and values come as a flat dict"
    )
    values = {key: node for key, node in [*plain_values(top), *added.items()] if key not in names}
    if not values:
        return FLAT
    return MappingNode("dict", [*[(name, TensorRef(name)) for name in names], *values.items()])


def _filled(mapping: MappingNode, texts: dict[str, Node], path: Path) -> MappingNode:
    """Move `texts` to the places that are marked for them, and drop the marks that get none."""
    pairs = []
    for key, node in mapping.items:
        if node in (ELSEWHERE, ARRAY_ELSEWHERE):
            node = texts.pop(label((*path, key)), node)
        elif is_mapping(node):
            node = _filled(node, texts, (*path, key))
        if node not in (ELSEWHERE, ARRAY_ELSEWHERE):
            pairs.append((key, node))
    return msgspec.structs.replace(mapping, items=pairs)


def plain_values(node: Node, path: Path = ()) -> Iterator[tuple[str, Node]]:
    """Yield the name and the node of each largest part of a structure that holds no tensor.

    >>> inner = MappingNode("dict", [("w", TensorRef("a/w")), ("n", 7)])
    >>> list(plain_values(MappingNode("dict", [("a", inner)])))
    [('a/n', 7)]
    """
    if references(node) or (is_mapping(node) and not path):
        for key, part in parts(node, path).items():
            yield from plain_values(part, (*path, key))
    else:
        yield label(path), node


def _invalid(contents: Contents, cause: str) -> FormatError:
    return FormatError(f"{contents.name}: its mmstore metadata is invalid: {cause}. Save it again")


def _unfolded(contents: Contents, name: str, tensor: _Inline, mode: str) -> Item:
    data = np.frombuffer(tensor.data, np.uint8)
    try:
        desc = Desc(tensor.shape, DTYPES[tensor.dtype])
        if desc.nbytes != data.size:
            raise LayoutError(f"it has {data.size:,} bytes")
    except (KeyError, LayoutError) as error:
        raise _invalid(contents, f"tensor {name!r}: {error}") from None
    return Item(View(desc, LazyBuffer.holding(contents.name, data, mode)))


def _ties(contents: Contents) -> dict[str, _Tie]:
    """Describe each tensor that is a view of another, and warn of sharing that is not like that."""
    ties, lost = {}, []
    for storage in Packing(contents.items).odd.values():
        if len(members := storage.members) == 1:
            continue
        base = max(members, key=lambda m: (_is_row_major(m.desc), m.desc.nbytes))
        for member in members:
            if member is not base:
                if tie := _tie(member, base):
                    ties[member.name] = tie
                else:
                    lost.append(member.name)
    if lost:
        warn(
            f"{listing(lost)} overlap other tensors in a way that only the native format keeps, "
            "so each gets its own copy of the values"
        )
    return ties


def _tie(member: Member, base: Member) -> _Tie | None:
    desc, offset = member.desc, member.offset - base.offset
    if (desc, offset) == (base.desc, 0):  # whatever its layout, both are written row-major
        return _Tie(base.name, 0, Desc(desc.shape).strides)
    inside = 0 <= offset <= base.desc.nbytes - desc.nbytes and not offset % desc.dtype.itemsize
    if inside and _is_row_major(base.desc) and desc.dtype == base.desc.dtype and not desc.blocks:
        return _Tie(base.name, offset // desc.dtype.itemsize, desc.strides)
    return None


def _tied(own: View, base: View, tie: _Tie) -> View:
    """Return `own` as a view of `base`, unless they have changed so that it is not one."""
    view = _part(own.desc, base, tie)
    try:
        return view if view is not None and _is_equal(own, view) else own
    except Error:  # which reading the one that is at fault will raise again
        return own


def _part(own: Desc, base: View, tie: _Tie) -> View | None:
    if own == base.desc and (tie.offset, tie.strides) == (0, Desc(own.shape).strides):
        return base
    try:
        desc = strided(own.shape, own.dtype, tie.strides)
    except LayoutError:
        return None
    offset = tie.offset * desc.dtype.itemsize
    fits = desc.dtype == base.desc.dtype and 0 <= offset <= base.desc.nbytes - desc.nbytes
    is_view = fits and _is_row_major(base.desc)
    return View(desc, base.buffer, base.offset + offset) if is_view else None


def _is_equal(own: View, other: View) -> bool:
    """Return whether two views of one shape and dtype have the same bits."""
    slabs = slabs_as(other, own.desc)
    theirs: Array = np.empty(0, np.uint8)
    for ours in slabs_as(own, own.desc):
        while ours.size:
            theirs = theirs if theirs.size else next(slabs)
            count = min(ours.size, theirs.size, PIECE)
            if not np.array_equal(ours[:count], theirs[:count]):
                return False
            ours, theirs = ours[count:], theirs[count:]
    return True


def _retyped(view: View, name: str | None) -> View:
    old, new = view.desc, DTYPES.get(name or "")
    if new is None or old.dtype.kind != "u" or old.dtype.itemsize != new.itemsize:
        return view
    return view._replace(desc=strided(old.shape, new, old.strides))


def _is_row_major(desc: Desc) -> bool:
    return desc.layout is None or desc == Desc(desc.shape, desc.dtype)
