"""The `StorageWriter` and `StorageReader` for `torch.distributed.checkpoint`."""

import dataclasses
import io
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    WriteItem,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult

from mmstore.api.save import save
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    MappingNode,
    Node,
    Path,
    TensorRef,
    contains,
    is_object,
    is_per_rank,
    named,
    references,
)
from mmstore.dcp._plan import plan as decide
from mmstore.dcp._planners import (
    LoadPlanner,
    OurStorage,
    SavePlanner,
    is_torch_tensor,
    keys_of,
    put,
    stored_leaves,
)
from mmstore.dcp._restore import check_same
from mmstore.dcp._shares import Parts, Share, share_of
from mmstore.dcp._tensors import world_size
from mmstore.errors import Error, MismatchError, UnsupportedError, an, listing
from mmstore.formats.sharded.index import Box, Entry, Index, commit, write_rank
from mmstore.formats.sharded.per_rank import for_rank
from mmstore.formats.sharded.slices import Checkpoint, Request
from mmstore.interop.torch import torch_dtype
from mmstore.layout.dtypes import DTYPES
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.allocate import build_arrays
from mmstore.state.restore import fill
from mmstore.state.unflatten import Values
from mmstore.tensor.arrays import as_target, mark_changed

T = TypeVar("T")


class Storage:
    """A checkpoint's directory, which DCP's `checkpoint_id` replaces."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not self.validate_checkpoint_id(path):
            raise UnsupportedError(
                f"{path!r} is not the path of a directory. A sharded checkpoint needs a file "
                "system that all ranks share"
            )
        self.checkpoint_id = os.fspath(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Turn to another directory, if one is given."""
        if checkpoint_id is not None:
            Storage.__init__(self, checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Return whether `checkpoint_id` is a path, and not a URL."""
        path = os.fspath(checkpoint_id) if isinstance(checkpoint_id, str | os.PathLike) else None
        return isinstance(path, str) and bool(path) and "://" not in path


def rank_in(options: Mapping[str, Any], is_coordinator: bool) -> int:
    """Return this rank's number in a save or a load, which DCP says only from torch 2.9 on."""
    return int(options.get("rank", 0 if is_coordinator else torch.distributed.get_rank()))


def check_ranks(where: str, ranks: Sequence[int]) -> None:
    """Refuse to go on unless each rank, in the order of their plans, knows its number."""
    if list(ranks) != list(range(len(ranks))):
        raise UnsupportedError(
            f"{where}: a `process_group` of other than the first ranks, or a coordinator other "
            f"than rank 0, needs torch 2.9 or later, and this is {torch.__version__}"
        )


def done(value: T) -> torch.futures.Future[T]:
    """Return a future that has `value` already."""
    future: torch.futures.Future[T] = torch.futures.Future()
    future.set_result(value)
    return future


def items_of(structure: Node, tensors: Mapping[str, Entry]) -> dict[str, tuple[Path, Node]]:
    """Return the place and the node of each of DCP's items, by its key."""
    found = list(stored_leaves(structure, tensors))
    return dict(zip(keys_of(path for path, _ in found), found, strict=True))


def describe(
    items: Mapping[str, tuple[Path, Node]], tensors: Mapping[str, Entry]
) -> dict[str, Any]:
    """Return DCP's metadata for `items`.

    Each tensor is one chunk there, so DCP plans one read for each local shard whatever the
    number of ranks that saved it.
    """
    described: dict[str, Any] = {}
    for key, (_, node) in items.items():
        if isinstance(node, TensorRef) and is_torch_tensor(node, tensors):
            size = torch.Size((entry := tensors[node.name]).shape)
            chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            properties = TensorProperties(torch_dtype(DTYPES[entry.dtype]))
            described[key] = TensorStorageMetadata(properties, size, [chunk])
        else:
            described[key] = BytesStorageMetadata()
    return described


class Writer(Storage, StorageWriter):
    """A `StorageWriter` that saves a checkpoint durably, and whole or not at all.

    One writer serves one save at a time. With `SavePlanner`, tensors that differ between ranks
    under one key are all kept.

    Args:
        path: A directory that all ranks share. An older checkpoint there stays until the new one
            is complete.

    Raises:
        UnsupportedError: `path` is a URL. Or, from a save, `use_collectives` is false.

    >>> import mmstore as mm, torch, torch.distributed.checkpoint as dcp
    >>> from mmstore.dcp import Writer
    >>> metadata = dcp.save({"weight": torch.ones(2)}, storage_writer=Writer("step-1"))
    >>> mm.load("step-1")
    {'weight': tensor([1., 1.])}
    """

    _share: Share | None = None
    _index: Index | None = None

    def storage_meta(self) -> StorageMeta:
        return OurStorage(self.checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                f"{self.checkpoint_id}: with use_collectives=False no rank knows when all have "
                "written, so the checkpoint could not be committed. Leave that option out"
            )
        self._rank = rank_in(kwargs, is_coordinator)
        self._share = self._index = None

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not isinstance(planner := plan.storage_data, SavePlanner):
            return dataclasses.replace(plan, storage_data=(self._rank, None))
        self._share = self._share_of(planner._nested, plan.items, planner, settled=False)
        return SavePlan([], (self._rank, self._share.report(world_size())))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        sent = [plan.storage_data or (rank, None) for rank, plan in enumerate(plans)]  # or cached
        ranks, reports = zip(*sent, strict=True)
        check_ranks(self.checkpoint_id, ranks)
        if self._share is None:
            return plans
        self._index, duties = decide(reports, {}, self.checkpoint_id)
        return [dataclasses.replace(p, storage_data=d) for p, d in zip(plans, duties, strict=True)]

    def write_data(self, plan: SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        share, self._share = self._share, None
        if share is not None:
            slices, report = share.chosen(plan.storage_data), None
        elif isinstance(planner, DefaultSavePlanner):
            # It has shared out the tensors. Other values are looked up, since it would pickle them.
            state = planner.state_dict
            state = unflatten_state_dict(state, planner.mappings) if planner.mappings else state
            share = self._share_of(state, plan.items, planner, settled=True)
            slices, report = dict(share.slices.items), share.report(world_size())
        else:
            raise UnsupportedError(
                f"{self.checkpoint_id}: {an(type(planner).__name__)} gives values only as bytes, "
                "which may be pickles. Derive the planner from mmstore.dcp.SavePlanner"
            )
        file = write_rank(self.checkpoint_id, self._rank, slices)
        return done([WriteResult(MetadataIndex("mmstore"), file.nbytes, (file, report))])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files, reports = zip(*(result.storage_data for (result,) in results), strict=True)
        index, self._index = self._index or decide(reports, {}, self.checkpoint_id)[0], None
        index.files = list(files)
        items = items_of(for_rank(index.structure, self._rank, others=True), index.tensors)
        metadata.state_dict_metadata = metadata.state_dict_metadata or describe(
            items, index.tensors
        )
        metadata.storage_meta = self.storage_meta()
        commit(self.checkpoint_id, index)

    def _share_of(
        self, state: Any, items: Sequence[WriteItem], planner: DefaultSavePlanner, *, settled: bool
    ) -> Share:
        keys = {id(value): key for key, value in reversed(planner.state_dict.items())}
        by_key: dict[str, list[WriteItem]] = defaultdict(list)
        for item in items:
            by_key[item.index.fqn].append(item)

        def planned(array: Any) -> Parts | None:
            if id(array) not in keys or not isinstance(array, torch.Tensor):
                return None
            parts = []
            for item in by_key[keys[id(array)]]:
                part = planner.resolve_data(item)
                assert item.tensor_data and isinstance(part, torch.Tensor)
                if part.numel():
                    start = tuple(item.tensor_data.chunk.offsets)
                    parts.append((Box(start, tuple(part.shape)), part))
            return parts

        return share_of(state, self._rank, planned, settled=settled)


class Reader(Storage, StorageReader):
    """A `StorageReader` that loads a `Writer`'s checkpoint, on any number of ranks.

    Each rank reads and verifies only the blocks that it needs, straight into its tensors. DCP
    wraps the errors of a load in its `CheckpointException`.

    Args:
        path: The checkpoint's directory.

    Raises:
        UnsupportedError: `path` is a URL.
        CorruptError: From a load, a block fails its checksum. The tensors are then partly filled.
        MismatchError: From a load, a value differed between ranks, and their number has changed.

    >>> import torch, torch.distributed.checkpoint as dcp
    >>> from mmstore.dcp import Reader, Writer
    >>> metadata = dcp.save({"weight": torch.ones(2)}, storage_writer=Writer("step-1"))
    >>> state = {"weight": torch.zeros(2)}
    >>> dcp.load(state, storage_reader=Reader("step-1"))
    >>> state
    {'weight': tensor([1., 1.])}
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
