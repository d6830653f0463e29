"""Attributes between Zarr's JSON and mmstore's typed nodes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmstore.contents.scalars import Scalar, scalar_value
from mmstore.contents.tree import MappingNode, Node, SequenceNode, encode_attrs

# The group attribute that holds a `Record`. xarray leaves out those that start with "_nc", and
# would otherwise copy it to each dataset computed from this one, of which it is not true.
RECORD = "_nc_mmstore"

# The store's attribute that has those of each array of strings, which is no tensor to carry them.
STRINGS = "zarr_strings"

_NO_JSON = object()


def split(attrs: Mapping[str, Node]) -> tuple[dict[str, Any], dict[str, Node]]:
    """Return what Zarr's users see of `attrs`, and those that it does not give back exactly.

    >>> shown, inexact = split(encode_attrs({"a": [1], "b": (2,), "c": b"3"}))
    >>> shown, list(inexact)
    ({'a': [1], 'b': [2]}, ['b', 'c'])
    """
    shown = {key: value for key, node in attrs.items() if (value := _json(node)) is not _NO_JSON}
    shown.pop(RECORD, None)
    shown.pop(STRINGS, None)
    back = encode_attrs(shown)
    return shown, {k: node for k, node in attrs.items() if k not in back or back[k] != node}


def merge(found: Mapping[str, Node], exact: Mapping[str, Node]) -> dict[str, Node]:
    """Undo `split`. Where another program has changed an attribute since, its value counts."""
    shown = encode_attrs(split(exact)[0])
    kept = {key: node for key, node in exact.items() if found.get(key) == shown.get(key)}
    return {**found, **kept}


def _json(node: Node) -> Any:
    if isinstance(node, SequenceNode):
        items = [_json(item) for item in node.items]
        return _NO_JSON if any(item is _NO_JSON for item in items) else items
    if isinstance(node, MappingNode):
        pairs = {k: _json(value) for k, value in node.items if isinstance(k, str)}
        whole = len(pairs) == len(node.items) and all(v is not _NO_JSON for v in pairs.values())
        return pairs if whole else _NO_JSON
    if isinstance(node, Scalar) and node.type.startswith("numpy."):
        scalar: np.generic = scalar_value(node, False)
        value = scalar.item()
        return value if not isinstance(value, complex) and math.isfinite(value) else _NO_JSON
    return node if isinstance(node, bool | int | float | str | None) else _NO_JSON
