"""Checks that import JAX, and so run in the process of `test_jax_and_keras`."""

import os
import re
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest

import mmstore as mm
from mmstore.formats.hdf5.library import running_child

X = np.random.default_rng(0).normal(size=(4, 3)).astype("f4")


class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.second, self.first = keras.layers.Dense(3), keras.layers.Dense(3)
        self.more = [keras.layers.Dense(3, dtype="bfloat16" if BFLOAT else None), self.first]

    def build(self, shape):
        self.scale = self.add_weight((), "random_normal")
        for layer in (self.second, *self.more):
            layer.build(shape)

    def call(self, x):
        return self.more[0](self.second(self.first(x))) * self.scale


BFLOAT = True


def network(seed, *, optimizer=None, width=3):
    keras.utils.set_random_seed(seed)
    inner = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(3)])
    norm = keras.layers.Normalization()
    norm.adapt(X + seed)
    x = start = keras.Input((3,))
    # More than ten, so that the names do not sort as the layers do.
    for layer in (norm, inner, Block(), *[keras.layers.Dense(3) for _ in range(10)]):
        x = layer(x)
    model = keras.Model(start, keras.layers.Dense(width)(keras.layers.Dropout(0.1)(x)))
    if optimizer:
        model.compile(optimizer, "mse")
    return model


def values(owner):
    return [np.asarray(variable).tobytes() for variable in getattr(owner, "weights", owner)]


def keras_files(folder):
    global BFLOAT
    for name in ("m.weights.h5", "m.keras", "m.h5"):
        BFLOAT = name != "m.h5"  # which Keras cannot read back
        model, path = network(0, optimizer="adam"), folder / name
        model.optimizer.build(model.trainable_variables)
        for number, variable in enumerate(model.optimizer.variables):
            variable.assign(np.full(variable.shape, number + 1, variable.dtype))
        (model.save_weights if "weights" in name else model.save)(path)
        mm.transfer(path, folder / "copy.mms")
        for source, optimizer in ((path, None), (folder / "copy.mms", "adam")):
            ours = mm.load(source, into=network(2, optimizer=optimizer))
            assert values(ours) == values(model), name
            np.testing.assert_array_equal(ours(X), model(X))
            if optimizer:
                assert values(ours.optimizer.variables) == values(model.optimizer.variables)
        if name == "m.keras":  # which is matched as the first is
            continue
        left = "optimizer_weights" if name == "m.h5" else "optimizer"
        ours = mm.load(path, into=network(2, optimizer="sgd"), exclude=left)
        assert values(ours) == values(model) and not ours.optimizer.built
        small = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
        for other in (network(3, optimizer="adam", width=2), network(3, optimizer="sgd"), small):
            before = values(other)
            with pytest.raises(mm.MismatchError):
                mm.load(path, into=other)
            assert values(other) == before
            assert not getattr(getattr(other, "optimizer", None), "built", False)


def frozen_layers(folder):
    """The legacy file lists a nested model's trainable weights first, whichever those are."""

    def nested(kind, seed, frozen):
        keras.utils.set_random_seed(seed)
        inner = keras.Sequential([kind(), kind()])
        model = keras.Sequential([keras.Input((3,)), inner])
        inner.layers[0].trainable = not frozen
        return model

    for kind in (lambda: keras.layers.Dense(3), keras.layers.BatchNormalization):
        (model := nested(kind, 0, frozen=True)).save(path := folder / "frozen.h5")
        assert values(mm.load(path, into=nested(kind, 1, frozen=True))) == values(model)
        with pytest.raises(mm.MismatchError, match="another order"):
            mm.load(path, into=nested(kind, 1, frozen=False))


def converted(path):
    """Run the lines that the error gives, and return what they save."""
    with pytest.raises(mm.FormatError, match="these lines convert it") as raised:
        mm.load(path)
    exec(textwrap.dedent(re.split("convert it:\n", str(raised.value))[1]), {"path": str(path)})
    return mm.load("model.mms")


def conversions(folder):
    import flax.serialization
    import orbax.checkpoint as ocp

    state = {"params": {"dense": {"kernel": X, "bias": keras.ops.ones(2, "bfloat16")}}, "step": 3}
    Path("f.msgpack").write_bytes(flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", state)
    with ocp.CheckpointManager(folder / "run") as manager:
        manager.save(5, args=ocp.args.StandardSave(state))
    for path in ("f.msgpack", "orbax", "run", "run/5"):
        found = converted(path)
        np.testing.assert_array_equal(found["params"]["dense"]["kernel"], X)
        assert found["step"] == 3 and found["params"]["dense"]["bias"].dtype.name == "bfloat16"


def checks(folder):
    os.chdir(folder)
    _child = running_child("a test")  # which is slow to start
    for check in (keras_files, frozen_layers, conversions):
        check(Path(folder))
        print(check.__name__)
