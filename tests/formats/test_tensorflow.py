"""TensorFlow checkpoints: those that TensorFlow wrote, crafted ones, and our own."""

import errno
import itertools
import json
import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import mmstore as mm
from mmstore.formats.tensorflow import reader
from mmstore.layout.dtypes import DTYPES
from mmstore.system.file import Directory, File
from tests.formats import wire
from tests.formats.optional import PRIVATE, symlink
from tests.formats.wire import Bundle, exactly, message
from tests.native.disk import Disk
from tests.native.helpers import flip, noise, report, run_python

FIXTURES = wire.DATA / "tensorflow"
CASES = sorted(path.name.split(".")[0] for path in FIXTURES.glob("*.expected.json"))
GRAPH, VALUE, SHARD = (
    "_CHECKPOINTABLE_OBJECT_GRAPH",
    "/.ATTRIBUTES/VARIABLE_VALUE",
    "data-00000-of-00001",
)
GRID = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
BOXES = [((0, 2), (0, 4), (0, 3)), ((2, 3), (0, 4), (1, 2)), ((2, 3), (0, 4), (0, 1))]
WORDS = np.array([[b"", b"a\0"], [b"\xff" * 200, b"b"]], object)


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "ckpt"


def save(value, prefix, **options):
    mm.save(value, prefix, format="tensorflow", **options)


def facts(case):
    return json.loads((FIXTURES / f"{case}.expected.json").read_text())


def labels(path):
    with mm.open(path) as store:
        return {name: (tensor.role, dict(tensor.attrs)) for name, tensor in store.items()}


def assert_is_case(path, case):
    loaded = mm.load(path)
    for name, strings in facts(case)["strings_hex"].items():
        assert [s.hex() for s in np.array(loaded.pop(name), object).flat] == strings
    if "complex128" in loaded:
        loaded["complex128"] = loaded["complex128"][..., None].view(np.float64)
    expected = wire.expected_tensors(FIXTURES / f"{case}.expected.safetensors")
    assert {name: exactly(array) for name, array in loaded.items()} == expected
    assert report(path) == ([], [])


@pytest.mark.parametrize("case", CASES)
def test_what_tensorflow_wrote_reads_and_survives_every_copy(case, prefix, path):
    source = FIXTURES / facts(case)["prefix"]
    assert_is_case(source, case)
    mm.transfer(source, path)
    for step in (lambda: mm.open(source), lambda: mm.open(path), lambda: mm.load(source)):
        save(step(), prefix)
        assert_is_case(prefix, case)
        assert labels(prefix) == labels(source)


def test_string_tensors_keep_their_shapes():
    loaded = mm.load(FIXTURES / "dtypes", select="string*")
    assert loaded["string_scalar"] == b"one" and loaded["string"][0] == [b"", b"abc"]


def test_roles_and_slots_come_from_the_object_graph():
    found = labels(FIXTURES / "object_graph")
    kernel = f"model/tied{VALUE}"
    assert found[kernel] == ("param", {"name": "hidden/kernel"})
    assert found[f"model/tied/.OPTIMIZER_SLOT/optimizer/v{VALUE}"] == (
        "optimizer",
        {"name": "hidden/kernel/Adam_1", "slot": "v", "slot_of": kernel},
    )
    assert found[f"optimizer/beta1_power{VALUE}"][0] == "optimizer"
    assert found[f"step{VALUE}"][0] == "aux"


def test_keras_weights_that_are_keyed_under_the_optimizer_are_parameters():
    for role, attrs in labels(FIXTURES / "keras_model").values():
        name = attrs["name"]
        assert role == ("optimizer" if "adam" in name else "aux" if "moving" in name else "param")


def test_roles_and_slots_come_from_names_without_a_graph():
    found = labels(FIXTURES / "saver_names")
    assert found["fc/kernel/Adam_1"] == ("optimizer", {"slot": "Adam_1", "slot_of": "fc/kernel"})
    roles = [found[name][0] for name in ("fc/kernel", "beta2_power", "global_step")]
    assert roles == ["param", "optimizer", "aux"]


@pytest.mark.parametrize("name", ["", "checkpoint", "ckpt-1", "ckpt-1.index", f"ckpt-1.{SHARD}"])
def test_each_name_for_a_checkpoint(name, monkeypatch):
    assert_is_case(FIXTURES / "object_graph" / name, "object_graph")
    monkeypatch.chdir(FIXTURES / "object_graph")
    assert_is_case(name or ".", "object_graph")


@pytest.mark.parametrize(
    "named", ["/old/place/caf\\303\\251", "C:\\\\runs\\\\café", "café", "../other/café"]
)
def test_a_state_file_is_followed_only_within_its_directory(tmp_path, named):
    for number, name in enumerate(["run/a", "run/café", "run/z", "other/café"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save({"n": np.array(number)}, tmp_path / name)
    (tmp_path / "run/checkpoint").write_text(f'model_checkpoint_path: "{named}"\r\n', "utf-8")
    assert mm.load(tmp_path / "run")["n"] == 1
    (tmp_path / "run/café.index").unlink()
    with pytest.raises(mm.FormatError, match="not in that directory"):
        mm.load(tmp_path / "run")


def test_a_directory_with_no_state_file(tmp_path):
    save({"w": GRID}, tmp_path / "a")
    assert list(mm.load(tmp_path)) == ["w"]
    save({"w": GRID}, tmp_path / "b")
    with pytest.raises(mm.FormatError, match="'a', 'b'"):
        mm.load(tmp_path)


def test_a_saved_model_whose_files_are_links_to_blobs(tmp_path):
    (tmp_path / "variables").mkdir()
    (tmp_path / "saved_model.pb").write_bytes(
        message((1, 1), (2, message((1, message((2, "ops"))))))
    )
    for number, suffix in enumerate(["index", SHARD]):
        blob = shutil.copy(FIXTURES / f"keras_model.{suffix}", tmp_path / f"blob{number}")
        symlink(tmp_path / f"variables/variables.{suffix}", blob)
    for name in ("", "saved_model.pb", "variables", "variables/variables.index"):
        assert_is_case(tmp_path / name, "keras_model")


def test_files_that_are_missing_or_renamed(prefix, tmp_path):
    save({"w": GRID}, prefix)
    (tmp_path / "ckpt.index").rename(tmp_path / "renamed")
    with pytest.raises(mm.FormatError, match=r"Put ckpt\.index beside it"):
        mm.open(f"{prefix}.{SHARD}")
    with pytest.raises(mm.FormatError, match=r"Call it PREFIX\.index"):
        mm.open(tmp_path / "renamed")
    (tmp_path / "renamed").rename(tmp_path / "other.index")
    with pytest.raises(mm.FormatError, match=f"other.{SHARD} is missing"):
        mm.open(tmp_path / "other")


def test_the_format_before_bundles_is_refused_by_name():
    with pytest.raises(mm.FormatError, match="TensorFlow V1 checkpoint"):
        mm.open(FIXTURES / "saver_table_v1")


def test_tensors_and_slices_in_one_run_are_the_bytes_of_the_file(prefix):
    rows = [((0, 2), (0, 4), (0, 3)), ((2, 3), (0, 4), (0, 3))]
    Bundle().add(b"whole", GRID).sliced(b"rows", GRID, rows).write(prefix)
    with mm.open(prefix) as store, open(f"{prefix}.{SHARD}", "r+b") as file:
        arrays = [np.asarray(tensor) for tensor in store.values()]
        file.seek(0)
        file.write((-GRID).tobytes() * 2)
        file.flush()
        assert [exactly(array) for array in arrays] == [exactly(-GRID)] * 2


def test_private_writes_reach_neither_the_file_nor_the_checksums(prefix):
    Bundle().add(b"whole", GRID).sliced(b"sliced", GRID, BOXES).write(prefix)
    with mm.open(prefix, "c") as store:
        for tensor in store.values():
            tensor[0] = -1
        assert store.verify().ok and all((a[0] == -1).all() for a in mm.load(store).values())
    assert all(np.array_equal(array, GRID) for array in mm.load(prefix).values())


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_either_byte_order_and_a_compressed_index(prefix, order, compress):
    bundle, arrays = Bundle(order), {"words": WORDS, "words/sliced": WORDS}
    bundle.add(b"words", WORDS).sliced(b"words/sliced", WORDS, [((0, 2), (n, 1)) for n in (0, 1)])
    for dtype in wire.CODES:
        arrays[dtype] = arrays[f"{dtype}/sliced"] = array = GRID.astype(dtype)
        bundle.add(dtype.encode(), array).sliced(f"{dtype}/sliced".encode(), array, BOXES)
    loaded = mm.load(f"{bundle.write(prefix, compress)}.index")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        if array.dtype == object:
            assert loaded[name] == array.tolist()
        else:
            assert exactly(loaded[name]) == exactly(array)


def test_any_range_of_a_sliced_tensor_can_be_streamed(prefix):
    Bundle().sliced(b"w", GRID, BOXES).write(prefix)
    memory = reader.read_bundle(f"{prefix}.index", "r").items["w"].view.buffer
    for start, stop in itertools.combinations([*range(0, 240, 13), 48, 96, 240], 2):
        out = np.zeros(abs(stop - start), np.uint8)
        memory.read_into(out, min(start, stop))
        assert out.tobytes() == GRID.tobytes()[min(start, stop) : max(start, stop)]


def test_large_numbers_in_slice_keys():
    key = reader.slice_key(b"\xff\0", [(8250, 2**20), (63, 2**40)])
    assert key.hex(" ") == "00 ff 00 00 ff 00 01 01 02 e0 20 3a f0 10 00 00 bf fd 00 00 00 00 00"


def test_quantized_and_unknown_dtypes_spare_the_rest_and_are_written_back(prefix, path):
    summed = (3).to_bytes(8, "little") + b"abc"
    mark = wire.crc(summed).to_bytes(4, "little")
    bundle = Bundle().raw(b"iterator", 21, (), b"\3abc" + mark, summed + mark).add(b"w", GRID)
    bundle.raw(b"q", 11, (2,), b"\xff\1").raw(b"new", 77, (5, 1), b"xy").write(prefix)
    for _ in range(2):
        assert {name: attrs for name, (_, attrs) in labels(prefix).items()} == {
            "iterator": {"tensorflow_dtype": "variant", "tensorflow_shape": ()},
            "new": {"tensorflow_dtype": 77, "tensorflow_shape": (5, 1)},
            "q": {"tensorflow_dtype": "qint8"},
            "w": {},
        }
        loaded = mm.load(prefix)
        assert loaded["q"].tolist() == [-1, 1] and loaded["new"].tobytes() == b"xy"
        mm.transfer(prefix, path)
        save(mm.open(path), prefix)
    with mm.open(path, "r+") as store:
        store["iterator"][1] = 0
        with pytest.raises(mm.UnsupportedError, match="'iterator' are not what"):
            save(store, prefix)
    assert report(prefix) == ([], [])


def test_strings_past_the_limit_stay_as_bytes_and_are_written_back(prefix, monkeypatch):
    Bundle().add(b"words", WORDS).add(b"none", np.empty((2**40, 0), object)).write(prefix)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "MAX_STRINGS", 100)
        with mm.open(prefix) as store:
            assert store["words"].attrs["tensorflow_shape"] == (2, 2)
            save(store, prefix)
    loaded = mm.load(prefix)
    assert loaded["words"] == WORDS.tolist() and loaded["none"].size == 4


@pytest.mark.parametrize("name", ["whole", "sliced", "words"])
def test_damage_is_named_and_spares_the_other_tensors(prefix, name):
    parts = {"whole": noise(1, 2**20), "sliced": noise(2, 5, 4, 3), "words": noise(3, 50)}
    bundle = Bundle().add(b"whole", parts["whole"]).sliced(b"sliced", parts["sliced"], BOXES)
    bundle.add(b"words", np.array(parts["words"].tobytes(), object)).write(prefix)
    needle = parts[name][2:, :, :1] if name == "sliced" else parts[name]
    flip(f"{prefix}.{SHARD}", needle, needle.size - 1)
    assert report(prefix) == ([name], [])
    with pytest.raises(mm.CorruptError, match=f"'{name}'"):
        mm.load(prefix)
    assert mm.load(prefix, select=parts.keys() - {name}).keys() == parts.keys() - {name}


def row(key, value):
    bundle = Bundle().add(b"w", GRID)
    bundle.rows[key] = value
    return bundle


def boxed(*rows):
    return Bundle().sliced(b"w", GRID[:, 0, 0], [(extent,) for extent in rows])


INCONSISTENT = {
    "overlap or leave a gap": boxed((0, 2), (3, 2)),
    "its slices overlap": boxed((0, 3), (1, 2)),
    "does not fit": boxed((0, 3), (3, 4)),
    "is not in the index": row(b"s", wire.entry(1, (2,), (7, message((1, b""))))),
    "overlaps another": row(b"x", wire.entry(1, (1,), (4, 8), (5, 4))),
    "where its shape takes": row(b"w", wire.entry(1, (2**40,), (5, 240))),
    "cut short": row(b"w", wire.entry(1, (2**40,), (5, 2**42))),
    "limit of 2**62": row(b"x", wire.entry(1, (2**62, 2**62, 0))),
    "limit of 32": row(b"w", wire.entry(1, (1,) * 33, (5, 4))),
    "shape is unknown": row(b"w", wire.entry(1, (-1,))),
    "no number 1": row(b"w", wire.entry(1, (), (3, 1), (5, 4))),
    "byte order 2": row(b"", message((1, 1), (2, 2))),
    "metadata is invalid": row(b"", message((1, 1), (28013, "[" * 100_000))),
    "not UTF-8": Bundle().add(b"\xff", GRID).add(b"\\xff", GRID),
    "object 9": Bundle().add(
        GRAPH.encode(), np.array(message((1, message((1, b"\x08\x09")))), object)
    ),
}


@pytest.mark.parametrize("cause", INCONSISTENT)
def test_inconsistent_bundles(prefix, cause):
    with pytest.raises(mm.FormatError, match=f"ckpt.*{re.escape(cause)}"):
        mm.open(INCONSISTENT[cause].write(prefix))


def test_a_later_version_is_refused(prefix):
    with pytest.raises(mm.UnsupportedError, match="version 2"):
        mm.open(row(b"", message((1, 1), (3, message((2, 2))))).write(prefix))


def test_a_small_index_cannot_unpack_past_the_limit(prefix, monkeypatch):
    index = prefix.with_suffix(".index")
    index.write_bytes(wire.table(wire.number(2**31) + b"\0a", compression=1))
    with pytest.raises(mm.FormatError, match="limit"):
        mm.open(index)
    monkeypatch.setattr("mmstore.formats.tensorflow.bundle.MAX_MANIFEST", 20_000)
    value = wire.entry(1, (0,))
    first = wire.block([(b"", message((1, 1))), (b"k" * 1000, value)])[:-8]
    rest = [wire.number(999) + bytes([1, len(value), n]) + value for n in range(108, 140)]
    index.write_bytes(wire.table(first + b"".join(rest) + bytes(4)))
    with pytest.raises(mm.FormatError, match="limit of 20,000"):
        mm.open(index)


@pytest.mark.parametrize("suffix", ["index", SHARD])
def test_each_truncation_and_flipped_bit(prefix, suffix):
    bundle = Bundle().add(b"w", GRID[0]).sliced(b"s", GRID.astype(np.uint8), BOXES)
    expected = repr(mm.load(bundle.add(b"t", WORDS[0]).write(prefix)))
    file = prefix.with_suffix(f".{suffix}")
    data, harmless = file.read_bytes(), 0
    for at in range(len(data)):
        file.write_bytes(data[:at])
        with pytest.raises(mm.FormatError, match="ckpt"):
            mm.open(prefix)
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            assert repr(mm.load(prefix)) == expected
            harmless += 1
        except mm.FormatError as error:
            assert "ckpt" in str(error)
    assert harmless <= (50 if suffix == "index" else 0)  # the footer's padding and the empty block


def fuzz(prefix, count):
    """Load mutants whose checksums are right, and return how many are accepted."""
    graph = mm.load(FIXTURES / "object_graph")[GRAPH]
    bundle = Bundle().add(b"w", GRID).sliced(b"s", GRID, BOXES).add(b"t", WORDS)
    bundle.raw(b"v", 21, (), bytes(5)).sliced(b"u", WORDS, [((n, 1), (0, 2)) for n in (0, 1)])
    accepted = 0

    def attempt():
        nonlocal accepted
        try:
            mm.open(prefix).verify()
            mm.load(prefix, verify=False)
            accepted += 1
        except (mm.FormatError, mm.UnsupportedError) as error:
            assert prefix in str(error)

    bundle.write(prefix)
    rng, rows = random.Random(0), sorted(bundle.rows.items())
    indexes = [wire.table(block) for block in wire.mutants(bundle.block(), count, 1)]
    indexes += [wire.table(b, 1) for b in wire.mutants(wire.snappy(bundle.block()), count, 2)]
    for seed in range(count):
        changed, at = list(rows), rng.randrange(len(rows))
        changed[at] = rows[at][0], next(wire.mutants(rows[at][1], 1, seed))
        indexes.append(wire.table(wire.block(changed)))
    for index in indexes:
        with open(f"{prefix}.index", "wb") as file:
            file.write(index)
        attempt()
    for mutant in wire.mutants(graph, count, 3):
        bundle = Bundle().add(f"model/tied{VALUE}".encode(), GRID)
        bundle.add(GRAPH.encode(), np.array(mutant, object)).write(prefix)
        attempt()
    return accepted


def test_fuzzed_bundles(prefix):
    code = """
        from tests.formats.optional import limit_memory
        from tests.formats.test_tensorflow import fuzz
        limit_memory()
        print(fuzz(sys.argv[1], 300))
        assert not {"tensorflow", "google.protobuf", "numba"} & sys.modules.keys()
    """
    assert 100 < int(run_python(code, prefix)) < 900


def test_every_dtype_round_trips_from_any_layout(prefix):
    arrays = {name: (GRID % 7 + 1).astype(dtype).T for name, dtype in DTYPES.items()}
    arrays |= {"big": GRID.astype(">f4"), "scalar": np.array(1.5), "empty": np.zeros((0, 3))}
    save({**arrays, "blocked": mm.repack(GRID, layout="aBc8b")}, prefix)
    expected = {**arrays, "big": GRID, "blocked": GRID}
    assert {n: exactly(a) for n, a in mm.load(prefix).items()} == {
        name: exactly(array) for name, array in expected.items()
    }


def test_structure_ties_and_attributes_round_trip(prefix):
    state = {"z": [GRID, GRID], 1: (2, "three", b"four"), "ragged": [[b"a"], []], "s": [b"five"]}
    save(state, prefix, attrs={"epoch": 3}, dtype="bfloat16")
    loaded = mm.load(prefix)
    assert list(loaded) == list(state) and mm.open(prefix).attrs == {"epoch": 3}
    assert all(loaded[key] == state[key] for key in (1, "ragged", "s"))
    assert exactly(loaded["z"][0]) == exactly(GRID.astype(ml_dtypes.bfloat16))
    assert np.shares_memory(*loaded["z"])


@pytest.mark.parametrize(
    "state", [{}, {"e": []}, GRID, {f"{n:04}": np.array(n) for n in range(2100)}]
)
def test_nothing_a_lone_tensor_and_many_blocks(prefix, state):
    save(state, f"{prefix}.index")
    assert repr(mm.load(prefix)) == repr(state)


@pytest.mark.parametrize("name", ["", "\0w"], ids=["empty", "zero_byte"])
def test_names_that_tensorflow_reserves(prefix, name):
    with pytest.raises(mm.UnsupportedError, match="Rename it"):
        save({name: GRID}, prefix)
    assert not os.listdir(prefix.parent)


def test_targets_that_would_not_read_back(prefix, tmp_path):
    with pytest.raises(IsADirectoryError):
        save({"w": GRID}, tmp_path)
    prefix.write_text("mine")
    with pytest.raises(mm.UnsupportedError, match="is a file"):
        save({"w": GRID}, prefix)
    symlink(tmp_path / "link.index", prefix)
    with pytest.raises(mm.UnsupportedError, match="symbolic link"):
        save({"w": GRID}, tmp_path / "link")
    assert prefix.read_text() == "mine"


def test_another_programs_index_is_not_replaced(tmp_path):
    (tmp_path / "vectors.index").write_bytes(b"IxF2 and so on")
    with pytest.raises(FileExistsError, match="not TensorFlow's"):
        save({"w": GRID}, tmp_path / "vectors")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"IxF2 and so on"]


@pytest.mark.parametrize(("mark", "end"), [("", "\r"), ("\ufeff", "\r\n")], ids=["mac", "notepad"])
def test_a_state_file_as_editors_save_it(tmp_path, mark, end):
    for name in ("old", "new"):
        save({name: GRID}, tmp_path / name)
    state = f'{mark}model_checkpoint_path: "new"{end}all_model_checkpoint_paths: "old"{end}'
    (tmp_path / "checkpoint").write_bytes(state.encode())
    assert list(mm.load(tmp_path)) == ["new"]


def test_replacing_removes_old_shards_and_keeps_permissions_and_open_views(prefix, tmp_path):
    for file in FIXTURES.glob("two_shards.[di]*"):
        os.chmod(shutil.copy(file, prefix.with_suffix(file.suffix)), 0o600)
    save({"w": GRID}, tmp_path / "ckpt-2")
    for _ in range(2):
        with mm.open(prefix) as old:
            save(old, prefix)
            assert old.verify().ok
        assert_is_case(prefix, "two_shards")
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.glob("*ckpt.*")}
        assert modes == {"ckpt.index": PRIVATE, f"ckpt.{SHARD}": PRIVATE}
    assert len(os.listdir(tmp_path)) == 4


def test_a_power_cut_at_any_point_leaves_the_old_bundle_or_the_new(tmp_path, monkeypatch):
    (tmp_path / "live").mkdir()
    moments, stages, rng = [], [], random.Random(0)
    with monkeypatch.context() as patch:
        disk = Disk(patch, moments.append)
        for number in (1, 2):
            save({"w": GRID * number}, tmp_path / "live/ckpt")
            moments.append(disk.moment())
            stages.append(moments[:])
            moments.clear()
        disk.close()
    names = ["ckpt.index", f"ckpt.{SHARD}", "ckpt.data-00000-of-00002"]

    def outcomes(moment):
        for _ in range(8):
            (folder := tmp_path / str(seed := rng.getrandbits(48))).mkdir()
            for name in names:
                if (data := moment.image(name, random.Random(seed))) is not None:
                    (folder / name).write_bytes(data)
            is_there = (folder / names[0]).exists()
            yield int(mm.load(folder / "ckpt")["w"].flat[1]) if is_there else 0

    for old, stage in enumerate(stages):
        assert {found for moment in stage for found in outcomes(moment)} == {old, old + 1}
        assert set(outcomes(stage[-1])) == {old + 1}


@pytest.mark.linux
def test_a_failure_at_any_point_leaves_a_bundle_and_the_next_save_no_litter(prefix, monkeypatch):
    def failing(real):
        def operation(*arguments):
            if next(verdicts, True):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        return operation

    seen = set()
    for fail_at in range(100):
        save({"w": GRID}, prefix, sync=False)
        assert sorted(os.listdir(prefix.parent)) == [f"ckpt.{SHARD}", "ckpt.index"]
        verdicts = iter([False] * fail_at)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda fd: None)
            for cls, names in {File: "write sync", Directory: "link rename remove"}.items():
                for name in names.split():
                    patch.setattr(cls, name, failing(getattr(cls, name)))
            try:
                save({"w": -GRID}, prefix)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC and "ckpt" in error.filename
        seen.add(int(mm.load(prefix)["w"].flat[1]))
    assert seen == {1, -1} and 10 < fail_at < 99


def test_a_file_system_without_hard_links(prefix, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(Directory, "link", link)
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for number in range(3):
        save({"n": np.array(number)}, prefix)
        assert mm.load(prefix)["n"] == number and len(os.listdir(prefix.parent)) == 2


def test_saves_and_loads_side_by_side_never_mix_two_bundles(prefix):
    def work(number):
        for step in range(15):
            save({"w": np.full(100 + number, step)}, prefix, sync=False)
            assert len(set(mm.load(prefix)["w"])) == 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert len(os.listdir(prefix.parent)) == 2
