"""Files that one system writes are the same on every other, and go on there.

    python -m tests.system.travel FOLDER NAME

Each call writes `FOLDER/NAME` unless it exists, and checks every folder in `FOLDER` against it.
"""

import datetime
import os
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import mmstore as mm

NUMBERS = np.arange(40 * 48).reshape(40, 48) * 7 % 251
EXPORTS = ["flat.safetensors", "flat.npz", "flat.params"]
BLOCKED = "AB16a16b"


def tensors():
    dtypes = ["int8", "uint16", "int32", "int64", "float16", "float32", "float64", "complex64"]
    found = {dtype: NUMBERS.astype(dtype) for dtype in dtypes}
    return found | {"bfloat16": NUMBERS.astype(ml_dtypes.bfloat16), "größe": NUMBERS > 99}


def state(step):
    weights = np.sin(np.arange(20_000)).round(3).astype("float32")
    weights[:step] = step
    when = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    return {"net": tensors(), "weights": weights, "step": step, "note": "two\nlines", "when": when}


def flat():
    return {name: NUMBERS.astype(name) for name in ("int32", "int64", "float32")}


def write(folder):
    (folder / "bases").mkdir(parents=True)
    mm.save(state(1), folder / "bases" / "saved.mms")
    mm.save(state(2), folder / "delta.mms", base=folder / "bases" / "saved.mms")
    for name in EXPORTS:
        mm.save(flat(), folder / name)
    with mm.open(folder / "store.mms", "x") as store:
        store.update(tensors())
        store.snapshot("first")
        with store.transaction():
            store["blocked"] = mm.repack(NUMBERS.astype("float32"), layout=BLOCKED)
            store.append("int32", NUMBERS.astype("int32"))
            del store["int8"]
        store["int64"][0] = -1
        store.attrs["note"] = "changed"


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for name in expected:
            assert_same(found[name], expected[name])
    elif isinstance(expected, np.ndarray):
        found = np.asarray(found)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    else:
        assert found == expected


def check(folder):
    assert_same(mm.load(folder / "bases" / "saved.mms"), state(1))
    assert_same(mm.load(folder / "delta.mms"), state(2))
    for name in EXPORTS:
        assert_same(dict(sorted(mm.load(folder / name).items())), dict(sorted(flat().items())))
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, "copy.mms")).write_bytes((folder / "store.mms").read_bytes())
        with mm.open(copy, "r+") as store:
            assert store.verify().ok and store.attrs["note"] == "changed" and "int8" not in store
            assert store["blocked"].desc == mm.Desc(NUMBERS.shape, "float32", BLOCKED)
            assert_same(store["blocked"], NUMBERS.astype("float32"))
            assert_same(store["int32"], np.concatenate([NUMBERS, NUMBERS]).astype("int32"))
            assert store["int64"][:2, 1].tolist() == [-1, NUMBERS[1, 1]]
            store.rollback("first")
        assert_same(mm.load(copy), tensors())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def visit(top, name):
    """Return the names of the systems whose files have been checked."""
    if not (own := Path(top, name)).exists():
        write(own)
    ours = contents(own)
    for other in (names := sorted(os.listdir(top))):
        check(Path(top, other))
        theirs = contents(Path(top, other))
        unlike = [str(path) for path in {*ours, *theirs} if ours.get(path) != theirs.get(path)]
        assert not unlike, f"{name} and {other} wrote other bytes in {unlike}"
    return names


if __name__ == "__main__":
    print(f"{sys.argv[2]} has read the files of", ", ".join(visit(*sys.argv[1:])))
