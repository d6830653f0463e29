"""Memory that is dropped while a stream still reads it is not handed out again."""

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.gpu.rigs import keep_busy, used


def full(value):
    return mm.repack(np.full(1000, value, np.float32), device="cuda")


@pytest.mark.parametrize("made_on_side", [True, False])
@pytest.mark.parametrize(
    ("lent_on_side", "dropped_on_side"), [(True, True), (True, False), (False, True)]
)
def test_a_tensor_outlasts_the_torch_stream_that_reads_it(
    any_gpu, made_on_side, lent_on_side, dropped_on_side
):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    out = torch.empty(1000, device="cuda")
    for _ in range(2):  # or pinning the buffers would wait for every stream
        out.copy_(full(0).torch())
    torch.cuda.synchronize()
    before = used(any_gpu)
    with torch.cuda.stream(side if made_on_side else main):
        tensor = full(7)
    with torch.cuda.stream(side if lent_on_side else main):
        view = tensor.torch()[10:]
    with torch.cuda.stream(side):
        keep_busy()
        out[10:].copy_(view, non_blocking=True)
    with torch.cuda.stream(side if dropped_on_side else main):
        del tensor, view
    assert used(any_gpu) == before
    # torch's pool would give the block only to the stream that it came from.
    with torch.cuda.stream(side if made_on_side and not any_gpu.cupy else main):
        full(-1)
    side.synchronize()
    assert (out.cpu()[10:] == 7).all()


def test_a_tensor_outlasts_the_cupy_stream_that_reads_it(gpu):
    tensor, side = full(7), gpu.cupy.cuda.Stream(non_blocking=True)
    full(0)
    with side:
        taken = tensor.cupy().take(gpu.cupy.asarray(np.arange(5)), 0)
    del tensor
    full(-1)
    with side:
        assert taken.get().tolist() == [7] * 5
