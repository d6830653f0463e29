"""Boxes cover a tensor once, and hold its values, whatever the layouts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmstore as mm
from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.copy import gather
from tests.bits import noise
from tests.layout.strategies import descs, shapes


@settings(max_examples=200)
@given(shapes(), st.data(), st.sampled_from([16, 200, 1 << 20]), st.sampled_from([0, 16, 4096]))
def test_boxes_of_two_layouts_hold_every_value_once(shape, data, box_bytes, gap):
    both = [data.draw(descs(shape, dtype)) for dtype in ("int32", ">i2")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gather, "BOX_BYTES", box_bytes)
        patch.setattr(gather, "_GAP", gap)
        patch.setattr(gather, "_NEAR", box_bytes)
        for desc in both:
            view = View(desc, Buffer(noise(desc.nbytes + 8, "uint8")), 8)
            expected, seen = np.asarray(mm.Tensor(view)), np.zeros(shape, int)
            for box in gather.boxes(*both):
                where = tuple(slice(cut.start, cut.stop) for cut in box)
                assert np.array_equal(gather.gather(view, box), expected[where])
                seen[where] += 1
                ends = [tuple(cut[end] for cut in box) for end in (-1, 0)]
                assert list(gather.elements(view, ends)) == [expected[end] for end in ends]
            assert (seen == 1).all()


def test_a_matrix_and_its_transpose_are_cut_into_squares():
    shape = (1 << 16, 1 << 16)
    box = next(gather.boxes(mm.Desc(shape), mm.Desc(shape, layout="ba")))
    assert list(map(len, box)) == [2048, 2048]
    assert len(next(gather.boxes(mm.Desc(shape)))[1]) == 1 << 16


def test_compressed_bytes_are_not_decoded_again_for_each_run(monkeypatch):
    monkeypatch.setattr(gather, "BOX_BYTES", 1 << 12)
    monkeypatch.setattr(gather, "_GAP", 0)
    values, asked = noise((256, 256), "uint8"), []

    def read(out, offset):
        asked.append(offset)
        out[:] = values.reshape(-1)[offset : offset + out.size]

    view = View(mm.Desc(values.shape, "uint8"), LazyBuffer("a", values.size, "r", read))
    for rows, columns in gather.boxes(view.desc, mm.Desc(values.shape, "uint8", "ba")):
        assert np.array_equal(gather.gather(view, (rows, columns)), values[np.ix_(rows, columns)])
    assert asked == [0]
