"""Questions about where a `Desc` puts its elements, and descriptions derived from others."""

import functools
import math

import numpy as np

from mmstore.errors import LayoutError, MismatchError
from mmstore.layout.desc import Desc, Shape, assemble, axis_order, digits, tag_strides
from mmstore.layout.dtypes import Array, DType, check_cast
from mmstore.layout.tags import Blocks, Tag, block_size, family_of, is_grouped_tag

# Interleaved strides are tested element by element up to this size, and presumed to clash above.
_EXACT_OVERLAP_LIMIT = 1 << 22

UNGROUPED = "ungrouped_shape"  # the attribute in which a grouped weight has torch's shape
_GROUPS_LAST = ("dcab", "decab", "defcab")  # `wigo`, `hwigo` and `dhwigo`, from `from_onednn`


def origin(desc: Desc) -> int:
    """Return how many elements lie before element zero, which negative strides move inward.

    >>> origin(Desc((2, 3), "int8", (3, -1)))
    2
    """
    if not desc.nbytes:
        return 0
    return sum(
        [(1 - n) * step for n, step in zip(desc.shape, desc.strides, strict=True) if step < 0]
    )


def axis_offsets(desc: Desc, axis: int, indices: Array | None = None) -> Array:
    """Return what int64 `indices` of `axis`, or else all, each add to `origin`, in elements.

    >>> axis_offsets(Desc((3, 2), "int8", "Ab2a"), 0).tolist()
    [0, 1, 4]
    """
    rest = np.arange(desc.shape[axis], dtype=np.int64) if indices is None else indices
    offsets = np.zeros_like(rest)
    for size, stride in digits(desc)[axis]:
        rest, value = np.divmod(rest, max(size, 1))
        offsets += value * stride
    return offsets


def is_dense(desc: Desc) -> bool:
    """Return whether elements and padding fill `nbytes` exactly once, with no axis reversed."""
    if not isinstance(desc.layout, tuple):
        return True
    filled = math.prod(desc.padded_shape) * desc.dtype.itemsize == desc.nbytes
    return filled and not origin(desc) and not overlaps_itself(desc)


def overlaps_itself(desc: Desc) -> bool:
    """Return whether two elements share an address, so that `desc` cannot be written to."""
    if not desc.nbytes:
        return False
    places = sorted((abs(step), size) for axis in digits(desc) for size, step in axis if size > 1)
    reach = 1
    for step, size in places:
        if step < reach:
            break
        reach += step * (size - 1)
    else:
        return False
    count = math.prod(desc.padded_shape)
    if count > min(_EXACT_OVERLAP_LIMIT, desc.nbytes // desc.dtype.itemsize):
        return True
    offsets = functools.reduce(np.add.outer, (np.arange(size) * step for step, size in places))
    return bool(np.unique(offsets).size < count)


def padding_key(desc: Desc) -> object:
    """Return what a cache of plans needs beside a target: equal ones may differ in padding."""
    return desc.blocks and (desc.strides, desc.blocks)


def packed(desc: Desc, *, shape: Shape | None = None, dtype: DType | None = None) -> Desc:
    """Return a dense `Desc` with the axis order and blocks of `desc`.

    Gaps close and reversed axes turn forward. A broadcast has no order, so it becomes row-major.

    >>> packed(Desc((2, 3), "int8", (1, -10)))
    Desc((2, 3), 'int8', (1, 2))
    """
    shape = desc.shape if shape is None else shape
    dtype = desc.dtype if dtype is None else dtype
    if not isinstance(desc.layout, tuple):
        same = (shape, dtype) == (desc.shape, desc.dtype)
        return desc if same else Desc(shape, dtype, desc.layout)
    if shape == desc.shape and is_dense(desc) and min(desc.strides, default=0) >= 0:
        return desc if dtype == desc.dtype else assemble(shape, dtype, desc.strides, desc.blocks)
    broadcast = any(n > 1 and not step for n, step in zip(desc.shape, desc.strides, strict=True))
    order = tuple(range(len(shape))) if broadcast else axis_order(desc)
    return strided(shape, dtype, tag_strides(shape, Tag(order, desc.blocks)), desc.blocks)


@functools.lru_cache(4096)
def strided(shape: Shape, dtype: DType, strides: Shape, blocks: Blocks = ()) -> Desc:
    """Return the `Desc` with these strides, which says `layout=None` if they are row-major."""
    if not blocks and strides == tag_strides(shape, Tag(tuple(range(len(shape))), ())):
        return Desc(shape, dtype)
    return assemble(shape, dtype, strides, blocks)


def ungrouped_shape(desc: Desc) -> Shape | None:
    """Return the shape that torch gives grouped weights, if `desc` can be those of oneDNN.

    >>> ungrouped_shape(Desc((2, 16, 8, 3, 3))), ungrouped_shape(Desc((2, 16, 8), layout="oiw"))
    ((32, 8, 3, 3), None)
    """
    if not 4 <= len(desc.shape) <= 6 or (
        family_of(desc.layout) and not is_grouped_tag(desc.layout)
    ):
        return None
    return (desc.shape[0] * desc.shape[1], *desc.shape[2:])


def split_groups(desc: Desc, groups: int, outputs: int) -> Desc | None:
    """Return `desc` with its first axis as two, or `None` if a block would lie in two groups.

    >>> split_groups(Desc((6, 5, 3), "int8"), 2, 3)
    Desc((2, 3, 5, 3), 'int8')
    """
    count, rest = divmod(outputs, block_size(desc.blocks, 0))
    if rest and groups > 1:
        return None
    shape, strides = (groups, outputs, *desc.shape[1:]), (count * desc.strides[0], *desc.strides)
    blocks = tuple([(axis + 1, size) for axis, size in desc.blocks])
    return strided(shape, desc.dtype, strides, blocks)


def says_groups(desc: Desc) -> bool:
    """Return whether the layout of `desc` is a sign of groups, which its shape alone is not."""
    return is_grouped_tag(desc.layout) or bool(desc.blocks) or desc.layout in _GROUPS_LAST


def groups_remedy(source: Desc, target: Desc) -> str:
    """Return words for the end of a message, if the shapes differ only by an axis of groups."""
    if ungrouped_shape(target) != source.shape and ungrouped_shape(source) != target.shape:
        return ""
    old, new = (target, source) if source.blocks and not target.blocks else (source, target)
    return f". If this is a grouped convolution's weight, reshape {old.shape} to {new.shape}"


def check_copy(source: Desc, target: Desc) -> None:
    """Raise the error that copying `source` into `target` would."""
    if source.shape != target.shape:
        remedy = groups_remedy(source, target)
        if ungrouped_shape(target) == source.shape and not says_groups(target):
            remedy += ", or give the Desc a grouped tag such as 'goihw'"
        raise MismatchError(
            f"cannot copy shape {source.shape} into {target.shape}; shapes are logical, "
            f"so they must be equal whatever the layouts{remedy}"
        )
    check_cast(source.dtype, target.dtype)
    if not is_dense(target) and overlaps_itself(target):
        raise LayoutError(
            f"cannot write to {target}: its elements share memory, as in a broadcast; "
            "pass a dense target"
        )


def is_byte_copy(source: Desc, target: Desc) -> bool:
    """Return whether copying the bytes is all that it takes: no gap to skip, no padding to zero."""
    unpadded = source.padded_shape == target.padded_shape == target.shape
    return unpadded and source == target and is_dense(target)


def is_elementwise(old: Desc, new: Desc) -> bool:
    """Return whether both have the same elements in the same places, and nothing else."""
    if old == new or old.shape != new.shape:
        return is_byte_copy(old, new)
    return is_dense(old) and is_byte_copy(packed(old, dtype=new.dtype), new)
