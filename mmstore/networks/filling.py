"""`Contents` into existing objects. Nothing changes until everything has matched and verified."""

import dataclasses
import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from mmstore.errors import MismatchError
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import packed
from mmstore.memory.contents import Contents
from mmstore.memory.copying import (
    converted,
    copy_with_gpu,
    have_same_values,
    involves_gpu,
    is_byte_copy,
)
from mmstore.memory.exchange import Target, as_target, mark_changed
from mmstore.memory.reading import fetch, read_blocks
from mmstore.memory.view import CPU, Memory, View
from mmstore.memory.windows import place_finder, shared_files
from mmstore.networks.building import Arrays, releasing
from mmstore.networks.casts import check_match
from mmstore.networks.handing import hand_over
from mmstore.networks.mapped_attributes import spared
from mmstore.networks.matching import Match
from mmstore.networks.selecting import only
from mmstore.networks.slots import Slot
from mmstore.networks.states import Known
from mmstore.networks.upgrading import upgraded


def fill(
    contents: Contents,
    target: Any,
    *,
    strict: bool = True,
    verify: bool = True,
    rewind: bool = False,
    saturate: bool = False,
    device: str | None = None,
    known: Known | None = None,
) -> Any:
    """Give `target` the values in `contents`, and return it. A tuple may come back as a new one.

    `device` is where meta tensors get their memory. A value that the target's dtype cannot hold
    is an error, unless it is to `saturate`.
    """
    contents = upgraded(contents, verify=verify)
    targets = functools.partial(as_target, device=device or CPU)
    match = Match(contents, target, strict=strict, rewind=rewind, targets=targets, known=known)
    contents = dataclasses.replace(contents, items=match.items)
    with releasing():
        return _fill(contents, match, strict, verify, saturate)


def _fill(contents: Contents, match: Match, strict: bool, verify: bool, saturate: bool) -> Any:
    # Asked first, since reading may map the file. A `Tensor` may have a place and no mapping yet.
    is_apart = _is_out_of_reach(contents)
    is_apart = is_apart and not any(slot.target.view.memory.place() for _, slot in match.slots)
    fresh = Arrays(only(contents, match.fresh), devices=match.devices)
    # What is only to be filled is fetched for its checksums, or because a channel cannot wait.
    filled = {name for name, _ in match.slots} if verify or contents.receive else set()
    fetch(only(contents, match.fresh | filled), fresh.outs, verify=verify)
    if not saturate:
        check_match(contents, match)
    match.prepare(fresh.finish())
    pairs = without_repeats(contents, match.slots, strict, match.skipped)
    unchanged = spared(contents, match.attributes)
    slots, copies = hand_over(contents.items, match)
    if copies or unchanged:
        slots = [pair for pair in slots if id(pair[1]) not in unchanged]
        pairs = without_repeats(contents, slots, strict=False)
    copy_all(pairs + copies, is_apart=is_apart)
    mark_changed(*[slot.value for _, slot in slots])
    return match.finish()


def _is_out_of_reach(contents: Contents) -> bool:
    """Return whether all of `contents` is in files that no array of this process can change."""
    memories, shared = [item.view.memory for item in contents.items.values()], shared_files()
    if not all(memory.is_only_in_file() for memory in memories):
        return False
    return not shared or not any((at := m.place()) and at[0] in shared for m in memories)


def copy_all(pairs: Sequence[tuple[View, Target]], *, is_apart: bool) -> None:
    """Copy each source to its target, as if all sources were read first.

    `is_apart` promises that no target has a source's bytes.
    """
    if not is_apart and _overlap([pair[0] for pair in pairs], [pair[1].view for pair in pairs]):
        pairs = [(converted(source, packed(source.desc)), target) for source, target in pairs]
    direct: dict[Memory, View] = {}
    crossing, others = [], []
    for source, target in pairs:
        if target.put is None and involves_gpu(source, target.view):
            crossing.append((source, target.view))
        elif _is_plain_read(source, target) and source.memory not in direct:
            direct[source.memory] = target.view
        else:
            others.append((source, target))
    copy_with_gpu(crossing)  # first, since it may refuse
    for source, target in others:
        target.fill(source)
    with ExitStack() as stack:
        for view in direct.values():
            if type(view.memory) is not Memory:  # which `as_target` has found to be writable
                stack.enter_context(view.writing(whole=True))
        outs: dict[Memory, Array] = {memory: view.bytes() for memory, view in direct.items()}
        read_blocks([(memory, 0, memory.nbytes) for memory in outs], outs, verify=False)


def _is_plain_read(source: View, target: Target) -> bool:
    whole = source.desc.nbytes == source.memory.nbytes
    return whole and target.put is None and is_byte_copy(source.desc, target.desc)


def without_repeats(
    contents: Contents,
    slots: Sequence[tuple[str, Slot]],
    strict: bool,
    lost: list[str] | None = None,
) -> list[tuple[View, Target]]:
    """Fill tied targets once. If their sources differ, raise, or else list one as `lost`."""
    chosen: dict[object, tuple[str, Slot]] = {}
    for name, slot in slots:
        first, _ = chosen.setdefault(slot.identity(), (name, slot))
        if first == name or (lost is None and not strict):
            continue
        views = contents.items[first].view, contents.items[name].view
        if not have_same_values(*views, slot.target.desc.dtype):
            if strict or lost is None:
                raise MismatchError(
                    f"{contents.name}: {first!r} and {name!r} differ, but the target ties them, "
                    "so one would be lost. Untie them"
                )
            lost.append(name)
    return [(contents.items[name].view, slot.target) for name, slot in chosen.values()]


def _overlap(sources: Sequence[View], targets: Sequence[View]) -> bool:
    """Return whether writing a target could change a source, through any mapping."""
    spans, find_place = [], place_finder()
    for side, views in enumerate((sources, targets)):
        for view in views:
            if nbytes := view.desc.nbytes:
                spans.append(((), start := view.address, start + nbytes, side))
                if place := view.memory.place():
                    spans.append((place[0], start := place[1] + view.offset, start + nbytes, side))  # type: ignore[arg-type]
                elif view.memory.device == CPU and (found := find_place(start)):
                    spans.append((found[0], found[1], found[1] + nbytes, side))  # type: ignore[arg-type]
    reach: dict[object, int] = {}
    for space, start, stop, side in sorted(spans):
        if start < reach.get((space, 1 - side), 0):
            return True
        reach[space, side] = max(stop, reach.get((space, side), 0))
    return False
