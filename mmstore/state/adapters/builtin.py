"""Stateful types that are no framework's: random generators, deques, partials, a config's lists."""

import collections
import functools
import random
import sys
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import Any

import numpy as np

from mmstore.contents.configs import config_like, is_config, note_foreign
from mmstore.contents.partials import (
    NamedFunction,
    function_named,
    functions_in,
    is_partial,
    name_of,
    short_name,
    with_functions,
)
from mmstore.contents.tree import (
    ABSENT,
    MappingNode,
    Node,
    children,
    decode,
    is_partial_node,
    parts,
)
from mmstore.errors import an
from mmstore.state.protocol import Replaceable, State

_GENERATORS = ("random.Random", "numpy.Generator", "numpy.BitGenerator", "numpy.RandomState")
_SEEDS = "numpy.SeedSequence"
_MAX_POOL = 1 << 10  # words of a seed sequence, which takes their square to mix. NumPy's has 4
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def state_of(value: Any, saved: Node) -> State | None:
    """Return the state of a generator or a deque. A module stands for its global generator."""
    if hasattr(type(value), "load_state_dict"):  # a subclass that knows better
        return None
    if isinstance(value, collections.deque):
        tree = {"items": Replaceable(list(value)), "maxlen": value.maxlen}
        return State(tree, lambda new: _refill(value, new["items"], new["maxlen"]), type="deque")
    if saved is not ABSENT and is_config(value) and isinstance(value, Sequence):
        return State(Replaceable([p for _, p in children(value)]), lambda new: _assign(value, new))
    if is_partial_node(saved) and is_partial(value):
        return _partial_state(value, saved)
    if value is random or (
        isinstance(value, random.Random) and type(value) is not random.SystemRandom
    ):
        fields = {"state": value.getstate()}
        return whole("random.Random", fields, lambda new: value.setstate(new.getstate()), saved)
    module = sys.modules.get("numpy.random")
    if module is None:
        return None
    if value is module or isinstance(value, module.RandomState):
        fields = _listed(value.get_state(legacy=False))
        restore = lambda new: value.set_state(new.get_state(legacy=False))  # noqa: E731
        return whole("numpy.RandomState", fields, restore, saved, "bit_generator")
    if isinstance(value, module.Generator | module.BitGenerator):
        kind = "numpy.Generator" if isinstance(value, module.Generator) else "numpy.BitGenerator"
        return _generator_state(kind, _bits(value), saved)
    if isinstance(value, module.SeedSequence):
        fields = _listed(value.state)
        return whole(_SEEDS, fields, lambda new: type(new).__init__(value, **new.state), saved)
    return None


def _partial_state(value: Any, saved: Node) -> State:
    """The arguments are the source's. A function that is not known must be among the target's."""
    own = {name: found[0] for name, found in functions_in(value).items() if len(found) == 1}
    name = str(parts(saved).get("func"))

    def own_function(part: Any) -> Any:
        return own.get(short_name(part.name), part) if isinstance(part, NamedFunction) else part

    function = own_function(function_named(name))

    def objections() -> Iterator[str]:
        if isinstance(function, NamedFunction) and function != value.func:
            yield (
                f"it is a partial of {name}, which has not been given to mmstore.register, and "
                f"the target is one of {name_of(value.func)}"
            )

    def restore(new: dict[str, Any]) -> Any:
        args, keywords = with_functions((new["args"], new["keywords"]), own_function)
        return functools.partial(function, *args, **keywords)

    tree = {"args": Replaceable(value.args), "keywords": Replaceable(dict(value.keywords))}
    return State(tree, restore, objections=objections, ignored=("func",))


def _generator_state(kind: str, bits: Any, saved: Node) -> State:
    """The seed sequence decides what `spawn` gives. A source may lack it."""

    def restore(new: Any) -> None:
        seeds = (_bits(new) if "seed_seq" in parts(saved) else bits).seed_seq
        bits.__setstate__((_bits(new).state, seeds))

    fields = _listed({**bits.state, "seed_seq": getattr(bits.seed_seq, "state", None)})
    return whole(kind, fields, restore, saved, "bit_generator")


def is_generator(node: Node) -> bool:
    """Return whether `node` is a random generator of any library."""
    return isinstance(node, MappingNode) and node.type in (*_GENERATORS, _SEEDS, "torch.Generator")


def whole(
    kind: str,
    fields: dict[str, Any],
    restore: Callable[[Any], Any],
    saved: Node,
    *same: str,
) -> State:
    """Return the state of a value that is stored as `fields`, and made anew when it is loaded.

    The source must hold the same `kind` of value, and agree on the fields named in `same`.
    """

    def objections() -> Iterator[str]:
        if not isinstance(saved, MappingNode) or saved.type != kind:
            yield f"the target is {an(kind)}, and the source is not"
            return
        for key in same:
            if (theirs := decode(parts(saved).get(key))) != fields[key]:
                yield f"its {key} is {theirs}, the target's {fields[key]}"

    return State(Replaceable(fields), restore, type=kind, objections=objections, copies=True)


def build(kind: str, fields: dict[str, Any]) -> Any:
    """Return the value that `fields` describe, or `fields` if `kind` is not one of these."""
    if kind == "deque":
        return collections.deque(fields["items"], fields["maxlen"])
    if kind == "random.Random":
        generator = random.Random(0)
        generator.setstate(fields["state"])
        return generator
    if kind == _SEEDS:
        return _seed_sequence(fields)
    if kind not in _GENERATORS or fields["bit_generator"] not in _BIT_GENERATORS:
        return fields
    bits = getattr(np.random, fields["bit_generator"])(0)
    # NumPy trusts these, and would read outside its buffers.
    for position, limit in ((fields["state"].get("pos"), 624), (fields.get("buffer_pos"), 4)):
        if not 0 <= (position or 0) <= limit:
            raise ValueError(f"position {position} is out of range")
    if kind == "numpy.RandomState":
        legacy = np.random.RandomState(bits)
        legacy.set_state(fields)
        return legacy
    seeds = fields.pop("seed_seq", None)  # without one, `spawn` raises
    bits.__setstate__((fields, seeds and _seed_sequence(seeds)))
    return np.random.Generator(bits) if kind == "numpy.Generator" else bits


def _seed_sequence(fields: dict[str, Any]) -> Any:
    if fields["pool_size"] > _MAX_POOL:
        raise ValueError(f"a pool of more than {_MAX_POOL:,} words is past the limit")
    return np.random.SeedSequence(**fields)


def _assign(config: Any, items: Any) -> Any:
    if not isinstance(items, list | tuple | dict):
        return items if items is not None else type(config)(None)
    is_list = isinstance(items, list) and isinstance(config, MutableSequence)
    if is_config(config, "readonly") or not is_list:
        return config_like(config, items)
    config.clear()  # assigning to a slice would resolve the interpolations
    config.extend(items)
    note_foreign(config, items)
    return None


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _listed(state: Any) -> Any:
    """Return `state` with lists for its arrays, which are no tensors of the network."""
    if isinstance(state, dict):
        return {key: _listed(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _refill(old: collections.deque[Any], items: Any, maxlen: int | None) -> Any:
    if old.maxlen != maxlen:
        return collections.deque(items, maxlen)
    old.clear()
    old.extend(items)
    return None
