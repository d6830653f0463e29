"""A call that has returned holds no file open, not even until the next garbage collection.

Windows would refuse to replace that file, or to remove its directory.
"""

import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest

import mmstore as mm
from mmstore.system.file import File
from tests.native.helpers import ROOT

DATA = ROOT / "tests" / "data"
SUFFIXES = {".mms", ".pt", ".params", ".states", ".safetensors", ".npz", ".npy", ".gguf", ".index"}
SUFFIXES |= {".cntk", ".model", ".zarr", ".h5", ".keras", ".gz", ".ckpt"}
SAMPLES = {(path.parent.name, path.suffix): path for path in sorted(DATA.glob("*/*"))}
SAMPLES = [path for path in SAMPLES.values() if path.suffix in SUFFIXES]


@pytest.fixture
def opened(monkeypatch):
    with suppress(ImportError):
        import torch  # noqa: F401  # whose first import leaves its callers' frames in a cycle
    files, init = weakref.WeakSet(), File.__init__
    monkeypatch.setattr(File, "__init__", lambda self, *a: (files.add(self), init(self, *a))[1])
    gc.disable()
    yield lambda: [file.name for file in files if file.fd >= 0]
    gc.enable()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_nothing_is_open_after_a_load_or_a_closed_store(path, opened):
    with suppress(mm.Error):
        loaded = mm.load(path)  # noqa: F841
    assert not opened()
    with suppress(mm.Error), mm.open(path) as store:
        assert opened() or path.is_dir() or not len(store)
        [np.array(tensor) for tensor in store.values()]
    assert not opened()


@pytest.mark.filterwarnings("ignore:.*loaded in part")
@pytest.mark.parametrize("name", ["a.mms", "a.safetensors", "a.npz", "a.pt"])
def test_nor_after_a_load_into_a_target_or_a_match(tmp_path, name, opened):
    torch = pytest.importorskip("torch")
    model, path = torch.nn.Linear(3, 2), tmp_path / name
    torch.save(model.state_dict(), path) if name == "a.pt" else mm.save(model, path)
    calls = {
        "module": lambda: mm.load(path, into=model),
        "arrays": lambda: mm.load(path, into={"bias": np.ones(2, "f4")}, strict=False),
        "match": lambda: mm.match(path, model),
        "transfer": lambda: mm.transfer(path, tmp_path / "copy.mms"),
    }
    results = {label: (call(), opened()) for label, call in calls.items()}
    assert [label for label, (_, files) in results.items() if files] == []
