"""`CopyPlan`: which bytes go where, as columns. Making one moves nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import CPU, Buffer
from mmstore.contents.table import Buffers, Table
from mmstore.files.local import Readable
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import is_byte_copy
from mmstore.layout.ranges import PAGE, Range, coalesce, cut
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import address
from mmstore.system.threads import CHUNK

SUM = 16  # hexadecimal digits in one checksum
_HOST_BLOCK = 8 * CHUNK  # from which libc's memmove uses non-temporal stores


@dataclass(slots=True)
class Moves:
    """Blocks of bytes to copy as they are, to check, or both.

    A block has `sizes[r]` bytes at `starts[r]` in `files[r]`, or at that address if the file is
    `None`. It goes to `addresses[r]` unless that is 0, and must have the checksum `sums[r]` if
    there is one. `keys[r]` is what a failure is reported as.
    """

    keys: list[Any] = field(default_factory=list)
    files: list[Readable | None] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    sums: list[str | None] = field(default_factory=list)
    _seen: set[tuple[Any, int, int]] = field(default_factory=set)
    _owners: list[object] = field(default_factory=list)

    def add_located(self, buffers: Buffers, wanted: list[tuple[int, int]], *, verify: bool) -> None:
        """Add whole buffers, given the number of each and its address or 0. Keys are numbers."""
        starts, sums, block = buffers.starts, buffers.sums, buffers.block or _HOST_BLOCK
        verify = verify and buffers.file is not None
        found = sorted([(starts[number], number, out) for number, out in wanted if out or verify])
        if not found:
            return
        rows, offsets, sizes = cut([buffers.sizes[number] for _, number, _ in found], block)
        firsts, numbers, outs = np.array(found, np.int64).reshape(-1, 3)[rows].T
        self.keys += (keys := numbers.tolist())
        self.files += [buffers.file] * len(keys)
        self.starts += (firsts + offsets).tolist()
        self.sizes += sizes.tolist()
        self.addresses += np.where(outs, outs + offsets, 0).tolist()
        digits = zip(keys, (offsets // block * SUM).tolist(), strict=True)
        self.sums += [sums[number][at : at + SUM] if verify else None for number, at in digits]

    def add(self, key: Any, buffer: Buffer, wanted: Range, out: int, *, verify: bool) -> None:
        """Add the blocks that hold a range of any buffer. With `out` the range starts at 0."""
        with FORK_GUARD:  # or an `append` could come between the two
            stored, nbytes = buffer.stored(), buffer.nbytes
        # A buffer that has grown has more in its last block than `out` has room for.
        if out and (stored is None or stored.shadowed or nbytes != wanted[1]):
            self._owners.append(data := buffer.data)
            self._add(key, None, address(data), wanted[1], _HOST_BLOCK, wanted, out, ())
            out = 0
        if stored:
            self._owners.append(stored.pin)
            sums = stored.sums if verify else ()
            self._add(key, stored.source, stored.start, nbytes, stored.block, wanted, out, sums)

    def batches(self) -> list[slice]:
        """Return the runs of blocks that follow one another in a file."""
        files = list(map(id, self.files))
        return coalesce(self.starts, self.sizes, CHUNK, gap=PAGE - 1, keys=files)

    def _add(
        self,
        key: Any,
        file: Readable | None,
        start: int,
        nbytes: int,
        block: int,
        wanted: Range,
        out: int,
        sums: Sequence[str | None],
    ) -> None:
        for at in range(wanted[0] - wanted[0] % block, wanted[1], block) if sums or out else ():
            expected = sums[at // block] if sums else None
            if (expected or out) and (key, at, out) not in self._seen:
                self._seen.add((key, at, out))
                self.keys.append(key)
                self.files.append(file)
                self.starts.append(start + at)
                self.sizes.append(min(block, nbytes - at))
                self.addresses.append(out and out + at)
                self.sums.append(expected)


class CopyPlan(NamedTuple):
    """`moves`, and the positions of the tensors that need more than those: their `repacks`."""

    moves: Moves
    repacks: list[int]


def plan_read(table: Table, outs: Mapping[int, int], *, verify: bool) -> Moves:
    """Return the moves that check `table`, and copy the buffers in `outs` to those addresses."""
    moves, buffers = Moves(), table.buffers
    starts, sizes = buffers.starts, buffers.sizes
    whole = {
        number: outs[number] if number in outs else 0  # noqa: SIM401, which would be a call
        for number, desc in zip(table.numbers, table.descs, strict=True)
        if starts[number] and (number in outs or desc.nbytes == sizes[number])
    }
    moves.add_located(buffers, list(whole.items()), verify=verify)
    for row, number in enumerate(table.numbers):
        if number not in whole:
            view = table.view(row)
            wanted = (0, sizes[number]) if number in outs else (view.offset, view.stop)
            moves.add(number, view.buffer, wanted, outs.get(number, 0), verify=verify)
    return moves


def plan_copy(
    table: Table, rows: Sequence[int], descs: Sequence[Desc], addresses: Sequence[int]
) -> CopyPlan:
    """Return how `rows` of a table get to `addresses`, laid out as `descs`.

    An address of 0 stands for a destination that only a repack can fill. Nothing is verified.
    """
    moves, buffers, located, repacks = Moves(), table.buffers, [], []
    olds = [table.descs[row] for row in rows]
    keys = list(zip(map(id, olds), map(id, descs), strict=True))  # a model has few distinct ones
    distinct = dict(zip(keys, zip(olds, descs, strict=True), strict=True))
    alike = {key: is_byte_copy(*pair) for key, pair in distinct.items()}
    for index, (row, out, key) in enumerate(zip(rows, addresses, keys, strict=True)):
        number, nbytes = table.numbers[row], olds[index].nbytes
        is_here = buffers.starts[number] or buffers[number].device == CPU
        if not (out and is_here and alike[key] and nbytes == buffers.sizes[number]):
            repacks.append(index)
        elif buffers.starts[number]:
            located.append((number, out))
        else:
            moves.add(number, buffers[number], (0, nbytes), out, verify=False)
    moves.add_located(buffers, located, verify=False)
    return CopyPlan(moves, repacks)
