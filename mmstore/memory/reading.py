"""Making `Contents` ready to be read: received, verified, and copied where they are wanted."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mmstore.errors import BusyError, CorruptError, FormatError, UnsupportedError
from mmstore.layout.dtypes import Array
from mmstore.memory.blocks import Block, blocks_of, read_all
from mmstore.memory.bulk import copy_bytes
from mmstore.memory.channels import Channel, temporary_image
from mmstore.memory.contents import Contents
from mmstore.memory.decoded import Decoded
from mmstore.memory.files import round_up
from mmstore.memory.images import ImageMemory
from mmstore.memory.view import CACHE_LINE, Memory, Stored, View, address
from mmstore.memory.workers import run_all, threads_for

_HOLD_IN_MEMORY = 128 << 20  # a channel's bytes wait in a temporary file when there are more


class StaleError(BusyError):
    """A checksum failed because a writer has since changed the tensor."""


def read_blocks(
    wanted: Iterable[tuple[Memory, int, int]], outs: Mapping[Memory, Array], *, verify: bool
) -> set[Memory]:
    """Check ranges of memories against their checksums, and return those that fail.

    A memory that has a buffer in `outs` is read into it on the way, and must be wanted whole.
    """
    blocks: dict[tuple[int, int], Block] = {}
    for memory, start, stop in wanted:
        stored, out = memory.stored(), outs.get(memory)
        if out is not None and (stored is None or stored.shadowed):
            copy_bytes(memory.data, out)
            out = None
        if stored:
            if out is not None and not (out.size == memory.nbytes and out.flags.carray):
                raise ValueError("a buffer must be writable, flat and as long as its memory")
            at = None if out is None else address(out)
            for block in blocks_of(memory, stored, memory.nbytes, (start, stop), at, verify=verify):
                blocks[id(memory), block.start] = block
    return read_all(blocks.values())


def fetch(
    contents: Contents, outs: Mapping[Memory, Array] | None = None, *, verify: bool = True
) -> None:
    """Make every tensor of `contents` ready to be read, and fill `outs` with whole memories.

    Raises `CorruptError` that names the damaged tensors, and warns once of unsealed ones.
    """
    outs = outs or {}
    views = {name: item.view for name, item in contents.items.items()}
    if contents.receive:
        receive, contents.receive = contents.receive, None
        receive({**_holding_space(contents, outs), **outs})
        outs = {memory: out for memory, out in outs.items() if isinstance(memory, Decoded)}
    wanted = [
        (view.memory, 0, view.memory.nbytes) if view.memory in outs else _range(view)
        for view in views.values()
    ]
    damaged = read_blocks(wanted, outs, verify=verify)
    if verify:
        verdicts = check_all({view.memory for view in views.values()})
        damaged.update(memory for memory, verdict in verdicts.items() if verdict is False)
    if damaged:
        names = listing([name for name, view in views.items() if view.memory in damaged])
        if all(memory.is_stale() for memory in damaged):
            raise StaleError(
                f"{contents.name}: a writer has changed {names} in place, so it cannot be "
                "verified. Open the file again, call refresh() on its store, or read a snapshot"
            )
        raise CorruptError(
            f"{contents.name}: the checksum does not match for {names}. Copy the file again; "
            "mmstore.load(file, select=...) can still read the other tensors"
        )
    if verify:
        _warn_of_unsealed(contents.name, views)


def check_all(memories: Iterable[Memory], *, thorough: bool = False) -> dict[Memory, bool | None]:
    """Return what `check` says of each memory that can have a foreign format's checksum.

    If `thorough`, bytes that cannot be decoded fail as well, whether or not they have one.
    """
    checked = [
        memory
        for memory in memories
        if type(memory).check is not Memory.check or (thorough and isinstance(memory, Decoded))
    ]
    verdicts: dict[Memory, bool | None] = {}

    def work(memory: Memory) -> None:
        try:
            verdicts[memory] = memory.check()
            if thorough and verdicts[memory] is None and isinstance(memory, Decoded):
                memory.try_decoding()
        except (FormatError, UnsupportedError) as error:
            if not thorough:
                raise
            verdicts[memory] = False if isinstance(error, FormatError) else None

    if checked:
        run_all(lambda: work, checked, threads_for(sum([memory.nbytes for memory in checked])))
    return verdicts


def listing(names: Sequence[str], limit: int = 20) -> str:
    """Return some tensors' names for a message.

    >>> listing(["a", "b", "c"], 2)
    "'a', 'b' and 1 more"
    """
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest


def warn(message: str) -> None:
    """Issue a warning that points at the line that called mmstore."""
    package, frame, level = Path(__file__).parents[1], sys._getframe(), 1
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _range(view: View) -> tuple[Memory, int, int]:
    return view.memory, view.offset, view.stop


def _warn_of_unsealed(source: str, views: Mapping[str, View]) -> None:
    names = [name for name, view in views.items() if (s := view.memory.stored()) and s.unsealed]
    if names:
        warn(
            f"{source}: {listing(names)} cannot be verified, being unsealed: a writer is changing "
            "it in place, or was killed while it did. Opening the file with mode 'r+' and closing "
            "it seals what is there"
        )


def _holding_space(contents: Contents, outs: Mapping[Memory, Array]) -> dict[Memory, Array]:
    """Return buffers in which a channel's bytes can wait to be verified."""
    memories = {item.view.memory for item in contents.items.values()} - outs.keys()
    if sum(memory.nbytes for memory in memories) <= _HOLD_IN_MEMORY:
        return {memory: np.empty(memory.nbytes, np.uint8) for memory in memories}
    image, size, spaces = temporary_image(contents.name), 0, {}
    for memory in memories:
        spaces[memory] = ImageMemory(image, size, memory.nbytes)
        size += round_up(memory.nbytes, CACHE_LINE)
    image.file.reserve_mapped(0, size)
    return {memory: space.data for memory, space in spaces.items()}


class Incoming(Memory):
    """Bytes that lie at `start` in a channel. They have no `data` until they are received."""

    __slots__ = ("_nbytes", "checks", "name", "start")

    def __init__(self, name: str, start: int, nbytes: int) -> None:
        self.name, self.start, self._nbytes = name, start, nbytes
        self.checks: Stored | None = None

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def stored(self) -> Stored | None:
        return self.checks

    def read_into(self, out: Array, offset: int) -> None:
        """Serve as the file that `checks` describes."""
        np.copyto(out, self._data[offset : offset + out.size])


def receive_all(channel: Channel, buffers: Mapping[Memory, Array], end: int) -> None:
    """Read each `Incoming` memory into its buffer, and skip what else there is before `end`."""
    memories = sorted((m for m in buffers if isinstance(m, Incoming)), key=lambda m: m.start)
    for memory in memories:
        memory._data = buffers[memory]
        if memory.nbytes:
            channel.read_into(memory._data, memory.start)
    channel.read_into(bytearray(), end)
