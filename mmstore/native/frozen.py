"""The bytes that a snapshot keeps from being reused or written in place."""

from typing import NamedTuple

import numpy as np

from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import as_ranges, merged
from mmstore.native.manifest import link_ranges, read_manifest
from mmstore.native.roots import Link


class Frozen(NamedTuple):
    """The bytes that a snapshot needs, and the starts of its extents."""

    ranges: Array
    starts: Array


def survey(local: LocalFile, link: Link, end: int) -> Frozen:
    """Return what the snapshot at `link` needs, in a file whose data stops at `end`."""
    try:
        manifest, chain = read_manifest(local, link, end)
        extents = manifest.checked_ranges(chain, end)
    except FormatError:
        # Nobody can tell what it needs, so nothing is reused until it is dropped.
        return Frozen(as_ranges([(0, end)]), np.zeros(1, np.int64))
    ranges = merged(np.concatenate([extents, link_ranges(chain)]))
    return Frozen(ranges, np.sort(np.append(extents[:, 0], 0)))
