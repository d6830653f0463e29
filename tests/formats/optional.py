"""What some systems lack. A test is skipped when it first uses something that is missing."""

import importlib
import importlib.util
import os
import sys

import pytest

from tests.systems import MARKERS, WINDOWS


class _Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks for fixtures and doctests
            raise AttributeError(attribute)
        pytest.skip(f"{self._name} is not installed")


def optional(name, needs=None):
    """Return the module `name`, or a stand-in if its package, or the one it `needs`, is missing."""
    package = needs or name.partition(".")[0]
    return importlib.import_module(name) if importlib.util.find_spec(package) else _Missing(package)


def symlink(link, target):
    """Make a symbolic link. Unlike the marker, this lets the part of a test before it run."""
    holds, reason = MARKERS["symlinks"]
    if not holds:
        pytest.skip(reason)
    os.symlink(target, link, os.path.isdir(os.path.join(os.path.dirname(link), target)))


def limit_memory():
    """Have this process fail to allocate more than 2 GiB, on the one system that enforces that."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


PRIVATE = 0o666 if WINDOWS else 0o600  # the mode that a file has after chmod 600
HAS_TORCH = importlib.util.find_spec("torch") is not None
torch, nn = optional("torch"), optional("torch.nn")
safetensors_torch = optional("safetensors.torch", "torch")
