"""Restoring one rank of a job: its own values, and no generator of another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mmstore.api.sources import reading
from mmstore.checkpoints.catalog import Entry
from mmstore.formats.sharded.slices import Checkpoint, Request, whole_box
from mmstore.memory.contents import Contents
from mmstore.memory.reading import listing, warn
from mmstore.memory.structure import Node, Path, decode, label, parts
from mmstore.networks.builtin import is_generator
from mmstore.networks.filling import fill
from mmstore.networks.flatten import flatten


def fill_as_rank(directory: str, into: Any, rank: int, size: int) -> Any:
    """Fill a state that has no shards with what `rank` saved, without asking another rank."""
    checkpoint = Checkpoint(directory)
    checkpoint.check_files()
    contents = checkpoint.contents("r", rank if checkpoint.world_size == size else None)
    # Damage to another rank's values counts too, or the ranks would resume from different steps.
    tensors = checkpoint.index.tensors
    others = tensors.keys() - contents.items.keys()
    checkpoint.read([Request(name, whole_box(tensors[name].shape)) for name in others], verify=True)
    return fill(contents, into)


def keeping(
    generators: Sequence[Any], rank: int, entry: Entry, path: str, restore: Callable[[], Any]
) -> Any:
    """Call `restore`, and put `generators` back if it gives `rank` the streams of another.

    Ranks that seeded a generator alike mean it to be one stream, so that one stays restored.
    """
    savers = entry.mark.ranks if entry.mark else None
    is_unknown = savers is None and not entry.sharded  # a file need not say
    if rank in (savers or [0 if is_unknown else rank]):
        return restore()
    before = [flatten(generator) for generator in generators if not is_unknown]
    result = restore()
    for generator, old in zip(generators, before, strict=False):
        if (seed := _seed(old)) is None or seed != _seed(flatten(generator)):
            fill(old, generator)
    if entry.sharded:
        names = list(_generators_in(Checkpoint(path).structure(None)[0]))
    else:
        with reading(path) as contents:
            names = list(_generators_in(contents.whole_structure()))
    if names and is_unknown:
        warn(f"{path} does not say which rank's {listing(names)} it has, and rank {rank} gets that")
    elif names:
        warn(
            f"{path}: rank {rank} did not save this, so it has no {listing(names)} of its own "
            "there. Its generators are left as they were, unless they have the saved seed. To "
            "resume each rank's stream, call save on all ranks"
        )
    return result


def _seed(generator: Contents) -> object:
    """Return what a seed fixes for good, if this kind of generator keeps any such thing."""
    structure = generator.whole_structure()
    state = parts(structure).get("state")
    if getattr(structure, "type", None) == "torch.Generator":
        return decode(state)[:8]
    fields = parts(state)  # a Mersenne Twister has a position, and its key changes
    return None if "pos" in fields else decode(fields.get("inc", fields.get("key")))


def _generators_in(node: Node, path: Path = ()) -> Iterator[str]:
    if is_generator(node):
        yield label(path)
    else:
        for key, part in parts(node, path).items():
            yield from _generators_in(part, (*path, key))
        yield from _generators_in(recipe, path) if (recipe := getattr(node, "recipe", None)) else ()
