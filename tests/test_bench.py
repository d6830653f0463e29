"""The benchmarks' report, charts and checks. Nothing here depends on how long anything takes."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import mmstore
from bench import charts, delta_peers, files, libraries, report, results, timing, traces, workloads

ROOT = Path(__file__).parent.parent


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setenv(report.RECORDS, str(path := tmp_path / "records"))
    return lambda: report.collect(path)


def texts(svg):
    return [node.text for node in ElementTree.parse(svg).iterfind(".//{*}text")]


def test_every_benchmark_can_be_imported(monkeypatch):
    monkeypatch.delenv("ONEDNN_LIB", raising=False)  # which cannot be loaded after torch
    names = [path.stem for path in (ROOT / "bench").glob("[a-z]*.py")]
    code = "import " + ", ".join(f"bench.{name}" for name in names)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and len(names) > 20, done.stderr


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


@pytest.mark.parametrize(
    ("safetensors", "floor", "met"), [(1.5, 0.5, True), (1.1, 0.9, True), (1.4, 0.8, False)]
)
def test_a_durable_save_is_held_to_safetensors_or_the_floor(recorded, safetensors, floor, met):
    files.hold("module", "durable", {"mmstore": 1, "safetensors": safetensors, "floor": floor})
    assert [target["met"] for target in recorded()["targets"]] == [met]


def test_no_turn_always_follows_the_same_one():
    order = []
    timing.race([timing.Turn(n, "", lambda n=n: order.append(n) or 1) for n in "abc"], 7)
    assert all("".join(pair) in "".join(order) for pair in itertools.permutations("abc", 2))


def test_a_contender_is_given_its_best_way():
    ways = [("ours", "a", 1), ("peer", "b", 5), ("peer", "c", 50)]
    turns = [timing.Turn(name, way, lambda cost=cost: cost) for name, way, cost in ways]
    assert timing.race(turns, 3) == {"ours": turns[0], "peer": turns[1]}
    assert [turn.samples for turn in turns] == [[1] * 3, [5] * 3, [50]]


@pytest.mark.parametrize(
    "change",
    [{"v": 0}, {"w": np.zeros(2)}, {"w": np.ones(2).view("i8")}, {"w": np.ones((1, 2))}, {"n": 2}],
    ids=["name", "value", "dtype", "shape", "step"],
)
def test_a_wrong_load_ends_the_benchmark(change):
    state = {"w": np.ones(2), "n": 1}
    with pytest.raises(SystemExit, match="peer gave"):
        workloads.check(*map(workloads.fingerprint, (state | change, state)), "peer")


@pytest.mark.parametrize("name", ["mmstore", "safetensors", "torch.save"])
def test_every_load_owns_its_memory(name, tmp_path):
    def new():
        return workloads.WORKLOADS["adam"].make(workloads.Sizes(0.1, 0, 0))

    library, path = libraries.LIBRARIES[name](True), tmp_path / "state"
    library["unsynced"][""](state := workloads.trained(new()), path)
    loaded = [load(path) for load in library["new"].values()]
    for fill in library["into"].values():
        fill(path, target := workloads.cleared(new()))
        loaded.append(target)
    with open(path, "r+b") as file:  # which a tensor that still maps the file would show
        file.write(bytes(path.stat().st_size))
    assert all(workloads.fingerprint(each) == workloads.fingerprint(state) for each in loaded)


def test_the_floors_and_the_peers_import_no_part_of_mmstore():
    program = "import sys, bench.fork_server; sys.exit('mmstore' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_the_readme_chart_shows_a_loss(recorded, tmp_path):
    report.Table("Many", ["Work"], note="26 MB.").row(
        "Durable save", seconds={"mmstore": 3.21, "safetensors": 0.5}, row="durable"
    )
    charts.draw({"files": recorded() | {"machine": {"cores": 2}}}, tmp_path)
    svg = tmp_path / "save-and-load.svg"
    assert {"3,210", "500", "Many", "26 MB", "safetensors"} <= set(texts(svg))
    assert svg.stat().st_size < 30_000


def test_a_small_run_gives_tables_targets_and_charts(tmp_path):
    command = [sys.executable, "-m", "bench", "--output", tmp_path, "files"]
    command += ["--directory", tmp_path, "--workloads", "adam", "--peers", "safetensors", "floor"]
    command += ["--rounds", "1", "--megabytes", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "results.json").read_text())["files"]
    assert found["machine"]["versions"]["numpy"] == np.__version__
    (table,) = found["tables"]
    assert [row["data"]["row"] for row in table["rows"]] == list(files.ROWS)
    for row in table["rows"]:
        assert list(row["data"]["seconds"]) == ["mmstore", "safetensors", "floor"]
        assert report.line(row["cells"]) in done.stdout
    assert len(found["targets"]) == 5
    assert all(target["work"] in done.stdout for target in found["targets"])
    assert "Load from the disk" in texts(tmp_path / "files.svg")
    assert "Load from disk" in texts(tmp_path / "save-and-load.svg")


@pytest.mark.parametrize("name", ["Indices and values", "XOR and zstd 1"])
def test_a_peer_patches_its_base(name, tmp_path):
    old = np.random.default_rng(0).integers(1 << 16, size=1001, dtype=np.uint16)
    new = old + (np.arange(1001) % 7 == 0)
    peer = delta_peers.deltas("bfloat16")[name]
    peer.write(new.copy(), old, 600, tmp_path / "delta")
    peer.read(tmp_path / "delta", old, 600)
    np.testing.assert_array_equal(old, new)


def test_a_small_run_of_deltas_gives_sizes_and_memory(tmp_path):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.05, 300_000).astype(np.float32)
    base = weights.astype(ml_dtypes.bfloat16)
    trace = {"float32": weights, "base": base}
    for name, share in traces.CHANGED.items():
        trace[name] = (base.view(np.uint16) + (rng.random(base.size) < share)).view(base.dtype)
    for name, array in trace.items():
        mmstore.save({"weight": array}, tmp_path / f"{name}.safetensors")
    command = [sys.executable, "-m", "bench", "--output", tmp_path, "deltas", "--traces", tmp_path]
    command += ["--directory", tmp_path, "--only", "whole", "deltas", "memory"]
    command += ["--rounds", "1", "--gigabytes", "0.002"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *races, memory = json.loads((tmp_path / "results.json").read_text())["deltas"]["tables"]
    for table in races:
        sizes = {row["cells"][0]: row["data"]["size"] for row in table["rows"]}
        assert sizes["mmstore"] < sizes["mmstore, plain"]
    assert len(races) == 4 and len(memory["rows"]) == 6
