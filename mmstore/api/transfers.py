"""`save`, `load` and `transfer`: the calls that copy."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from mmstore.api.engines import is_zarr
from mmstore.api.loading import Load
from mmstore.api.repack import zeros
from mmstore.api.sources import is_file, is_same_file, reading
from mmstore.api.store import Store
from mmstore.api.targets import write
from mmstore.buffers.base import CPU
from mmstore.buffers.devices import as_device
from mmstore.contents.select import as_choice, with_casts
from mmstore.contents.table import Contents
from mmstore.contents.tree import children, encode_attrs
from mmstore.errors import UnsupportedError, an
from mmstore.files.stream import channel_name, is_channel
from mmstore.formats.detect import READ
from mmstore.formats.raw import Template
from mmstore.interop.detect import is_jax
from mmstore.layout.desc import Desc, Layout
from mmstore.state.allocate import FRAMEWORKS
from mmstore.state.flatten import flatten
from mmstore.state.restore import fill
from mmstore.tensor.arrays import is_array

T = TypeVar("T")


def save(
    obj: Any,
    file: Any,
    *,
    format: str | None = None,
    attrs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    layouts: Mapping[str, Layout] | None = None,
    sync: bool = True,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Write a tensor, a network or a nest of them to a path, a binary channel or a `Store`.

    A path is replaced all at once, and with `sync` durably. `dtype` is a floating type for the
    weights, or maps name globs to types, and a value that would overflow is an error. `layouts`
    maps name globs to layouts. Of either, the first glob that matches counts.
    `format` comes from a path's suffix unless it is given, and `options` are that format's own.
    """
    if not is_file(file) or is_zarr(file):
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
        _check_apart(obj, file)
    choice, added = as_choice(dtype), encode_attrs(attrs)

    def put(contents: Contents) -> None:
        write(with_casts(contents, choice), file, format, layouts, sync, options, added)

    if isinstance(obj, Store) or is_zarr(obj):
        with reading(obj) as contents:
            put(contents)
    else:
        put(flatten(obj))


def _check_apart(source: Any, target: Any) -> None:
    if is_same_file(source, target):
        name = channel_name(target) if is_channel(target) else os.fsdecode(target)
        raise UnsupportedError(
            f"{name} is the source itself, and would lose whatever a copy leaves out, such as "
            "snapshots. Write to another name"
        )


def load(
    file: Any,
    *,
    into: Any = None,
    format: str | None = None,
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
    `device` is where new tensors go. Of `into`, only meta tensors go there; the rest stay put.
    `dtype` is as for `save`. A cast to the dtypes of `into` may round one floating type to another,
    and raises `MismatchError` if a value would change in any other way.

    The format is known by its content. Raw bytes are read as the `Desc`s in `into`, which gives
    `Tensor`s, or with `format="raw"` into a network of exactly their size.
    """
    device = as_device(device)
    if device not in (None, CPU) and mmap:
        raise UnsupportedError(f"a file cannot be mapped on {device}; leave out `mmap`")
    choice = as_choice(dtype)
    if framework not in (None, *FRAMEWORKS):
        raise UnsupportedError(f"framework {framework!r} is not one of {', '.join(FRAMEWORKS)}")
    if into is not None and (framework or mmap or rebuild or choice is not None):
        raise UnsupportedError(
            "`into` keeps its own classes, dtypes and memory; "
            "leave out framework, dtype, mmap and rebuild"
        )
    if rebuild and framework:
        raise UnsupportedError("a rebuilt network has the framework it was saved with")
    select = select if isinstance(select, str | None) else list(select)
    into, raw = _raw_template(into, format)
    return Load(
        into, raw, format, at, select, framework, device, choice, mmap, verify, strict, rebuild
    ).run(file)


def transfer(source: Any, target: T) -> T:
    """Copy `source` into `target`, and return `target`.

    Either may be a tensor, an array, a network, a path, a `Store` or a binary channel. Layouts
    and dtypes may differ. Writing to a file is `save`, and reading from one is `load(into=)`.
    Between two tensors a cast rounds and saturates, as in `repack`. Any other is as for `load`.
    """
    if target is None:
        raise UnsupportedError("transfer needs a target; `load` returns new objects")
    result: Any = target
    if is_file(source) and is_file(target) and not is_zarr(target):
        _check_apart(source, target)
        with reading(source) as contents:
            write(contents, target)
    elif is_file(target):
        save(source, target)
    elif is_file(source):
        result = load(source, into=target)
    else:
        are_tensors = all(is_array(side) or is_jax(side) for side in (source, target))
        result = fill(flatten(source), target, saturate=are_tensors)
    return result  # type: ignore[no-any-return]


def _raw_template(into: Any, format: str | None) -> tuple[Any, Template | None]:
    """Return `into`, with a new tensor for each if it is `Desc`s, and how to read raw bytes."""
    if format not in (None, *READ):
        raise UnsupportedError(f"format {format!r} is not one of {', '.join(READ)}")
    if into is None or isinstance(into, Store):
        if format == "raw":
            raise UnsupportedError(
                "raw bytes do not say what they hold; pass a network or a list of Descs as `into`"
            )
        return into, None
    made = _from_descs(into)
    into = into if made is None else made
    if format != "raw" and (format or made is None):
        return into, None
    return into, Template(into, is_named=format == "raw", is_described=made is not None)


def _from_descs(into: Any) -> Any:
    """Return zeros for a `Desc` or for a list, tuple or dict of them, and otherwise `None`."""
    if isinstance(into, Desc):
        return zeros(into)
    if type(into) not in (list, tuple, dict) or not into:
        return None
    if not all(isinstance(part, Desc) for _, part in children(into)):
        return None
    made = {key: zeros(desc) for key, desc in children(into)}
    return made if type(into) is dict else type(into)(made.values())
