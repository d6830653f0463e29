"""A rank's share of a state: the slices that it holds, and a report of them for the coordinator."""

import dataclasses
import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np
import torch
import xxhash

from mmstore.buffers.base import Buffer, View
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import ABSENT, Node, Path
from mmstore.copy.run import converted
from mmstore.copy.slabs import slabs_as
from mmstore.dcp._tensors import is_distributed, local_parts, mesh_leader
from mmstore.formats.sharded.index import Box, Entry, slice_name
from mmstore.formats.sharded.slices import row_major, whole_box
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import as_dtype, dtype_name
from mmstore.layout.geometry import packed
from mmstore.state.adapters.torch_optimizer import optimizer_state
from mmstore.state.adapters.torch_zero import is_zero_redundancy, own_state_dict
from mmstore.state.flatten import Flattened
from mmstore.tensor.arrays import item_of

Parts: TypeAlias = list[tuple[Box, torch.Tensor]]
Planned: TypeAlias = Callable[[Any], Parts | None]
_Spread: TypeAlias = dict[Buffer, tuple[bool, int | None, list[tuple[Box, View]], object]]


class Held(msgspec.Struct, array_like=True):
    """The `boxes` of a tensor that one rank has. The entry has no tiling yet.

    `leader` is the lowest of the ranks that make up the tensor together, or `None` if all do.
    Other meshes may have the same values or their own, which `digests` tells. `tie` is an earlier
    name for the same bytes.
    """

    entry: Entry
    leader: int | None
    boxes: list[Box]
    tie: str | None = None
    digests: list[str] = []


class Report(msgspec.Struct, array_like=True):
    """All that the coordinator learns of a rank. `structure` is JSON, to be compared unparsed."""

    structure: bytes
    tensors: dict[str, Held]


@dataclasses.dataclass(frozen=True)
class Share:
    """`slices` has every box in `tensors`, under the name that it gets in the rank's file."""

    structure: Node
    tensors: dict[str, Held]
    slices: Contents

    def report(self, ranks: int, hashed: Mapping[View, str] | None = None) -> Report:
        """Return the report, which takes hashing whatever the other `ranks` may have as well."""
        tensors, hashed = dict(self.tensors), hashed or {}
        for name, held in tensors.items():
            if held.leader is not None and ranks > 1:
                views = [self.slices.items[slice_name(name, b.start)].view for b in held.boxes]
                digests = tensors[held.tie].digests if held.tie else []
                digests = digests or [hashed.get(view) or digest(view) for view in views]
                tensors[name] = msgspec.structs.replace(held, digests=digests)
        return Report(msgspec.json.encode(self.structure), tensors)

    def chosen(self, names: Iterable[str]) -> dict[str, Item]:
        """Return the slices called `names`."""
        return {name: self.slices.items[name] for name in names}


def share_of(
    state: Any,
    rank: int,
    planned: Planned | None = None,
    *,
    settled: bool = False,
) -> Share:
    """Return the share of `rank` in `state`, over the same memory.

    `planned` gives a planner's own parts of a tensor, if it has any say. If those are `settled`,
    the planner has already chosen one rank for each.
    """
    flattened = _Flattened(state, rank, planned, settled)
    return share_in(flattened.contents, rank, flattened.spread)


def own_contents(state: Any, rank: int) -> tuple[Contents, list[Path]]:
    """Return what `rank` has of a state with no shards, and where its ZeRO optimizers are."""
    flattened = _Flattened(state, rank, None, False)
    return flattened.contents, flattened.partitioned


def share_in(contents: Contents, rank: int, spread: _Spread) -> Share:
    """Return the share of `rank` in `contents`, whose tensors are whole unless `spread`."""
    tensors: dict[str, Held] = {}
    slices: dict[str, Item] = {}
    first_names: dict[object, str] = {}
    for name, item in contents.items.items():
        desc = item.view.desc
        whole = [(whole_box(desc.shape), item.view)] if desc.nbytes else []
        distributed, leader, parts, key = spread.get(
            item.view.buffer, (False, rank, whole, item.view)
        )
        first = first_names.setdefault(key, name) if parts else name
        entry = Entry(
            dtype_name(desc.dtype),
            desc.shape,
            0,
            None,
            distributed,
            item.kind,
            item.role,
            dict(item.attrs),
        )
        boxes = [box for box, _ in parts]
        tensors[name] = Held(entry, leader, boxes, None if first == name else first)
        for box, view in parts:
            # Slices can be read in any box, which a blocked layout would not allow.
            plain = converted(view, Desc(box.shape, desc.dtype)) if view.desc.blocks else view
            slices[slice_name(name, box.start)] = Item(plain)
    return Share(contents.whole_structure(), tensors, Contents(slices))


class _Flattened(Flattened):
    """A torch tensor is a view with no bytes, by whose buffer `spread` has its parts."""

    locates = False

    def __init__(self, state: Any, rank: int, planned: Planned | None, settled: bool) -> None:
        self.spread: _Spread = {}
        self.partitioned: list[Path] = []
        self._rank, self._planned, self._settled = rank, planned, settled
        super().__init__(state)

    def other(self, value: Any, path: Path) -> Node:
        if is_distributed(value) and not (self._refuse and self._refuse(value)):
            return self._tensor(value, path)
        if is_zero_redundancy(value):
            self.partitioned.append(path)
            state = optimizer_state(value, ABSENT, to_load=True)  # which gathers nothing
            return self._object(value, state._replace(tree=own_state_dict(value)), path)
        if self._planned and isinstance(value, io.BytesIO):  # DCP's users keep blobs in these
            return self.encode(value.getvalue(), path)
        return super().other(value, path)

    def item_of(self, array: Any) -> Item:
        parts, distributed = self._planned(array) if self._planned else None, is_distributed(array)
        if parts is None and not distributed:
            return item_of(array)
        distributed = distributed or hasattr(array, "__create_write_items__")  # DCP's protocol
        leader = mesh_leader(array) if distributed else self._rank
        leader = None if self._settled and parts is not None else leader
        parts = local_parts(array) if parts is None else parts
        # A planner may cast what it resolves, and then ranks that resolve nothing cannot know.
        dtype = as_dtype(parts[0][1].dtype if parts else array.dtype)
        key = tuple([(box, p.device, p.data_ptr(), p.stride(), p.dtype) for box, p in parts])
        views = [(box, item_of(part).view) for box, part in parts]
        self.spread[buffer := Buffer(np.empty(0, np.uint8))] = distributed, leader, views, key
        view = View(row_major(tuple(array.shape), dtype), buffer)
        if isinstance(array, torch.nn.Parameter):
            return Item(view, "parameter" if array.requires_grad else "frozen", "param")
        return Item(view, "torch")


def digest(view: View) -> str:
    """Return a hash of the values of `view`."""
    desc = packed(view.desc)
    hasher = xxhash.xxh3_128(repr(desc).encode())
    for slab in slabs_as(view, desc):
        hasher.update(slab.data)
    return hasher.hexdigest()
