"""File names: which ones a system can have, takes for the same, or will not give up."""

import errno
import glob
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mmstore.system.atomic_file import sweep_temporaries, taking_turns
from mmstore.system.file import Directory

_WINDOWS = sys.platform == "win32"
SEPARATORS = os.sep + (os.altsep or "")
# Windows takes these for a device, a drive or a stream, drops them from the end, or refuses them.
_RESERVED = re.compile(
    r'[\0-\x1f<>:"|?*]|[. ]\Z|\A(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)


def is_reserved(path: str) -> bool:
    """Return whether a relative path has a part that cannot be a file's name on this system."""
    if not _WINDOWS:
        return "\0" in path
    return any(_RESERVED.search(part) for part in _parts(path) if part not in (".", ".."))


def stays_inside(path: str) -> bool:
    """Return whether a path that a file states leads below the directory that it is joined to."""
    return not (path.startswith(tuple(SEPARATORS)) or is_reserved(path) or ".." in _parts(path))


def _parts(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")


def folded(name: str) -> str:
    """Return a text that is equal for two names if NTFS or APFS may take them for one."""
    return unicodedata.normalize("NFC", name).casefold()


def starting_with(directory: str, prefix: str) -> list[str]:
    """Return the names that start with `prefix` as the file system compares them, spelled so."""
    found, length, wanted = set(), len(unicodedata.normalize("NFC", prefix)), folded(prefix)
    for name in os.listdir(directory):
        if name.startswith(prefix):
            found.add(name)
        elif (composed := unicodedata.normalize("NFC", name))[:length].casefold() == wanted:
            spelled = prefix + composed[length:]
            if os.path.lexists(os.path.join(directory, spelled)):
                found.add(spelled)
    return sorted(found)


def remove_unless_busy(directory: Directory, names: Iterable[str]) -> list[str]:
    """Remove some files, and return those that stay, as a mapped one does on Windows."""
    busy = []
    for name in names:
        try:
            directory.remove(name)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            busy.append(name)
    return busy


@contextmanager
def saving_files(folder: str, stem: str) -> Iterator[None]:
    """Keep out other saves of the files named after `stem`, and clear up after a killed one."""
    # Only then: where locks are local to a machine, a sweep takes another's running save for dead.
    was_killed = os.path.lexists(lock := os.path.join(folder, f".{stem}.lock"))
    with taking_turns(lock):
        if was_killed:
            sweep_temporaries(folder or os.curdir)  # of files whose names may not be saved again
        yield


def verbatim(real: str) -> str:
    """Return a `realpath` in the form below which paths can be long, and are taken as they are.

    Windows otherwise calls a file missing whose path has 260 characters or more.
    """
    if not _WINDOWS or real.startswith(("\\\\?\\", "\\\\.\\")):
        return real
    return f"\\\\?\\UNC{real[1:]}" if real.startswith("\\\\") else f"\\\\?\\{real}"


def expand_wildcards(argument: str) -> list[str]:
    """Return the files that a command's argument stands for. Windows's shells leave that to it."""
    if not (_WINDOWS and set("*?") & set(argument.removeprefix("\\\\?\\"))):
        return [argument]
    return sorted(glob.glob(argument.replace("[", "[[]"))) or [argument]
