"""The tar archive of torch 0.1, in which the first of torchvision's weights are still served."""

import io
import struct
import tarfile
from typing import IO, Any

from mmstore.buffers.base import Buffer
from mmstore.contents.table import Contents
from mmstore.errors import Error, FormatError
from mmstore.files.local import LocalFile
from mmstore.files.stream import FileStream
from mmstore.formats.base import Locate
from mmstore.formats.pytorch.constructors import Unpickling, storage_id
from mmstore.formats.unpickling.builder import typed
from mmstore.formats.unpickling.parser import Limits, parse
from mmstore.layout.desc import MAX_RANK
from mmstore.system.file import cut_short

_DAMAGE = (tarfile.TarError, struct.error, ValueError, TypeError, LookupError, ArithmeticError)


def read_tar(source: LocalFile, locate: Locate) -> Contents:
    """Return the contents of the members `storages`, `tensors` and `pickle`."""
    try:
        return _unpickling(source, locate).contents()
    except Error:
        raise
    except _DAMAGE as error:
        raise FormatError(
            f"its tar archive is cut short or invalid ({error!r:.200}). Copy or download it again"
        ) from None


def _unpickling(source: LocalFile, locate: Locate) -> Unpickling:
    with tarfile.open(fileobj=FileStream(source), mode="r:") as archive:
        starts = {member.name: member.offset_data for member in archive}
    stream, size = io.BufferedReader(FileStream(source)), source.size()
    limits = Limits(source)
    buffers: dict[str, Buffer] = {}
    storages: dict[int, tuple[Any, ...]] = {}  # by key, as a later version would describe them

    def record(kind: type) -> Any:
        return typed(parse(stream, size, limits).root, kind)

    stream.seek(starts["pickle"])
    unpickling = Unpickling(source, parse(stream, size, limits), buffers.__getitem__)
    stream.seek(starts["storages"])
    for _ in range(record(int)):
        key, _, kind = record(tuple)
        (count,) = _numbers(stream, 1)
        storages[key] = ("storage", kind, str(typed(key, int)), None, count)
        nbytes = count * storage_id(storages[key]).dtype.itemsize
        if stream.tell() + nbytes > size:
            raise cut_short(source.name, size, stream.tell() + nbytes)
        buffers[str(key)] = locate(stream.seek(nbytes, 1) - nbytes, nbytes)
    for key, base, start, count in record(list):
        storages[typed(key, int)] = (*storages[typed(base, int)][:5], (key, start, count))
    stream.seek(starts["tensors"])
    for _ in range(record(int)):
        key, base, _ = record(tuple)
        (rank,) = struct.unpack("<i4x", stream.read(8))
        if not 0 <= rank <= MAX_RANK:
            raise ValueError(f"a tensor has {rank} axes")
        shape, strides, (offset,) = (_numbers(stream, n) for n in (rank, rank, 1))
        # There were no scalars then, and no axes meant no elements.
        layout = (offset, shape, strides) if rank else (0, (0,), (1,))
        unpickling.define(str(typed(key, int)), storages[typed(base, int)], *layout)
    return unpickling


def _numbers(stream: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", stream.read(8 * count))
