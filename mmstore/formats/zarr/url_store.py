"""Zarr's store for a URL, with the retries and the errors of any other read from a URL."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from zarr.abc.store import ByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import FsspecStore

from mmstore.files.fsspec import pause_after

T = TypeVar("T")


class UrlStore(FsspecStore):
    """An `FsspecStore` that waits out transient faults, and reads a server that ignores Range."""

    _whole: tuple[str, Buffer] | None = None  # the last shard that came whole for a part of it

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        get = super().get
        if isinstance(byte_range, RangeByteRequest):
            part, nbytes = (
                slice(byte_range.start, byte_range.end),
                byte_range.end - byte_range.start,
            )
        elif isinstance(byte_range, SuffixByteRequest):
            part, nbytes = slice(-byte_range.suffix, None), byte_range.suffix
        else:
            return await self._retried(key, lambda: get(key, prototype, byte_range))
        if (whole := self._whole) and whole[0] == key:
            return whole[1][part]
        data = await self._retried(key, lambda: get(key, prototype, byte_range))
        if data is None or len(data) <= nbytes:
            return data
        self._whole = key, data
        return data[part]

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        list_dir = super().list_dir

        async def names() -> list[str]:
            return [name async for name in list_dir(prefix)]

        for name in await self._retried(prefix, names):
            yield name

    async def _retried(self, key: str, call: Callable[[], Awaitable[T]]) -> T:
        attempts = itertools.count()
        while True:
            try:
                return await call()
            except Exception as error:
                await asyncio.sleep(pause_after(f"{self.path}/{key}", error, next(attempts)))
