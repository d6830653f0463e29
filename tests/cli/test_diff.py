"""`diff`: exact unless told otherwise, across formats, layouts and dtypes."""

import argparse

import numpy as np
import pytest
from safetensors.numpy import save_file

import mmstore as mm
from mmstore.cli import _diff
from mmstore.copy import gather
from tests.bits import DTYPES, noise
from tests.cli.support import flip

NAN, INF = np.nan, np.inf


def differences(cli, a, b, *arguments):
    mm.save(a, "a.mms", sync=False)
    mm.save(b, "b.mms", sync=False)
    result = cli("diff", "a.mms", "--json", "b.mms", *arguments)
    found = result.json["differences"]
    assert (result.status, result.json["equal"], result.err) == (bool(found), not found, "")
    assert cli("diff", "a.mms", "b.mms", *arguments)[::2] == (bool(found), "")
    return found


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_changed_element_is_found_across_layouts(cli, monkeypatch, dtype):
    monkeypatch.setattr(gather, "BOX_BYTES", 512)
    monkeypatch.setattr(_diff, "_STEP", 10)
    array = noise((19, 5, 23), dtype)
    array[17, 3, 9] = 1
    mm.save(array, "a.mms", layouts={"*": "cAb8a"}, sync=False)
    mm.save(array, "b.mms", layouts={"*": "abC3c"}, sync=False)
    assert cli("diff", "a.mms", "b.mms") == (0, "equal: 1 tensor\n", "")
    array[17, 3, 9] = 0 if dtype == "bool" else 2
    mm.save(array, "b.mms", sync=False)
    (found,) = cli("diff", "a.mms", "b.mms", "--json").json["differences"]
    assert (found["count"], found["index"], found["max_gap"]) == (1, [17, 3, 9], 1)


@pytest.mark.parametrize(
    ("a", "b", "arguments", "count"),
    [
        ([NAN, INF, -INF, 0.0], [-NAN, INF, -INF, -0.0], "", 0),
        ([NAN, INF, INF, 1.0], [1.0, -INF, 1e308, INF], "--rtol 1e9 --atol 1e9", 4),
        ([5e-324, 1.0], [0.0, 1 + 2**-52], "", 2),
        ([2**53, -(2**63)], [2**53 + 1, 2**63 - 1], "", 2),
        ([2**62, 2**62], [2**62 + 1, 2**62 + 2], "--atol 1", 1),
        ([2**53 + 1, 4], [2.0**53, 4.0], "--atol 0", 1),
        (np.array([2**64 - 1], "u8"), [-1], "--atol 0", 1),
        (np.array([0], "u1"), np.array([255], "u1"), "--atol 1", 1),
        ([complex(NAN, 1), 1j, complex(INF, 1)], [complex(NAN, 2), -1j, complex(INF, 1)], "", 2),
        ([3 + 4j, 1], [0.0, 1.0], "--atol 5", 0),
        ([True, False], [1, 1], "--atol 0", 1),
        ([100.0, 0.0], [110.0, 1e-9], "--rtol 0.095", 1),
        ([110.0], [100.0], "--rtol 0.095", 1),
        (3.0, 4.0, "", 1),
        ([], [], "", 0),
    ],
)
def test_what_counts_as_a_difference(cli, a, b, arguments, count):
    found = differences(cli, np.array(a), np.array(b), *arguments.split())
    assert [finding["count"] for finding in found] == ([count] if count else [])


@pytest.mark.parametrize(
    ("a", "b", "gap"),
    [
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.int64(-(2**63)), np.int64(3 - 2**63), 3),
        (np.uint64(2**64 - 1), np.complex128(2**64), 1),
        (np.uint64(2**63), np.int64(2**63 - 1), 1),
        (np.int64(-1), np.float64(2**-53 - 1), 2**-53),
    ],
)
def test_integers_of_64_bits_are_compared_exactly(cli, a, b, gap):
    found = differences(cli, np.array([a]), np.array([b]), "--atol", str(gap / 2))
    assert [finding["max_gap"] for finding in found] == [gap]


def test_each_kind_of_difference_is_reported(cli):
    x = np.array([1, 2, 3], "f4")
    a = {"same": x, "gone": x, "cut": x, "cast": x, "moved": x, "o": [{"lr": 0.1}], "n": 1, "k": x}
    b = a | {"cut": x[:2], "cast": x.astype("f8"), "moved": x * [1, 3, 2], "new": 1, "n": True}
    b |= {"o": [{"lr": 0.2}], "k": None, "moved": b["moved"].astype("f4")}
    del b["gone"]
    assert len(differences(cli, a, b)) == 8
    assert cli("diff", "a.mms", "b.mms").out == (
        "- gone    only in a.mms\n"
        "~ cut     shape (3,) -> (2,)\n"
        "~ cast    dtype float32 -> float64\n"
        "~ moved   2 of 3 elements, most at [1]: 2 -> 6 (by 4)\n"
        "~ o/0/lr  0.1 -> 0.2\n"
        "~ n       1 -> True\n"
        "~ k       '<tensor>' -> None\n"
        "+ new     only in b.mms\n"
        "\n"
        "different: 8 names, among 5 tensors and 4 values\n"
    )
    selected = "--select", "same", "--select", "cast", "--select", "o"
    assert differences(cli, a, b, *selected, "--atol", "0.11") == []


def test_a_tolerance_accepts_a_cast_in_another_format(cli):
    values = np.random.default_rng(0).normal(size=(5, 7)).astype("f4")
    mm.save({"w": values}, "a.mms", layouts={"w": "ba"})
    save_file({"w": values.astype("f2")}, "b.safetensors", metadata={"format": "pt"})
    assert cli("diff", "a.mms", "b.safetensors").status == 1
    assert cli("diff", "a.mms", "b.safetensors", "--rtol", "1e-5").status == 1
    report = cli("diff", "a.mms", "b.safetensors", "--rtol", "1e-3", "--json").json
    assert report["equal"] and report["attrs"] == ["format"]
    assert report["tolerated"] == [{"name": "w", "kind": "dtype", "a": "float32", "b": "float16"}]


def test_snapshots_compare_with_each_other_and_with_now(cli):
    with mm.open("a.mms", "w") as store:
        for label in ("1", "2"):
            store["x"] = np.array([int(label)])
            store.snapshot(label)
    assert cli("diff", "a.mms", "--at", "2").status == 0
    assert "1 -> 2" in cli("diff", "a.mms", "--at", "1").out
    assert "2 -> 1" in cli("diff", "a.mms", "--at", "2", "--other-at", "1").out


def test_a_difference_that_is_damage_says_which_file_has_it(cli):
    values = np.array([1234.5, 2])
    mm.save(values, "a.mms")
    mm.save(values, "b.mms")
    flip("b.mms", values)
    status, out, err = cli("diff", "a.mms", "b.mms")
    assert status == 1 and "1234.5 -> 1234.5000000000002" in out
    assert err.startswith("mmstore: warning: b.mms: the checksum") and "a.mms" not in err


def test_attributes_are_compared_by_value(cli):
    nan = float("nan")
    mm.save({}, "a.mms", attrs={"order": {"a": nan, "b": 2}, "value": {"a": 1}})
    mm.save({}, "b.mms", attrs={"order": {"b": 2, "a": nan}, "value": {"a": 2}})
    assert cli("diff", "a.mms", "b.mms", "--json").json["attrs"] == ["value"]


def test_a_nan_equals_itself_wherever_it_is(cli):
    for name, number in (("a.mms", 1), ("b.mms", 1), ("c.mms", True)):
        values = {"set": {np.nan}, "number": number}
        attrs = {"args": argparse.Namespace(best=np.nan), "keys": {np.nan: 1}}
        mm.save(values, name, attrs=attrs)
    same, other = (cli("diff", "a.mms", name, "--json").json for name in ("b.mms", "c.mms"))
    assert (same["differences"], same["attrs"]) == ([], [])
    assert [found["name"] for found in other["differences"]] == ["number"]


def test_an_axis_of_groups_is_a_layout(cli):
    weight = np.arange(20 * 6 * 3, dtype="f4").reshape(20, 6, 3)
    mm.save({"w": weight}, "a.mms", layouts={"w": mm.Desc((2, 10, 6, 3), layout="gOIw8i8o")})
    save_file({"w": weight}, "b.safetensors")
    assert cli("diff", "a.mms", "b.safetensors") == (0, "equal: 1 tensor\n", "")
    weight[13, 2, 1] += 1
    mm.save({"w": weight}, "b.mms", layouts={"w": "OIw16i16o"}, sync=False)
    (found,) = cli("diff", "b.mms", "a.mms", "--json").json["differences"]
    assert (found["count"], found["index"]) == (1, [13, 2, 1])
