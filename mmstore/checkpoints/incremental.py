"""Writing a step: whole, compressed, or as a delta against a base that later steps share."""

from collections.abc import Callable, Collection, Container, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

from mmstore.api.save import write
from mmstore.buffers.base import View
from mmstore.checkpoints import bases
from mmstore.checkpoints.catalog import Catalog, Entry, name_of
from mmstore.checkpoints.sampling import WINDOWS, Tensors, Window, spread_over
from mmstore.contents.aliasing import Packing
from mmstore.contents.counterparts import counterparts, fillers
from mmstore.contents.select import is_optimizer_state, only
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node
from mmstore.copy.read import fetch

T = TypeVar("T")

_LEAST = WINDOWS // 16  # the windows that must be alike for a base to be worth its cost in time
_UNREADABLE = (*bases.DAMAGE, OSError)


class _Earlier(NamedTuple):
    """The last step before the one that is being saved, or else that step as it was."""

    step: int
    base: str | None
    tensors: Tensors


class StepWriter:
    """Writes the steps in the folder of `catalog`, of which the newest `keep` stay.

    A delta's base is never a step, since those are replaced and pruned, and never a delta. It is
    durable before any step names it. A new writer goes on from what is in the directory.
    """

    def __init__(
        self, catalog: Catalog, keep: int | None, *, incremental: bool, compress: bool
    ) -> None:
        self.incremental, self.compress = incremental, compress
        self._catalog, self._folder, self._keep = catalog, catalog.folder, keep
        # By base: the windows that steps have stored again, and that a new one would have spared.
        self._wasted: dict[str, float] = {}

    def write_file(
        self, contents: Contents, step: int, before: Entry | None, attrs: Mapping[str, Node]
    ) -> None:
        """Write `step` as one file. `before` is from `Catalog.before`."""
        stack, tensors = ExitStack(), _nothing

        def put(base: str | None) -> None:
            nonlocal tensors
            tensors = _nothing
            stack.close()  # `before` may be this step, which Windows does not replace while open
            write(
                contents,
                self._folder.path(name_of(step, sharded=False)),
                "native",
                attrs=attrs,
                compress=self.compress,
                base=base and self._folder.path(base),
                quick=not self.compress,
            )

        with stack:
            earlier = None
            if before and self.incremental:
                with suppress(*_UNREADABLE):
                    old = stack.enter_context(bases.opened(self._folder.path(before.name)))
                    tensors = _tensors_of(old, _counterparts(contents, old))
                    del old
                base = next(iter(before.bases), None)
                earlier = _Earlier(before.step, base, lambda name: tensors(name))
            self._write(contents, step, earlier, put)

    def holders(self, before: Entry | None) -> dict[str, int]:
        """Return who wrote the first slice of each tensor in `before`, and may have its base."""
        from mmstore.formats.sharded.index import read_index

        with suppress(*_UNREADABLE, IndexError):
            if before and self.incremental:
                index = read_index(self._folder.path(before.name))
                found = {name: index.tilings[e.tiling] for name, e in index.tensors.items()}
                return {name: slices[0].rank for name, slices in found.items() if slices}
        return {}

    def rank_writer(
        self, step: int, before: Entry | None
    ) -> Callable[[str, int, Mapping[str, Item]], Any]:
        """Return what stands in for `write_rank` in a sharded save of `step`."""
        from mmstore.formats.sharded.index import read_index, write_rank
        from mmstore.formats.sharded.rank_files import RankFiles

        def write_one(directory: str, rank: int, slices: Mapping[str, Item]) -> Any:
            def put(base: str | None) -> Any:
                if base is None:
                    return write_rank(directory, rank, slices, compress=self.compress)
                with bases.opened(self._folder.path(base)) as contents:
                    return write_rank(
                        directory, rank, slices, compress=self.compress, base=(base, contents)
                    )

            earlier = None
            with suppress(*_UNREADABLE, IndexError):  # it may be saved anew, by fewer ranks
                if before and self.incremental:
                    files = read_index(path := self._folder.path(before.name)).files
                    old = RankFiles(path, files)
                    earlier = _Earlier(before.step, files[rank].base, lambda n: old.view(rank, n))
            return self._write(Contents(slices), step, earlier, put)

        return write_one

    def _write(
        self, ours: Contents, step: int, earlier: _Earlier | None, put: Callable[[str | None], T]
    ) -> T:
        """Call `put` with the name of a sound base, or with `None`, and return its result."""
        if not (self.incremental and (sizes := _shareable(ours))):
            return put(None)
        names: Collection[str] | None
        if earlier is None:
            names = _weights(ours, sizes)
        elif earlier.base is None:
            names = self._choose(ours, sizes, step, earlier, Contents({}), {})
        else:
            path = self._folder.path(earlier.base)
            try:
                with bases.opened(path) as base:
                    bases.check_mark(base, path)
                    pairs = _counterparts(ours, base)
                    if (names := self._choose(ours, sizes, step, earlier, base, pairs)) is None:
                        used = {pairs.get(name) for name in sizes}  # which `put` verifies
                        fetch(only(base, set(base.table) - used))
                if names is None:
                    result = put(earlier.base)
                    self._catalog.note({path: None})
                    return result
            except _UNREADABLE:  # which may be the fault of the source or the target
                if (cause := bases.damage_in(path)) is None:
                    raise
                self._catalog.note({path: cause})
                names = _weights(ours, sizes)
        if not names:
            return put(None)
        path = self._folder.path(name := bases.new_name(step))
        new = Contents(only(ours, names).items, attrs={bases.ATTRIBUTE: name}, name=ours.name)
        self._catalog.familiar.add(name)
        write(new, path, "native", compress=self.compress)
        result = put(name)
        self._catalog.note({path: None})
        return result

    def _choose(
        self,
        ours: Contents,
        sizes: Mapping[str, int],
        step: int,
        earlier: _Earlier,
        base: Contents,
        pairs: Mapping[str, str],
    ) -> Collection[str] | None:
        """Return the tensors for a new base, which may be none, or `None` to go on with `base`."""
        now, first = _tensors_of(ours, {name: name for name in sizes}), _tensors_of(base, pairs)

        def was(window: Window, version: Tensors) -> bool:
            with suppress(*_UNREADABLE):  # the earlier step, which this one will not need
                return earlier.step < step and window.is_alike(version, earlier.tensors)
            return False

        windows = spread_over(sizes)
        changed = [window for window in windows if not window.is_alike(now, first)]
        shared = WINDOWS - len(changed)
        # Weights that had stayed for some steps and then changed, as in a merge, may stay again.
        age = earlier.step - (bases.first_step(earlier.base) or 0) if earlier.base else 0
        if age and sum([was(window, first) for window in changed]) >= max(shared, _LEAST):
            return _weights(ours, sizes)
        settled = [window for window in changed if was(window, now)]

        def lasting() -> set[str]:
            found = {window.name for window in {*windows}.difference(changed).union(settled)}
            rest = [Window(name) for name in sizes if name not in found]
            return found | {w.name for w in rest if w.is_alike(now, first) or was(w, now)}

        if earlier.base is None or shared < _LEAST:
            return lasting() if shared + len(settled) >= _LEAST else ()
        # After a restart the count is lost, so each save since the base counts as this one does.
        guess = len(settled) * age / max(step - earlier.step, 1)
        wasted = self._wasted[earlier.base] = self._wasted.get(earlier.base, guess) + len(settled)
        if settled and 2 * wasted >= shared + len(settled):
            return lasting()
        # What has changed is dead weight in the base, and must not outweigh what the steps spare.
        unit = sum(sizes.values()) / WINDOWS
        held = sum(_shareable(base).values()) / unit
        if self._keep and held - shared > max(_LEAST, (self._keep - 1) * shared):
            names = lasting()
            if sum([sizes[name] for name in names]) / unit < held - _LEAST:
                return names
        return None


def _nothing(name: str, /) -> View | None:
    return None


def _tensors_of(contents: Contents, names: Mapping[str, str]) -> Tensors:
    return lambda name: contents.items[names[name]].view if name in names else None


def _shareable(contents: Contents) -> dict[str, int]:
    """Return the stored size of each tensor that a delta can take from a base, ties left out."""
    packing, names = Packing(contents.table), dict[int, str]()
    for name, _, number in fillers(packing):
        names.setdefault(number, name)
    return {name: packing.sizes[number] for number, name in names.items()}


def _counterparts(ours: Contents, theirs: Contents) -> dict[str, str]:
    """Return what our tensors are called in an earlier version, as a delta pairs them."""
    return counterparts(ours.table.names, ours.table.descs, theirs.table)


def _weights(contents: Contents, names: Container[str]) -> set[str]:
    """Return those of `names` that may stay as they are, when no earlier step can tell."""
    rows = zip(contents.table.names, contents.table.roles, strict=True)
    # A slice has its place after its name.
    return {n for n, role in rows if n in names and not is_optimizer_state(n.split("@")[0], role)}
