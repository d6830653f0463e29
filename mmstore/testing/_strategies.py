"""Hypothesis strategies for descriptions, tensors and networks."""

import math
import string
from typing import Any

import numpy as np

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    error.add_note("mmstore.testing needs mmstore's extra `testing`.")
    raise

from mmstore.api.repack import zeros
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES
from mmstore.tensor.tensor import Tensor

_SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 5, 7, 0]), max_size=4).map(tuple)
_DTYPES = st.sampled_from(list(DTYPES))
_DESCS = st.deferred(lambda: descs())
_TENSORS = st.deferred(lambda: tensors())
_KEYS = st.sampled_from(["w", "b", "w/b", "", "1", 1]) | st.text(max_size=4) | st.integers()
_VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(max_size=8),
    st.binary(max_size=8),
)


def descs(
    *,
    shapes: st.SearchStrategy[tuple[int, ...]] = _SHAPES,
    dtypes: st.SearchStrategy[Any] = _DTYPES,
) -> st.SearchStrategy[Desc]:
    """Draw row-major, permuted, blocked and strided layouts. No two elements share memory.

    Args:
        shapes: A strategy for shapes. By default they have up to four axes of 0 to 7 elements.
        dtypes: A strategy for dtypes. By default it draws from all that mmstore has.

    Returns:
        A strategy for `Desc`s.

    >>> from hypothesis import given, settings, strategies as st
    >>> from mmstore.testing import descs
    >>> @settings(max_examples=5, deadline=None, database=None)
    ... @given(descs(shapes=st.just((2, 3)), dtypes=st.just("int8")))
    ... def test_every_element_has_room(desc):
    ...     assert desc.nbytes >= 6
    >>> test_every_element_has_room()
    """
    return shapes.flatmap(lambda shape: st.builds(Desc, st.just(shape), dtypes, _layouts(shape)))


def tensors(*, descs: st.SearchStrategy[Desc] = _DESCS) -> st.SearchStrategy[Tensor]:
    """Draw writable tensors of arbitrary bits, so floats include NaNs. Padding and gaps are 0.

    Args:
        descs: A strategy for their `Desc`s, by default `descs()`.

    Returns:
        A strategy for `Tensor`s.

    >>> from hypothesis import given, settings
    >>> from mmstore.testing import tensors
    >>> @settings(max_examples=5, deadline=None, database=None)
    ... @given(tensors())
    ... def test_a_copy_has_the_same_bits(tensor):
    ...     assert tensor.copy().tobytes() == tensor.tobytes()
    >>> test_a_copy_has_the_same_bits()
    """
    return st.builds(_filled, descs, st.integers(0, 2**32))


def networks(
    *,
    tensors: st.SearchStrategy[Tensor] = _TENSORS,
    max_leaves: int = 8,
) -> st.SearchStrategy[dict[Any, Any]]:
    """Draw dicts that nest dicts, lists and tuples of arrays and plain values.

    An array is a NumPy array, or a `Tensor` if it is blocked. Some are tied, and some overlap.

    Args:
        tensors: A strategy for the tensors that the arrays view, by default `tensors()`.
        max_leaves: The most arrays and values in each entry of the top dict.

    Returns:
        A strategy for dicts.

    >>> from hypothesis import given, settings
    >>> from mmstore.testing import assert_round_trips, networks
    >>> @settings(max_examples=2, deadline=None, database=None)
    ... @given(networks(max_leaves=3))
    ... def test_it_is_saved_whole(network):
    ...     assert_round_trips(network)
    >>> test_it_is_saved_whole()
    """

    def nest(parts: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        lists = st.lists(parts, max_size=3)
        return st.dictionaries(_KEYS, parts, max_size=3) | lists | lists.map(tuple)

    def around(bases: list[Tensor]) -> st.SearchStrategy[dict[Any, Any]]:
        arrays = st.sampled_from([alias for base in bases for alias in _aliases(base)])
        parts = arrays | st.recursive(arrays | _VALUES, nest, max_leaves=max_leaves)
        return st.dictionaries(_KEYS, parts, min_size=2, max_size=5)

    return st.lists(tensors, min_size=1, max_size=3).flatmap(around)


@st.composite
def _layouts(draw: st.DrawFn, shape: tuple[int, ...]) -> str | tuple[int, ...] | None:
    form = draw(st.sampled_from(["row-major", "permuted", "strided", "blocked"]))
    if not shape or form == "row-major":
        return None
    order = draw(st.permutations(range(len(shape))))
    letters = string.ascii_lowercase[:12]  # a tag has no more
    if form == "strided" or len(shape) > len(letters):
        strides, step = [0] * len(shape), draw(st.integers(1, 2))
        for axis in order:
            strides[axis] = step * draw(st.sampled_from([1, -1]))
            step = step * max(1, shape[axis]) + draw(st.integers(0, 2))
        return tuple(strides)
    block = st.tuples(st.sampled_from([2, 3, 4, 8, 16]), st.sampled_from(order))
    blocks = draw(st.lists(block, min_size=1, max_size=3)) if form == "blocked" else []
    blocked = {axis for _, axis in blocks}
    outer = "".join(letters[a].upper() if a in blocked else letters[a] for a in order)
    return outer + "".join(f"{size}{letters[axis]}" for size, axis in blocks)


def _filled(desc: Desc, seed: int) -> Tensor:
    nbytes = math.prod(desc.shape) * desc.dtype.itemsize
    limit = 2 if desc.dtype.kind == "b" else 256
    tensor = zeros(desc)
    bits = np.random.default_rng(seed).integers(0, limit, nbytes, np.uint8)
    tensor[...] = np.ndarray(desc.shape, desc.dtype, bits)
    return tensor


def _aliases(tensor: Tensor) -> list[Any]:
    if tensor.desc.blocks:
        return [tensor]
    array = tensor.numpy()
    return [array, array.T, *([array[1:], array[::-2]] if array.ndim else [])]
