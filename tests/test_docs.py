"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import mmstore as mm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run(script, folder):
    command = [sys.executable, "-W", "error::RuntimeWarning", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name != "gpu.md"], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text(examples(page))
    run("page.py", tmp_path)


def test_the_quickstart_learns_and_survives_a_kill(tmp_path):
    lines = run(ROOT / "docs/examples/quickstart.py", tmp_path).splitlines()
    before, after = map(int, re.findall(r"(\d+)%", lines[0]))
    assert before < 70 and after > 95
    assert "SIGKILL" in lines[1] and f"{after}%" in lines[2] and len(lines) == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / (target or page.name)).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page_and_the_manual_every_name():
    readme, manual = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES[1:])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in mm.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
