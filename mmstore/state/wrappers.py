"""Loading across DDP, `DataParallel` and `torch.compile`, which add a level to a module's names.

The saved keys are changed to the target's before anything is matched. Exact names always win.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from mmstore.contents.moves import (
    Leaf,
    branches,
    dotted,
    listed,
    modules_of,
    with_param_names,
)
from mmstore.contents.names import WRAPPERS, may_wrap, unwrapped
from mmstore.contents.tree import ABSENT, MAX_DEPTH, MappingNode, Node, parts, plain_node, recipe_of
from mmstore.optional import if_imported
from mmstore.state.registry import registration

_WRAPPERS = frozenset(WRAPPERS)
# What is left of each key, as its parts. The last is empty if the key is not to be loaded.
_Keys = list[tuple[str, ...]]


@dataclasses.dataclass(slots=True, eq=False)
class _Level:
    """A module of the target, with the `names` in it. `wraps` is its child, if it is a wrapper."""

    prefix: str
    children: "dict[str, _Level]" = dataclasses.field(default_factory=dict)
    names: set[str] = dataclasses.field(default_factory=set)
    wraps: str | None = None


class _Reading(NamedTuple):
    """One way to read some saved keys: the target's prefix for each saved one.

    `found` of the keys then have a place. `doubts` are prefixes that have two such readings.
    """

    found: int
    prefixes: dict[str, str]
    doubts: list[str]


def for_module(module: Any, saved: Node, *, is_renamed: bool) -> tuple[Node, list[str]]:
    """Return `saved` under the keys of a torch module, and the prefixes that are ambiguous.

    What `is_renamed` has lost each `module` that could have been a wrapper's, real or not.
    """
    if not isinstance(saved, MappingNode):
        return saved, []
    if not (_mentions_wrapper(saved) or _holds_wrapper(module)):
        return saved, []
    parallel = if_imported("torch.nn", "DataParallel")
    parallel += if_imported("torch.nn.parallel", "DistributedDataParallel")

    def level(module: Any, prefix: str) -> _Level:
        while inner := [m for name, m in module._modules.items() if name in WRAPPERS[2:]]:
            module = inner[0]  # which a state dict does not show
        children = {
            n: level(m, dotted(prefix, n)) for n, m in module._modules.items() if m is not None
        }
        own = [n for n, p in module._parameters.items() if p is not None]
        own += module._buffers.keys()
        is_bare = is_renamed and not own and list(children) == ["module"]
        wraps = "module" if is_bare or isinstance(module, parallel) else "_orig_mod"
        names = {*own, *registration(type(module)).aux, "_extra_state"}
        names.update(name for name, value in vars(module).items() if value is not None)
        return _Level(prefix, children, names, wraps if wraps in children else None)

    new, doubts = _Alignment(saved).result(level(module, ""))
    versions = {listed(str(path)): node for path, node in parts(new.metadata).items()}
    # torch looks a version up by the whole path, with the wrappers that a state dict hides.
    paths = [path for path, _ in module.named_modules(remove_duplicate=False)] if versions else []
    if hidden := {p: versions[listed(p)] for p in paths if p != listed(p) in versions}:
        metadata = MappingNode("ordered_dict", [*(versions | hidden).items()])
        new = msgspec.structs.replace(new, metadata=metadata)
    return new, doubts


def for_keys(keys: Iterable[Any], saved: Node) -> tuple[Node, list[str]]:
    """Do as `for_module` for a target that is a state dict."""
    names = [key for key in keys if type(key) is str]
    if not isinstance(saved, MappingNode) or not (_mentions_wrapper(saved) or _any_wrapped(names)):
        return saved, []
    levels = [top := _Level("")]
    for key in names:
        *path, name = key.split(".", MAX_DEPTH)
        here = top
        for step in path:
            if step not in here.children:
                levels.append(here.children.setdefault(step, _Level(dotted(here.prefix, step))))
            here = here.children[step]
        here.names.add(name)
    for level in levels:
        if len(level.children) == 1 and not level.names:
            level.wraps = next((name for name in level.children if name in WRAPPERS), None)
    return _Alignment(saved).result(top)


def for_optimizer(optimizer: Any, saved: Node) -> Node:
    """Return `saved` with the `param_names` of a torch optimizer, if only wrappers differ."""
    ours = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    groups = parts(parts(saved).get("param_groups")).values() if ours else ()
    found = [name for group in groups for name in parts(parts(group).get("param_names")).values()]
    theirs = [name for name in found if isinstance(name, str)]
    if set(ours) == set(theirs):
        return saved
    wanted, bare = {short: name for name, short in unwrapped(ours).items()}, unwrapped(theirs)
    if len(wanted) < len(ours) or sorted(wanted) != sorted(bare.values()):
        return saved
    return with_param_names(saved, {name: wanted[short] for name, short in bare.items()})


def _any_wrapped(keys: list[str]) -> bool:
    text = "\n".join(keys)
    return "module." in text or "_orig_mod." in text


def _mentions_wrapper(saved: MappingNode) -> bool:
    return _any_wrapped([key for key, _ in saved.items if type(key) is str])


def _holds_wrapper(module: Any) -> bool:
    modules, seen = [module], set()
    for each in modules:
        if each is not None and (children := each._modules) and id(each) not in seen:
            if not _WRAPPERS.isdisjoint(children.keys()):
                return True
            seen.add(id(each))
            modules += children.values()
    return False


class _Alignment:
    """The best reading of the keys of `saved`."""

    def __init__(self, saved: MappingNode) -> None:
        self._saved, self._recipes = saved, modules_of(saved)
        self._read: dict[tuple[str, _Level], _Reading] = {}

    def result(self, top: _Level) -> tuple[MappingNode, list[str]]:
        """Return the node under the keys of `top`, and the prefixes that are ambiguous."""
        saved, keys = self._saved, []
        for part in branches(Leaf("", saved)):
            if type(name := part.path[-1]) is str:
                *path, last = name.split(".", MAX_DEPTH)
                keys.append((*path, "" if part.node is ABSENT else last))
        _, prefixes, doubts = self._best(keys, "", top)
        if doubts or all(old == new for old, new in prefixes.items()):
            return saved, doubts

        def module(prefix: str) -> str:
            head = prefix
            while head not in prefixes:
                head = head.rpartition(".")[0]
            return dotted(prefixes[head], prefix[len(head) :].removeprefix("."))

        def key(old: Node) -> Node:
            if type(old) is not str or old.startswith("."):
                return old
            prefix, _, name = old.rpartition(".")
            return dotted(module(prefix), name)

        items = [(key(old), part) for old, part in saved.items]
        # A module follows its wrapper, and takes its place.
        versions = {module(listed(str(old))): part for old, part in parts(saved.metadata).items()}
        metadata = MappingNode("ordered_dict", [*versions.items()]) if versions else saved.metadata
        modules = {module(old): recipe for old, recipe in self._recipes.items()}
        recipe = plain_node({**recipe_of(saved), "modules": modules}) if modules else saved.recipe
        return MappingNode(saved.type, items, metadata, recipe), []

    def _best(self, keys: _Keys, prefix: str, level: _Level) -> _Reading:
        """Read the `keys` under the saved `prefix` as those of `level`."""
        if (prefix, level) not in self._read:
            self._read[prefix, level] = self._choose(keys, prefix, level)
        return self._read[prefix, level]

    def _choose(self, keys: _Keys, prefix: str, level: _Level) -> _Reading:
        groups: dict[str, _Keys] = {}
        for key in keys:
            if len(key) > 1:
                groups.setdefault(key[0], []).append(key[1:])
        exact = self._exact(keys, groups, prefix, level)
        total = sum([bool(key[-1]) for key in keys])
        if not keys or exact.found == total > 0:
            return exact
        others, name = [], keys[0][0]
        is_alone = name in WRAPPERS and len(groups.get(name, ())) == len(keys)
        if is_alone and (name != "module" or may_wrap(self._recipes.get(prefix))):
            inner = self._best(groups[name], dotted(prefix, name), level)
            others.append(inner._replace(prefixes={prefix: level.prefix, **inner.prefixes}))
        if level.wraps:
            others.append(self._best(keys, prefix, level.children[level.wraps]))
        best = max(others, key=lambda reading: reading.found, default=exact)
        if best.found <= exact.found:
            # With nothing to go by, a load hook may yet know the keys under the wrapper.
            is_hopeless = not exact.found and groups.keys().isdisjoint(level.children)
            return best if is_hopeless else exact
        is_sure = best.found == total or name != "module" or level.wraps == name
        if exact.found and not (is_sure or prefix in self._recipes):
            return best._replace(doubts=[dotted(prefix, name)])
        return best

    def _exact(self, keys: _Keys, groups: dict[str, _Keys], prefix: str, level: _Level) -> _Reading:
        found = sum([len(key) == 1 and key[0] in level.names for key in keys])
        prefixes, doubts = {prefix: level.prefix}, []
        for name in groups.keys() & level.children.keys():
            inner = self._best(groups[name], dotted(prefix, name), level.children[name])
            found += inner.found
            prefixes |= inner.prefixes
            doubts += inner.doubts
        return _Reading(found, prefixes, sorted(doubts))
