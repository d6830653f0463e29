"""Every call to the operating system.

What POSIX specifies is called directly. What differs between platforms goes through `backend`,
which is chosen once, at import, by the platform or by `MMSTORE_SYSTEM`.
"""

import os
import sys

from mmstore.errors import UnsupportedError
from mmstore.system.linux import Linux, PosixOnLinux
from mmstore.system.posix import Posix


def _choose() -> Posix:
    known = {"linux": Linux, "posix": PosixOnLinux} if sys.platform == "linux" else {"posix": Posix}
    name = os.environ.get("MMSTORE_SYSTEM") or next(iter(known))
    if name not in known:
        choices = " or ".join(map(repr, known))
        raise UnsupportedError(f"MMSTORE_SYSTEM must be {choices} on this platform, got {name!r}")
    return known[name]()


backend = _choose()
