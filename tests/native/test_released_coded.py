"""Coded files open whole, in this release and by the reader in the specification."""

import hashlib
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import mmstore as mm
from tests.native.fuzzing import CODED, chain
from tests.state.support import assert_same
from tests.test_docs import ROOT

FOLDER = ROOT / "tests" / "data" / "coded-1"
BFLOAT16 = ml_dtypes.bfloat16
WIDTHS = (1, 2, 4, 8)


def random(seed, count, dtype="uint8"):
    """Return bits that do not depend on the release of NumPy."""
    data = hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).copy()


def weights(seed, count, dtype):
    return (random(seed, count, "int32") / 2**31).astype(dtype)


def stepped(array, where, steps):
    """Return a copy in which some elements' bits, as integers, have changed."""
    new = array.copy()
    new.reshape(-1).view(f"i{new.itemsize}")[where] += steps
    return new


def compressed():
    table = np.arange(600, dtype="int32").reshape(20, 30)
    small = random("small", 2001) % 16 - 8
    outliers = random("outliers", 3001) % 4 + 100
    outliers[::97] = 7
    return {
        "noise": random("noise", 200),
        "outliers": outliers,
        "zeros": np.zeros(700, "float32"),
        **{name: weights(name, 900, name) for name in ("float16", "float32", "float64")},
        "bfloat16": weights("bfloat16", 2001, BFLOAT16),
        **{f"u{n}": (random("u", 600) % 40).astype(f"u{n}") for n in (2, 4, 8)},
        **{f"i{n}": small.view("int8").astype(f"i{n}") for n in (2, 4, 8)},
        "odd": np.uint32([0x7FC00001, 0xFFA00000, 0x80000000, 0x7F800000] * 50).view("float32"),
        "table": table,
        "tied": table,
        "column": table[:, 2],
        "fortran": table.T.copy(order="F"),
        "tagged": np.arange(150, dtype="int16").reshape(15, 10),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
    }


def base():
    return {
        **{f"{how}{n}": random(how, 600, f"u{n}") for how in ("dense", "sparse") for n in WIDTHS},
        "same": weights("same", 300, "float32"),
        "inner.renamed": weights("renamed", 300, "float32"),
        "narrowed": weights("narrowed", 600, "float32"),
        "widened": weights("widened", 300, "float16"),
        "turned": weights("turned", 300, "float32").reshape(15, 20),
        "tagged": weights("tagged", 150, "float32").reshape(15, 10),  # which its blocks pad
        "removed": random("removed", 10),
    }


def first():
    old, steps = base(), random("steps", 600).view("int8") % 5 - 2 | 1
    return {
        **{f"dense{n}": stepped(old[f"dense{n}"], ..., steps) for n in WIDTHS},
        **{f"sparse{n}": stepped(old[f"sparse{n}"], [0, 255, 511, 599], -3) for n in WIDTHS},
        "same": old["same"],
        "tied": old["same"],
        "part": old["same"][10:20],
        "outer.inner.renamed": stepped(old["inner.renamed"], 5, 1),
        "narrowed": stepped(old["narrowed"].astype(BFLOAT16), 77, 1),
        "widened": old["widened"].astype("float32"),
        "turned": np.asfortranarray(stepped(old["turned"], 21, 9)),
        "tagged": stepped(old["tagged"], 13, -1),
        "long": np.resize(np.arange(7, dtype="uint16"), 2**20 + 300),  # of three blocks
    }


def second():
    old = first()
    long = stepped(old["long"], [2**19, 2**19 + 999], 1)
    long[2**20 :] = 0
    return old | {"long": long, "sparse2": stepped(old["sparse2"], 1, 1)}


def few():
    return {"same": stepped(base()["same"], 1, 1)}


# The values of each file, and those of its base.
SAMPLES = {
    "compressed.mms": (compressed, dict),
    "first.mms": (first, base),
    "second.mms": (second, first),
    "of-memory.mms": (few, base),
    "of-snapshot.mms": (few, base),
}


def write_samples(folder):
    """Write what `FOLDER` has, as this release would."""
    safetensors.numpy.save_file(base(), folder / "base.safetensors")
    options = {"layouts": {"tagged": "BA2b4a"}, "attrs": {"note": ("a", 1)}}
    mm.save(compressed(), folder / "compressed.mms", compress=True, **options)
    mm.save(first(), folder / "first.mms", base=folder / "base.safetensors", **options)
    mm.save(second(), folder / "second.mms", base=folder / "first.mms")
    mm.save(few(), folder / "of-memory.mms", base=base())
    mm.save({"same": base()["same"]}, folder / "store.mms")
    with mm.open(folder / "store.mms", "r+") as store:
        store.snapshot("then")
        del store["same"]
    with mm.open(folder / "store.mms", at="then") as store:
        mm.save(few(), folder / "of-snapshot.mms", base=store)


@pytest.fixture(scope="module", params=["released", "today"])
def folder(request, tmp_path_factory):
    if request.param == "released":
        return FOLDER
    write_samples(made := tmp_path_factory.mktemp("coded"))
    return made


@pytest.fixture
def specification():
    # Its own globals, and not the copy that `runpy` gives, so that a test can replace a function.
    exec((ROOT / "docs/examples/reader.py").read_text("utf-8"), namespace := {})
    return namespace


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_has_its_values(folder, name, specification):
    new, old = (make() for make in SAMPLES[name])
    given = old if name == "of-memory.mms" else None
    assert_same(mm.load(folder / name, base=given), new)
    assert_same(specification["read_tensors"]((folder / name).read_bytes(), base=old), new)
    with mm.open(folder / name, base=given) as store:
        report = store.verify()
    assert not (report.damaged or report.unsealed or report.unreadable)


@pytest.mark.parametrize("name", SAMPLES)
def test_both_roots_require_the_feature_that_older_releases_lack(folder, name):
    data = (folder / name).read_bytes()
    assert data[12:16] == data[4096 + 12 : 4096 + 16] == CODED.to_bytes(4, "little")


def test_ties_layouts_and_attributes(folder):
    loaded = mm.load(folder / "second.mms")
    assert loaded["tied"] is loaded["same"] and np.shares_memory(loaded["part"], loaded["same"])
    for name in ("compressed.mms", "first.mms"):
        with mm.open(folder / name) as store:
            assert store.attrs == {"note": ("a", 1)} and store["tagged"].desc.layout == "BA2b4a"


def test_the_released_samples_have_every_feature(specification):
    kinds, methods = set(), set()
    decode_block, read_stream = specification["decode_block"], specification["read_stream"]

    def note_block(stored, old):
        kinds.add((kind := stored[0], 0 if kind < 2 else stored[9 if kind in (4, 5) else 1]))
        return decode_block(stored, old)

    def note_stream(block):
        methods.add(block.getvalue()[block.tell()])
        return read_stream(block)

    specification.update(decode_block=note_block, read_stream=note_stream)
    for name, (_, old) in SAMPLES.items():
        specification["read_tensors"]((FOLDER / name).read_bytes(), base=old())
    every = {(kind, width) for kind in range(2, 7) for width in WIDTHS} - {(3, 1), (6, 1)}
    assert (kinds, methods) == (every | {(0, 0), (1, 0)}, {0, 1, 2, 3})
    (record,) = chain((FOLDER / "first.mms").read_bytes())
    sources = {c.get("source", c.get("tensor")) for c in record["coded"].values()}
    assert sources == {None, *base()} - {"removed"}


def test_the_released_chain_can_be_moved_and_continued(tmp_path):
    shutil.copytree(FOLDER, tmp_path / "moved")
    mm.save(first(), tmp_path / "third.mms", base=tmp_path / "moved" / "second.mms")
    assert_same(mm.load(tmp_path / "third.mms"), first())
