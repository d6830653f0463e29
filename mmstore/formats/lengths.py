"""The length of a zip, tar or protobuf container by its records, before its end has been seen."""

import struct

from mmstore.errors import FormatError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.system.threads import CHUNK

MAX_RECORDS = 2**21  # torch.save writes three for each storage
_LOCAL = struct.Struct("<4s2xH10xI4xHH")  # magic, flags, packed size, lengths of name and extra
_CENTRAL = struct.Struct("<4s24xHHH12x")  # magic, and the lengths of name, extra and comment
_LOCAL_MAGIC, _CENTRAL_MAGIC, _DESCRIPTOR = b"PK\x03\x04", b"PK\x01\x02", b"PK\x07\x08"
_HAS_DESCRIPTOR = 8


class Walk:
    """Steps from record to record of a container, and returns where the last one ends."""

    def __init__(self, local: LocalFile) -> None:
        self._local, self._records = local, 0

    def _record(self, at: int, nbytes: int) -> bytes:
        self._records += 1
        if self._records > MAX_RECORDS:
            raise FormatError(
                f"{self._local.name} has more than the limit of {MAX_RECORDS:,} records for a "
                "compressed file. Unpack it first"
            )
        return read_bytes(self._local, at, nbytes)

    def zip(self) -> int:
        """Return the end of a zip archive's central directory."""
        at = 0
        while (header := self._record(at, _LOCAL.size)).startswith(_LOCAL_MAGIC):
            _, flags, size, name, extra = _LOCAL.unpack(header)
            at += _LOCAL.size + name + extra
            if flags & _HAS_DESCRIPTOR:
                at = self._past_descriptor(at)
            elif size == 0xFFFFFFFF:
                at += _zip64_size(read_bytes(self._local, at - extra, extra))
            else:
                at += size
        while (header := self._record(at, _CENTRAL.size)).startswith(_CENTRAL_MAGIC):
            at += _CENTRAL.size + sum(_CENTRAL.unpack(header)[1:])
        return at

    def _past_descriptor(self, start: int) -> int:
        """torch.save gives a member's size only after its data, so that has to be searched."""
        at, step = start, 4096
        while True:
            piece, found = read_bytes(self._local, at, step + len(_DESCRIPTOR) - 1), -1
            while (found := piece.find(_DESCRIPTOR, found + 1)) >= 0:
                size, after = struct.unpack("<8xI4x4s", self._record(at + found, 20))
                if size == (at + found - start) % 2**32:
                    # Its two sizes have 4 bytes each, or 8 in zip64.
                    return at + found + (16 if after in (_LOCAL_MAGIC, _CENTRAL_MAGIC) else 24)
            at, step = at + step, min(2 * step, CHUNK)

    def tar(self) -> int:
        """Return the end of a tar archive."""
        import tarfile

        at = 0
        while True:
            try:
                info = tarfile.TarInfo.frombuf(self._record(at, 512), "latin1", "strict")
            except tarfile.HeaderError:
                return at
            at += 512 + -(-max(0, info.size) // 512) * 512

    def protobuf(self) -> int:
        """Return the end of a CNTK dictionary."""
        at = 2  # past the version, all are entries: a tag, a varint and that many bytes
        while (entry := self._record(at, 6))[0] == 0x12:
            count = next((k for k in range(1, 5) if entry[k] < 0x80), 5)
            at += 1 + count + sum([(entry[1 + k] & 0x7F) << 7 * k for k in range(count)])
        return at


def _zip64_size(extra: bytes) -> int:
    """Return the packed size in the extra field of a local header, or 0 if it has none."""
    at = 0
    while at + 20 <= len(extra):
        tag, length, _, size = struct.unpack_from("<HHQQ", extra, at)
        if tag == 1:
            return int(size)
        at += 4 + length
    return 0
