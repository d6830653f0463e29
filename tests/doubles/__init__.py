"""Other operating systems, played by Linux: `MMSTORE_TEST_DOUBLE=strict pytest`, or `=darwin`.

The modules of `mmstore.system`, which make every system call, get a double's `os`, `fcntl`, C
library and so on when they import them. The tests and other libraries keep the real ones. Child
processes get the double from `site/sitecustomize.py`, and so does a script that is run with that
directory in `PYTHONPATH`.
"""

import builtins
import importlib
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

VARIABLE = "MMSTORE_TEST_DOUBLE"
SITE = str(Path(__file__).resolve().parent / "site")
NAME = os.environ.get(VARIABLE) or None

system = None  # the double of this process


def environment(name):
    """Return the environment of a child that is behind the double `name`, or behind none."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = [SITE, *(path for path in paths if path != SITE)]
    chosen = {VARIABLE: name or "", "MMSTORE_SYSTEM": "", "PYTHONPATH": os.pathsep.join(paths)}
    return os.environ | chosen


def _import(name, *arguments):
    return system.modules.get(name) or builtins.__import__(name, *arguments)


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        module.__builtins__ = vars(builtins) | {"__import__": _import, "open": system.open}
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.split(".")[:2] != ["mmstore", "system"]:
            return None
        if spec := PathFinder.find_spec(name, path):
            spec.loader = _Loader(name, spec.origin)
        return spec


if NAME:
    assert sys.platform == "linux", "the doubles are made of Linux's calls"
    assert "mmstore.system" not in sys.modules, "mmstore already has the real system"
    system = importlib.import_module(f"{__name__}.{NAME}").System()
    sys.meta_path.insert(0, _Finder)
    os.environ["PYTHONPATH"] = environment(NAME)["PYTHONPATH"]
    os.environ["MMSTORE_SYSTEM"] = os.environ.get("MMSTORE_SYSTEM") or system.back_end
