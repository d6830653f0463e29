"""Giving each tensor a Zarr path that is safe in any store, and is its name wherever that is."""

import collections
import unicodedata
from collections.abc import Iterable, Sequence

METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")

_SPECIAL = frozenset('/\\*?[]#%<>|"')  # to Zarr, a URL, a glob or a file system
_MAX_PART = 200  # bytes; file systems allow 255
_MAX_PATH = 640  # bytes; S3 allows 1,024, with the prefix and the chunk's key
_MAX_PARTS = 32
# What marks a group or an array, in version 3 and in version 2.
MARKERS = ("zarr.json", ".zgroup", ".zarray")


def assign(names: Iterable[str]) -> dict[str, str]:
    """Return the path for each name. No two are the same file, even where case is ignored.

    >>> list(assign(["model/fc.weight", "../x", "", "a", "a/b", "A/c", "zarr.json"]).values())
    ['model/fc.weight', '_../x', '_', 'a~3', 'a/b', 'A~2/c', '_zarr.json']
    """
    split = {name: _split(name) for name in names}
    # A node is its parts and whether it is an array: "a" may be needed as an array and a group.
    nodes = dict.fromkeys(
        (parts[:end], end == len(parts))
        for parts in split.values()
        for end in range(1, len(parts) + 1)
    )
    wanted = {node: _safe(node[0][-1]) for node in nodes}
    paths: dict[tuple[tuple[str, ...], bool], str] = {}
    taken: set[str] = set()
    natural = {_folded("/".join(parts)) for parts, _ in nodes}
    clashes: collections.Counter[str] = collections.Counter()
    # Parents come first. Among siblings, groups and names that are safe get the first choice.
    for node in sorted(nodes, key=lambda n: (len(n[0]), wanted[n] != n[0][-1], n[1])):
        parent = node[0][:-1]
        path = first = f"{paths[parent, False]}/{wanted[node]}" if parent else wanted[node]
        while _folded(path) in taken or (path != first and _folded(path) in natural):
            clashes[_folded(first)] += 1
            path = f"{first}~{clashes[_folded(first)] + 1}"
        taken.add(_folded(path))
        paths[node] = path
    return {name: paths[parts, True] for name, parts in split.items()}


def ancestors(path: str) -> list[str]:
    """Return the groups above `path`, from the root down.

    >>> ancestors("a/b/c"), ancestors("")
    (['', 'a', 'a/b'], [])
    """
    parts = path.split("/") if path else []
    return ["/".join(parts[:end]) for end in range(len(parts))]


def join(path: str, name: str) -> str:
    """Return the path of `name` in the group at `path`."""
    return f"{path}/{name}" if path and name else path or name


def _split(name: str) -> tuple[str, ...]:
    parts = tuple(name.split("/"))
    return parts if len(parts) <= _MAX_PARTS and len(name.encode()) <= _MAX_PATH else (name,)


def _safe(part: str) -> str:
    text = "".join(["_" if c in _SPECIAL or not c.isprintable() else c for c in part[:_MAX_PART]])
    text = text.replace("::", ":_").encode()[:_MAX_PART].decode(errors="ignore")
    if text.startswith("__"):  # which the specification reserves
        text = "_" + text.lstrip("_")
    return f"_{text}" if not text.strip(". ") or text.casefold() in METADATA else text


def _folded(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold()


def top_of_archive(names: Sequence[str]) -> str | None:
    """Return where an archive's hierarchy starts: at its top, or in the one folder that it holds.

    >>> top_of_archive(["zarr.json"]), top_of_archive(["a.zarr/", "a.zarr/.zgroup"])
    ('', 'a.zarr')
    """
    if any(marker in names for marker in MARKERS):
        return ""
    folders = {name.partition("/")[0] for name in names} - {"__MACOSX"}
    found = len(folders) == 1 and any(f"{min(folders)}/{marker}" in names for marker in MARKERS)
    return min(folders) if found else None
