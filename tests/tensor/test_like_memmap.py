"""Each expression gives on a tensor what it gives on an `np.memmap`, file included, or raises."""

import ast
import collections
import copy
import hashlib
import importlib
import json
import pickle
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import mmstore as mm
from tests.systems import LINUX_BACK_END
from tests.tensor.expressions import EXPRESSIONS

_rng = np.random.default_rng(0)
START = {
    "x": _rng.random((8, 6), "f4"),
    "s": _rng.random((5, 5)) + np.eye(5),
    "v": _rng.random(8),
    "k": np.array([0, 1, 2, 1, 0, 2, 2, 1]),
    "z": _rng.random(6) + 1j * _rng.random(6),
    "im": _rng.integers(0, 256, (6, 5, 3), "u1"),
}
PLAIN = _rng.random((8, 6), "f4")
BLOCK = 4  # along the last axis, which all but `v` and `k` do not fill
# The one that neither agrees nor raises: torch only warns that the array is read-only.
DEFEATS_READ_ONLY = "torch.from_numpy(np.asarray(x)).add_(1)"


@contextmanager
def memmaps(folder, arrays, files):
    for name, array in arrays.items():
        array.tofile(folder / name)
    yield {n: np.memmap(folder / n, a.dtype, "r+", shape=a.shape) for n, a in arrays.items()}
    files.update({name: (folder / name).read_bytes() for name in arrays})


@contextmanager
def raw(folder, arrays, files):
    for name, array in arrays.items():
        array.tofile(folder / name)
    yield {n: mm.map_tensor(folder / n, dtype=a.dtype, shape=a.shape) for n, a in arrays.items()}
    files.update({name: (folder / name).read_bytes() for name in arrays})


@contextmanager
def stored(folder, arrays, files):
    mm.save(arrays, path := folder / "store.mms", sync=False)
    with mm.open(path, "r+") as store:
        yield {name: store[name] for name in arrays}
    with mm.open(path) as store:
        assert store.verify().ok
    files.update({name: array.tobytes() for name, array in mm.load(path).items()})


@contextmanager
def blocked(folder, arrays, files):
    tensors, padded = {}, {}
    for name, array in arrays.items():
        padded[name] = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % BLOCK)])
        padded[name].tofile(folder / name)
        tag = ("A4a", "aB4b", "abC4c")[array.ndim - 1]
        tensors[name] = mm.map_tensor(folder / name, mm.Desc(array.shape, array.dtype, tag))
    yield tensors
    for name, array in arrays.items():
        whole = np.fromfile(folder / name, array.dtype).reshape(padded[name].shape)
        values, padding = np.split(whole, [array.shape[-1]], -1)
        assert not padding.any()
        files[name] = values.tobytes()


def libraries():
    names = {"np": np, "collections": collections, "copy": copy, "hashlib": hashlib}
    names |= {"json": json, "pickle": pickle}
    for name in ("dask", "scipy", "sklearn", "torch"):
        names[name] = importlib.import_module(name)
    names["pd"], names["da"] = map(importlib.import_module, ("pandas", "dask.array"))
    names["default_collate"] = names["torch"].utils.data.default_collate
    return names


def frozen(value):
    """Return a result as plain values, which are equal only if types, shapes and bits are."""
    if isinstance(value, list | tuple):
        return [frozen(item) for item in value]
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if not hasattr(value, "__array__"):
        return value
    is_array = isinstance(value, mm.Tensor | np.ndarray)
    kind = "numpy" if is_array else type(value).__module__.split(".")[0]
    labels = [axis.tolist() for axis in getattr(value, "axes", ())]
    array = value.copy() if isinstance(value, mm.Tensor) else value
    array = np.asarray(array.numpy() if kind == "torch" else array)
    data = array.tolist() if array.dtype == object else array.tobytes()
    return kind, labels, array.dtype.str, array.shape, data


def run(expression, kind, folder, names):
    """Return the result or the exception, and the values that the files have afterwards."""
    tree = ast.parse(expression)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if isinstance(last := tree.body[-1], ast.Expr):
        tree.body[-1] = ast.Assign([ast.Name("result", ast.Store())], last.value)
    code, files = compile(ast.fix_missing_locations(tree), expression, "exec"), {}
    with kind(folder, {name: START[name] for name in START if name in used}, files) as tensors:
        scope = {**names, **tensors, "a": PLAIN.copy(), "rng": np.random.default_rng(1)}
        scope["folder"] = folder
        if "ax" in used:
            scope["ax"] = importlib.import_module("matplotlib.figure").Figure().subplots()
        try:
            exec(code, scope)
            result = frozen(scope.get("result"))
        except Exception as error:
            result = error.with_traceback(None)
        scope.clear()
    for path in folder.iterdir():
        path.unlink()
    return result, files


@pytest.fixture
def own_random_state():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


def test_a_tensor_does_what_a_memmap_does_or_raises(tmp_path, own_random_state):
    assert len(set(EXPRESSIONS)) == len(EXPRESSIONS) >= 200
    names, differing, refused = libraries(), [], {raw: [], stored: [], blocked: []}
    with warnings.catch_warnings(action="ignore"):
        for expression in EXPRESSIONS:
            if expression == DEFEATS_READ_ONLY and not LINUX_BACK_END:
                continue  # a segmentation fault, as with a read-only memmap
            expected, expected_files = run(expression, memmaps, tmp_path, names)
            assert not isinstance(expected, Exception), (expression, expected)
            for kind, failures in refused.items():
                result, files = run(expression, kind, tmp_path, names)
                if isinstance(result, Exception):
                    failures.append(f"{expression}: {result!r:.150}")
                    is_right = all(files[name] == START[name].tobytes() for name in files)
                else:
                    is_right = result == expected and files == expected_files
                if not is_right:
                    differing.append(f"{kind.__name__}: {expression}")
    for kind, failures in refused.items():  # shown by `pytest -rP`
        missed = len(failures) + sum(text.startswith(kind.__name__) for text in differing)
        counts = f"{len(EXPRESSIONS) - missed} of {len(EXPRESSIONS)} agree, {len(failures)} raise"
        print(f"{kind.__name__}: {counts}", *failures, sep="\n  ")
    lost = [f"{kind}: {DEFEATS_READ_ONLY}" for kind in ("stored", "blocked")]
    assert differing == (lost if LINUX_BACK_END else [])
    assert max(len(refused[raw]), len(refused[stored]) + 1) <= 0.05 * len(EXPRESSIONS)
    assert len(refused[blocked]) <= 0.15 * len(EXPRESSIONS)
