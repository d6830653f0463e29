"""The files that killed saves leave where there is no `O_TMPFILE`."""

import os
import re
from contextlib import suppress

from mmstore.errors import Error
from mmstore.memory.files import Directory
from mmstore.memory.replacing import lock_path

_TEMPORARY = re.compile(r"\.mmstore-[0-9a-f]{16}-[0-9]+\.tmp")  # as `hidden_names` makes them


def sweep_temporaries(directory: str) -> None:
    """Remove what killed saves of any name have left. A running save holds its file's lock."""
    for name in filter(_TEMPORARY.fullmatch, os.listdir(directory)):
        with suppress(Error, OSError):
            _, lock = lock_path(os.path.join(directory, name), brief=True)
            try:
                Directory(directory).remove(name)
            finally:
                lock.release()
