"""What `save(..., options=)` may say about a Zarr export, and the chunks and codecs that follow."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from mmstore.errors import UnsupportedError
from mmstore.formats.zarr.grid import cell_shape
from mmstore.formats.zarr.hierarchy import Document, codec
from mmstore.layout.desc import Desc, Shape

# The levels of each compressor, and its default.
_LEVELS = {"zstd": (range(-7, 23), 1), "blosc": (range(10), 1), "gzip": (range(10), 1)}
_MAX_CHUNK = 1 << 30  # Blosc takes less than 2 GiB
_MAX_IN_SHARD = 1 << 16


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    """Sizes are upper bounds, before compression. `None` turns compression or sharding off."""

    compression: str | None = "zstd"
    level: int | None = None
    chunk_bytes: int = 1 << 20
    shard_bytes: int | None = 32 << 20

    @classmethod
    def parse(cls, options: Mapping[str, Any], path: str) -> Self:
        """Return the options, or raise `UnsupportedError` that says what there is to choose."""

        def check(name: str, valid: bool, need: str) -> None:
            if not valid:
                raise UnsupportedError(
                    f"{path}: the Zarr option {name!r} must be {need}, got {getattr(self, name)!r}"
                )

        def check_number(name: str, allowed: range) -> None:
            value = getattr(self, name)
            need = f"an integer from {allowed[0]:,} to {allowed[-1]:,}"
            check(name, type(value) is int and value in allowed, need)

        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in names]:
            raise UnsupportedError(
                f"{path}: Zarr has no option {unknown[0]!r}; its options are {', '.join(names)}"
            )
        self = cls(**options)
        check("compression", self.compression in [*_LEVELS, None], f"{', '.join(_LEVELS)} or None")
        if self.level is not None:
            check("level", self.compression is not None, "left out when there is no compression")
            check_number("level", _LEVELS[str(self.compression)][0])
        check_number("chunk_bytes", range(1, _MAX_CHUNK + 1))
        if self.shard_bytes is not None:
            check_number("shard_bytes", range(1, 1 << 40))
        return self

    def layout(self, desc: Desc) -> tuple[Shape, list[Document]]:
        """Return the shape of what each key holds, which is one row-major run, and the codecs."""
        chunk = cell_shape(desc, self.chunk_bytes)
        plain, checksum = codec("bytes", endian="little"), codec("crc32c")
        codecs = [plain, *self._compressor(desc.dtype.itemsize), checksum]
        room = min(self.shard_bytes or 0, Desc(chunk, desc.dtype).nbytes * _MAX_IN_SHARD)
        shard = cell_shape(desc, room, chunk)
        if shard == chunk:  # an index of one chunk would only cost a second read
            return chunk, codecs
        index = {"index_codecs": [plain, checksum], "index_location": "end"}
        return shard, [codec("sharding_indexed", chunk_shape=chunk, codecs=codecs, **index)]

    def string_codecs(self) -> list[Document]:
        """Return the codecs for an array of strings."""
        return [{"name": "vlen-utf8", "configuration": {}}, *self._compressor(1), codec("crc32c")]

    def _compressor(self, width: int) -> list[Document]:
        if self.compression is None:
            return []
        level = _LEVELS[self.compression][1] if self.level is None else self.level
        if self.compression == "blosc":
            shuffle = {"shuffle": "shuffle", "typesize": width, "blocksize": 0}
            return [codec("blosc", cname="zstd", clevel=level, **shuffle)]
        more = {"checksum": False} if self.compression == "zstd" else {}
        return [codec(self.compression, level=level, **more)]
