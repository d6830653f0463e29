"""CRC-32C, by instruction and by tables, against published values and Google's library."""

import functools

import google_crc32c
import numpy as np
import pytest

from mmstore.kernels.cpu import crc32c
from tests.kernels import oracle
from tests.kernels.guarded import guarded


@pytest.fixture(scope="module", params=["fastest", "tables"])
def extend(request):
    return crc32c.extend if request.param == "fastest" else crc32c.compile_extend(None)


def test_the_examples_of_iscsi(extend):
    examples = [bytes(32), b"\xff" * 32, bytes(range(32)), bytes(range(31, -1, -1))]
    found = [extend(0, data) for data in examples]
    assert found == [0x8A9136AA, 0x62A8AB43, 0x46DD794E, 0x113FDB5C]


@pytest.mark.parametrize("at_end", [True, False])
def test_every_length_near_a_step_stays_inside_its_buffer(extend, at_end):
    noise, start = oracle.noise(1 << 20), 0xFFFFFFFF
    centres = (9, 768, 1536, 12288, 12288 + 768, 24576, len(noise) - 9)
    for length in (centre + k for centre in centres for k in range(-9, 10)):
        expected = google_crc32c.extend(start, noise[:length].tobytes())
        assert extend(start, guarded(noise[:length], at_end, writable=False)) == expected, length
        start = expected


def test_pieces_sum_to_the_whole(extend):
    data = oracle.noise(100_000)
    pieces = np.split(data, np.sort(np.random.default_rng(0).integers(len(data), size=12)))
    assert functools.reduce(extend, pieces, 0) == google_crc32c.value(data.tobytes())


def test_an_array_counts_in_bytes_and_must_be_contiguous():
    words = np.arange(100, dtype=np.int64)
    assert crc32c.extend(0, words) == google_crc32c.value(words.tobytes())
    with pytest.raises(ValueError, match="contiguous"):
        crc32c.extend(0, words[::-1])
