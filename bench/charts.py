"""Draw the charts from a run's JSON. They have no background, and suit light and dark pages.

A row is drawn if its data has `seconds`, a dict by contender that includes mmstore.
"""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.results import Results

HEADLINE = "save-and-load"

_INK = "#767e88"  # about 4 to 1 against both white and near-black
_COLORS = {"mmstore": "#2b8be0", "safetensors": "#d9822b", "torch.save": "#9aa0a8"}
_SPARE_COLORS = ["#2fa36b", "#c75fb0", "#d9534f", "#8f7ae5", "#b59f1b", "#2aa9b3"]
_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",  # outlines would be most of the file
    "svg.hashsalt": "mmstore",  # so that the same figures give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], _INK),
    "axes.labelcolor": _INK,
}
_HEADLINE_ROWS = {
    "unsynced": "Save, no sync",
    "durable": "Durable save",
    "into": "Load in place",
    "new": "Load new tensors",
    "uncached": "Load from disk",
}

Table = dict[str, Any]


def draw(results: Results, folder: Path) -> None:
    """Write the README's chart, and one for each benchmark that has times to compare."""
    with matplotlib.rc_context(_STYLE):
        for name, figure in figures(results).items():
            figure.savefig(folder / f"{name}.svg", transparent=True, metadata={"Date": None})


def figures(results: Results) -> dict[str, Figure]:
    drawn = {}
    for name, result in results.items():
        tables = [t | {"rows": list(filter(_compares, t["rows"]))} for t in result["tables"]]
        if tables := [table for table in tables if table["rows"]]:
            drawn[name] = _ratios(tables)
            if name == "files":
                drawn[HEADLINE] = _headline(tables, result["machine"])
    return drawn


def _compares(row: dict[str, Any]) -> bool:
    seconds = row["data"].get("seconds")
    return isinstance(seconds, dict) and "mmstore" in seconds and len(seconds) > 1


def _headline(tables: list[Table], machine: dict[str, Any]) -> Figure:
    """Every kind of save and load, won or lost, with a panel for each state."""
    figure = Figure((8.2, 4.3), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for axes, table in zip(panels, tables, strict=True):
        _bars(axes, table)
    panels[0].set_yticks(range(len(_HEADLINE_ROWS)), _HEADLINE_ROWS.values())
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    note = (
        f"Milliseconds for the first call of a new process, on {machine['cores']} cores; "
        "shorter is better. Only mmstore verifies."
    )
    figure.supxlabel(note, fontsize=9)
    return figure


def _bars(axes: Axes, table: Table) -> None:
    rows = {row["data"]["row"]: row["data"] for row in table["rows"]}
    places = {at: rows[key] for at, key in enumerate(_HEADLINE_ROWS) if key in rows}
    first = table["rows"][0]["data"]
    for step, (name, color) in enumerate(_COLORS.items(), -1):
        if name in first["seconds"]:
            times = [data["seconds"][name] * 1e3 for data in places.values()]
            bars = axes.barh([at + step * 0.27 for at in places], times, 0.24, color=color)
            bars.set_label(name)
            axes.bar_label(bars, [f"{time:,.0f}" for time in times], padding=3, fontsize=9)
    title = f"{table['title']}\n{table['note'].rstrip('.')}"
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.margins(x=0.22, y=0.02)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)


def _ratios(tables: list[Table]) -> Figure:
    """A dot for each contender's time over that of mmstore, so a dot on the left is a loss."""
    heights = [0.24 * len(table["rows"]) + 0.7 for table in tables]
    figure = Figure((9, sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    colors = dict(_COLORS)
    for axes, table in zip(panels, tables, strict=True):
        rows = [row["data"]["seconds"] for row in table["rows"]]
        for name in dict.fromkeys(name for row in rows for name in row if name != "mmstore"):
            dots = [(row[name] / row["mmstore"], at) for at, row in enumerate(rows) if name in row]
            if name in ("memcpy", "floor"):
                look = {"marker": "2" if name == "floor" else "|", "s": 110, "color": _INK}
            else:
                spare = _SPARE_COLORS[(len(colors) - len(_COLORS)) % len(_SPARE_COLORS)]
                look = {"color": colors.setdefault(name, spare), "alpha": 0.85}
            axes.scatter(*zip(*dots, strict=True), label=name, **look)
        axes.axvline(1, color=_COLORS["mmstore"], linewidth=1)
        axes.set_yticks(range(len(rows)), [r["cells"][0].replace("`", "") for r in table["rows"]])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(
            lambda ratio, _: f"{ratio:g}" if ratio >= 1 else f"1/{1 / ratio:g}"
        )
        axes.grid(axis="y", color=_INK, alpha=0.2)
        axes.set_title(table["title"], loc="left", fontsize=10, fontweight="bold")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
    panels[-1].set_xlabel("Time over that of mmstore. Right of the line, mmstore is faster.")
    return figure
