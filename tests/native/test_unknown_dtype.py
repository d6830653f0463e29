"""A tensor of a dtype from a later release is listed, kept, and fails only when it is used."""

import json
from contextlib import suppress

import numpy as np
import pytest

import mmstore as mm
from mmstore.cli._main import run
from mmstore.native import records
from tests.streams import sources

CAUSE = "'later': dtype 'float9'.*Upgrade mmstore"
BYTES = np.arange(40, dtype="int8")


@pytest.fixture
def later(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "dtype_name", lambda dtype: dtype.name.replace("int8", "float9"))
        mm.save({"later": BYTES, "w": np.ones(2), "step": 3}, path)
    return path


def test_the_rest_is_read(later, tmp_path):
    for source in sources(later.read_bytes(), tmp_path):
        loaded = mm.load(source, exclude="later")
        assert (loaded["w"].tolist(), loaded["step"]) == ([1, 1], 3)
    store = mm.open(later)
    for call in (
        lambda: np.asarray(store["later"]),
        lambda: mm.load(later),
        lambda: mm.load(later, mmap=True),
        lambda: mm.load(later, into={"later": np.ones(1, "u1"), "w": np.ones(2), "step": 0}),
        lambda: mm.transfer(later, tmp_path / "copy.mms"),
        *[lambda s=source: mm.load(s) for source in sources(later.read_bytes(), tmp_path)],
    ):
        with pytest.raises(mm.FormatError, match=CAUSE):
            call()


def test_its_bytes_are_still_verified(later, capsys):
    report = mm.open(later).verify()
    assert report.ok and list(report.unreadable) == ["later"]
    assert run(["verify", str(later), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verified"] == 1
    later.write_bytes(later.read_bytes().replace(BYTES.tobytes(), bytes(BYTES.size)))
    assert mm.open(later).verify().damaged == ["later"]


def test_a_writer_keeps_it(later):
    with mm.open(later, "r+") as store:
        store["w"] = np.zeros(5)
        store.snapshot("one")
        store.rename("later", "moved")
        store.rename("moved", "later")
        for call in (
            lambda: store.append("later", np.ones(1, "u1")),
            lambda: store.resize("later", 2),
            lambda: store.update(copy=store["later"]),
            lambda: store["later"].__setitem__(0, 1),
            lambda: store.share("later").__enter__(),
        ):
            with pytest.raises(mm.Error):
                call()
        store.compact()
    report = mm.open(later).verify()
    assert report.ok and list(report.unreadable) == ["later", "later@one"]
    assert BYTES.tobytes() in later.read_bytes()


def test_a_mapped_network_does_not_lose_it(later):
    network = {"w": np.zeros(2), "step": 0}
    with suppress(mm.Error), mm.map_network(later, network, exclude="later"):
        network["w"] += 1
    report = mm.open(later).verify()
    assert report.ok and list(report.unreadable) == ["later"]
