"""`show`: values, statistics and histograms, against Python's exact arithmetic."""

import itertools
import math
import statistics

import numpy as np
import pytest

import mmstore as mm
from mmstore.cli import _show
from mmstore.copy import gather
from tests.bits import DTYPES, noise
from tests.cli.support import flip


def shown(cli, array, *arguments, **options):
    mm.save({"x": array}, "a.mms", sync=False, **options)
    result = cli("show", "a.mms", "x", "--json", *arguments)
    assert (result.status, result.err) == (0, "")
    assert cli("show", "a.mms", *arguments)[::2] == (0, "")
    return result.json["tensors"][0]


@pytest.mark.parametrize("dtype", [*DTYPES, ">i8", ">f4"])
def test_statistics_of_arbitrary_bits(cli, monkeypatch, dtype):
    monkeypatch.setattr(gather, "BOX_BYTES", 256)
    monkeypatch.setattr(_show, "_STEP", 24)
    array = noise((30, 21), dtype)
    found = shown(cli, array, "--bins", "7", layouts={"x": "Ba4b"})
    values = [value.item() for value in array.flat]
    if array.dtype.kind == "c":
        values = [math.nan if v != v else math.hypot(v.real, v.imag) for v in values]
    finite = [v + 0 for v in values if math.isfinite(v)]
    assert found["nan"] == sum(v != v for v in values)
    assert found["count"] - found["nan"] - found["infinite"] == len(finite)
    assert found["zero"] == finite.count(0)
    span = 1e-12 * max(map(abs, finite))
    assert found["mean"] == pytest.approx(statistics.mean(finite), abs=span)
    assert found["std"] == pytest.approx(statistics.pstdev(finite), abs=span)
    edges, counts = found["histogram"]["edges"], found["histogram"]["counts"]
    assert sum(counts) == len(finite) and len(counts) == len(edges) - 1 <= 7
    if array.dtype.kind != "c":  # two ways to a magnitude may differ in the last bit
        assert (found["min"], found["max"]) == (min(finite), max(finite))
        expected = [sum(a <= v < b for v in finite) for a, b in itertools.pairwise(edges)]
        assert counts[:-1] == expected[:-1]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([np.nan, np.inf, -np.inf]), {"nan": 1, "infinite": 2, "min": None, "std": None}),
        (np.array([-1.7e308, 1.7e308]), {"mean": 0, "std": 1.7e308}),
        (np.array([5e-324, 1.5e-323]), {"mean": 1e-323, "std": 5e-324}),
        (np.array([1, 1 + 2**-52]), {"histogram": {"edges": [1, 1 + 2**-52], "counts": [2]}}),
        (np.array([2**63 - 1, 2**63 - 3]), {"min": 2**63 - 3, "std": 1}),
        (np.array([0, 2**64 - 1], "u8"), {"max": 2**64 - 1, "first": [0, 2**64 - 1]}),
        (np.array(2.5), {"count": 1, "mean": 2.5, "std": 0, "first": [2.5]}),
        (np.array([True, False, True]), {"histogram": {"edges": [0, 1, 2], "counts": [1, 2]}}),
        (np.zeros((0, 3)), {"count": 0, "mean": None, "first": []}),
    ],
)
def test_extremes(cli, array, expected):
    found = shown(cli, array)
    assert {key: found[key] for key in expected} == expected
    assert sum(shown(cli, array, "--bins", "1")["histogram"]["counts"]) == np.isfinite(array).sum()


def test_one_tensor_is_shown_in_full(cli):
    mm.save(np.array([[0, 1, 1], [np.nan, 1, 4]], "f4").T, "a.mms")
    assert cli("show", "a.mms", "--bins", "2").out == (
        "tensor: (3, 2) float32, layout ba, 24 B\n"
        "\n"
        "[0, :]  0  nan\n"
        "[1, :]  1    1\n"
        "[2, :]  1    4\n"
        "\n"
        "count  NaN  inf  zero  min  max  mean      std\n"
        "    6    1    0     1    0    4   1.4  1.35647\n"
        "\n"
        f"0  to  2  4  {'█' * 50}\n"
        f"2  to  4  1  {'█' * 12}▌\n"
    )


def test_a_large_tensor_shows_its_ends_within_the_width(cli):
    mm.save(np.arange(240_000).reshape(20, 30, 400), "a.mms")
    result = cli("show", "a.mms")
    assert max(map(len, result.out.splitlines())) <= 100
    assert result.words[10][:4] == ["[19,", "29,", ":]", "239600"]
    assert result.words[10][-1] == "239999" and result.words[6] == ["..."]


def test_several_tensors_get_a_line_each_and_values_can_be_named(cli):
    mm.save({"a": {"x": np.array([1, np.nan]), "y": np.array([2, 4])}, "step": 3}, "a.mms")
    assert cli("show", "a.mms", "a").words[1:] == [
        ["a/x", "(2,)", "float64", "1", "1", "1", "0", "1", "0"],
        ["a/y", "(2,)", "int64", "2", "4", "3", "1", "0", "0"],
    ]
    assert cli("show", "a.mms", "st*").words == [["step", "=", "3"]]


def test_damaged_values_come_with_a_warning(cli):
    mm.save({"x": (values := np.array([1234.5, 2]))}, "a.mms")
    flip("a.mms", values)
    status, _, err = cli("show", "a.mms")
    assert status == 0 and "checksum does not match for 'x'" in err
