"""JAX arrays on a GPU."""

import os
import subprocess
import sys

import pytest
import torch


@pytest.mark.parametrize("where", ["simulated", pytest.param("card", marks=pytest.mark.gpu)])
def test_jax_arrays_go_through_the_pipelines(where):
    if where == "card" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    settings = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-m", "tests.gpu.jax_arrays", where], check=True, env=settings)
