"""`save`, and writing `Contents` to any `Location` in any format."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from mmstore.api.bases import base_for, check_bases_kept
from mmstore.api.location import (
    FileToSave,
    Location,
    PathLocation,
    StoreLocation,
    ZarrLocation,
    is_stored,
    locate,
    reading,
    resolve,
)
from mmstore.api.store import Store
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.moves import modules_of
from mmstore.contents.names import WRAPPERS, Names
from mmstore.contents.select import as_choice, with_casts
from mmstore.contents.table import Contents
from mmstore.contents.tree import Node, parts, recipe_of, references
from mmstore.contents.unknown import check_known
from mmstore.copy.casts import check_chosen
from mmstore.copy.read import fetch
from mmstore.errors import UnsupportedError, an, listing
from mmstore.formats.registry import NATIVE, RAW, Format, SaveFormat, by_suffix, writable
from mmstore.layout.desc import Desc, Layout
from mmstore.state.export import for_export
from mmstore.state.flatten import Flattened
from mmstore.state.grouped import fetch_reshaped, own_shapes, regrouped
from mmstore.state.layouts import convolutions, with_layouts


def save(
    obj: Any,
    file: FileToSave,
    *,
    format: SaveFormat | None = None,
    attrs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    layouts: Mapping[str, Layout | Desc] | None = None,
    sync: bool = True,
    options: Mapping[str, Any] | None = None,
    compress: bool = False,
    base: Any = None,
) -> None:
    """Write an array, a network, or nested containers of them, in any format that can be written.

    A path is replaced atomically: a crash leaves the old file or the new one.

    Args:
        obj: An array of any framework, a module, an optimizer, a `Store`, or dicts, lists and
            tuples of those and of values such as numbers and strings.
        file: A path, an fsspec URL, a binary file-like object, a socket or a writable `Store`.
        format: By default the one that a path's suffix names, and otherwise `"native"`.
        attrs: Metadata by name, which `open(file).attrs` gives back. `.npy`, `.params` and raw
            files hold none.
        dtype: A floating type for the weights, which spares an optimizer's state, non-persistent
            buffers and 8-bit floats. Or name globs to any types, of which the first match counts.
        layouts: Name globs to layouts or `Desc`s, for a native, NumPy or raw file. A glob applies
            to the tensors that its layout fits: those of a tag's rank, or of a `Desc`'s shape. The
            first that applies counts. A grouped tag, such as `gOIhw8i8o`, fits the weight of a
            torch convolution that has groups.
        sync: If false, skip fsync. The file then survives a kill, but not a power cut.
        options: The format's own settings, such as Zarr's chunks or the Hub's `max_shard_size`.
        compress: Make a native file smaller, with no loss.
        base: Anything that `load` reads or `save` takes. The file is then a compressed delta, which
            holds only what differs from that, and needs that to load.

    Raises:
        UnsupportedError: A value cannot be saved, or the format cannot do what an option asks.
        MismatchError: A glob matches no name, or a cast would do more than round a float.
        LayoutError: A layout is invalid, or fits none of the tensors that its glob matches.
        BusyError: The path is open in a writable `Store`.

    >>> import mmstore as mm, numpy as np
    >>> mm.save({"weight": np.ones((2, 3)), "step": 7}, "net.mms", dtype="float16")
    >>> state = mm.load("net.mms")
    >>> state["weight"].dtype, state["step"]
    (dtype('float16'), 7)
    """
    target = locate(file)
    if target is None or isinstance(target, ZarrLocation):
        raise UnsupportedError(
            f"cannot save to {an(type(file).__name__)}; the call is save(obj, file), where file is "
            "a path, a binary file object, a socket or a Store"
        )
    if isinstance(obj, str | os.PathLike):
        call = "save(store, path)" if isinstance(file, Store) else "save(obj, file)"
        raise UnsupportedError(
            f"this would save the name {os.fsdecode(obj)[:200]!r}; the call is {call}. "
            "To copy a file, use transfer. To save text, put it in a dict"
        )
    if isinstance(obj, Store):
        check_apart(resolve(obj), target)
    choice, added = as_choice(dtype), encode_attrs(attrs)

    def put(contents: Contents, live: Flattened | None = None) -> None:
        arguments = target, format, layouts, sync, options, added
        write(with_casts(contents, choice), *arguments, compress=compress, base=base, live=live)

    if is_stored(obj):
        with reading(obj) as contents:
            put(contents)
    else:
        put((flat := Flattened(obj)).contents, flat)


def write(
    contents: Contents,
    file: Any,
    format: str | None = None,
    layouts: Mapping[str, Layout | Desc] | None = None,
    sync: bool = True,
    options: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Node] | None = None,
    *,
    compress: bool = False,
    base: Any = None,
    quick: bool = False,
    live: Flattened | None = None,
) -> None:
    """Verify `contents` and write them. See `save`, `write_coded` and `convolutions`."""
    check_known(contents)
    if attrs:
        contents = dataclasses.replace(contents, attrs={**contents.attrs, **attrs})
    target = resolve(file)
    chosen = _checked_format(target, format or target.default_format(), layouts, options)
    if attrs and not chosen.attrs:
        raise UnsupportedError(
            f"{target.name}: format {chosen.name!r} holds no attributes; leave out `attrs`"
        )
    check_bases_kept(contents, target, chosen)
    if is_coded := _wants_coding(compress, base):
        _check_codable(target, chosen)
    old, link = (None, None) if base is None else base_for(contents, target, base, sync=sync)
    layers = convolutions(contents, live) if layouts else {}  # which an export does not record
    if chosen.name == "hub":
        contents = _unwrapped(contents)
    if chosen is not NATIVE:
        contents = for_export(contents)
    if not chosen.attrs:
        _check_unmarked(contents, target.name, chosen)
    # These two formats keep a tensor's own layout, and so its axis of groups.
    own = {} if chosen is NATIVE or chosen is RAW else own_shapes(contents.table)
    contents, descs = with_layouts(contents, layouts or {}, layers)
    shapes = {n: s for n, s in own.items() if n not in descs and contents.table.desc(n).shape != s}
    contents = regrouped(contents, shapes)
    fetch_reshaped(contents)
    fetch(contents)  # or damage in a mapped source would get a new checksum
    check_chosen(contents)
    if is_coded:
        target.write_coded(contents, descs, old, link, sync=sync, quick=quick)
    else:
        target.write(contents, chosen, descs, options or {}, sync=sync)


def check_apart(source: Location, target: Location) -> None:
    """Refuse to write a copy of a file over that file."""
    if target.would_destroy(source) and not _is_index(target):  # shards have nothing to lose
        raise UnsupportedError(
            f"{target.name} is the source itself, and would lose whatever a copy leaves out, such "
            "as snapshots. Write to another name"
        )


def _wants_coding(compress: object, base: object) -> bool:
    if compress not in (True, False):
        raise UnsupportedError(f"`compress` is True or False, not {compress!r}; it has one method")
    return bool(compress) or base is not None


def _check_codable(target: Location, format: Format) -> None:
    if format is not NATIVE:
        raise UnsupportedError(
            f"{target.name}: format {format.name!r} takes neither `compress` nor `base`; "
            "save to a native file, such as one named .mms"
        )
    if isinstance(target, StoreLocation):
        raise UnsupportedError(
            f"{target.name} is an open Store, whose tensors are mapped as they are; "
            "pass a path to save with `compress` or `base`"
        )


def _is_index(target: Location) -> bool:
    return isinstance(target, PathLocation) and by_suffix(target.name).name == "hub"


def _unwrapped(contents: Contents) -> Contents:
    """Drop the prefixes of a module's wrappers, under which transformers would find no weight."""
    if not any(path.endswith(WRAPPERS) for path in modules_of(contents.structure)):
        return contents
    return Names.of(rename={"": ""}).apply(contents)


def _checked_format(target: Location, named: str, layouts: object, options: object) -> Format:
    name, formats = target.name, writable()
    named = "hub" if named == "safetensors" and _is_index(target) else named
    if not isinstance(named, str) or (format := formats.get(named)) is None:
        raise UnsupportedError(
            f"{name}: format {named!r} cannot be written; use one of {', '.join(formats)}"
        )
    target.check_writes(format)
    if layouts and not format.layouts:
        raise UnsupportedError(f"{name}: format {named!r} is row-major; leave out `layouts`")
    if not isinstance(options, Mapping | None):
        raise UnsupportedError(f"`options` must be a mapping, got {an(type(options).__name__)}")
    if options and not format.options:
        remedy = "leave them out"
        if "max_shard_size" in options:
            remedy = "for shards, save to the name of their index, model.safetensors.index.json"
        raise UnsupportedError(f"{name}: format {named!r} takes no options; {remedy}")
    return format


def _check_unmarked(contents: Contents, name: str, format: Format) -> None:
    """Refuse to drop the state that a module has outside its state dict."""
    # Raw bytes are by definition the tensors alone.
    lost = [
        key for key, node in _marked(contents.structure) if format is not RAW or references(node)
    ]
    if lost:
        raise UnsupportedError(
            f"{name}: format {format.name!r} would lose the marked attributes {listing(lost)}. "
            "Save the module's state_dict() alone, or use another format"
        )


def _marked(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield the attributes that an export keeps of each module under `node`."""
    for module in map(parts, parts(recipe_of(node).get("modules")).values()):
        yield from parts(module.get("attrs")).items()
        # The state dict has the buffers that are only listed.
        yield from (p for p in parts(module.get("buffers")).items() if p[1] not in (True, None))
    for part in parts(node).values():
        yield from _marked(part)
