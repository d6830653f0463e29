"""What the pickles of a file may cost, which is a few times what real files of its size need.

One opcode of one byte can make an object of 200, and deflate packs a thousand of those in a byte.
"""

from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.files.stream import packed_size

MAX_OPCODES = 2**25  # about a million tensors
MAX_BYTES = 2**32  # which holds any NumPy arrays too

# Each limit is a base, and so much more for each byte of the file as it is on disk. The pickle of
# a tensor has 30 opcodes and 8 objects in 90 bytes, and in 20 if someone has compressed it.
_BYTES = 16 << 20, 64
_OPCODES = 2**21, 16
_OBJECTS = 2**17, 2
_BYTES_PER_OBJECT = 4  # of the pickle itself, in which each object also has to be memoized
# A value counts each time that it occurs, since a few bytes can name a long list again.
_VALUES = 2**21, 64
_VALUES_PER_BYTE = 4


class Limits:
    """Counts what the pickles of `source` have taken. Errors do not name the file."""

    def __init__(self, source: LocalFile) -> None:
        self._source = source
        self._opcodes = self._nbytes = self._objects = self._memoized = 0

    def count(self, opcodes: int, nbytes: int, objects: int, memoized: int) -> None:
        """Add what was just read, and raise `FormatError` if that is too much."""
        self._opcodes += opcodes
        self._nbytes += nbytes
        self._objects += objects
        self._memoized += memoized
        if self._opcodes > (limit := min(MAX_OPCODES, self._scaled(*_OPCODES))):
            raise _past(limit, "opcodes")
        limit = min(self._scaled(*_OBJECTS), _OBJECTS[0] + self._nbytes // _BYTES_PER_OBJECT)
        if max(self._objects, self._memoized) > limit:
            raise _past(limit, "containers and objects")
        self.check_room(0)

    def check_room(self, nbytes: int) -> None:
        """Raise `FormatError` unless `nbytes` more of a pickle may be read into memory."""
        if self._nbytes + nbytes > (limit := self.most_bytes()):
            raise _past(limit, "bytes")

    def most_bytes(self) -> int:
        """Return how long the pickles may be."""
        return min(MAX_BYTES, self._scaled(*_BYTES))

    def most_values(self) -> int:
        """Return how many values the pickles so far may stand for."""
        # The rest of the file counts too, for the scales of quantized tensors, which become lists.
        own = _VALUES[0] + _VALUES_PER_BYTE * self._nbytes + packed_size(self._source)
        return min(own, self._scaled(*_VALUES))

    def _scaled(self, base: int, per_byte: int) -> int:
        return base + per_byte * packed_size(self._source)


def _past(limit: int, what: str) -> FormatError:
    return FormatError(
        f"its pickle is past the limit of {limit:,} {what} for a file of its size. If you trust "
        "it, load it with the framework that wrote it, and save its long lists as arrays"
    )
