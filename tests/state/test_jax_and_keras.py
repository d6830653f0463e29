"""JAX, Flax, Optax and Keras, in processes of their own: JAX's threads do not survive a fork."""

import pytest

from tests.state.support import run_python

RUN = "import sys; from tests.state import frameworks as f; getattr(f, sys.argv[1])(sys.argv[2])"


@pytest.fixture(autouse=True)
def keras_on_jax(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))


def test_runs_resume_bit_identically_in_a_new_process(tmp_path):
    run_python(RUN, "start", tmp_path)
    assert run_python(RUN, "resume", tmp_path).split() == ["nnx", "linen", "keras"]


def test_values_templates_refusals_and_their_own_files(tmp_path):
    both = f"{RUN}; from tests.formats.frameworks import checks; checks(sys.argv[2])"
    assert len(run_python(both, "checks", tmp_path).split()) == 15
