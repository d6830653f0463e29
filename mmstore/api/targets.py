"""Writing `Contents` to whatever `save` and `transfer` are given: a path, a channel or a store."""

import builtins
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmstore.api import remote
from mmstore.api.opening import path_of
from mmstore.api.sources import format_to_write, is_special
from mmstore.api.store import Store
from mmstore.contents.select import names_for
from mmstore.contents.table import Contents
from mmstore.contents.tree import Node, named, parts, recipe_of, references
from mmstore.copy.aliasing import Storage, stored_dtype
from mmstore.copy.casts import check_chosen
from mmstore.copy.read import fetch
from mmstore.copy.streaming import file_storages
from mmstore.errors import Error, UnsupportedError, an, listing
from mmstore.files.local import Writable
from mmstore.files.stream import Channel, channel_name, is_channel, is_url
from mmstore.formats.detect import module_of
from mmstore.layout.desc import Desc, Layout
from mmstore.layout.geometry import check_copy
from mmstore.native import edits
from mmstore.native.one_pass import write_one_pass
from mmstore.state.export import for_export
from mmstore.system.atomic_file import AtomicFile

WRITTEN = ("native", "safetensors", "npy", "npz", "mxnet", "tensorflow", "zarr", "raw")
_SEVERAL_FILES = ("tensorflow", "zarr")
_WITH_LAYOUTS = ("native", "npy", "npz", "raw")
_WITHOUT_ATTRS = ("npy", "mxnet", "raw")
_WITH_DIRECT = ("safetensors", "npy", "raw")  # whose `write` can bypass the page cache


def write(
    contents: Contents,
    file: Any,
    format: str | None = None,
    layouts: Mapping[str, Layout] | None = None,
    sync: bool = True,
    options: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Node] | None = None,
) -> None:
    """Verify `contents` and write them. The arguments are those of `save`."""
    if attrs:
        contents = dataclasses.replace(contents, attrs={**contents.attrs, **attrs})
    is_stream = not isinstance(file, Store) and is_channel(file)
    if isinstance(file, Store) or is_stream:
        name, format = channel_name(file) if is_stream else file._name, format or "native"
    else:
        name = file if is_url(file) else path_of(file)
        format = format_for(name, format)
    _check_request(file, name, format, layouts, options)
    if attrs and format in _WITHOUT_ATTRS:
        raise UnsupportedError(f"{name}: format {format!r} holds no attributes; leave out `attrs`")
    if format != "native":
        contents = for_export(contents)
    if format in _WITHOUT_ATTRS:
        _check_unmarked(contents, name, format)
    chosen = _chosen_layouts(contents, layouts or {})

    def to_storages() -> list[Storage]:
        dtypes = {name: stored_dtype(item) for name, item in contents.items.items()}
        return file_storages(contents.items, dtypes, chosen)

    def emit(target: Writable, direct: bool) -> None:
        if format == "native":
            write_one_pass(target, contents, to_storages(), direct=direct)
            return
        keywords: dict[str, Any] = {"direct": direct} if format in _WITH_DIRECT else {}
        if chosen:
            keywords["layouts"] = chosen
        module_of(format).write(contents, target, **keywords)

    if isinstance(file, Store):
        file._writer()
    fetch(contents)  # or damage in a mapped source would get a new checksum
    check_chosen(contents)
    if isinstance(file, Store):
        edits.replace(file._writer(), contents, to_storages())
    elif format in _SEVERAL_FILES:
        if is_url(file):
            remote.filesystem(name)  # which says what is to be installed
        module_of(format).write_path(contents, name, sync=sync, **(options or {}))
    elif is_stream:
        _to_stream(file, emit, sync)
    elif is_url(file):
        with remote.writing_url(name) as stream:
            _to_stream(stream, emit, False, name)
    elif is_special(name):
        with builtins.open(name, "wb", buffering=0) as stream:
            _to_stream(stream, emit, sync)
    else:
        with AtomicFile(name) as replacement:
            emit(replacement.file, sync)
            replacement.publish(sync=sync)


def format_for(name: str, format: str | None) -> str:
    """Return the format that `save` writes to a path or a URL."""
    return format or format_to_write(name, "call `save` with a `format`")


def _to_stream(
    stream: Any, emit: Callable[[Writable, bool], None], sync: bool, name: str | None = None
) -> None:
    channel = Channel(stream, "write")
    channel.name = name or channel.name
    emit(channel, False)
    channel.flush(sync=sync)


def _check_request(file: Any, name: str, format: str, layouts: object, options: object) -> None:
    if format not in WRITTEN:
        raise UnsupportedError(
            f"{name}: format {format!r} cannot be written; use one of {', '.join(WRITTEN)}"
        )
    if isinstance(file, Store) and format != "native":
        raise UnsupportedError(f"{name} is a Store, so it stays native; pass a path for {format}")
    if format in _SEVERAL_FILES and (
        is_channel(file) or is_special(name) or (is_url(name) and format != "zarr")
    ):
        raise UnsupportedError(f"{name}: format {format!r} has several files; pass a local path")
    if layouts and format not in _WITH_LAYOUTS:
        raise UnsupportedError(f"{name}: format {format!r} is row-major; leave out `layouts`")
    if not isinstance(options, Mapping | None):
        raise UnsupportedError(f"`options` must be a mapping, got {an(type(options).__name__)}")
    if options and format != "zarr":
        raise UnsupportedError(f"{name}: format {format!r} takes no options; leave them out")


def _check_unmarked(contents: Contents, name: str, format: str) -> None:
    """Refuse to drop the state that a module has outside its state dict."""
    # Raw bytes are by definition the tensors alone.
    lost = [key for key, node in _marked(contents.structure) if format != "raw" or references(node)]
    if lost:
        raise UnsupportedError(
            f"{name}: format {format!r} would lose the marked attributes {listing(lost)}. "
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


def _chosen_layouts(contents: Contents, layouts: Mapping[str, Layout]) -> dict[str, Desc]:
    if not isinstance(layouts, Mapping):
        raise UnsupportedError("`layouts` maps name globs to layouts, as in {'*conv*': 'nhwc'}")
    chosen: dict[str, Desc] = {}
    for glob, layout in layouts.items():
        for name in names_for(glob, contents, "layouts"):
            if name not in chosen:
                old = contents.items[name].view.desc
                try:
                    chosen[name] = Desc(old.shape, stored_dtype(contents.items[name]), layout)
                    check_copy(old, chosen[name])
                except Error as error:
                    raise named(error, (name,)) from None
    return chosen
