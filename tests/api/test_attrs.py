"""A change to a value of `attrs` reaches the file, or raises and changes nothing."""

import argparse
import collections
import copy
import gc
import heapq
import json
import operator
import os
import pickle
import random
import threading
import warnings

import numpy as np
import pytest

import mmstore as mm
from mmstore.contents.encoder import Encoder
from tests.native.helpers import Child
from tests.systems import WINDOWS

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def store(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    with mm.open(path, "x") as store:
        store["w"] = np.zeros(1)
        yield store


@pytest.fixture(params=["store", "tensor"])
def attrs_of(request):
    return lambda store: store.attrs if request.param == "store" else store["w"].attrs


def stored(path, attrs_of=operator.attrgetter("attrs")):
    with mm.open(path) as reader:
        return copy.deepcopy(attrs_of(reader))


def exactly(value):
    """Return what differs between two values unless their types and order agree at any depth."""
    if isinstance(value, argparse.Namespace):
        return type(value), exactly(dict(vars(value)))
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", 0), exactly(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value).__name__, [exactly(part) for part in value]
    return type(value), value


SAMPLES = [
    [3, 1, 2],
    {"a": 1, "b": 2},
    {1, 2},
    bytearray(b"\3\1\2"),
    collections.OrderedDict(a=1, b=2),
    collections.Counter(a=1, b=2),
    collections.defaultdict(list, a=1, b=2),
    argparse.Namespace(a=1),
]
ARGUMENTS = [
    (),
    (1,),
    ("a",),
    ("c",),
    ([9],),
    ({1, 9},),
    ({"a": 5},),
    (0, 7),
    ("a", 7),
    ("c", 7),
    (2,),
]
NOT_ON_ITEMS = ("__init__", "__class__", "__setattr__", "__delattr__", "__setstate__")


def changing_calls(sample):
    """Yield each method of the plain type that changes it, found by trying them all."""
    is_namespace = isinstance(sample, argparse.Namespace)
    for name in dir(sample):
        for arguments in ARGUMENTS if name not in NOT_ON_ITEMS[: 2 if is_namespace else 5] else ():
            changed = copy.deepcopy(sample)
            try:
                with warnings.catch_warnings(action="ignore"):
                    result = getattr(changed, name)(*arguments)
            except Exception:
                continue
            if exactly(changed) != exactly(sample):
                yield name, arguments, changed, result
                break


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_every_method_that_changes_a_value_reaches_the_file_or_raises(
    store, path, attrs_of, sample
):
    def wrapped(value):
        return {"deep": [Pair(0, (argparse.Namespace(value=value),))]}

    def inner(store):
        return attrs_of(store)["x"]["deep"][0].right[0].value

    calls = list(changing_calls(sample))
    for name, arguments, expected, result in calls:
        attrs_of(store)["x"] = wrapped(sample)
        with mm.open(path) as reader:
            value = inner(reader)
            if name not in ("__getitem__", "__missing__"):  # which are reads there
                with pytest.raises(mm.UnsupportedError, match=f"{path.name}.*x'.*deepcopy"):
                    getattr(value, name)(*arguments)
            assert value == sample
        value = inner(store)
        assert getattr(value, name)(*arguments) == result and value == expected
        assert exactly(stored(path, attrs_of)["x"]) == exactly(wrapped(expected)), name
    assert len(calls) >= (2 if isinstance(sample, argparse.Namespace) else 7)


def test_values_pass_for_plain_ones(store, path, attrs_of, tmp_path):
    attrs = attrs_of(store)
    attrs.update(all=SAMPLES, config=(config := {"layers": [1, {"act": None}], "pair": (1, [2])}))
    value = attrs["all"]
    assert value == SAMPLES and repr(value) == repr(SAMPLES)
    assert json.dumps(dict(attrs)["config"]) == json.dumps(config)
    attrs["again"] = value
    mm.save({"all": value}, tmp_path / "other.mms", attrs={"all": value})
    store.close()
    copies = [
        *(pickle.loads(pickle.dumps(value, protocol)) for protocol in (2, 5)),
        *(copy.deepcopy(value), copy.copy(value), value.copy(), list(map(copy.copy, value))),
        *(stored(path, attrs_of)["again"], stored(tmp_path / "other.mms")["all"]),
        mm.load(tmp_path / "other.mms")["all"],
    ]
    assert [exactly(each) for each in copies] == [exactly(SAMPLES)] * len(copies)
    (made := type(value)([1])).append(2)  # as `dataclasses.asdict` makes its copies
    assert made == [1, 2]


def test_reading_changing_and_assigning_again_still_works(store, path, attrs_of):
    attrs = attrs_of(store)
    attrs["history"] = [float("nan")]
    history = attrs["history"]
    for step in (1, 2):
        history.append(step)
        attrs["history"] = history
    attrs["history"] += [3]
    attrs["config"] = {"sizes": [1]}
    config = attrs["config"]
    sizes = config["sizes"]
    config["sizes"] += [2]
    sizes.append(3)
    attrs["config"] |= {"lr": 1}
    found = stored(path, attrs_of)
    assert found["history"][1:] == [1, 2, 3] and found["config"] == {"sizes": [1, 2, 3], "lr": 1}


def test_what_is_put_in_is_tracked_and_what_is_taken_out_is_plain(store, path):
    store.attrs.setdefault("runs", {}).setdefault("first", []).append({"losses": []})
    runs = store.attrs["runs"]
    runs["second"] = runs["first"]
    runs["second"][0]["losses"].append(1)
    runs["more"] = collections.defaultdict(list)
    runs["more"]["new"].append(2)
    taken = runs.pop("first")
    taken[0]["losses"].append(3)
    expected = {"second": [{"losses": [1]}], "more": {"new": [2]}}
    assert stored(path)["runs"] == runs == expected
    with mm.open(path) as reader:
        runs = reader.attrs["runs"]
        assert (runs.pop("none", 1), runs.setdefault("more"), runs["more"]["x"]) == (
            1,
            {"new": [2]},
            [],
        )
        with pytest.raises(mm.UnsupportedError, match="read-only"):
            runs["more"]["x"].append(1)
    assert type(store.attrs.pop("runs")["second"]) is list and store.attrs.pop("runs", 4) == 4
    store.attrs["last"] = [[]]
    assert exactly(store.attrs.popitem()) == exactly(("last", [[]]))


def test_a_part_follows_its_place(store, path):
    store.attrs["rows"] = [{"n": 2}, {"n": 1}, {"n": 0}]
    two, one, zero = rows = store.attrs["rows"]
    rows.sort(key=operator.itemgetter("n"))
    del rows[0]
    two["seen"] = True
    for row in rows:
        for key in row:
            row[key] += 10
    zero["n"] = 5  # no longer a part
    assert stored(path)["rows"] == [one, two] == [{"n": 11}, {"n": 12, "seen": 11}]


def test_parts_that_were_read_apart_change_apart(store, path):
    store.attrs["log"] = {"train": [], "test": []}
    train, test = store.attrs["log"]["train"], store.attrs["log"]["test"]
    for step in range(2):
        train.append(step)
        test.append(-step)
    assert stored(path)["log"] == {"train": [0, 1], "test": [0, -1]}


def _abandon(store, attrs, value):
    with pytest.raises(ZeroDivisionError), store.transaction():
        value.append(2)
        raise ZeroDivisionError


STALE = {
    "assigned": lambda store, attrs, value: attrs.update(x=[True]),
    "changed": lambda store, attrs, value: attrs["x"].append(2),
    "deleted": lambda store, attrs, value: attrs.clear(),
    "rolled back": lambda store, attrs, value: store.rollback("before"),
    "abandoned": _abandon,
}


@pytest.mark.parametrize("outdate", STALE.values(), ids=STALE)
def test_a_stale_value_overwrites_nothing(store, path, attrs_of, outdate):
    store.snapshot("before")
    attrs_of(store)["x"] = [1]
    outdate(store, attrs_of(store), value := attrs_of(store)["x"])
    before, own = stored(path, attrs_of), list(value)
    with pytest.raises(mm.MismatchError, match="Read it again"):
        value.append(3)
    assert stored(path, attrs_of) == before and value == own


def test_a_refused_change_leaves_the_value_as_it_was_and_alive(store, path):
    store.attrs["x"] = {"items": [[1]]}
    items, deep = store.attrs["x"]["items"], []
    first = items[0]
    for _ in range(98):
        deep = [deep]
    for bad in (object(), np.ones(1), items, deep):
        with pytest.raises(mm.UnsupportedError, match="attrs/x/items"):
            items[:] = [2, bad]
    with pytest.raises(ZeroDivisionError):
        items.extend(1 / n for n in (1, 0))
    first.append(2)
    assert stored(path)["x"]["items"] == items == [[1, 2]]


PATTERNS = [
    "e = {}; h.append(e); e['loss'] = 1",
    "e = {}; h.append(e); e['loss'] = 1; h = h[-2:]",
    "e = {}; h.append(e); e['loss'] = 1; h = {'all': [dict(row) for row in h]}",
    "e = {}; h.append(e); e['a'] = 1; h[-1]['b'] = 2; e['c'] = e['b'] + h[-1]['a']",
    "e = {'l': []}; h.insert(0, e); e['l'].append(q := set()); q.add(1); h[0]['l'].append(2)",
    "e = []; h.extend([e, (e,)]); e.append(1); h[2].append(2)",
    "h.append(h[0]); h[0]['n'] = 5; h[2]['m'] = 6",
    "last = h[-1]; del h[-1]; last['n'] = 5; h.insert(0, last); last['m'] = 6",
    "first = h[0]; h[0], h[1] = h[1], h[0]; first['n'] = 5",
    "q = []; h[0].setdefault('q', q); q.append(3); heapq.heappush(h[0]['q'], 1)",
    "h[0]['q'] = [2]; heapq.heappush(h[0]['q'], 1)",
    "n = argparse.Namespace(); h.append(n); n.a = []; h[2].a.append(1); n.a.append(2)",
    "e = collections.UserDict(); h.append(e); e['a'] = 1",
    "for _ in range(20): random.Random(0).shuffle(h); h.append({})",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_reading_changing_and_assigning_stores_what_plain_python_would(store, path, pattern):
    modules = {"argparse": argparse, "collections": collections, "heapq": heapq, "random": random}
    store.attrs["h"] = start = [{"n": 0}, {"n": 1}]
    exec(pattern, plain := {"h": start, **modules})
    exec(pattern, tracked := {"h": store.attrs["h"], **modules})
    store.attrs["h"] = tracked["h"]
    assert stored(path)["h"] == plain["h"]


@pytest.mark.parametrize("seed", range(20))
def test_random_changes_through_parts_and_originals_match_plain_python(store, path, seed):
    def play(root):
        rng, held = random.Random(seed), [root]
        for step in range(25):
            target = rng.choice(held)
            keys = list(target if isinstance(target, dict) else range(len(target)))
            action = rng.choice(["put", "put", "take", "remove"]) if keys else "put"
            if action == "put":
                held.append(new := rng.choice([[step], {"step": step}]))
                target.update({step: new}) if isinstance(target, dict) else target.append(new)
            elif action == "remove":
                del target[rng.choice(keys)]
            elif isinstance(part := target[rng.choice(keys)], dict | list):
                held.append(part)
        return root

    store.attrs["x"] = start = {"a": [[], {}], "b": {"c": []}}
    store.attrs["x"] = play(store.attrs["x"])
    assert stored(path)["x"] == play(start)


def test_an_append_encodes_only_the_new_item(store, path, monkeypatch):
    store.attrs["log"] = {"rows": [{"i": i} for i in range(200)]}
    rows, calls, encode = store.attrs["log"]["rows"], [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *args: calls.append(1) or encode(*args))
    for i in range(200, 203):
        rows.append({"i": i})
    assert 0 < len(calls) < 50
    rows[-1]["last"] = True
    assert stored(path)["log"]["rows"][-2:] == [{"i": 201}, {"i": 202, "last": True}]


def test_a_part_of_another_attribute_is_copied(store, path):
    store.attrs.update(config={"lr": 1}, runs=[])
    runs = store.attrs["runs"]
    runs.append(store.attrs["config"])
    runs[0]["lr"] = 2
    assert stored(path) == {"config": {"lr": 1}, "runs": [{"lr": 2}]}


def test_a_value_refuses_changes_in_a_child_after_close_and_once_its_tensor_is_gone(store):
    store.attrs["x"] = store["w"].attrs["x"] = [1]
    value, of_tensor = store.attrs["x"], store["w"].attrs["x"]

    def refuse(value, cause):
        with pytest.raises(mm.UnsupportedError, match=cause):
            value.append(2)
        assert value == [1]

    if not WINDOWS:
        Child(lambda _: refuse(value, "read-only")).join()
    del store["w"]
    refuse(of_tensor, "replaced or deleted")
    store.close()
    refuse(value, "closed")


@pytest.mark.posix
def test_a_value_keeps_a_writer_open_only_while_it_lives_and_a_reader_never(path):
    mm.save({}, path, attrs={"x": {"items": []}})
    gc.collect()
    gc.disable()
    try:
        descriptors = len(os.listdir("/dev/fd"))
        kept = mm.open(path).attrs["x"]
        mm.open(path, "r+").attrs["x"]["items"].append([1])
        assert len(os.listdir("/dev/fd")) == descriptors
    finally:
        gc.enable()
    assert (kept, stored(path)["x"]) == ({"items": []}, {"items": [[1]]})


def test_threads_share_a_value(store, path):
    store.attrs["log"] = []
    log = store.attrs["log"]
    threads = [
        threading.Thread(target=lambda n=n: [log.append((n, step)) for step in range(10)])
        for n in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(stored(path)["log"]) == [(n, step) for n in range(3) for step in range(10)]
