"""`save`, `load` and `transfer`: the calls that copy."""

import builtins
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from mmstore.api.sources import is_file, is_special, reading
from mmstore.api.store import Store, path_of
from mmstore.errors import Error, MismatchError, UnsupportedError
from mmstore.layout.desc import Desc, Layout
from mmstore.layout.dtypes import DType, as_dtype, is_float
from mmstore.memory.channels import Channel, is_channel
from mmstore.memory.contents import Contents
from mmstore.memory.copying import check_copy
from mmstore.memory.reading import StaleError, fetch, listing
from mmstore.memory.replacing import Replacement
from mmstore.memory.structure import encode_attrs, references
from mmstore.memory.ties import Bundle
from mmstore.memory.view import check_device
from mmstore.native import edits
from mmstore.native.one_pass import write_one_pass
from mmstore.native.packing import stored_dtype, to_bundles
from mmstore.networks.building import FRAMEWORKS, build_arrays
from mmstore.networks.filling import fill
from mmstore.networks.flatten import flatten, named
from mmstore.networks.rebuilding import Rebuilder, Values
from mmstore.networks.selecting import matcher, narrow, only

T = TypeVar("T")

_FOREIGN_SUFFIXES = (".npy", ".npz", ".params", ".safetensors", ".zarr")
_ATTEMPTS = 5  # at loading a file that a writer keeps changing in place


def save(
    obj: Any,
    file: Any,
    *,
    format: str | None = None,
    attrs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    layouts: Mapping[str, Layout] | None = None,
    sync: bool = True,
) -> None:
    """Write a tensor, a network or a nest of them to a path, a binary channel or a `Store`.

    A path is replaced all at once, and with `sync` durably. `dtype` casts the real floating
    tensors. `layouts` maps name globs to layouts, and the first glob that matches counts.
    """
    if not is_file(file):
        raise UnsupportedError(
            f"cannot save to a {type(file).__name__}; the call is save(obj, file), where file is "
            "a path, a binary file object, a socket or a Store"
        )
    if isinstance(obj, str | os.PathLike) and os.path.isfile(obj):
        raise UnsupportedError(f"this would save the name {obj!r}; to copy the file, use transfer")
    if format not in (None, "native"):
        raise UnsupportedError(f"format {format!r} cannot be written; the one format is 'native'")
    contents = obj._contents() if isinstance(obj, Store) else flatten(obj)
    contents = dataclasses.replace(contents, attrs={**contents.attrs, **encode_attrs(attrs)})
    _write(contents, file, format, _floats(dtype), layouts or {}, sync)


def load(
    file: Any,
    *,
    into: Any = None,
    at: str | None = None,
    select: str | Iterable[str] | None = None,
    framework: str | None = None,
    device: Any = None,
    dtype: Any = None,
    mmap: bool = False,
    verify: bool = True,
    strict: bool = True,
    rebuild: bool = False,
) -> Any:
    """Return verified copies of what a path, a binary channel or a `Store` holds.

    `into` fills existing objects and returns them; they change only once everything has matched
    and verified. `at` names a snapshot, and `select` gives name globs. `mmap` gives unverified
    copy-on-write views. Without `strict`, `into` may have more or fewer tensors than the file.
    `rebuild` makes networks of stock and registered classes again, where they would be dicts.
    """
    check_device(device)
    floats = _floats(dtype)
    if framework not in (None, *FRAMEWORKS):
        raise UnsupportedError(f"framework {framework!r} is not one of {', '.join(FRAMEWORKS)}")
    if into is not None and (framework or mmap or rebuild or floats is not None):
        raise UnsupportedError(
            "`into` keeps its own classes, dtypes and memory; "
            "leave out framework, dtype, mmap and rebuild"
        )
    if rebuild and framework:
        raise UnsupportedError("a rebuilt network has the framework it was saved with")
    select = select if isinstance(select, str | None) else list(select)

    def attempt() -> Any:
        with reading(file, at, "c" if mmap else "r") as contents:
            if select is not None:
                contents = narrow(contents, select, gaps=not isinstance(into, Store | None))
            if isinstance(into, Store):
                _write(contents, into)
                return into
            if into is not None:
                return fill(contents, into, strict=strict, verify=verify)
            structure = contents.whole_structure()
            wanted = only(contents, set(references(structure, recipes=rebuild)))
            arrays = build_arrays(wanted, framework, floats, share=mmap, verify=verify and not mmap)
            decoder = (
                Rebuilder(arrays.__getitem__) if rebuild else Values(arrays.__getitem__, framework)
            )
            try:
                return decoder.decode(structure)
            except Error as error:
                error.args = (f"{contents.name}: {error}",)
                raise

    for _ in range(0 if isinstance(file, Store) else _ATTEMPTS - 1):
        try:
            return attempt()
        except StaleError:
            continue
    return attempt()


def transfer(source: Any, target: T) -> T:
    """Copy `source` into `target`, and return `target`.

    Either may be a tensor, an array, a network, a path, a `Store` or a binary channel. Layouts
    and dtypes may differ. Writing to a file is `save`, and reading from one is `load(into=)`.
    """
    if target is None:
        raise UnsupportedError("transfer needs a target; `load` returns new objects")
    result: Any = target
    if is_file(source) and is_file(target):
        with reading(source) as contents:
            _write(contents, target)
    elif is_file(target):
        save(source, target)
    else:
        result = load(source, into=target) if is_file(source) else fill(flatten(source), target)
    return result  # type: ignore[no-any-return]


def _floats(dtype: Any) -> DType | None:
    if dtype is None:
        return None
    if not is_float(floats := as_dtype(dtype)):
        raise UnsupportedError(
            f"`dtype` casts floating tensors to another floating type, not to {floats}; "
            "use repack for other casts"
        )
    return floats


def _write(
    contents: Contents,
    file: Any,
    format: str | None = None,
    floats: DType | None = None,
    layouts: Mapping[str, Layout] | None = None,
    sync: bool = True,
) -> None:
    def prepare() -> Sequence[Bundle]:
        chosen = _chosen_layouts(contents, floats, layouts or {})
        fetch(contents)  # or damage in a mapped source would get a new checksum
        return to_bundles(contents.items, floats, chosen)

    if isinstance(file, Store):
        edits.replace(file._writer(), contents, prepare())
    elif is_channel(file):
        channel = Channel(file, "write")
        write_one_pass(channel, contents, prepare())
        channel.flush(sync=sync)
    elif is_special(path := path_of(file)):
        with builtins.open(path, "wb", buffering=0) as stream:
            _write(contents, stream, format, floats, layouts, sync)
    elif format is None and path.lower().endswith(_FOREIGN_SUFFIXES):
        raise UnsupportedError(
            f"{path}: the format of this suffix cannot be written; "
            "use '.mms', or pass format='native'"
        )
    else:
        bundles = prepare()
        with Replacement(path) as replacement:
            write_one_pass(replacement.file, contents, bundles, direct=sync)
            replacement.publish(sync=sync)


def _chosen_layouts(
    contents: Contents, floats: DType | None, layouts: Mapping[str, Layout]
) -> dict[str, Desc]:
    if not isinstance(layouts, Mapping):
        raise UnsupportedError("`layouts` maps name globs to layouts, as in {'*conv*': 'nhwc'}")
    chosen: dict[str, Desc] = {}
    for glob, layout in layouts.items():
        names = [glob] if glob in contents.items else list(filter(matcher([glob]), contents.items))
        if not names:
            raise MismatchError(
                f"the glob {glob!r} in `layouts` matches no tensor; "
                f"the names are {listing(list(contents.items))}"
            )
        for name in names:
            if name not in chosen:
                old = contents.items[name].view.desc
                try:
                    chosen[name] = Desc(
                        old.shape, stored_dtype(contents.items[name], floats), layout
                    )
                    check_copy(old, chosen[name])
                except Error as error:
                    raise named(error, (name,)) from None
    return chosen
