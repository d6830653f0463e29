"""What the system under test can do, for the markers and for tests whose right answer differs."""

import sys

from mmstore.system import backend

WINDOWS = sys.platform == "win32"
LINUX_BACK_END = type(backend).__name__ == "Linux"

MARKERS = {
    "linux": (LINUX_BACK_END, "only the Linux back end has this"),
    "posix": (not WINDOWS, "Windows has no such thing"),
    "windows": (WINDOWS, "only Windows has this"),
}
