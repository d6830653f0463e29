"""State outside the state dict, where a wrapper or the class itself changes that dict's keys."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

import mmstore as mm
from tests.state.support import round_trip


@mm.register(aux=["queue", "position"])
class Queue(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.queue, self.position = torch.full((2,), float(value)), value
        self.register_buffer("table", torch.ones(2), persistent=False)
        self.register_buffer("late", torch.full((3,), 7.0) if value else None)


WRAPPERS = {
    "plain": lambda inner: nn.Sequential(inner),
    "inside": lambda inner: nn.Sequential(checkpoint_wrapper(inner)),
    "outside": lambda inner: checkpoint_wrapper(nn.Sequential(inner)),
    "twice": lambda inner: nn.Sequential(offload_wrapper(checkpoint_wrapper(inner))),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("loaded", WRAPPERS)
@pytest.mark.parametrize("saved", WRAPPERS)
def test_either_side_may_have_activation_checkpointing(saved, loaded, device):
    with torch.device(device):
        target = Queue(0)
    round_trip(WRAPPERS[saved](source := Queue(5)), into=WRAPPERS[loaded](target))
    assert (target.queue.tolist(), target.position) == ([5, 5], 5)
    assert (target.table.tolist(), target.late.tolist()) == ([1, 1], [7, 7, 7])
    assert torch.equal(target.layer.weight, source.layer.weight)


class Metric(nn.Module):
    def __init__(self, total, is_listed):
        super().__init__()
        self.total, self.is_listed = torch.tensor(total), lambda: is_listed

    def _save_to_state_dict(self, state, prefix, keep_vars):
        if self.is_listed():
            state[f"{prefix}total"] = self.total.clone()

    def _load_from_state_dict(self, state, prefix, *_):
        self.total = state.pop(f"{prefix}total", self.total)


def test_an_attribute_that_its_class_lists():
    source = nn.Sequential(Metric(3.0, True))
    assert round_trip(source, into=nn.Sequential(Metric(0.0, True)))[0].total.item() == 3
    # As in torch, the loader takes it though the target would not list it.
    assert round_trip(source, into=nn.Sequential(Metric(0.0, False)))[0].total.item() == 3


@mm.register(skip=["cache"])
class Caching(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("cache", torch.full((2,), value))
        self.register_buffer("kept", torch.full((2,), value))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_skipped_buffer_is_neither_saved_nor_restored(wrapper):
    source, target = (WRAPPERS[wrapper](Caching(value)) for value in (1, 0))
    assert list(round_trip(source)) == ["0.kept"]
    round_trip(source.state_dict(), into=target)
    assert [tensor.tolist() for tensor in target.buffers()] == [[0, 0], [1, 1]]
