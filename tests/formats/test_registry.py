"""Adding a format is one module and one row."""

import gzip
import pickle

import numpy as np
import pytest

import mmstore as mm
from mmstore.cli._main import run
from mmstore.formats import registry
from mmstore.formats.registry import Format
from tests.streams import run_python, saved, sources

VALUES = np.float32([1, 2, 3])
DATA = b"TOY1\3\0\0\0" + VALUES.tobytes()


@pytest.fixture
def toy(monkeypatch):
    # Without the row, `save` refuses this suffix.
    row = Format("toy", "tests.formats.toy", writes="file", suffix=".gguf", streams=True)
    monkeypatch.setattr(registry, "FORMATS", (*registry.FORMATS, row))


def test_without_its_row_a_format_is_unknown(tmp_path):
    with pytest.raises(mm.UnsupportedError, match="suffix"):
        mm.save(VALUES, tmp_path / "a.gguf")
    for source in sources(DATA, tmp_path):
        with pytest.raises(mm.FormatError, match="not an mmstore file"):
            mm.load(source)


def test_a_row_is_written_by_suffix_or_by_name(toy, tmp_path):
    mm.save(VALUES, path := tmp_path / "a.gguf")
    assert path.read_bytes() == saved(VALUES, format="toy") == DATA
    with pytest.raises(mm.UnsupportedError, match=r"\.json or \.gguf"):
        mm.save(VALUES, tmp_path / "a.h5")


@pytest.mark.parametrize("data", [DATA, gzip.compress(DATA, mtime=0)], ids=["plain", "gzip"])
@pytest.mark.parametrize("format", [None, "toy"])
def test_a_row_is_loaded_from_files_and_streams(toy, tmp_path, data, format):
    for source in sources(data, tmp_path):
        assert mm.load(source, format=format).tolist() == [1, 2, 3]


def test_a_row_is_opened_and_copied(toy, tmp_path):
    mm.save(VALUES, url := f"memory://{tmp_path.name}/a.gguf")
    path = mm.transfer(url, tmp_path / "a.gguf")
    with mm.open(path) as store:
        assert [t.numpy().tolist() for t in pickle.loads(pickle.dumps(store)).values()] == [
            [1, 2, 3]
        ]
    with pytest.raises(mm.FormatError, match="has format 'toy', not 'npy'"):
        mm.load(path, format="npy")
    with pytest.raises(mm.UnsupportedError, match="not a native file"):
        mm.open(path, "r+")


@pytest.mark.parametrize(
    "option", [{"attrs": {"a": 1}}, {"layouts": {"*": "a"}}, {"options": {"level": 1}}]
)
def test_what_a_row_does_not_claim_is_refused(toy, path, option):
    with pytest.raises(mm.UnsupportedError, match=r"format 'toy'.*leave"):
        mm.save(VALUES, path, format="toy", **option)
    assert not path.exists()


def test_the_command_takes_a_row(toy, tmp_path, capsys):
    mm.save(VALUES, old := str(tmp_path / "a.mms"))
    assert run(["convert", old, str(new := tmp_path / "a.bin"), "--format", "toy"]) == 0
    assert new.read_bytes() == DATA
    capsys.readouterr()
    assert run(["info", str(new)]) == 0
    assert "toy, 1 tensor" in capsys.readouterr().out


@pytest.mark.parametrize("format", registry.FORMATS, ids=lambda format: format.name)
def test_each_module_has_what_its_row_calls_for(format):
    needs = {
        "matches": format.found_by == "head",
        "read": format.found_by == "head" and format is not registry.NATIVE,
        "matches_path read_path": format.found_by == "path",
        "write": format.writes == "file",
        "write_path": format.writes == "path",
        "read_all": format.repeats,
        "read_object": format.urls,
        "new_header read_header": format.mapped_names,
    }
    names = " ".join(name for name, is_needed in needs.items() if is_needed).split()
    assert [name for name in names if not hasattr(format.module, name)] == []


def test_native_files_import_no_foreign_format(path):
    code = """
        import sys, numpy as np, mmstore as mm
        mm.save({"w": np.ones(2)}, sys.argv[1])
        mm.load(sys.argv[1]), mm.open(sys.argv[1], "r+").close()
        print(*sys.modules)
    """
    imported = run_python(code, path).stdout.split()
    assert [f.name for f in registry.FORMATS if f.module_name in imported] == ["native", "raw"]
