"""What the system under test can do, for the markers and for tests whose right answer differs."""

import os
import sys
import tempfile

from mmstore.system import backend

WINDOWS = sys.platform == "win32"
LINUX_BACK_END = type(backend).__name__ == "Linux"
PORTABLE_BACK_END = type(backend).__name__.startswith("Posix")


def _has_symbolic_links():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink(folder, link := os.path.join(folder, "link"))
        except OSError:
            return False
        return os.path.islink(link)


MARKERS = {
    "symlinks": (not WINDOWS or _has_symbolic_links(), "symbolic links cannot be made here"),
    "linux": (LINUX_BACK_END, "only the Linux back end has this"),
    "posix": (not WINDOWS, "Windows has no such thing"),
    "windows": (WINDOWS, "only Windows has this"),
}
