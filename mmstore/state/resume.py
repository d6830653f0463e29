"""Giving a network that is being mapped the values of its file."""

import copy
import re
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import check_not_refused
from mmstore.buffers.mapped import realign
from mmstore.buffers.private import lend_unguarded
from mmstore.contents.moves import is_branch, modules_of
from mmstore.contents.names import NO_NAMES, Names
from mmstore.contents.table import Contents, Table
from mmstore.contents.tree import (
    ABSENT,
    CONTAINERS,
    Node,
    TensorRef,
    children,
    label,
    parts,
    references,
)
from mmstore.errors import LayoutError, MismatchError, listing
from mmstore.interop.torch import is_meta, is_torch
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import packed
from mmstore.optional import import_torch
from mmstore.state.allocate import TORCH_KINDS
from mmstore.state.bind import bind, check_bindable, check_on_host, handed, hooked, unrecorded
from mmstore.state.grouped import Reshaped
from mmstore.state.match import RestorePlan
from mmstore.state.restore import (
    copy_all,
    fill,
    hand_over,
    has_other_versions,
    request,
    without_repeats,
)
from mmstore.system import backend
from mmstore.system.mmap import Loan, address, is_read_only
from mmstore.tensor.arrays import Target, as_target, bound_array, source_view

_USE_LOAD = "Copy it with mmstore.load(file, into=network), and map a new file"
# By the id of the buffer that each stands in for, which it keeps alive.
_private: "weakref.WeakValueDictionary[int, Loan]" = weakref.WeakValueDictionary()


def plan_resume(
    contents: Contents, network: Any, names: Names = NO_NAMES, *, writable: bool
) -> RestorePlan:
    """Match `network` with `contents`, or raise if it cannot use their bytes as they are."""
    # A writer would drop what the network has no place for.
    asked = request(
        contents, network, names, spare=not writable, join=writable, targets=_replaceable
    )
    verb = "mmstore.load" if writable else "map_network"
    match = asked._replace(prepare=_check_version, verb=verb).checked()
    if writable and match.naming.left_out and match.naming.spared:
        raise MismatchError(
            f"{contents.name} has {listing(sorted(match.naming.spared))} for what is excluded, "
            f"which training here would delete. {_USE_LOAD}"
        )
    check_bindable(network, match.states)
    table = match.items
    if grouped := {k for k, buffer in table.unlocated().items() if isinstance(buffer, Reshaped)}:
        found = [name for name, k in zip(table.names, table.numbers, strict=True) if k in grouped]
        raise MismatchError(
            f"{contents.name} has {listing(found)} with an axis of groups, which the network "
            f"cannot use directly. {_USE_LOAD}"
        )
    for name, dest in match.dests:
        old, new = match.items[name].view.desc, dest.target.desc
        if not name.endswith("\0") and (old.blocks or old.dtype != new.dtype):
            check_not_refused(match.items[name].view.buffer)
            cause = "its layout is blocked" if old.blocks else "the dtypes differ"
            other = "" if old.blocks else ". Or build the network in the file's dtype"
            raise MismatchError(
                f"{contents.name}: {name!r} is stored as {old}, which the network's {new} "
                f"cannot use directly: {cause}. {_USE_LOAD}{other}"
            )
    if writable and (lost := unrecorded(match)):
        raise MismatchError(
            f"{contents.name} has {listing(lost)} in attributes of modules, which training "
            "here would delete. Mark them with mmstore.register(cls, aux=[...]), or load the "
            "network and map a new file"
        )
    return match


def _check_version(contents: Contents) -> Contents:
    if has_other_versions(contents.whole_structure()):
        raise MismatchError(f"{contents.name} was saved by another version of a class. {_USE_LOAD}")
    return contents


def can_resume_by_view(match: RestorePlan) -> bool:
    """Return whether the target has meta tensors, and no load hook that needs them on the heap."""
    return not _has_hooks(match) and any(is_meta(dest.value) for _, dest in match.dests)


def resume_by_copy(contents: Contents, network: Any, names: Names, match: RestorePlan) -> None:
    """Load the network, and refuse a hook that leaves it different from the file."""
    fill(contents, network, join=True, names=names)
    if lost := list(_not_given_back(match)):
        raise MismatchError(
            f"{contents.name}: a load hook of the network drops, renames or reshapes "
            f"{listing(lost)}, which training here would delete. The file is unchanged, and the "
            "network is as `load` leaves it. Map a new file with it"
        )
    if changed := [name for name, _, is_same in hooked(match.contents, match) if not is_same]:
        raise MismatchError(
            f"{contents.name}: a load hook of the network changes {listing(changed)}, and "
            "would do so again at each opening. The file is unchanged, and the network is as "
            "`load` leaves it. Map a new file with it, and resume that without the hook"
        )


def _not_given_back(match: RestorePlan) -> Iterator[str]:
    """Yield the entries that loaders have taken, and that their modules would not save again."""
    for module, state, path in match.states:
        if state.kind != "torch" or state.handed is None:
            continue
        own, recipes = module.state_dict(keep_vars=True), modules_of(state.saved)
        apart = set(state.verdict.apart if state.verdict else ())
        for key, node in parts(state.saved).items():
            prefix, _, name = str(key).rpartition(".")
            recipe = parts(recipes.get(prefix))
            if key in own:
                is_kept = apart.isdisjoint(references(node)) or _holds(own[key], node, match.items)
            else:  # the recipe has the state that is in no state dict
                is_kept = any(name in parts(recipe.get(table)) for table in ("attrs", "buffers"))
            if not (is_kept or node is ABSENT):
                yield label((*path, key))


def _holds(value: Any, node: Node, items: Table) -> bool:
    """Return whether `value` has each tensor of `node`, in its shape."""
    if isinstance(node, TensorRef):
        return getattr(value, "shape", None) == items.desc(node.name).shape
    if not is_branch(node):
        return True
    ours = dict(children(value)) if isinstance(value, CONTAINERS) else {}
    return all(_holds(ours.get(key), part, items) for key, part in parts(node).items())


def resume_by_view(network: Any, match: RestorePlan, *, private: bool) -> None:
    """Bind the network without a copy, but for the tensors that a hook changes.

    It may write to `private` mappings, so what it keeps apart must not share one.
    """
    contents, items = match.contents, match.items
    without_repeats(contents, match.dests, strict=True)
    match.prepare(
        {
            name: array_over(contents.name, name, items[name].view, items[name].kind in TORCH_KINDS)
            for name in match.fresh
        }
    )
    dests, copies = hand_over(match)
    copy_all(items, copies, is_apart=True)
    # torch copies what a hook has seen into the module's own tensors, so those must be apart.
    owners: dict[View, object] = {}
    may_write = private or _has_hooks(match)
    seen = {id(dest.value) for _, dest in handed(match)}

    def array(name: str, tensor: Any, identity: object) -> Any:
        is_second = may_write and owners.setdefault(items[name].view, identity) != identity
        with _mode_of(tensor):
            new = array_over(contents.name, name, items[name].view, is_torch(tensor))
            return copy.deepcopy(new) if is_second or id(tensor) in seen else new

    bind(network, [(d.value, array(n, d.value, d.identity())) for n, d in dests])
    match.finish()
    seen.clear()
    names = {name for name, _ in handed(match)}
    late = [(n, t) for n, t, is_same in hooked(contents, match, names) if is_same]
    bind(network, [(t, array(name, t, id(t))) for name, t in late])


def array_over(file: str, name: str, view: View, for_torch: bool) -> Any:
    """Return an array that shares the bytes of the tensor `name`, or raise if none can."""
    try:
        if for_torch and not backend.mappings_follow_files and view.buffer.why_read_only():
            realign(view, is_fresh=True)
            # torch has no read-only flag, and its write to such a page would end the process.
            if view.desc.nbytes and is_read_only(view.address):
                view = private_view(view)
        return bound_array(view, for_torch=for_torch)
    except LayoutError as error:
        cause = re.split(r"\. Copy it|; use `buffer`", str(error))[0]  # without its remedy
        raise MismatchError(
            f"{file}: the network cannot use {name!r} directly: {cause}. {_USE_LOAD}"
        ) from error


def private_view(view: View) -> View:
    """Return a read-only `view` on copy-on-write pages, which all views of its buffer share."""
    buffer = view.buffer
    if (loan := _private.get(id(buffer))) is None:
        data = lend_unguarded(View(Desc((buffer.nbytes,), "uint8"), buffer))
        loan = _private[id(buffer)] = Loan(address(data), data.size, (data, buffer), writable=True)
    return view._replace(buffer=Buffer(np.asarray(loan)))


def _mode_of(tensor: Any) -> AbstractContextManager[object]:
    """Return the inference mode that a tensor was made in. Memory from the other would break it."""
    if is_torch(tensor) and not tensor.is_meta:
        torch = import_torch()
        if tensor.is_inference() != torch.is_inference_mode_enabled():
            return cast(AbstractContextManager[object], torch.inference_mode(tensor.is_inference()))
    return nullcontext()


def _has_hooks(match: RestorePlan) -> bool:
    return any(state.handed is not None for _, state, _ in match.states)


def _replaceable(value: Any) -> Target:
    """Describe an array whose memory will be replaced, and so need not be writable."""
    if is_meta(value):
        return as_target(value)
    view = source_view(value)
    check_on_host("a tensor", view)
    return Target(packed(view.desc), view)
