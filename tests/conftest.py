import gc
import os
import re
import signal
from unittest import mock

import ml_dtypes  # noqa: F401  # tests give NumPy the names of its dtypes
import pytest
from hypothesis import HealthCheck, settings

from tests import doubles, systems  # noqa: F401  # a double has to come before mmstore
from tests.system import ntfs

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=3000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The models are tiny, and OpenMP's idle threads would spin on the cores that other workers need.
os.environ.setdefault("OMP_NUM_THREADS", "1")

if systems.WINDOWS:
    import _winapi

    vars(_winapi).pop("CopyFile2", None)  # which `shutil.copy2` would call, and Wine 8 dies of

# Scripts: importing these would start JAX or a distributed job.
collect_ignore = ["state/frameworks.py", "formats/frameworks.py", "gpu/jax_arrays.py", "data"]
collect_ignore += ["real/onednn_side.py"]  # which has to come before NumPy
collect_ignore += ["doubles"]  # which only Linux can import

_USES_A_CARD = re.compile(r"mark\.gpu|\bprepare(_cast|_cuda)?\b")  # in tests/kernels


def pytest_configure(config):
    if config.option.markexpr == "gpu":
        config.option.doctestmodules = False  # which would import all of mmstore, Zarr's part too


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, import only files with such tests, since a GPU machine may lack packages."""
    if config.option.markexpr != "gpu":
        return None
    folder = collection_path.relative_to(config.rootpath).parts[:2]
    if folder == ("tests", "kernels") and collection_path.suffix == ".py":
        return not _USES_A_CARD.search(collection_path.read_text("utf-8")) or None
    return folder not in [("tests",), ("tests", "gpu"), ("tests", "kernels")] or None


def pytest_runtest_setup(item):
    for name, (holds, reason) in systems.MARKERS.items():
        if item.get_closest_marker(name) and not holds:
            pytest.skip(reason)


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Or each collection, ours or a framework's, would go through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_environment():
    """Dask's cluster sets OMP_NUM_THREADS, and a later test's child would then round otherwise."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def posix_rename(monkeypatch):
    """For a test that replaces a file which is open."""
    if systems.WINDOWS:
        ntfs.add_posix_rename(monkeypatch)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.mms"
