"""No pickle costs far more than a real file of its size, and real ones are within the limits."""

import gzip
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.formats.unpickling import parser
from tests.formats.optional import torch
from tests.formats.test_unpickling import Reduces

OLD = io.BytesIO((Path(__file__).parents[1] / "data/torch/legacy_views.pt").read_bytes())
for _ in ("magic", "version", "system"):
    pickle.load(OLD)
OLD_START = OLD.getvalue()[: OLD.tell()]


def zipped(data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr("x/data.pkl", data)
    return stream.getvalue()


CONTAINERS = {
    "deflated": zipped,
    "zip in gzip": lambda data: gzip.compress(zipped(data, zipfile.ZIP_STORED)),
    "old in gzip": lambda data: gzip.compress(OLD_START + data),
    "states in gzip": lambda data: gzip.compress(b"}q\0cmxnet.ndarray\nNDArray\n" + data),
}


@pytest.fixture(autouse=True)
def small_bases(monkeypatch):
    """With the bases out of the way, small files show what large ones would."""
    for name in ("_BYTES", "_OPCODES", "_OBJECTS", "_VALUES"):
        base, per_byte = getattr(parser, name)
        monkeypatch.setattr(parser, name, (base >> 8, per_byte))


@pytest.fixture
def rounds(monkeypatch):
    seen, original = [], parser._Machine._round
    monkeypatch.setattr(parser._Machine, "_round", lambda self: seen.append(1) or original(self))
    return seen


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "code", [b"\x8f", b"]", b"(", b"N", b"\x94", b"\x85", b"2", b"N0", b"]N0N0"]
)
def test_a_run_of_opcodes_that_was_compressed_is_refused_early(rounds, container, code):
    data = CONTAINERS[container](b"N" + code * (60_000 // len(code)) + b".")
    with pytest.raises(mm.FormatError, match="past the limit of"):
        mm.load(io.BytesIO(data))
    assert len(rounds) <= 8  # of 4,096 opcodes, or a whole pickle


@pytest.mark.parametrize("code", [b"\x8f", b"]", b"}", b"\x94", b"\x85", b"Q", b"]\x94"])
def test_an_object_for_each_byte_is_refused_early_though_not_compressed(rounds, code):
    with pytest.raises(mm.FormatError, match="containers and objects"):
        mm.load(io.BytesIO(zipped(b"N" + code * 1_000_000 + b".", zipfile.ZIP_STORED)))
    assert len(rounds) == 1


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("protocol", [0, 2])
def test_long_text_that_was_compressed_is_refused(container, protocol):
    with pytest.raises(mm.FormatError, match=r"past the limit of [\d,]+ bytes"):
        mm.load(io.BytesIO(CONTAINERS[container](pickle.dumps("a" * 2_000_000, protocol))))


def array_of_text(shape, data):
    return Reduces(*np.ones(1).__reduce__()[:2], (1, shape, np.dtype("S1"), False, data))


SAME_HASH = [k * (2**61 - 1) for k in range(300)]
COSTLY = {
    "dict of one hash": (pickle.dumps(dict.fromkeys(SAME_HASH)), "one hash"),
    "set of one hash": (pickle.dumps(set(SAME_HASH)), "one hash"),
    "long integers": (pickle.dumps(range(0, 1 << 400_000, 1 << 200_000)), "integer past"),
    "long names": (pickle.dumps("a" * 10_000)[:-1] + b"2\x93.", "name is too long"),
    "copied arguments": (
        b"ca\nb\nq\0(" + b"N" * 3000 + b"tq\1" + b"h\0h\1}\x92" * 3000 + b".",
        "opcodes",
    ),
    "axes": (pickle.dumps(array_of_text((9000, *[1] * 31), b"a" * 9000)), "repeats its parts"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_few_opcodes_that_would_cost_much_are_refused(case):
    data, message = COSTLY[case]
    with pytest.raises(mm.FormatError, match=message):
        mm.load(io.BytesIO(zipped(data, zipfile.ZIP_STORED)))


REAL = {
    "tensors": lambda: {f"layers.{k}.weight": torch.zeros(1) for k in range(1500)},
    "views": lambda: list(torch.zeros(1500)),
    "numbers": lambda: [list(range(30_000)), [0.5] * 5000, [None] * 5000],
    "records": lambda: [{"step": k, "loss": 0.5, "tags": [], "at": (k, 1)} for k in range(3000)],
    "scalars": lambda: list(np.arange(2000, dtype="f4")),
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("case", REAL)
def test_real_files_are_within_the_limits_even_in_gzip(case, protocol):
    torch.save(value := REAL[case](), stream := io.BytesIO(), pickle_protocol=protocol)
    for data in (stream.getvalue(), gzip.compress(stream.getvalue())):
        assert len(mm.load(io.BytesIO(data), framework="numpy")) == len(value)
