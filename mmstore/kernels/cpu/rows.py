"""The kernel for a gather of short, contiguous rows into the cache, as Numba source.

It spends next to nothing on finding a row, which the general kernels cannot: they take a quarter
longer over a batch of small images.
"""

import numpy as np

from mmstore.kernels.cpu import machine as m
from mmstore.kernels.cpu import processor
from mmstore.kernels.cpu import vectors as v
from mmstore.kernels.cpu.items import header
from mmstore.kernels.cpu.program import (
    AHEAD,
    CASTS,
    DST,
    INDEX_STEP,
    INDICES,
    LINE,
    PLACES,
    RUN,
    SCALE,
    SOURCE,
    SRC,
    TARGET,
    Kernel,
    Variant,
)

_ONE = int(np.float64(1).view(np.int64))
_WRITE_AHEAD = 16 * LINE  # stores fetch their lines one by one, and prefetches side by side


def rows(variant: Variant) -> Kernel:
    """Copy one run of at least a vector at each base, and prefetch the run `AHEAD` bases on."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    stretch = max(lanes, LINE // read_size)  # the elements in a line or two of the source
    # A known scale compiles to nothing. A float is still multiplied, which quiets a NaN.
    is_integer = "int" in variant.cast.source
    is_near = processor.prefetches_near()

    def kernel(job: int, start: int, stop: int) -> None:
        run, lead = header(job, RUN), header(job, AHEAD)
        scale = _ONE if is_integer else header(job, SCALE)
        source = m.entry(job, SRC) + header(job, SOURCE)
        target = m.entry(job, DST) + header(job, TARGET)
        indices, places = m.entry(job, INDICES), m.entry(job, PLACES)
        step = m.entry(job, INDEX_STEP)
        for item in range(start, min(start + lead, stop)):  # no earlier row asks for these
            for part in range(0, run * read_size, LINE):
                m.prefetch(source + m.entry(indices, item) * step + part)
        for item in range(start, stop):
            read, write = source + m.entry(indices, item) * step, target + m.entry(places, item)
            ahead = source + m.entry(indices, min(item + lead, stop - 1)) * step
            done = 0
            while done + stretch < run:
                for part in range(0, stretch * read_size, LINE):
                    _prefetch(ahead + done * read_size + part, is_near)
                for part in range(0, stretch, lanes):
                    k = done + part
                    m.prefetch_near(write + k * write_size + _WRITE_AHEAD)
                    v.move(cast, lanes, read + k * read_size, write + k * write_size, scale, False)
                done += stretch
            _prefetch(ahead + done * read_size, is_near)
            _prefetch(ahead + run * read_size - 1, is_near)
            while done < run:
                k = min(done, run - lanes)
                v.move(cast, lanes, read + k * read_size, write + k * write_size, scale, False)
                done += lanes

    return kernel


@m.inlined
def _prefetch(address: int, is_near: bool) -> None:
    if is_near:
        m.prefetch_near(address)
    else:
        m.prefetch(address)
