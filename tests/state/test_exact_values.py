"""Dates, decimals, arrays of text and partials come back exactly, from every kind of file."""

import datetime as dt
import decimal
import fractions
import functools
import importlib.util
import io
import pathlib
import re
import sys
import types
import uuid
import zoneinfo

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.contents import text_arrays
from mmstore.contents.scalars import Scalar
from mmstore.contents.tree import decode
from tests.state.support import round_trip

OSLO = zoneinfo.ZoneInfo("Europe/Oslo")
SINGLE = [
    dt.date(1, 2, 3),
    dt.time(1, 2, 3, 4),
    dt.time(1, tzinfo=dt.timezone(-dt.timedelta(hours=3, microseconds=1))),
    dt.datetime(9999, 12, 31, 23, 59, 59, 999999),
    dt.datetime(2020, 1, 1, tzinfo=dt.UTC),
    dt.datetime(2020, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=1), "a zone")),
    dt.datetime(2020, 1, 3, tzinfo=dt.timezone(dt.timedelta(0), "")),
    dt.datetime(2020, 10, 25, 2, 30, tzinfo=OSLO),
    dt.timedelta.max,
    dt.timedelta(microseconds=-1),
    OSLO,
    np.datetime64("2020-01-01T00:00:00.000000001"),
    np.datetime64(3, "25s"),
    np.timedelta64(-5, "M"),
    uuid.UUID(int=7),
    uuid.UUID(int=8, is_safe=uuid.SafeUUID.unsafe),
    *map(decimal.Decimal, ["1.10", "-0", "1E+999999", "-Infinity", "0." + "3" * 60]),
    fractions.Fraction(-(10**40), 3),
]
FOLDED = dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=OSLO)
UNEQUAL = [decimal.Decimal("-NaN12"), decimal.Decimal("sNaN"), np.datetime64("NaT", "s")]
ARRAYS = [
    np.array([["cat", "größe"], ["a\0b", "\ud83d\ude00"]], "U500").T,
    np.array(["a", ""], ">U2"),
    np.array("lone"),
    np.empty((0, 3), "U4"),
    np.array([b"\xff", b""]),
    np.array(["a\0", "ü"], "T"),
    np.array(["a", None], np.dtypes.StringDType(na_object=None, coerce=False)),
    np.array(["a", np.nan], np.dtypes.StringDType(na_object=np.nan)),
    np.asfortranarray(np.array([["a", None], [b"c", np.nan]], object)),
    np.array(["2020-01-01", "NaT"], "M8[ms]"),
    np.arange(4).astype("m8[D]").reshape(2, 2),
]
PARTIALS = [
    functools.partial(torch.optim.AdamW, lr=0.1, betas=(0.5, 0.6)),
    functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=2),
    functools.partial(torch.nn.TransformerEncoderLayer, 4, activation=torch.nn.functional.gelu),
    functools.partial(max, 0, key=functools.partial(round, ndigits=1)),
]
VALUES = {
    "values": [*SINGLE, FOLDED, *UNEQUAL],
    "keys": dict.fromkeys(SINGLE, 1),
    "arrays": ARRAYS,
    "partials": PARTIALS,
}


def described(value):
    if isinstance(value, np.ndarray):
        return repr((value.dtype, value.shape, value.tolist()))
    if isinstance(value, dict):
        return [(described(key), described(part)) for key, part in value.items()]
    if isinstance(value, list):
        return list(map(described, value))
    return repr(value), getattr(value, "is_safe", None)


@pytest.mark.parametrize("suffix", [".mms", ".safetensors", ".npz"])
def test_values_and_attributes_are_exact(tmp_path, suffix):
    mm.save({"w": np.ones(1), "v": VALUES}, path := tmp_path / f"a{suffix}", attrs=VALUES)
    assert described(mm.load(path)["v"]) == described(VALUES)
    with mm.open(path) as store:
        assert described(dict(store.attrs)) == described(VALUES)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_gives_what_torch_would(tmp_path, protocol):
    torch.save(VALUES, path := tmp_path / "a.pt", pickle_protocol=protocol)
    # Only protocol 4 has room for `fold`.
    values = [*SINGLE, FOLDED.replace(fold=protocol >= 4), *UNEQUAL]
    for file in (path, mm.transfer(path, tmp_path / "a.mms")):
        assert described(mm.load(file)) == described({**VALUES, "values": values})


def test_the_frozen_file_is_read():
    path = pathlib.Path(__file__).parents[1] / "data" / "values-1" / "values.mms"
    assert described(mm.load(path)["values"]) == described(VALUES)


def pandas_times():
    pd = pytest.importorskip("pandas")
    return [
        pd.Timestamp("2020-01-01 00:00:00.000000001"),
        pd.Timestamp(np.datetime64("1500-01-01", "s")),
        pd.Timestamp("2020-01-01 01:00:00.001", tz=dt.timezone(dt.timedelta(hours=-3))),
        pd.Timestamp(FOLDED),
        pd.Timestamp(FOLDED.replace(fold=0)),
        pd.Timedelta(-1, "ns"),
        pd.Timedelta(np.timedelta64(10**15, "s")),
        pd.NaT,
    ]


@pytest.mark.parametrize("save", [mm.save, torch.save, None])
def test_times_of_pandas_are_exact(path, save):
    def facts(time):
        names = ("unit", "tzinfo", "fold")
        return type(time), repr(time.asm8), [str(getattr(time, name, None)) for name in names]

    times = pandas_times()
    if save:
        save({"times": times, "keys": {times[0]: 1}}, path)
    loaded = mm.load(
        path if save else pathlib.Path(__file__).parents[1] / "data/pandas-1/times.mms"
    )
    assert list(map(facts, loaded["times"])) == list(map(facts, times))
    assert loaded["keys"] == {times[0]: 1}


def test_a_time_of_pandas_needs_pandas_only_when_it_is_asked_for(path, monkeypatch):
    torch.save({"when": pandas_times()[0], "step": 1}, path)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert mm.load(path, exclude="when") == {"step": 1}
    with pytest.raises(mm.UnsupportedError, match=r"'when'.*pip install pandas"):
        mm.load(path)


@pytest.mark.parametrize("bound", [re.compile("a"), np.dtype("U3"), np.str_, {len, print}])
def test_an_objects_partial_of_stateless_arguments_is_code(bound):
    target = types.SimpleNamespace(clean=(own := functools.partial(print, bound)), step=0)
    round_trip(types.SimpleNamespace(clean=functools.partial(print, bound), step=1), into=target)
    assert target.clean is own and target.step == 1


@pytest.mark.parametrize("owner", ["put_off.Color", "holder.put_off"])
def test_an_enums_name_runs_no_module_that_is_imported_lazily(tmp_path, monkeypatch, owner):
    (tmp_path / "put_off.py").write_text("raise SystemError('it ran')")
    spec = importlib.util.spec_from_file_location("put_off", tmp_path / "put_off.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "put_off", module)
    monkeypatch.setitem(sys.modules, "holder", types.SimpleNamespace(put_off=module))
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    assert decode(Scalar("enum_member", f"{owner}:RED")) == "RED"


def test_a_pickled_partial_keeps_int_and_str(path):
    torch.save([functools.partial(int, base=2), functools.partial(sorted, key=str)], path)
    parse, order = mm.load(path)
    assert (parse("11"), order([9, 10])) == (3, [10, 9])


@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
def test_a_target_takes_them(holder):
    old = {
        "values": [dt.date.min],
        "keys": {},
        "arrays": [np.array(["old"]) for _ in ARRAYS],
        "partials": [functools.partial(print) for _ in PARTIALS],
    }
    target = round_trip(holder(**VALUES), into=holder(**old))
    assert described(target if holder is dict else vars(target)) == described(VALUES)


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def scale(x, factor=1, then=None):
    return x * factor if then is None else then(x * factor)


def other(x):
    return -x


def test_a_state_dict_takes_them_and_keeps_its_own_functions():
    saved = Stateful(f=functools.partial(scale, factor=3, then=other), names=np.array(["a", "bb"]))
    target = Stateful(f=functools.partial(scale, then=other), names=np.array(["c"]))
    round_trip(saved, into=target)
    assert described(target.state) == described(saved.state)


def test_a_mapped_network_resumes_with_them(path):
    def network(day, *names):
        f = functools.partial(scale, factor=day)
        return {"w": np.zeros(2), "day": dt.date(2020, 1, day), "names": np.array(names), "f": f}

    with mm.map_network(path, first := network(1, "a")):
        first.update(network(2, "b", "cc"), w=first["w"])
    with mm.map_network(path, second := network(3, "d")):
        assert described(second) == described(network(2, "b", "cc"))


def test_a_lone_array_of_text_is_filled_or_refused():
    target = np.array(["x", "yy"])
    assert round_trip(np.array(["aa", "b"]), into=target) is target
    with pytest.raises(mm.MismatchError, match="shape and dtype"):
        round_trip(np.array(["longer", "b"]), into=target)
    with pytest.raises(mm.UnsupportedError, match="'a'"):
        round_trip({"a": np.ones(2)}, into={"a": target})
    assert target.tolist() == ["aa", "b"]


def test_an_array_in_attributes_cannot_be_changed_unseen(path):
    with mm.open(path, "w") as store:
        store.attrs["data"] = {"names": np.array(["a"])}
        with pytest.raises(ValueError, match="read-only"):
            store.attrs["data"]["names"][0] = "b"
        store.attrs["data"]["day"] = dt.date.min
    assert described(dict(mm.open(path).attrs["data"])) == described(
        {"names": np.array(["a"]), "day": dt.date.min}
    )


class Zone(dt.tzinfo):
    pass


class Id(uuid.UUID):
    pass


class Logged(functools.partial):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: type("Moment", (dt.datetime,), {})(2020, 1, 1),
        lambda: dt.datetime(2020, 1, 1, tzinfo=Zone()),
        lambda: Id(int=1),
        lambda: Logged(max, 1),
        lambda: functools.partial([1].count, 1),
        lambda: functools.partial(lambda x, f: f(x), f=lambda x: x),
        lambda: np.array(["a", 1], object),
        lambda: np.ma.array(["a"], mask=[True]),
        lambda: np.broadcast_to(np.array("a"), text_arrays.MAX_ELEMENTS + 1),
        lambda: fractions.Fraction(1, 1 << 200_000),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(make):
    with pytest.raises(mm.UnsupportedError, match="'odd'"):
        mm.save({"odd": make()}, io.BytesIO())


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("array", '["<U9000000",[2],["",""]]'),
        ("array", '["<U1",[1],["ab"]]'),
        ("array", '["<U1",[-1],["a"]]'),
        ("array", '["|V8",[1],["a"]]'),
        ("array", "[" * 100_000),
        ("zoneinfo", "../../etc/passwd"),
        ("datetime", "2020-01-01 0 decimal 1"),
        ("decimal", "one"),
        ("fraction", "1/0"),
        ("datetime64", "O 1"),
    ],
    ids=lambda part: part[:30],
)
def test_invalid_text_is_refused(kind, text):
    with pytest.raises(mm.FormatError):
        decode(Scalar(kind, text))


def test_an_unknown_function_raises_when_called_until_it_is_registered():
    def shift(x, by):
        return x + by

    loaded = round_trip(round_trip({"f": functools.partial(shift, by=2), "w": np.ones(1)}))
    assert loaded["w"] == 1 and loaded["f"].keywords == {"by": 2}
    with pytest.raises(mm.UnregisteredError, match=r"register\(shift, name='tests.*shift'\)"):
        loaded["f"](1)
    mm.register(shift)
    assert loaded["f"](1) == 3 and round_trip(loaded)["f"].func is shift


@pytest.mark.parametrize("name", ["os.system", "torch.load", "torch.nn.functional.importlib"])
def test_a_file_cannot_name_any_other_function(name):
    with pytest.raises(mm.UnregisteredError):
        decode(Scalar("function", name))("true")


def test_a_wrapper_does_not_pass_for_what_it_wraps():
    wrapper = functools.wraps(torch.nn.functional.relu)(lambda x: -x)
    with pytest.raises(mm.UnregisteredError):
        round_trip([functools.partial(wrapper)])[0](torch.ones(1))


def test_numpy_reads_an_array_of_text_from_an_archive(tmp_path):
    arrays = {"w": np.ones(1), "names": ARRAYS[0], "days": ARRAYS[-2], "objects": ARRAYS[-3]}
    mm.save(arrays, path := tmp_path / "a.npz")
    assert described(mm.load(path)) == described(arrays)
    with np.load(path) as found:
        assert described(dict(found)) == described({k: arrays[k] for k in ("w", "names", "days")})


def test_a_target_with_another_unknown_function_is_a_mismatch():
    with pytest.raises(mm.MismatchError, match=r"partial of .*scale.* one of .*other"):
        round_trip({"f": functools.partial(scale)}, into={"f": functools.partial(other)})


def test_a_partial_keeps_its_tensors_and_owns_up_to_lost_objects():
    loss = functools.partial(torch.nn.functional.nll_loss, weight=torch.arange(2.0))
    assert round_trip({"f": loss})["f"].keywords["weight"].tolist() == [0, 1]

    def bound(value):
        return {"f": functools.partial(max, Stateful(value=value))}

    with pytest.raises(mm.UnregisteredError, match="without the class of an object"):
        round_trip(bound(1))["f"](2)
    assert round_trip(bound(1), into=bound(0))["f"].args[0].state == {"value": 1}
