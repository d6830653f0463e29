"""Planners that keep the keys of a state dict as they are, and never pickle."""

import dataclasses
import io
from collections.abc import Mapping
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

from mmstore.api.transfers import load, save
from mmstore.contents.tree import label
from mmstore.dcp._keys import dotted, keys_of, leaves, put
from mmstore.errors import MismatchError


class OurStorage(StorageMeta):
    """How a planner knows this package's storage."""


class SavePlanner(DefaultSavePlanner):
    """Plans a save that keeps the state dict's structure and each rank's own values.

    A subclass may change the state dict in `set_up_planner`, and tensors in `transform_object`.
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

    With `allow_partial_load`, what the checkpoint lacks stays as it is, and so do empty mappings.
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
