"""Keeping the tensors of a network in a store that is open for writing."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from mmstore.buffers.base import Buffer, View, shaped
from mmstore.contents.aliasing import Packing, Storage
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import references
from mmstore.copy.read import fetch
from mmstore.copy.slabs import slabs
from mmstore.errors import Error, TooLargeError, UnsupportedError, listing, warn
from mmstore.interop.torch import desc_of_torch, is_meta, is_torch
from mmstore.layout.desc import Shape
from mmstore.layout.geometry import packed
from mmstore.native import edits
from mmstore.native.in_place import LiveBuffer, mark_dirty
from mmstore.native.packing import entries
from mmstore.native.structure import NO_STRUCTURE
from mmstore.native.writer import Writer
from mmstore.optional import import_torch
from mmstore.state.allocate import TORCH_KINDS, build_arrays
from mmstore.state.bind import bind, check_bindable, check_on_host
from mmstore.state.flatten import Flattened
from mmstore.state.placement import Placement
from mmstore.state.resume import array_over, private_view
from mmstore.system import backend
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import HUGE_PAGE, borrow, is_read_only
from mmstore.tensor.arrays import source_view
from mmstore.tensor.tensor import Tensor

_NONE: Mapping[int, complex] = {}


class _WithMeta(Flattened):
    """A network in which a meta tensor stands for zeros."""

    def item_of(self, array: Any) -> Item:
        if not is_meta(array):
            return super().item_of(array)
        view = View(packed(desc_of_torch(array)), Buffer(np.empty(0, np.uint8)))
        if not isinstance(array, import_torch().nn.Parameter):
            return Item(view, "torch")
        return Item(view, "parameter" if array.requires_grad else "frozen", "param")


def bindable(network: Any, *, meta: bool = False) -> Flattened:
    """Flatten a network, or raise if it cannot live in a file. It may have `meta` tensors."""
    flat = _WithMeta(network) if meta else Flattened(network)
    check_bindable(network, flat.objects.values())
    table = flat.contents.table
    unlocated = table.unlocated()
    for name, number in zip(table.names, table.numbers, strict=True):
        if number in unlocated and name in flat.arrays:
            check_on_host(repr(name), table[name].view)
    if meta and (on_meta := _meta_tensors(flat)):
        _check_can_start(flat, on_meta)
    return flat


def _meta_tensors(flat: Flattened) -> dict[str, Any]:
    return {name: array for name, array in flat.arrays.items() if is_meta(array)}


def _check_can_start(flat: Flattened, on_meta: dict[str, Any]) -> None:
    state = set(references(flat.contents.whole_structure(), recipes=False))
    if derived := [name for name in on_meta if name not in state]:
        raise UnsupportedError(
            f"{listing(derived)} is on the meta device and in no state dict, so nothing would give "
            "it its values. Run the constructor of its module on the CPU"
        )
    owners: dict[Any, Any] = {}
    for name, array in on_meta.items():
        if owners.setdefault(array.untyped_storage(), array) is not array:
            raise UnsupportedError(
                f"{name!r} is a view of another meta tensor, and would start apart from it. "
                "Build its module on the CPU, or tie the two by assigning one parameter"
            )


class Binding:
    """The tensors called `names` in the file of `writer`, which are those of `network`.

    Its callers hold the writer's lock.
    """

    def __init__(self, writer: Writer, network: Any, placement: Placement | None) -> None:
        self._writer, self._network, self.placement = writer, network, placement
        self.names = writer.names()
        # Holding a view keeps its address the same when the file grows into a new mapping.
        self._bound: dict[str, View] = {}
        self._loose: set[str] = set()
        self._keys: dict[tuple[int, int], int] = {}
        self._coming: dict[int, int] = {}  # the same by id, from `unbound` until `bind`
        self._is_halfway = False  # whether a `store` has not been followed by its `bind`
        self._placed: object = None  # what `stage` last found to be all in the file
        self._left: list[tuple[Any, View]] = []  # by `unbind`, on pages that may turn read-only

    def flat(self, *, meta: bool = False, is_checked: bool = True) -> Flattened:
        """Return the network under the names that it has in the file. See `bindable`."""
        flat = bindable(self._network, meta=meta) if is_checked else Flattened(self._network)
        if not self.placement:
            return flat
        self.placement.follow(self._writer.manifest.tensors)
        return self.placement.place(flat, self._writer.item)

    def check_placement(self) -> None:
        """Raise, before the network is changed, if it could not be written back."""
        if self.placement:
            try:
                flat = _WithMeta(self._network)
            except Error:  # such as a lazy module, which has its tensors once it is loaded
                return
            self.placement.place(flat, self._writer.item)

    def bystanders(self) -> set[int]:
        """Return the extents of the tensors that the file has beside the network."""
        names = self.placement.kept if self.placement else ()
        return {self._writer.manifest.tensors[name].extent for name in names}

    def key_of(self, tensor: Any) -> int | None:
        """Return the extent that a torch tensor is all of, if it lives there or is about to."""
        return self._keys.get((tensor.data_ptr(), tensor.nbytes), self._coming.get(id(tensor)))

    def spans(self) -> list[range]:
        """Return the addresses of the tensors that are bound."""
        return [range(at, at + nbytes) for at, nbytes in self._keys]

    def store(self, flat: Flattened, *, named: bool, fills: Mapping[int, complex] = _NONE) -> None:
        """Commit the network's structure and values. Meta tensors become zeros, or their `fills`.

        With `named` the structure mentions every tensor, which tells them from those that were put
        in the store by hand.
        """
        self._is_halfway = True
        if on_meta := _meta_tensors(flat):
            with self._writer.transaction():
                self._replace(flat, self._create(flat, on_meta, fills), named)
        else:
            self._replace(flat, {}, named)

    def _create(
        self, flat: Flattened, on_meta: dict[str, Any], fills: Mapping[int, complex]
    ) -> dict[str, Item]:
        writer, views = self._writer, {}
        writer.edit(lambda txn: setattr(txn.manifest, "structure", NO_STRUCTURE))
        for name, array in on_meta.items():
            if id(array) not in views:
                edits.create(writer, name, flat.contents.items[name].view.desc)
                views[id(array)] = writer.item(name).view
                if value := fills.get(id(array)):
                    Tensor(views[id(array)])[...] = value
        return {n: flat.contents.items[n]._replace(view=views[id(a)]) for n, a in on_meta.items()}

    def _replace(self, flat: Flattened, zeros: dict[str, Item], named: bool) -> None:
        writer, own = self._writer, flat.contents
        # Tensors that were put in the store by hand stay there.
        ours = {*self.names, *own.items}
        kept = {name: writer.item(name) for name in writer.names() if name not in ours}
        items = {**own.items, **zeros, **kept} if zeros or kept else own.items
        contents = Contents(items, own.whole_structure() if named else own.structure, own.attrs)
        fetch(Contents({n: i for n, i in items.items() if n not in zeros}) if zeros else contents)
        edits.replace(writer, contents, Packing(contents.items), abandon=True)
        self.names = list(own.items)
        self._bound = {n: writer.item(n).view for n in self._bound if n in flat.arrays}

    def unbound(self, flat: Flattened) -> dict[str, View]:
        """Return where the store has each array that does not live there.

        Only addresses tell: `to`, `load_state_dict` and assignment unbind a tensor without a sign.
        """
        views = {}
        for name, array in flat.arrays.items():
            ours, theirs = flat.contents.items[name].view, self._writer.item(name).view
            bound = not is_meta(array) and (ours.is_alias(theirs) or not ours.desc.nbytes)
            if not (bound or name in self._loose or isinstance(array, Tensor)):
                views[name] = theirs
        self._coming = {
            id(flat.arrays[name]): buffer.key
            for name, (desc, buffer, _) in views.items()
            if isinstance(buffer, LiveBuffer) and desc.nbytes == buffer.nbytes
        }
        return views

    def cache(self, names: Iterable[str], sparse: Container[Shape]) -> None:
        """Choose the size of the cached pages before anything else reads these tensors.

        Each page faults at its first write after a write-back, and is then written back whole. So
        torch's are huge, but for the shapes that get `sparse` updates. NumPy's may get any.
        """
        local, items = self._writer.local, map(self._writer.item, names)
        for buffer, item in {item.view.buffer: item for item in items}.items():
            if (place := buffer.place()) and buffer.nbytes >= HUGE_PAGE:
                if item.kind in TORCH_KINDS and item.view.desc.shape not in sparse:
                    local.cache_in_huge_pages(place[1], buffer.nbytes)
                else:
                    local.cache_in_small_pages(place[1], buffer.nbytes, anew=True)

    def bind(self, flat: Flattened, views: dict[str, View]) -> None:
        """Make the arrays that are `unbound` use the file."""
        writer, old = self._writer, flat.arrays
        if views:
            wanted = [(view.buffer, [(view.offset, view.stop)]) for view in views.values()]
            mark_dirty(writer, [(m, r) for m, r in wanted if isinstance(m, LiveBuffer)])
            file = writer.local.name
            new = {n: array_over(file, n, view, is_torch(old[n])) for n, view in views.items()}
            bind(self._network, [(old[name], new[name]) for name in views])
            self._bound.update(views)
            if loose := list(self.unbound(self.flat())):
                self._loose.update(loose)
                warn(
                    f"{file}: {listing(loose)} cannot be bound, since its owner hands out or takes "
                    "only copies. It is written by commit, flush, snapshot and close"
                )
        self._is_halfway = False
        buffers, self._coming = [view.buffer for view in self._bound.values()], {}
        self._keys = {(b.address, b.nbytes): b.key for b in buffers if isinstance(b, LiveBuffer)}

    def stage(self, flat: Flattened) -> bool:
        """Copy the values that do not live in the file to their extents, with no sync.

        Returns `False`, having changed nothing, if the store lacks a free place for each.
        """
        writer, table = self._writer, flat.contents.table
        starts = table.buffers.starts
        addresses = [
            starts[number] or (table.descs[row].nbytes and table.view(row).address)
            for row, number in enumerate(table.numbers)
        ]
        found = writer.root, table.names, table.descs, addresses, table.kinds, table.roles
        if found == self._placed:
            return True
        if self._is_halfway or (moved := self._displaced(flat.contents)) is None:
            return False
        if not moved:
            self._placed = found
            return True
        fetch(flat.contents)
        mark_dirty(writer, [(buffer, [(0, buffer.nbytes)]) for buffer in moved], whole=True)
        for buffer, storage in moved.items():
            data, at = buffer.data, 0
            for slab in slabs(storage):
                data[at : at + slab.size] = slab
                at += slab.size
        return True

    def _displaced(self, contents: Contents) -> dict[LiveBuffer, Storage] | None:
        writer, names = self._writer, contents.table.names
        stored = {name: writer.manifest.tensors.get(name) for name in self.names}
        if names != self.names or None in stored.values():
            return None
        packing = Packing(contents.table)
        keys = [writer.manifest.tensors[names[row]].extent for row in packing.firsts]
        if len(set(keys)) < len(keys) or entries(packing, keys) != stored:
            return None
        moved = {}
        for key, storage in zip(keys, packing, strict=True):
            with FORK_GUARD:
                buffer = writer.buffer(key)
            if buffer.nbytes != storage.nbytes or not isinstance(buffer, LiveBuffer):
                return None
            is_there = storage.is_verbatim() and storage.source.address == buffer.address
            if storage.nbytes and not is_there:
                # The program may have kept the array that it replaced, as the previous value.
                if (state := writer.tables.unsealed.get(key)) and state.loans:
                    return None
                moved[buffer] = storage
        return moved

    def unbind(self, *, copy: bool) -> None:
        """Give the network a `copy` in memory of its own, or leave it on the file's mappings."""
        try:
            flat = self.flat()
            old = {name: array for name, array in flat.arrays.items() if name in self._bound}
            self._left = [] if backend.mappings_follow_files else self._in_file(flat)
            if copy:
                kinds = {name: "torch" if is_torch(array) else None for name, array in old.items()}
                items = {n: flat.contents.items[n]._replace(kind=kind) for n, kind in kinds.items()}
                new = build_arrays(Contents(items), None, share=False, verify=False)
            else:  # what the store has handed out is about to become read-only
                views = {n: v for n, v in self._bound.items() if n in old and not is_torch(old[n])}
                new = {
                    name: shaped(view.desc, borrow(view.bytes(), writable=True))
                    for name, view in views.items()
                    if view.is_alias(flat.contents.items[name].view)
                }
            bind(self._network, [(old[name], new[name]) for name in new])
            self._left = self._in_file(self.flat()) if self._left and not copy else []
        finally:
            self._bound, self._keys, self._placed = {}, {}, None

    def _in_file(self, flat: Flattened) -> list[tuple[Any, View]]:
        return [
            (flat.arrays[name], view)
            for name, view in self._bound.items()
            if name in flat.arrays and view.desc.nbytes
            if view.is_alias(flat.contents.items[name].view)
        ]

    def leave_read_only_pages(self) -> None:
        """Once the writer is closed, move what `unbind` has left where a write would be a crash.

        Raises:
            MemoryError: There is no room for private pages. Those torch tensors are then on the
                meta device, and those NumPy arrays are read-only.
        """
        left, self._left, file = self._left, [], self._writer.local.name
        stuck = [(array, view) for array, view in left if is_read_only(source_view(array).address)]
        try:
            new = [array_over(file, "", private_view(view), is_torch(old)) for old, view in stuck]
        except (MemoryError, OSError) as error:
            bind(self._network, [(old, _disarmed(old)) for old, _ in stuck])
            nbytes = sum([buffer.nbytes for buffer in {view.buffer for _, view in stuck}])
            raise TooLargeError(
                f"{file} is closed and has lost nothing, but memory and the paging file have no "
                f"room for a copy-on-write mapping of the network's {nbytes:,} bytes. So its torch "
                "tensors are now on the meta device, and its NumPy arrays are read-only. Enlarge "
                "the paging file and map it again, or read it with mmstore.open"
            ) from error
        bind(self._network, [(old, array) for (old, _), array in zip(stuck, new, strict=True)])


def _disarmed(array: Any) -> Any:
    """Return what can stand for an array on read-only pages. torch would write to them."""
    if is_torch(array):
        return import_torch().empty_like(array, device="meta")
    view = source_view(array)
    return shaped(view.desc, borrow(view.bytes(), writable=False))
