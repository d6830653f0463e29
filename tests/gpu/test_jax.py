"""JAX arrays on a GPU."""

import os
import subprocess
import sys

import pytest
import torch


@pytest.mark.parametrize(
    ("where", "platforms"),
    [
        ("simulated", "cpu"),
        *(pytest.param("card", names, marks=pytest.mark.gpu) for names in ("cuda,cpu", "cuda")),
    ],
)
def test_jax_arrays_go_through_the_pipelines(where, platforms):
    if where == "card" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    settings = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": platforms}
    subprocess.run([sys.executable, "-m", "tests.gpu.jax_arrays", where], check=True, env=settings)
