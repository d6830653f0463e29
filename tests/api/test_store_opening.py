"""Modes, paths, files that are not stores, and the limits."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import records
from tests.native.fuzzing import chain
from tests.native.helpers import Child, report, run_python, values
from tests.systems import WINDOWS


@pytest.fixture
def saved(path):
    mm.save({"a": np.arange(3)}, path)
    return path


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_modes_that_need_a_file(path, mode):
    with pytest.raises(FileNotFoundError, match=path.name):
        mm.open(path, mode)


@pytest.mark.parametrize("mode", ["a", "w", "x"])
def test_modes_that_create_a_file(path, mode):
    with mm.open(path, mode):
        assert mm.load(path) == {}
    with pytest.raises(FileNotFoundError, match="missing"):
        mm.open(path.parent / "missing" / "store.mms", mode)


@pytest.mark.parametrize(("mode", "names"), [("r+", ["a"]), ("a", ["a"]), ("w", [])])
def test_modes_on_a_file_that_exists(saved, mode, names):
    with mm.open(saved, mode) as store:
        store["b"] = np.ones(1)
    assert list(values(saved)) == [*names, "b"]
    with pytest.raises(FileExistsError, match=saved.name):
        mm.open(saved, "x")


def test_mode_a_takes_an_empty_file(path):
    path.touch()
    with pytest.raises(mm.FormatError, match="empty"):
        mm.open(path, "r+")
    with mm.open(path, "a") as store:
        store["a"] = np.ones(1)
    assert values(path) == {"a": [1]}


@pytest.mark.parametrize("mode", ["r", "c"])
def test_readers_cannot_commit(saved, mode):
    before = saved.read_bytes()
    with mm.open(saved, mode) as store:
        for call in (
            lambda: store.update(b=np.ones(1)),
            lambda: store.pop("a"),
            lambda: store.append("a", np.ones(1)),
            lambda: store.attrs.update(k=1),
            lambda: store["a"].attrs.update(k=1),
            lambda: store.snapshot("x"),
            lambda: store.transaction().__enter__(),
            store.compact,
        ):
            with pytest.raises(mm.UnsupportedError, match=r"'r\+'"):
                call()
        with pytest.raises(mm.UnsupportedError) if mode == "r" else contextlib.nullcontext():
            store["a"][0] = 9
        store.flush()
        assert store["a"][0] == (9 if mode == "c" else 0) and store.verify().ok
    assert saved.read_bytes() == before


def test_opening_for_writing_changes_no_byte(saved):
    before = saved.read_bytes()
    mm.open(saved, "r+").close()
    assert saved.read_bytes() == before


def test_bad_arguments(saved):
    with pytest.raises(mm.UnsupportedError, match="'rb'"):
        mm.open(saved, "rb")
    with pytest.raises(mm.UnsupportedError, match="rollback"):
        mm.open(saved, "r+", at="x")
    with pytest.raises(mm.UnsupportedError, match="expected a path"):
        mm.open(io.BytesIO())
    with pytest.raises(TypeError, match=r"mmstore\.open"):
        mm.Store(saved)


@pytest.mark.parametrize("mode", ["r", "c", "r+", "a", "w"])
def test_a_directory_or_a_pipe_is_refused_and_left_alone(path, mode):
    with pytest.raises(IsADirectoryError):
        mm.open(path.parent, mode)
    if WINDOWS:
        with pytest.raises(mm.UnsupportedError, match="regular file"):
            mm.open(os.devnull, mode)
        return
    os.mkfifo(path)
    with pytest.raises(mm.UnsupportedError, match="regular file"):
        mm.open(path, mode)
    assert path.is_fifo()


@pytest.mark.parametrize(
    "name", ["a b é 模型.mms", "none", "wrong.npy", *([] if WINDOWS else ["n" * 255, "\udcff"])]
)
def test_any_file_name_opens(saved, name):
    renamed = saved.rename(saved.with_name(name))
    with mm.open(renamed, "r+") as store:
        store.compact()
    assert values(renamed) == {"a": [0, 1, 2]}


def test_a_relative_path_survives_a_change_of_directory(saved, monkeypatch, posix_rename):
    monkeypatch.chdir(saved.parent)
    with mm.open(saved.name, "r+") as store, mm.open(saved.name) as reader:
        monkeypatch.chdir("/")
        store.compact()
        store["b"] = np.ones(1)
        reader.refresh()
        assert list(reader) == ["a", "b"]


@pytest.mark.posix
def test_a_read_only_file_in_a_read_only_directory_opens():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        path = Path(folder, "store.mms")
        mm.save({"a": np.arange(3)}, path)
        path.chmod(0o444)
        path.parent.chmod(0o555)

        def read(_):
            if os.geteuid() == 0:  # root ignores permissions
                os.setuid(65534)
            assert mm.load(path)["a"].tolist() == [0, 1, 2] and report(path) == ([], [])
            mm.open(path, "c")["a"][0] = 1
            for mode in ("r+", "a", "w"):
                with pytest.raises(PermissionError, match=path.name):
                    mm.open(path, mode)

        Child(read).join()


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("<!DOCTYPE html><title>404</title>", "HTML"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
    ],
)
@pytest.mark.parametrize("mode", ["r", "a"])
def test_an_impostor_is_called_what_it_is(path, text, what, mode):
    path.write_text(text)
    with pytest.raises(mm.FormatError, match=f"{path.name}.*{what}"):
        mm.open(path, mode)
    assert path.read_text() == text


def test_a_foreign_file_opens_for_reading_only(tmp_path):
    np.save(path := tmp_path / "array.npy", np.arange(3))
    with mm.open(path) as store:
        store.refresh()
        assert values(store) == {"tensor": [0, 1, 2]} and len(store) == 1 and "tensor" in store
        assert (store.snapshots, dict(store.attrs), store.get("other")) == ([], {}, None)
        assert store.verify().unsealed == ["tensor"]
    with pytest.raises(mm.UnsupportedError, match="Convert it"):
        mm.open(path, "a")
    with pytest.raises(mm.UnsupportedError, match="no snapshots"):
        mm.open(path, at="x")


def test_several_networks_in_one_file_do_not_open_for_writing(path):
    with open(path, "xb") as file:
        mm.save({"a": np.ones(1)}, file)
        mm.save({"b": np.ones(1)}, file)
    assert values(path) == {"a": [1]}
    for mode in ("r+", "a"):
        with pytest.raises(mm.UnsupportedError, match="another network"):
            mm.open(path, mode)
    with open(path, "rb") as file:
        assert [list(mm.load(file)), list(mm.load(file))] == [["a"], ["b"]]


def test_a_changed_store_can_be_followed_by_another_network(saved):
    with mm.open(saved, "r+") as store:
        store["b"] = np.ones(1)
    with open(saved, "ab") as file:
        mm.save({"c": np.ones(1)}, file)
    with open(saved, "rb") as file:
        assert [list(mm.load(file)), list(mm.load(file))] == [["a", "b"], ["c"]]


def test_a_writable_array_keeps_a_dropped_store_open(saved):
    array = mm.open(saved, "r+")["a"].numpy()
    array[0] = 9
    with pytest.raises(mm.BusyError):
        mm.open(saved, "r+")
    del array
    assert report(saved) == ([], []) and values(saved) == {"a": [9, 1, 2]}
    mm.open(saved, "r+").close()


def test_a_store_left_open_is_sealed_at_exit(saved):
    code = """
        store = mm.open(sys.argv[1], "r+")
        array = store.create("large", mm.Desc((16 << 20,), "uint8")).numpy()
        array[:] = 7
    """
    run_python(code, saved)
    assert report(saved) == ([], []) and mm.load(saved)["large"].min() == 7


def test_exit_does_not_wait_for_a_daemon_thread_that_is_using_the_store(saved):
    code = """
        import threading
        from mmstore.system.locks import FORK_GUARD
        store = mm.open(sys.argv[1], "r+")
        store["a"][0] = 9
        # As if a thread were stopped in the middle of a call.
        thread = threading.Thread(target=FORK_GUARD.acquire)
        thread.start()
        thread.join()
    """
    run_python(code, saved)
    assert values(saved) == {"a": [9, 1, 2]}


def _nested(depth):
    return [_nested(depth - 1)] if depth else 0


def test_the_limits_on_rank_and_nesting(path):
    with mm.open(path, "x") as store:
        store["a"] = np.ones((1,) * 32)
        store.attrs["deep"] = _nested(100)
        with pytest.raises(mm.LayoutError, match="limit of 32"):
            store["b"] = np.ones((1,) * 33)
        with pytest.raises(mm.UnsupportedError, match="limit of 100"):
            store.attrs["deeper"] = _nested(101)
    with mm.open(path) as store:
        assert list(store) == ["a"] and dict(store.attrs) == {"deep": _nested(100)}


def test_the_limit_on_the_manifest(path, monkeypatch):
    monkeypatch.setattr(records, "MAX_MANIFEST", 10_000)
    with mm.open(path, "x") as store:
        for _ in range(5):
            store.attrs["a"] = "x" * 6000
        with pytest.raises(mm.UnsupportedError, match=f"{path.name}.*limit of 10,000"):
            store.attrs["b"] = "x" * 6000
        store.attrs["c"] = 1
    assert list(mm.open(path).attrs) == ["a", "c"]
    monkeypatch.setattr(records, "MAX_MANIFEST", 5000)
    with pytest.raises(mm.FormatError, match="limit"):
        mm.open(path)


def test_the_limit_on_the_chain(path, monkeypatch):
    monkeypatch.setattr(records, "MAX_CHAIN", 4)
    lengths = set()
    with mm.open(path, "x") as store:
        for step in range(10):
            store.attrs["step"] = step
            lengths.add(len(chain(path.read_bytes())))
    assert lengths == {1, 2, 3, 4} and mm.open(path).attrs["step"] == 9
    monkeypatch.setattr(records, "MAX_CHAIN", 3)
    with pytest.raises(mm.FormatError, match="limit of 3 records"):
        mm.open(path)


@pytest.mark.parametrize("mode", ["w", "a", "x"])
@pytest.mark.parametrize("suffix", [".h5", ".safetensors", ".NPZ"])
def test_a_new_store_does_not_pass_for_another_format(path, mode, suffix):
    with pytest.raises(mm.UnsupportedError, match=r"names another format; use \.mms"):
        mm.open(other := path.with_suffix(suffix), mode)
    assert not other.exists()
    mm.save({"a": np.ones(2)}, other, format="native")
    with mm.open(other, "r+") as store:
        assert list(store) == ["a"]
