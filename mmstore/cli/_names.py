"""Everything in a file that has a name: its tensors, and the plain values around them."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from mmstore.errors import MismatchError
from mmstore.layout.dtypes import dtype_name
from mmstore.memory.contents import Contents, Item
from mmstore.memory.display import layout_text, plain
from mmstore.memory.reading import listing
from mmstore.memory.structure import Items, Node, Pairs, Path, Ref, check_depth, label, parts
from mmstore.networks.selecting import matcher

Leaf: TypeAlias = Item | Node

_SUGGESTED_FROM = 5000  # names; comparing more would take seconds


def leaves(contents: Contents) -> dict[str, Leaf]:
    """Return the tensors and the other values by name, in the order of the structure.

    A sequence of single values, such as Adam's betas, is one value.
    """
    found: dict[str, Leaf] = {}

    def walk(node: Node, path: Path) -> None:
        check_depth(len(path))
        if isinstance(node, Ref):
            found[node.name] = contents.items[node.name]
        elif _is_group(node) or (isinstance(node, Pairs) and not path):
            for key, part in parts(node, path).items():
                walk(part, (*path, key))
        else:
            name = first = label(path or ("value",))
            count = 1
            while name in found or name in contents.items:
                count += 1
                name = f"{first}~{count}"
            found[name] = node

    walk(contents.whole_structure(), ())
    return found | contents.items  # a recipe has tensors too


def with_parts(glob: str) -> list[str]:
    """Return the globs for what `glob` names, and for all that is under that."""
    return [glob, f"{glob.removesuffix('/')}/*"]


def matching(found: Mapping[str, Leaf], globs: Iterable[str], title: str) -> dict[str, Leaf]:
    """Return what the globs name, and all that is under it. Each must match something."""
    chosen: set[str] = set()
    for glob in globs:
        matches = matcher(with_parts(glob))
        if not (names := list(filter(matches, found))):
            import difflib

            near = difflib.get_close_matches(glob, list(found)[:_SUGGESTED_FROM])
            hint = f"did you mean {listing(near)}?" if near else "`mmstore info` lists the names"
            raise MismatchError(f"{title}: nothing is called {glob!r}; {hint}")
        chosen.update(names)
    return {name: leaf for name, leaf in found.items() if name in chosen}


def _is_group(node: Node) -> bool:
    if isinstance(node, Items):
        return any(isinstance(item, Ref | Items | Pairs) for item in node.items)
    return isinstance(node, Pairs) and bool(node.items)


def plain_attrs(attrs: Mapping[str, Node]) -> dict[str, Any]:
    """Return the values of some attributes."""
    return {key: plain(node) for key, node in attrs.items()}


def tensor_json(name: str, item: Item) -> dict[str, Any]:
    """Return what `--json` says of any tensor."""
    desc = item.view.desc
    return {
        "name": name,
        "shape": desc.shape,
        "dtype": dtype_name(desc.dtype),
        "layout": layout_text(desc),
        "role": item.role,
        "bytes": desc.nbytes,
        "attrs": plain_attrs(item.attrs),
    }
