"""`assert_round_trips` on JAX, Optax and Flax. `test_testing` runs this in a process of its own."""

import dataclasses
import io

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mmstore as mm
from mmstore.testing import _round_trip, assert_round_trips


def ones(*shape, dtype="float32"):
    return jnp.asarray(np.ones(shape, dtype))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(2, 2, rngs=rngs, kernel_init=lambda _, shape, dtype: ones(*shape))
        self.layers = nnx.List([linear, nnx.BatchNorm(2, rngs=rngs), linear])
        self.drop, self.table, self.calls = nnx.Dropout(0.3, rngs=rngs), ones(2), nnx.Variable(3)


@flax.struct.dataclass
class Struct:
    weight: jax.Array
    name: str = flax.struct.field(pytree_node=False, default="net")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    weight: jax.Array
    bias: jax.Array


@jax.tree_util.register_pytree_node_class
class Scaled:
    """It looks like an array, so it is saved as the pytree that it says it is."""

    def __init__(self, values, scale):
        self.values, self.scale = values, scale

    def __array__(self, *_, **__):
        return np.asarray(self.values) * self.scale

    def tree_flatten(self):
        return (self.values, self.scale), None

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children, *(static or ()))


@jax.tree_util.register_pytree_node_class
class StaticScale(Scaled):
    def tree_flatten(self):
        return (self.values,), (self.scale,)


class Forgetful:
    def __init__(self, lost):
        self.kept, self.lost = ones(2), lost

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unregistered(nnx.Module, pytree=False):
    def __init__(self):
        self.helper = Forgetful(ones(2))


def whole():
    params = {"w": ones(2, 2), "b": ones(2, dtype=jnp.bfloat16)}
    rule = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.1))
    model = Net()
    yield ones(3)
    yield [ones(), ones(0, 2), ones(2, dtype=bool), jnp.asarray(1.0), params["w"], params["w"]]
    yield jax.random.key(0)
    yield (
        jax.random.key(1, impl="rbg"),
        jax.random.split(jax.random.key(0)),
        jax.random.PRNGKey(0),
    )
    yield {"params": params, "opt_state": rule.init(params)}
    yield flax.core.freeze({"layer": params, "count": 3})
    yield TrainState.create(apply_fn=flax.linen.Dense(2).apply, params=params, tx=rule)
    yield Struct(ones(2)), Slotted(ones(2), ones(1)), Scaled(ones(2), 0.5)
    yield {"model": model, "optimizer": nnx.Optimizer(model, rule, wrt=nnx.Param)}
    yield nnx.state(model)
    yield nnx.Param(ones(2))


def broken():
    yield Forgetful(ones(2)), r"'lost' has other values in 2 of 2 places \(\[0\] was 1.0 and"
    yield Forgetful(jax.random.key(0)), "'lost' has other values"
    yield Forgetful(optax.adam(0.1).init([ones(1)])), "'lost/0/mu/0' has other values"
    yield Forgetful(flax.core.freeze({"a": {"w": ones(1)}})), "'lost/a/w' has other values"
    yield Forgetful(Net()), "(?s)'lost/layers/1/mean/value'.*'lost/table'.*'lost/calls/value'"
    yield {"x": StaticScale(ones(2), 0.5)}, "'x/scale' was 0.5"
    yield Forgetful(nnx.Param(ones(1))), "'lost/value' has other values"
    yield Unregistered(), "'helper/lost' has other values"


def spoiled():
    key = jax.random.key(0, impl="rbg")
    yield ones(2), np.ones(2, "float32"), "loads as an ndarray"
    yield ones(2), ones(2, dtype="float16"), "was float32.2. and is float16"
    yield key, jax.random.key_data(key), "was of type key<rbg> and is of type uint32"
    yield key, jax.random.key(0, impl="unsafe_rbg"), "is of type key<urbg>"
    yield nnx.Param(ones(2)), -ones(2), "other values"


def main():
    for value in whole():
        mm.save(value, before := io.BytesIO())
        assert_round_trips(value)
        mm.save(value, after := io.BytesIO())
        assert after.getvalue() == before.getvalue()
    for value, message in broken():
        with pytest.raises(AssertionError, match=message):
            assert_round_trips(value)
    for value, wrong, message in spoiled():
        _round_trip.load = lambda file, into=None, wrong=wrong: (
            wrong if into is None else mm.load(file, into=into)
        )
        with pytest.raises(AssertionError, match=message):
            assert_round_trips(value)
    print("done")
