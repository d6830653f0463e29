"""The writer's lock, the readers' pins, and the arithmetic of ranges."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmstore as mm
from mmstore.layout.ranges import PAGE, as_ranges, gaps, merged
from mmstore.system.file import File
from mmstore.system.locks import FOREVER, ReadLocks, WriterLock
from tests.native.helpers import Child

ranges = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=12)


def points(pairs):
    return {point for start, stop in pairs for point in range(start, stop)}


@pytest.fixture
def file(path):
    return File.open(str(path), os.O_RDWR | os.O_CREAT)


@given(ranges, st.integers(1, 4))
def test_merged_and_gaps_agree_with_sets(pairs, limit):
    exact, few = merged(as_ranges(pairs)), merged(as_ranges(pairs), limit)
    assert points(exact) == points(pairs) <= points(few) and len(few) == min(len(exact), limit)
    assert exact.ravel().tolist() == sorted(set(exact.ravel().tolist()))
    assert points(gaps(exact, 10, 50)) == set(range(10, 50)) - points(pairs)


def test_the_lock_excludes_even_its_own_process(file):
    lock = WriterLock(file)
    with pytest.raises(mm.BusyError):
        WriterLock(file)
    lock.release()
    WriterLock(file).release()


def test_a_brief_holder_is_waited_for(file):
    lock = WriterLock(file, brief=True)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(WriterLock, file)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        lock.release()
        waiting.result().release()


@pytest.mark.posix
def test_a_child_neither_keeps_nor_drops_the_lock(file):
    held = [WriterLock(file)]
    Child(lambda _: held[0].release()).join()
    with pytest.raises(mm.BusyError):
        WriterLock(file)
    child = Child(lambda pause: pause()).wait_for_pause()
    held.clear()  # which closes the descriptor, as death does
    WriterLock(file).release()
    child.resume().join()


@pytest.mark.posix
def test_the_writer_finds_every_pin(file):
    lock, first, second = WriterLock(file), ReadLocks(file), ReadLocks(file)
    first.hold_all()
    assert lock.pinned() == [(PAGE, FOREVER)]
    second.hold_all()
    first.narrow(as_ranges([(9000, 10_000), (20_000, 20_100)]))
    second.narrow(as_ranges([(9500, 11_000), (4500, 4600)]))
    found = merged(as_ranges(lock.pinned())).tolist()
    assert found == [[4500, 4600], [9000, 11_000], [20_000, 20_100]]
    del first, second
    assert lock.pinned() == []


@pytest.mark.posix
def test_many_ranges_become_a_few_dozen_pins(file):
    lock, pins = WriterLock(file), ReadLocks(file)
    wanted = [(start, start + 3) for start in range(PAGE, 5_000_000, 7000)]
    pins.hold_all()
    pins.narrow(as_ranges(wanted))
    assert len(lock.pinned()) <= 64 and points(wanted) <= points(lock.pinned())


@pytest.mark.posix
def test_a_gap_is_left_unpinned_only_if_a_page_could_fit_in_it(file):
    lock, pins = WriterLock(file), ReadLocks(file)
    pins.hold_all()
    pins.narrow(as_ranges([(PAGE, PAGE + 1), (2 * PAGE, 3 * PAGE), (4 * PAGE, 5 * PAGE)]))
    assert sorted(lock.pinned()) == [(PAGE, 3 * PAGE), (4 * PAGE, 5 * PAGE)]


@pytest.mark.posix
def test_a_child_has_pins_of_its_own_which_die_with_it(file):
    lock, pins = WriterLock(file), ReadLocks(file)
    pins.hold_all()
    pins.narrow(as_ranges([(5000, 6000)]))
    child = Child(lambda pause: pause()).wait_for_pause()
    pins.release()
    assert lock.pinned() == [(5000, 6000)]
    child.kill()
    assert lock.pinned() == []
