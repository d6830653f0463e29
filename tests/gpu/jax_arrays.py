"""Run by test_jax.py in a process of its own, since JAX's threads do not survive a fork.

Without a card, JAX's CPU arrays pass for a simulated GPU's, which still checks JAX's real calls.
"""

import io
import os
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import mmstore as mm
from mmstore.interop.detect import is_jax_on_gpu
from tests.gpu.rigs import rig
from tests.gpu.samples import saved


def tree(seed):
    random = np.random.default_rng(seed)
    large, small = random.random((300, 200), np.float32), random.random(5, np.float32)
    return {"large": large, "half": large.astype("bfloat16"), "small": small}


def assert_same(found, expected, platform):
    for name, values in expected.items():
        assert isinstance(found[name], jax.Array) and found[name].device.platform == platform
        assert np.asarray(found[name]).tobytes() == values.tobytes()


def check(gpu, platform):
    def calls(way):
        return gpu.card.calls[way] if gpu.card else None

    first, template = jax.device_put(tree(0)), jax.device_put(tree(1))
    data = saved(first)
    assert calls("download") != 0
    assert_same(mm.load(io.BytesIO(data)), tree(0), "cpu")
    assert_same(mm.load(io.BytesIO(data), into=dict(template)), tree(0), platform)
    assert_same(template, tree(1), platform)
    for tied in (False, True):
        like = jax.device_put(tree(1), jax.devices()[0] if tied else None)
        loaded = mm.load(io.BytesIO(data), into=like)
        assert {array.committed for array in loaded.values()} == {tied}
    uploads = calls("upload")
    assert uploads != 0
    assert_same(mm.load(io.BytesIO(data), device="cuda"), tree(0), platform)
    assert uploads is None or calls("upload") > uploads
    assert_same(mm.transfer(first, dict(template)), tree(0), platform)
    turned = saved({"large": np.asfortranarray(tree(0)["large"])})
    loaded = mm.load(io.BytesIO(turned), device="cuda", framework="jax")
    assert_same(loaded, {"large": tree(0)["large"]}, platform)
    np.testing.assert_array_equal(mm.repack(first["large"], "ba", device="cuda"), tree(0)["large"])


def check_a_tensor_is_copied(platform):
    """JAX would share its memory through `__cuda_array_interface__`, and not keep it alive."""
    values = tree(0)["large"]
    tensor = mm.repack(values, device="cuda")
    arrays = {"whole": jax.numpy.asarray(tensor), "part": jax.numpy.asarray(tensor[:, ::2])}
    mm.transfer(np.zeros_like(values), tensor)
    np.asarray(tensor)
    assert_same(arrays, {"whole": values, "part": values[:, ::2]}, platform)
    assert jax.numpy.asarray(mm.repack(np.array([2**40]), device="cuda"), "float32")[0] == 2.0**40


def check_without_a_cpu(platform):
    data = saved({"tree": jax.device_put(tree(0)), "key": jax.random.key(3)})
    loaded = mm.load(io.BytesIO(data))
    assert_same(loaded["tree"], tree(0), platform)
    assert loaded["key"] == jax.random.key(3)
    with pytest.raises(mm.DeviceError, match="JAX_PLATFORMS"):
        mm.load(io.BytesIO(data), device="cpu")


def without_cpu(find):
    def call(*arguments, **options):
        if "cpu" in (*arguments, *options.values()):
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return find(*arguments, **options)

    return call


def check_offloading():
    def placed(kind):
        sharding = SimpleNamespace(device_set=[SimpleNamespace(platform="gpu")], memory_kind=kind)
        return is_jax_on_gpu(SimpleNamespace(sharding=sharding))

    assert placed("device") and not placed("pinned_host")


def main(real):
    if os.environ.get("JAX_PLATFORMS") == "cuda":
        check_without_a_cpu("gpu")
        return
    check_offloading()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("devices", "local_devices"):
            patch.setattr(jax, name, without_cpu(getattr(jax, name)))
        check_without_a_cpu("gpu" if real else "cpu")
    with (
        rig(real=real, with_cupy=True, small=not real) as gpu,
        pytest.MonkeyPatch.context() as patch,
    ):
        if not real:
            gpu.card.knows_all_memory = False
            for module in ("interop.detect", "state.adapters.jax"):
                patch.setattr(f"mmstore.{module}.is_jax_on_gpu", lambda _: True)
            patch.setattr("mmstore.interop.jax.jax_device", lambda _: jax.devices("cpu")[0])
        check(gpu, "gpu" if real else "cpu")
        check_a_tensor_is_copied("gpu" if real else "cpu")


if __name__ == "__main__":
    main(sys.argv[1] == "card")
