"""The storage that `torch.distributed.checkpoint.load` reads from."""

import dataclasses
import io
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from mmstore.api.transfers import save
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    MappingNode,
    Node,
    TensorRef,
    contains,
    is_object,
    is_per_rank,
    named,
    references,
)
from mmstore.dcp._keys import put
from mmstore.dcp._planners import LoadPlanner
from mmstore.dcp._restoring import check_same
from mmstore.dcp._storage import Storage, check_ranks, describe, done, items_of, rank_in
from mmstore.errors import Error, MismatchError, UnsupportedError, an, listing
from mmstore.formats.sharded.index import Box
from mmstore.formats.sharded.slices import Checkpoint, Request
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.allocate import build_arrays
from mmstore.state.restore import fill
from mmstore.state.unflatten import Values
from mmstore.tensor.arrays import as_target, mark_changed


class Reader(Storage, StorageReader):
    """Loads the checkpoint in the directory `path`, on any number of ranks.

    Each rank reads and verifies only the blocks that it needs, straight into its tensors. So
    after a `CorruptError` those are partly filled.
    """

    def read_metadata(self) -> Metadata:
        self._checkpoint = Checkpoint(self.checkpoint_id)
        return Metadata(**self._view_as(0))

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._rank = rank = rank_in(kwargs, is_coordinator)
        if rank and self._checkpoint.has_per_rank:  # the planner has this very object
            vars(metadata).update(self._view_as(rank))

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        checkpoint, own = self._checkpoint, []
        self._common, self._statistics = self._items, list[str]()
        if checkpoint.has_per_rank:
            structure, self._statistics = checkpoint.structure(None)
            self._common = items_of(structure, checkpoint.index.tensors)
            for key in {item.storage_index.fqn: None for item in plan.items}:
                if key not in self._common or contains(self._common[key][1], is_per_rank):
                    own.append(key)
        return dataclasses.replace(plan, storage_data=(checkpoint.index.files[0], own, self._rank))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        check_same(self.checkpoint_id, [plan.storage_data[0] for plan in plans])
        check_ranks(self.checkpoint_id, [plan.storage_data[2] for plan in plans])
        saved = self._checkpoint.world_size
        own = list({key: None for plan in plans for key in plan.storage_data[1]})
        if own and len(plans) != saved:
            raise MismatchError(
                f"{self.checkpoint_id}: {listing(own)} had its own value on each rank, so it takes "
                f"the {saved} ranks that saved it, not {len(plans)}. Nothing was loaded. Leave it "
                "out of the state dict, and set it anew"
            )
        return [dataclasses.replace(plan, storage_data=len(plans) == saved) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: Any) -> torch.futures.Future[None]:
        checkpoint = self._checkpoint
        items = self._items if plan.storage_data else self._common
        requests, tensors, values = [], [], []
        for item in plan.items:
            path, node = items[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO or not isinstance(node, TensorRef):
                values.append((item, self._value(planner, item, node)))
                continue
            tensor = planner.resolve_tensor(item).detach()
            if not tensor.numel():
                continue
            box = Box(tuple(item.storage_offsets), tuple(item.lengths))
            try:
                # Its bytes would not be its values if it were lazily conjugated.
                part = tensor.resolve_conj().resolve_neg()
                target = as_target(part).view
            except Error as error:
                raise named(error, path) from None
            checkpoint.check_cast(node.name, box, target.desc.dtype)
            requests.append(Request(node.name, box, target))
            tensors.append((item, tensor, part))
        if not plan.storage_data:
            wanted = {request.name for request in requests}
            checkpoint.warn_of([name for name in self._statistics if name in wanted])
        checkpoint.read(requests, verify=True)
        for item, tensor, part in tensors:
            mark_changed(tensor if part is tensor else tensor.copy_(part))
            planner.commit_tensor(item, tensor)
        for item, value in values:
            _give(planner, item, value)
        del self._checkpoint  # and with it the descriptors
        return done(None)

    def _view_as(self, rank: int) -> dict[str, Any]:
        """Return the fields of the metadata for `rank`, whose view `_items` then is."""
        checkpoint = self._checkpoint
        tensors = checkpoint.index.tensors
        self._items = items_of(checkpoint.structure(rank, others=True)[0], tensors)
        return {
            "state_dict_metadata": describe(self._items, tensors),
            "planner_data": {key: path for key, (path, _) in self._items.items()},
            "storage_meta": StorageMeta(self.checkpoint_id),
        }

    def _value(self, planner: Any, item: ReadItem, node: Node) -> Any:
        """Return what is not torch's tensor. No class comes from a file, so an object is filled."""
        is_known = isinstance(planner, LoadPlanner) or (
            type(planner).load_bytes is DefaultLoadPlanner.load_bytes
        )
        if not is_known:
            raise UnsupportedError(
                f"{self.checkpoint_id}: {an(type(planner).__name__)} may unpickle what it is "
                "given. Derive the planner from mmstore.dcp.LoadPlanner"
            )
        key, items = item.dest_index.fqn, self._checkpoint.items(references(node), "r")
        contents = Contents(items, MappingNode("dict", [(key, node)]), name=self.checkpoint_id)
        old = planner.state_dict[key]
        # Replacing a torch tensor with a NumPy array would leave its model as it was.
        is_tensor = isinstance(node, TensorRef) and isinstance(old, torch.Tensor)
        if is_tensor or contains(node, is_object) or state_of(old):
            if old is None:
                raise UnsupportedError(
                    f"{self.checkpoint_id}: {key!r} holds an object, and no class is taken from a "
                    "file. Put one like it in the state dict, and load with "
                    "mmstore.dcp.LoadPlanner, which fills it"
                )
            return fill(contents, {key: old})[key]
        arrays = build_arrays(contents, None, share=False, verify=True) if items else {}
        value = Values(arrays.__getitem__).decode(node)
        return io.BytesIO(value) if isinstance(old, io.BytesIO) and type(value) is bytes else value


def _give(planner: Any, item: ReadItem, value: Any) -> None:
    key = item.dest_index.fqn
    if type(planner).load_bytes in (LoadPlanner.load_bytes, DefaultLoadPlanner.load_bytes):
        put(planner.original_state_dict, planner.mappings.get(key, (key,)), value)
    else:
        save([value], stream := io.BytesIO())
        stream.seek(0)
        planner.load_bytes(item, stream)
