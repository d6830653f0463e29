"""Repacks give the bytes that real oneDNN gave, for every layout that it has."""

import hashlib
import math

import numpy as np
import pytest

from mmstore import Desc
from mmstore.kernels import cpu
from tests.kernels.oracle import GAP
from tests.layout.fixture import ONEDNN

PARTS = 4


def check_tags(prepare, names):
    for name in names:
        for dims, nbytes, _, _, digest in ONEDNN["tags"][name]["cases"]:
            plain, tagged = Desc(dims, "int32"), Desc(dims, "int32", name)
            values = np.arange(1, math.prod(dims) + 1, dtype="<i4")
            packed, back = np.full(nbytes, GAP, np.uint8), np.full(values.nbytes, GAP, np.uint8)
            prepare(plain, tagged)(values.view(np.uint8), packed)
            assert hashlib.sha256(packed).hexdigest() == digest, tagged
            words = packed.view("<i4")
            words[words == 0] = -1  # padding must not be trusted
            prepare(tagged, plain)(packed, back)
            assert np.array_equal(back.view("<i4"), values), tagged


@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_in_both_directions(part):
    check_tags(cpu.prepare, list(ONEDNN["tags"])[part::PARTS])


def test_a_sample_on_every_executor(prepare):
    check_tags(prepare, list(ONEDNN["tags"])[::19])
