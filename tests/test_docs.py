"""The manual's examples run, its links lead somewhere, and its reference is true to the code."""

import importlib
import inspect
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from hypothesis.strategies import SearchStrategy

import mmstore as mm
from tests.systems import WINDOWS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["mmstore", *(f"mmstore.{name}" for name in ("rnn", "testing", "dcp", "hf", "lightning"))]
RESULTS = (mm.MappedNetwork, mm.Store, mm.Tensor, mm.VerifyReport)  # which only calls make


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def examples(page):
    return "\n".join(blocks(page, "python"))


def run(script, folder):
    command = [sys.executable, "-W", "error::RuntimeWarning", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if examples(p) and p.name not in ("gpu.md", "tutorial.md")],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text(examples(page), "utf-8")
    run("page.py", tmp_path)


def type_in(command, folder):
    """Return what a terminal shows for a shell command, in this virtual environment."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = {**os.environ, "PATH": path}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=300
    )
    if done.returncode in (-9, 128 + 9):  # a shell may or may not exec its last command
        return done.stdout + "Killed\n"
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def words(output):
    """Leave out the sizes of checkpoints, which depend on torch's release."""
    return re.sub(r"[\d.]+ kB", "", output).split()


@pytest.mark.posix
def test_the_tutorial_can_be_followed_and_its_kill_changes_nothing(tmp_path):
    page = ROOT / "docs/tutorial.md"
    for script in blocks(page, "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", script)[1]).write_text(script, "utf-8")
    session = "".join(blocks(page, "console"))
    assert "\nKilled\n" in session and not blocks(page, "sh")
    for entry in re.split(r"^\$ ", session, flags=re.M)[1:]:
        command, _, shown = entry.partition("\n")
        assert words(type_in(command, tmp_path)) == words(shown), command
    for name in ("{}.mms", "{}/step-000000000500.mms"):
        resumed, unbroken = (tmp_path / name.format(run) for run in ("run", "unbroken"))
        assert resumed.read_bytes() == unbroken.read_bytes(), name


def test_the_quickstart_learns_and_survives_a_kill(tmp_path):
    lines = run(ROOT / "docs/examples/quickstart.py", tmp_path).splitlines()
    before, after = map(int, re.findall(r"(\d+)%", lines[0]))
    assert before < 70 and after > 95
    assert lines[1].endswith("exit code -15" if WINDOWS else "exit code -9")
    assert f"{after}%" in lines[2] and len(lines) == 5


def test_two_servers_follow_a_trainer_to_its_last_step(tmp_path):
    deltas, mapping = sorted(run(ROOT / "docs/examples/follow.py", tmp_path).splitlines())
    assert deltas == "By deltas: 30 whole versions, up to step 30"
    assert re.fullmatch(r"By mapping: \d+ whole versions, up to step 30", mapping)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / (target or page.name)).read_text("utf-8")
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text("utf-8").partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def reference(module):
    """Return the rows that the API reference has for a module, as the code in each cell."""
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.partition(f"\n## `{module}`\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.*?)`", cell) for cell in row] for row in rows]


class Elided:
    def __repr__(self):
        return "..."


def spelled(name, value):
    """Return a name as the reference must write it: with its arguments, if users call it."""
    is_error = isinstance(value, type) and issubclass(value, Exception)
    if not callable(value) or is_error or value in RESULTS:
        return name
    parameters = [
        p.replace(
            annotation=p.empty,
            default=Elided() if isinstance(p.default, SearchStrategy) else p.default,
        )
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"')


def members(name, kind):
    """Return what mmstore gives a class, less the hooks that a framework calls."""
    names = set(inspect.get_annotations(kind))
    for base in kind.__mro__:
        if base.__module__.startswith("mmstore."):
            names |= set(vars(base))
    for base in kind.__mro__:
        if base.__module__.startswith(("torch.", "lightning")):
            names -= set(vars(base))
    if kind.__name__ == "TrainerMixin":
        names -= set(dir(importlib.import_module("transformers").Trainer))
    if kind is mm.Tensor:  # NumPy's own manual has these
        names -= set(dir(np.ndarray)) - {"shape", "dtype", "device"}
    names = {n for n in names if n[0] != "_" or n == "__cuda_array_interface__"}
    return [spelled(f"{name}.{n}", getattr(kind, n, None)) for n in names]


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_has_every_public_name_and_signature(name):
    module, expected = importlib.import_module(name), []
    for key in module.__all__:
        if f"{name}.{key}" not in MODULES:
            expected.append(spelled(key, value := getattr(module, key)))
            expected += members(key, value) if isinstance(value, type) else []
    expected += ["__version__"] if module is mm else []
    assert sorted(code for row in reference(name) for code in row[0]) == sorted(expected)


def test_the_reference_has_the_bases_of_each_error():
    listed = {row[0][0]: row[1] for row in reference("mmstore") if row[0][0].endswith("Error")}
    assert listed == {
        name: [base.__name__ for base in getattr(mm, name).__bases__ if base is not mm.Error]
        for name in mm.__all__
        if name.endswith("Error")
    }
