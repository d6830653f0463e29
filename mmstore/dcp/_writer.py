"""The storage that `torch.distributed.checkpoint.save` and `async_save` write to."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from mmstore.dcp._plan import plan as decide
from mmstore.dcp._planners import OurStorage, SavePlanner
from mmstore.dcp._shares import Parts, Share, share_of
from mmstore.dcp._storage import Storage, check_ranks, describe, done, items_of, rank_in
from mmstore.dcp._tensors import world_size
from mmstore.errors import UnsupportedError, an
from mmstore.formats.sharded.directory import commit, write_rank
from mmstore.formats.sharded.index import Box, Index
from mmstore.formats.sharded.per_rank import for_rank


class Writer(Storage, StorageWriter):
    """Saves a checkpoint in the directory `path`, durably, and whole or not at all.

    An older checkpoint there stays until the new one is complete. One writer serves one save at
    a time. With `SavePlanner`, tensors that differ between ranks under one key are all kept.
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
            slices, report = share.slices.items, share.report(world_size())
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
