"""`Store.generation` and `Store.wait`."""

import gzip
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmstore as mm
from mmstore.formats import versions
from mmstore.system.file import Directory
from tests.systems import WINDOWS

pytestmark = pytest.mark.usefixtures("posix_rename")
FOREVER = 30  # seconds after which a test has hung


def values(step):
    return {"a": np.full(3, float(step)), "b": np.full(5, float(step))}


@pytest.fixture
def asleep(monkeypatch):
    """An event that is set once a call of `wait` has found nothing."""
    event, real = threading.Event(), versions.time.sleep
    monkeypatch.setattr(versions.time, "sleep", lambda seconds: (event.set(), real(seconds)))
    return event


def test_the_generation_is_that_of_the_commit_that_is_open(path):
    with mm.open(path, "w") as writer, mm.open(path) as reader:
        first = reader.generation
        writer["a"] = np.ones(2)
        writer.snapshot("one")
        with writer.transaction():
            writer["b"], writer["c"] = np.ones(2), np.ones(2)
        assert (reader.generation, writer.generation) == (first, first + 3)
        reader.refresh()
        assert reader.generation == first + 3
        assert mm.open(path, at="one").generation == first + 2
    with pytest.raises(mm.UnsupportedError, match="closed"):
        _ = reader.generation
    mm.save(values(1), other := path.with_suffix(".npz"))
    assert mm.open(other).generation == 0


@pytest.mark.parametrize("mode", ["r", "c"])
@pytest.mark.parametrize(
    ("name", "opened", "options"),
    [
        ("m.mms", "m.mms", {}),
        ("m.mms", "m.mms", {"compress": True}),
        ("model.mms", ".", {}),
        ("m.safetensors", "m.safetensors", {}),
        ("model.safetensors", ".", {}),
        ("m.npz", "m.npz", {}),
        ("m.zarr", "m.zarr", {}),
        ("m", "m", {"format": "tensorflow"}),
        ("m", ".", {"format": "tensorflow"}),
        ("model.safetensors.index.json", ".", {"options": {"max_shard_size": 30}}),
        ("model.safetensors.index.json",) * 2 + ({"options": {"max_shard_size": 30}},),
    ],
)
def test_each_save_is_a_newer_version_until_a_refresh(name, opened, options, mode, tmp_path):
    mm.save(values(0), tmp_path / name, **options)
    with mm.open(tmp_path / opened, mode) as store:
        first = store.generation
        for step in (1, 2, 3):
            (tmp_path / "log.txt").write_text("x" * step)
            assert not store.wait(0)
            if WINDOWS and name == "m.zarr":  # where no directory is replaced
                shutil.rmtree(tmp_path / name)
            mm.save(values(step), tmp_path / name, **options)
            assert store.wait(0) and store.wait()
            store.refresh()
            assert store["a"][0] == store["b"][0] == step
            store.refresh()
            assert store.generation == first + step


def test_a_file_that_another_program_overwrites_is_newer(tmp_path):
    np.savez(file := tmp_path / "m.npz", a=np.zeros(3))
    with mm.open(file) as store:
        np.savez(file, a=np.ones(4))
        assert store.wait(0)
        store.refresh()
        assert store["a"].tolist() == [1] * 4 and not store.wait(0)


def test_a_gzipped_native_file_is_as_new_as_its_archive(path):
    def publish(step):
        mm.save(values(step), path)
        path.with_name("new").write_bytes(gzip.compress(path.read_bytes()))
        Directory(os.fspath(path.parent)).rename("new", "m.gz")  # even if it is open
        return path.with_name("m.gz")

    with mm.open(publish(0)) as store:
        assert not store.wait(0)
        publish(1)
        assert store.wait(0)
        store.refresh()
        assert store["a"][0] == 1 and not store.wait(0)


def test_a_commit_wakes_a_waiting_thread(path, asleep):
    with mm.open(path, "w") as writer, mm.open(path) as reader, ThreadPoolExecutor() as pool:
        for change in (lambda: writer.update(values(1)), writer.compact):
            asleep.clear()
            waiting = pool.submit(reader.wait, FOREVER)
            assert asleep.wait(FOREVER) and not waiting.done()
            change()
            assert waiting.result()
            reader.refresh()
        with writer.transaction():
            writer["a"] = np.zeros(3)
            assert not reader.wait(0.01)
        assert reader.wait(0)


def test_a_trainers_commit_is_newer_and_its_writes_are_not(path):
    with mm.map_network(path, run := values(0) | {"step": 0}) as mapped, mm.open(path) as store:
        for publish in (mapped.commit, mapped.commit, mapped.flush, mapped.commit):
            run["a"] += 1
            assert not store.wait(0)
            ours, theirs = store.generation, mapped.store.generation
            publish()
            assert store.wait(0) and store.generation == ours
            store.refresh()
            assert store.generation > ours and mapped.store.generation > theirs


@pytest.mark.linux  # elsewhere a writer cannot find the file that has been moved
def test_a_path_with_nothing_at_it_is_waited_out(path):
    with mm.open(path, "w") as writer, mm.open(path) as reader:
        path.rename(path.with_name("moved.mms"))
        assert not reader.wait(0)
        writer["a"] = np.ones(2)  # which the moved file takes along
        assert reader.wait(0)
        reader.refresh()
        assert not reader.wait(0)
        mm.save(values(1), path)
        assert reader.wait(0)


@pytest.mark.parametrize("name", ["m.mms", "m.safetensors"])
def test_closing_ends_a_wait(name, tmp_path, asleep):
    mm.save(values(0), tmp_path / name)
    with ThreadPoolExecutor() as pool:
        with mm.open(tmp_path / name) as store:
            kept = np.asarray(store["a"])
            waiting = pool.submit(store.wait, FOREVER)
            assert asleep.wait(FOREVER)
        with pytest.raises(mm.UnsupportedError, match="is closed"):
            waiting.result()
    assert kept[0] == 0


def test_ctrl_c_ends_a_wait(path, asleep):
    def interrupt():
        if asleep.wait(FOREVER):
            signal.raise_signal(signal.SIGINT) if WINDOWS else os.kill(os.getpid(), signal.SIGINT)

    mm.save(values(0), path)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mm.open(path) as store, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            store.wait(FOREVER)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True, 1j])
def test_a_timeout_is_seconds(timeout, path):
    mm.save(values(0), path)
    with mm.open(path) as store, pytest.raises(mm.UnsupportedError, match="timeout must be"):
        mm.save(values(1), path)
        store.wait(timeout)


def test_a_wait_that_could_never_end_is_refused(path):
    zarr = pytest.importorskip("zarr")
    with mm.open(path, "w") as writer:
        writer.snapshot("one")
        group = zarr.group()
        group["a"] = np.ones(2)
        stores = {"writing": writer, "snapshot": mm.open(path, at="one"), "path": mm.open(group)}
        for cause, store in stores.items():
            with pytest.raises(mm.UnsupportedError, match=f"cannot wait.*{cause}"):
                store.wait(0)
