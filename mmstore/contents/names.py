"""`root`, `rename` and `exclude`: other names for the tensors and values of `Contents`."""

import bisect
import dataclasses
import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from mmstore.contents.groups import grouped
from mmstore.contents.moves import (
    Leaf,
    branches,
    dotted,
    is_branch,
    leaves,
    listed,
    modules_of,
    moved,
    relabelled,
    relinked,
    tensor_names,
)
from mmstore.contents.scalars import is_text
from mmstore.contents.select import Choice, matcher, only, selector, with_casts
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    ABSENT,
    MappingNode,
    Node,
    SequenceNode,
    check_depth,
    label,
    parts,
    plain_node,
    recipe_of,
    references,
)
from mmstore.errors import MismatchError, UnsupportedError, an

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
Globs: TypeAlias = str | Iterable[str]

# What torch's wrappers call the module in them. Only the first is also a name that people choose.
WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPER = re.compile(rf"(?<![^/.])({'|'.join(WRAPPERS)})(\.|$)")
_PARALLEL = re.compile("Parallel|DDP")  # in the name of a class, since it may be a subclass
_BOUNDARY = re.compile("[/.]")


@dataclass(frozen=True, slots=True)
class Names:
    """The options `root`, `rename` and `exclude`, which apply in that order. It is false if empty.

    >>> Names.of(root="state_dict", rename={"model.": ""}, exclude="fc.*")
    root='state_dict', rename={'model.': ''}, exclude=['fc.*']
    """

    root: str | None = None
    rename: Rename | None = None
    exclude: tuple[str, ...] = ()

    @staticmethod
    def of(root: Any = None, rename: Any = None, exclude: Any = None) -> "Names":
        """Return the options as a caller gave them, or raise `UnsupportedError`."""
        root = str(root) if type(root) is int else root
        if not isinstance(root, str | None):
            raise UnsupportedError(f"`root` must be the name of an entry, got {root!r}")
        if isinstance(rename, Mapping):
            if not all(map(_is_name, [*rename, *rename.values()])):
                raise UnsupportedError(f"`rename` must map strings to strings, got {rename!r}")
            rename = dict(rename) or None
        elif rename is not None and not callable(rename):
            raise UnsupportedError(
                f"`rename` is {an(type(rename).__name__)}; pass prefixes, as in "
                "{'old.': 'new.'}, or a function from a name to a name"
            )
        is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
        globs = () if exclude is None else (exclude,) if is_one else tuple(exclude)
        matcher(globs)  # which refuses what is no glob
        return Names(root or None, rename, globs)

    def __bool__(self) -> bool:
        return self.root is not None or self.rename is not None or bool(self.exclude)

    def __repr__(self) -> str:
        options = {"root": self.root, "rename": self.rename, "exclude": list(self.exclude) or None}
        return ", ".join(f"{key}={value!r}" for key, value in options.items() if value is not None)

    def apply(self, contents: Contents) -> Contents:
        """Return `contents` as the options leave it. Each of them must match something."""
        if not self:
            return contents
        exclusion, contents = Exclusion(self.exclude), self.renamed(contents)
        kept = exclusion.without(contents)
        exclusion.check(contents.name, contents.items)
        return kept

    def apply_with_casts(self, contents: Contents, choice: Choice) -> Contents:
        """Do as `apply`, and cast. A choice by name means the new names."""
        if isinstance(choice, dict):
            return with_casts(self.apply(contents), choice)
        # Casts come first, since the options may hide that a tensor is an optimizer's.
        return self.apply(with_casts(contents, choice))

    def renamed(
        self, contents: Contents, prepare: Callable[[Contents], Contents] = lambda same: same
    ) -> Contents:
        """Apply `root` and `rename`. `prepare` sees the entry while its objects are still whole."""
        return self._steps(contents, prepare)[0]

    def traced(self, contents: Contents) -> tuple[Contents, dict[str, str]]:
        """Do as `renamed`, and give each leaf's old name too, within the entry of `entry_of`."""
        contents, steps = self._steps(contents, lambda same: same)
        origins = {leaf.name: leaf.name for leaf in leaves(contents.whole_structure())}
        for moves in reversed(steps):
            before = {name: leaf.name for leaf, name in moves}
            origins = {name: before[old] for name, old in origins.items() if old in before}
        return contents, origins

    def _steps(
        self, contents: Contents, prepare: Callable[[Contents], Contents]
    ) -> tuple[Contents, list[list[tuple[Leaf, str]]]]:
        contents, rest = _descend(contents, self.root) if self.root else (contents, "")
        contents, steps = prepare(contents), []
        if rest:
            steps.append(_under(contents, rest, self.root))
            contents = moved(contents, steps[-1])
        if self.rename is not None:
            found = leaves(contents.whole_structure())
            steps.append(list(zip(found, self._new_names(found, contents.name), strict=True)))
            contents = moved(contents, steps[-1])
        return contents, steps

    def _new_names(self, found: list[Leaf], source: str) -> list[str]:
        """Return what `rename` calls each leaf, once that has lost the prefixes of wrappers."""
        bare = _without_wrappers(found)
        if isinstance(self.rename, Mapping):
            new = _by_prefix(self.rename, [leaf.name for leaf in found], bare, source)
        else:
            new = list(map(self.rename or str, bare))
        for old, name in zip(bare, new, strict=True):
            if name != old and not (_is_name(name) and all(name.split("/"))):
                raise UnsupportedError(
                    f"{source}: `rename` gives {name!r} for {old!r}, which is not a name. "
                    "To leave something out, use `exclude`"
                )
        return new


NO_NAMES = Names()


def _is_name(value: object) -> bool:
    return isinstance(value, str) and is_text(value)


def entry_of(contents: Contents, root: str) -> tuple[Leaf, str]:
    """Return the innermost entry on the way to `root`, and what is left of that name."""
    here, rest = Leaf("", contents.whole_structure()), root
    while rest:
        inner = {label(part.path[-1:]): part for part in branches(here) if not part.table}
        keys = [key for key in inner if f"{rest}/".startswith(f"{key}/")]
        if not keys:
            break
        key = max(keys, key=len)
        # A flat name may lie under the root as well, and must not be lost.
        if any(other.startswith(f"{key}/") for other in inner):
            break
        here, rest = inner[key], rest[len(key) + 1 :]
    return here, rest


def _descend(contents: Contents, root: str) -> tuple[Contents, str]:
    here, rest = entry_of(contents, root)
    if not here.path:
        return contents, rest
    moves = [
        (leaf._replace(name=label((*here.path, *leaf.path))), leaf.name)
        for leaf in leaves(here.node)
    ]
    return relabelled(contents, here.node, tensor_names(moves)), rest


def _under(contents: Contents, prefix: str, root: str | None) -> list[tuple[Leaf, str]]:
    """Return what a flat file or a state dict has under `prefix`, with the rest of each name."""
    found = leaves(contents.whole_structure())
    starts = (prefix,) if prefix.endswith(("/", ".")) else (f"{prefix}/", f"{prefix}.")
    for names in ([leaf.name for leaf in found], _without_wrappers(found)):
        pairs = zip(found, names, strict=True)
        if moves := [(leaf, n[len(starts[0]) :]) for leaf, n in pairs if n.startswith(starts)]:
            return moves
    raise MismatchError(
        f"{contents.name}: root={root!r} names no entry; there is "
        f"{grouped([leaf.name for leaf in found])}"
    )


def _by_prefix(
    prefixes: Mapping[str, str], names: list[str], bare: list[str], source: str
) -> list[str]:
    """Replace the longest prefix of each name. One that spells a wrapper sees the wrappers."""
    new, unused = [], dict.fromkeys(prefixes)
    for name, short in zip(names, bare, strict=True):
        found = {p: n for n in (name, short) for p in _prefixes(n) if p in prefixes}
        for prefix in found:
            unused.pop(prefix, None)
        old = max(found, key=len, default=None)
        new.append(short if old is None else replaced(found[old], old, prefixes[old]))
    if unused:
        raise MismatchError(
            f"{source}: in `rename`, no name starts with {grouped(list(unused))}; there is "
            f"{grouped(bare)}. A prefix ends at a dot or a slash"
        )
    return new


def _prefixes(name: str) -> list[str]:
    """Return the prefixes of `name` that end with one of its parts, or with a separator."""
    ends = [found.start() for found in _BOUNDARY.finditer(name)]
    after = [found.end() for found in re.finditer(r"[\W_]", name)]
    return [name[:end] for end in (0, *ends, *after, len(name))]


def replaced(name: str, old: str, new: str) -> str:
    """Return `name` with `new` for its prefix `old`, and one separator after that.

    >>> replaced("a.w", "a", ""), replaced("a.w", "a.", "b"), replaced("w", "", "b/")
    ('w', 'b.w', 'b/w')
    """
    rest = name[len(old) :]
    if rest.startswith(("/", ".")) and (not new or new.endswith(("/", "."))):
        return new + rest[1:]
    if rest and new[-1:].isalnum() and old[-1:] in ("", "/", "."):
        return new + (old[-1:] or ".") + rest
    return new + rest


def unwrapped(names: Iterable[str], real: Container[str] = ()) -> dict[str, str]:
    """Return each name without the prefixes of torch's wrappers.

    A wrapper holds nothing else, so `module` with a sibling stays. So do those that are known
    to be `real` children.

    >>> list(unwrapped(["m/module._orig_mod.w", "ema.module.w", "ema.count"]).values())
    ['m/w', 'ema.module.w', 'ema.count']
    """
    found = {name: name for name in names}
    if not (wrapped := [name for name in found if "module." in name or "_orig_mod." in name]):
        return found
    ordered, verdicts = sorted(found), dict[str, bool]()

    def is_alone(parent: str) -> bool:
        first = bisect.bisect_left(ordered, parent)
        last = bisect.bisect_left(ordered, parent + "\U0010ffff") - 1
        if all(ordered[at].startswith(f"{parent}module.") for at in (first, last)):
            return True
        # What is in another container, as beside a flat file's state dict, is no sibling.
        rests = (name[len(parent) :] for name in ordered[first : last + 1])
        return all(rest.startswith("module.") or "/" in rest.partition(".")[0] for rest in rests)

    def drop(match: re.Match[str]) -> str:
        if match[0] != "module.":
            return "" if match[2] else match[0]
        if (parent := match.string[: match.start()]) not in verdicts:
            verdicts[parent] = is_alone(parent) and f"{parent}module" not in real
        return "" if verdicts[parent] else match[0]

    return found | {name: _WRAPPER.sub(drop, name) for name in wrapped}


def through_wrappers(contents: Contents, select: str | Iterable[str]) -> list[str]:
    """Return the globs of `select`, with the names that they match only without their wrappers."""
    globs = [select] if isinstance(select, str) else list(select)
    if all(name == bare for name, bare in unwrapped(contents.items).items()):
        return globs
    found = leaves(contents.whole_structure())
    pairs = list(zip([leaf.name for leaf in found], _without_wrappers(found), strict=True))
    chosen: list[str] = []
    for glob in globs:
        matches = selector([glob])
        more = [name for name, bare in pairs if matches(bare) and not matches(name)]
        chosen += more if more and not any(matches(name) for name, _ in pairs) else [glob, *more]
    return chosen


def may_wrap(recipe: Node) -> bool:
    """Return whether the child `module` of what has this recipe may be there by wrapping."""
    kind = parts(recipe).get("class")
    return not isinstance(kind, str) or kind == "module" or bool(_PARALLEL.search(kind))


def _without_wrappers(found: list[Leaf]) -> list[str]:
    owners = {id(o): (leaf.path[:at], o) for leaf in found for at, o in enumerate(leaf.owners)}
    real = {
        label((*path, dotted(prefix, "module")))
        for path, owner in owners.values()
        for prefix, recipe in modules_of(owner).items()
        if not may_wrap(recipe)
    }
    bare = unwrapped([leaf.name for leaf in found], real)
    return [bare[leaf.name] for leaf in found]


class Exclusion:
    """The globs of `exclude`, and which of them have matched so far on either side."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._tests = {glob: matcher([glob]) for glob in globs}
        self._unused = dict.fromkeys(self._tests)

    def __bool__(self) -> bool:
        return bool(self._tests)

    def covers(self, *names: str) -> bool:
        """Return whether any of `names`, which are those of one thing, is left out.

        A glob takes what is under an entry too. So does the plain name of a module.
        """
        ends = [(name, [found.start() for found in _BOUNDARY.finditer(name)]) for name in names]
        folders = [name[:at] for name, found in ends for at in found if name[at] == "/"]
        entries = {*names, *folders, *[f"{name}/" for name in (*names, *folders)]}
        modules = {name[: at + extra] for name, found in ends for at in found for extra in (0, 1)}
        hits = [g for g, test in self._tests.items() if g in modules or any(map(test, entries))]
        for glob in hits:
            self._unused.pop(glob, None)
        return bool(hits)

    def among(self, path: tuple[Any, ...], keys: Iterable[Any]) -> set[Any]:
        """Return the keys of the container at `path` that are left out, wrapped or not."""
        names = {key: label((*path, key)) for key in keys}
        bare = unwrapped(names.values())
        return {key for key, name in names.items() if self.covers(name, bare[name])}

    def check(self, source: str, names: Iterable[str]) -> None:
        """Raise if a glob has matched nothing. `names` are some that it could have."""
        if self._unused:
            raise MismatchError(
                f"{source}: exclude={list(self._unused)} matches nothing; the tensors are "
                f"{grouped(list(names)) or 'none'}"
            )

    def without(self, contents: Contents, *, gaps: bool = False) -> Contents:
        """Return the rest of `contents`. With `gaps`, what is left out is `ABSENT` in its place."""
        if not self:
            return contents
        top = Leaf("", contents.whole_structure())
        if (structure := self._pruned(top, gaps)) is ABSENT:
            structure = MappingNode("dict", [])
        return dataclasses.replace(only(contents, set(references(structure))), structure=structure)

    def _pruned(self, here: Leaf, gaps: bool) -> Node:
        check_depth(len(here.path))
        node, inner = here.node, list(branches(here))
        if not inner:
            return node
        out = self.among(here.path, [part.path[-1] for part in inner])
        for part in inner:
            if part.path[-1] in out and is_branch(part.node):
                self._pruned(part, gaps)  # since other globs may match in there
        new = [
            (part.keys[-1], ABSENT if part.path[-1] in out else self._pruned(part, gaps))
            for part in inner
            if not part.table
        ]
        has_marked = any(part.table and part.path[-1] not in out for part in inner)
        if not (has_marked or recipe_of(node)) and all(part is ABSENT for _, part in new):
            return ABSENT
        if isinstance(node, SequenceNode):
            items = [None if part is ABSENT and not gaps else part for _, part in new]
            return relinked(SequenceNode(node.type, items, node.fields), node)
        assert isinstance(node, MappingNode)
        kept = [pair for pair in new if gaps or pair[1] is not ABSENT]
        if hidden := {(p.table, p.path[-1]) for p in inner if p.table and p.path[-1] in out}:
            recipe = _recipe_without(node, hidden, gaps)
            return MappingNode(node.type, kept, node.metadata, recipe)
        return relinked(MappingNode(node.type, kept, node.metadata, node.recipe), node)


def _recipe_without(node: Node, hidden: set[tuple[Any, Any]], gaps: bool) -> Node:
    recipe, modules = recipe_of(node), {}
    for prefix, module in parts(recipe["modules"]).items():
        fields: dict[Any, Any] = parts(module)
        for table in fields.keys() & {"attrs", "buffers"}:
            entries = parts(fields[table]).items()
            out = {k for k, _ in entries if (table, dotted(listed(str(prefix)), str(k))) in hidden}
            kept = [pair for pair in entries if gaps or pair[0] not in out]
            fields[table] = {key: ABSENT if key in out else part for key, part in kept}
        modules[prefix] = fields
    return plain_node({**recipe, "modules": modules})
