"""The benchmarks' report, charts and checks. Nothing here depends on how long anything takes."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from bench import charts, file_targets, report, results, turns, workloads

ROOT = Path(__file__).parent.parent


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setenv(report.RECORDS, str(path := tmp_path / "records"))
    return lambda: report.collect(path)


def texts(svg):
    return [node.text for node in ElementTree.parse(svg).iterfind(".//{*}text")]


def test_a_table_is_printed_as_markdown_and_recorded(recorded, capsys):
    table = report.Table("Title", ["Work", "Time"], note="A note.")
    table.row("a|b", 2, seconds=np.float32(0.5))
    assert capsys.readouterr().out == (
        "\n### Title\n\nA note.\n\n| Work | Time |\n| --- | ---: |\n| a\\|b | 2 |\n"
    )
    assert recorded()["tables"][0]["rows"] == [{"cells": ["a|b", "2"], "data": {"seconds": 0.5}}]
    with pytest.raises(ValueError, match="2 columns"):
        table.row("too few")


def test_the_summary_shows_misses_and_failures(recorded):
    report.at_least("fast", np.float64(1.3), 1.3)
    report.at_least("slow", 1.299, 1.3)  # it is rounded for show, but not to pass
    report.at_least("bound", 1.1, 1.3, floor=1.2)
    report.at_most("big", 1234.5, 256, "MiB")
    summary = results.targets({"x": recorded() | {"failed": True}}).splitlines()
    assert "1 of 5 are met." in summary
    assert summary[-5:] == [
        "| x | fast | at least 1.3 times | 1.30 times | yes |",
        "| x | slow | at least 1.3 times | 1.30 times | NO |",
        "| x | bound | at least 1.3 times | 1.10 times; the floor reaches 1.20 | NO |",
        "| x | big | at most 256 MiB | 1,234 MiB | NO |",
        "| x | It failed, so targets may be missing |  |  | not measured |",
    ]


def test_a_save_with_no_sync_is_held_to_the_faster_peer(recorded):
    seconds = {"mmstore": 1, "safetensors": 2, "torch.save": 1.25, "h5py": 0.1}
    file_targets.speed("A state", "unsynced", "Save", seconds)
    assert [(t["value"], t["met"]) for t in recorded()["targets"]] == [(1.25, False)]


def test_no_turn_always_follows_the_same_one(monkeypatch):
    order = []
    monkeypatch.setattr(turns.gc, "collect", lambda: 0)
    monkeypatch.setattr(turns, "rest", lambda: 0)
    turns.race([turns.Turn(name, "", lambda name=name: order.append(name)) for name in "abc"], 7)
    assert all("".join(pair) in "".join(order) for pair in itertools.permutations("abc", 2))


def test_a_contender_is_given_its_best_way(monkeypatch):
    order, costs = [], {"a": 1, "b": 5, "c": 50}
    monkeypatch.setattr(turns.time, "perf_counter", lambda: sum(map(costs.get, order)))
    monkeypatch.setattr(turns.gc, "collect", lambda: 0)
    ways = [("ours", "a"), ("peer", "b"), ("peer", "c")]
    best = turns.race([turns.Turn(*way, lambda way=way: order.append(way[1])) for way in ways], 3)
    assert "".join(sorted(order)) == "aaabbbc"
    assert {name: turn.samples for name, turn in best.items()} == {"ours": [1] * 3, "peer": [5] * 3}


@pytest.mark.parametrize(
    "found",
    [{}, {"w": np.zeros(2)}, {"w": np.ones(2, "f4")}, {"w": np.ones((1, 2))}],
    ids=["name", "value", "dtype", "shape"],
)
def test_a_wrong_load_ends_the_benchmark(found):
    with pytest.raises(SystemExit, match="peer gave"):
        workloads.check(found, {"w": np.ones(2)}, "peer")


def test_the_readme_chart_shows_a_loss_and_marks_a_scaled_time(recorded, tmp_path):
    report.Table("Many as torch tensors", ["Work"]).row(
        "Durable save",
        seconds={"mmstore": 3.21, "safetensors": 0.5, "torch.save": 9},
        scales={"torch.save": 25},
        workload="small",
        framework="torch",
        row="durable",
        nbytes=26e6,
    )
    charts.draw({"files": recorded() | {"machine": {"cores": 2}}}, tmp_path)
    svg = tmp_path / "save-and-load.svg"
    assert {"3,210", "500", "≈9,000", "Many, 26 MB", "safetensors"} <= set(texts(svg))
    assert svg.stat().st_size < 30_000


def test_a_small_run_gives_tables_targets_and_charts(tmp_path):
    command = [sys.executable, "-m", "bench", "--output", tmp_path, "files"]
    command += ["--directory", tmp_path, "--workloads", "large", "small", "--frameworks", "torch"]
    command += ["--peers", "safetensors", "torch.save", "limit", "--rounds", "1", "--seconds", "0"]
    command += ["--large-mib", "1", "--small-count", "20"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "results.json").read_text())["files"]
    assert found["machine"]["versions"]["numpy"] == np.__version__
    assert [len(table["rows"]) for table in found["tables"]] == [6, 6]
    for row in (row for table in found["tables"] for row in table["rows"]):
        limit = ["limit"] * (row["data"]["row"] in ("durable", "unsynced", "uncached"))
        floor = ["floor"] * (row["data"]["row"] != "new")
        assert list(row["data"]["seconds"]) == [
            "mmstore",
            "safetensors",
            "torch.save",
            *limit,
            *floor,
        ]
        assert report.line(row["cells"]) in done.stdout
    assert len(found["targets"]) == 11
    assert all(target["work"] in done.stdout for target in found["targets"])
    assert "Uncached load" in texts(tmp_path / "files.svg")
    assert "Load from disk" in texts(tmp_path / "save-and-load.svg")
