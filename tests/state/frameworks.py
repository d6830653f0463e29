"""The programs that `test_jax_and_keras` runs. Each prints the name of every check that passed."""

import io
import itertools

import flax.linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mmstore as mm

X = np.linspace(-1, 1, 24, dtype="float32").reshape(6, 4)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.drop = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.layers[1](self.layers[0](x)))


def new_nnx(seed):
    model = Net(nnx.Rngs(seed))
    rule = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 9))
    )
    return {"model": model, "optimizer": nnx.Optimizer(model, rule, wrt=nnx.Param)}


def step_nnx(run):
    run["optimizer"].update(run["model"], nnx.grad(lambda m: m(X).sum() ** 2)(run["model"]))
    return run["model"](X)


def new_linen(seed):
    layer, key = flax.linen.Dense(2), jax.random.key(seed)
    params = layer.init(key, X)["params"]
    return {
        "state": TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.1)),
        "key": key,
    }


def step_linen(run):
    state, (run["key"], key) = run["state"], jax.random.split(run["key"])
    x = X + jax.random.normal(key, X.shape)
    grads = jax.grad(lambda p: state.apply_fn({"params": p}, x).sum() ** 2)(state.params)
    run["state"] = jax.jit(lambda s, g: s.apply_gradients(grads=g))(state, grads)
    return run["state"].params["kernel"] * run["state"].step


def keras_model(seed, units=3):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    parts = [layers.Dense(units), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
    return keras.Sequential([keras.Input((4,)), *parts])


def new_keras(seed):
    for _ in range(seed):
        keras_model(0)  # shifts the names of all later layers
    model = keras_model(seed)
    model.compile(
        keras.optimizers.Adam(0.01 * (seed + 1), 0.9 - seed / 9, weight_decay=0.3 / (seed + 1)),
        "mse",
    )
    return {"model": model}


def step_keras(run):
    run["model"].train_on_batch(X, X[:, :1])
    return run["model"](X)


RUNS = {
    "nnx": (new_nnx, step_nnx),
    "linen": (new_linen, step_linen),
    "keras": (new_keras, step_keras),
}


def start(folder):
    for name, (new, step) in RUNS.items():
        run = new(0)
        step(run), step(run)
        mm.save(run, f"{folder}/{name}.mms")
        np.save(f"{folder}/{name}.npy", [step(run), step(run)])


def resume(folder):
    for name, (new, step) in RUNS.items():
        path = f"{folder}/{name}.mms"
        run = mm.load(path, into=new(1))
        resumed = np.array([step(run), step(run)])
        assert resumed.tobytes() == np.load(f"{folder}/{name}.npy").tobytes(), name
        assert {"param", "aux", "optimizer"} <= {t.role for t in mm.open(path).values()}, name
        print(name)


def round_trip(value, **options):
    channel = io.BytesIO()
    mm.save(value, channel)
    return mm.load(io.BytesIO(channel.getvalue()), **options)


def arrays_come_back_as_jax(_):
    source = {"w": jnp.arange(4, dtype="bfloat16"), "key": jax.random.key(3, impl="rbg")}
    loaded = round_trip(source)
    assert isinstance(loaded["w"], jax.Array) and loaded["w"].dtype == jnp.bfloat16
    assert loaded["w"].tolist() == [0, 1, 2, 3] and loaded["key"] == source["key"]
    plain = round_trip(source, framework="numpy")
    assert type(plain["w"]) is type(plain["key"]["data"]) is np.ndarray
    assert isinstance(round_trip(np.ones(2, "int8"), framework="jax"), jax.Array)


def a_template_may_be_abstract(_):
    def new():
        params = {"w": jnp.arange(3.0)}
        return (
            params,
            optax.chain(optax.identity(), optax.adam(0.1)).init(params),
            jax.random.key(5),
        )

    loaded = round_trip(new(), into=jax.eval_shape(new))
    assert jax.tree.structure(loaded) == jax.tree.structure(new())
    assert jax.tree.all(jax.tree.map(lambda a, b: bool((a == b).all()), loaded, new()))


def nothing_is_narrowed_silently(_):
    with pytest.raises(mm.UnsupportedError, match="jax_enable_x64"):
        round_trip([np.ones(2, "int64")], framework="jax")
    with pytest.raises(mm.MismatchError, match="jax_enable_x64"):
        round_trip([np.ones(2, "float64")], into=[jnp.zeros(2)])
    with jax.enable_x64():
        assert round_trip(np.array([2**40]), framework="jax").tolist() == [2**40]


def what_the_source_lacks_is_kept(_):
    target = flax.core.freeze({"a": jnp.zeros(2), "b": jnp.full(2, 7.0)})
    loaded = round_trip({"a": jnp.ones(2)}, into=target, strict=False)
    assert type(loaded) is type(target)
    assert (loaded["a"].tolist(), loaded["b"].tolist()) == ([1, 1], [7, 7])


def a_keras_checkpoint_loads_for_inference(_):
    run = new_keras(0)
    expected = step_keras(run)
    assert np.array_equal(round_trip(run["model"], into=keras_model(1))(X), expected)


def keras_shapes_are_checked(_):
    target = keras_model(1, units=5)
    before = target.get_weights()
    with pytest.raises(mm.MismatchError, match=r"'variables/0' has shape \(4, 3\)"):
        round_trip(keras_model(0), into=target)
    assert all(map(np.array_equal, before, target.get_weights()))


def keras_state_must_mean_the_same(_):
    run, target = new_keras(0), keras_model(1)
    step_keras(run)
    target.compile(keras.optimizers.Adamax(), "mse")
    with pytest.raises(mm.MismatchError, match="Adam, the target an Adamax"):
        round_trip(run["model"], into=target)
    assert not target.optimizer.built
    source, target = keras.layers.Normalization(), keras.layers.Normalization()
    source.adapt(X)
    target.build(X.shape)
    assert np.array_equal(round_trip(source, into=target)(X), source(X))


def a_train_state_is_filled_in_place(_):
    source, target = new_linen(0), new_linen(1)["state"]
    step_linen(source)
    assert mm.transfer(source["state"], target) is target and target.step == 1


def mapping_points_to_transfer(folder):
    for network in (new_nnx(0), keras_model(0), [jnp.ones(1)]):
        with pytest.raises(mm.UnsupportedError, match="transfer"):
            mm.map_network(f"{folder}/live.mms", network)


def a_container_in_two_places_takes_the_values_of_each(_):
    def new(rule):
        params = {"layer": {"w": jnp.ones(2)}}
        state = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1))
        return {"opt": rule.init(params), "params": params, "pair": [state, state]}

    for rule in (optax.contrib.prodigy(), optax.contrib.dog()):
        counts = itertools.count()
        source = jax.tree.map(lambda leaf, counts=counts: leaf + next(counts), new(rule))
        params = (target := new(rule))["params"]
        round_trip(source, into=target)
        assert target["params"] is params
        assert all(map(np.array_equal, jax.tree.leaves(target), jax.tree.leaves(source)))
    flat = {"a/w": np.float32([1]), "b/w": np.float32([2])}
    loaded = round_trip(flat, into=dict.fromkeys("ab", {"w": jnp.zeros(1)}))  # noqa: RUF024
    assert [part["w"].item() for part in loaded.values()] == [1, 2]


def a_load_leaves_the_other_place_of_a_container(_):
    rule, trained = optax.contrib.prodigy(), {"w": jnp.full(1, 7.0)}
    state = rule.init(params := {"w": jnp.zeros(1)})
    params = round_trip(trained, into=params)
    state = round_trip(rule.init({"w": jnp.ones(1)}), into=state)
    assert (params["w"].item(), state.params0["w"].item()) == (7, 1)
    for key in "ab":
        target = dict.fromkeys("ab", {"w": jnp.zeros(1)})  # noqa: RUF024
        round_trip({key: trained}, into=target, strict=False)
        assert [part["w"].item() for part in target.values()] == [7 * (k == key) for k in "ab"]


def a_variable_in_two_places_cannot_take_two_values(_):
    for make in (lambda n: nnx.Param(jnp.full(2, n)), lambda n: keras.Variable(np.full(2, n))):
        assert round_trip([make(1.0)] * 2, into=[make(0.0)] * 2)[0][0] == 1
        with pytest.raises(mm.MismatchError, match="one object in the target"):
            round_trip([make(1.0), make(2.0)], into=[make(0.0)] * 2)


def checks(folder):
    for check in (
        arrays_come_back_as_jax,
        a_template_may_be_abstract,
        nothing_is_narrowed_silently,
        what_the_source_lacks_is_kept,
        a_keras_checkpoint_loads_for_inference,
        keras_shapes_are_checked,
        keras_state_must_mean_the_same,
        a_train_state_is_filled_in_place,
        mapping_points_to_transfer,
        a_variable_in_two_places_cannot_take_two_values,
        a_container_in_two_places_takes_the_values_of_each,
        a_load_leaves_the_other_place_of_a_container,
    ):
        check(folder)
        print(check.__name__)
