"""The state of a `ZeroRedundancyOptimizer`, of which each rank has a part.

Its own `state_dict` returns what `consolidate_state_dict` last gathered, however long ago.
"""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from mmstore.errors import UnsupportedError
from mmstore.interop.torch import is_torch
from mmstore.optional import import_torch

# For each optimizer that is watched, the gathered state that a step or a load has overtaken.
_overtaken: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


def is_zero_redundancy(value: Any) -> bool:
    """Return whether `value` is an optimizer of whose state each rank has a part."""
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(value, getattr(module, "ZeroRedundancyOptimizer", ()))


def state_dict(optimizer: Any, *, to_load: bool) -> Any:
    """Return the present state dict of any optimizer, or refuse if this rank lacks a part."""
    if not is_zero_redundancy(optimizer):
        return optimizer.state_dict()
    if to_load:  # its own method raises until the state has been gathered
        _watch(optimizer)
        return import_torch().optim.Optimizer.state_dict(optimizer)
    if optimizer.world_size == 1:
        return own_state_dict(optimizer)
    if not is_consolidated(optimizer):
        raise UnsupportedError(
            "this rank has only a part of the optimizer's present state; call its "
            "consolidate_state_dict() on all ranks before each save, and save on rank 0. "
            "Or call Checkpoints.save on all ranks, with a directory that they share"
        )
    return optimizer.state_dict()


def own_state_dict(optimizer: Any) -> dict[str, Any]:
    """Return this rank's part of the state dict."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    own = optimizer.optim.state
    state = {index: own[param] for index, param in enumerate(params) if param in own}
    return {**import_torch().optim.Optimizer.state_dict(optimizer), "state": state}


def is_consolidated(optimizer: Any) -> bool:
    """Return whether this rank has gathered the state, and nothing shows a step since then."""
    _watch(optimizer)
    gathered = optimizer._all_state_dicts
    if not gathered or _overtaken[optimizer] is gathered:
        return False
    # A step may have come before the first look at this optimizer, and so before the hook.
    own, then = optimizer.optim.state_dict()["state"], gathered[optimizer.rank]["state"]
    if not _is_same(own, then):
        return False
    # What was on the CPU has not been copied, so it has kept up. The parts of other ranks have not.
    others = [part["state"] for rank, part in enumerate(gathered) if rank != optimizer.rank]
    ours, theirs = _steps([own]), _steps(others)
    return not (ours and theirs) or min(ours) <= max(theirs)


def _watch(optimizer: Any) -> None:
    if optimizer not in _overtaken:
        _overtaken[optimizer] = None
        optimizer.register_step_post_hook(_overtake)
        optimizer.register_load_state_dict_post_hook(_overtake)


def _overtake(optimizer: Any, *_: object) -> None:
    _overtaken[optimizer] = optimizer._all_state_dicts


def _is_same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if isinstance(now, dict):
        is_alike = isinstance(then, dict) and now.keys() == then.keys()
        return is_alike and all(_is_same(part, then[key]) for key, part in now.items())
    if is_torch(now) and is_torch(then):
        return bool(now.cpu().isclose(then, rtol=0, atol=0, equal_nan=True).all())
    return not isinstance(now, int) or now == then


def _steps(states: Iterable[dict[Any, Any]]) -> list[float]:
    return [float(slots["step"]) for state in states for slots in state.values() if "step" in slots]
