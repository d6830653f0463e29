"""Power cuts, kills and I/O errors at every operation, on a simulated disk."""

import ast
import functools
import itertools
import random
from pathlib import Path

import pytest

import mmstore as mm
from mmstore.system import backend
from tests import doubles
from tests.native.disk import PACKAGE
from tests.native.trial import check_power_cuts, record
from tests.systems import LINUX_BACK_END


def commits(t):
    t.open("x")
    t.put(a=9000, b=100, empty=0)
    t.set_attr("step")
    for _ in range(4):  # enough to reuse the pages of every earlier round
        t.put(a=9000, b=100)
    t.delete("a")
    t.create("zeros", 9000)
    t.put(large=66_000)
    t.close()


def whole_records(t):
    t.open("a")
    for _ in range(22):  # past the point where the chain starts again, and its pages are reused
        t.set_attr("step")
    t.close()


def transactions(t):
    t.open("w")
    t.put(a=9000, b=300)
    with t.transaction():
        t.put(c=5000)
        t.write("a", 4000, 4200)
        with t.transaction(abandon=True):
            t.delete("b")
            t.put(d=100)
        t.append("b", 300)
        t.set_attr("step")
    with t.transaction(abandon=True):
        t.put(a=30_000)
        t.append("b", 10)
    t.append("b", 20)
    t.transfer(["a"], e=5000)
    t.close()


def appends(t):
    t.save(log=100, other=100)
    t.open("r+")
    for size in (50, 20, 3000, 900, 200, 5000, 10):
        t.append("log", size)
    t.write("log", 9000, 9100)
    t.append("log", 100)
    t.close()


def resizes(t):
    t.save(a=13_000, b=100)
    t.open("r+")
    t.resize("a", 5000)
    t.resize("a", 9000)
    t.resize("a", 9500)  # in spare capacity
    t.write("a", 4000, 9200)
    t.rename("a", "c")
    t.resize("c", 8500)
    with t.transaction():
        t.resize("c", 100)
        t.append("c", 5000)
        t.delete("b")
        t.rename("c", "b")
    t.resize("b", 0)
    t.put(large=80_000)
    t.resize("large", 66_000)
    t.append("large", 9000)  # over the rows that were dropped
    t.close()


def in_place(t):
    t.save(a=13_000, b=100, c=100)
    t.open("r+")
    t.write("a", 10, 5000)
    t.write("a", 12_000, 12_500)
    t.flush()
    t.write("b", 0, 100, lend=True)
    t.put(c=100)
    t.write("b", 20, 60)
    t.transfer(["a", "b", "c"])
    t.write("b", 30, 90)
    t.transfer(["a", "b", "c"])
    t.write("a", 0, 2000)
    t.close()
    t.open("r+")
    t.write("a", 4000, 9000)
    t.take_over()
    t.put(c=100)
    t.close()


def sealing_after_a_kill(t):
    t.save(a=13_000, b=100)
    t.open("r+")
    t.write("a", 4000, 9000)
    t.take_over()
    t.close()  # having mapped nothing


def snapshots(t):
    t.open("a")
    t.put(a=9000, b=200)
    t.snapshot("one")
    t.write("a", 100, 4200)
    t.append("b", 100)
    t.snapshot("two")
    t.rollback("one")
    t.drop_snapshot("two")
    t.write("b", 0, 150, lend=True)
    t.snapshot("one")
    t.write("b", 100, 200)
    t.put(a=9000)
    t.close()


def compaction(t):
    t.open("a")
    t.put(a=9000, b=200)
    t.snapshot("one")
    t.put(a=5000)
    t.write("b", 0, 100)
    t.compact()
    t.put(b=200)
    t.close()


def replacements(t):
    t.save(a=9000, b=100)
    t.save(a=5000)
    t.open("w")
    t.put(a=100)
    t.close()
    t.save(c=9000)


def after_an_unsynced_save(t):
    t.save(a=9000, sync=False)
    t.open("r+")
    t.put(b=100)
    t.moments.clear()  # until now nothing was promised
    t.put(a=9000)
    t.close()


def _used(t):
    t.open("a")
    t.put(a=9000, b=200)
    t.snapshot("one")
    t.put(a=9000, b=200, log=100)


def _closed(t):
    _used(t)
    t.close()


def _written(t):
    _used(t)
    t.write("a", 100, 5000)


def _transaction(t):
    with t.transaction():
        t.put(a=9000)
        t.write("b", 0, 100)


# What is interrupted, and what comes before it.
ACTIONS = {
    "create": (lambda t: None, lambda t: t.open("a")),
    "commit": (_used, lambda t: t.put(a=9000, b=200)),
    "transaction": (_used, _transaction),
    "append": (_used, lambda t: t.append("log", 50)),
    "grow": (_used, lambda t: t.resize("log", 5000)),
    "shrink": (_written, lambda t: t.resize("a", 4500)),
    "rename": (_used, lambda t: t.rename("log", "c")),
    "unseal": (_used, lambda t: t.write("a", 100, 5000)),
    "flush": (_written, lambda t: t.flush()),
    "seal": (_written, lambda t: t.close()),
    "snapshot": (_written, lambda t: t.snapshot("two")),
    "rollback": (_used, lambda t: t.rollback("one")),
    "compact": (_used, lambda t: t.compact()),
    "replace": (_closed, lambda t: t.save(a=5000)),
}
SCENARIOS = [
    commits,
    whole_records,
    transactions,
    appends,
    resizes,
    in_place,
    sealing_after_a_kill,
    snapshots,
    compaction,
    replacements,
    after_an_unsynced_save,
]
NAMING = ("create", "compact", "replace", compaction, replacements)


def interruptions(folder, name, fault, then=None, **options):
    """Yield a trial for each operation of an action: a fault there, and a writer after it."""
    prepare, action = ACTIONS[name]

    def scenario(t, index):
        prepare(t)
        t.moments.clear()
        t.hit = t.interrupt(action, fault, index)
        if t.hit and then:
            then(t)
        t.take_over()
        t.put(a=9000, b=200)
        if name in NAMING:
            t.close()
            t.save(a=100)
            assert [file.name for file in t.path.parent.iterdir()] == [t.path.name]

    for index in itertools.count():
        trial = record(folder, functools.partial(scenario, index=index), **options)
        if not trial.hit:
            assert index, "the action has no operations"
            return
        yield trial


def ways(subject):
    """Return whether to use `O_TMPFILE`: both ways, for what makes a new file."""
    return (True, False) if subject in NAMING and LINUX_BACK_END else (True,)


def test_a_power_cut_leaves_the_old_state_or_the_new(tmp_path, record_property):
    rng, seen = random.Random(1), set()
    # A double has the same moments again, and differs only in what a sync covers.
    samples, after_kill, least = (10, 1, 1500) if doubles.NAME else (50, 8, 10_000)
    for scenario in SCENARIOS:
        for unnamed in ways(scenario):
            check_power_cuts(record(tmp_path, scenario, unnamed=unnamed), rng, samples, seen)
    for name in ACTIONS:
        for unnamed in ways(name):
            for trial in interruptions(tmp_path, name, "kill", unnamed=unnamed):
                check_power_cuts(trial, rng, after_kill, seen)
    record_property("crash_images", len(seen))
    print(f"{len(seen):,} distinct crash images")
    assert len(seen) >= least


@pytest.mark.parametrize("name", ACTIONS)
def test_an_io_error_at_any_operation_loses_nothing(tmp_path, name):
    def carry_on(t):
        if t.store is None or name in ("seal", "replace"):
            return
        try:
            t.store.flush()
        except OSError as error:
            assert "closed and reopened" in str(error) and str(t.path) in str(error)
            with pytest.raises(OSError, match="closed and reopened"):
                t.store.attrs["after"] = 1
        else:
            # A compaction's syncs are of a new file, which is thrown away if one fails.
            assert "sync" not in t.hit or name == "compact", "a failed sync must poison the handle"
            before = t.allowed[0] if name == "transaction" else t.state
            t.state = before.but(unsealed=frozenset("a"))  # a failed write may have got that far
            t.set_attr("after")

    rng = random.Random(2)
    for unnamed in ways(name):
        for trial in interruptions(tmp_path, name, "eio", carry_on, unnamed=unnamed):
            check_power_cuts(trial, rng, 2, set())


@pytest.mark.skipif(LINUX_BACK_END, reason="fsync(2) covers mappings")
@pytest.mark.parametrize("scenario", [in_place, sealing_after_a_kill])
def test_msync_is_needed(tmp_path, monkeypatch, scenario):
    check_power_cuts(record(tmp_path, scenario), random.Random(4), 8, set())
    monkeypatch.setattr(backend, "fsync_covers_mappings", True)
    with pytest.raises(AssertionError):
        check_power_cuts(record(tmp_path, scenario), random.Random(4), 8, set())


def _trials(folder, **options):
    for scenario in (after_an_unsynced_save, replacements, in_place):
        yield record(folder, scenario, **options)
    for fault in ("kill", "eio"):
        yield from interruptions(folder, "commit", fault, **options)


def _sync_calls():
    """Return each line of the store's code that calls a `sync` method."""
    package = Path(PACKAGE)
    files = [*package.glob("native/*.py"), package / "system/atomic_file.py"]
    return {
        (str(file), node.lineno)
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "sync"
    }


def test_every_sync_is_needed(tmp_path):
    whole = list(_trials(tmp_path))
    assert _sync_calls() <= set().union(*(trial.disk.sync_lines for trial in whole))
    for site in sorted(set().union(*(trial.disk.sites for trial in whole))):
        rng = random.Random(3)
        with pytest.raises((AssertionError, mm.FormatError)):
            for trial in _trials(tmp_path, skip=site):
                if site in trial.disk.sites:
                    check_power_cuts(trial, rng, 12, set())
            pytest.fail(f"nothing went wrong without the sync at {site}")
