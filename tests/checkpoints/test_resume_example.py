import os
import re
from pathlib import Path

import pytest

from tests.streams import run_python

EXAMPLE = Path(__file__).parents[2] / "docs/examples/resume.py"

# Each life is forked from a parent that has imported torch, which takes longer than the training.
KILLER = """
    import itertools, os, random, runpy, signal, sys, threading
    from torch.optim.optimizer import register_optimizer_step_post_hook

    train, folder = runpy.run_path(sys.argv[1])["train"], sys.argv[2]
    train(f"{folder}/calm", 800)
    chance = random.Random(0)
    for life in range(21):
        last, delay = chance.randrange(45), chance.random() / 200
        if not os.fork():
            count = itertools.count()
            kill = threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL])
            if life < 20:
                register_optimizer_step_post_hook(lambda *_: next(count) == last and kill.start())
            train(f"{folder}/killed", 800)
            os._exit(0)
        assert os.wait()[1] == (signal.SIGKILL if life < 20 else 0)
"""


@pytest.mark.posix
def test_a_run_killed_twenty_times_ends_bit_identical(tmp_path):
    done = run_python(KILLER, EXAMPLE, tmp_path)
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr, done.stderr
    starts = [int(step) for step in re.findall(r"after step (\d+)", done.stdout)]
    assert len(starts) == 22 and starts == sorted(starts) and len(set(starts)) > 5
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    names = sorted(os.listdir(calm))
    assert names == sorted(os.listdir(killed)) and names[-1] == "step-000000000800.mms"
    assert all((calm / name).read_bytes() == (killed / name).read_bytes() for name in names)
