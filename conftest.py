"""The quick suite, and what docstrings' examples need. tests/conftest.py does not reach them."""

import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

pytest_plugins = ["tests.quick"]

PACKAGE = Path(__file__).parent / "mmstore"
NEEDS = {
    PACKAGE / "dcp": ["torch"],
    PACKAGE / "hf": ["accelerate", "torch", "transformers"],
    PACKAGE / "lightning": ["lightning", "torch"],
    PACKAGE / "testing": ["hypothesis"],
}


class OptionalPackage(pytest.Package):
    """A subpackage that is skipped, and not imported, unless what it needs is installed."""

    def collect(self):
        if absent := [name for name in NEEDS[self.path] if not find_spec(name)]:
            pytest.skip(f"mmstore.{self.path.name} needs {', '.join(absent)}")
        return super().collect()


def pytest_collect_directory(path, parent):
    return OptionalPackage.from_parent(parent, path=path) if path in NEEDS else None


@pytest.fixture(autouse=True)
def _examples_run_in_an_empty_folder(request):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    with mock.patch.dict(os.environ):
        yield
