"""Every call to the operating system.

What the standard library does alike everywhere is called directly. What differs between platforms
goes through `backend`, which is chosen once, at import, by the platform or by `MMSTORE_SYSTEM`.
"""

import os
import sys

from mmstore.errors import UnsupportedError
from mmstore.system.base import Backend

_known: dict[str, type[Backend]]  # the first is the default
if sys.platform == "linux":
    from mmstore.system.linux import Linux, PosixOnLinux

    _known = {"linux": Linux, "posix": PosixOnLinux}
elif sys.platform == "darwin":
    from mmstore.system.darwin import Darwin, PosixOnDarwin

    _known = {"darwin": Darwin, "posix": PosixOnDarwin}
elif sys.platform == "win32":
    from mmstore.system.win32 import Win32

    _known = {"win32": Win32}
else:
    from mmstore.system.posix import Posix

    _known = {"posix": Posix}


def _choose() -> Backend:
    name = os.environ.get("MMSTORE_SYSTEM") or next(iter(_known))
    if name not in _known:
        choices = " or ".join(map(repr, _known))
        raise UnsupportedError(f"MMSTORE_SYSTEM must be {choices} on this platform, got {name!r}")
    return _known[name]()


backend = _choose()
