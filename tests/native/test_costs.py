"""Costs, counted in bytes, descriptors and mappings, which no busy machine can disturb."""

import collections
import os

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import records
from mmstore.system.file import File
from tests.native.helpers import PAGE, noise, report, run_python


@pytest.fixture
def traffic(monkeypatch):
    """Count the bytes that pass through the file layer."""
    counts = collections.Counter()
    for name in ("read_into", "write"):

        def counted(file, data, offset, name=name, real=getattr(File, name)):  # noqa: B008
            counts[name] += len(data)
            real(file, data, offset)

        monkeypatch.setattr(File, name, counted)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    return counts


def state(seed, count=100, size=40_000):
    return {f"t{index}": noise((seed, index), size) for index in range(count)}


def test_a_change_writes_about_its_own_size(path, traffic):
    mm.save(tensors := state(0), path)
    with mm.open(path, "r+") as store:
        for change, size in (
            (lambda: store.update(t3=tensors["t4"]), 40_000),
            (lambda: store.attrs.update(step=1), 0),
            (lambda: store["t5"].attrs.update(unit="m"), 0),
            (lambda: mm.transfer(tensors, store), 40_000),
            (lambda: store.snapshot("kept"), 0),
            (lambda: store.rollback("kept"), 0),
        ):
            traffic.clear()
            change()
            assert size <= traffic["write"] < size + 4 * PAGE


def test_opening_reads_no_data_and_one_row_costs_one_block(path, traffic):
    with mm.open(path, "x") as store:
        store.create("table", mm.Desc((1 << 16, 1024), "uint8"))
    traffic.clear()
    with mm.open(path, "r+") as store:
        assert store["table"][5, 5] == 0 and traffic["read_into"] < 10 * PAGE
        store["table"][40_000] = 1
    assert traffic["read_into"] < 2 * records.BLOCK + 10 * PAGE  # to check it, and to seal it
    assert report(path) == ([], [])


@pytest.mark.parametrize("kind", ["commit", "append"])
def test_ten_times_the_commits_move_ten_times_the_bytes(path, traffic, monkeypatch, kind):
    monkeypatch.setattr(records, "BLOCK", PAGE)
    row, totals = noise(0, 1, 1000), []
    for count in (200, 2000):
        traffic.clear()
        with mm.open(path, "w") as store:
            for index in range(count):
                store.append("log" if kind == "append" else f"t{index}", row)
        totals.append(traffic.total())
    assert totals[1] < 12 * totals[0]


def test_an_append_reads_only_its_own_rows(path, traffic):
    with mm.open(path, "x") as store:
        store["log"] = noise(0, 1 << 20)
        store.append("log", noise(1, 100))
        traffic.clear()
        store.append("log", noise(2, 100))
        assert traffic["read_into"] == 100 and store.verify().ok


def test_a_snapshot_costs_what_changed(path, traffic):
    with mm.open(path, "x") as store:
        store.update(state(0, 200))
        store.snapshot("first")
        size = path.stat().st_size
        store.update(state(1, 2))
        store.snapshot("second")
    assert path.stat().st_size < 1.02 * size


@pytest.mark.parametrize("sizes", [[40_000] * 100, [4_000_000], [100 * 2**n for n in range(16)]])
def test_overwriting_needs_room_for_two_copies(path, traffic, sizes):
    with mm.open(path, "x") as store:
        for step in range(50):
            mm.transfer({str(i): np.full(n, step, np.uint8) for i, n in enumerate(sizes)}, store)
    assert path.stat().st_size < 2.2 * sum(sizes)


def test_rounds_of_create_delete_and_reopen_do_not_grow_the_file(path, traffic):
    rng = np.random.default_rng(0)
    for step in range(50):
        with mm.open(path, "a") as store:
            store.create(f"t{step}", mm.Desc((int(rng.integers(100_000, 300_000)),), "uint8"))
            store.pop(f"t{step - 3}", None)
    assert path.stat().st_size < 3 * 3 * 200_000


def test_space_is_reused_once_a_reader_has_moved_on(path, traffic):
    with mm.open(path, "x") as store, mm.open(path) as reader:
        for step in range(50):
            store["a"] = noise(step, 200_000)
            reader.refresh()
            assert reader["a"][0] == noise(step, 1)[0]
    assert path.stat().st_size < 3 * 200_000


@pytest.mark.linux
def test_100_000_tensors_are_held_with_64_descriptors(path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        os.fsync = lambda fd: None
        def mappings():
            return open("/proc/self/maps").read().count(os.path.dirname(sys.argv[1]))

        with mm.open(sys.argv[1], "x") as store:
            store.update({str(i): np.array([i]) for i in range(100_000)})
            held = []
            for i in range(300):
                store[f"later{i}"] = np.full(5000, i)
                held.append(np.asarray(store[f"later{i}"]))
            with mm.open(sys.argv[1]) as reader:
                held += [np.asarray(reader[str(i)]) for i in range(100_000)]
        assert [array[0] for array in held] == [*range(300), *range(100_000)]
        print(mappings())
    """
    assert 0 < int(run_python(code, path)) <= 10


@pytest.mark.linux
def test_a_store_larger_than_memory_is_written_tensor_by_tensor(path):
    code = """
        import resource
        os.fsync = lambda fd: None
        def kib(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0])

        array, start = np.ones(4 << 20, np.uint8), kib("VmHWM:")
        # This counts the heap and private mappings, so the file is twice what may be held.
        resource.setrlimit(resource.RLIMIT_DATA, ((kib("VmData:") << 10) + (128 << 20),) * 2)
        with mm.open(sys.argv[1], "x") as store, store.transaction():
            for index in range(64):
                store[str(index)] = array + index
        print(kib("VmHWM:") - start)
    """
    assert int(run_python(code, path)) < 32 << 10
    assert path.stat().st_size > 256 << 20 and report(path) == ([], [])
    path.unlink()


@pytest.mark.parametrize("way", ["cast", "layout", "file"])
@pytest.mark.linux
def test_a_save_that_converts_holds_few_slabs_however_many_threads_write(path, way):
    code = """
        os.fsync = lambda fd: None
        def kib(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0])

        path, way = sys.argv[1:]
        options = {"cast": {"dtype": "float64"}, "layout": {"layouts": {"*": "ba"}}, "file": {}}
        state = {str(k): np.ones((3584 if way == "cast" else 7168, 1024), "f4") for k in range(12)}
        mm.save({"0": state["0"][:999]}, path, **options[way])  # compiles the kernel
        if way == "file":
            mm.save(state, path + ".from", sync=False)
        start = kib("VmRSS:")
        mm.save(mm.open(path + ".from") if way == "file" else state, path, **options[way])
        print(kib("VmHWM:") - start)
    """
    assert int(run_python(code, path, way)) < 220 << 10
    for made in path.parent.iterdir():
        made.unlink()


def test_rename_and_shrink_copy_nothing_and_growth_is_amortised(path, traffic):
    mm.save({"x": noise(0, 1000, 1000)}, path)
    with mm.open(path, "r+") as store:
        traffic.clear()
        store.rename("x", "y")
        store.resize("y", 900)
        store["y"][0] = 1
        assert traffic["write"] < 10 * PAGE
        store.snapshot("sealed")
        traffic.clear()
        with store.transaction():
            for rows in range(901, 4000, 10):
                store.resize("y", rows)
        assert traffic["write"] < 3 * 4_000_000 and traffic["read_into"] < 2 * 4_000_000
        traffic.clear()
        store.resize("y", 100_000)  # new space is zeros already
        assert traffic["write"] + traffic["read_into"] < 20_000_000
    assert report(path) == ([], [])


def test_rows_that_nobody_views_are_reused_where_they_are(path, traffic):
    mm.save({"x": (rows := noise(0, 1000, 1000)), "next": (other := noise(1, 100))}, path)
    with mm.open(path, "r+") as store:
        traffic.clear()
        for step in range(10):
            store.resize("x", 990)
            store.append("x", rows[step : step + 5])
            store.resize("x", 1000)
        assert traffic["write"] < 1_000_000
        store.append("x", rows[:10])  # past them, where it must move
    loaded = mm.load(path)
    assert np.array_equal(loaded["x"], [*rows[:990], *rows[9:14], *0 * rows[:5], *rows[:10]])
    assert np.array_equal(loaded["next"], other)
