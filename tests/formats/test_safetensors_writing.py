"""What mmstore writes as safetensors, read by the real library and by mmstore."""

import collections
import json

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import mmstore as mm
from tests.bits import NUMPY_DTYPES, SHARED_FLOATS, assert_same, noise
from tests.formats.optional import nn, safetensors_torch, torch
from tests.streams import Trickle, saved, sources


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def by_library(file):
    return dict(sorted(safetensors_torch.load_file(file).items()))


def test_every_dtype_and_layout_loads_in_the_library(file):
    base = noise((4, 20, 3))
    names = sorted({*NUMPY_DTYPES, *SHARED_FLOATS} - {"complex128"})
    state = {
        **{f"é/{name}": noise((3, 1), name) for name in names},
        "": np.array(1.5),
        "empty": np.zeros((0, 3)),
        "columns": np.asfortranarray(base),
        "reversed": base.copy()[::-1, ::2],
        "broadcast": np.broadcast_to(noise(3), (2, 3)),
        "big-endian": noise(5, ">i4"),
        "blocked": mm.repack(base, "aBc16b"),
    }
    mm.save(state, file)
    assert_same(by_library(file), dict(sorted(state.items())))
    assert_same(mm.load(file), state)
    with safe_open(file, "pt") as library:
        assert library.metadata() is None
    assert all(tensor.numpy().flags.aligned for tensor in mm.open(file).values())
    assert saved(state, format="safetensors") == file.read_bytes()


def test_a_large_file_is_written_in_slabs_and_cast(file, path):
    state = {"a": np.arange(9_000_001, dtype="f8"), "b": np.arange(7, dtype="i2")}
    mm.save(state, path)
    mm.save(mm.open(path), file, dtype="float32")
    assert_same(by_library(file), {"a": state["a"].astype("f4"), "b": state["b"]})


def test_ties_load_under_every_name_and_come_back_tied(file, tmp_path):
    weight = torch.rand(4, 3)
    state = {"row": weight[2], "w": weight, "tied": weight, "t": weight.T, "equal": weight.clone()}
    mm.save(state, file)
    assert_same(by_library(file), dict(sorted(state.items())))
    for source in sources(file.read_bytes(), tmp_path):
        loaded = mm.load(source)
        assert_same(loaded, state)
        loaded["w"].zero_()
        assert [name for name, tensor in loaded.items() if tensor.any()] == ["equal"]


def test_a_tied_model_loads_in_the_library_as_the_manual_says(file):
    def build():
        model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
        model[1].weight = model[0].weight
        return model

    mm.save(source := build(), file)
    (first := build()).load_state_dict(safetensors_torch.load_file(file))
    missing, unexpected = safetensors_torch.load_model(second := build(), file, strict=False)
    assert (missing, unexpected) == (set(), ["1.weight"])
    safetensors_torch.save_model(source, file)  # which keeps one name of the two
    for model in (first, second, mm.load(file, into=build())):
        assert_same(model.state_dict(), source.state_dict())


def test_sharing_that_cannot_be_kept_is_reported(file):
    flat = np.arange(6)
    with pytest.warns(RuntimeWarning, match="'b' overlap"):
        mm.save(state := {"a": flat[:4], "b": flat[2:]}, file)
    assert_same(mm.load(file), state)


def test_structure_kinds_roles_and_attributes_come_back(file):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    state = {"model": model, 3: (np.ones(2), {"x"}), "count": collections.Counter([1, 1])}
    attrs = {"note": "é", "mmstore": "mine", "rate": 0.5}
    mm.save(state, file, attrs=attrs)
    mm.save(state, native := file.with_suffix(".mms"))
    assert repr(mm.load(file)) == repr(mm.load(native))
    store = mm.open(file)
    assert dict(store.attrs) == attrs
    assert {n: t.role for n, t in store.items()} == {n: t.role for n, t in mm.open(native).items()}
    with safe_open(file, "pt") as library:
        assert (library.metadata()["note"], library.metadata()["format"]) == ("é", "pt")


def test_a_file_that_the_library_rewrote_with_the_old_metadata_has_its_new_values(file):
    weight = np.ones(2)
    mm.save({"a": weight, "b": weight, "nest": [np.ones(1)]}, file)
    with safe_open(file, "np") as library:
        metadata = library.metadata()
    tensors = {**safetensors.numpy.load_file(file), "b": np.zeros(2)}
    safetensors.numpy.save_file(tensors, file, metadata)
    assert_same([mm.load(file)[name] for name in "ab"], [np.ones(2), np.zeros(2)])
    del tensors["nest/0"]
    safetensors.numpy.save_file(tensors, file, metadata)
    with pytest.warns(RuntimeWarning, match="flat dict"):
        assert sorted(mm.load(file)) == ["a", "b"]


def test_metadata_is_found_wherever_it_is_and_whatever_it_holds():
    metadata = {"dtype": '"},\\', "mmstore": "not ours"}
    entry = {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}
    for table in ({"__metadata__": metadata, "w": entry}, {"w": entry, "__metadata__": metadata}):
        header = json.dumps(table, separators=",:").encode()
        source = Trickle(len(header).to_bytes(8, "little") + header + b"\7")
        copy = mm.transfer(source, Trickle())
        assert bytes(copy.held) == saved({"w": np.array(7, "u1")}, attrs=metadata)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"w": np.ones(1, "c16")}, {}, "'w' has dtype complex128"),
        ({"__metadata__": np.ones(1)}, {}, "reserves"),
        ({"w": np.ones((2, 2))}, {"layouts": {"w": "ba"}}, "row-major"),
        ({"w": np.ones(1)}, {"options": {"level": 1}}, "no options"),
    ],
    ids=["dtype", "name", "layouts", "options"],
)
def test_a_refusal_leaves_the_target_as_it_was(file, state, options, message):
    file.write_bytes(b"old")
    for target in (file, pipe := Trickle()):
        with pytest.raises(mm.UnsupportedError, match=message):
            mm.save(state, target, format="safetensors", **options)
    assert (file.read_bytes(), pipe.held) == (b"old", b"")


def test_a_marked_attribute_is_kept_out_of_the_librarys_way(file, tmp_path):
    class Queued(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.queue = torch.rand(3)

    mm.register(Queued, aux=["queue"])
    mm.save(source := Queued(), file)
    safetensors_torch.load_model(target := Queued(), file, strict=True)
    assert_same(target.state_dict(), source.state_dict())
    for origin in sources(file.read_bytes(), tmp_path):
        assert_same(mm.load(origin, into=Queued()).queue, source.queue)
