"""The values of a pickle to `Contents`, exactly as `save` would store them."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmstore.buffers.base import View, view_of_array
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.contents.tree import Node, Path, SequenceNode
from mmstore.errors import Error, FormatError
from mmstore.files.local import LocalFile
from mmstore.state.adapters.builtin import whole
from mmstore.state.flatten import Flattened
from mmstore.tensor.tensor import Tensor


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Whole:
    """A value of a framework that is stored as `fields`, such as a sparse tensor."""

    kind: str
    fields: dict[str, Any]


def contents_of(value: Any, source: LocalFile) -> Contents:
    """Return the contents of what was unpickled from `source`, whose tensors are `Tensor`s."""
    try:
        return dataclasses.replace(_Unpickled(value, source).contents, name=source.name)
    except Error:
        raise
    except ValueError as error:  # such as a key with more digits than Python will print
        raise FormatError(f"its structure is invalid ({error!r:.200})") from None


def held(data: Any, source: LocalFile, start: int = 0, nbytes: int = -1) -> LazyBuffer:
    """Return memory for bytes that came out of `source`, which is as writable as that is."""
    return LazyBuffer.holding(
        source.name, np.frombuffer(data, np.uint8, nbytes, start), source.mode
    )


@contextmanager
def naming(source: LocalFile) -> Iterator[None]:
    """Put the name of `source` before any error that lacks it."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(source.name):
            error.args = (f"{source.name}: {error}",)
        raise


class _Unpickled(Flattened):
    def __init__(self, value: Any, source: LocalFile) -> None:
        self._source = source
        self._tensors: dict[int, Tensor] = {}
        super().__init__(value)

    def other(self, value: Any, path: Path) -> Node:
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, Size):
            return SequenceNode("torch.Size", [self.encode(size, path) for size in value])
        if isinstance(value, Whole):
            return self._object(value, whole(value.kind, value.fields, id, None), path)
        if isinstance(value, np.ndarray):
            if id(value) not in self._tensors:
                view = view_of_array(value)
                buffer = held(view.bytes(), self._source)
                self._tensors[id(value)] = Tensor(View(view.desc, buffer))
            return self._tensor(self._tensors[id(value)], path)
        return super().other(value, path)

    def _plain(self, value: Any, path: Path) -> Node:
        return value if isinstance(value, Scalar) else super()._plain(value, path)
