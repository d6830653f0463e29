"""Loading the library of NVIDIA's driver, which every machine with one of its cards has."""

import ctypes
import sys
from typing import Any


def load_libcuda() -> Any:
    """Return the library. Its calls release the GIL, since making a context can take seconds."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
