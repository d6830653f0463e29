"""What an export keeps in a format's metadata: structure, ties, kinds, roles and attributes."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.formats.base import LazyItems, lazy_items
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, DType, dtype_name
from mmstore.layout.geometry import strided
from mmstore.memory.contents import FLAT, Contents, Item
from mmstore.memory.decoded import Decoded
from mmstore.memory.reading import listing, warn
from mmstore.memory.streaming import Streamed, file_bundles
from mmstore.memory.structure import Node, Ref, is_mapping, references
from mmstore.memory.ties import Member
from mmstore.memory.view import View
from mmstore.native.records import check_size

_VERSION = 1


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
    if is_mapping(top) and top.items == [(name, Ref(name)) for name in items]:
        extras.structure = msgspec.structs.replace(top, items=[])  # where they go anyway
    if extras == _Extras(_VERSION):
        return None
    extras.added = list(added)
    for name, desc in (inline or {}).items():
        data = b"".join([slab.tobytes() for slab in Streamed(items[name].view, desc, []).slabs()])
        extras.inline[name] = _Inline(dtype_name(desc.dtype), desc.shape, data)
    text = msgspec.json.encode(extras)
    check_size(len(text), contents.name)
    return text.decode()


def is_extras(text: str) -> bool:
    """Return whether some metadata is what `encode_extras` returns."""
    return text.startswith('{"version":')


def apply_extras(
    contents: Contents, text: str | bytes, *, ties: bool = True, mode: str = "r"
) -> Contents:
    """Return `contents` as it was before the export that `text` describes.

    Another program may have changed the tensors since and kept the text. A structure that no
    longer fits is dropped with a warning. Without `ties`, each name keeps its own bytes.
    `mode` is that of the file, for the tensors that are in the text.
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
    found, structure = contents.items, extras.structure
    if extras.inline:
        inline = {name: _unfolded(contents, name, t, mode) for name, t in extras.inline.items()}
        joined = collections.ChainMap(inline, contents.items)
        found = lazy_items(dict.fromkeys([*found, *inline]), joined.__getitem__)
    has_all = all(map(found.__contains__, placed))
    if not has_all or (len(placed) < len(found) and not is_mapping(structure)):
        warn(
            f"{contents.name}: another program has added or removed tensors since mmstore wrote "
            "it, so they come as a flat dict"
        )
        structure = FLAT

    def labelled(name: str) -> Item:
        item = found[name]
        if (entry := extras.tensors.get(name)) is None:
            return Item(item.view, extras.kind, extras.role, item.attrs)
        view = _retyped(item.view, entry.dtype)
        if ties and entry.tie and entry.tie.base in found:
            base = extras.tensors.get(entry.tie.base, _Tensor())
            view = _tied(view, _retyped(found[entry.tie.base].view, base.dtype), entry.tie)
        kind = extras.kind if entry.kind is msgspec.UNSET else entry.kind
        return Item(view, kind, entry.role, {**item.attrs, **(entry.attrs or {})})

    first = [name for name in extras.order if name in found]
    items = lazy_items(dict.fromkeys([*first, *found]) if first else found, labelled)
    attrs = {key: node for key, node in contents.attrs.items() if key not in extras.added}
    return dataclasses.replace(
        contents,
        items=items if isinstance(contents.items, LazyItems) else dict(items),
        structure=structure,
        attrs={**extras.attrs, **attrs},
    )


def add_texts(contents: Contents, texts: Mapping[str, Node]) -> list[str]:
    """Put text that another program has added at an export's top, and return what has no place."""
    if not (texts and is_mapping(top := contents.structure)):
        return list(texts)
    used = [*contents.items, *[key for key, _ in top.items]]
    added = [(name, text) for name, text in texts.items() if name not in used]
    tensors = [] if top.items else [(name, Ref(name)) for name in contents.items]
    contents.structure = msgspec.structs.replace(top, items=[*top.items, *tensors, *added])
    return [name for name in texts if name in used]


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
    return Item(View(desc, Decoded.holding(contents.name, data, mode)))


def _ties(contents: Contents) -> dict[str, _Tie]:
    """Describe each tensor that is a view of another, and warn of sharing that is not like that."""
    ties, lost = {}, []
    for bundle in file_bundles(contents.items):
        if len(members := bundle.members) == 1:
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
    """Return `own` as a view of `base`, unless they have changed so that it cannot be one."""
    if own.desc == base.desc and (tie.offset, tie.strides) == (0, Desc(own.desc.shape).strides):
        return base
    try:
        desc = strided(own.desc.shape, own.desc.dtype, tie.strides)
    except LayoutError:
        return own
    offset = tie.offset * desc.dtype.itemsize
    fits = desc.dtype == base.desc.dtype and 0 <= offset <= base.desc.nbytes - desc.nbytes
    return (
        View(desc, base.memory, base.offset + offset) if fits and _is_row_major(base.desc) else own
    )


def _retyped(view: View, name: str | None) -> View:
    old, new = view.desc, DTYPES.get(name or "")
    if new is None or old.dtype.kind != "u" or old.dtype.itemsize != new.itemsize:
        return view
    return view._replace(desc=strided(old.shape, new, old.strides))


def _is_row_major(desc: Desc) -> bool:
    return desc.layout is None or desc == Desc(desc.shape, desc.dtype)
