import torch
from torch import nn

import mmstore as mm
from tests.dcp.launching import torchrun


def test_ranks_save_together_and_resume_on_another_number(tmp_path):
    """The cases are in job.py, since each launch takes longer than all of them."""
    for count, phase in ((2, "save"), (3, "resume")):
        done = torchrun(count, "-m", "tests.checkpoints.job", phase, tmp_path)
        assert done.returncode == 0, done.stderr[-6000:]
    checkpoints = mm.Checkpoints(tmp_path / "sharded_state_is_saved_pruned_and_resumed")
    found = {name: tensor.tolist() for name, tensor in checkpoints.load(2)["model"].items()}
    assert found == mm.load(tmp_path / "expected.mms")[2]
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    assert checkpoints.restore({"model": model, "optimizer": optimizer, "step": 0}, 2) == 2
    assert model[0].weight.tolist() == found["0.weight"]
    assert optimizer.state[model[0].weight]["exp_avg"].shape == (64, 8)
