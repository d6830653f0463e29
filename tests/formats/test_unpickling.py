"""The unpickler runs nothing, and no small pickle costs much time or memory."""

import collections
import io
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmstore as mm
from mmstore.formats.unpickling import parser


def load(data):
    """Load a pickle as the one in an archive of torch's."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("x/data.pkl", data)
    return mm.load(io.BytesIO(stream.getvalue()))


class Reduces:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
VALUES = st.recursive(
    KEYS | st.floats(allow_nan=False) | st.complex_numbers(allow_nan=False),
    lambda parts: (
        st.lists(parts)
        | st.lists(parts).map(tuple)
        | st.dictionaries(KEYS, parts)
        | st.dictionaries(KEYS, parts).map(collections.OrderedDict)
        | st.sets(KEYS)
        | st.frozensets(KEYS)
    ),
    max_leaves=12,
)


@given(VALUES, st.integers(0, 5))
def test_plain_data_is_what_python_unpickles(value, protocol):
    loaded = load(pickle.dumps([value, value], protocol))
    assert loaded == [value, value] and type(loaded[0]) is type(value)


@pytest.mark.parametrize("protocol", range(6))
def test_a_function_is_refused_by_name_and_not_called(tmp_path, protocol):
    data = pickle.dumps({"a": Reduces(open, (str(tmp_path / "made"), "w"))}, protocol)
    with pytest.raises(mm.UnsupportedError, match=r"'a' needs '_?io\.open'.*never.*If you trust"):
        load(data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "data",
    [
        b"cthis\ns\n.",
        b"(ithis\ns\n.",
        b"(cthis\ns\no.",
        b"\x80\4\x8c\4this\x8c\1s\x93)\x81.",
        b"ccopy_reg\n_reconstructor\n(cthis\ns\nc__builtin__\nobject\nNtR.",
        b"ccollections\ndefaultdict\n(cthis\ns\ntR.",
        b"cthis\ns\n)R)R.",
    ],
    ids=["global", "inst", "obj", "newobj", "reconstructor", "factory", "result"],
)
def test_no_way_of_naming_a_module_imports_it(data):
    with pytest.raises(mm.UnsupportedError, match=r"this\.s"):
        load(data)
    assert "this" not in sys.modules


def doubling(levels):
    value = ()
    for _ in range(levels):
        value = (value, value)
    return pickle.dumps(value, 2)[2:-1]


DTYPE, ARRAY = np.dtype("f4"), np.ones(1).__reduce__()[:2]
REFUSED = {
    "repeats": (doubling(60) + b".", "repeats its parts"),
    "repeats in a key": (b"}" + doubling(60) + b"Ns.", "repeats its parts"),
    "repeated text": (pickle.dumps(["a" * 100_000] * 10_000), "repeats its parts"),
    "long key": (pickle.dumps({"a" * 200_000: [()] * 10_000}), "repeats its parts"),
    "deep": (b")" + b"\x85" * 20_000 + b".", "nested past the limit of 100"),
    "deep key": (b"})" + b"\x85" * 20_000 + b"Ns.", "nested past the limit of 100"),
    "deep by memo": (b"()q\0" + b"h\0\x85q\0" * 500 + b"l.", "nested past the limit of 100"),
    "cycle": (b"]q\0h\0a.", "contains itself"),
    "length": (b"\x8e" + (2**40).to_bytes(8, "little") + b".", "cut short"),
    "bytearray": (pickle.dumps(Reduces(bytearray, (2**40,))), "invalid"),
    "range": (pickle.dumps(Reduces(set, (range(2**40),))), "invalid"),
    "shape": (pickle.dumps(Reduces(*ARRAY, (1, (2**40,), DTYPE, False, b""))), "invalid"),
    "pointers": (pickle.dumps(Reduces(*ARRAY, (1, (1,), np.dtype("O"), 0, b"a" * 8))), "invalid"),
    "codec": (b"c_codecs\nencode\n(Va\nVbz2\ntR.", "invalid"),
    "state of a class": (b"ccollections\nOrderedDict\n}b.", "invalid"),
    "unhashable": (b"}]Ns.", "invalid"),
    "long number": (pickle.dumps({10**5000: np.ones(1)}), "invalid"),
    "extension": (b"\x82\1.", "invalid"),
    "no end": (b"]", "cut short"),
    "future": (b"\x80\6N.", "protocol 6"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_pickle_is_refused_with_little_memory(case):
    data, message = REFUSED[case]
    load(b"N.")  # so that imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises((mm.FormatError, mm.UnsupportedError), match=message):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_high_memo_index_allocates_nothing():
    assert load(b"K\7r\xff\xff\xff\x7f0j\xff\xff\xff\x7f.") == 7


def test_the_number_of_opcodes_is_limited(monkeypatch):
    monkeypatch.setattr(parser, "MAX_OPCODES", 100)
    with pytest.raises(mm.FormatError, match="limit of 100 opcodes"):
        load(pickle.dumps(list(range(100))))


def test_what_a_native_file_can_nest_is_read():
    value = np.ones(1)
    for _ in range(98):
        value = {"a": value}
    loaded = load(pickle.dumps(value, 2))
    for _ in range(98):
        loaded = loaded["a"]
    assert loaded.tolist() == [1]


def test_one_array_under_two_names_stays_one():
    array = np.arange(3, dtype=">i2")
    one, other = load(pickle.dumps([array, array]))
    assert one is other and one.tolist() == [0, 1, 2]


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_generator_spawns_and_a_defaultdict_fills_as_they_would_have(protocol):
    generator = np.random.default_rng([5, 6]).spawn(1)[0]
    generator.spawn(2)
    value = [generator, collections.defaultdict(list), collections.defaultdict(int)]
    loaded, lists, counts = load(pickle.dumps(value, protocol))
    assert loaded.spawn(1)[0].random() == generator.spawn(1)[0].random()
    assert (lists["new"], counts["new"]) == ([], 0)
