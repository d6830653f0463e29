"""Everything in a file that has a name: its tensors, and the plain values around them."""

from argparse import Namespace
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from glob import escape
from typing import Any, TypeAlias

from mmstore.buffers.lazy import RefusedBuffer
from mmstore.contents.names import Names
from mmstore.contents.quantized import is_subclass
from mmstore.contents.select import matcher
from mmstore.contents.summary import layout_text, plain, value_text
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import (
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    check_depth,
    label,
    parts,
    recipe_of,
    unknown_error,
)
from mmstore.contents.unknown import unknowns
from mmstore.errors import Error, MismatchError, UnsupportedError, listing
from mmstore.layout.dtypes import dtype_name

Leaf: TypeAlias = Item | Node

# What a wrapper has beside its tensors: as mmstore saves one, and as a pickle has it.
SETTINGS = ("<context>", "<attributes>")
_SUGGESTED_FROM = 5000  # names; comparing more would take seconds
_FLAGS = {
    **{f"`{name}`": f"--{name}" for name in ("dtype", "select", "exclude", "rename")},
    **{f": {name}=": f": --{name} " for name in ("root", "exclude")},
    "`layouts`": "--layout",
    ": max_shard_size ": ": --max-shard-size ",
}


def leaves(contents: Contents, *, settings: bool = False) -> dict[str, Leaf]:
    """Return the tensors and the other values by name, in the order of the structure.

    A sequence of single values, such as Adam's betas, is one value. A wrapper tensor has a value
    that says what it is, and with `settings` one more, under a key of `SETTINGS`.
    """
    found: dict[str, Leaf] = {}

    def walk(node: Node, path: Path) -> None:
        check_depth(len(path))
        if isinstance(node, TensorRef):
            found[node.name] = contents.items[node.name]
        elif _is_group(node) or (isinstance(node, MappingNode) and not path):
            own = _wrapper_facts(node, settings) if is_subclass(node) else {}
            found.update({label((*path, key)): fact for key, fact in own.items()})
            for key, part in parts(node, path).items():
                walk(part, (*path, key if _is_printable(key) else value_text(key)))
        else:
            found[unused(label(path or ("value",)), found, contents.items)] = node

    walk(contents.whole_structure(), ())
    return {**found, **contents.items}  # a recipe has tensors too


def _wrapper_facts(node: Node, settings: bool) -> dict[str, Node]:
    recipe = recipe_of(node)
    kind = str(recipe.get("class")).rpartition(".")[2]  # which may move within its package
    shape = tuple(parts(recipe.get("shape")).values())
    facts: dict[str, Node] = {"<wrapper>": f"{kind} {shape} {recipe.get('dtype')}"}
    return facts | {key: recipe[key[1:-1]] for key in SETTINGS if settings and key[1:-1] in recipe}


def unreadable(found: Mapping[str, Leaf], title: str) -> dict[str, str]:
    """Return why, for each tensor or value that its file lists and that cannot be read."""
    causes: dict[str, str] = {}
    for name, leaf in found.items():
        if not isinstance(leaf, Item):
            for path, node in unknowns(leaf, (name,)):
                causes.setdefault(name, f"{title}: {unknown_error(node, path)}")
        elif isinstance(leaf.view.buffer, RefusedBuffer):
            causes[name] = leaf.view.buffer.cause
    return causes


def readable_items(found: Mapping[str, Leaf]) -> dict[str, Item]:
    """Return the tensors, without the placeholders of those that cannot be read."""
    return {
        name: leaf
        for name, leaf in found.items()
        if isinstance(leaf, Item) and not isinstance(leaf.view.buffer, RefusedBuffer)
    }


def chosen_names(args: Namespace) -> Names:
    """Return what `--root`, `--rename` and `--exclude` ask for."""
    prefixes: dict[str, str] = {}
    for old, new in args.rename:
        if (first := prefixes.setdefault(old, new)) != new:
            raise UnsupportedError(f"--rename gives {old!r} two names, {first!r} and {new!r}")
    return Names.of(args.root, prefixes, args.exclude)


def flagged(message: str) -> str:
    """Return a message of the library's with the commands' flags in place of its arguments.

    >>> flagged("a.pt: root='x' names no entry. Use `exclude` or `layouts`")
    "a.pt: --root 'x' names no entry. Use --exclude or --layout"
    """
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message


@contextmanager
def with_flags() -> Iterator[None]:
    """Have the errors of a block `flagged`."""
    try:
        yield
    except Error as error:
        error.args = (flagged(str(error)),)
        raise


def unused(first: str, *taken: Container[str]) -> str:
    """Return `first`, or if that is taken `first~2`, `first~3` and so on."""
    name, count = first, 1
    while any(name in names for names in taken):
        count += 1
        name = f"{first}~{count}"
    return name


def with_parts(glob: str, names: Iterable[str]) -> list[str]:
    """Return the globs for what `glob` names, and for all that is under that.

    One that is among `names` as it stands is no pattern, so `w[0]` does not take `w0` too.
    """
    folder = f"{glob.removesuffix('/')}/"
    if any(name == glob or name.startswith(folder) for name in names):
        glob, folder = escape(glob), escape(folder)
    return [glob, f"{folder}*"]


def matching(found: Mapping[str, Leaf], globs: Iterable[str], title: str) -> dict[str, Leaf]:
    """Return what the globs name, and all that is under it. Each must match something."""
    chosen: set[str] = set()
    for glob in globs:
        matches = matcher(with_parts(glob, found))
        if not (names := list(filter(matches, found))):
            near = _suggestions(glob, list(found))
            hint = f"did you mean {listing(near)}?" if near else "`mmstore info` lists the names"
            raise MismatchError(f"{title}: nothing is called {glob!r}; {hint}")
        chosen.update(names)
    return {name: leaf for name, leaf in found.items() if name in chosen}


def _suggestions(glob: str, names: list[str]) -> list[str]:
    import difflib

    if any(name.startswith(f"{glob}.") for name in names):  # a module of PyTorch's
        return [f"{glob}.*"]
    return difflib.get_close_matches(glob, names[:_SUGGESTED_FROM])


def _is_printable(key: Any) -> bool:
    try:
        return bool(type(key) is str or str(key))
    except ValueError:  # an integer of more digits than Python will print
        return False


def _is_group(node: Node) -> bool:
    if isinstance(node, SequenceNode):
        return any(isinstance(item, TensorRef | SequenceNode | MappingNode) for item in node.items)
    return isinstance(node, MappingNode) and bool(node.items)


def plain_attrs(attrs: Mapping[str, Node]) -> dict[str, Any]:
    """Return the values of some attributes."""
    return {key: plain(node) for key, node in attrs.items()}


def whole_value(node: Node, path: Path = ()) -> Any:
    """Return what `plain` does, with all else that a node holds under keys in angle brackets."""
    check_depth(len(path))
    if isinstance(node, SequenceNode) and not node.type.endswith("set"):
        return [whole_value(item, (*path, at)) for at, item in enumerate(node.items)]
    if not isinstance(node, MappingNode):
        return plain(node)
    found = {key: whole_value(part, (*path, "")) for key, part in parts(node).items()}
    for key, part in (("<metadata>", node.metadata), ("<recipe>", node.recipe)):
        if part is not None:
            found[unused(key, found)] = whole_value(part, (*path, key))
    return found


def whole_attrs(attrs: Mapping[str, Node]) -> dict[str, Any]:
    """Return the `whole_value` of each of some attributes."""
    return {key: whole_value(node) for key, node in attrs.items()}


def tensor_json(name: str, item: Item) -> dict[str, Any]:
    """Return what `--json` says of any tensor."""
    desc = item.view.desc
    report = {
        "name": name,
        "shape": desc.shape,
        "dtype": dtype_name(desc.dtype),
        "layout": layout_text(desc),
        "role": item.role,
        "bytes": desc.nbytes,
        "attrs": whole_attrs(item.attrs),
    }
    if isinstance(item.view.buffer, RefusedBuffer):  # whose description is a placeholder
        report |= dict.fromkeys(["shape", "dtype", "layout", "bytes"])
    return report
