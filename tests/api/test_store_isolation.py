"""What a transaction sees and keeps while helper threads, readers and other tasks are at work."""

import asyncio
import contextvars
import threading
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import threads as workers


@pytest.fixture
def store(path):
    with mm.open(path, "w") as store:
        yield store


def test_large_copies_inside_a_transaction_have_its_values(store, tmp_path, monkeypatch):
    monkeypatch.setattr(workers.backend, "cpu_count", lambda: 8)
    store.update({name: np.zeros((2048, 1024), "f4", order="F") for name in "abcd"})
    with store.transaction():
        for name in "abcd":
            store[name][:] = 1
        store.update({name * 2: store[name] for name in "abcd"})
        mm.save(store, tmp_path / "copy.mms")
        store.append("a", np.ones((1, 1024)))
    for loaded in (mm.load(store), mm.load(tmp_path / "copy.mms")):
        assert len(loaded) == 8 and all(array.all() for array in loaded.values())


@pytest.mark.parametrize("held", [True, False])
def test_a_read_from_outside_does_not_undo_a_write(held, store):
    store["a"], seen = np.zeros(3), []
    with store.transaction():
        tensor = store["a"]
        tensor[:] = 1
        if not held:
            del tensor
        reader = threading.Thread(target=lambda: seen.extend([store["a"], np.sum(store["a"])]))
        reader.start()
        reader.join()
        store["b"] = store.pop("a")
    assert seen[1] == 0 and np.asarray(store["b"]).tolist() == [1, 1, 1]


def test_a_thread_that_inherits_the_context_is_outside_the_transaction(store, monkeypatch):
    """New threads do so with `-X thread_inherit_context=1`, and on free-threaded builds."""
    monkeypatch.setattr(workers.backend, "cpu_count", lambda: 8)
    store["a"], seen = np.zeros((2048, 1024), "f4", order="F"), []

    def look():
        seen.extend([list(store), store["a"][0, 0], mm.load(store)["a"].any()])
        workers.parallel_for(lambda: lambda _: seen.append("b" in store), [1], 1, cancel=list)

    with store.transaction():
        store["a"][:] = 1
        store["b"] = np.ones(1)
        thread = threading.Thread(target=contextvars.copy_context().run, args=[look])
        thread.start()
        thread.join()
    assert seen == [["a"], 0, False, False]


def test_another_task_does_not_join_a_transaction(store):
    store["a"] = np.zeros(1)
    store["a"][0] = 1

    async def inside():
        store["inside"] = np.ones(1)

    async def owner():
        with store.transaction():
            store["a"][0] = 2
            await asyncio.create_task(inside())

    async def other():
        assert store["a"][0] == 1
        for change in (lambda: store.update(b=np.ones(1)), lambda: store["a"].__setitem__(0, 3)):
            with pytest.raises(mm.BusyError, match="another task"):
                change()

    async def both():
        await asyncio.gather(owner(), other())

    asyncio.run(both())
    assert list(store) == ["a", "inside"] and store["a"][0] == 2


def test_an_abandoned_append_does_not_make_the_next_one_copy(store, path):
    store["a"] = np.zeros((256, 1024), "f4")
    for _ in range(10):
        with pytest.raises(KeyError), store.transaction():
            store.append("a", np.ones((1, 1024)))
            raise KeyError
        store.append("a", np.zeros((1, 1024)))
        if _ == 0:
            address = np.asarray(store["a"]).ctypes.data, store["a"]
    assert np.asarray(address[1]).ctypes.data == address[0] and not np.any(store["a"])
    assert path.stat().st_size < 4 << 20


def test_compacting_keeps_snapshots_as_changes(store, path):
    store.update({f"layer.{index}": np.full(1, index) for index in range(2000)})
    for step in range(20):
        store.attrs["step"], store[f"new.{step}"] = step, np.full(1, step)
        del store[f"layer.{step}"]
        store.snapshot(str(step))
    before = {label: (mm.load(path, at=label), int(label)) for label in ("0", "7", "19")}
    size = path.stat().st_size
    store.compact()
    assert path.stat().st_size < 1.2 * size and store.verify().ok
    for label, (tensors, step) in before.items():
        assert list(mm.load(path, at=label).items()) == list(tensors.items())
        assert mm.open(path, at=label).attrs == {"step": step}


@pytest.mark.linux
def test_removed_tensors_share_one_private_mapping(store):
    store.update({str(index): np.ones(1) for index in range(200)})
    tensors = list(store.values())
    store.clear()
    views = [tensors[0].torch()]
    before = len(Path("/proc/self/maps").read_text().splitlines())
    views += [tensor.torch() for tensor in tensors]
    assert len(Path("/proc/self/maps").read_text().splitlines()) < before + 20


def test_a_new_name_can_be_tied_to_one_that_stays(store):
    store["a"] = np.zeros(2)
    store.update(a=store["a"], b=store["a"])
    store["a"][0] = 5
    assert store["b"][0] == 5


def test_refresh_drops_private_changes(path):
    mm.save({"w": np.zeros(2)}, path)
    with mm.open(path, "c") as store:
        changed = store["w"]
        changed[0] = 5
        store.refresh()
        assert (changed[0], store["w"][0]) == (5, 0)


def test_repack_does_not_hide_damage(path):
    mm.save({"w": np.full(8, 0x55, "uint8")}, path)
    path.write_bytes(path.read_bytes().replace(b"\x55" * 8, b"\x55" * 7 + b"\x54"))
    with pytest.raises(mm.CorruptError):
        mm.repack(mm.open(path)["w"], dtype="float32")


def test_a_commit_in_flight_is_no_failure_to_another_thread(store, monkeypatch):
    file, threads, errors = store._writer().local.file, [], []
    write = file.write

    def change():
        try:
            store["b"] = np.ones(1)
        except OSError as error:
            errors.append(error)

    def write_with_company(data, offset):
        if offset == 0 and not threads:  # the first root slot
            threads.append(threading.Thread(target=change))
            threads[0].start()
            threads[0].join(0.2)
        write(data, offset)

    monkeypatch.setattr(file, "write", write_with_company)
    store["a"] = np.ones(1)
    threads[0].join()
    assert not errors and list(store) == ["a", "b"]
