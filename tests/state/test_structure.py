"""Plain values and containers keep their types, and a mismatch changes nothing."""

import argparse
import collections
import datetime
import io
import pathlib
import struct

import ml_dtypes
import numpy as np
import pytest
import torch

import mmstore as mm
from tests.state.support import assert_same, round_trip, run_python, small_net

Point = collections.namedtuple("Point", "x y")
Nothing = collections.namedtuple("Nothing", "")
NAN_WITH_PAYLOAD = struct.unpack("<d", bytes.fromhex("0123456789abf9ff"))[0]

VALUES = [
    *(None, True, 0, -1, 2**53, 2**127 + 1, -(2**200), 1.0, -0.0, 1e300, 5e-324),
    *(float("inf"), NAN_WITH_PAYLOAD, 1 - 2j, "", "naïve 😀\0\n", "\udcff", b"\0\xff"),
    *(bytearray(b"a"), [], (), {}, set(), frozenset([1, "a"]), {1, (2, 3)}, [[], [()]]),
    *(Point(1, [2]), Nothing(), range(1, 9, 2), slice(None, -1), {3: "a", (1, None): 2.5}),
    collections.Counter({30: 1, 80: 2}),
    collections.OrderedDict(b=1, a=2),
    collections.deque([1, np.ones(2)], maxlen=5),
    argparse.Namespace(lr=0.1, weights=np.ones(2)),
    *(np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), ml_dtypes.bfloat16(1.5)),
    *(np.dtype("float16"), np.dtype(">i4"), np.float32, torch.bfloat16, torch.device("cpu")),
    *(torch.Size([2, 3]), pathlib.Path("a b/é"), pathlib.PurePosixPath("/x")),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_type(value):
    assert_same(round_trip({"v": value, "w": np.ones(1)})["v"], value)
    if not isinstance(value, str | pathlib.PurePath):  # which alone would be the name of a file
        assert_same(round_trip(value), value)
    if not isinstance(value, collections.deque | argparse.Namespace):  # which hold tensors
        assert_same(round_trip({"v": value}, into={"v": None})["v"], value)


def test_awkward_keys_do_not_collide(path):
    keys = ["a/b", "a.b", "..", ".", " ", "", "ключ", 1, "1", "1~2", None, "\udc80", "tensor"]
    state = {key: np.full(2, index) for index, key in enumerate(keys)}
    state["a"] = {"b": np.full(2, -1)}
    mm.save(state, path)
    assert_same(mm.load(path), state)
    assert {"a/b", "a/b~2", "1", "1~2", "1~2~2"} <= set(mm.open(path))
    blank = {key: np.zeros(2, int) for key in reversed(keys)} | {"a": {"b": np.zeros(2, int)}}
    mm.load(path, into=blank)
    assert_same({key: blank[key] for key in state}, state)


def test_a_set_gives_the_same_bytes_in_every_process():
    code = (
        "import io, mmstore; b = io.BytesIO(); mmstore.save(set('abcdef'), b); print(b.getvalue())"
    )
    assert run_python(code) == run_python(code)


def test_into_updates_values_and_keeps_the_containers():
    history, weight = [9], np.zeros(2)
    state = {"step": 0, "history": history, "pair": Point(weight, 0), "mine": "kept"}
    saved = {"step": 7, "history": [1, 2], "pair": Point(np.ones(2), 5), "new": 1}
    with pytest.warns(RuntimeWarning, match="missing from the source: 'mine'"):
        assert round_trip(saved, into=state, strict=False) is state
    assert (state["step"], state["mine"], state["new"]) == (7, "kept", 1)
    assert state["history"] is history and history == [1, 2]
    assert type(state["pair"]) is Point and state["pair"].x is weight and state["pair"].y == 5
    assert weight.tolist() == [1, 1]


def test_a_mismatch_lists_every_difference_and_changes_nothing():
    saved = {"same": np.ones(2), "wide": np.ones(3), "extra": np.ones(1), "step": 7}
    target = {"same": np.zeros(2), "wide": np.zeros(4), "missing": np.zeros(1), "step": 0}
    with pytest.raises(mm.MismatchError) as caught:
        round_trip(saved, into=target)
    lines = str(caught.value).splitlines()
    assert lines[1:4] == [
        "  different: 'wide' has shape (3,), the target (4,)",
        "  missing from the source: 'missing'",
        "  extra in the source: 'extra'",
    ]
    assert not target["same"].any() and target["step"] == 0
    with pytest.raises(mm.MismatchError, match="'wide'"):
        round_trip(saved, into=target, strict=False)


def test_a_longer_list_of_layers_is_a_mismatch():
    with pytest.raises(mm.MismatchError, match="extra in the source: '2'"):
        round_trip([np.ones(1)] * 3, into=[np.zeros(1), np.zeros(1)])


def nested(depth):
    value = np.ones(1)
    for _ in range(depth):
        value = [value]
    return value


def test_nesting_has_a_limit_and_a_cycle_is_named():
    assert_same(round_trip(nested(99)), nested(99))
    assert_same(round_trip(nested(99), into=nested(99)), nested(99))
    with pytest.raises(mm.UnsupportedError, match="limit of 100"):
        mm.save(nested(5000), io.BytesIO())
    loop = {"a": []}
    loop["a"].append(loop)
    with pytest.raises(mm.UnsupportedError, match="'a/0' contains itself"):
        mm.save(loop, io.BytesIO())
    with pytest.raises(mm.UnsupportedError, match="contains itself"):
        round_trip({"a": [{}]}, into=loop)


@pytest.mark.parametrize("value", [object(), lambda: 0, datetime.tzinfo(), io.BytesIO()])
def test_what_cannot_be_saved_is_refused_by_path(value):
    channel = io.BytesIO()
    with pytest.raises(mm.UnsupportedError, match="'a/1'"):
        mm.save({"a": [np.ones(1), value]}, channel)
    assert not channel.getvalue()


class WithExtra(torch.nn.Module):
    _version = 3

    def __init__(self, extra=None):
        super().__init__()
        self.extra, self.seen = extra, None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_metadata_and_extra_state_are_kept():
    source = torch.nn.Sequential(WithExtra({"n": 2, "t": torch.arange(3)}))
    source[0]._version = 2
    loaded = round_trip(source)
    assert_same(loaded, source.state_dict())
    assert loaded._metadata == source.state_dict()._metadata
    target = round_trip(source, into=torch.nn.Sequential(WithExtra()))
    assert_same(target[0].extra, source[0].extra)
    assert target[0].seen == 2


def test_select_takes_values_too_and_leaves_the_rest_alone():
    saved = {"model": small_net(), "step": 3, "config": {"lr": 0.1, "wd": 0.2}, "seq": [1, 2]}
    assert round_trip(saved, select=["step", "config/lr", "seq/1"]) == {
        "step": 3,
        "config": {"lr": 0.1},
        "seq": [None, 2],
    }
    target = {"step": 0, "config": {"lr": 0, "wd": 9}, "seq": [8, 9]}
    round_trip(saved, select=["config/lr", "seq/1"], into=target)
    assert target == {"step": 0, "config": {"lr": 0.1, "wd": 9}, "seq": [8, 2]}
    with pytest.raises(mm.MismatchError, match="matches nothing"):
        round_trip(saved, select="modle/*")
