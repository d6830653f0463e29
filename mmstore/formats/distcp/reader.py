"""The records of a checkpoint, each of which is what `torch.save` writes, put together."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.encoder import Encoder
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import (
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    label,
    map_references,
    parts,
)
from mmstore.contents.unknown import unknown_node
from mmstore.copy.gather import gather
from mmstore.errors import CorruptError, FormatError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.formats.base import (
    LEAVE_OUT,
    CheckedFileBuffer,
    CheckedLazyBuffer,
    lazy_items,
    read_pieces,
    refused,
)
from mmstore.formats.boxes import read_boxes
from mmstore.formats.distcp.metadata import Entry, Key, Record, read_metadata
from mmstore.formats.pytorch.files import read_zip
from mmstore.formats.sharded.index import Box
from mmstore.formats.sharded.slices import overlap_of
from mmstore.formats.unpickling.builder import naming
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array
from mmstore.system.file import Bytes, File, cut_short

_MAX_GAPS = 2**20  # in lists, where torch has dropped an empty dict
_TRANSFORMED = (
    "was compressed by an extension of torch's. If you trust the checkpoint, make one file of it "
    "with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
)
_DIFFERENT = (
    "differs between the ranks, which each wrote their own. Load it on each rank with "
    "torch.distributed.checkpoint"
)


def read(name: str, metadata: list[str], mode: str) -> Contents:
    """Return the checkpoint called `name`. A tensor's records are parsed when it is asked for."""
    entries, sizes = read_metadata(name, metadata)
    records = _Records(name, os.path.dirname(metadata[0]), sizes, mode)
    makers: dict[str, Callable[[], Item]] = {}

    def add(path: tuple[Key, ...], make: Callable[[], Item]) -> TensorRef:
        key = label(path)
        if key in makers:  # only if a key has a slash
            key = f"{key}#{len(makers)}"
        makers[key] = make
        return TensorRef(key)

    def value(entry: Entry) -> Node:
        if entry.records[0].is_transformed:
            return unknown_node("value", _TRANSFORMED)
        if not records.agree(entry):
            return unknown_node("value", _DIFFERENT)
        inner = records.parse(entry.records[0])
        refs = {
            key: add((*entry.path, key), functools.partial(records.item, inner, key))
            for key in inner.items
        }
        return map_references(inner.whole_structure(), lambda ref: refs[ref.name])

    nest = _Nest(name)
    for entry in entries:
        whole = functools.partial(records.tensor, entry)
        nest.put(entry.path, value(entry) if entry.shape is None else add(entry.path, whole))
    return Contents(lazy_items(makers, lambda key: makers[key]()), nest.node(nest.top), name=name)


class _Nest:
    """Dicts of nodes. One whose keys are integers stands for a list."""

    def __init__(self, name: str) -> None:
        self.top: dict[Key, Any] = {}
        self._name, self._gaps = name, 0

    def put(self, path: tuple[Key, ...], node: Node) -> None:
        inside: Any = self.top
        for depth, key in enumerate(path, 1):
            if type(inside) is not dict or type(next(iter(inside), key)) is not type(key):
                raise self._invalid(f"{label(path)!r:.200} is inside another value")
            if depth == len(path) and key in inside:
                raise self._invalid(f"{label(path)!r:.200} is there twice")
            inside = inside.setdefault(key, node if depth == len(path) else {})

    def node(self, value: Any) -> Node:
        if type(value) is not dict:
            return value  # type: ignore[no-any-return]
        nodes = {key: self.node(part) for key, part in value.items()}
        if type(next(iter(nodes), "")) is int:
            self._gaps += (count := max(nodes) + 1) - len(nodes)
            if self._gaps > _MAX_GAPS:
                raise self._invalid(f"its lists lack more than {_MAX_GAPS:,} items")
            return SequenceNode("list", [nodes.get(at) for at in range(count)])
        return _dict(_as_scheduler(_as_optimizer(nodes)))

    def _invalid(self, cause: str) -> FormatError:
        return FormatError(f"{self._name}: its metadata is invalid: {cause}. Copy it again")


def _dict(nodes: dict[Any, Node], kind: str = "dict") -> Node:
    return MappingNode(kind, [(Encoder().encode(key), node) for key, node in nodes.items()])


def _as_optimizer(nodes: dict[Any, Node]) -> dict[Any, Node]:
    """Undo what flattening does to an optimizer's state: it drops an empty dict, and makes text of
    the numbers of the parameters. With those, `load_state_dict` would silently match no state.
    """
    groups = [parts(group) for group in parts(nodes.get("param_groups")).values()]
    state = nodes.get("state", _dict({}))
    if not (groups and all("params" in g for g in groups) and isinstance(state, MappingNode)):
        return nodes
    numbers = {str(n): n for g in groups for n in parts(g["params"]).values() if type(n) is int}
    state = _dict({numbers.get(key, key): node for key, node in parts(state).items()})
    return {**nodes, "state": state} if "state" in nodes else {"state": state, **nodes}


def _as_scheduler(nodes: dict[Any, Node]) -> dict[Any, Node]:
    """Give `MultiStepLR` its numbers back. No epoch equals a text, so its rate would never fall."""
    if "last_epoch" not in nodes or not isinstance(nodes.get("milestones"), MappingNode):
        return nodes
    counts = parts(nodes["milestones"])
    if not all(re.fullmatch(r"\d{1,18}(\.\d{1,20})?", str(key)) for key in counts):
        return nodes
    epochs = {(float if "." in str(key) else int)(key): node for key, node in counts.items()}
    return {**nodes, "milestones": _dict(epochs, "counter")}


class _Window(LocalFile):
    """One record of `whole`, as a file to parse."""

    def __init__(self, whole: LocalFile, record: Record) -> None:
        super().__init__(whole.file, whole.mode, record.start)
        self.whole, self._size = whole, record.nbytes

    def size(self) -> int:
        return self._size

    def read_into(self, out: Bytes, offset: int) -> None:
        if offset + len(out) > self._size:
            raise cut_short(self.name, self.base + self._size, self.base + offset + len(out))
        self.whole.read_into(out, self.base + offset)

    def locate(self, start: int, nbytes: int) -> tuple[int, object]:
        return self.whole.locate(self.base + start, nbytes)


class _Records:
    """The data files. All are opened at once, so that a later save cannot mix with this one."""

    def __init__(self, name: str, directory: str, sizes: dict[str, int], mode: str) -> None:
        self._name, self._mode = name, mode
        self._files: dict[str, LocalFile] = {}
        for file, end in sizes.items():
            if not os.path.isfile(path := os.path.join(directory, file)):
                raise CorruptError(f"{path!r}, a part of the checkpoint, is missing. Copy it again")
            local = self._files[file] = LocalFile(File.open_regular(path), mode)
            if local.size() < end:
                raise cut_short(path, local.size(), end)
            local.drop_descriptor()  # there may be more ranks than a process has descriptors

    def parse(self, record: Record) -> Contents:
        """Return what one record holds."""
        with naming(window := _Window(self._files[record.file], record)):
            return read_zip(window, functools.partial(FileBuffer, window))

    def agree(self, entry: Entry) -> bool:
        """Return whether the ranks that wrote the same part of `entry` wrote the same bytes."""
        return all(
            one.nbytes == other.nbytes
            and all(map(np.array_equal, self._pieces(one), self._pieces(other)))
            for one, other in entry.copies
        )

    def _pieces(self, record: Record) -> Iterator[Array]:
        return read_pieces(self._files[record.file], record.start, record.nbytes)

    def item(self, inner: Contents, name: str) -> Item:
        """Return a tensor of a record, as a part of its whole file."""
        item = inner.items[name]
        return item._replace(view=item.view._replace(buffer=_in_whole_file(item.view.buffer)))

    def tensor(self, entry: Entry) -> Item:
        """Return a whole tensor. One slice is mapped, and several are copied together on use."""
        assert entry.shape is not None
        try:
            if not self.agree(entry):
                title = f"{self._name}: tensor {label(entry.path)!r:.200}"
                raise UnsupportedError(f"{title} {_DIFFERENT}. {LEAVE_OUT}")
            first = self._slice(entry, 0)
        except UnsupportedError as error:
            return refused(self._name, Desc(entry.shape, "uint8"), str(error))
        if first.view.desc.shape == entry.shape:
            return first
        desc = Desc(entry.shape, first.view.desc.dtype)

        @functools.cache
        def view(index: int) -> View:
            found = self._slice(entry, index).view if index else first.view
            if found.desc.dtype != desc.dtype:
                raise self._misplaced(entry, index)
            return found

        def check() -> bool | None:
            verdicts = [view(piece.rank).buffer.check() for piece in entry.slices]
            return False if False in verdicts else None if None in verdicts else True

        read = functools.partial(read_boxes, desc, functools.partial(_assemble, entry, view))
        buffer = CheckedLazyBuffer(self._name, desc.nbytes, self._mode, read, check)
        return first._replace(view=View(desc, buffer))

    def _slice(self, entry: Entry, index: int) -> Item:
        title = f"{self._name}: tensor {label(entry.path)!r:.200}"
        if entry.records[index].is_transformed:
            raise UnsupportedError(f"{title} {_TRANSFORMED}")
        inner = self.parse(entry.records[index])
        if not isinstance(inner.structure, TensorRef):
            raise UnsupportedError(
                f"{title} is not a plain dense tensor, or is damaged. If you trust the checkpoint, "
                "load it with torch.distributed.checkpoint"
            )
        item = self.item(inner, inner.structure.name)
        if entry.slices and item.view.desc.shape != entry.slices[index].shape:
            raise self._misplaced(entry, index)
        return item._replace(kind="torch", role=None)

    def _misplaced(self, entry: Entry, index: int) -> FormatError:
        return CorruptError(
            f"{self._name}: {entry.records[index].file!r} does not have the slice of "
            f"{label(entry.path)!r:.200} that the metadata says. Copy all the files of one save"
        )


def _in_whole_file(buffer: Buffer) -> Buffer:
    if not (isinstance(buffer, FileBuffer) and isinstance(window := buffer.local, _Window)):
        return buffer
    return CheckedFileBuffer(window.whole, window.base + buffer.start, buffer.nbytes, buffer.check)


def _assemble(
    entry: Entry, view: Callable[[int], View], boxes: list[tuple[Shape, Shape]], out: Array
) -> None:
    rest = out.view(view(0).desc.dtype)
    for corner, shape in boxes:
        box, rest = rest[: math.prod(shape)].reshape(shape), rest[math.prod(shape) :]
        for piece in entry.slices:
            if found := overlap_of(piece, Box(corner, shape)):
                source = tuple([range(at, at + n) for at, n in zip(*found.in_piece, strict=True)])
                target = tuple([slice(at, at + n) for at, n in zip(*found.in_box, strict=True)])
                box[target] = gather(view(piece.rank), source)
