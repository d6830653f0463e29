"""`.ci/gpu`, and what it runs, on a machine that has few packages."""

import os
import re
import runpy
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux

ROOT = Path(__file__).parents[2]
# Of the packages that pyproject.toml names, those that the command may import while it starts.
AT_HAND = {"hypothesis", "llvmlite", "ml_dtypes", "msgspec", "numba", "numpy", "pytest", "torch"}
AT_HAND |= {"mmstore", "xxhash"}


@pytest.fixture(scope="module")
def command():
    return runpy.run_path(str(ROOT / ".ci/gpu"))


def absent():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    names = {re.match(r"[\w.-]+", line)[0].replace("-", "_") for lines in lists for line in lines}
    return sorted(names - AT_HAND | {"attr", "cupy", "sklearn"})


def test_the_tests_collect_and_the_benchmark_starts_without_optional_packages(command):
    code = f"""if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys({absent()}))
        import pytest
        assert not pytest.main({[*command["TESTS"][3:], "--collect-only", "--assert=plain"]})
        sys.argv[1:] = {command["BENCH"][3:]}
        runpy.run_module("bench", run_name="__main__")
    """
    settings = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings.pop("ONEDNN_LIB", None)  # it may not load once pytest has imported NumPy
    run = [sys.executable, "-c", code]
    done = subprocess.run(run, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.stderr.endswith("needs a GPU and a CUDA build of torch\n"), done.stdout[-3000:]
    for name in ("test_files.py", "test_casts.py", "test_each_kernel_at_full_size[card"):
        assert name in done.stdout
    assert "[simulated" not in done.stdout


@pytest.mark.parametrize(
    ("cases", "fault"),
    [
        (["", "there is only one GPU"], None),
        (["", "there is no GPU"], "1 tests were skipped: there is no GPU"),
        (["there is only one GPU"], "no test ran"),
        (None, "no test ran"),
    ],
)
def test_a_step_does_not_pass_by_skipping(command, tmp_path, cases, fault):
    (logs := tmp_path / "logs").mkdir()
    steps = command["Steps"](logs, tmp_path, 60)
    run = steps.recorded("tests", ["true"])
    if cases:
        skips = [reason and f'<skipped message="{reason}"/>' for reason in cases]
        body = "".join(f"<testcase>{skip}</testcase>" for skip in skips)
        Path(run[-1].removeprefix("--junitxml=")).write_text(f"<testsuite>{body}</testsuite>")
    steps.run({"tests": run})
    assert steps.failed == bool(fault)
    assert (fault or "passed") in (logs / "summary.txt").read_text()
    assert sorted(os.listdir(logs)) == ["summary.txt", "tests.log"]


def test_a_step_that_runs_out_of_time_fails_and_is_ended_with_its_workers(command, tmp_path):
    steps, late = command["Steps"](tmp_path, tmp_path, 0.2), tmp_path / "late"
    steps.run({"slow": ["sh", "-c", f"echo begun; (sleep 0.6; touch '{late}') & sleep 60"]})
    time.sleep(0.6)
    assert steps.failed and "ran out of time" in (tmp_path / "summary.txt").read_text()
    assert (tmp_path / "slow.log").read_text() == "begun\n" and not late.exists()


def test_the_command_fails_where_there_is_no_card(tmp_path):
    for name in ("numba", "hypothesis", "torch", "cupy", "jax"):  # which are slow to import
        (tmp_path / f"{name}.py").write_text(
            "__version__ = 0\nclass cuda: is_available = lambda: False"
        )
    run = [sys.executable, ROOT / ".ci/gpu", tmp_path / "logs"]
    settings = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(run, env=settings, capture_output=True, text=True)
    assert done.returncode == 1
    assert "machine: FAILED, exit status 1: torch finds no GPU" in done.stdout
