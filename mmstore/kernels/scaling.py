"""The scales and zero points of a repack. Pure."""

import math
import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmstore.errors import MismatchError, UnsupportedError
from mmstore.kernels.casts import product_dtype, quantizes
from mmstore.layout.dtypes import Array, DType, dtype_name, is_narrow


@dataclass(frozen=True, slots=True)
class Scaling:
    """A scale and a zero point for each channel. Two are equal only if all their bits are.

    `shape` has the rank of the tensor and broadcasts against it, and a channel is one of its
    elements, counted in row-major order. `kernels.casts.cast` says what the two numbers do.
    """

    shape: tuple[int, ...]
    data: bytes = field(repr=False)  # of `pairs`

    @classmethod
    def of(cls, pairs: Array) -> "Scaling":
        """Return the scaling that has these `pairs`."""
        return cls(pairs.shape[:-1], pairs.astype(np.float64).tobytes())

    @property
    def pairs(self) -> Array:
        """Each channel's scale and zero point as float64, along one more axis than `shape`."""
        return np.frombuffer(self.data, np.float64).reshape(*self.shape, 2)

    @property
    def channels(self) -> int:
        """How many there are."""
        return math.prod(self.shape)

    @property
    def factor(self) -> float | None:
        """The scale, if there is only one and no zero point."""
        scale, zero_point = self.pairs.flat[:2]
        return float(scale) if self.channels == 1 and not zero_point else None

    @property
    def steps(self) -> tuple[int, ...]:
        """How many channels lie between two neighbours along each axis of the tensor."""
        return tuple(math.prod(self.shape[k + 1 :]) * (n > 1) for k, n in enumerate(self.shape))

    def part(self, box: Sequence[range]) -> "Scaling":
        """Return the scaling of the part of the tensor that has these consecutive indices.

        >>> Scaling.of(np.arange(6).reshape(3, 1, 2)).part([range(1, 3), range(5, 9)]).pairs[:, 0]
        array([[2., 3.],
               [4., 5.]])
        """
        cuts = zip(box, self.shape, strict=True)
        pairs = self.pairs[tuple([slice(c.start, c.stop) if n > 1 else slice(1) for c, n in cuts])]
        return self if pairs.shape[:-1] == self.shape else Scaling.of(pairs)

    def table(self, source: DType, target: DType) -> Array:
        """Return a row of scale and zero point for each channel, in the type that they work in."""
        return self.pairs.reshape(-1, 2).astype(product_dtype(source, target))

    def in_groups(self, groups: int) -> "Scaling":
        """Return the scaling of the same tensor with its first axis split into so many `groups`."""
        first, *others = self.shape
        return Scaling(
            (groups, first // groups, *others) if first > 1 else (1, 1, *others), self.data
        )

    def inverse(self, source: DType, target: DType) -> tuple[Array, Array]:
        """Return the scale and the zero point that lead from `target` back to `source`."""
        scale, zero_point = self.pairs[..., 0], self.pairs[..., 1]
        if not scale.all():
            raise UnsupportedError("a repack with scale 0 loses every value, so it has no reverse")
        with np.errstate(over="ignore"):  # `as_scaling` refuses what is not finite
            if not (quantizes(source, target) or quantizes(target, source)):
                zero_point = -zero_point * scale  # it is subtracted on the way back too
            return 1 / scale, zero_point


def as_scaling(
    scale: object, zero_point: object, shape: tuple[int, ...], source: DType, target: DType
) -> Scaling | None:
    """Check the arguments of a repack of `shape`. Return `None` if they change nothing.

    Raises `UnsupportedError` for what is not finite and real, and `MismatchError` for an array
    that does not broadcast against `shape`.

    >>> single = np.dtype("float32")
    >>> as_scaling([[2], [3]], None, (4, 2, 5), single, single).steps
    (0, 1, 0)
    """
    if is_narrow(source):
        raise UnsupportedError(
            f"{dtype_name(source)} is never cast or scaled; leave out `scale` and `zero_point`"
        )
    dtype = product_dtype(source, target)
    scales = _checked("scale", 1 if scale is None else scale, shape, dtype)
    zeros = _checked("zero_point", 0 if zero_point is None else zero_point, shape, dtype)
    if zeros.any() and "c" in (source.kind, target.kind):
        raise UnsupportedError("complex numbers have no zero point; leave out `zero_point`")
    if not math.prod(shape) or ((scales == 1).all() and not zeros.any()):
        return None
    # Subtracting -0.0 would change the sign of a zero.
    return Scaling.of(np.stack(np.broadcast_arrays(scales, zeros + 0.0), axis=-1))


def _checked(name: str, value: object, shape: tuple[int, ...], dtype: DType) -> Array:
    """Return `value` as float64, with as many axes as `shape`."""
    try:
        array = np.asarray(float(value) if isinstance(value, numbers.Real) else value)
    except (OverflowError, ValueError):  # a huge integer, or a ragged list
        array = np.asarray(None)
    rule = f"{name} must be a real number that is finite in {dtype}, or an array of them"
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise UnsupportedError(f"{rule}, but is {reprlib.repr(value)}")
    array = array.astype(np.float64)
    if len(wrong := np.argwhere(~(np.abs(array) <= np.finfo(dtype).max))):
        place = f"{name}{wrong[0].tolist()} " if array.ndim else ""
        raise UnsupportedError(f"{rule}, but {place}is {array[tuple(wrong[0])]}")
    sides = (1,) * (len(shape) - array.ndim) + array.shape
    if len(sides) > len(shape) or any(n not in (1, m) for n, m in zip(sides, shape, strict=True)):
        axis = shape.index(array.size) if array.size in shape else None
        example = tuple(n if k == axis else 1 for k, n in enumerate(shape))
        remedy = "" if axis is None else f". For one along axis {axis}, reshape it to {example}"
        raise MismatchError(
            f"{name} has shape {array.shape}, which does not broadcast against {shape}{remedy}"
        )
    return array.reshape(sides)
