"""Which tensors a delta can take from a base, and which one there each is likely a version of.

A wrong guess costs only time, since bytes are compared, and a block that gains nothing is whole.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mmstore.contents.aliasing import Packing
from mmstore.contents.names import WRAPPERS
from mmstore.contents.table import Table
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import dtype_name
from mmstore.layout.geometry import is_dense

# A base may have another of these than its delta, as when a model is trained in a wider type.
_CASTABLE = {"float16", "bfloat16", "float32"}
_IGNORED = {*WRAPPERS, "base_layer"}  # the last is where PEFT keeps the layer that it adapts


def can_serve(old: Desc, new: Desc) -> bool:
    """Return whether a tensor described by `old` can be the base of one described by `new`."""
    names = {dtype_name(old.dtype), dtype_name(new.dtype)}
    return old.shape == new.shape and (len(names) == 1 or names <= _CASTABLE)


def fills(desc: Desc, nbytes: int) -> bool:
    """Return whether a tensor is all of a storage, as views that overlap in part are not."""
    return 0 < desc.nbytes == nbytes and is_dense(desc)


def fillers(packing: Packing) -> Iterator[tuple[str, Desc, int]]:
    """Yield the name, the stored form and the storage of each tensor that `fills` that."""
    for name, desc, number in zip(packing.table, packing.descs, packing.numbers, strict=True):
        if fills(desc, packing.sizes[number]):
            yield name, desc, number


def counterparts(names: Sequence[str], descs: Sequence[Desc], base: Table) -> dict[str, str]:
    """Return what some tensors are called in `base`: the same, or else under other prefixes."""
    whole, endings = defaultdict[object, list[str]](list), defaultdict[object, list[str]](list)
    ours = set(names)
    for name in [name for name in base if name not in ours]:
        for start in range(len(key := _key(name))):
            (endings if start else whole)[key[start:]].append(name)

    def candidates(name: str) -> Iterator[str]:
        if name in base:
            yield name
            return
        for start in range(len(key := _key(name))):
            yield from whole.get(key[start:], ())
        yield from endings.get(key, ())

    found = {}
    for name, desc in zip(names, descs, strict=True):
        for source in candidates(name):
            if can_serve(base.desc(source), desc):
                found[name] = source
                break
    return found


def _key(name: str) -> tuple[str, ...]:
    """Return the parts of a name that tell which layer it is.

    >>> _key("net/module.fc.base_layer.weight")
    ('net', 'fc', 'weight')
    """
    return tuple([part for part in re.split("[/.]", name) if part not in _IGNORED])
