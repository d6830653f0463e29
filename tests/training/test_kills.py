"""Real kills at random times, against a run that never stopped."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tests.systems import WINDOWS


@pytest.mark.parametrize(
    "arguments",
    [
        "conv --kills 80",
        "gru --kills 80",
        "conv --kills 40 --automatic",
        "table --kills 30 --automatic",
    ],
)
def test_each_resumption_is_bit_identical(arguments, tmp_path):
    command = [sys.executable, "-m", "tests.training.kills", "--directory", tmp_path]
    words = arguments.split()
    if WINDOWS:  # where each life has to import torch
        words[2] = "12"
    root = Path(__file__).parents[2]
    done = subprocess.run([*command, *words], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    counts = ast.literal_eval(done.stdout)
    assert counts["opening"] and counts["steps"] > counts["training"] / 4 > 0
