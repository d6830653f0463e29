"""Incremental checkpoints of tensors on a GPU."""

import pytest
import torch

import mmstore as mm


@pytest.mark.parametrize("wait", [True, False])
def test_frozen_weights_on_a_gpu_are_stored_once(simulated_cupy, tmp_path, wait):
    frozen = torch.randn(300, 400, dtype=torch.bfloat16)
    with mm.Checkpoints(tmp_path, incremental=True) as checkpoints:
        for step in (1, 2):
            state = {"frozen": frozen.to("cuda").T, "adapter": torch.full((9,), step).to("cuda")}
            checkpoints.save(step, state, wait=wait)
        fresh = {"frozen": torch.zeros_like(frozen.T).to("cuda"), "adapter": state["adapter"]}
        assert checkpoints.restore(fresh, 1) == 1
    assert [int(base.name[5:17]) for base in tmp_path.glob("base-*")] == [1]
    assert (tmp_path / "step-000000000002.mms").stat().st_size < 20_000
    assert torch.equal(fresh["frozen"].cpu(), frozen.T) and fresh["adapter"].cpu()[0] == 1
