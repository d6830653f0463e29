"""Real oneDNN as the oracle. Each test is a process, since oneDNN has to be loaded before NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("onednn_library")
SIDE = "-m", "tests.real.onednn_side"


def run(*arguments, **variables):
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | variables, "timeout": 300}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_descriptor_becomes_a_desc_or_is_refused_by_name():
    run(*SIDE, "descriptors", "refusals", ONEDNN_MAX_CPU_ISA="AVX2")


def test_quantizing_and_dequantizing_give_the_bytes_of_its_reorders():
    run(*SIDE, "quantizing_reorders", "a_zero_point_for_each_channel")


def test_it_convolves_with_mapped_int8_weights():
    run(*SIDE, "int8_convolutions")


def test_the_example_agrees_with_torch():
    picked, verdict = run("docs/examples/onednn.py").splitlines()
    assert "(2, 32, 16, 3, 3)" in picked and "agrees" in verdict
