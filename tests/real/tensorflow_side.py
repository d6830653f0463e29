"""Run by an interpreter that has TensorFlow: `write FOLDER`, then `read FOLDER`."""

import json
import sys
from pathlib import Path


def listed(prefix):
    """Return the dtype, shape and bytes of each tensor as TensorFlow reads it."""
    reader, found = tf.train.load_checkpoint(prefix), {}
    for name, dtype in reader.get_variable_to_dtype_map().items():
        if dtype != tf.variant:
            # The reader's own get_tensor lacks the 8-bit floats.
            (tensor,) = tf.raw_ops.RestoreV2(
                prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
            )
            array = np.array(tensor.numpy(), object if dtype == tf.string else None)
            data = [s.hex() for s in array.flat] if dtype == tf.string else array.tobytes().hex()
            found[name] = [dtype.name, list(array.shape), data]
    return found


def training(seed):
    tf.keras.utils.set_random_seed(seed)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [layers.Input((3, 4)), layers.LSTM(5), layers.BatchNormalization(), layers.Dense(2)]
    )
    optimizer = tf.keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    return tf.train.Checkpoint(
        model=model,
        optimizer=optimizer,
        rows=iter(tf.data.Dataset.range(100).shuffle(100, seed=1)),
        words=tf.Variable([f"seed {seed}", "é"]),
        table=tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
        unused=tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
    )


def step(state):
    """Train on the next row, and return all that the checkpoint decides."""
    row = next(state.rows)
    state.table.insert([f"row {row}"], [row])
    with tf.GradientTape() as tape:
        x = tf.reshape(tf.range(24.0), (2, 3, 4)) / float(row + 1)
        loss = tf.reduce_sum(tf.exp(state.model(x, training=True)))
    weights = state.model.trainable_variables
    state.optimizer.apply(tape.gradient(loss, weights), weights)
    values = [weight.numpy().tolist() for weight in state.model.weights]
    return [int(row), values, str(state.words.numpy()), int(state.table.size())]


def save_slices(prefix, triples):
    names, specs, tensors = zip(*triples, strict=True)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=tensors)


def write(folder):
    rng, state = np.random.default_rng(0), training(1)
    manager = tf.train.CheckpointManager(state, f"{folder}/träining", max_to_keep=2)
    for _ in range(2):
        step(state)
        prefixes = {"träining": manager.save()}
    following = step(state)

    module = tf.Module()
    module.w = tf.Variable(rng.random((40, 30, 7)))
    module.b = tf.Variable(rng.integers(0, 99, 500))
    tf.saved_model.save(module, f"{folder}/saved_model")
    prefixes["saved_model"] = f"{folder}/saved_model/variables/variables"
    policy = tf.train.experimental.MaxShardSizePolicy(5000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    prefixes["shards"] = tf.train.Checkpoint(module).write(f"{folder}/shards", options)

    long = rng.integers(0, 256, (1, 2**20 + 9), np.uint8)
    cuts = [(0, 64), (64, 8192), (8256, 2**20 - 8256), (2**20, 9)]
    triples = [("long", f"1 {long.size} -:{a},{n}", long[:, a : a + n]) for a, n in cuts]
    triples += [("one", "3 0,3", tf.range(3)), ("none", "", tf.zeros((2, 0), tf.string))]
    for name in ("qint8", "quint8", "qint16", "quint16", "qint32"):
        triples.append((name, "", tf.bitcast(np.arange(3, dtype=name[1:]), tf.as_dtype(name))))
    for name in ("e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz"):
        triples.append(
            (name, "", np.arange(3).astype(tf.as_dtype(f"float8_{name}").as_numpy_dtype))
        )
    save_slices(prefixes.setdefault("slices", f"{folder}/slices"), triples)
    keys = [(f"{n:05}" + "k" * 100, "", np.int16(n)) for n in range(2500)]
    save_slices(prefixes.setdefault("keys", f"{folder}/keys"), keys)
    return {"following": following, **{name: listed(at) for name, at in prefixes.items()}}


def read(folder):
    found = {index.stem: listed(str(index)[:-6]) for index in Path(folder).glob("*.index")}
    state = training(2)
    state.restore(f"{folder}/träining").assert_consumed()
    found["following"] = step(state)
    found["by_reader"] = tf.train.load_checkpoint(f"{folder}/ours").get_tensor("float32").tolist()
    return found


if __name__ == "__main__":
    import numpy as np
    import tensorflow as tf

    verb, where = sys.argv[1:]
    Path(where, "result.json").write_text(json.dumps({"write": write, "read": read}[verb](where)))
