"""An optimizer that replaces its tensors, and keeps their number, stays bound to the file."""

import torch

import mmstore as mm
from tests.state.support import assert_same, small_net, train


def test_lbfgs_with_a_full_history_persists_each_step(path):
    model = small_net()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, history_size=1)
    with mm.map_network(path, {"model": model, "optimizer": optimizer}):
        for step in range(5):
            train(model, optimizer, 1, start=step)
            stored = mm.load(path, verify=False)["optimizer"]["state"][0]
            live = optimizer.state_dict()["state"][0]
            for key in ("d", "old_dirs", "old_stps", "prev_flat_grad"):
                assert_same(stored[key], live[key])
        assert len(live["old_dirs"]) == 1
