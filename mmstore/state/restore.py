"""`Contents` into existing objects. Nothing changes until everything has matched and verified."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU, Buffer, View
from mmstore.buffers.fallible import rehearse_all
from mmstore.buffers.overlap import Coverage, Span, spans_at, spans_of
from mmstore.contents.names import NO_NAMES, Names
from mmstore.contents.quantized import is_subclass
from mmstore.contents.select import only
from mmstore.contents.table import Contents, Item, Table
from mmstore.contents.tree import (
    MappingNode,
    Node,
    Path,
    SequenceNode,
    contains,
    label,
    parts,
    recipe_of,
    references,
)
from mmstore.copy.casts import Cast, check_casts
from mmstore.copy.decode import undecoded
from mmstore.copy.plan import plan_copy
from mmstore.copy.read import fetch, run_moves
from mmstore.copy.run import converted, copy_with_gpu, have_same_values
from mmstore.errors import MismatchError
from mmstore.interop.torch import is_torch, using_gpus_of
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DType, as_dtype, dtype_name
from mmstore.layout.geometry import is_byte_copy, packed
from mmstore.optional import if_imported, import_torch
from mmstore.state.allocate import Arrays, build_arrays, releasing
from mmstore.state.flatten import Flattened, flatten
from mmstore.state.grouped import fetch_reshaped
from mmstore.state.match import Renaming, RestorePlan
from mmstore.state.patch import give, or_target, patch, set_aside
from mmstore.state.registry import any_registered, registered
from mmstore.state.request import Request
from mmstore.state.targets import Destination, Pair, describe, may_be_tied
from mmstore.state.unflatten import Rebuilder
from mmstore.system.mmap import place_finder, shared_file_at, shared_files
from mmstore.system.process import uninterrupted
from mmstore.tensor.arrays import Target, as_target, mark_changed

# The identity of the file of each open `map_network`, whose network is meant to write to it.
network_files: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()
# Above the ids in the parts that stay, or two generators could be taken for one.
_FIRST_NEW_ID = 2**32


def fill(
    contents: Contents,
    target: Any,
    *,
    strict: bool = True,
    verify: bool = True,
    rewind: bool = False,
    join: bool = False,
    saturate: bool = False,
    device: str | None = None,
    names: Names | None = None,
    select: str | Sequence[str] | None = None,
) -> Any:
    """Give `target` the values in `contents`, and return it. A tuple may come back as a new one.

    `device` is where meta tensors get their memory. A value that the target's dtype cannot hold
    is an error, unless it is to `saturate`. See `RestorePlan` for `rewind` and `join`. A caller
    that gives `names`, even empty ones, hears of others that would mend a mismatch. A delta whose
    base cannot be found takes `target` for it.
    """
    targets = functools.partial(as_target, device=device or CPU)
    options = {"strict": strict, "rewind": rewind, "join": join, "targets": targets}
    options["device"] = device or CPU
    contents, base = or_target(contents, functools.partial(flatten, target))
    match = request(contents, target, names, select, verify=verify, **options).checked()
    try:
        if base:
            base.follow(match)
        with releasing():
            return _fill(match.contents, match, strict, verify, saturate, is_base=bool(base))
    finally:
        match.abandon()


def request(
    contents: Contents,
    target: Any,
    names: Names | None,
    select: str | Sequence[str] | None = None,
    *,
    verify: bool = True,
    **options: Any,
) -> Request:
    """Return the way to a plan for `target`. The `options` are those of `RestorePlan`."""

    def plan(contents: Contents, renaming: Renaming) -> RestorePlan:
        return RestorePlan(contents, target, renaming=renaming, ungroups=True, **options)

    prepare = functools.partial(upgraded, verify=verify)
    # An upgrade reads tensors, and a channel cannot give them again for another try.
    is_once = contents.receive and has_other_versions(contents.structure)
    verb = None if names is None or is_once else "mmstore.load"
    return Request(contents, plan, names or NO_NAMES, select, prepare, verb)


def _fill(
    contents: Contents,
    match: RestorePlan,
    strict: bool,
    verify: bool,
    saturate: bool,
    *,
    is_base: bool,
) -> Any:
    # Asked first, since reading may map the file. A `Tensor` may have a place and no mapping yet.
    is_apart = _is_out_of_reach(match.items) and not any(
        dest.target.view.buffer.place() for dest in [d for _, d in match.dests if not d.address]
    )
    fresh = Arrays(only(contents, match.fresh), devices=match.devices)
    # What is only to be filled is fetched for its checksums, or because a channel cannot wait.
    fetches_all = verify or contents.receive
    wanted = only(contents, match.fresh | {name for name, _ in match.dests})
    fetch_reshaped(wanted, verify=verify)
    fetch(wanted if fetches_all else only(contents, match.fresh), fresh.outs, verify=verify)
    if match.items.unlocated():
        sources = only(contents, {name for name, _ in match.dests}).table
        rehearse_all(sources.unlocated().values(), verify=verify)
    if not saturate:
        check_match(contents, match)
    match.prepare(fresh.finish())
    pairs = without_repeats(contents, match.dests, strict, match.skipped)
    unchanged = spared(contents, match.attributes)
    dests, copies = hand_over(match)
    if copies or unchanged:
        dests = [pair for pair in dests if pair[1] not in unchanged]
        pairs = without_repeats(contents, dests, strict=False)
    pairs, patched = set_aside(match.items, pairs + copies)
    # Another load mends any other target, but half of a base is lost for good.
    with uninterrupted() if is_base or patched else nullcontext():
        copy_all(match.items, pairs, is_apart=is_apart)
        patch(match.items, patched)
        mark_changed(*[dest.value for _, dest in dests])
        return match.finish()


def _is_out_of_reach(table: Table) -> bool:
    """Return whether all of `table` is in files that no array of this process can change."""
    unlocated, shared = table.unlocated(), shared_files()
    located = [table.buffers[k] for k in [k for k in table.numbers if k not in unlocated][:1]]
    buffers = [*unlocated.values(), *located]  # one stands for all that are located
    if not all(buffer.is_only_in_file() for buffer in buffers):
        return False
    return not shared or not any((at := m.place()) and at[0] in shared for m in buffers)


def copy_all(table: Table, pairs: Sequence[Pair], *, is_apart: bool) -> None:
    """Copy each named tensor of `table` to its destination, as if all were read first.

    `is_apart` promises that no destination has the bytes of a source.
    """
    if not is_apart and _overlap(table, pairs):
        views = {name: table[name].view for name, _ in pairs}
        table = Table.of({n: Item(converted(v, packed(v.desc))) for n, v in views.items()})
    rows, on_gpu = table.rows, {k for k, b in table.unlocated().items() if b.device != CPU}
    crossing = {
        dest: (table.view(rows[name]), dest.target.view)
        for name, dest in pairs
        if table.numbers[rows[name]] in on_gpu
        or (not dest.address and dest.target.view.buffer.device != CPU)
    }
    copy_with_gpu([ends for dest, ends in crossing.items() if not dest.target.put])  # may refuse
    pairs = [pair for pair in pairs if pair[1] not in crossing or pair[1].target.put]
    sources = [rows[name] for name, _ in pairs]
    with ExitStack() as stack:
        addresses = [
            dest.address or _writable_address(table.descs[row], dest.target, stack)
            for row, (_, dest) in zip(sources, pairs, strict=True)
        ]
        plan = plan_copy(table, sources, [dest.desc for _, dest in pairs], addresses)
        run_moves(plan.moves)
    with using_gpus_of(pairs[index][1].value for index in plan.repacks):
        for index in plan.repacks:
            give(table.view(sources[index]), pairs[index][1].target)


def _writable_address(source: Desc, target: Target, stack: ExitStack) -> int:
    """Return where the bytes of `source` may go in `target` while `stack` lasts, or 0."""
    if target.put or not (source.nbytes and is_byte_copy(source, target.desc)):
        return 0
    if type(target.view.buffer) is not Buffer:  # which `as_target` has found to be writable
        stack.enter_context(target.view.writing(whole=True))
    return target.view.address


def without_repeats(
    contents: Contents, pairs: Sequence[Pair], strict: bool, lost: list[str] | None = None
) -> list[Pair]:
    """Fill tied targets once. If their sources differ, raise, or else list one as `lost`."""
    chosen: dict[object, Pair] = {}
    repeats = set()
    for name, dest in may_be_tied(pairs):
        first, kept = chosen.setdefault(dest.identity(), (name, dest))
        if kept is not dest:
            repeats.add(dest)
        if first == name or (lost is None and not strict):
            continue
        views = contents.items[first].view, contents.items[name].view
        if not have_same_values(*views, dest.desc.dtype):
            if strict or lost is None:
                raise MismatchError(
                    f"{contents.name}: {first!r} and {name!r} differ, but the target ties them, "
                    "so one would be lost. Untie them"
                )
            lost.append(name)
    return [pair for pair in pairs if pair[1] not in repeats]


def _overlap(table: Table, pairs: Sequence[Pair]) -> bool:
    """Return whether writing a destination could change a source, through any mapping."""
    buffers, read, written = table.buffers, list[Span](), list[Span]()
    for name, dest in pairs:
        row = table.rows[name]
        if start := 0 if buffers.file else buffers.starts[table.numbers[row]]:
            read += spans_at(start + table.offsets[row], table.descs[row].nbytes)
        elif not undecoded((view := table.view(row)).buffer):  # whose base `set_aside` has seen to
            read += spans_of(view)
        at = dest.address
        written += spans_at(at, dest.desc.nbytes) if at else spans_of(dest.target.view)
    return any(map(Coverage(written).count, read))


def hand_over(
    match: RestorePlan, is_sharded: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Pair], list[Pair]]:
    """Give load hooks new tensors, since they may swap or change entries before torch copies them.

    Returns the destinations that are still to be filled directly, and the new tensors.
    """
    boxes = {
        (*path, key): state.handed
        for _, state, path in match.states
        if state.handed
        for key in state.handed
    }
    if not boxes:
        return match.dests, []
    for path, box in boxes.items():
        box[path[-1]] = None
    new: dict[object, Pair] = {}
    for name, dest in match.dests:
        if dest.path in boxes:
            view, old = match.items[name].view, dest.value
            if (key := (view, is_sharded(old) and id(old))) not in new:
                tensor = _empty(view, old, is_sharded(old))
                new[key] = name, Destination(dest.path, tensor, dest.make)
            boxes[dest.path][dest.path[-1]] = new[key][1].value
    describe([dest for _, dest in new.values()])
    # torch copies nothing to a meta tensor.
    direct = [(n, dest) for n, dest in match.dests if dest.path not in boxes or dest.value.is_meta]
    return direct, list(new.values())


def _empty(like: View, old: Any, is_sharded: bool) -> Any:
    """Return a tensor for the values of `like`, in their own dtype if torch has it."""
    dtype = getattr(torch := import_torch(), dtype_name(like.desc.dtype), old.dtype)
    if is_sharded:
        return torch.empty_like(old, dtype=dtype)
    return torch.empty(like.desc.shape, dtype=dtype, device="cpu")


def check_match(contents: Contents, match: RestorePlan) -> None:
    """Raise `MismatchError` if a fetched tensor has a value that its target's dtype cannot hold."""
    items = match.items
    wanted = [(name, dest.desc.dtype) for name, dest in match.dests]
    casts = [
        Cast(name.rstrip("\0"), items[name].view, dtype)
        for name, dtype in [*wanted, *optimizer_casts(contents, match)]
        if items.descs[items.rows[name]].dtype != dtype
    ]
    check_casts(contents.name, casts)


def optimizer_casts(contents: Contents, match: RestorePlan) -> Iterator[tuple[str, DType]]:
    """Yield each tensor of a torch optimizer's state, and what `load_state_dict` will make it."""
    optimizer = if_imported("torch.optim", "Optimizer")
    for value, state, path in match.states:
        if isinstance(value, optimizer):
            node = contents.whole_structure()
            for key in path:
                node = parts(node).get(key)
            found = _state_dtypes(value, node if state.saved is None else state.saved, node)
            yield from ((name, dtype) for name, dtype in found if name in match.fresh)


def _state_dtypes(optimizer: Any, node: Node, whole: Node) -> Iterator[tuple[str, DType]]:
    states, groups = (parts(parts(node).get(key)) for key in ("state", "param_groups"))
    keys = [key for group in groups.values() for key in parts(parts(group).get("params")).values()]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    kept = {"step", *parts(recipe_of(whole).get("dtypes"))}
    for key, param in zip(keys, params, strict=False):
        if isinstance(key, int | str) and param.is_floating_point():
            for field, part in parts(states.get(key)).items():
                if field not in kept and not is_subclass(part):
                    yield from ((name, as_dtype(param.dtype)) for name in references(part))


def spared(contents: Contents, attributes: Sequence[Pair]) -> set[Destination]:
    """Return the destinations that are files and have their values, or raise if one has not."""
    borrowed = [(name, dest) for name, dest in attributes if _is_borrowed(dest)]
    if not borrowed:
        return set()
    # Asked first, since a `Tensor` is mapped only when its address is wanted.
    addresses = [dest.target.view.address for _, dest in borrowed]
    files, find_place, found = shared_file_at(addresses), place_finder(), set()
    for (name, dest), file in zip(borrowed, files, strict=True):
        view = dest.target.view
        place = view.buffer.place() or find_place(view.address)
        if file is None or (place and place[0] in network_files.values()):
            continue
        if not have_same_values(contents.items[name].view, view):
            raise MismatchError(
                f"{contents.name}: {label(dest.path)!r} of the target is mapped from {file}, which "
                "this load would overwrite. If it is a data set, leave it out with "
                "mmstore.register(cls, skip=[...]). To fill it, put the array itself in the target"
            )
        found.add(dest)
    return found


def _is_borrowed(dest: Destination) -> bool:
    """Return whether the array may be a mapping, without asking the system."""
    if dest.target.view.buffer.device != CPU or not dest.target.view.desc.nbytes:
        return False
    if is_torch(dest.value):
        return not dest.value.untyped_storage().resizable()
    return not (isinstance(dest.value, np.ndarray) and dest.value.flags.owndata)


def has_other_versions(structure: Node) -> bool:
    """Return whether any object was saved by another version of a class that is registered."""
    return any_registered() and contains(structure, _is_outdated)


def upgraded(contents: Contents, *, verify: bool) -> Contents:
    """Return `contents` with each outdated object as today's class would have saved it."""
    if not (any_registered() and has_other_versions(structure := contents.whole_structure())):
        return contents
    if contents.receive:  # a channel can be read only once
        fetch(contents, verify=verify)
    items = dict(contents.items)
    flattener = Flattened(None, items, _FIRST_NEW_ID)

    def visit(node: Node, path: Path) -> Node:
        if _is_outdated(node):
            names = set(references(node))
            arrays = build_arrays(only(contents, names), None, share=False, verify=verify)
            shell = Rebuilder(arrays.__getitem__, shells=True).decode(node, path)
            for name in names:
                items.pop(name, None)
            return flattener.encode(shell, path)
        new = [visit(part, (*path, key)) for key, part in parts(node, path).items()]
        if isinstance(node, MappingNode):
            pairs = [(key, part) for (key, _), part in zip(node.items, new, strict=True)]
            return MappingNode(node.type, pairs, node.metadata, node.recipe)
        return SequenceNode(node.type, new, node.fields) if isinstance(node, SequenceNode) else node

    structure = visit(structure, ())
    return dataclasses.replace(contents, structure=structure, items={**items, **flattener.table()})


def _is_outdated(node: Node) -> bool:
    if type(node) is not MappingNode or not node.recipe:
        return False
    recipe = recipe_of(node)
    modules = [parts(module) for module in parts(recipe.get("modules")).values()]
    inner = (contains(module.get("attrs"), _is_outdated) for module in modules)
    return any(map(_differs, [recipe, *modules])) or any(inner)


def _differs(recipe: dict[Any, Node]) -> bool:
    entry = registered(recipe.get("class"))
    return entry is not None and entry.version != recipe.get("version", 1)
