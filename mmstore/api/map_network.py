"""`map_network`: a network whose tensors are a file."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from mmstore.api.location import reading
from mmstore.api.store import Store, open, path_of
from mmstore.buffers.base import View
from mmstore.contents.aliasing import Packing
from mmstore.contents.table import FLAT, Contents
from mmstore.copy.read import fetch
from mmstore.errors import Error, LayoutError, MismatchError, listing, warn
from mmstore.formats.open import check_mode
from mmstore.interop.torch import is_meta, is_torch
from mmstore.layout.geometry import packed
from mmstore.native import edits
from mmstore.native.in_place import LiveBuffer, mark_dirty
from mmstore.state.allocate import TORCH_KINDS, build_arrays
from mmstore.state.bind import (
    bind,
    check_bindable,
    check_on_host,
    handed,
    hooked,
    optimizers,
    pointers,
    unrecorded,
)
from mmstore.state.flatten import Flattened
from mmstore.state.match import RestorePlan
from mmstore.state.restore import (
    copy_all,
    fill,
    hand_over,
    has_other_versions,
    network_files,
    without_repeats,
)
from mmstore.tensor.arrays import Target, as_target, source_view
from mmstore.tensor.tensor import Tensor

_USE_LOAD = "Copy it with mmstore.load(file, into=network), and map a new file"


class MappedNetwork:
    """A network that is bound to `store`. `resumed` says whether its values came from the file."""

    def __init__(self, store: Store, network: Any, *, writable: bool) -> None:
        self.store = store
        self.resumed = not writable or store._contents().whole_structure() != FLAT
        self._network, self._writable = network, writable
        self._names = set(store)
        # Holding a view keeps its address the same when the file grows into a new mapping.
        self._bound: dict[str, View] = {}
        self._loose: set[str] = set()
        self._hooks: dict[Any, Any] = {}
        self._pointers: dict[Any, list[int]] = {}
        try:
            if writable:
                network_files[self] = store._writer().local.identity
            if self.resumed:
                self._resume()
            if writable:
                self._sync()
        except BaseException:
            self._release(sealed=False)
            raise

    def flush(self) -> None:
        """Write the values that are not tensors, and make everything survive a power cut."""
        if self._writable:
            self._sync()
        self.store.flush()

    def snapshot(self, label: str) -> None:
        """Keep a copy of the network's present state in the file, under `label`."""
        self._sync()
        self.store.snapshot(label)

    def rollback(self, label: str) -> None:
        """Copy a snapshot back into the network, which stays bound."""
        self.store._writer()
        with reading(self.store, label) as contents:
            fill(contents, self._network, strict=False, rewind=True)
        self._sync()

    def close(self) -> None:
        """Write and seal everything. A writable network gets its own memory back."""
        whole = False
        try:
            if self._is_writing():
                self._sync()
            whole = True
        finally:
            self._release(sealed=whole)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # it may have come in the middle of a step
            self._release(sealed=False)

    def _is_writing(self) -> bool:
        source = self.store._source
        return source is not None and source.is_writable()

    def _resume(self) -> None:
        contents = self.store._contents()
        self._warn_if_torn(contents)
        if has_other_versions(contents.whole_structure()):
            raise MismatchError(
                f"{contents.name} was saved by another version of a class. {_USE_LOAD}"
            )
        spare = not self._writable  # a writer would drop what the network has no place for
        match = RestorePlan(contents, self._network, spare=spare, targets=_replaceable)
        check_bindable(self._network, match.states)
        for name, dest in match.dests:
            old, new = match.items[name].view.desc, dest.target.desc
            if name in contents.items and (old.blocks or old.dtype != new.dtype):
                cause = "its layout is blocked" if old.blocks else "the dtypes differ"
                raise MismatchError(
                    f"{contents.name}: {name!r} is stored as {old}, which the network's {new} "
                    f"cannot use directly: {cause}. {_USE_LOAD}"
                )
        contents = dataclasses.replace(contents, items=match.items)
        if self._writable:
            self._fill(contents, match)
        else:
            self._share(contents, match)

    def _fill(self, contents: Contents, match: RestorePlan) -> None:
        """Load the network. `_sync` then finds that the file has its values, and only binds."""
        if lost := unrecorded(match):
            raise MismatchError(
                f"{contents.name} has {listing(lost)} in attributes of modules, which training "
                "here would delete. Mark them with mmstore.register(cls, aux=[...]), or load the "
                "network and map a new file"
            )
        self._cache(item.view for item in self.store._contents().items.values())
        fill(self.store._contents(), self._network)
        if changed := [name for name, _, is_same in hooked(contents, match) if not is_same]:
            raise MismatchError(
                f"{contents.name}: a load hook of the network changes {listing(changed)}, and "
                "would do so again at each opening. The file is unchanged, and the network is as "
                "`load` leaves it. Map a new file with it, and resume that without the hook"
            )

    def _share(self, contents: Contents, match: RestorePlan) -> None:
        """Bind the network without a copy, but for the tensors that a hook changes."""
        items = contents.items
        without_repeats(contents, match.dests, strict=True)
        match.prepare(
            {n: self._array(n, items[n].view, items[n].kind in TORCH_KINDS) for n in match.fresh}
        )
        dests, copies = hand_over(match)
        copy_all(match.items, copies, is_apart=True)
        # torch copies what a hook has seen into the module's own tensors, so those must be apart.
        owners: dict[View, object] = {}
        has_hooks = any(state.handed is not None for _, state, _ in match.states)
        may_write = has_hooks or self.store._live().mode == "c"
        seen = {id(dest.value) for _, dest in handed(match)}

        def array(name: str, tensor: Any, identity: object) -> Any:
            new = self._array(name, items[name].view, is_torch(tensor))
            is_second = may_write and owners.setdefault(items[name].view, identity) != identity
            return copy.deepcopy(new) if is_second or id(tensor) in seen else new

        bind(self._network, [(d.value, array(n, d.value, d.identity())) for n, d in dests])
        match.finish()
        seen.clear()
        names = {name for name, _ in handed(match)}
        late = [(n, t) for n, t, is_same in hooked(contents, match, names) if is_same]
        bind(self._network, [(t, array(name, t, id(t))) for name, t in late])

    def _warn_if_torn(self, contents: Contents) -> None:
        if self._writable:
            torn = bool(self.store._writer().tables.unsealed)
        else:
            torn = any(
                (s := i.view.buffer.stored()) and s.unsealed for i in contents.items.values()
            )
        if torn:
            labels = self.store.snapshots
            remedy = f"rollback({labels[-1]!r}) returns to the last snapshot" if labels else ""
            warn(
                f"{contents.name} was not closed by the last program to train in it, so it may "
                f"hold part of a step; {remedy or 'it has no snapshot to return to'}"
            )

    def _array(self, name: str, view: View, for_torch: bool) -> Any:
        try:
            return Tensor(view).torch() if for_torch else Tensor(view).numpy()
        except LayoutError as error:
            cause = re.split(r"\. Copy it|; use `buffer`", str(error))[0]  # without its remedy
            raise MismatchError(
                f"{self.store._name}: the network cannot use {name!r} directly: {cause}. "
                f"{_USE_LOAD}"
            ) from error

    def _sync(self) -> None:
        """Commit the network's structure and values, and bind each tensor that is not bound."""
        writer = self.store._writer()
        with writer.lock:
            flat = _bindable(self._network)
            contents = flat.contents
            added = [name for name in self.store if name not in self._names]
            self._names = set(contents.items)
            # Tensors that were put in the store by hand stay there.
            if kept := {n: writer.item(n) for n in added if n not in self._names}:
                contents = Contents({**contents.items, **kept}, contents.structure, contents.attrs)
            fetch(contents)
            edits.replace(writer, contents, Packing(contents.items), abandon=True)
            self._bound = {n: writer.item(n).view for n in self._bound if n in flat.arrays}
            if views := self._unbound(flat):
                self._cache(views.values())
                wanted = [(view.buffer, [(view.offset, view.stop)]) for view in views.values()]
                mark_dirty(writer, [(m, r) for m, r in wanted if isinstance(m, LiveBuffer)])
                old = flat.arrays
                new = {n: self._array(n, view, is_torch(old[n])) for n, view in views.items()}
                bind(self._network, [(old[name], new[name]) for name in views])
                self._bound.update(views)
                self._warn_if_loose()
            for optimizer in optimizers(value for value, _, _ in flat.objects.values()):
                if optimizer not in self._hooks:
                    self._hooks[optimizer] = optimizer.register_step_post_hook(self._after_step)
                self._pointers[optimizer] = pointers(optimizer)

    def _cache(self, views: Iterable[View]) -> None:
        """Get tensors into huge pages before anything else reads them into small ones."""
        local = self.store._writer().local
        for buffer in dict.fromkeys(view.buffer for view in views):
            if place := buffer.place():
                local.cache_in_huge_pages(place[1], buffer.nbytes)

    def _unbound(self, flat: Flattened) -> dict[str, View]:
        """Return where the store has each array that does not live there.

        Only addresses tell: `to`, `load_state_dict` and assignment unbind a tensor without a sign.
        """
        writer, views = self.store._writer(), {}
        for name, array in flat.arrays.items():
            ours, theirs = flat.contents.items[name].view, writer.item(name).view
            bound = ours.is_alias(theirs) or not ours.desc.nbytes
            if not (bound or name in self._loose or isinstance(array, Tensor)):
                views[name] = theirs
        return views

    def _warn_if_loose(self) -> None:
        if loose := list(self._unbound(_bindable(self._network))):
            self._loose.update(loose)
            warn(
                f"{self.store._name}: {listing(loose)} cannot be bound, since its owner hands out "
                "or takes only copies. It is written by flush, snapshot and close"
            )

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._is_writing() and pointers(optimizer) != self._pointers[optimizer]:
            self._sync()

    def _release(self, *, sealed: bool) -> None:
        network_files.pop(self, None)
        while self._hooks:
            self._hooks.popitem()[1].remove()
        try:
            if self._is_writing():
                with suppress(Error):  # its tensors stay valid even so, as private mappings
                    self._unbind()
        finally:
            if not sealed and (source := self.store._source):
                source.abandon()
            self.store.close()

    def _unbind(self) -> None:
        flat = _bindable(self._network)
        items = {
            name: item._replace(kind="torch" if is_torch(flat.arrays[name]) else None)
            for name, item in flat.contents.items.items()
            if name in self._bound and name in flat.arrays
        }
        copies = build_arrays(Contents(items), None, share=False, verify=False)
        bind(self._network, [(flat.arrays[name], copies[name]) for name in items])


def map_network(file: str | os.PathLike[str], network: Any, mode: str = "a") -> MappedNetwork:
    """Bind the tensors of a torch or NumPy network to a file, so that each step persists.

    The values come from the file if it holds anything, and otherwise from the network. In mode
    `"r"` nothing is copied, so the network may be on the meta device.
    """
    file = path_of(file)
    check_mode(mode)
    if mode in ("w", "x") or (mode == "a" and not os.path.exists(file)):
        _bindable(network)  # before the file is touched
    return MappedNetwork(open(file, mode), network, writable=mode not in ("r", "c"))


def _bindable(network: Any) -> Flattened:
    flat = Flattened(network)
    check_bindable(network, flat.objects.values())
    for name in flat.arrays:
        check_on_host(repr(name), flat.contents.items[name].view)
    return flat


def _replaceable(value: Any) -> Target:
    """Describe an array whose memory will be replaced, and so need not be writable."""
    if is_meta(value):
        return as_target(value)
    view = source_view(value)
    check_on_host("a tensor", view)
    return Target(packed(view.desc), view)
