"""Loading the library of NVIDIA's driver, which every machine with one of its cards has."""

import ctypes
import sys
from typing import Any


def load_libcuda() -> Any:
    """Return the library. Its calls keep the GIL, so make only those that return at once."""
    return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
