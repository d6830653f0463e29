"""A state is the same bytes on every system, whatever C calls its integers and paths its parts."""

import collections
import datetime
import decimal
import hashlib
import random
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest

import mmstore as mm


def state():
    return {
        "arrays": [np.arange(5), np.arange(3, dtype=np.intc), np.arange(3, dtype=np.longlong)],
        "scalars": [np.intc(1), np.uintc(2), np.longlong(3), np.intp(4), np.float32(0.1), 2**70],
        "types": [np.intc, np.dtype(np.longlong), np.dtype(int)],
        "floats": [0.1, float("inf"), float("nan"), 1e-320, 1 + 2j, decimal.Decimal("1.10")],
        "text": ["line\nline\r\n", "größe €", np.array(["a", "ß"]), b"\x1a\r\n"],
        "paths": [Path("runs", "a b", "é.mms"), PureWindowsPath("C:\\runs\\a"), Path()],
        "times": [datetime.datetime(1960, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1, 2)],
        "containers": [{"b", "a", "c"}, collections.deque([1], 3), {1: None}, range(3)],
        "generators": [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)],
        'names that no file may have: <>"|?*\\': {"CON": np.ones(2), "con": np.zeros(2)},
    }


def test_the_bytes_are_those_of_every_other_system(path):
    mm.save(state(), path)
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "2499cdc20b882c3d"


def test_a_path_comes_back_in_the_form_of_the_system_that_loads_it(path):
    mm.save(state(), path)
    assert mm.load(path)["paths"] == [Path("runs/a b/é.mms"), PurePosixPath("C:/runs/a"), Path()]


@pytest.mark.parametrize("code", "iIlLqQpP")
def test_a_c_integer_is_saved_by_its_width(code, path):
    def of(dtype):
        return [np.arange(3, dtype=dtype), dtype.type(1), dtype, dtype.type]

    dtype = np.dtype(code)
    mm.save(of(np.dtype(dtype.name)), other := path.with_name("other.mms"))
    mm.save(of(dtype), path)
    assert path.read_bytes() == other.read_bytes()
    with mm.map_network(path, network := [np.zeros(3, dtype), dtype.type(0), dtype, dtype.type]):
        assert network[0].tolist() == [0, 1, 2] and network[0].dtype == dtype and network[1] == 1
