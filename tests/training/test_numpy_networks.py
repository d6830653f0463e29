"""A NumPy network in a file, on every system and with no framework: real kills, and closing."""

import errno
import random
import time

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from tests.systems import WINDOWS
from tests.training.support import KILLED, PROCESSES, is_mapped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SIZE = 300_000  # elements, so that a commit takes long enough to be killed in
has_read_only_pages = pytest.mark.skipif(
    backend.mappings_follow_files, reason="here every mapping that is cut stays writable"
)


def new_run():
    weights = {"w": np.zeros(SIZE), "mean": np.zeros(SIZE), "bias": np.zeros(3)}
    return {**weights, "frozen": np.arange(9000.0), "rng": np.random.default_rng(0), "step": 0}


def step(run):
    run["w"] += run["rng"].random()
    run["mean"] += (run["w"] - run["mean"]) / 8
    run["bias"] -= run["mean"][:3]
    run["step"] += 1


def bits(run):
    arrays = [value.tobytes() for value in run.values() if isinstance(value, np.ndarray)]
    return hash(tuple(arrays)), run["rng"].bit_generator.state, run["step"]


def train(path, committed):
    with mm.map_network(path, run := new_run()) as mapped:
        while True:
            step(run)
            mapped.commit() if run["step"] % 5 else mapped.flush()
            committed.value = run["step"]


def test_a_run_that_is_killed_resumes_bit_for_bit(path):
    committed, chance, unbroken = PROCESSES.RawValue("q"), random.Random(0), new_run()
    for _ in range(3 if WINDOWS else 20):  # where each life starts an interpreter
        goal = unbroken["step"] + chance.randint(1, 7)
        (child := PROCESSES.Process(target=train, args=(path, committed), daemon=True)).start()
        while committed.value < goal:
            assert child.is_alive()
            time.sleep(0.001)
        time.sleep(chance.random() / 100)
        child.kill()
        child.join()
        assert child.exitcode == KILLED
        found = mm.load(path)
        assert found["step"] - committed.value in (0, 1)
        while unbroken["step"] < found["step"]:
            step(unbroken)
        assert bits(found) == bits(unbroken)
    with mm.map_network(path, run := new_run()):
        step(run), step(unbroken)
    assert bits(run) == bits(mm.load(path)) == bits(unbroken)


def test_closing_gives_back_the_space_of_the_copies(path):
    for _ in range(2):
        with mm.map_network(path, run := new_run()) as mapped:
            for publish in (mapped.commit, mapped.flush, mapped.commit):
                step(run), publish()
            assert path.stat().st_size > 3 * 2 * 8 * SIZE
        assert path.stat().st_size < 1.1 * 2 * 8 * SIZE and not is_mapped(run["w"], path)


def test_a_closed_network_does_not_keep_its_file_from_being_replaced(path):
    with mm.map_network(path, new_run()) as mapped:
        mapped.snapshot("one")
    with mm.open(path, "r+") as store:
        store.compact()
    mapped.close()
    mm.save([1], path)
    assert mm.load(path) == [1]


def closed_in_place(path, network, ending):
    mapped = mm.map_network(path, network)
    network["w"] += 1
    if ending != "plain":
        mapped.commit()
    try:
        if ending == "failing":
            raise KeyError
    except KeyError:
        mapped.close(copy=False)
    else:
        mapped.close(copy=False)


def ones(kind):
    array = np.ones(SIZE)
    return {"w": pytest.importorskip("torch").from_numpy(array) if kind == "torch" else array}


@pytest.fixture
def no_swap(monkeypatch):
    """As on Windows when the commit limit has no room for a copy of all of a file's mappings."""
    remap = backend.remap
    monkeypatch.setattr(backend, "remap", lambda *arguments: remap(*arguments[:-1], "r"))


ENDINGS = pytest.mark.parametrize("ending", ["plain", "committed", "failing"])
KINDS = pytest.mark.parametrize("kind", ["numpy", "torch"])


@ENDINGS
@KINDS
@pytest.mark.parametrize("has_room", [True, pytest.param(False, marks=has_read_only_pages)])
def test_without_a_copy_the_network_is_left_on_private_pages(path, ending, kind, has_room, request):
    if not has_room:
        request.getfixturevalue("no_swap")
    closed_in_place(path, network := ones(kind), ending)
    network["w"] += 1
    assert is_mapped(network["w"], path) and (network["w"] == 3).all()
    assert (mm.load(path)["w"] == 2).all()


@has_read_only_pages
@ENDINGS
@KINDS
def test_with_no_room_for_private_pages_close_says_so(path, ending, kind, no_swap, monkeypatch):
    def map_unless_private(fd, offset, nbytes, access):
        if access == "c":
            raise OSError(errno.ENOMEM, "The paging file is too small")
        return real(fd, offset, nbytes, access)

    def no_memory(nbytes):
        raise MemoryError

    real, network = backend.map, ones(kind)
    with monkeypatch.context() as patch:
        patch.setattr(backend, "map", map_unless_private)
        patch.setattr("mmstore.buffers.private.aligned_bytes", no_memory)
        with pytest.raises(MemoryError, match=r"has lost nothing.*2,400,000 bytes"):
            closed_in_place(path, network, ending)
    if kind == "torch":
        assert network["w"].is_meta
    else:
        assert (network["w"] == 2).all() and not network["w"].flags.writeable
    assert (mm.load(path)["w"] == 2).all()
    if kind == "numpy":
        network["w"] = np.zeros(SIZE)
    with mm.map_network(path, network):
        network["w"] += 1
    assert (mm.load(path)["w"] == 3).all()
