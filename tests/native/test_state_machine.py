"""A store against a plain dict, under any order of calls."""

import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mmstore as mm
from mmstore.native import records
from tests.native.helpers import PAGE, noise

names = st.sampled_from("abc")
labels = st.sampled_from(["one", "two"])
sizes = st.sampled_from([1, 100, 0, PAGE, 5000, 3 * PAGE + 1, 70_000])
picks = st.integers(0, 11)


class Model:
    """Arrays by name, and for each the token of the assignment that bound it."""

    def __init__(self):
        self.tensors, self.bindings, self.attrs, self.snapshots = {}, {}, {}, {}


class Held:
    """An array of the store. Its values are fixed until its name is next written in place."""

    def __init__(self, name, array, *, is_foreign=False):
        self.name, self.array, self.expected = name, array, np.array(array)
        self.is_foreign = is_foreign  # whether it is another handle's


def assert_holds(store, model):
    assert set(store) == set(model.tensors) and len(store) == len(model.tensors)
    for name, array in model.tensors.items():
        assert np.array_equal(store[name], array), name
    assert dict(store.attrs) == model.attrs


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(records, "BLOCK", PAGE)
        self.patch.setattr("os.fsync", lambda fd: None)  # only a power cut could tell
        self.path = Path(tempfile.mkdtemp(), "store.mms")
        self.store, self.reader = mm.open(self.path, "x"), mm.open(self.path)
        self.model, self.reader_model = Model(), Model()
        self.transactions = []  # (context, the model before it)
        self.views, self.lent, self.revoked = [], {}, []
        self.count = 0
        self.origins = {}  # for a binding that a shrink made, the one whose bytes it kept

    def teardown(self):
        self.store.close()
        for context, *_ in reversed(self.transactions):
            context.__exit__(InterruptedError, InterruptedError(), None)
        self.patch.undo()
        shutil.rmtree(self.path.parent)

    @property
    def committed(self):
        return self.transactions[0][1] if self.transactions else self.model

    def fresh(self, size):
        self.count += 1
        return noise(self.count, size)

    def bind(self, name, array):
        self.count += 1
        self.model.tensors[name], self.model.bindings[name] = array.copy(), self.count
        self.take_back(name)

    def pick(self, index):
        return sorted(self.model.tensors)[index % len(self.model.tensors)]

    def written(self, binding):
        """Stop checking what may see a write in place: a view of the same binding, or a reader."""
        origin = self.origins.get(binding, binding)
        kin = {origin, *(other for other in self.origins if self.origins[other] == origin)}
        self.views = [
            (b, view) for b, view in self.views if b not in (kin if view.is_foreign else [binding])
        ]
        for name, other in self.reader_model.bindings.items():
            if other in kin:
                self.reader_model.tensors[name] = None

    def take_back(self, *names):
        self.revoked += [self.lent.pop(name) for name in names if name in self.lent]

    @initialize(first=sizes, second=sizes)
    def fill(self, first, second):
        self.assign("a", first)
        self.assign("b", second)

    @rule(name=names, size=sizes)
    def assign(self, name, size):
        self.store[name] = array = self.fresh(size)
        self.bind(name, array)

    @rule(chosen=st.dictionaries(names, sizes))
    def update(self, chosen):
        self.store.update(arrays := {name: self.fresh(size) for name, size in chosen.items()})
        for name, array in arrays.items():
            self.bind(name, array)

    @rule(name=names, size=sizes)
    def create(self, name, size):
        if name in self.model.tensors:
            with pytest.raises(mm.MismatchError):
                self.store.create(name, mm.Desc((size,), "uint8"))
        else:
            self.store.create(name, mm.Desc((size,), "uint8"))
            self.bind(name, np.zeros(size, np.uint8))

    @precondition(lambda self: self.model.tensors)
    @rule(index=picks, name=names)
    def copy_tensor(self, index, name):
        source = self.pick(index)
        self.store[name] = self.store[source]
        if name != source:
            self.bind(name, self.model.tensors[source])

    @rule(name=names)
    def delete(self, name):
        if self.model.tensors.pop(name, None) is None:
            with pytest.raises(KeyError):
                del self.store[name]
        else:
            del self.store[name], self.model.bindings[name]
            self.take_back(name)

    @rule(name=names, size=sizes)
    def append(self, name, size):
        rows = self.fresh(size)
        try:
            self.store.append(name, rows)
        except mm.BusyError:
            assert name in self.lent
            return
        if name in self.model.tensors:
            self.model.tensors[name] = np.append(self.model.tensors[name], rows)
        else:
            self.bind(name, rows)

    @precondition(lambda self: self.model.tensors)
    @rule(index=picks, size=sizes, by=st.sampled_from([None, -1, -PAGE, 1]))
    def resize(self, index, size, by):
        name = self.pick(index)
        array = self.model.tensors[name]
        size = size if by is None else max(array.size + by, 0)
        try:
            self.store.resize(name, size)
        except mm.BusyError:
            assert name in self.lent
            return
        if size < array.size:
            assert name not in self.lent
            # This handle's views now keep all their values. A reader sees writes to what stays.
            binding = self.model.bindings[name]
            self.bind(name, array[:size])
            self.origins[self.model.bindings[name]] = self.origins.get(binding, binding)
        else:
            self.model.tensors[name] = np.pad(array, (0, size - array.size))

    @precondition(lambda self: self.model.tensors)
    @rule(index=picks, new=names)
    def rename(self, index, new):
        old = self.pick(index)
        if new != old and new in self.model.tensors:
            with pytest.raises(mm.MismatchError):
                self.store.rename(old, new)
            return
        self.store.rename(old, new)
        for table in (self.model.tensors, self.model.bindings, self.lent):
            if old in table:
                table[new] = table.pop(old)

    @rule(value=st.integers())
    def change_inside_an_attr(self, value):
        self.store.attrs.setdefault("log", {"values": []})["values"].append(value)
        log = self.model.attrs.get("log", {"values": []})
        self.model.attrs["log"] = {"values": [*log["values"], value]}

    @rule(key=names, value=st.none() | st.integers())
    def set_attr(self, key, value):
        self.store.attrs[key] = self.model.attrs[key] = value

    @precondition(lambda self: self.model.tensors)
    @rule(index=picks, start=picks, stop=picks)
    def write_in_place(self, index, start, stop):
        name = self.pick(index)
        array = self.model.tensors[name]
        part = slice(array.size * start // 22, array.size * (11 + stop) // 22)
        new = self.fresh(array[part].size)
        self.written(self.model.bindings[name])
        self.store[name][part] = array[part] = new

    @precondition(lambda self: self.model.tensors)
    @rule(index=picks)
    def take_writable_array(self, index):
        name = self.pick(index)
        if self.model.tensors[name].size and name not in self.lent:
            self.lent[name] = self.store[name].numpy()[:]

    @precondition(lambda self: self.lent)
    @rule()
    def write_through_arrays(self):
        for name, array in self.lent.items():
            self.written(self.model.bindings[name])
            array[:] = self.model.tensors[name][: array.size] = self.fresh(array.size)

    @precondition(lambda self: self.lent)
    @rule()
    def drop_writable_arrays(self):
        self.lent.clear()

    @precondition(lambda self: self.model.tensors)
    @rule(index=picks)
    def hold_view(self, index):
        name = self.pick(index)
        binding = self.model.bindings[name]
        self.views.append((binding, Held(name, np.asarray(self.store[name]))))
        self.views.append((binding, Held(name, self.store[name])))

    @rule()
    def refresh_reader(self):
        self.reader.refresh()
        self.reader_model = copy.deepcopy(self.committed)
        for name in list(self.reader)[:1]:
            binding = self.committed.bindings[name]
            self.views.append((binding, Held(name, np.asarray(self.reader[name]), is_foreign=True)))

    @precondition(lambda self: len(self.transactions) < 2)
    @rule()
    def begin(self):
        context = self.store.transaction()
        if self.lent:
            with pytest.raises(mm.BusyError):
                context.__enter__()
            return
        context.__enter__()
        self.transactions.append((context, copy.deepcopy(self.model)))

    @precondition(lambda self: self.transactions)
    @rule(keep=st.booleans())
    def end(self, keep):
        context, model = self.transactions.pop()
        if keep:
            context.__exit__(None, None, None)
            return
        context.__exit__(ZeroDivisionError, ZeroDivisionError(), None)
        # A tensor that was written in the block goes back to its old values.
        self.views = [
            (binding, view)
            for binding, view in self.views
            if binding not in model.bindings.values() or isinstance(view.array, np.ndarray)
        ]
        self.model = model
        self.take_back(*self.lent)

    @rule(label=labels)
    def snapshot(self, label):
        if self.transactions:
            with pytest.raises(mm.UnsupportedError, match="transaction"):
                self.store.snapshot(label)
            return
        self.store.snapshot(label)
        self.model.snapshots.pop(label, None)
        self.model.snapshots[label] = saved = Model()
        saved.tensors, saved.attrs = copy.deepcopy((self.model.tensors, self.model.attrs))
        saved.bindings = dict(self.model.bindings)

    @precondition(lambda self: self.model.snapshots)
    @rule(index=picks, drop=st.booleans())
    def rollback_or_drop(self, index, drop):
        label = list(self.model.snapshots)[index % len(self.model.snapshots)]
        if drop:
            self.store.drop_snapshot(label)
            del self.model.snapshots[label]
        elif self.lent:
            with pytest.raises(mm.BusyError):
                self.store.rollback(label)
        else:
            self.store.rollback(label)
            saved, model = copy.deepcopy(self.model.snapshots[label]), self.model
            model.tensors, model.attrs, model.bindings = saved.tensors, saved.attrs, saved.bindings

    @precondition(lambda self: not self.transactions)
    @rule()
    def compact(self):
        if self.lent:
            with pytest.raises(mm.BusyError):
                self.store.compact()
        else:
            self.store.compact()

    @precondition(lambda self: not self.transactions)
    @rule()
    def reopen(self):
        order = list(self.store)
        self.store.close()
        self.take_back(*self.lent)
        loaded = mm.load(self.path)
        assert list(loaded) == order
        assert all(np.array_equal(loaded[name], self.model.tensors[name]) for name in order)
        for _, view in self.views:
            view.is_foreign = True
        self.store = mm.open(self.path, "r+")

    @invariant()
    def the_writer_sees_the_model(self):
        assert_holds(self.store, self.model)
        assert self.store.snapshots == list(self.model.snapshots)

    @invariant()
    def a_new_reader_sees_what_is_committed(self):
        with mm.open(self.path) as store:
            assert_holds(store, self.committed)
            assert store.verify().ok
        for label, saved in self.committed.snapshots.items():
            with mm.open(self.path, at=label) as store:
                assert_holds(store, saved)

    @invariant()
    def an_array_whose_writes_would_be_lost_refuses_them(self):
        assert not any(array.flags.writeable for array in self.revoked)

    @invariant()
    def what_is_held_keeps_its_values(self):
        for _, view in self.views:
            assert np.array_equal(view.array, view.expected), view.name
        assert set(self.reader) == set(self.reader_model.tensors)
        for name, array in self.reader_model.tensors.items():
            assert array is None or np.array_equal(self.reader[name], array), name


TestStoreMachine = StoreMachine.TestCase
TestStoreMachine.settings = settings(stateful_step_count=60)
