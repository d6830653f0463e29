"""Time slow calls in turn, each from the same state of memory."""

import ctypes
import gc
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.timing import rest

_MOST_ROUNDS = 15
_HOPELESS = 2  # times the time of the contender's best way


@dataclass(eq=False)
class Turn:
    """One way in which a contender does the work. Only `call` is timed."""

    contender: str
    way: str
    call: Callable[[], Any]
    before: Callable[[], object] = lambda: None
    after: Callable[[Any], object] = lambda result: None
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def take(self) -> None:
        gc.collect()
        self.before()
        trim()  # or whoever uses malloc would get pages that the last turn has faulted in
        rest()  # or OpenMP's threads, which spin after `before`, would have a core to themselves
        start = time.perf_counter()
        result = self.call()
        self.samples.append(time.perf_counter() - start)
        self.after(result)


def race(turns: Sequence[Turn], rounds: int, seconds: float = 0) -> dict[str, Turn]:
    """Return each contender's way with the best median, after at least `rounds` rounds.

    There are more rounds until `seconds` have passed. Each has another order, since a turn can
    leave the disk busy for the next. A way that is far behind another of the same contender gets
    no further turn.
    """
    turns, end = list(turns), time.perf_counter() + seconds
    best: dict[str, Turn] = {}
    for index in range(max(rounds, _MOST_ROUNDS)):
        if index >= rounds and time.perf_counter() >= end:
            break
        for turn in random.Random(index).sample(turns, len(turns)):
            turn.take()
        for name in dict.fromkeys(turn.contender for turn in turns):
            best[name] = min((t for t in turns if t.contender == name), key=lambda t: t.median)
        turns = [t for t in turns if min(t.samples) <= _HOPELESS * best[t.contender].median]
    return best


def trim() -> None:
    """Give the kernel the freed memory that malloc keeps."""
    ctypes.CDLL(None).malloc_trim(0)


def touch(nbytes: int) -> None:
    """Use and free memory, so that the next `nbytes` of new pages cost no more than usual.

    A virtual machine gives idle memory back to its host, and whoever came first would pay.
    """
    np.empty(nbytes, np.uint8)[::4096] = 1
