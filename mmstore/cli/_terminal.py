"""What the commands print. All text goes through `safe`, and none is ever read as markup."""

import json
import math
import shutil
import sys
import threading
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from mmstore.cli._names import unused
from mmstore.contents.summary import printable
from mmstore.errors import listing
from mmstore.progress import reporting_to
from mmstore.system.terminal import is_interactive

_WIDEST = 72  # a longer cell sticks out, and does not push its whole column aside
_LONGEST_INTEGER = 10_000  # bits; Python refuses to print much more
_QUIET_SECONDS = 0.5  # a bar that comes and goes sooner is only a flicker
_MAX_CAUSES = 10


class Span(NamedTuple):
    """Text, and the Rich style that a terminal shows it in."""

    text: str
    style: str = ""


Cell = str | Span | list[Span]


class Screen:
    """Lines of text on a stream, in colour if that is a terminal which takes it."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self._encoding = self._stream.encoding or "utf-8"
        self._console = None
        self.width = 100
        if is_interactive(self._stream):
            from rich.console import Console  # only here: a script should not wait for it

            console = Console(file=self._stream)
            # An older Windows console would show the escape sequences as they are.
            if console.color_system and not (console.no_color or console.legacy_windows):
                self._console = console
            self.width = shutil.get_terminal_size().columns
        self.is_unicode = self.safe("├█▏") == "├█▏"

    def safe(self, text: str) -> str:
        """Return `text` with what would act on a terminal, or cannot be encoded, spelled out."""
        text = printable(text)
        if text.isascii():
            return text
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def line(self, *parts: str | Span) -> None:
        """Print one line."""
        self._stream.write("".join([self._render(part)[0] for part in parts]) + "\n")

    def table(self, rows: Iterable[Sequence[Cell]], right: Sequence[int] = ()) -> None:
        """Print rows in columns, those numbered in `right` flush right.

        The last cell of a row that is shorter than the first may run over the columns after it.
        """
        rendered = [[self._render(cell) for cell in row] for row in rows]
        widths = [0] * max(map(len, rendered), default=0)
        for cells in rendered:
            for at, (_, width) in enumerate(cells if len(cells) == len(widths) else cells[:-1]):
                widths[at] = max(widths[at], width if width <= _WIDEST else 0)
        lines = []
        for cells in rendered:
            padded = [
                " " * (widths[at] - width) + text
                if at in right
                else text + " " * (widths[at] - width)
                for at, (text, width) in enumerate(cells)
                if text or widths[at]
            ]
            lines.append("  ".join(padded).rstrip() + "\n")
        self._stream.write("".join(lines))

    def _render(self, cell: Cell) -> tuple[str, int]:
        """Return what to write for `cell`, and how many columns that takes."""
        if isinstance(cell, list):
            parts = [self._render(span) for span in cell]
            return "".join([text for text, _ in parts]), sum([width for _, width in parts])
        text, style = (cell, "") if isinstance(cell, str) else cell
        text = self.safe(text)
        width = len(text) if text.isascii() else _width(text)
        if style and self._console:
            text = self._console.get_style(style).render(text)
        return text, width


def _width(text: str) -> int:
    from rich.cells import cell_len

    return cell_len(text)


def heads(*titles: str) -> list[Cell]:
    """Return the first row of a table."""
    return [Span(title, "dim") for title in titles]


def print_unreadable(screen: Screen, causes: Mapping[str, str]) -> None:
    """Print why some entries cannot be read. A missing shard alone can make hundreds."""
    shown = list(dict.fromkeys(causes.values()))[:_MAX_CAUSES]  # one base may serve many tensors
    screen.table([Span("unreadable", "yellow"), cause] for cause in shown)
    if rest := [name for name, cause in causes.items() if cause not in shown]:
        screen.line(Span("unreadable", "yellow"), f"  {listing(rest, 3)}; --json says why")


def complain(kind: str, message: str) -> None:
    """Print an error or a warning as one line on standard error."""
    style = "bold red" if kind == "error" else "bold yellow"
    Screen(sys.stderr).line("mmstore: ", Span(f"{kind}:", style), " ", message)


def print_json(report: Mapping[str, Any]) -> None:
    """Print one line of strict, ASCII JSON."""
    sys.stdout.write(json.dumps(_json_value(report), allow_nan=False) + "\n")


def _json_value(value: Any) -> Any:
    if isinstance(value, str):  # strict parsers refuse a lone surrogate, even an escaped one
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or (isinstance(value, int) and value.bit_length() < _LONGEST_INTEGER):
        return value
    if isinstance(value, int):
        return hex(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Mapping | Namespace):
        pairs = (value if isinstance(value, Mapping) else vars(value)).items()
        found: dict[str, Any] = {}
        for key, item in pairs:
            text = _json_value(key) if isinstance(key, str) else _python_text(key)
            found[unused(text, found)] = _json_value(item)  # 1 may stand beside "1"
        return found
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    return _python_text(value)


def _python_text(value: Any) -> str:
    try:
        return printable(repr(value))
    except ValueError:  # an integer of more digits than Python will print, or a set with one
        return hex(value) if isinstance(value, int) else json.dumps(_json_value(list(value)))


if TYPE_CHECKING:
    from rich.progress import Progress


class _Bar:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._title, self._done = "Opening", 0
        self._total: int | None = None
        self.shown: Progress | None = None

    def begin(self, title: str, nbytes: int | None) -> None:
        with self._lock:
            self._title, self._total, self._done = title, nbytes, 0
            if self.shown:
                self.shown.remove_task(self.shown.task_ids[0])
                self.shown.add_task(title, total=nbytes)

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if self.shown:
                # Tensors that overlap are read more than once.
                done = min(self._done, self._total or self._done)
                self.shown.update(self.shown.task_ids[0], completed=done)

    def show(self) -> None:
        display = _new_display()
        with self._lock:
            display.add_task(self._title, total=self._total, completed=self._done)
            self.shown = display
            display.start()


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show the progress of the block if standard error is a terminal, and leave no trace."""
    if not is_interactive(sys.stderr):
        yield
        return
    bar = _Bar()
    timer = threading.Timer(_QUIET_SECONDS, bar.show)
    try:
        timer.start()
        with reporting_to(bar):
            yield
    finally:
        timer.cancel()
        timer.join()
        if bar.shown:
            bar.shown.stop()


def _new_display() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # it may be carrying a file
        redirect_stderr=False,
    )
