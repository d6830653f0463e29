"""Keras's own files into its models, and the lines that convert what Flax and Orbax write."""

import os
import subprocess
import sys
from pathlib import Path


def test_keras_files_load_as_in_keras_and_the_conversions_run(tmp_path):
    env = {**os.environ, "KERAS_BACKEND": "numpy", "KERAS_HOME": str(tmp_path)}
    command = [sys.executable, "-P", Path(__file__).with_name("frameworks.py")]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "done\n", done.stderr
