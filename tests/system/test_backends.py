"""The back ends keep the same promises, alone and side by side on one file."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system.base import Backend
from mmstore.system.file import File
from mmstore.system.mmap import PAGE_SIZE, FileMapping, bytes_at
from tests import doubles
from tests.native.helpers import PAGE, Child, noise
from tests.streams import run_python

A = noise(0, 3 * PAGE)


def churn(store):
    for seed in range(1, 9):
        store["a"] = noise(seed, A.size)


def test_an_unknown_back_end_is_refused_by_name():
    environment = os.environ | {"MMSTORE_SYSTEM": "dos"}
    command = [sys.executable, "-c", "import mmstore"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    native = "darwin" if doubles.NAME == "darwin" else sys.platform
    assert f"MMSTORE_SYSTEM must be '{native}'" in done.stderr and "got 'dos'" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="one of the two is Linux's back end")
def test_a_process_on_the_other_back_end_sees_the_writer_and_the_pins(path, monkeypatch):
    monkeypatch.delenv(doubles.VARIABLE, raising=False)
    monkeypatch.setenv("MMSTORE_SYSTEM", "posix" if backend.can_populate else "linux")
    mm.save({"a": A}, path)
    code = """
        import sys, mmstore as mm
        from mmstore.system import backend
        try:
            with mm.open(sys.argv[1], "r+") as store:
                for value in range(8):
                    store["a"] = store["a"][:] * 0 + value
        except mm.BusyError:
            print("busy", end=" ")
        print(backend.can_populate)
    """
    with mm.open(path, "r+"):
        assert run_python(code, path).stdout == f"busy {not backend.can_populate}\n"
    with mm.open(path) as reader:
        assert run_python(code, path).stdout == f"{not backend.can_populate}\n"
        assert np.array_equal(reader["a"], A)


@pytest.mark.posix
def test_a_child_keeps_its_pins_on_a_file_that_has_been_moved(path):
    mm.save({"a": A}, path)
    reader = mm.open(path)
    path.rename(moved := path.with_name("moved.mms"))

    def read(pause):
        pause()
        assert np.array_equal(reader["a"], A)

    child = Child(read).wait_for_pause()
    reader.close()
    with mm.open(moved, "r+") as store:
        churn(store)
    child.resume().join()


def test_an_open_file_with_no_name_is_loaded_and_mapped():
    with tempfile.TemporaryFile() as file:
        mm.save({"a": A}, file)
        file.seek(0)
        assert np.array_equal(mm.load(file)["a"], A)
        mm.map_tensor(file, mm.Desc(4, "uint8"), offset=1)[:] = 7
        File.duplicate(file.fileno(), "file").read_into(found := bytearray(4), 1)
        assert found == b"\7" * 4


@pytest.mark.posix
def test_a_nameless_file_is_refused_if_its_descriptor_will_not_do(path, monkeypatch):
    monkeypatch.setattr(backend, "reopen", functools.partial(Backend.reopen, backend))
    with open(path, "ab") as file:
        path.unlink()
        with pytest.raises(OSError, match="no other way to reopen"):
            mm.map_tensor(file, mm.Desc(4, "uint8"), "a")


@pytest.mark.linux
@pytest.mark.parametrize("shared", [False, True])
def test_only_private_writes_are_forgotten_and_only_in_their_range(path, shared):
    path.write_bytes(bytes(3 * PAGE_SIZE))
    file = File.open(str(path), os.O_RDWR)
    mapping = FileMapping(file, PAGE_SIZE, 3 * PAGE_SIZE, "r+" if shared else "r")
    firsts = bytes_at(mapping.address(PAGE_SIZE), 2 * PAGE_SIZE)[::PAGE_SIZE]
    firsts[:] = 1
    file.write(b"\2", 2 * PAGE_SIZE)
    mapping.forget_writes(file, 2 * PAGE_SIZE + 1, 2 * PAGE_SIZE + 2)
    assert firsts.tolist() == [1, 2]
    firsts[1] = 3
    assert path.read_bytes()[2 * PAGE_SIZE] == 2 + shared


@pytest.mark.posix
def test_read_only_memory_is_told_from_writable_memory(path):
    from mmstore.system.posix import Posix

    path.write_bytes(b"ab")
    fixed, private = (np.memmap(path, mode=mode) for mode in ("r", "c"))
    assert Posix().is_read_only(fixed.ctypes.data + 1)
    assert not Posix().is_read_only(private.ctypes.data + 1) and bytes(private) == b"ab"


def test_a_pickle_is_refused_where_a_reused_inode_could_not_be_told(path, monkeypatch):
    mm.save({"a": A}, path)
    with mm.open(path) as store:
        pickled = ForkingPickler.dumps(store["a"])
    monkeypatch.setattr(backend, "has_lasting_identity", False)
    with pytest.raises(mm.UnsupportedError, match="cannot tell whether"):
        pickle.loads(pickled)[0]
