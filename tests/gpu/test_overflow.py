"""Casts that would overflow, with a GPU at either end."""

import pytest
import torch

import mmstore as mm


@pytest.mark.parametrize("step", [1, 2])
def test_an_overflow_is_refused_on_the_way_to_and_from_a_gpu(any_gpu, path, step):
    values = torch.ones(300, 200)
    values[298, 198] = 1e5
    source = {"w": values.to("cuda")[:, ::step]}
    mm.save(source, path)
    target = {"w": torch.zeros(300, 200 // step, dtype=torch.float16).to("cuda")}
    for call in (
        lambda: mm.transfer(source, target),
        lambda: mm.load(path, into=target),
        lambda: mm.load(path, device="cuda", dtype="float16"),
        lambda: mm.save(source, path, dtype="float16"),
    ):
        with pytest.raises(mm.MismatchError, match=r"'w'.*100000"):
            call()
    assert not target["w"].cpu().any()
