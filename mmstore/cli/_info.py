"""`mmstore info`: what a file holds, from its description alone."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmstore.buffers.lazy import RefusedBuffer
from mmstore.cli._blocks import block_type, logical_shape
from mmstore.cli._coded import chain_of, link_of, link_text, stored_facts
from mmstore.cli._names import (
    Leaf,
    leaves,
    matching,
    plain_attrs,
    readable_items,
    tensor_json,
    unreadable,
    whole_attrs,
    whole_value,
)
from mmstore.cli._runs import find_run, list_run
from mmstore.cli._sources import Input, opened
from mmstore.cli._terminal import (
    Cell,
    Screen,
    Span,
    heads,
    print_json,
    print_unreadable,
    progress_bar,
)
from mmstore.contents import summary
from mmstore.contents.summary import counted, plain, size_text, value_text
from mmstore.contents.table import Contents, Item
from mmstore.formats.coded import CodedSource
from mmstore.formats.open import open_file
from mmstore.formats.source import Source
from mmstore.formats.unpickling.builder import Pickled

_MAX_LEVELS = 16  # of the tree; a name with more slashes keeps the rest


@dataclass(slots=True)
class _Branch:
    name: str | None = None
    children: dict[str, "_Branch"] = field(default_factory=dict)


def run(args: Namespace) -> int:
    """List a file, or the steps of a run."""
    if folder := find_run(args.file, args):
        list_run(args.file, folder, args.json)
        return 0
    with progress_bar(), opened(args.file, args.at, args.base, whole=False) as source:
        found = leaves(source.contents)
        others: dict[str, Any] = {"snapshots": source.snapshots}
        if is_coded := isinstance(source.source, CodedSource):
            others |= {"stored_bytes": source.source.end, "base": _base(source)}
        if args.json and not args.select and args.at is None:
            others["in_snapshots"] = _snapshots(source.source)
    found = matching(found, args.select, source.title) if args.select else found
    if args.json:
        report = _report(source.contents, found, is_whole=not args.select)
        head = {"file": args.file, "format": source.format, "at": args.at}
        print_json(head | report | others)
        return 0
    items, causes = readable_items(found), unreadable(found, source.contents.name)
    tied = summary.ties(items)
    nbytes = summary.data_size(item.view for item in items.values())
    screen = Screen()
    count = sum([math.prod(logical_shape(i)) for name, i in items.items() if name not in tied])
    facts = [source.format, counted(len(items), "tensor"), counted(count, "element")]
    facts += [size_text(nbytes), *[f"{len(causes):,} unreadable"] * bool(causes)]
    if is_coded:
        kind = "a delta" if others["base"] else "compressed"
        facts.append(f"{kind} in a file of {size_text(source.source.end)}")
    screen.line(Span(source.title, "bold"), f": {', '.join(facts)}")
    if link := link_of(source.source):
        _print_base(screen, link_text(link), others["base"])
    if found:
        screen.line()
        roles = "role" if any(item.role for item in items.values()) else ""
        sizes = "size", "stored" * is_coded
        titles = heads("name", "shape", "dtype", "layout", roles, *sizes, "") if items else []
        rows = list(_rows(screen, found, tied))
        screen.table([titles, *rows] if titles else rows, right=[5, 6])
    if causes:
        screen.line()
        print_unreadable(screen, causes)
    _print_labels(screen, source)
    return 0


def _base(source: Input) -> dict[str, Any] | None:
    """Return what a delta records of its base, and what is found there. No value is compared."""
    if (link := link_of(source.source)) is None:
        return None
    chain, error = chain_of(source.contents)
    return {"path": link.path, "at": link.at, "chain": chain, "error": error}


def _print_base(screen: Screen, recorded: str, base: Mapping[str, Any]) -> None:
    if base["error"]:
        screen.line(f"base: {recorded}, ", Span("not at hand", "bold yellow"))
        screen.line(Span(f"  {base['error']}", "dim"))
    else:
        found = ", which needs ".join(base["chain"])
        screen.line(f"base: {recorded}", found and f", found at {found}")


def _report(contents: Contents, found: Mapping[str, Leaf], *, is_whole: bool) -> dict[str, Any]:
    items = {name: leaf for name, leaf in found.items() if isinstance(leaf, Item)}
    tied = summary.ties(items)
    report = {
        "bytes": summary.data_size(item.view for item in readable_items(items).values()),
        "tensors": [
            tensor_json(name, item) | {"tied_to": tied.get(name)} | stored_facts(item)
            for name, item in items.items()
        ],
        "values": {n: plain(v) for n, v in found.items() if not isinstance(v, Item)},
        "attrs": whole_attrs(contents.attrs),
    }
    if causes := unreadable(found, contents.name):
        report["unreadable"] = causes
    if is_whole:
        report["structure"] = whole_value(contents.structure)
        report["left_out"] = contents.left_out if isinstance(contents, Pickled) else ()
    return report


def _snapshots(source: Source) -> dict[str, Any]:
    local = source.file
    found = {at: open_file(local, at).contents() for at in source.snapshots()} if local else {}
    return {at: _report(old, leaves(old), is_whole=True) for at, old in found.items()}


def _rows(
    screen: Screen, found: Mapping[str, Leaf], tied: Mapping[str, str]
) -> Iterator[list[Cell]]:
    tee, corner, bar = ("├─ ", "└─ ", "│  ") if screen.is_unicode else ("|- ", "`- ", "|  ")

    def under(branch: _Branch, indent: str | None) -> Iterator[list[Cell]]:
        for at, (key, child) in enumerate(branch.children.items(), 1):
            last = at == len(branch.children)
            guide = Span("" if indent is None else indent + (corner if last else tee), "dim")
            if child.name is None:
                yield [[guide, Span(f"{key}/", "bold blue")]]
            else:
                cells = _cells(found[child.name], tied.get(child.name), screen.width // 2)
                yield [[guide, Span(key or "''")], *cells]
            if child.children:
                yield from under(child, "" if indent is None else indent + ("   " if last else bar))

    top = _Branch()
    for name in found:
        keys, branch = name.split("/", _MAX_LEVELS), top
        for key in keys if all(keys) else [name]:
            branch = branch.children.setdefault(key, _Branch())
        branch.name = name
    return under(top, None)


def _cells(leaf: Leaf, tied_to: str | None, room: int) -> list[Cell]:
    if not isinstance(leaf, Item):
        return [_brief(plain(leaf), room)]
    if isinstance(leaf.view.buffer, RefusedBuffer):
        return [Span("<cannot be read>", "yellow")]
    desc, stored = leaf.view.desc, stored_facts(leaf)
    note = "" if stored.get("base") is None else "needs the base"
    note = note if tied_to is None else f"tied to {tied_to}"
    return [
        str(logical_shape(leaf)),
        Span(block_type(leaf) or summary.dtype_text(desc), "cyan"),
        summary.layout_text(desc),
        Span(leaf.role or "", "magenta"),
        size_text(desc.nbytes),
        size_text(stored["stored_bytes"]) if stored and tied_to is None else "",
        Span(note, "yellow"),
    ]


def _brief(value: Any, room: int) -> Span:
    """Return a value on one line, and the length of a list that is cut, such as a vocabulary."""
    room = max(room, 20)
    if isinstance(value, list | tuple) and len(value) > room // 3:
        count = f" ({counted(len(value), 'item')})"
        return Span(f"= {value_text(value[:room], max(room - len(count), 20))}{count}", "green")
    return Span(f"= {value_text(value, room)}", "green")


def _print_labels(screen: Screen, source: Input) -> None:
    if attrs := plain_attrs(source.contents.attrs):
        screen.line()
        screen.line(Span("attributes", "dim"))
        room = screen.width - 2 - max(map(len, attrs)) - 4
        screen.table([f"  {key}", _brief(value, room)] for key, value in attrs.items())
    if source.snapshots:
        screen.line()
        screen.line(Span("snapshots, oldest first", "dim"))
        screen.table([f"  {label}"] for label in source.snapshots)
