"""Large copies of plain bytes."""

import numpy as np
import pytest

from mmstore.copy import host

SOURCE = np.random.default_rng(0).integers(1, 256, (20 << 20) + 7, np.uint8)


def test_pairs_of_any_size_are_copied():
    target, cuts = np.zeros_like(SOURCE), [0, 3, 70_001, 70_001, 17 << 20]
    pairs = list(zip(np.split(SOURCE, cuts), np.split(target, cuts), strict=True))
    host.copy_apart(pairs[:1] + pairs[2:])
    assert not target[:3].any() and np.array_equal(target[3:], SOURCE[3:])


def test_bytes_may_overlap_and_a_read_only_target_is_refused():
    data = SOURCE.copy()
    host.copy_bytes(data[:-5], data[5:])
    assert np.array_equal(data[5:], SOURCE[:-5])
    data.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        host.copy_bytes(SOURCE, data)
