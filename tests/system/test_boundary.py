"""Only `mmstore.system` calls the operating system, so a port has one package to change."""

import ast
from pathlib import Path

import pytest

import mmstore

PACKAGE = Path(mmstore.__file__).parent
MODULES = {"fcntl", "mmap", "msvcrt", "platform", "posix", "resource", "select", "signal"}
# What takes no descriptor, and means the same on every platform.
PORTABLE_OS = {
    *("path", "PathLike", "fspath", "fsencode", "fsdecode", "sep", "curdir", "pardir", "devnull"),
    *("getcwd", "listdir", "scandir", "walk", "stat", "lstat", "stat_result"),
    *("mkdir", "makedirs", "rmdir", "remove", "unlink"),
    *("environ", "getpid", "strerror", "urandom", "O_RDONLY", "O_RDWR", "O_CREAT"),
}
NAMES = {"sys.platform", "os.path.sameopenfile", "ctypes.util"}
NAMES |= {f"ctypes.{name}" for name in ("CDLL", "PyDLL", "cdll", "pydll", "get_errno")}


def is_system_name(name):
    module, *members = name.split(".")
    is_os = module == "os" and members and members[0] not in PORTABLE_OS
    return is_os or name in NAMES or members[-1:] == ["LIBC"]


def system_calls(source):
    """Yield the line and the text of each use of the operating system."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                found = any(n.name in MODULES | NAMES for n in names)
            case ast.ImportFrom(module, names):
                members = [f"{module}.{n.name}" for n in names]
                found = module in MODULES or any(map(is_system_name, members))
            case ast.Attribute(ast.Name() | ast.Attribute(ast.Name())):
                found = is_system_name(ast.unparse(node))
            case ast.Call(ast.Name("hasattr" | "getattr"), [ast.Name("os"), *_]):
                found = True
            case ast.Constant(str(text)):
                found = text.startswith(("/proc", "/sys/"))
            case _:
                found = False
        if found:
            yield node.lineno, ast.unparse(node)


def test_nothing_outside_system_calls_the_operating_system():
    files = [f for f in PACKAGE.rglob("*.py") if not f.is_relative_to(PACKAGE / "system")]
    found = [f"{f}:{line}: {text}" for f in files for line, text in system_calls(f.read_text())]
    assert files and not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        *("import fcntl", "import mmap as m", "from signal import SIGINT", "from os import pread"),
        *("os.open(p, 0)", "os.fsync(fd)", "os.register_at_fork()", "os.O_DIRECT"),
        *("ctypes.CDLL(None)", "from mmstore.system.posix import LIBC", "sys.platform"),
        *("hasattr(os, 'fork')", "open(f'/proc/{pid}/maps')"),
    ],
)
def test_the_check_finds(source):
    assert list(system_calls(source))
