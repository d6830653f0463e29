"""Each kind of save and load as turns: what comes before it, what is timed, what is checked."""

import functools
import itertools
from pathlib import Path

import mmstore as mm
from bench import disk, workloads
from bench.file_peers import Library
from bench.turns import Turn, touch
from bench.workloads import State

UNVERIFIED = "mmstore, unverified"
_CROWD = 1000
_REHEARSED_BYTES = 64 << 20  # the time of a smaller state does not go to faults


class Contender:
    """A library with its file, and with as much of the state as it can do in reasonable time."""

    def __init__(self, name: str, library: Library, path: Path, state: State, target: State):
        self.name, self.library, self.path = name, library, path
        # Only a crowd is cut short, since a part of a model is not like the rest.
        most = library.most_tensors if len(state) > _CROWD else None
        self.state = dict(itertools.islice(state.items(), most))
        self.target = {key: target[key] for key in self.state}
        self.scale = len(state) / len(self.state)
        self.cached = False
        self._nbytes = sum(tensor.nbytes for tensor in self.state.values())

    def warm_up(self) -> None:
        """Pay for imports and pools, which would count against a way in its first round."""
        few = dict(itertools.islice(self.state.items(), 2))
        self.library.save(few, self.path, False)
        for load in self.library.loads.values():
            load(self.path)
        for fill in self.library.fills.values():
            fill(self.path, {key: self.target[key] for key in few})
        disk.remove(self.path)

    def save(self, sync: bool) -> None:
        self.library.save(self.state, self.path, sync)

    def durable(self) -> list[Turn]:
        def before() -> None:
            disk.remove(self.path)
            touch(self._nbytes)

        turn = Turn(self.name, "", lambda: self.save(True), before, lambda _: self._saved(turn))
        return [turn]

    def unsynced(self) -> list[Turn]:
        def rehearse() -> None:
            disk.remove(self.path)
            if self._nbytes >= _REHEARSED_BYTES:
                self.save(False)
                disk.remove(self.path)

        def after(_: None) -> None:
            self._saved(turn)
            disk.remove(self.path)  # or the kernel would write it out during the next turn

        turn = Turn(self.name, "", lambda: self.save(False), rehearse, after)
        return [turn]

    def uncached(self) -> list[Turn]:
        def before() -> None:
            disk.evict(self.path)
            touch(2 * self._nbytes)  # for the cache and for the tensors

        return [Turn(self.name, way, call, before, self._check) for way, call in self._loads()]

    def new(self) -> list[Turn]:
        large = self._nbytes >= _REHEARSED_BYTES
        return [
            Turn(self.name, way, call, call if large else lambda: None, self._check)
            for way, call in self._loads()
        ]

    def into(self) -> list[Turn]:
        around = (lambda: workloads.clear(self.target), lambda _: self._check(self.target))
        turns = [
            Turn(self.name, way, functools.partial(fill, self.path, self.target), *around)
            for way, fill in self.library.fills.items()
        ]
        if self.name == "mmstore":
            call = functools.partial(mm.load, self.path, into=self.target, verify=False)
            turns.append(Turn(UNVERIFIED, "", call, *around))
        return turns

    def _loads(self) -> list[tuple[str, functools.partial]]:
        return [(way, functools.partial(f, self.path)) for way, f in self.library.loads.items()]

    def _saved(self, turn: Turn) -> None:
        if len(turn.samples) == 1:  # reading it back every time would double the run
            self._check(self._loads()[0][1]())

    def _check(self, found: State) -> None:
        workloads.check(found, self.state, self.name)
