"""A store on a simulated disk, beside a model of what a power cut at each moment may leave."""

import dataclasses
import itertools
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import records
from tests.native.disk import Disk, Killed
from tests.native.helpers import PAGE, noise


@dataclass(frozen=True)
class State:
    """A store's contents. `loose` has the older values of tensors written in place, unflushed."""

    tensors: dict = field(default_factory=dict)
    attrs: dict = field(default_factory=dict)
    snapshots: dict = field(default_factory=dict)
    loose: dict = field(default_factory=dict)
    unsealed: frozenset = frozenset()

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def admits(self, found):
        if found is None or (self.attrs, self.snapshots.keys()) != (
            found.attrs,
            found.snapshots.keys(),
        ):
            return False
        return (
            self.tensors.keys() == found.tensors.keys()
            and found.unsealed <= self.unsealed
            and all(self._admits_tensor(name, found) for name in self.tensors)
            and all(state.admits(found.snapshots[k]) for k, state in self.snapshots.items())
        )

    def _admits_tensor(self, name, found):
        array = found.tensors[name]
        older = self.loose.get(name, ()) if name in found.unsealed else ()
        versions = [v for v in (self.tensors[name], *older) if v.shape == array.shape]
        return bool(versions) and bool(np.any([array == v for v in versions], axis=0).all())


def read_state(path):
    """Return what a file holds, which must verify, or `None` if there is no file."""
    if not path.exists():
        return None

    def state_of(store):
        return State({name: np.array(tensor) for name, tensor in store.items()}, dict(store.attrs))

    with mm.open(path) as store:
        report = store.verify()
        assert report.ok, report
        snapshots = {}
        for label in store.snapshots:
            with mm.open(path, at=label) as snapshot:
                snapshots[label] = state_of(snapshot)
        return state_of(store).but(snapshots=snapshots, unsealed=frozenset(report.unsealed))


def admits(state, found):
    return found is None if state is None else state.admits(found)


class Trial:
    """Each method does one thing to the store and to the model, and records every moment of it.

    `moments` has `(moment, the states allowed then, whether a root slot may rot as well)`.
    """

    def __init__(self, path, patch, **options):
        patch.setattr(records, "BLOCK", PAGE)
        self.path, self.store, self.state = path, None, None
        self.moments, self.allowed = [], [None]
        self.disk = Disk(patch, self._observe, **options)
        self._seeds, self._depth, self._lent = itertools.count(), 0, {}

    def _observe(self, moment, *, rots=False):
        self.moments.append((moment, tuple(self.allowed), rots))

    @contextmanager
    def _step(self, new, *, durable=True):
        if durable:
            new = new.but(loose={})
        if not self._depth:
            self.allowed.append(new)
        yield
        self.state = new
        if not self._depth:
            if durable:
                self.allowed = [new]
            self._observe(self.disk.moment())

    def _arrays(self, sizes):
        return {name: noise(next(self._seeds), size) for name, size in sizes.items()}

    def open(self, mode):
        creates = mode == "w" or self.state is None
        with self._step(State() if creates else self.state, durable=creates):
            self.store = mm.open(self.path, mode)

    def close(self):
        self._lent.clear()
        with self._step(self.state.but(unsealed=frozenset())):
            self.store.close()
        self._observe(self.disk.moment(), rots=True)

    def save(self, *, sync=True, **sizes):
        arrays = self._arrays(sizes)
        with self._step(State(arrays), durable=sync):
            mm.save(arrays, self.path, sync=sync)

    def put(self, **sizes):
        arrays, state = self._arrays(sizes), self.state
        unsealed = state.unsealed - sizes.keys()
        with self._step(state.but(tensors=state.tensors | arrays, unsealed=unsealed)):
            self.store.update(arrays)

    def create(self, name, size):
        with self._step(self.state.but(tensors=self.state.tensors | {name: np.zeros(size, "u1")})):
            self.store.create(name, mm.Desc((size,), "uint8"))

    def delete(self, name):
        rest = {key: array for key, array in self.state.tensors.items() if key != name}
        with self._step(self.state.but(tensors=rest)):
            del self.store[name]

    def set_attr(self, key):
        value = next(self._seeds)
        with self._step(self.state.but(attrs=self.state.attrs | {key: value})):
            self.store.attrs[key] = value

    def append(self, name, size):
        rows, tensors = noise(next(self._seeds), size), self.state.tensors
        with self._step(self.state.but(tensors=tensors | {name: np.append(tensors[name], rows)})):
            self.store.append(name, rows)

    def resize(self, name, size):
        tensors = self.state.tensors
        kept = tensors[name][:size]
        with self._step(
            self.state.but(tensors=tensors | {name: np.pad(kept, (0, size - kept.size))})
        ):
            self.store.resize(name, size)

    def rename(self, old, new):
        def renamed(name):
            return new if name == old else name

        tensors = {renamed(name): array for name, array in self.state.tensors.items()}
        unsealed = frozenset(map(renamed, self.state.unsealed))
        with self._step(self.state.but(tensors=tensors, unsealed=unsealed)):
            self.store.rename(old, new)

    def transfer(self, keep, **sizes):
        arrays = {name: self.state.tensors[name] for name in keep} | self._arrays(sizes)
        with self._step(self.state.but(tensors=arrays, unsealed=frozenset(self._lent))):
            mm.transfer(arrays, self.store)

    def write(self, name, start, stop, *, lend=False):
        state, part = self.state, noise(next(self._seeds), stop - start)
        old, array = state.tensors[name], state.tensors[name].copy()
        array[start:stop] = part
        new = state.but(tensors=state.tensors | {name: array})
        if not self._depth:
            loose = state.loose | {name: (old, *state.loose.get(name, ()))}
            new = new.but(loose=loose, unsealed=state.unsealed | {name})
        with self._step(new, durable=False):
            if lend and name not in self._lent:
                self._lent[name] = self.store[name].numpy()
            self._lent.get(name, self.store[name])[start:stop] = part

    def flush(self):
        with self._step(self.state):
            self.store.flush()

    def snapshot(self, label):
        state = self.state
        snapshots = state.snapshots | {label: State(state.tensors, state.attrs)}
        with self._step(state.but(snapshots=snapshots, unsealed=frozenset(self._lent))):
            self.store.snapshot(label)

    def rollback(self, label):
        with self._step(self.state.snapshots[label].but(snapshots=self.state.snapshots)):
            self.store.rollback(label)

    def drop_snapshot(self, label):
        rest = {key: state for key, state in self.state.snapshots.items() if key != label}
        with self._step(self.state.but(snapshots=rest)):
            self.store.drop_snapshot(label)

    def compact(self):
        with self._step(self.state.but(unsealed=frozenset())):
            self.store.compact()

    @contextmanager
    def transaction(self, *, abandon=False):
        before = self.state
        self._depth += 1
        try:
            with suppress(ZeroDivisionError), self.store.transaction():
                yield
                if abandon:
                    self.state = before
                    raise ZeroDivisionError
                if self._depth == 1:
                    self.allowed.append(self.state.but(loose={}))
        finally:
            self._depth -= 1
        if not self._depth and not abandon:
            with self._step(self.state):
                pass

    def interrupt(self, action, fault, index):
        """Run `action` with a fault at its operation `index`, and return that operation's name."""
        count, hit = itertools.count(), []

        def strike(name):
            if next(count) != index:
                return None
            hit.append(name)
            return fault

        self.disk.fault = strike
        try:
            action(self)
        except (Killed, OSError):
            assert hit
        else:
            # Only tidying up may fail without a word.
            assert hit in ([], ["remove"], ["truncate"]), f"the failed {hit} was ignored"
        finally:
            self.disk.fault = None
        return hit[0] if hit else None

    def take_over(self):
        """Kill the process, and open the store in another."""
        self.disk.dead = True
        with suppress(Killed):
            if self.store is not None:
                self.store.close()
        self.disk.dead = False
        self._lent.clear()
        found = read_state(self.path)
        seen = [state for state in self.allowed if admits(state, found)]
        assert seen, "a kill left neither the old state nor the new"
        self.state = seen[-1]
        self.open("a")


def record(folder, scenario, **options):
    """Run `scenario` in a new folder under `folder`, and return its finished `Trial`."""
    home = folder / str(len(list(folder.iterdir())))
    home.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        trial = Trial(home / "store.mms", patch, **options)
        try:
            scenario(trial)
        finally:
            trial.disk.dead = True
            with suppress(Killed):
                if trial.store is not None:
                    trial.store.close()
            trial.disk.close()
    return trial


def check_power_cuts(trial, rng, samples, seen):
    """Open crash images of each moment, adding their hashes to `seen`. Raises if one is wrong."""
    path, states = trial.path.with_name("crashed.mms"), {}
    for step, (moment, allowed, rots) in enumerate(trial.moments):
        for sample in range(samples):
            image = moment.image(trial.path.name, rng)
            if rots and image:
                slot = sample % 2 * PAGE
                image = image[:slot] + bytes(PAGE) + image[slot + PAGE :]
            if (key := hash(image)) not in states:
                path.unlink(missing_ok=True)
                if image is not None:
                    path.write_bytes(image)
                states[key] = read_state(path)
                if image is not None and len(states) % 25 == 0:
                    _check_next_writer(path, states[key])
                seen.add(key)
            assert any(admits(state, states[key]) for state in allowed), f"wrong at moment {step}"


def _check_next_writer(path, found):
    later = noise(0, 2 * PAGE)
    with mm.open(path, "r+") as store:
        store["later"] = later
    expected = found.but(tensors=found.tensors | {"later": later}, unsealed=frozenset())
    assert expected.admits(read_state(path))
