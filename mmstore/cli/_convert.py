"""`mmstore convert`: a verified, streamed copy in another format, dtype, layout or coding."""

import dataclasses
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from mmstore import progress
from mmstore.api.bases import check_bases_kept
from mmstore.api.location import Location, PathLocation, PipeLocation, resolve
from mmstore.api.save import write
from mmstore.buffers.base import Buffer, Stored
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.cli._blocks import block_type
from mmstore.cli._coded import advising, chain_of, link_of, link_text
from mmstore.cli._names import chosen_names, leaves, matching, with_flags, with_parts
from mmstore.cli._sources import (
    STANDARD,
    Input,
    location,
    opened,
    verdicts,
    warn_of_unsealed,
)
from mmstore.cli._terminal import Screen, Span, print_json, progress_bar
from mmstore.contents.select import Choice, matcher, narrow
from mmstore.contents.summary import counted, data_size, size_text
from mmstore.contents.table import Contents, Item
from mmstore.copy.casts import may_lose
from mmstore.errors import CorruptError, UnsupportedError, listing, warn
from mmstore.files import fsspec as urls
from mmstore.files.local import Writable
from mmstore.files.stream import is_url
from mmstore.formats.registry import CHECKPOINT_SUFFIXES, by_suffix, format_to_write, writable
from mmstore.layout.dtypes import Array, DType
from mmstore.system.atomic_file import AtomicFile
from mmstore.system.names import SEPARATORS
from mmstore.system.terminal import is_interactive, is_standard_output, is_terminal

_REBASE = "To write a delta against another file, use --new-base"
_UNLOADABLE = "The new base must load by itself, so convert it to a whole file first"


def run(args: Namespace) -> int:
    """Copy a file to another."""
    target = args.output
    format = args.format or format_to_write(target, "give --format", CHECKPOINT_SUFFIXES)
    options, file = _options(args, format), _target(args, format)
    with with_flags(), progress_bar(), ExitStack() as stack:
        place = resolve(file)
        if isinstance(place, PathLocation):
            place = _PublishedLater(place.name, stack)
        title, count, blocks, left, base, was_delta = _copy(args, place, format, options)
        if isinstance(place, _PublishedLater) and place.atomic:
            place.atomic.publish()
    how = format
    if is_coded := bool(base or args.compress):
        base, how = _outcome(file, base)
    elif was_delta:
        how += ", which needs no base"
    if left:
        warn(f"{title}: snapshots are not copied ({listing(left)}); --at converts one")
    if format != "native" and blocks:
        warn(
            f"{target} has {listing(blocks, 3)} as quantized blocks, which other programs take "
            "for uint8; --dtype gives their values"
        )
    if args.json:
        report = {"file": args.file, "output": target, "format": format, "tensors": count}
        report |= {"compressed": True, "base": base} if is_coded else {}
        print_json(report | {"snapshots_left": left})
    elif isinstance(file, str):
        Screen().line(Span(target, "bold"), f": wrote {counted(count, 'tensor')} as {how}")
    return 0


class _PublishedLater(PathLocation):
    """A path whose new file waits in `atomic`. Windows may not replace an input that is open."""

    def __init__(self, path: str, stack: ExitStack) -> None:
        super().__init__(path)
        self._stack = stack
        self.atomic: AtomicFile | None = None

    @contextmanager
    def _writing(self, *, sync: bool) -> Iterator[Writable]:
        self.atomic = self._stack.enter_context(AtomicFile(self.name))
        yield self.atomic.file


class _Copied(NamedTuple):
    """What there is to report, with nothing that keeps the input open."""

    title: str
    tensors: int
    blocks: list[str]
    snapshots_left: list[str]
    base: str | None
    was_delta: bool


def _copy(args: Namespace, place: Location, format: str, options: dict[str, str]) -> _Copied:
    with opened(args.file, args.at, args.base) as source:
        base = _new_base(source, args, format)
        for chain in (source.contents, source.source.contents()):  # as given, and as recorded
            check_bases_kept(chain, place, writable()[format])
        left = [label for label in source.snapshots if label != args.at]
        if source.snapshots and _is_same_file(args.file, args.output):
            raise UnsupportedError(
                f"{args.output} would lose its snapshots {listing(source.snapshots)}; "
                "convert to another name"
            )
        contents = _chosen(source, args)
        layouts: dict[str, Any] = {}
        for pattern, layout in args.layout:
            layouts.setdefault(pattern, layout)
        with advising(_REBASE if args.base and not args.new_base else None):
            contents = _verified(source, contents)
        contents = dataclasses.replace(contents, items=metered(contents.items))
        progress.begin("Converting", _bytes_to_read(contents))
        with advising(base and _UNLOADABLE, instead=True):
            write(
                contents, place, format, layouts, True, options, compress=args.compress, base=base
            )
    blocks = [name for name, item in contents.items.items() if block_type(item)]
    was_delta = bool(link_of(source.source))
    return _Copied(source.title, len(contents.items), blocks, left, base, was_delta)


def _new_base(source: Input, args: Namespace, format: str) -> str | None:
    """Return what the output is to be a delta against. A delta's `--base` is its own."""
    bases: list[str] = [] if link_of(source.source) else args.base
    if bases and (args.new_base or bases[1:]):
        raise UnsupportedError(
            f"{source.title} is no delta, so it needs no base, and {args.output} can have only "
            "one. Give one --base or --new-base"
        )
    base = bases[0] if bases else args.new_base
    if (base or args.compress) and format != "native":
        flag = "--base" if bases else "--new-base" if base else "--compress"
        raise UnsupportedError(
            f"{flag} {'makes a delta' if base else 'makes a file'} in the native format, and "
            f"{args.output} would be {format}. Leave it out, or name a .mms file"
        )
    if base and isinstance(resolve(base), PipeLocation):
        raise UnsupportedError(
            f"{base} is a pipe or a device, which the delta could not find again"
        )
    return base


def _outcome(file: Any, base: str | None) -> tuple[str | None, str]:
    """Return the base that a coded output needs, and what to call it. Say what is unexpected."""
    if not isinstance(resolve(file), PathLocation):
        return base, f"a delta against {base}" if base else "native, compressed"
    with opened(file, None) as written:
        link, size = link_of(written.source), size_text(written.source.end)
        if link is None:
            if base:
                warn(f"{base} has nothing that makes {file} smaller, so that needs no base")
            return None, f"native, compressed, in {size}"
        if chain_of(written.contents)[1]:
            warn(f"{file} does not find {link_text(link)} by itself, so reading it takes --base")
    return base, f"a delta against {base}, in {size}"


def _chosen(source: Input, args: Namespace) -> Contents:
    """Return what is to be written, under its new names and with its casts."""
    contents = chosen_names(args).apply_with_casts(source.contents, _dtype(args))
    if not args.select:
        return contents
    found = leaves(contents)
    matching(found, args.select, source.title)  # to refuse a mistyped one
    globs = [each for given in args.select for each in with_parts(given, found)]
    return narrow(contents, [g for g in globs if any(map(matcher([g]), found))])


def _options(args: Namespace, format: str) -> dict[str, str]:
    if args.max_shard_size is None:
        return {}
    if "hub" not in (format, by_suffix(args.output).name):
        raise UnsupportedError(
            f"--max-shard-size is for shards, and {args.output} is one file; "
            "give the name of their index, such as model.safetensors.index.json"
        )
    return {"max_shard_size": args.max_shard_size}


def _dtype(args: Namespace) -> Choice:
    choice: dict[str, DType] = {}
    for pattern, dtype in args.dtype:
        choice.setdefault(pattern, dtype)
    if "" in choice and len(args.dtype) > 1:
        raise UnsupportedError("--dtype is either one DTYPE, or any number of GLOB=DTYPE")
    return choice.get("", choice or None)


def _bytes_to_read(contents: Contents) -> int:
    """A cast that may overflow is checked first, which reads its tensor once more."""
    items = contents.items.values()
    checked = [i for i in items if i.cast is not None and may_lose(i.view.desc.dtype, i.cast)]
    return data_size(item.view for item in items) + sum([i.view.desc.nbytes for i in checked])


def _target(args: Namespace, format: str) -> Any:
    """Return what to write to, having refused a terminal and whatever is already there."""
    target = args.output
    if target == STANDARD or is_standard_output(target):
        if is_interactive(sys.stdout):
            raise UnsupportedError("standard output is a terminal; redirect it, or name a file")
        if args.json:
            raise UnsupportedError("--json and the converted file cannot share standard output")
        return sys.stdout.buffer
    if isinstance(resolve(target), PipeLocation):
        if is_terminal(target):
            raise UnsupportedError(f"{target} is a terminal; name a file")
    elif not (is_url(target) or os.path.exists(folder := _folder_of(target))):
        raise UnsupportedError(f"{target}: No such file or directory. Make {folder}/ first")
    elif not args.force and (taken := _existing(target, format)):
        what = "is the input itself" if _is_same_file(args.file, target) else "already exists"
        raise UnsupportedError(f"{taken} {what}; --force replaces it")
    return target


def _folder_of(path: str) -> str:
    return os.path.dirname(os.path.expanduser(path).rstrip(SEPARATORS)) or os.curdir


def _existing(target: str, format: str) -> str | None:
    if is_url(target):
        return target if urls.exists(target) else None
    module = writable()[format].module
    names = [target, *(module.files_at(target) if hasattr(module, "files_at") else ())]
    return next((name for name in names if os.path.lexists(name.rstrip(SEPARATORS) or name)), None)


def _is_same_file(source: str, target: str) -> bool:
    return resolve(target).would_destroy(location(source))


def _verified(source: Input, contents: Contents) -> Contents:
    """Return `contents` if nothing is damaged, which the copy would give a new checksum."""
    found = verdicts(contents.items)
    if damaged := [name for name, verdict in found.items() if verdict is False]:
        raise CorruptError(
            f"{source.title}: the checksum does not match for {listing(damaged)}. "
            "Copy the file again, or leave these out with --exclude"
        )
    warn_of_unsealed(source, contents.items)
    return contents


class _MeteredFile(FileBuffer):
    """The bytes of `buffer`, which stay pinned, without their checksums."""

    __slots__ = ("_buffer", "name")

    def __init__(self, buffer: FileBuffer) -> None:
        super().__init__(buffer.local, buffer.start, buffer.nbytes)
        self._buffer, self.name = buffer, buffer.local.name

    def read_into(self, out: Array, offset: int) -> None:
        self.local.read_into(out, offset)
        progress.advance(len(out))

    def stored(self) -> Stored:
        return Stored(self, self.start)


def _metered(buffer: Buffer) -> Buffer:
    if isinstance(buffer, FileBuffer):
        return _MeteredFile(buffer)
    if not isinstance(buffer, LazyBuffer):
        return buffer

    def read(out: Array, offset: int) -> None:
        buffer.read_into(out, offset)
        progress.advance(out.size)

    counted = LazyBuffer(buffer.name, buffer.nbytes, "r", read)
    counted.is_whole = buffer.is_whole
    return counted


def metered(items: Mapping[str, Item]) -> dict[str, Item]:
    """Return `items` with their ties, and with nothing left for `fetch` to check again."""
    buffers = {buffer: _metered(buffer) for buffer in {i.view.buffer for i in items.values()}}
    return {
        name: item._replace(view=item.view._replace(buffer=buffers[item.view.buffer]))
        for name, item in items.items()
    }
