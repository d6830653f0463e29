"""HDF5 files that h5py wrote."""

import gc
import io
import json
import os
import sys
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import mmstore as mm
from mmstore.formats.hdf5.library import running_child
from mmstore.system.child import Child
from tests.formats.libraries import descriptors, small_hdf5, small_keras
from tests.systems import WINDOWS

pytestmark = pytest.mark.usefixtures("hdf5_child")
VALUES = np.arange(6 * 70, dtype="f4").reshape(6, 70)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}, {"userblock_size": 1 << 16}])
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_contiguous_datasets_are_mapped(path, options, version):
    kinds = ("<f4", ">f8", ">i2", "u1", "f2", "?", "c8", ">c16")
    with h5py.File(path, "w", libver=version, **options) as file:
        file.update({kind: VALUES.astype(kind) for kind in kinds})
        file.create_dataset("unwritten", (3,), "i4", fillvalue=7)
        offsets = {kind: file[kind].id.get_offset() for kind in kinds}
    with mm.open(path) as store, open(path, "r+b", buffering=0) as raw:
        assert store["unwritten"].numpy().tolist() == [7, 7, 7]
        for kind in kinds:
            mapped = store[kind].numpy()
            np.testing.assert_array_equal(mapped, VALUES.astype(kind), strict=True)
            raw.seek(offsets[kind])
            raw.write(np.ones(1, kind).tobytes())
            raw.flush()
            assert mapped[0, 0] == 1


def test_other_datasets_are_decoded(path):
    options = [
        {"chunks": (4, 9)},
        {"chunks": (6, 1), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf", "dtype": ">f8"},
        {"scaleoffset": 0, "dtype": "i4"},
    ]
    with h5py.File(path, "w") as file:
        for number, each in enumerate(options):
            file.create_dataset(str(number), data=VALUES, **each)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=VALUES, dcpl=compact)
        narrow = h5py.h5t.STD_I32LE.copy()
        narrow.set_precision(24)
        narrow.set_offset(3)
        h5py.h5d.create(file.id, b"bits", narrow, h5py.h5s.create_simple(VALUES.shape))
        file["bits"][...] = VALUES
        file.create_dataset("many", data=np.arange(9000).reshape(2, -1), chunks=(1, 1))
    found = mm.load(path)
    np.testing.assert_array_equal(found.pop("many").ravel(), np.arange(9000))
    with mm.open(path) as store:
        for name, array in found.items():
            np.testing.assert_array_equal(array, VALUES)
            part = np.zeros(1001, np.uint8)
            store[name]._view.buffer.read_into(part, 3)
            assert part.tobytes() == store[name].numpy().tobytes()[3:1004]
    assert len(found) == 6


def test_nesting_values_and_attributes(path):
    with h5py.File(path, "w", track_order=True) as file:
        file["z/scalar"], file["empty"], file["null"] = 1.5, np.zeros((0, 3)), h5py.Empty("f4")
        file["text"], file["texts"], file["bytes"] = "é", [["a"], ["b"]], np.array([b"a", b"\xff"])
        file["half"] = VALUES.astype("bfloat16")
        file["half"].attrs["dtype"] = "bfloat16"
        file.create_group("nothing")
        file.attrs.update(step=3, rates=[0.5, np.inf], name="x", to=file["z"].ref, z=1j)
        file.attrs["opaque"] = np.void(b"ab")
        file["z"].attrs["names"] = np.array([b"a", b"b"])
        file["z/scalar"].attrs["unit"] = "m"
    found = mm.load(path)
    assert list(found) == ["z", "empty", "null", "text", "texts", "bytes", "half", "nothing"]
    assert found.pop("z")["scalar"].shape == () and found.pop("empty").shape == (0, 3)
    np.testing.assert_array_equal(found.pop("half"), VALUES.astype("bfloat16"), strict=True)
    assert list(found.values()) == [None, "é", [["a"], ["b"]], [b"a", b"\xff"], {}]
    mm.transfer(path, copy := path.with_suffix(".mms"))
    for file in (path, copy):
        with mm.open(file) as store:
            own = {"step": 3, "rates": [0.5, np.inf], "name": "x", "to": None, "z": 1j}
            assert store.attrs == {**own, "opaque": b"ab", "z/names": ["a", "b"]}
            assert store["z/scalar"].attrs == {"unit": "m"}


def test_links_are_ties_and_a_cycle_ends(path):
    with h5py.File(path, "w") as file:
        file["g/w"] = VALUES
        file.create_dataset("g/z", data=VALUES, compression="gzip")
        file["hard"], file["soft"], file["g/up"] = file["g"], h5py.SoftLink("hard/./z"), file["/"]
        file["g/near"], file["g/again"] = h5py.SoftLink("w"), h5py.SoftLink("/g")
    found = mm.load(path)
    assert found["hard"]["w"] is found["g"]["w"] is found["g"]["near"]
    assert found["soft"] is found["g"]["z"] and found["g"]["up"] is found["g"]["again"] is None


def test_what_cannot_be_read_is_listed_and_no_other_file_is_opened(path, tmp_path):
    other = str(tmp_path / "other")
    if not WINDOWS:
        os.mkfifo(other)  # so that opening it would never end
    with h5py.File(path, "w") as file:
        file["w"], file["link"] = VALUES, h5py.ExternalLink(other, "/w")
        file["through"], file["loop"] = h5py.SoftLink("/link/w"), h5py.SoftLink("/loop")
        file["dangling"] = h5py.SoftLink("/w/x")
        file.create_dataset("stored", (4,), "u1", external=[(other, 0, 4)])
        layout = h5py.VirtualLayout((4,), "u1", maxshape=(None,))
        source = h5py.VirtualSource(other, "w", (4,), maxshape=(None,))
        layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
        file.create_virtual_dataset("virtual", layout)
        file["record"], file["wide"] = np.zeros(2, "i4,f4"), np.zeros(2, "V3")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        file.create_dataset("reference", (2,), h5py.ref_dtype)
        file.create_dataset("blosc", (2,), "i4", compression=32001, allow_unknown_filter=True)
        file.create_dataset("novel", (2**30,), h5py.string_dtype(), chunks=(8,))
        file.create_dataset("bomb", (3 << 30,), "u1", chunks=(3 << 30,), compression="gzip")
    causes = {
        "link": "external link",
        "through": "external link",
        "stored": "external storage",
        "loop": "leads nowhere",
        "dangling": "leads nowhere",
        "virtual": "virtual",
        **dict.fromkeys(("record", "ragged", "reference"), "compound"),
        "wide": "V3",
        "blosc": "filter 32001",
        "novel": "limit",
        "bomb": "limit",
    }
    with mm.open(path) as store:
        assert set(store) == {"w", *causes}
        np.testing.assert_array_equal(mm.load(store, select="w")["w"], VALUES)
        for name, cause in causes.items():
            with pytest.raises(mm.UnsupportedError, match=f"'{name}'.*{cause}"):
                mm.load(store, select=name)


def test_limits_on_nesting_and_repeats(path):
    with h5py.File(path, "w") as file:
        file.create_group("/".join("g" * 150))
    with pytest.raises(mm.FormatError, match="100 levels"):
        mm.open(path)
    with h5py.File(path, "w") as file:
        group = file.create_group("top")
        for _ in range(60):
            group["b"] = inner = group.create_group("a")
            group = inner
    with pytest.raises(mm.FormatError, match="repeat"):
        mm.open(path)


def test_a_damaged_chunk_fails_alone(path):
    with h5py.File(path, "w") as file:
        file["w"] = VALUES
        dataset = file.create_dataset("z", VALUES.shape, "f4", compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(VALUES.tobytes())[:-9])
    with mm.open(path) as store:
        assert store.verify().damaged == ["z"]
        with pytest.raises(mm.CorruptError, match="'z' is damaged"):
            mm.load(store)
        np.testing.assert_array_equal(store["w"].numpy(), VALUES)
        target = {"w": np.zeros_like(VALUES), "z": np.zeros_like(VALUES)}
        with pytest.raises(mm.CorruptError, match="'z' is damaged"):
            mm.load(store, into=target)
        assert not target["w"].any()


def test_verify_decodes_only_what_was_written_of_a_vast_dataset(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("unwritten", (2**40,), "f4")
        for name in ("good", "bad"):
            vast = file.create_dataset(name, (2**24, 2**20), "f4", chunks=(6, 70), fletcher32=True)
            vast[:6, :70] = vast[6000:6006, 700:770] = VALUES
        start = vast.id.get_chunk_info_by_coord((6000, 700)).byte_offset
    with open(path, "r+b") as raw:
        raw.seek(start + 9)
        raw.write(b"damage")
        raw.flush()
    with mm.open(path) as store:
        assert store.verify().damaged == ["bad"]


def test_a_vast_dataset_that_cannot_be_read_gives_that_cause(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("text", (2**50,), h5py.string_dtype(), chunks=(1024,))
    with pytest.raises(mm.UnsupportedError, match="'text' is text past the limit"):
        mm.load(path)


def test_text_past_the_limit_fails_alone(path):
    with h5py.File(path, "w") as file:
        file["a"], file["b"] = ["x" * (1 << 20)] * 17, ["gene"]
    assert mm.load(path, exclude="a") == {"b": ["gene"]}
    with pytest.raises(mm.UnsupportedError, match="'a' is text past the limit"):
        mm.load(path)


def test_a_cut_file_is_refused(path):
    data = small_hdf5(path).read_bytes()
    for size in (8, 20, 100, len(data) // 2, len(data) - 1):
        with pytest.raises(mm.FormatError):
            mm.load(io.BytesIO(data[:size]))


def test_a_file_that_sends_the_library_into_a_loop_is_refused(path):
    with h5py.File(path, "w") as file:
        file.attrs["a"] = "text"
    data = bytearray(path.read_bytes())
    first = data.index(b"GCOL") + 16  # an object of the global heap, which becomes one of no size
    data[first : first + 16] = bytes(16)
    with pytest.raises(mm.FormatError, match="is damaged"):
        mm.load(io.BytesIO(data))


def test_no_child_is_left_when_none_can_start(path, hdf5_child, monkeypatch):
    def interrupt(child):
        processes.append(child._process)
        raise KeyboardInterrupt

    hdf5_child.clear()
    gc.collect()
    small_hdf5(path)
    for name, value in (("executable", str(path)), ("executable", None), ("frozen", True)):
        with monkeypatch.context() as patch:
            patch.setattr(sys, name, value, raising=False)
            with pytest.raises(mm.UnsupportedError, match=r"a\.h5.*child process"):
                mm.open(path)
    processes = []
    monkeypatch.setattr(Child, "receive", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        mm.open(path)
    assert raised.tb and processes[0].poll() is not None


def test_the_child_is_replaced_in_a_fork_and_ends_with_the_store(path, hdf5_child, monkeypatch):
    hdf5_child.clear()
    # As at a prompt, after a change to the directory of a download.
    for name in ("numpy", "socket"):
        path.with_name(f"{name}.py").write_text("raise SystemExit")
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setenv("PYTHONPATH", ".")
    before = descriptors()
    with mm.open(small_hdf5(path)) as store:
        process = running_child("")._process
        if not (WINDOWS or (pid := os.fork())):
            try:
                os._exit(int(store["g/z"].numpy().sum() != 1225))
            finally:
                os._exit(2)
        assert (WINDOWS or os.waitpid(pid, 0)[1] == 0) and process.poll() is None
    assert process.poll() is not None
    del store
    assert descriptors() == before


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_keras_archive_has_its_config_as_attributes(tmp_path, compression):
    path = small_keras(tmp_path / "m.keras", compression)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/layers/lookup/vocabulary.txt", "a\nb")
    with mm.open(path) as store:
        assert store.attrs["config"] == {"layers": [{"units": 3}]}
        found = mm.load(store)
    assert found["w"].tolist() == [[0, 1, 2], [3, 4, 5]] and found["soft"].sum() == 1225
    assert found["assets"] == {"layers/lookup/vocabulary.txt": b"a\nb"}


def test_a_keras_archive_is_checked_by_its_crc(tmp_path):
    data = bytearray(small_keras(tmp_path / "m.keras").read_bytes())
    data[data.index(np.arange(6, dtype="f4").tobytes())] ^= 1
    with pytest.raises(mm.CorruptError, match="checksum"):
        mm.load(io.BytesIO(data))


def test_the_index_of_keras_shards_is_named(tmp_path):
    index = {"metadata": {"total_size": 4.0}, "weight_map": {"/vars": ["m_00000.weights.h5"]}}
    (path := tmp_path / "m.weights.json").write_text(json.dumps(index, indent=4))
    with pytest.raises(mm.FormatError, match=r"(?s)Keras's sharded weights.*load_weights"):
        mm.load(path)


def test_weights_that_keras_wrote():
    folder = Path(__file__).parents[1] / "data/keras"
    with mm.open(folder / "bilstm.weights.h5") as store:
        found = sorted(tensor.numpy().tobytes() for tensor in store.values())
    expected = mm.load(folder / "bilstm.expected.safetensors", framework="numpy")
    assert found == sorted(array.tobytes() for array in expected.values())


def test_the_missing_library_is_named(path, monkeypatch):
    small_hdf5(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(mm.UnsupportedError, match=r"a\.h5.*mmstore\[hdf5\]"):
        mm.open(path)
