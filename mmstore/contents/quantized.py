"""Telling the parts of a quantized tensor from weights in their own right."""

import re
from collections.abc import Iterator, Mapping
from typing import TypeGuard

from mmstore.contents.tree import MappingNode, Node

SUBCLASS = "torch.subclass"  # the type of a wrapper tensor, whose pairs are its inner tensors
BNB_STATE = ".quant_state.bitsandbytes__"  # follows the name of a 4-bit weight, before its type
BNB_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_COMPOSITE = (SUBCLASS, "torch.packed_linear", "torch.packed_cell")
_SCALE = re.compile(r"(^|[/.])(SCB|_packed_params/[01])$")


def is_subclass(node: Node) -> TypeGuard[MappingNode]:
    """Return whether `node` is a wrapper subclass of torch's `Tensor`."""
    return type(node) is MappingNode and node.type == SUBCLASS


def is_composite(node: MappingNode) -> bool:
    """Return whether the tensors in `node` are one value, whose class decides their dtypes."""
    return node.type in _COMPOSITE


def scales(names: Mapping[str, object]) -> Iterator[str]:
    """Yield the names under which torch's and bitsandbytes' quantized layers keep their parts.

    >>> list(scales(dict.fromkeys(["a.scale", "a.zero_point", "b.scale", "c.SCB"])))
    ['a.scale', 'c.SCB']
    """
    for name in names:
        if BNB_STATE in name:
            yield from (name.rpartition(BNB_STATE)[0] + part for part in ("", *BNB_PARTS))
        elif _SCALE.search(name) or (name[-5:] == "scale" and name[:-5] + "zero_point" in names):
            yield name
