"""OmegaConf's configs in a pickle, read without OmegaConf and without calling a resolver."""

import re
from typing import Any

from mmstore.contents.configs import FLAGS, MISSING, Config, Mark
from mmstore.contents.scalars import Scalar
from mmstore.contents.standard import defined_enum
from mmstore.contents.tree import MAX_DEPTH, Path
from mmstore.errors import UnsupportedError
from mmstore.formats.unpickling.builder import CONTAINER, Builder, Table
from mmstore.formats.unpickling.constructors import dict_of
from mmstore.formats.unpickling.parser import Call, Name

_CONTAINERS = {
    "omegaconf.dictconfig.DictConfig": dict,
    "omegaconf.listconfig.ListConfig": list,
    "omegaconf.tupleconfig.TupleConfig": tuple,
}
_UNION = "omegaconf.base.UnionNode"
_REFERENCE = re.compile(r"(?<!\\)\$\{(\.{0,100})([\w\-.\[\]]{1,1000})\}")
_RESOLVER = re.compile(r"(?<!\\)\$\{([\w.]{1,100}):([^${}]{0,1000})\}")
_MAX_HOPS = 16  # from one interpolation to the next


class _Reader:
    """Reads one config. References give their values, and are links too if it has no parent."""

    def __init__(self, top: Call, builder: Builder, depth: int) -> None:
        self._builder, self._depth = builder, depth
        parents = self._parents(top)
        self._is_part = bool(parents)
        self._keyed: dict[int, dict[str, Any]] = {}
        self._at: list[int] = []
        self.links: list[tuple[tuple[int, ...], str]] = []
        # What resolvers such as Hydra's `now` gave, and would not give again.
        cache = self._metadata([top, *parents][-1]).get("resolver_cache")
        self._cached = {
            (name, *args): value
            for name, calls in self._pairs(cache).items()
            for args, value in self._parts(calls)
            if type(args) is tuple and type(value) in (str, int, float, bool)
            if len(args) <= MAX_DEPTH and all(type(arg) is str for arg in args)
        }
        builder.dropped.append(top)

    def value(self, node: Any, owner: Any, path: Path, level: int = 0, hops: int = 0) -> Any:
        """Return the value of `node`, which is a part of the container `owner`."""
        if level > MAX_DEPTH or hops > _MAX_HOPS:
            raise UnsupportedError("a config refers to itself, or is nested too deeply")
        node = self._unwrapped(node)
        fields = self._fields(node)
        content = fields.get("_content", fields.get("_val", node))
        if type(content) is str and self._cached:
            content = self._with_cached(content)
        if type(content) is str and "${" in content:
            if hops or self._is_part:
                return self._resolved(content, owner, path, level + 1, hops + 1)
            return self._linked(content, owner, path, level)
        kind = _CONTAINERS.get(node.name) if type(node) is Call else None
        if kind is None or isinstance(content, str | None):
            return self._leaf(content, fields.get("fields"), path, level)
        self._builder.spend(CONTAINER)
        pairs: list[tuple[Any, Any]] = []
        for raw, part in self._parts(content):
            key = self._leaf(raw, None, path, level)
            self._at.append(len(pairs))
            pairs.append((key, self.value(part, node, (*path, key), level + 1, hops)))
            self._at.pop()
        flags: dict[str, Any] = {}
        for holder in [node, *(self._parents(node) if owner is None else ())]:
            own = self._pairs(self._metadata(holder).get("flags"))
            flags = {**own, **flags}
        mark = Mark({name: flags[name] for name in FLAGS if type(flags.get(name)) is bool})
        return Config(dict_of(pairs) if kind is dict else kind([p for _, p in pairs]), mark)

    def _leaf(self, raw: Any, members: Any, path: Path, level: int) -> Any:
        """`members` are the names and values of an enum, if the field is known to be one."""
        match raw:
            case Call("builtins.getattr", (Name() as kind, str(name))):
                known = defined_enum(kind)
                if name in self._pairs(members) or (known and name in known.__members__):
                    return Scalar("enum_member", f"{kind}:{name}")
            case Call(kind, (int() | str() | float() as value,)):
                known = None if members else defined_enum(kind)
                values = {m.name: m.value for m in known} if known else self._pairs(members)
                for name in [name for name, own in values.items() if own == value]:
                    return Scalar("enum_member", f"{kind}:{name}")
        return self._builder.build(raw, path, self._depth + level)

    def _linked(self, text: str, owner: Any, path: Path, level: int) -> Any:
        at = tuple(self._at)
        try:
            value = self._resolved(text, owner, path, level + 1, 1)
        except UnsupportedError:
            del self._at[len(at) :]
            return text
        self.links.append((at, text))
        return value

    def _with_cached(self, text: str) -> Any:
        def value(found: re.Match[str]) -> Any:
            args = [arg.strip() for arg in found[2].split(",")] if found[2] else []
            self._builder.spend(len(str(cached := self._cached.get((found[1], *args), found[0]))))
            return cached

        whole = _RESOLVER.fullmatch(text)
        return value(whole) if whole else _RESOLVER.sub(lambda found: str(value(found)), text)

    def _resolved(self, text: str, owner: Any, path: Path, level: int, hops: int) -> Any:
        def piece(found: re.Match[str]) -> str:
            if (place := self._find(found, owner)) is None:
                return found[0]
            value = self.value(*place, path, level, hops)
            if value == MISSING:
                return found[0]
            if not isinstance(value, str | int | float | None):
                raise UnsupportedError(f"{found[0]} in a config's text is no string or number")
            self._builder.spend(len(value := str(value)))
            return value

        self._builder.spend(len(text))
        if (whole := _REFERENCE.fullmatch(text)) and (place := self._find(whole, owner)):
            return self.value(*place, path, level, hops)
        new = _REFERENCE.sub(piece, text)
        is_nested = new != text and re.search(r"\$\{[^}]{0,1000}\$\{", text)
        return self.value(new, owner, path, level, hops) if is_nested else new

    def _find(self, reference: re.Match[str], owner: Any, hops: int = 0) -> tuple[Any, Any] | None:
        """Return the node that a reference leads to, and its container."""
        above, dots = [owner, *self._parents(owner)], len(reference[1])
        if dots > len(above) or hops > _MAX_HOPS:
            return None
        node = above[dots - 1]
        for key in re.findall(r"[\w-]+", reference[2]):
            fields = self._fields(self._unwrapped(node))
            text = fields.get("_content", fields.get("_val"))
            if type(text) is str and (alias := _REFERENCE.fullmatch(text)):
                node = (self._find(alias, owner, hops + 1) or (None,))[0]
            owner = self._unwrapped(node)
            if id(owner) not in self._keyed:
                parts = self._parts(self._fields(owner).get("_content"))
                self._keyed[id(owner)] = {str(k): p for k, p in parts if type(k) in (str, int)}
            if (node := self._keyed[id(owner)].get(key)) is None:
                return None
        return node, owner

    def _parents(self, node: Any) -> list[Call]:
        found: list[Call] = []
        while type(node := self._fields(node).get("_parent")) is Call and len(found) < MAX_DEPTH:
            found.append(node)
        return [parent for parent in found if parent.name != _UNION]

    def _unwrapped(self, node: Any) -> Any:
        is_union = type(node) is Call and node.name == _UNION
        return self._fields(node).get("_content") if is_union else node

    def _metadata(self, node: Any) -> dict[str, Any]:
        return self._fields(self._fields(node).get("_metadata"))

    def _fields(self, node: Any) -> dict[str, Any]:
        is_ours = type(node) is Call and node.name.startswith("omegaconf.")
        return self._pairs(node.state) if is_ours else {}

    def _pairs(self, raw: Any) -> dict[str, Any]:
        return {key: part for key, part in self._parts(raw) if type(key) is str}

    def _parts(self, raw: Any) -> list[tuple[Any, Any]]:
        if type(raw) is Call:
            parts = list(zip(raw.pairs[::2], raw.pairs[1::2], strict=False))
        else:
            parts = list(enumerate(raw)) if type(raw) in (list, tuple) else []
        self._builder.spend(1 + len(parts))
        return parts


def _read(call: Call, builder: Builder, path: Path, depth: int) -> Any:
    top = (reader := _Reader(call, builder, depth)).value(call, None, path)
    if type(top) is Config and reader.links:
        top.mark.links, top.mark.size = reader.links, top.size()
    return top


CONFIGS = Table({}, readers=dict.fromkeys(_CONTAINERS, _read))
