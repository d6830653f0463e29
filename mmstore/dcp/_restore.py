"""A checkpoint into a state whose tensors are spread over ranks, in two steps."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from mmstore.buffers.devices import allocate
from mmstore.contents.select import only
from mmstore.contents.table import Contents
from mmstore.contents.tree import CONTAINERS, Node, TensorRef, children, named, parts, references
from mmstore.copy.casts import Cast, check_casts
from mmstore.copy.read import fetch
from mmstore.copy.run import converted, copy
from mmstore.dcp._tensors import empty_like, is_distributed, local_parts
from mmstore.errors import BusyError, Error, MismatchError, UnsupportedError
from mmstore.formats.sharded.slices import Assembled, Request, part_of, row_major, whole_box
from mmstore.interop.torch import torch_dtype
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import as_dtype
from mmstore.state.allocate import build_arrays
from mmstore.state.match import RestorePlan
from mmstore.state.protocol import Replaceable
from mmstore.state.restore import hand_over, optimizer_casts, spared, upgraded, without_repeats
from mmstore.tensor.arrays import Target, as_target, mark_changed

_NOWHERE = allocate(Desc(0))


class Restoration:
    """Making one matches and verifies this rank's part, and changes nothing. Then `apply` it."""

    def __init__(self, contents: Contents, target: Any, strict: bool) -> None:
        contents = upgraded(contents, verify=True)
        self._match = match = RestorePlan(contents, target, strict=strict, targets=_target)
        self._contents = contents = dataclasses.replace(contents, items=match.items)
        fresh = _fresh_tensors(contents, match)
        without_repeats(contents, match.dests, True)  # which refuses to tie what differs
        attributes = [pair for pair in match.attributes if not is_distributed(pair[1].value)]
        fetch(only(contents, {name for name, _ in attributes}))
        unchanged = spared(contents, attributes)
        dests, new = hand_over(match, is_distributed)
        handed = [(name, dest.value) for name, dest in new]
        dests = [pair for pair in dests if pair[1] not in unchanged]
        self._arrays = [(n, dest.value) for n, dest in without_repeats(contents, dests, False)]
        self._arrays += [*fresh.items(), *handed]
        # A module casts what it is handed, to the dtype of its own tensor.
        names = dict(handed)
        self._later = {name: dest.target.desc.dtype for name, dest in match.dests if name in names}
        whole = only(contents, match.fresh - fresh.keys())
        self._requests: list[Request] = []
        self._others: list[tuple[str, Target]] = []
        for name, array in self._arrays:
            self._want(name, array)
        checks = [Request(request.name, request.box) for request in self._requests]
        _serve(contents, checks, verify=True)
        fetch(only(contents, {name for name, _ in self._others}))
        self._check_casts()
        match.prepare({**build_arrays(whole, None, share=False, verify=True), **fresh})

    def apply(self) -> Any:
        """Fill the target, and return it."""
        _serve(self._contents, self._requests, verify=False)
        for name, target in self._others:
            target.fill(self._contents.items[name].view)
        for _, array in self._arrays:
            mark_changed(array)
        return self._match.finish()

    def _check_casts(self) -> None:
        """Refuse a value in this rank's part that its target's dtype cannot hold."""
        items = self._contents.items
        later = self._later | dict(optimizer_casts(self._contents, self._match))
        casts = [Cast(name, items[name].view, target.desc.dtype) for name, target in self._others]
        for name, box, target in self._requests:
            assert target is not None
            view, dtype = items[name].view, later.get(name, target.desc.dtype)
            if isinstance(buffer := view.buffer, Assembled):
                buffer.checkpoint.check_cast(buffer.tensor, box, dtype)
            else:
                casts.append(Cast(name, view if view.desc.blocks else part_of(view, box), dtype))
        whole = later.keys() - dict(self._arrays).keys()
        casts += [Cast(name, items[name].view, later[name]) for name in sorted(whole)]
        check_casts(self._contents.name, casts)

    def _want(self, name: str, array: Any) -> None:
        if is_distributed(array):
            try:
                found = [(box, as_target(part)) for box, part in local_parts(array)]
            except Error as error:
                raise named(error, (name,)) from None
            self._requests += [Request(name, box, target.view) for box, target in found]
        elif (target := as_target(array)).put is None and isinstance(array, torch.Tensor):
            self._requests.append(Request(name, whole_box(array.shape), target.view))
        else:
            self._others.append((name, target))


def check_same(where: str, seen: Sequence[object]) -> None:
    """Refuse to go on unless the ranks have all `seen` the same save."""
    if len(set(seen)) > 1:
        raise BusyError(
            f"{where}: the ranks see different checkpoints here, so nothing was loaded. Wait for "
            "the save that is replacing it, and give all ranks one directory that they share"
        )


def _target(array: Any) -> Target:
    """Describe a distributed tensor as a whole, to be matched. Only its parts are ever filled."""
    if not is_distributed(array):
        return as_target(array)
    if any(as_target(part).put for _, part in local_parts(array)):
        raise UnsupportedError(
            "a sharded tensor on the meta device has no memory; use `to_empty`, and then compute "
            "the non-persistent buffers again"
        )
    return Target(row_major(tuple(array.shape), as_dtype(array.dtype)), _NOWHERE, id)


def _serve(contents: Contents, requests: Sequence[Request], *, verify: bool) -> None:
    """Serve requests from a sharded checkpoint, or from whatever else has the tensors."""
    sliced, checkpoint, whole = [], None, []
    for request in requests:
        if isinstance(buffer := contents.items[request.name].view.buffer, Assembled):
            sliced.append(request._replace(name=buffer.tensor))
            checkpoint = buffer.checkpoint
        else:
            whole.append(request)
    if checkpoint:
        checkpoint.read(sliced, verify=verify)
    fetch(only(contents, {request.name for request in whole}), verify=verify)
    for name, box, target in whole:
        if target is not None:
            view = contents.items[name].view
            if view.desc.blocks:
                view = converted(view, Desc(view.desc.shape, view.desc.dtype))
            copy(part_of(view, box), target)


def _fresh_tensors(contents: Contents, match: RestorePlan) -> dict[str, Any]:
    """Return the sharded tensors for state that an object takes whole, as an optimizer does."""
    structure = contents.whole_structure()
    present: dict[str, Any] = {}
    params: dict[str, Any] = {}
    for value, state, path in match.states:
        node = structure
        for key in path:
            node = parts(node).get(key)
        if isinstance(value, torch.optim.Optimizer) and state.saved is not None:
            node = state.saved  # in the order of the target's parameters
        present.update(_tensors_at(state.tree, node))
        if isinstance(value, torch.optim.Optimizer):
            params.update(_parameters_of(value, node))
    arrays = [*present.values(), *(dest.value for _, dest in match.dests)]
    models = [array for array in arrays if isinstance(array, DTensor)]
    fresh: dict[str, Any] = {}
    reused: dict[int, object] = {}
    for name in sorted(match.fresh):
        view = contents.items[name].view
        old: Any = present.get(name)
        shape, buffer = view.desc.shape, view.buffer
        was_spread = isinstance(buffer, Assembled) and buffer.entry.distributed
        model: Any = params.get(name) if old is None else old
        if model is None and was_spread and models:
            model = _model_for(contents.name, name, shape, models)
        if not is_distributed(model):
            continue
        dtype = torch_dtype(view.desc.dtype)
        fits = old is not None and (old.shape, old.dtype) == (shape, dtype)
        if fits and reused.setdefault(_address(old), view) == view:  # and so no second copy
            fresh[name] = old.detach()
        elif old is not None or was_spread or 0 < len(shape) == model.ndim:  # not a step count
            fresh[name] = empty_like(model, shape, dtype)
    return fresh


def _address(tensor: Any) -> int:
    return next((part.data_ptr() for _, part in local_parts(tensor)), id(tensor))


def _tensors_at(value: Any, node: Node) -> Iterator[tuple[str, Any]]:
    """Yield the name of each saved tensor that has a tensor in its place in `value`."""
    if isinstance(value, Replaceable):
        yield from _tensors_at(value.value, node)
    elif isinstance(node, TensorRef) and isinstance(value, torch.Tensor):
        yield node.name, value
    elif isinstance(value, CONTAINERS) and (saved := parts(node)):
        for key, part in children(value):
            yield from _tensors_at(part, saved.get(key))


def _parameters_of(optimizer: torch.optim.Optimizer, node: Node) -> Iterator[tuple[str, Any]]:
    """Yield the name of each tensor in an optimizer's saved state, with its parameter."""
    states, groups = (parts(parts(node).get(key)) for key in ("state", "param_groups"))
    keys = [key for group in groups.values() for key in parts(parts(group).get("params")).values()]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for key, param in zip(keys, params, strict=False):
        if isinstance(key, int | str):
            yield from ((name, param) for name in references(states.get(key)))


def _model_for(where: str, name: str, shape: tuple[int, ...], models: Sequence[DTensor]) -> DTensor:
    """Return a tensor that is cut as all those of this shape are."""
    alike = {(m.device_mesh, tuple(m.placements)): m for m in models if m.shape == shape}
    if len(alike) != 1:
        raise MismatchError(
            f"{where}: {name!r} was sharded, and the target, which is unchanged, has nothing in "
            "its place that says how to shard it now. Put a DTensor of its shape there"
        )
    return alike.popitem()[1]
