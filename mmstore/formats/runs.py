"""The boxes that a run of elements makes up, for the formats that store a tensor in slices."""

import math
from collections.abc import Iterator

from mmstore.layout.desc import Shape


def boxes_between(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the corner and shape of each box that a range of row-major positions is made of.

    >>> list(boxes_between((4, 3), 2, 10))
    [((0, 2), (1, 1)), ((1, 0), (2, 3)), ((3, 0), (1, 1))]
    """
    if not shape and start < stop:
        yield (), ()
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while shape and start < stop:
        corner = tuple([start // step % size for step, size in zip(steps, shape, strict=True)])
        axis = next(a for a, step in enumerate(steps) if not start % step and start + step <= stop)
        count = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * steps[axis]
