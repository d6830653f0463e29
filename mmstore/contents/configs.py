"""OmegaConf's configs as marked containers, without the secrets that they read with `oc.env`."""

import copy
import enum
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from mmstore.contents.scalars import Scalar
from mmstore.contents.standard import member_text
from mmstore.optional import if_imported

FLAGS = ("struct", "readonly", "allow_objects")
MISSING = "???"
# The resolver, its name before OmegaConf 2.1, or one whose name is computed.
_ENVIRONMENT = re.compile(r"oc\.env|\$\{\s*env\s*:|\$\{[\w.\s]*\$\{[^}]*\}[\w.\s]*:")
_UNRESOLVABLE = "${mmstore.no_such_resolver:}"
_FROZEN = "mmstore.frozen"  # flags a config that only `frozen` has made read-only
_FOREIGN = "mmstore.foreign "  # starts a flag whose name has an interpolation from a file
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_DOTS = re.compile(r"\$\{\s*(\.*)")


class Mark(msgspec.Struct, omit_defaults=True):
    """What tells a config from a container: its flags, and for the outermost its `links`.

    A link has the positions that lead to a value, and the interpolation that gave it. They hold
    only while the config has `size` parts, which a selection changes.
    """

    omegaconf: dict[str, bool]
    links: list[tuple[tuple[int, ...], str]] = []
    size: int = 0


@dataclass(slots=True, eq=False)
class Config:
    """A config as data: a dict, a list or a tuple of `parts`, whose text is OmegaConf's source."""

    parts: Any
    mark: Mark

    def items(self) -> list[tuple[Any, Any]]:
        """Return each key or index, and its part."""
        return list(self.parts.items() if type(self.parts) is dict else enumerate(self.parts))

    def size(self) -> int:
        """Return how many parts there are, at any depth."""
        return sum([1 + (p.size() if type(p) is Config else 0) for _, p in self.items()])

    def plain(self, links: Mapping[tuple[int, ...], str] = {}, at: tuple[int, ...] = ()) -> Any:
        """Return plain containers, with the text in `links` at each of those positions."""
        parts = {
            key: links.get((*at, n)) or (p.plain(links, (*at, n)) if type(p) is Config else p)
            for n, (key, p) in enumerate(self.items())
        }
        return parts if type(self.parts) is dict else type(self.parts)(parts.values())


def is_config(value: Any, flag: str | None = None) -> bool:
    """Return whether `value` is a config of OmegaConf's, with `flag` set if one is named."""
    is_one = isinstance(value, if_imported("omegaconf", "Container"))
    return is_one and (flag is None or bool(value._get_flag(flag)))


def config_part(config: Any, key: Any) -> Any:
    """Return `config[key]`, or the text of a value that is missing or cannot be resolved."""
    try:
        return config[key]
    except sys.modules["omegaconf"].errors.OmegaConfBaseException:
        return config._get_node(key)._value()


def config_children(config: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each key or index of `config`, and its part. An interpolation is its text.

    What is made from these then has no secret from the environment, which a save would write.
    """
    for key in _keys(config):
        node = config._get_node(key)
        yield key, node._value() if node._is_interpolation() else config_part(config, key)


def _keys(config: Any) -> list[Any]:
    return list(config if isinstance(config, Mapping) else range(len(config)))


def flags_of(config: Any, *, inherited: bool = True) -> dict[str, bool]:
    """Return the flags that `config` has, with or without those of its parents."""
    get = config._get_flag if inherited else config._get_node_flag
    names = [name for name in FLAGS if name != "readonly" or not get(_FROZEN)]
    return {name: bool(flag) for name in names if (flag := get(name)) is not None}


def plain_config(config: Any) -> Any:
    """Return the parts of `config` to save, as dicts and lists."""
    data = config_data(config)
    return data.plain() if type(data) is Config else data


def config_data(config: Any) -> Any:
    """Return what is saved of `config`: a `Config`, unless all of it is `None` or missing.

    Interpolations are resolved, since they may refer to a parent that is not saved, or call a
    resolver that will give another value. Those that only refer to other saved keys become links.
    Those that fail, or depend on an environment variable or on a resolver that a file gave, even
    through other keys, stay as text.
    """
    if isinstance(content := config._value(), str | None):
        return content
    links: list[tuple[tuple[int, ...], str]] = []
    is_whole = config._get_parent() is None

    def data(node: Any, masked: Callable[[], Any], at: tuple[int, ...] | None) -> Config:
        """`at` is `None` inside what an interpolation gave."""
        parts = {}
        for position, key in enumerate(_keys(node)):
            here = None if at is None else (*at, position)
            twin = functools.cache(lambda key=key: masked()[key])
            if (child := node._get_node(key))._is_interpolation():
                try:
                    kind, value = type(twin()), node[key]  # in this order, to read no secret
                except sys.modules["omegaconf"].errors.OmegaConfBaseException:
                    parts[key] = child._value()
                    continue
                # A field of a structured config converts what it refers to.
                if here and kind is type(value) and _is_link(child._value(), len(here), is_whole):
                    links.append((here, child._value()))
                here = None
            elif child._is_missing():
                parts[key] = MISSING
                continue
            else:
                value = node[key]
            parts[key] = data(value, twin, here) if is_config(value) else _source(value)
        mark = Mark(flags_of(node, inherited=node is config))
        if isinstance(node, Mapping):
            return Config({_member(key): part for key, part in parts.items()}, mark)
        is_tuple = type(node).__name__ == "TupleConfig"
        return Config((tuple if is_tuple else list)(parts.values()), mark)

    top = data(config, functools.cache(lambda: guarded(config)), ())
    if links:
        top.mark.links, top.mark.size = links, top.size()
    return top


def _is_link(text: str, depth: int, is_whole: bool) -> bool:
    """Return whether an interpolation calls no resolver, and refers to no parent."""
    if re.search(r"\$\{[^}]*:", text):
        return False
    return is_whole or all(0 < len(dots) <= depth for dots in _DOTS.findall(text))


def _member(value: Any) -> Any:
    return Scalar("enum_member", member_text(value)) if isinstance(value, enum.Enum) else value


def _source(value: Any) -> Any:
    """Return what OmegaConf must be given to hold `value`."""
    if isinstance(value, enum.Enum) or not isinstance(value, str):
        return _member(value)
    if type(value).__name__ == "_EscapedMissing":
        return f"\\{value}"
    return _OPENING.sub(r"\1\1\\${", value)


def guarded(config: Any, *, environment: bool = False) -> Any:
    """Return a copy of `config` and its parents, in which a resolver that a file gave raises.

    So does reading the `environment`, unless that is allowed.
    """
    api = sys.modules["omegaconf"].OmegaConf
    foreign = {*_foreign(config._get_root()), *_foreign(config)}

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: masked(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(masked, value))
        if not (isinstance(value, str) and "${" in value):
            return value
        is_secret = not environment and _ENVIRONMENT.search(value)
        return _UNRESOLVABLE if is_secret or value in foreign else value

    def copied(node: Any) -> Any:
        parent = node._get_parent()
        while not (parent is None or is_config(parent)):  # the node of a field that is a union
            parent = parent._get_parent()
        return api.create(
            masked(api.to_container(node)),
            parent=None if parent is None else copied(parent),
            flags={"allow_objects": True},
        )

    return copied(config)


def note_foreign(config: Any, value: Any) -> None:
    """Record in `config` that the resolvers in `value` come from a file, so that we call none.

    Flags hold the texts, since they follow a config through copies and merges.
    """
    if texts := set(_resolver_texts(value)):
        config._get_root()._set_flag([_FOREIGN + text for text in texts], True)


def _resolver_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from [value] if ":" in value.partition("${")[2] else ()
    elif is_config(value):
        yield from _resolver_texts(sys.modules["omegaconf"].OmegaConf.to_container(value))
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _resolver_texts(part)


def _foreign(config: Any) -> Iterator[str]:
    yield from [n.removeprefix(_FOREIGN) for n in config._metadata.flags if n.startswith(_FOREIGN)]
    for key in () if isinstance(config._value(), str | None) else _keys(config):
        if is_config(child := config._get_node(key)):
            yield from _foreign(child)


def make_config(data: Config) -> Any:
    """Return the config, or plain containers if OmegaConf is not installed. Nothing is resolved."""
    try:
        omegaconf = importlib.import_module("omegaconf")
    except ImportError:
        return data.plain()
    parts = data.plain(dict(data.mark.links) if data.mark.size == data.size() else {})
    try:
        try:
            config = omegaconf.OmegaConf.create(parts)
        except omegaconf.errors.UnsupportedValueType:
            config = omegaconf.OmegaConf.create(parts, flags={"allow_objects": True})
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ValueError(str(error)) from None
    _set_flags(config, data)
    note_foreign(config, parts)
    return config


def _set_flags(config: Any, data: Config) -> None:
    for key, part in data.items():
        if type(part) is Config and is_config(child := config._get_node(key)):  # and is no link
            _set_flags(child, part)
    for name in data.mark.omegaconf.keys() & FLAGS:
        config._set_flag(name, data.mark.omegaconf[name])


def config_like(config: Any, parts: Any) -> Any:
    """Return a new config of a dict or a sequence of `parts`, with the flags of `config`."""
    return make_config(Config(parts, Mark(flags_of(config))))


def frozen(config: Any) -> Any:
    """Return `config`, or a copy of it, that cannot be changed and is saved as it was."""
    if not is_config(config, "readonly"):
        (config := copy.deepcopy(config))._set_flag(["readonly", _FROZEN], True)
    return config
