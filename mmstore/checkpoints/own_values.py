"""One rank of a job gets its own values back, and no generator of another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mmstore.api.sources import reading
from mmstore.api.transfers import load
from mmstore.checkpoints.catalog import Entry
from mmstore.checkpoints.ranks import Turn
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
from mmstore.errors import UnsupportedError, listing, warn
from mmstore.formats.sharded.slices import Checkpoint, Request, whole_box
from mmstore.state.adapters.builtin import is_generator
from mmstore.state.allocate import build_arrays
from mmstore.state.flatten import flatten
from mmstore.state.restore import fill
from mmstore.state.unflatten import Values

_TORCH_STATE = (5056,)  # the shape of the bytes from `torch.get_rng_state`
_PYTHON_STATE = 625  # words in the tuple from `random.getstate`


def fill_as_rank(directory: str, into: Any, rank: int, size: int) -> Any:
    """Fill a state that has no shards with what `rank` saved, without asking another rank."""
    return fill(_saved_by(directory, rank, size), into)


def load_as_rank(entry: Entry, path: str, rank: int, size: int) -> Any:
    """Return what `rank` saved, or else what another did."""
    if entry.sharded:
        contents = _saved_by(path, rank, size)
        structure = contents.whole_structure()
        wanted = only(contents, set(references(structure, recipes=False)))
        arrays = build_arrays(wanted, None, share=False, verify=True)
        state = Values(arrays.__getitem__, None).decode(structure)
    else:
        state = load(path)
    if rank not in _savers(entry, size):
        _warn_of_generators(entry, path, rank, are_kept=False)
    return state


def keeping(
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
    are_kept = bool(entry.mark and entry.mark.ranks)  # else the saver may have been this rank
    before = [flatten(generator) for generator in generators if are_kept]
    result = restore()
    for generator, old in zip(generators, before, strict=False):
        if (seed := _seed(old)) is None or seed != _seed(flatten(generator)):
            fill(old, generator)
    _warn_of_generators(entry, path, rank, are_kept=are_kept)
    return result


def check_replaceable(old: Entry | None, path: str, turn: Turn) -> None:
    """Refuse to save a step again without the ranks that have values of their own in it."""
    if not (old and old.is_sound):
        return
    checkpoint = Checkpoint(path)
    has_own = contains(checkpoint.structure(None)[0], is_per_rank)
    savers = _savers(old, turn.size) if has_own and checkpoint.world_size == turn.size else set()
    if absent := turn.absent(savers):
        raise UnsupportedError(
            f"{path} has values of rank {min(absent)}'s own, which rank {turn.rank} would lose by "
            "saving the step again without it, so nothing was saved. Call save on the same ranks "
            "each time; only the lowest needs the metrics"
        )


def _savers(entry: Entry, size: int) -> set[int]:
    """Return the ranks that saved a checkpoint. A file that does not say is taken for rank 0's."""
    return set((entry.mark and entry.mark.ranks) or range(size if entry.sharded else 1))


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
    cause = "did not save this" if entry.mark and entry.mark.ranks else "may not have saved this"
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
