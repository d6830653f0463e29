"""Files that MXNet wrote against what it read back, and the files that mmstore writes for it."""

import collections
import io
import json
import pathlib
import pickle
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors

import mmstore as mm
from mmstore.formats.mxnet import records
from tests.formats.fuzzing_pickles import assert_refused_or_read
from tests.formats.optional import torch

DATA = pathlib.Path(__file__).parents[1] / "data/mxnet"
CASES = sorted(path.name.partition(".")[0] for path in DATA.glob("*.expected.json"))
MODULE = DATA / "module_convbn-0003.params"


def facts_of(case):
    return json.loads((DATA / f"{case}.expected.json").read_text())


def shape(*sizes):
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes)


def record(sizes, values, *indices, code=0):
    """Return a V2 record, which is sparse if it has `indices`."""
    values, indices = np.asarray(values), [np.asarray(index, "<i8") for index in indices]
    head = struct.pack("<Ii", 0xF993FAC9, len(indices)) + shape(*values.shape) * bool(indices)
    head += shape(*sizes) + struct.pack("<3i", 2, 1, code)
    head += b"".join(struct.pack("<i", 6) + shape(*index.shape) for index in indices)
    return head + b"".join(part.tobytes() for part in (values, *indices))


def params(*records, names=()):
    text = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    body = b"".join(records) + struct.pack("<Q", len(names)) + text
    return io.BytesIO(struct.pack("<3Q", 0x112, 0, len(records)) + body)


@pytest.mark.parametrize("case", CASES)
def test_a_fixture_has_what_mxnet_read(case):
    facts = facts_of(case)
    expected = dict(safetensors.deserialize((DATA / f"{case}.expected.safetensors").read_bytes()))
    with mm.open(DATA / facts["files"][0]) as store:
        assert set(store) == set(expected) and list(store) == facts.get("order", list(store))
        for name, entry in expected.items():
            array = np.asarray(store[name])
            assert (list(array.shape), array.tobytes()) == (entry["shape"], entry["data"])
            kinds = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "BOOL": "bool"}
            letters = entry["dtype"].rstrip("0123456789")
            assert array.dtype.name == entry["dtype"].replace(letters, kinds[letters])


def test_a_module_has_roles_multipliers_and_its_graph(tmp_path):
    for path in (MODULE, mm.transfer(MODULE, tmp_path / "x.mms")):
        with mm.open(path) as store:
            assert store["arg:bn1_gamma"].role == "param"
            assert store["aux:bn1_moving_var"].role == "aux"
            assert {name: dict(t.attrs) for name, t in store.items() if t.attrs} == {
                "arg:conv1_weight": {"lr_mult": 0.5, "wd_mult": 2.0},
                "arg:fc1_bias": {"lr_mult": 2.0, "wd_mult": 0.0},
            }
            graph = json.loads((DATA / "module_convbn-symbol.json").read_text())
            assert store.attrs["symbol"] == graph


def test_the_symbol_may_be_missing_old_or_damaged(tmp_path):
    path, symbol = shutil.copy(MODULE, tmp_path / "a-1-0000.params"), tmp_path / "a-1-symbol.json"
    assert not mm.open(path).attrs
    old = {"op": "null", "name": "fc1_bias", "attr": {"lr_mult": "3"}}
    symbol.write_text(json.dumps({"nodes": [old]}))
    assert mm.open(path)["arg:fc1_bias"].attrs == {"lr_mult": 3.0}
    for text in ('{"nodes": [', "[]", '{"nodes": [1]}'):
        symbol.write_text(text)
        with pytest.warns(RuntimeWarning, match=r"a-1-symbol\.json is not a symbol"):
            assert len(mm.load(path)) == 8


def test_arrays_without_names_are_a_list_and_a_missing_one_is_none():
    missing = struct.pack("<Iii", 0xF993FAC9, 0, 0)
    gap, array = mm.load(params(missing, record([2], np.int16([1, -2]), code=8)))
    assert gap is None and array.dtype == np.int16 and array.tolist() == [1, -2]


def test_states_keep_their_indices_tuples_and_optimizer():
    assert mm.load(DATA / "custom_aux-0001.states") == dict.fromkeys(range(4))
    states = mm.load(DATA / "gluon_convbn.states")
    assert list(states) == [0, 1, 4, 5, 6, 7] and type(states[0]) is tuple
    with mm.open(DATA / "gluon_convbn.states") as store:
        optimizer, facts = store.attrs["optimizer"], facts_of("gluon_convbn_states")["optimizer"]
        assert (optimizer["class"], optimizer["num_update"]) == (facts["cls"], facts["num_update"])
        assert optimizer.keys() == {"class", *facts["attributes"]}
        assert store["0/1"].role == "optimizer"


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("count", [1, 3000])
def test_the_states_of_plain_sgd_are_recognised(count, protocol):
    states = dict.fromkeys(range(count))
    assert mm.load(io.BytesIO(pickle.dumps(states, protocol))) == states


def states_of(data, name=b"ndarray.ndarray\nNDArray"):
    handle = b"cbuiltins\nbytearray\nB" + struct.pack("<I", len(data)) + data + b"\x85R"
    return b"\x80\3}q\0K\0cmxnet." + name + b"\nN\x85R}X\6\0\0\0handle" + handle + b"sbs."


@pytest.mark.parametrize("kind", ["params", "states"])
def test_arrays_are_mapped_and_not_copied(tmp_path, kind):
    one, path = record([2000], np.full(2000, 7, "uint8"), code=3), tmp_path / "x"
    path.write_bytes(states_of(one) if kind == "states" else params(one).getvalue())
    array = np.asarray(mm.open(path)["0"])
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().index(b"\7" * 2000))
        file.write(b"\1")
    assert array[:2].tolist() == [1, 7]


def test_states_with_an_unknown_class_or_a_short_record_are_refused():
    one = record([2000], np.zeros(2000, "uint8"), code=3)
    with pytest.raises(mm.UnsupportedError, match=r"'mxnet\.optimizer\.Mine'.*dump_optimizer"):
        mm.load(io.BytesIO(states_of(one, b"optimizer\nMine")))
    with pytest.raises(mm.CorruptError, match="cut short"):
        mm.load(io.BytesIO(states_of(one[:-1])))


@pytest.mark.parametrize("storage", ["row_sparse", "csr"])
def test_any_range_of_a_sparse_array_is_decoded(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_PIECE", 7)
    chance = np.random.default_rng(0)
    dense = chance.random((9, 5), "float32") * (chance.random((9, 5)) < 0.4)
    dense[[0, 4, 8]] = 0
    rows, columns = dense.nonzero()
    parts = dense[rows, columns], np.searchsorted(rows, range(10)), columns
    parts = parts if storage == "csr" else (dense[np.unique(rows)], np.unique(rows))
    (tmp_path / "x").write_bytes(params(record(dense.shape, *parts)).getvalue())
    np.testing.assert_array_equal(mm.load(tmp_path / "x")[0], dense, strict=True)
    tensor = mm.open(tmp_path / "x")["0"]
    assert tensor.attrs == {"stype": storage}
    for start, stop in np.sort(chance.integers(0, dense.nbytes + 1, (50, 2))).tolist():
        tensor._view.buffer.read_into(out := bytearray(b"\1" * (stop - start)), start)
        assert out == dense.tobytes()[start:stop]


def test_a_huge_sparse_array_is_listed_without_being_decoded(tmp_path):
    one = record([2**40, 2], np.float32([[1, 2]]), [5])
    (tmp_path / "x").write_bytes(params(one).getvalue())
    assert mm.open(tmp_path / "x")["0"].shape == (2**40, 2)


def test_a_sparse_array_that_no_machine_holds_is_named_when_loaded():
    file = params(record([2**57, 2], np.float32([[1, 2]]), [5]), ONE, names=[b"big", b"small"])
    with pytest.raises(mm.Error, match=r"'big', takes 1,152,.*`select`") as raised:
        mm.load(file)
    assert isinstance(raised.value, MemoryError)
    assert mm.load(io.BytesIO(file.getvalue()), select="small")["small"].tolist() == [1]


def test_a_sparse_array_saved_while_mxnet_was_still_computing_it():
    """Its record counts no values, and has them."""
    array, _ = mm.load(DATA / "unawaited_csr.params")
    assert array.tolist() == [[0, 1, 0], [0, 0, 0], [2, 0, 3]]
    rows = record([3], TWO, [0, 2]).replace(shape(2), shape(0), 1)
    assert mm.load(params(rows))[0].tolist() == [1, 0, 2]


ONE, TWO = record([1], np.float32([1])), np.float32([1, 2])
INCONSISTENT = {
    "names": (params(ONE, ONE, names=[b"a"]), "2 arrays and 1 names"),
    "same name": (params(ONE, ONE, names=[b"a", b"a"]), "same name"),
    "text": (params(ONE, names=[b"\xff"]), "not UTF-8"),
    "rank": (params(record([1] * 33, TWO[:1])), "33 axes"),
    "negative": (params(record([-2], TWO)), "negative"),
    "long": (params(record([2**40], TWO)), "cut short"),
    "parts": (params(record([3, 2], TWO, [0, 1])), "does not fit"),
    "row": (params(record([3], TWO, [0, 3])), "out of range"),
    "negative row": (params(record([3], TWO, [-1, 0])), "out of range"),
    "row order": (params(record([3], TWO, [1, 1])), "out of order"),
    "column": (params(record([1, 2], TWO, [0, 2], [0, 2])), "out of range"),
    "starts": (params(record([2, 2], TWO, [0, 3, 2], [0, 1])), "out of order"),
}


@pytest.mark.parametrize("case", INCONSISTENT)
def test_an_inconsistent_file_is_refused(case, tmp_path):
    stream, message = INCONSISTENT[case]
    (tmp_path / "x.params").write_bytes(stream.getvalue())
    with pytest.raises(mm.FormatError, match=rf"x\.params: .*{message}"):
        mm.load(tmp_path / "x.params")


@pytest.mark.parametrize("name", ["sparse.params", "legacy_v0_9.params", "gluon_convbn.states"])
def test_a_file_that_is_cut_short_is_refused(name):
    data = (DATA / name).read_bytes()
    for size in range(1, len(data), 7):
        with pytest.raises(mm.FormatError):
            mm.load(io.BytesIO(data[:size]))


@pytest.mark.parametrize("name", ["np_shape.params", "legacy_v0_9.params", "gluon_convbn.states"])
def test_random_damage_gives_only_mmstore_errors(name):
    assert_refused_or_read((DATA / name).read_bytes())


@pytest.mark.parametrize("name", ["dtypes", "gluon_convbn", "list_unnamed", "fused_lstm-0001"])
def test_writing_gives_the_very_bytes_that_mxnet_wrote(name, tmp_path):
    mm.save(mm.load(DATA / f"{name}.params"), tmp_path / "x.params")
    assert (tmp_path / "x.params").read_bytes() == (DATA / f"{name}.params").read_bytes()


def test_a_scalar_takes_the_newer_records(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"only under `mx\.np_shape\(\)`"):
        mm.transfer(DATA / "np_shape.params", tmp_path / "x.params")
    assert (tmp_path / "x.params").read_bytes() == (DATA / "np_shape.params").read_bytes()


def test_any_layout_is_written_row_major_and_cast(tmp_path):
    array = np.arange(60, dtype="float32").reshape(3, 20)
    value = {"t": array.copy().T, "big": array.astype(">f8"), "b": mm.repack(array, "aB16b")}
    mm.save(value, tmp_path / "x.params", dtype="float16")
    for name, loaded in mm.load(tmp_path / "x.params").items():
        np.testing.assert_array_equal(loaded, np.asarray(value[name]).astype("f2"), strict=True)


def test_what_is_lost_is_said_once(tmp_path):
    tied = np.ones(2)
    value = {"n": {"a": tied, "b": tied}, "short": np.int16([-5])}
    value["byte"] = np.array([0.375]).astype(ml_dtypes.float8_e4m3fn)
    with pytest.raises(mm.UnsupportedError, match="would lose 'step', 'run'"):
        mm.save({**value, "step": 0, "run": {"rate": [0.1]}}, tmp_path / "x.params")
    assert not list(tmp_path.iterdir())
    mm.save(value, tmp_path / "x.mms", attrs={"note": 1})
    with pytest.warns(RuntimeWarning) as caught:
        mm.transfer(tmp_path / "x.mms", tmp_path / "x.params")
    (message,) = [str(warning.message) for warning in caught]
    for part in ("nesting", "ties of 'n/b'", "dtypes of 'short', 'byte'", "attributes 'note'"):
        assert part in message
    loaded = {name: array.tolist() for name, array in mm.load(tmp_path / "x.params").items()}
    assert loaded == {"n/a": [1, 1], "n/b": [1, 1], "short": [-5], "byte": [0.375]}


ONES = np.ones(2)
CHANGED = {
    "empty": ({}, "an empty dict, which loads as a list", list),
    "tuple": ((ONES,), "a tuple, which loads as a list", list),
    "named": (collections.namedtuple("Pair", "a")(ONES), "a namedtuple, which", list),
    "counter": (collections.Counter(a=ONES), "a counter, which loads as a dict", dict),
    "state dict": (lambda: torch.nn.Linear(1, 1).state_dict(), "`_metadata`", dict),
    "module": (lambda: torch.nn.Linear(1, 1), "`_metadata`.*outside its state dict", dict),
}


@pytest.mark.parametrize("case", CHANGED)
def test_a_container_that_does_not_come_back_as_it_was_is_said(case, tmp_path):
    value, message, kind = CHANGED[case]
    value = value() if callable(value) else value
    with pytest.warns(RuntimeWarning, match=message):
        mm.save(value, tmp_path / "x.params")
    assert type(mm.load(tmp_path / "x.params")) is kind


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [[], [ONES], {"a": ONES}, collections.OrderedDict(a=ONES)])
def test_a_list_or_a_dict_of_arrays_loses_nothing(value, tmp_path):
    mm.save(value, tmp_path / "x.params")
    np.testing.assert_equal(mm.load(tmp_path / "x.params"), value)


def test_a_name_that_could_not_be_read_back_is_refused(tmp_path):
    mm.save({(name := "é" * 2**19): ONES}, tmp_path / "x.params")
    with pytest.raises(mm.UnsupportedError, match="past the limit"):
        mm.save({f"{name}x": ONES}, tmp_path / "x.params")
    assert list(mm.load(tmp_path / "x.params")) == [name]


@pytest.mark.parametrize("dtype", ["complex64", "uint64"])
def test_a_dtype_that_would_lose_values_is_refused_and_the_old_file_kept(dtype, tmp_path):
    path = pathlib.Path(shutil.copy(MODULE, tmp_path / "x.params"))
    with pytest.raises(mm.UnsupportedError, match=f"'z' is {dtype}"):
        mm.save({"a": np.ones(1), "z": np.ones(1, dtype)}, path)
    assert path.read_bytes() == MODULE.read_bytes()
