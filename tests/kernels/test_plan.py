import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmstore import Desc, LayoutError
from mmstore.kernels.plan import Loop, plan_repack, split_padding
from tests.kernels import oracle
from tests.layout.strategies import descs, shapes

ZERO = -1


def moves(box):
    """Return the (source, target) offsets that `box` stands for, with ZERO for no source."""
    index = np.indices([loop.count + loop.padding for loop in box.loops], sparse=True)
    source, target, blank = box.source, box.target, box.blank
    for k, loop in zip(index, box.loops, strict=True):
        source, target = source + k * loop.source_step, target + k * loop.target_step
        blank = blank | (k >= loop.count)
    return np.stack([np.where(blank, ZERO, source).ravel(), np.ravel(target)], axis=1)


@given(st.data(), shapes(st.integers(1, 9) | st.integers(1, 110), max_rank=3, max_elements=5000))
def test_boxes_write_every_element_and_all_padding_exactly_once(data, shape):
    source, target = data.draw(descs(shape, "int8")), data.draw(descs(shape, "int8", writable=True))
    reads = np.full(target.padded_shape, ZERO)
    reads[tuple(map(slice, shape))] = oracle.offsets(source)
    expected = np.stack(
        [reads.ravel(), oracle.offsets(target, target.padded_shape).ravel()], axis=1
    )
    boxes = plan_repack(source, target)
    for plan in (boxes, [part for box in boxes for part in split_padding(box)]):
        found = np.concatenate([moves(box) for box in plan])
        np.testing.assert_array_equal(
            found[found[:, 1].argsort()], expected[expected[:, 1].argsort()]
        )


def test_a_plan_does_not_grow_with_the_shape():
    shape = (10**6 + 1, 10**6 + 1)
    assert len(plan_repack(Desc(shape, "int8", "AB24a24b"), Desc(shape, "int8", "BA4a16b4a"))) < 80


def test_a_plain_copy_is_one_loop():
    desc = Desc((5, 32, 7, 7), "int8", "nChw16c")
    (box,) = plan_repack(desc, desc)
    assert box.loops == (Loop(desc.nbytes, 1, 1),)


def test_different_shapes_are_refused():
    with pytest.raises(LayoutError, match=r"\(2, 3\) as \(3, 2\)"):
        plan_repack(Desc((2, 3)), Desc((3, 2)))


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (2, -1)])
def test_a_target_that_overlaps_itself_is_refused(strides):
    with pytest.raises(LayoutError, match="share an address"):
        plan_repack(Desc((2, 3)), Desc((2, 3), layout=strides))


def test_planning_does_not_import_numba():
    code = "import sys, mmstore.kernels.plan, mmstore.kernels.cpu; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
