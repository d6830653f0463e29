"""Changing the parts of dicts, lists, tuples and namespaces, in place wherever that can be done."""

import argparse
import collections
import copy
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from mmstore.contents.configs import config_like, guarded, is_config, note_foreign
from mmstore.contents.tree import ABSENT, SCALARS, MappingNode, Node, SequenceNode, children

_STORED_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)


class Interpolations:
    """Fills configs, and keeps each interpolation that gives the saved value once all are full."""

    def __init__(self) -> None:
        self._kept: list[tuple[Any, Any, Any]] = []
        self._lists: list[tuple[Any, Any]] = []

    def watch(self, value: Any) -> None:
        """Remember the interpolations of a config's list, whose items are all replaced."""
        if is_config(value) and not isinstance(value, Mapping):
            self._lists.append((value, sys.modules["omegaconf"].OmegaConf.to_container(value)))

    def fill(self, config: Any, changed: dict[Any, Any]) -> Any:
        """Like `put_parts`, but for the interpolations, which wait for `settle`."""
        is_computed = sys.modules["omegaconf"].OmegaConf.is_interpolation
        note_foreign(config, changed)
        keys = [] if is_config(config, "readonly") else [k for k in config if k in changed]
        self._kept += [(config, k, changed.pop(k)) for k in keys if is_computed(config, k)]
        return put_parts(config, changed)

    def settle(self) -> None:
        """Replace those that give another value. That may change what the rest give."""
        for config, old in self._lists:
            self._kept += _put_back(config, old)
        self._kept = [(c, k, new) for c, k, new in self._kept if c._get_node(k)._value() != new]
        while stale := self._stale():
            self._kept = [entry for entry in self._kept if all(entry is not s for s in stale)]
            for config, key, value in stale:
                config[key] = value

    def _stale(self) -> list[tuple[Any, Any, Any]]:
        """One may now refer to a resolver from the file, so each is first tried on a copy."""
        configs = {id(config): config for config, _, _ in self._kept}
        copies = {at: guarded(config, environment=True) for at, config in configs.items()}

        def plain(part: Any, resolve: bool = True) -> Any:  # since `==` on a config resolves it
            api = sys.modules["omegaconf"].OmegaConf
            return api.to_container(part, resolve=resolve) if is_config(part) else part

        def gives(config: Any, key: Any, value: Any) -> bool:
            try:
                plain(copies[id(config)][key])
                return bool(plain(config[key]) == plain(value, resolve=False))
            except sys.modules["omegaconf"].errors.OmegaConfBaseException:
                return False

        return [entry for entry in self._kept if not gives(*entry)]


def _put_back(config: Any, old: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Give `config` the interpolations in the plain `old`. Yield each place, and what it held."""
    api = sys.modules["omegaconf"].OmegaConf
    if not isinstance(old, dict | list) or is_config(config, "readonly"):
        return
    if type(new := api.to_container(config)) is not type(old):
        return
    texts = dict(children(old))
    for key, value in children(new):
        if is_config(child := config._get_node(key)) and isinstance(texts.get(key), dict | list):
            yield from () if isinstance(value, str) else _put_back(child, texts[key])
        elif isinstance(text := texts.get(key), str) and "${" in text:
            config[key] = text
            yield config, key, value


def put_parts(container: Any, changed: dict[Any, Any]) -> Any:
    """Return `container` with some parts changed: itself if it can change, or else a new one."""
    if not changed:
        return container
    is_mutable = isinstance(container, MutableMapping | argparse.Namespace | list)
    if is_mutable and not is_config(container, "readonly"):
        table = vars(container) if isinstance(container, argparse.Namespace) else container
        for key, part in changed.items():
            table[key] = part
        return container
    return remade(container, {**dict(children(container)), **changed})


def remade(like: Any, parts: dict[Any, Any]) -> Any:
    """Return a new container of the class of `like`, which holds `parts`."""
    if isinstance(like, collections.defaultdict | argparse.Namespace):
        new = copy.copy(like)
        table = new if isinstance(new, dict) else vars(new)
        table.clear()
        table.update(parts)
        return new
    if is_config(like):
        return config_like(like, parts)
    if isinstance(like, Mapping):
        return type(like)(parts)  # type: ignore[call-arg]
    return getattr(like, "_make", type(like))(parts.values())


def alike(value: Any, saved: Any) -> Any:
    """Return `saved` with the classes that a file cannot hold and that `value` has in their place.

    >>> alike([collections.defaultdict(lambda: 7)], [{"a": 1}])[0]["b"]
    7
    """
    return of_class(value, with_alike_parts(value, saved))


def with_alike_parts(value: Any, saved: Any) -> Any:
    """Like `alike`, for all but the outermost container."""
    if is_config(value) or is_config(saved):  # whose parts have no classes, and may not resolve
        return saved
    if isinstance(value, Mapping) and isinstance(saved, Mapping):
        factory = getattr(value, "default_factory", None) if isinstance(value, dict) else None
        inner = {
            key: alike(value[key] if key in value else factory and factory(), part)
            for key, part in saved.items()
            if isinstance(part, dict | list | tuple)
        }
    elif isinstance(value, list | tuple) and isinstance(saved, list | tuple):
        pairs = zip(value, children(saved), strict=False)
        inner = {key: alike(old, part) for old, (key, part) in pairs if type(old) not in SCALARS}
    else:
        return saved
    before = dict(children(saved)) if inner else {}
    changed = {key: part for key, part in inner.items() if part is not before[key]}
    return put_parts(saved, changed)


def of_class(value: Any, saved: Any) -> Any:
    """Return the container `saved` as one of the class of `value`, if it was saved without one."""
    if hasattr(value, "_make") and getattr(saved, "_fields", None) == value._fields:
        return value._make(saved)
    if type(saved) is dict and isinstance(value, Mapping) and type(value) not in _STORED_MAPPINGS:
        with suppress(TypeError):  # its constructor takes something else
            if list(new := remade(value, saved)) == list(saved):
                return new
    return saved


def refill(value: Any, saved: Any) -> Any:
    """Return `saved`, in `value` itself where others may hold a reference to that."""
    if isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    elif type(value) is dict and isinstance(saved, collections.defaultdict):
        return saved
    elif isinstance(value, MutableMapping) and isinstance(saved, MutableMapping):
        value.clear()
        put_parts(value, dict(saved))  # `update` would pass a subclass's `__setitem__` by
    elif isinstance(value, set) and isinstance(saved, set):
        value.clear()
        value.update(saved)
    elif isinstance(value, argparse.Namespace) and isinstance(saved, argparse.Namespace):
        refill(vars(value), vars(saved))
    else:
        return of_class(value, saved)
    return value


def hollow(node: Node) -> Node:
    """Return the node of the same container with `None` for every part."""
    if isinstance(node, SequenceNode):
        return SequenceNode(node.type, [None] * len(node.items), node.fields)
    if isinstance(node, MappingNode):
        return MappingNode(
            node.type,
            [(key, None) for key, part in node.items if part is not ABSENT],
            node.metadata,
        )
    return node
