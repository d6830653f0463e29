import numpy as np
import pytest

from mmstore import Desc, UnsupportedError
from mmstore.kernels.casts import cast
from mmstore.kernels.cpu import compiler, executor, prepare_gather, tuning
from tests.kernels import oracle
from tests.kernels.guarded import guarded

CASTS = [
    ("uint8", "float32"),
    ("uint8", "int64"),
    ("float16", "float32"),
    ("float32", "int8"),
    ("float64", "float32"),
    ("int16", "int16"),
    ("complex128", "complex128"),
]


def check(source, target, indices):
    src = oracle.noise(source.nbytes) & 0xFB  # no NaN, whose bits a cast may change
    expected = oracle.write(cast(oracle.read(src, source)[indices], target.dtype, None), target)
    for at_end in (True, False):
        dst = guarded(np.full(target.nbytes, oracle.GAP, np.uint8), at_end)
        prepare_gather(source, target, 0)(guarded(src, at_end, False), dst, indices)
        assert np.array_equal(dst, expected)


@pytest.mark.parametrize(("old", "new"), CASTS)
def test_rows_of_every_length_near_a_vector_or_a_line(old, new):
    indices = np.array([6, 0, 3, 3, 0, 6])
    for length in (1, 2, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 79, 80, 128, 129, 784):
        for pitch in (length, length + 3, -length):
            source = Desc((7, length), old, (pitch, 1))
            check(source, Desc((6, length), new, (abs(pitch), 1)), indices)


@pytest.mark.parametrize("is_amd", [False, True])
def test_rows_on_either_makers_processor(monkeypatch, is_amd):
    monkeypatch.setattr(compiler, "compiled", compiler.compiled.__wrapped__)
    monkeypatch.setattr(tuning, "is_amd", lambda: is_amd)
    executor._plan_gather.cache_clear()
    check(Desc((9, 785), "uint8"), Desc((3, 785), "float32"), np.array([8, 0, 4]))


def test_rows_that_threads_share(three_threads):
    indices = np.random.default_rng(0).permutation(301)
    check(Desc((301, 785), "uint8"), Desc((301, 785), "float32"), indices)


def test_equal_targets_with_different_padding_do_not_share_a_plan():
    gapped, padded = Desc.blocked((2, 3), "uint8", (4, 1), []), Desc((2, 3), "uint8", "aB4b")
    assert gapped == padded
    for target, between in ((gapped, 9), (padded, 0)):
        src, dst = np.arange(6, dtype=np.uint8), np.full(8, 9, np.uint8)
        prepare_gather(Desc((2, 3), "uint8"), target, 0)(src, dst, np.array([1, 0]))
        assert dst.tolist() == [3, 4, 5, between, 0, 1, 2, between]


def test_a_short_gather_may_overlap_its_source_and_refuses_a_read_only_target():
    run = prepare_gather(desc := Desc((3, 64), "uint8"), desc, 0)
    data, indices = np.arange(192, dtype=np.uint8), np.array([2, 0, 1])
    expected = data.reshape(3, 64)[indices].ravel()
    run(data, data, indices)
    assert np.array_equal(data, expected)
    data.flags.writeable = False
    with pytest.raises(UnsupportedError, match="read-only"):
        run(expected, data, indices)
