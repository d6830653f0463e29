"""No files of the package import each other in a circle. `lint-imports` checks only the layers."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mmstore


def lineage(name):
    """Return a dotted name and each package above it."""
    return {name.rsplit(".", count)[0] for count in range(name.count(".") + 1)}


def imported(path, package, modules):
    """Yield the module that each import of a file names, wherever in the file it stands."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if (name := f"{base}.{alias.name}") in modules else base


def find_circle(root):
    """Return the modules of one circle under `root`, each importing the next, or else `None`."""
    modules = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in sorted(root.rglob("*.py"))
    }
    graph = {}
    for module, path in modules.items():
        package = ".".join(path.parent.relative_to(root.parent).parts)
        named = set(imported(path, package, modules))
        # An import also runs each `__init__.py` on its way, unless the importer is below that.
        passed = set().union(*map(lineage, named)) - lineage(package)
        graph[module] = sorted((named | passed) & modules.keys())
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_files_import_each_other_in_a_circle():
    circle = find_circle(Path(mmstore.__file__).parent)
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    ("file", "source", "circle"),
    [
        ("sub/b.py", "import top.a", {"top.a", "top.sub.b"}),
        ("sub/b.py", "def f():\n from top import a", {"top.a", "top.sub.b"}),
        ("sub/b.py", "if TYPE_CHECKING:\n from ..a import A", {"top.a", "top.sub.b"}),
        ("sub/b.py", "from top import f", {"top", "top.a", "top.sub.b"}),
        ("sub/__init__.py", "from top.a import f", {"top.a", "top.sub"}),
        ("sub/__init__.py", "from top.sub import b", set()),
    ],
)
def test_a_hidden_circle_is_found(tmp_path, file, source, circle):
    (tmp_path / "top/sub").mkdir(parents=True)
    files = {"__init__.py": "from top.a import f", "a.py": "from top.sub.b import g"}
    for name, text in (files | {"sub/__init__.py": "", "sub/b.py": "", file: source}).items():
        (tmp_path / "top" / name).write_text(text)
    assert set(find_circle(tmp_path / "top") or ()) == circle
