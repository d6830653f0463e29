"""Per-rank values in a state that is not sharded: each rank saves its own and gets them back."""

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from mmstore.api.load import load
from mmstore.api.location import reading
from mmstore.checkpoints.catalog import Catalog, CheckpointInfo, Entry, name_of
from mmstore.checkpoints.folders import LocalFolder, unless_in_use
from mmstore.checkpoints.incremental import StepWriter
from mmstore.checkpoints.ranks import SaveRound
from mmstore.contents.select import only
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    Node,
    Path,
    SequenceNode,
    TensorRef,
    contains,
    decode,
    is_per_rank,
    label,
    parts,
    references,
)
from mmstore.errors import BusyError, Error, UnsupportedError, listing, warn
from mmstore.formats.sharded.per_rank import is_statistic
from mmstore.formats.sharded.slices import Checkpoint, Request, whole_box
from mmstore.state.adapters.builtin import is_generator
from mmstore.state.allocate import build_arrays
from mmstore.state.flatten import flatten
from mmstore.state.restore import fill
from mmstore.state.unflatten import Values

_TORCH_STATE = (5056,)  # the shape of the bytes from `torch.get_rng_state`
_PYTHON_STATE = 625  # words in the tuple from `random.getstate`


def check_replaceable(old: Entry | None, path: str, round: SaveRound) -> None:
    """Refuse to save a step again without the ranks that have values of their own in it."""
    if not (old and old.is_sound):
        return
    checkpoint = Checkpoint(path)
    has_own = contains(checkpoint.structure(None)[0], is_per_rank)
    savers = _savers(old, round.size) if has_own and checkpoint.world_size == round.size else set()
    if absent := round.absent(savers):
        raise UnsupportedError(
            f"{path} has values of rank {min(absent)}'s own, which rank {round.rank} would lose by "
            "saving the step again without it, so nothing was saved. Call save on the same ranks "
            "each time; only the lowest needs the metrics"
        )


@dataclass(frozen=True)
class Follower:
    """A rank whose state at `step` is `ours`. The writer has all of what is `partitioned`."""

    catalog: Catalog
    writer: StepWriter
    round: SaveRound
    step: int
    metrics: Mapping[str, float]
    ours: Contents
    partitioned: Sequence[Path]

    def save(self) -> str | None:
        """Return the step's fingerprint, once the checkpoint has this rank's values."""
        fingerprint = None
        with suppress(self.round.gone):  # then the writer has ended, and its file is there
            fingerprint = self.round.receive("file")
        entry = self._entry()
        if entry and entry.info and fingerprint in (None, entry.fingerprint):
            try:
                with reading(self.catalog.folder.path(entry.name)) as file:
                    self._add(file, entry, entry.info)
                return entry.fingerprint
            except (Error, FileNotFoundError):
                if not self._is_outdated(entry.fingerprint):
                    raise
        elif not self._is_outdated(fingerprint):
            cause = (
                f"Rank {self.round.rank} cannot see the step that rank {self.round.writer} wrote, "
                "so its own values were not saved. Give the ranks a directory that they share"
            )
            raise FileNotFoundError(errno.ENOENT, cause, self._path(sharded=False))
        return fingerprint

    def _entry(self) -> Entry | None:
        file, directory = (name_of(self.step, sharded=form) for form in (False, True))
        return self.catalog.look(file) or self.catalog.look(directory)

    def _path(self, *, sharded: bool) -> str:
        return self.catalog.folder.path(name_of(self.step, sharded=sharded))

    def _is_outdated(self, fingerprint: str | None) -> bool:
        """Return whether the writer has run ahead, and has pruned this save or made it again."""
        if (entry := self._entry()) and entry.info:
            return entry.fingerprint != fingerprint
        return any(entry.info and entry.step > self.step for entry in self.catalog.scan())

    def _add(self, file: Contents, entry: Entry, info: CheckpointInfo) -> None:
        from mmstore.dcp._replicas import differences, same_tensors, write_own  # slow to import

        if entry.sharded:
            raise self._too_late()
        round, structure = self.round, self.ours.whole_structure()
        same = same_tensors(self.ours, file)
        is_lowest = round.rank < (round.writer or 0)
        metrics = {**info.metrics, **self.metrics} if is_lowest else info.metrics

        def own(same: set[str]) -> list[str]:
            found = list(differences(structure, file.whole_structure(), same, self.partitioned))
            return found + ["metrics"] * (repr(metrics) != repr(info.metrics))

        if not isinstance(self.catalog.folder, LocalFolder):
            statistics = {n for n, item in self.ours.items.items() if is_statistic(n, item.role)}
            self._check_nothing_is_lost(own(same | statistics), own(same))
        # Even generators that are equal, or the checkpoint would not say that they are ours too.
        elif own(same) or contains(structure, is_generator):
            kept = [name for name in references(structure) if name in same]
            token = write_own(self._path(sharded=True), round.rank, self.ours, kept)
            try:
                round.offer(token)
                self._combine(file, entry, msgspec.structs.replace(info, metrics=metrics))
            except round.gone:
                raise self._too_late() from None
        else:
            with suppress(round.gone):
                round.offer("")

    def _combine(self, file: Contents, entry: Entry, info: CheckpointInfo) -> None:
        from mmstore.dcp._replicas import combine

        round, tokens = self.round, self.round.offers()
        if round.rank not in tokens:
            raise self._too_late()
        if round.rank != min(rank for rank, token in tokens.items() if token):
            round.receive("directory")
            return
        ranks = sorted({*tokens, *(info.ranks or ())})
        info = msgspec.structs.replace(
            info, ranks=ranks if len(ranks) < round.size else None, replaces=entry.fingerprint
        )

        def work() -> None:
            if self.writer.incremental:
                self.catalog.scan()
            before = self.catalog.before(self.step, ranks=round.size)
            plan = self.writer.rank_writer(self.step, before), self.writer.holders(before)
            combine(self._path(sharded=True), file, tokens, round.size, info.attrs(), *plan)
            if (now := self.catalog.look(entry.name)) and now.fingerprint == entry.fingerprint:
                with unless_in_use():  # the directory outranks it
                    self.catalog.remove(now)

        round.publish("directory", work)

    def _check_nothing_is_lost(self, values: Sequence[str], with_statistics: Sequence[str]) -> None:
        where = f"{self._path(sharded=False)}: a checkpoint at a URL has only one rank's"
        if values:
            raise UnsupportedError(
                f"{where} values, and rank {self.round.rank} has its own {listing(values)}. Save "
                "to a directory that all ranks share, or on one rank alone"
            )
        if with_statistics:
            warn(f"{where} running statistics, so rank {self.round.writer}'s stand for all")

    def _too_late(self) -> BusyError:
        return BusyError(
            f"{self.catalog.folder.name}: the other ranks have finished step {self.step} without "
            f"the values of rank {self.round.rank}. Put a barrier before `save`, and close the "
            "Checkpoints before rank 0 ends"
        )


def fill_as_rank(directory: str, into: Any, rank: int, size: int, strict: bool) -> Any:
    """Fill a state that has no shards with what `rank` saved, without asking another rank."""
    return fill(_saved_by(directory, rank, size), into, strict=strict)


def load_as_rank(entry: Entry, path: str, base: str | None, rank: int, size: int) -> Any:
    """Return what `rank` saved, or else what another did. `base` is that of a single file."""
    if entry.sharded:
        contents = _saved_by(path, rank, size)
        structure = contents.whole_structure()
        wanted = only(contents, set(references(structure, recipes=False)))
        arrays = build_arrays(wanted, None, share=False, verify=True)
        state = Values(arrays.__getitem__, None).decode(structure)
    else:
        state = load(path, base=base)
    if rank not in _savers(entry, size):
        _warn_of_generators(entry, path, rank, are_kept=False)
    return state


def keep_generators(
    generators: Sequence[Any],
    rank: int,
    size: int,
    entry: Entry,
    path: str,
    restore: Callable[[], Any],
) -> Any:
    """Call `restore`, and put `generators` back if it gives `rank` the streams of another.

    Ranks that seeded a generator alike mean it to be one stream, so that one stays restored.
    """
    if rank in _savers(entry, size):
        return restore()
    are_kept = bool(entry.info and entry.info.ranks)  # else the saver may have been this rank
    before = [flatten(generator) for generator in generators if are_kept]
    result = restore()
    for generator, old in zip(generators, before, strict=False):
        if (seed := _seed(old)) is None or seed != _seed(flatten(generator)):
            fill(old, generator)
    _warn_of_generators(entry, path, rank, are_kept=are_kept)
    return result


def _savers(entry: Entry, size: int) -> set[int]:
    """Return the ranks that saved a checkpoint. A file that does not say is taken for rank 0's."""
    return set((entry.info and entry.info.ranks) or range(size if entry.sharded else 1))


def _saved_by(directory: str, rank: int, size: int) -> Contents:
    checkpoint = Checkpoint(directory)
    checkpoint.check_files()
    contents = checkpoint.contents("r", rank if checkpoint.world_size == size else None)
    # Damage to another rank's values counts too, or the ranks would resume from different steps.
    tensors = checkpoint.index.tensors
    others = tensors.keys() - contents.items.keys()
    checkpoint.read([Request(name, whole_box(tensors[name].shape)) for name in others], verify=True)
    return contents


def _warn_of_generators(entry: Entry, path: str, rank: int, *, are_kept: bool) -> None:
    if entry.sharded:  # its lowest saver's, which is what a rank that did not save is given
        found = list(_generators_in(Checkpoint(path).contents("r", min(_savers(entry, 1)))))
    else:
        with reading(path) as contents:
            found = list(_generators_in(contents))
    kept = [name for name, is_object in found if is_object and are_kept]
    given = [name for name, _ in found if name not in kept]
    cause = "did not save this" if entry.info and entry.info.ranks else "may not have saved this"
    remedy = "To resume each rank's stream, call save on all ranks"
    if kept:
        warn(
            f"{path}: rank {rank} {cause}, so it has no {listing(kept)} of its own there. Its "
            f"generators are left as they were, unless they have the saved seed. {remedy}"
        )
    if given:
        warn(
            f"{path}: rank {rank} {cause}, and gets the random state {listing(given)} of the rank "
            f"that did. {remedy}"
        )


def _seed(generator: Contents) -> object:
    """Return what a seed fixes for good, if this kind of generator keeps any such thing."""
    structure = generator.whole_structure()
    state = parts(structure).get("state")
    if getattr(structure, "type", None) == "torch.Generator":
        return decode(state)[:8]
    fields = parts(state)  # a Mersenne Twister has a position, and its key changes
    return None if "pos" in fields else decode(fields.get("inc", fields.get("key")))


def _generators_in(contents: Contents) -> Iterator[tuple[str, bool]]:
    """Yield the place of each random state, and whether it is a generator and not plain data."""

    def visit(node: Node, path: Path) -> Iterator[tuple[str, bool]]:
        if is_generator(node) or _is_plain_state(node, contents):
            yield label(path), is_generator(node)
            return
        for key, part in parts(node, path).items():
            yield from visit(part, (*path, key))
        yield from visit(recipe, path) if (recipe := getattr(node, "recipe", None)) else ()

    return visit(contents.whole_structure(), ())


def _is_plain_state(node: Node, contents: Contents) -> bool:
    """Return whether `node` is what the `get_state` of torch, NumPy or Python returns."""
    if isinstance(node, TensorRef):
        desc = contents.items[node.name].view.desc
        return desc.shape == _TORCH_STATE and desc.dtype == "uint8"
    if isinstance(node, SequenceNode):
        first, words = [*node.items[:2], None, None][:2]
        is_pythons = (
            first == 3 and isinstance(words, SequenceNode) and len(words.items) == _PYTHON_STATE
        )
        return is_pythons or first == "MT19937"
    return {"bit_generator", "state"} <= parts(node).keys()
