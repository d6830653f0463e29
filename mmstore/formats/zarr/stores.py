"""What every read-only Zarr store of ours has in common."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Self

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from mmstore.errors import UnsupportedError


def as_slice(request: ByteRequest | None, size: int) -> slice:
    """Return the part of `size` bytes that Zarr asks for."""
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    offset = request.offset if isinstance(request, OffsetByteRequest) else size - request.suffix
    return slice(max(0, offset), None)


class ReadOnlyStore(Store):
    """A subclass gives `get` and `exists`, and `keys` and `children` if it can be listed."""

    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing: bool = False

    def __init__(self) -> None:
        super().__init__(read_only=True)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def keys(self, prefix: str) -> Iterator[str]:
        """Yield the keys that start with `prefix`."""
        raise NotImplementedError

    def children(self, path: str) -> Iterable[str]:
        """Return the names of the keys and the prefixes that are directly below `path`."""
        raise NotImplementedError

    def with_read_only(self, read_only: bool = False) -> Self:
        if not read_only:
            self._check_writable()
        return self

    def _check_writable(self) -> None:
        raise UnsupportedError(
            f"{self} is read-only, and does not support writing. Write through the mmstore "
            "store, or export it with mmstore.save(store, 'new.zarr')"
        )

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def set_partial_values(self, key_start_values: object) -> None:
        self._check_writable()  # abstract in Zarr 3.1.0, and since removed

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()

    async def clear(self) -> None:
        self._check_writable()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self.keys(prefix):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.children(prefix.strip("/")):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")
