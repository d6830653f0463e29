"""DCP's flat keys, and planners that keep a state dict's own keys and never pickle."""

import collections
import dataclasses
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    WriteItem,
    WriteItemType,
)

from mmstore.api.load import load
from mmstore.api.save import save
from mmstore.contents.tree import (
    MAX_DEPTH,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    is_mapping,
    is_object,
    label,
    parts,
)
from mmstore.errors import MismatchError, UnsupportedError
from mmstore.formats.sharded.index import Entry
from mmstore.state.allocate import TORCH_KINDS


class OurStorage(StorageMeta):
    """How a planner knows this package's storage."""


class SavePlanner(DefaultSavePlanner):
    """Plans a save that keeps the state dict's structure and each rank's own values.

    A subclass may change the state dict in `set_up_planner`, and tensors in `transform_object`.

    >>> import mmstore as mm, torch, torch.distributed.checkpoint as dcp
    >>> from mmstore.dcp import SavePlanner, Writer
    >>> state = {"moments": {0: torch.ones(2)}}
    >>> metadata = dcp.save(state, storage_writer=Writer("step-1"), planner=SavePlanner())
    >>> mm.load("step-1")
    {'moments': {0: tensor([1., 1.])}}
    """

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        self._nested = state_dict
        self._is_ours = isinstance(storage_meta, OurStorage)
        found = [leaf for leaf in leaves(state_dict) if not isinstance(leaf[1], Mapping)]
        keys = keys_of(path for path, _ in found)
        flat = {key: value for key, (_, value) in zip(keys, found, strict=True)}
        super().set_up_planner(flat, storage_meta, is_coordinator)

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        # A writer is not given the planner until too late to compare the ranks' values.
        return dataclasses.replace(plan, storage_data=self) if self._is_ours else plan

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        """Return a tensor as it is, and any other value as the bytes of a native file."""
        if write_item.type != WriteItemType.BYTE_IO:
            return object
        save([object], stream := io.BytesIO())
        return stream


class LoadPlanner(DefaultLoadPlanner):
    """Plans a load that lists every difference, and that refuses to skip an optimizer's state.

    Args:
        allow_partial_load: Leave what the checkpoint lacks as it is, and empty mappings too.

    Raises:
        MismatchError: From a load, inside DCP's `CheckpointException`: a name is missing, a shape
            differs, or tensors were saved where the target has an empty mapping.

    >>> import torch.distributed.checkpoint as dcp
    >>> from mmstore.dcp import LoadPlanner, Reader, SavePlanner, Writer
    >>> metadata = dcp.save({"step": 7}, storage_writer=Writer("step-7"), planner=SavePlanner())
    >>> state, planner = {"step": 0, "new": 1}, LoadPlanner(allow_partial_load=True)
    >>> dcp.load(state, storage_reader=Reader("step-7"), planner=planner)
    >>> state
    {'step': 7, 'new': 1}
    """

    def __init__(self, *, allow_partial_load: bool = False) -> None:
        super().__init__(False, False, allow_partial_load)

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        # The base gives meta tensors memory, but would also put None in the place of each object.
        meta: dict[Any, Any] = {
            path: value
            for path, value in leaves(state_dict)
            if isinstance(value, torch.Tensor) and value.is_meta
        }
        super().set_up_planner(meta, metadata, is_coordinator)
        for path, tensor in meta.items():
            put(state_dict, path, tensor)
        self.original_state_dict = state_dict

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        saved = self.metadata.state_dict_metadata
        self.state_dict, self.mappings = {}, {}
        lines, unfilled = [], []
        for path, value in leaves(self.original_state_dict):
            key = repr(path) if repr(path) in saved else dotted(path)
            if isinstance(value, Mapping):
                unfilled.append(path)
            elif key not in saved or key in self.state_dict:
                lines += [] if self.allow_partial_load else [f"missing: {label(path)!r}"]
            elif isinstance(entry := saved[key], TensorStorageMetadata) and entry.size != (
                shape := value.size() if callable(getattr(value, "size", None)) else None
            ):
                ours = f"shape {tuple(shape)}" if shape is not None else "no tensor of torch's"
                lines.append(f"{label(path)!r} has shape {tuple(entry.size)}, the target {ours}")
            else:
                self.state_dict[key], self.mappings[key] = value, path
        if not self.allow_partial_load:
            lines += _skipped(unfilled, self.metadata)
        if lines:
            meta = self.metadata.storage_meta
            where = (meta and meta.checkpoint_id) or "the checkpoint"
            raise MismatchError(
                "\n  ".join([f"{where} does not match the target, which is unchanged:", *lines])
                + "\nBuild the target like the source, or pass allow_partial_load=True"
            )
        return create_default_local_load_plan(self.state_dict, self.metadata)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Put the value that `SavePlanner.transform_object` encoded in its place."""
        put(self.original_state_dict, self.mappings[read_item.dest_index.fqn], load(value)[0])


def _skipped(empty: list[tuple[Any, ...]], metadata: Metadata) -> list[str]:
    """Return a line for each empty mapping of the target in whose place tensors were saved."""
    saved = metadata.state_dict_metadata if empty else {}
    keys = [key for key, entry in saved.items() if isinstance(entry, TensorStorageMetadata)]
    starts = {key[:at] for key in keys for at, letter in enumerate(key) if letter == "."}
    return [
        f"{label(path)!r} is empty, so its tensors would be skipped (an optimizer's state is made "
        "by torch.distributed.checkpoint.state_dict.get_state_dict, or by mmstore.Checkpoints)"
        for path in empty
        if dotted(path) in starts
    ]


def dotted(path: Path) -> str:
    """Return DCP's key for `path`."""
    return ".".join(map(str, path))


def keys_of(paths: Iterable[Path]) -> list[str]:
    """Return a key for each path: DCP's own, unless that would not tell two of them apart.

    >>> keys_of([("a", 0), ("b.c",), ("b", "c")])
    ['a.0', "('b.c',)", "('b', 'c')"]
    """
    named = [(dotted(path), path) for path in paths]
    counts = collections.Counter([key for key, _ in named])
    return [key if counts[key] == 1 else repr(path) for key, path in named]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield what DCP takes as single items, and empty mappings, with keys of their own types."""
    if len(path) > MAX_DEPTH:
        raise UnsupportedError(
            f"{label(path[:8])!r} contains itself, or is nested past the limit of {MAX_DEPTH}"
        )
    if isinstance(value, Mapping) and (value or not path):
        for key, part in value.items():
            yield from leaves(part, (*path, key))
    elif _is_open(value, len(path)):
        for key, part in enumerate(value):
            yield from leaves(part, (*path, key))
    else:
        yield path, value


def _is_open(value: Any, depth: int) -> bool:
    """Return whether `value` is a list that DCP looks into. One too deep is, to be refused."""
    if not isinstance(value, list):
        return False
    return depth > MAX_DEPTH or any(
        isinstance(part, torch.Tensor | Mapping) or _is_open(part, depth + 1) for part in value
    )


def stored_leaves(
    node: Node, tensors: Mapping[str, Entry], path: Path = ()
) -> Iterator[tuple[Path, Node]]:
    """Yield the same for a stored structure. An object comes both whole and as its parts."""
    if is_mapping(node) and node.type != "namespace":
        if path and is_object(node):
            yield path, node
    elif not _opens(node, tensors):
        yield path, node
        return
    for key, part in parts(node, path).items():
        yield from stored_leaves(part, tensors, (*path, key))


def is_torch_tensor(node: Node, tensors: Mapping[str, Entry]) -> bool:
    """Return whether `node` is what DCP calls a tensor."""
    return isinstance(node, TensorRef) and tensors[node.name].kind in TORCH_KINDS


def _opens(node: Node, tensors: Mapping[str, Entry]) -> bool:
    if not isinstance(node, SequenceNode) or node.type != "list":
        return False
    return any(
        is_torch_tensor(item, tensors)
        or (is_mapping(item) and item.type != "namespace")
        or _opens(item, tensors)
        for item in node.items
    )


def put(state: Any, path: Path, value: Any) -> None:
    """Set the part of `state` at `path`, whose keys DCP may have turned into strings."""
    for depth, key in enumerate(path, 1):
        if isinstance(state, Mapping) and key not in state:
            key = next((own for own in state if str(own) == key), key)
        if depth == len(path):
            state[key] = value
        else:
            state = state[key]
