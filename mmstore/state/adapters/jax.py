"""The adapter for JAX: arrays, keys, registered pytrees such as Optax's, and Flax nnx."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmstore.buffers.base import View
from mmstore.contents.tree import Node, TensorRef, parts
from mmstore.errors import UnsupportedError
from mmstore.interop.detect import framework_view, is_jax_on_gpu
from mmstore.interop.jax import narrowing
from mmstore.layout.desc import Desc
from mmstore.optional import import_jax
from mmstore.state.adapters.objects import is_plain
from mmstore.state.protocol import Descs, State
from mmstore.tensor.tensor import Tensor

_KEY_KINDS = ("threefry2x32", "rbg", "unsafe_rbg")
_KEY_ATTRIBUTES = ("key", "name", "idx")  # where JAX's kinds of path entry keep their value


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of `value` if it is one of JAX's."""
    jax = import_jax()
    if isinstance(value, jax.Array) or (descs and isinstance(value, jax.ShapeDtypeStruct)):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return _key_state(value, saved) if is_key else _array_state(value, saved, descs)
    if (nnx := sys.modules.get("flax.nnx")) and (state := _nnx_state(nnx, value)):
        return state
    # These have adapters that change them in place, and keep their static fields too.
    if (
        isinstance(value, dict | list | tuple)
        or hasattr(type(value), "state_dict")
        or is_plain(value)
    ):
        return None
    found, tree = jax.tree_util.tree_flatten_with_path(value, lambda part: part is not value)
    if (len(found) == 1 and found[0][1] is value) or callable(getattr(value, "func", None)):
        return None
    keys = [next(getattr(p[0], a) for a in _KEY_ATTRIBUTES if hasattr(p[0], a)) for p, _ in found]
    fields = dict(zip(keys, (part for _, part in found), strict=True))
    return State(fields, lambda new: tree.unflatten([new[key] for key in keys]))


def build_key(fields: dict[str, Any]) -> Any:
    """Return the typed random key that `fields` describe."""
    if fields["impl"] not in _KEY_KINDS:
        raise ValueError(f"key kind {fields['impl']!r} is unknown")
    return import_jax().random.wrap_key_data(fields["data"], impl=fields["impl"])


def _is_tied(template: Any) -> bool:
    return getattr(template, "committed", True)


def _placed_like(template: Any, new: Any) -> Any:
    return import_jax().device_put(new, template.sharding if _is_tied(template) else None)


def _array_state(value: Any, saved: Node, descs: Descs | None) -> State:
    def objections() -> Iterator[str]:
        if descs and isinstance(saved, TensorRef) and (cause := narrowing(descs(saved.name).dtype)):
            yield cause

    def restore(new: Any) -> Any:
        return _placed_like(value, _gpu().jax_array(new._view) if isinstance(new, Tensor) else new)

    # A JAX array cannot be changed, so loading fills a new one.
    if descs:
        array = _like(value)
    else:
        view = framework_view(value) if is_jax_on_gpu(value) else None
        array = Tensor(view) if view else np.asarray(value)
    return State(array, restore, kind="jax", objections=objections, copies=True, foreign="JAX")


def _like(template: Any) -> Any:
    """Return an array to fill in place of `template`, which takes no memory until it is filled."""
    desc = Desc(template.shape, template.dtype) if is_jax_on_gpu(template) else None
    if desc and len(places := template.sharding.device_set) == 1 and _gpu().is_worth_sharing(desc):
        return Tensor(View(desc, _gpu().JaxBuffer(desc, *places, committed=_is_tied(template))))
    return np.empty(template.shape, template.dtype)


def _gpu() -> Any:
    from mmstore.interop import cuda

    return cuda


def _key_state(value: Any, saved: Node) -> State:
    jax = import_jax()
    impl = next((k for k in _KEY_KINDS if jax.random.key(0, impl=k).dtype == value.dtype), None)
    if impl is None:
        raise UnsupportedError(f"a key of {value.dtype} is not supported; save its key_data")
    if isinstance(value, jax.Array):
        data = np.array(jax.random.key_data(value))
    else:
        data = np.empty(jax.eval_shape(jax.random.key_data, value).shape, np.uint32)

    def objections() -> Iterator[str]:
        if parts(saved).get("impl") != impl:
            yield f"the target is a typed key of kind {impl}, and the source is not"

    return State(
        {"impl": impl, "data": data},
        lambda new: _placed_like(value, build_key(new)),
        "aux",
        "jax",
        "jax.key",
        objections=objections,
        copies=True,
        foreign="JAX",
    )


def _nnx_state(nnx: Any, value: Any) -> State | None:
    if isinstance(value, nnx.Variable):
        optimizers = isinstance(value, nnx.OptState)
        role = "param" if isinstance(value, nnx.Param) else "optimizer" if optimizers else "aux"
        return State(
            value.get_raw_value(), value.set_raw_value, role, foreign="JAX", is_variable=True
        )
    if isinstance(value, nnx.State):
        return State(dict(value), value.update, foreign="JAX")
    if isinstance(value, nnx.Pytree):
        state = nnx.state(value)
        roles = "optimizer" if isinstance(value, nnx.Optimizer) else None
        return State(state, lambda new: nnx.update(value, new), roles, foreign="JAX")
    return None
