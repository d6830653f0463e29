"""The values of a pickle to `Contents`, exactly as `save` would store them."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmstore.buffers.base import View, view_of_array
from mmstore.buffers.lazy import Decoded
from mmstore.contents.scalars import Atom
from mmstore.contents.table import Contents
from mmstore.contents.tree import Items, Node, Path
from mmstore.errors import Error, FormatError
from mmstore.files.local import Image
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


def contents_of(value: Any, source: Image) -> Contents:
    """Return the contents of what was unpickled from `source`, whose tensors are `Tensor`s."""
    try:
        return dataclasses.replace(_Unpickled(value, source).contents, name=source.name)
    except Error:
        raise
    except ValueError as error:  # such as a key with more digits than Python will print
        raise FormatError(f"its structure is invalid ({error!r:.200})") from None


def held(data: Any, source: Image, start: int = 0, nbytes: int = -1) -> Decoded:
    """Return memory for bytes that came out of `source`, which is as writable as that is."""
    return Decoded.holding(source.name, np.frombuffer(data, np.uint8, nbytes, start), source.mode)


@contextmanager
def naming(source: Image) -> Iterator[None]:
    """Put the name of `source` before any error that lacks it."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(source.name):
            error.args = (f"{source.name}: {error}",)
        raise


class _Unpickled(Flattened):
    def __init__(self, value: Any, source: Image) -> None:
        self._source = source
        self._tensors: dict[int, Tensor] = {}
        super().__init__(value)

    def other(self, value: Any, path: Path) -> Node:
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, Size):
            return Items("torch.Size", [self.encode(size, path) for size in value])
        if isinstance(value, Whole):
            return self._object(value, whole(value.kind, value.fields, id, None), path)
        if isinstance(value, np.ndarray):
            if id(value) not in self._tensors:
                view = view_of_array(value)
                memory = held(view.bytes(), self._source)
                self._tensors[id(value)] = Tensor(View(view.desc, memory))
            return self._tensor(self._tensors[id(value)], path)
        return super().other(value, path)

    def _plain(self, value: Any, path: Path) -> Node:
        return value if isinstance(value, Atom) else super()._plain(value, path)
