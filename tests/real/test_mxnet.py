"""Real MXNet, in the interpreter that MXNET_PYTHON names, reads our files and writes others."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mmstore as mm
from tests.real.conftest import absent

DATA = Path(__file__).parents[1] / "data/mxnet"


@pytest.fixture
def mxnet(tmp_path):
    """Run a script that has `mx` and `np`, in `tmp_path`."""
    python = os.environ.get("MXNET_PYTHON", "")
    if not Path(python).is_file():
        absent("MXNET_PYTHON is not the path of a Python that has MXNet")

    def run(code):
        script = f"import mxnet as mx, numpy as np\nif True:{code}"
        done = subprocess.run(
            [python, "-I", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr

    return run


def test_mxnet_loads_what_we_write_and_runs_the_network(mxnet, tmp_path):
    base = np.arange(6).reshape(2, 3)
    names = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
    arrays = {name: base.astype(name).T for name in names} | {"é/x": np.zeros((0, 3), "float32")}
    mm.save(arrays, tmp_path / "named.params")
    mm.save([base, base + 1], tmp_path / "list.params")
    with pytest.warns(RuntimeWarning, match="np_shape"):
        mm.save({"s": np.array(2.5), "w": base.astype("uint16")}, tmp_path / "scalar.params")
    with mm.open(mm.transfer(DATA / "module_convbn-0003.params", tmp_path / "net.mms")) as store:
        (tmp_path / "net-symbol.json").write_text(json.dumps(store.attrs["symbol"]))
        with pytest.warns(RuntimeWarning, match="attributes"):
            mm.save(store, tmp_path / "net-0000.params")
    sample = load_file(DATA / "module_convbn.io.safetensors")
    np.save(tmp_path / "input.npy", sample["input"])
    mxnet("""
        found = {**mx.nd.load("named.params"), **dict(zip("01", mx.nd.load("list.params")))}
        found = {name: array.asnumpy() for name, array in found.items()}
        with mx.np_shape():
            found.update({name: a.asnumpy() for name, a in mx.nd.load("scalar.params").items()})
        data, module = mx.nd.array(np.load("input.npy")), mx.mod.Module.load("net", 0)
        module.bind([("data", data.shape)], for_training=False)
        module.forward(mx.io.DataBatch([data]))
        np.savez("found.npz", output=module.get_outputs()[0].asnumpy(), **found)
    """)
    expected = arrays | {"0": base, "1": base + 1, "s": np.array(2.5), "w": base.astype("int32")}
    with np.load(tmp_path / "found.npz") as found:
        for name, array in expected.items():
            np.testing.assert_array_equal(found[name], array, strict=True)
        np.testing.assert_allclose(found["output"], sample["output"], atol=1e-5)


def test_we_read_sparse_arrays_and_every_optimizer_as_mxnet_does(mxnet, tmp_path):
    mxnet("""
        import pickle
        np.random.seed(0)
        dense = mx.nd.array(np.random.rand(40, 30) * (np.random.rand(40, 1) < 0.5))
        arrays = {"csr": dense.tostype("csr")}
        arrays["rows"] = dense.reshape(40, 5, 6).tostype("row_sparse")
        arrays["zeros"] = mx.nd.sparse.zeros("csr", (3, 4))
        arrays["halves"] = dense.astype("float16").tostype("row_sparse")
        mx.nd.waitall()  # or `save` records the sizes from before the work is done
        mx.nd.save("sparse.params", arrays)
        found = {f"sparse.params/{name}": array.asnumpy() for name, array in arrays.items()}

        def note(name, state):
            if isinstance(state, mx.nd.NDArray):
                found[name] = state.asnumpy()
            for at, part in enumerate(state if isinstance(state, (tuple, list)) else ()):
                note(f"{name}/{at}", part)

        for name in sorted(mx.optimizer.Optimizer.opt_registry.keys() - {"test"}):
            schedule = mx.lr_scheduler.MultiFactorScheduler([5, 9], 0.5)
            updater = mx.optimizer.get_updater(mx.optimizer.create(name, lr_scheduler=schedule))
            updater(0, dense + 1, dense.copy())
            if name == "adam":
                updater(1, dense.tostype("row_sparse"), (dense + 1).tostype("row_sparse"))
            mx.nd.waitall()
            open(f"{name}.states", "wb").write(updater.get_states(dump_optimizer=True))
            for index, state in updater.states.items():
                note(f"{name}.states/{index}", state)
            for protocol in range(6) if name == "adam" else ():
                open(f"{protocol}.states", "wb").write(pickle.dumps(updater.states, protocol))
                for index, state in updater.states.items():
                    note(f"{protocol}.states/{index}", state)
        np.savez("found.npz", **found)
    """)
    ours = {}
    for path in [tmp_path / "sparse.params", *tmp_path.glob("*.states")]:
        with mm.open(path) as store:
            ours |= {f"{path.name}/{name}": np.array(tensor) for name, tensor in store.items()}
            if path.name[0].isalpha() and path.suffix == ".states":
                assert store.attrs["optimizer"]["lr_scheduler"]["step"] == [5, 9]
    with np.load(tmp_path / "found.npz") as found:
        assert ours.keys() == set(found) and len(ours) > 40
        for name, array in ours.items():
            np.testing.assert_array_equal(array, found[name], strict=True)
