"""Compressed files and deltas: what they hold, and loading them in place."""

import copy
import gc
import io
import os
import shutil
import signal
import tracemalloc
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mmstore as mm
from mmstore.buffers import lazy
from mmstore.copy import decode
from tests.api.deltas import MIB, SMALL, network, nudged, pair, size, stepped, weights
from tests.bits import DTYPES, assert_same, noise
from tests.streams import CHANNELS, ROUTES, Trickle, run_python, saved


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_survives(dtype):
    old = {"a": noise((70, 90), dtype), "one": noise((), dtype), "none": noise((0, 3), dtype)}
    new = {**old, "a": nudged(old["a"], 0.1)}
    assert_same(mm.load(io.BytesIO(saved(new, compress=True))), new)
    assert_same(mm.load(io.BytesIO(delta := saved(new, base=old)), base=old), new)
    assert_same(mm.load(io.BytesIO(delta), into=old), new)


@settings(max_examples=25)
@given(st.integers(-3, 3), st.integers(1, 3), st.sampled_from([0, 1e-5, 0.01, 0.3, 1]), st.data())
def test_any_range_around_the_edges_of_blocks_is_read(extra, blocks, share, data):
    old = weights(blocks * MIB // 2 + extra)
    mm.save(new := nudged(old, share), "d.mms", base=old)
    with mm.open("d.mms", base=old) as store:
        start = data.draw(st.integers(0, new.nbytes - 1))
        out = np.empty(data.draw(st.integers(1, new.nbytes - start)), np.uint8)
        next(iter(store.values()))._view.buffer.read_into(out, start)
    assert_same(out, new.view(np.uint8)[start : start + out.size])


def test_sizes():
    old, new = pair()
    mm.save({"w": old["w"]}, "c.mms", compress=True)
    assert size("c.mms") < 0.68 * old["w"].nbytes
    assert len(saved(old, base=copy.deepcopy(old))) < SMALL
    assert len(saved(new, base=old)) < SMALL + 0.008 * old["w"].nbytes
    random = noise(3 * MIB, "uint8")
    assert len(saved(random, compress=True)) < SMALL + random.nbytes


def test_the_bytes_do_not_depend_on_the_threads(monkeypatch):
    old = {str(k): weights(n, seed=k) for k, n in enumerate([10, 5 * MIB, 3, 40_000, 2 * MIB] * 5)}
    new = {name: nudged(array, 0.2) for name, array in old.items()}
    several = saved(new, base=old)
    monkeypatch.setenv("MMSTORE_THREADS", "1")
    assert saved(new, base=old) == several
    assert_same(mm.load(io.BytesIO(several), into=old), new)


@pytest.mark.parametrize(
    "name", ["b.mms", "b.safetensors", "b.npz", "b.zarr", "b.pt", "hub", "packed.mms"]
)
def test_a_base_may_have_any_format(name):
    old = {"w": weights((500, 300), "f4"), "b": weights(3000, "f4", 1)}
    new = {"w": nudged(old["w"]), "b": old["b"]}
    if name == "hub":
        os.mkdir(name)
        mm.save(old, "hub/model.safetensors.index.json", options={"max_shard_size": 20_000})
    elif name == "b.pt":
        torch.save({key: torch.from_numpy(array) for key, array in old.items()}, name)
    else:
        mm.save(old, name, compress=name == "packed.mms")
    mm.save(new, "d.mms", base=name)
    assert size("d.mms") < SMALL + 4000
    assert_same(mm.load("d.mms"), new)
    assert_same(mm.load("d.mms", base=old), new)
    assert_same(mm.load("d.mms", into={k: np.zeros_like(a) for k, a in old.items()}), new)


def test_new_removed_reshaped_and_retyped_tensors():
    old = {
        "same": weights(9000),
        "gone": weights(50),
        "shape": weights((20, 30)),
        "type": weights(99),
    }
    new = {"same": old["same"], "shape": old["shape"].reshape(30, 20), "new": weights(700, seed=3)}
    new["type"] = old["type"].view(np.int16)
    assert_same(mm.load(io.BytesIO(delta := saved(new, base=old)), base=old), new)
    target = {name: np.zeros_like(array) for name, array in new.items()}
    target["same"] = old["same"].copy()
    assert_same(mm.load(io.BytesIO(delta), into=target), new)


def test_a_file_that_gains_nothing_from_its_base_does_not_need_it():
    new = {"w": weights(50_000, seed=5)}
    assert_same(mm.load(io.BytesIO(saved(new, base={"w": weights(50_000)}))), new)
    assert_same(mm.load(io.BytesIO(saved(new)), base="absent.mms"), new)


def test_names_are_paired_through_prefixes_and_wrappers():
    model = network()
    mm.save(model.state_dict(), "hub.safetensors")
    adapted = {f"base_model.{k[:2]}base_layer.{k[2:]}": v for k, v in model.state_dict().items()}
    for state in ({"model": nn.DataParallel(model)}, adapted):
        mm.save(state, "d.mms", base="hub.safetensors")
        assert size("d.mms") < 2 * SMALL
        assert_same(mm.load("d.mms"), mm.load(io.BytesIO(saved(state))))
    assert len(saved(model.state_dict(), base={"run": {"model": network()}})) < SMALL


@pytest.mark.parametrize(("was", "now"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_base_of_another_precision_is_cast(was, now):
    old = {"w": weights(MIB, was), "nan": weights(500, was)}
    old["nan"][3] = np.nan
    new = {name: array.astype(now) for name, array in old.items()}
    mm.save(old, "b.mms")
    mm.save(old, "d.mms", dtype=now, base="b.mms")
    assert size("d.mms") < SMALL + 2000
    assert_same(mm.load("d.mms", select="w"), {"w": new["w"]})
    os.remove("b.mms")
    assert np.isnan(mm.load("d.mms", select="nan")["nan"][3])  # which leans on no cast of a NaN
    mm.load("d.mms", into=old)
    assert_same(old["w"], new["w"].astype(was))


def test_layouts_may_differ_between_delta_base_and_target():
    old = {"w": weights((40, 24, 3, 3), "f4")}
    new = {"w": nudged(old["w"])}
    mm.save(old, "b.mms", layouts={"w": "OIhw16i16o"})
    mm.save(new, "d.mms", base="b.mms", layouts={"w": "nChw16c"})
    assert size("d.mms") < SMALL
    assert_same(mm.load("d.mms"), new)
    os.remove("b.mms")
    for target in (
        np.asfortranarray(old["w"]),
        np.repeat(old["w"], 2, 0)[::2],
        old["w"].astype(">f4"),
    ):
        assert_same(mm.load("d.mms", into={"w": target}), new)


def test_ties_and_overlapping_views_are_kept():
    def state(flat):
        return {"flat": flat, "tie": flat, "part": flat[100:400].reshape(10, 30)}

    old = weights(20_000, "f4")
    delta = saved(state(new := nudged(old)), base=state(old))
    assert len(delta) < SMALL
    loaded = mm.load(io.BytesIO(delta), base=state(old))
    assert_same(loaded, state(new))
    assert loaded["tie"] is loaded["flat"] and np.shares_memory(loaded["part"], loaded["flat"])
    untied = {name: array.copy() for name, array in state(old).items()}
    for target in (untied, state(old)):
        assert_same(mm.load(io.BytesIO(delta), into=target), state(new))


def test_a_base_that_the_load_overwrites_is_read_first():
    old = {"a": weights(MIB, seed=1), "b": weights(MIB, seed=2)}
    new = {name: nudged(array) for name, array in old.items()}
    swapped = {"a": old["b"], "b": old["a"]}
    assert_same(mm.load(io.BytesIO(saved(new, base=old)), base=old, into=swapped), new)


def test_a_target_that_is_mapped_on_the_base_file():
    old, new = network(), stepped(network())
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    with mm.open("b.mms", "r+") as store:
        mm.load("d.mms", into=dict(store))
    assert_same(dict(mm.load("b.mms")), dict(new.state_dict()))


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_carries_a_delta(route, tmp_path):
    old, new = {"w": weights(40_000), "step": 1}, {"w": nudged(weights(40_000)), "step": 2}
    target = copy.deepcopy(old)
    ROUTES[route](tmp_path, lambda f: mm.save(new, f, base=old), lambda f: mm.load(f, into=target))
    assert_same(target, new)


@pytest.mark.parametrize("channel", ["socket", "BytesIO", "temporary file"])
def test_a_server_follows_a_row_of_deltas(channel, tmp_path):
    versions = [network()]
    for _ in range(3):
        versions.append(stepped(versions[-1]))

    def send(file):
        for old, new in zip([None, *versions], versions, strict=False):
            mm.save(new, file, base=old, compress=True)

    def serve(file):
        model = network(7)
        for version in versions:
            assert_same(mm.load(file, into=model).state_dict(), version.state_dict())

    CHANNELS[channel](tmp_path, send, serve)


def test_only_changed_elements_are_written():
    old = weights(4 * MIB)
    new = old.copy()
    new[[5, 3 * MIB]] = 1
    np.save("old.npy", old.view("u2"))
    target = np.load("old.npy", mmap_mode="c")
    mm.load(io.BytesIO(saved(new.view("u2"), base=old.view("u2"))), into=target)
    assert_same(target, new.view("u2"))
    # A page that has not been written to still shows the file.
    np.load("old.npy", mmap_mode="r+")[:] = 0
    assert 0 < np.count_nonzero(target) <= 2 * 2048


def test_a_load_in_place_takes_no_copy_of_the_network():
    old = {"w": weights(16 * MIB)}
    delta = saved(new := {"w": nudged(old["w"])}, base=old)
    tracemalloc.start()
    try:
        mm.load(io.BytesIO(delta), into=old)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert_same(old, new)


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float32", "C"), ("bfloat16", "ba"), ("float32", "ba"), (None, "aB16b")]
)
def test_other_dtypes_and_layouts_are_converted_in_parts(dtype, layout, monkeypatch):
    def target():
        return {"w": mm.repack(old["w"], layout, dtype)}

    old = {"w": weights((2111, 1001))}
    new = {"w": nudged(old["w"])}
    monkeypatch.setattr(decode, "SLAB", 700_000)  # so that parts end within blocks
    monkeypatch.setattr(lazy, "_HEAP", 3 * MIB)
    monkeypatch.setattr(lazy, "temporary_file", mock.Mock(side_effect=AssertionError))
    mm.save(new, "packed.mms", compress=True)
    mm.save(new, "delta.mms", base=target())
    assert size("delta.mms") < 0.02 * old["w"].nbytes
    for file in ("packed.mms", "delta.mms"):
        filled = mm.load(file, into=target())["w"]
        assert_same(np.asarray(filled).astype(new["w"].dtype), new["w"])
    assert_same(mm.load("packed.mms", dtype="float32")["w"], new["w"].astype("f4"))


def test_a_meta_target_takes_no_temporary_file(monkeypatch):
    mm.save(state := {"w": torch.randn(1100, 1000)}, "packed.mms", compress=True)
    monkeypatch.setattr(decode, "SLAB", MIB)
    monkeypatch.setattr(lazy, "_HEAP", 3 * MIB)
    monkeypatch.setattr(lazy, "temporary_file", mock.Mock(side_effect=AssertionError))
    assert_same(mm.load("packed.mms", into={"w": state["w"].to("meta")}), state)


def test_ctrl_c_does_not_leave_half_of_a_base(monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        patch(*arguments)

    (old, new), patch = pair(), decode.CodedExtent.patch
    mm.save(new, "delta.mms", base=old)
    monkeypatch.setenv("MMSTORE_THREADS", "1")
    monkeypatch.setattr(decode.CodedExtent, "patch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mm.load("delta.mms", into=old)
    assert_same(old, new)


def test_a_store_is_the_base_under_other_names():
    old, new = pair()
    mm.save({"model": new}, "delta.mms", base={"model": old})
    mm.save(old, "store.mms")
    with mm.open("store.mms", "r+") as store:
        mm.load("delta.mms", into=store, root="model")
    assert_same(mm.load("store.mms"), new)


@pytest.mark.parametrize("base", [True, False, b"old.mms"])
def test_a_plain_value_is_no_base(base):
    with pytest.raises(mm.UnsupportedError, match="`base` is a file or a network"):
        mm.save(weights(10), "delta.mms", base=base)


def test_the_target_is_the_base_under_other_names_and_with_an_optimizer():
    def state(model):
        optimizer = torch.optim.Adam(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.sin(parameter.detach())
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    old, new = state(network()), state(network())
    new["model"][2].weight.data[0] += 1
    delta = saved(new, base=old)
    assert len(delta) < 2 * SMALL
    wrapped = nn.DataParallel(copy.deepcopy(old["model"]))
    mm.load(io.BytesIO(delta), into=wrapped, root="model")
    assert_same(wrapped.module.state_dict(), new["model"].state_dict())
    mm.load(io.BytesIO(delta), into=old)
    assert saved(old) == saved(new)


@pytest.mark.skipif(not find_spec("jax"), reason="needs jax")
def test_jax_arrays_are_bases_too():
    code = """
        import io, jax.numpy as jnp, numpy as np, mmstore as mm
        old = np.random.default_rng(0).random(30_000, "float32")
        new = np.where(np.arange(old.size) % 100, old, 2 * old)
        mm.save({"w": new}, delta := io.BytesIO(), base={"w": jnp.asarray(old)})
        assert delta.tell() < old.nbytes / 8 and not delta.seek(0)
        loaded = mm.load(delta, into={"v": jnp.asarray(old)}, rename={"w": "v"})
        assert np.array_equal(loaded["v"], new)
    """
    done = run_python(code)  # since JAX's threads would break this process's later forks
    assert done.returncode == 0, done.stderr


def test_a_store_is_the_base_of_what_it_takes():
    old = {"w": weights(30_000, "f4")}
    delta = saved(new := {"w": nudged(old["w"])}, base=old)
    mm.save(old, "s.mms")
    with mm.open("s.mms", "r+") as store:
        mm.load(io.BytesIO(delta), into=store)
    assert_same(mm.load("s.mms"), new)


def test_select_reads_only_its_own_blocks(monkeypatch):
    state = {"big": weights(3 * MIB), "small": weights(1000, seed=1)}
    mm.save(state, "c.mms", compress=True)
    counts, read_into = [], mm.files.local.LocalFile.read_into

    def counted(local, out, offset):
        counts.append(len(out))
        read_into(local, out, offset)

    monkeypatch.setattr(mm.files.local.LocalFile, "read_into", counted)
    assert_same(mm.load("c.mms", select="small"), {"small": state["small"]})
    assert sum(counts) < 3 * SMALL


def test_a_coded_file_opens_to_read_and_says_how_to_expand_it():
    old, new = pair()
    mm.save(new, "c.mms", compress=True, attrs={"note": "hi"})
    before = Path("c.mms").read_bytes()
    for mode in ("r+", "a"):
        with pytest.raises(mm.UnsupportedError, match=r"`mmstore convert c\.mms whole\.mms`"):
            mm.open("c.mms", mode)
    with mm.open("c.mms", "c") as store:
        store["w"][:] = old["w"]
        assert store.attrs == {"note": "hi"} and store.snapshots == [] and store.verify()
        assert_same(mm.load(store, select="w"), {"w": old["w"]})
        with pytest.raises(mm.UnsupportedError, match="mmstore convert"):
            del store["w"]
    assert_same(mm.load("c.mms", mmap=True), new)
    assert Path("c.mms").read_bytes() == before
    shutil.copy("c.mms", "two.mms")
    with open("two.mms", "ab") as file:
        file.write(before)
    with pytest.raises(mm.UnsupportedError, match="several saves"):
        mm.load("two.mms")
    with pytest.raises(mm.CorruptError):
        mm.load(Trickle(before[:-1]))


def test_what_cannot_be_coded_is_refused():
    old, _ = pair()
    with mm.open("s.mms", "w") as store:
        for options in ({"compress": True}, {"base": old}):
            with pytest.raises(mm.UnsupportedError, match="takes neither"):
                mm.save(old, "x.safetensors", **options)
            with pytest.raises(mm.UnsupportedError, match="open Store"):
                mm.save(old, store, **options)
    with pytest.raises(mm.UnsupportedError, match="True or False"):
        mm.save(old, "x.mms", compress="zstd")
    with pytest.raises(FileNotFoundError, match=r"absent\.mms"):
        mm.save(old, "x.mms", base="absent.mms")
    assert os.listdir() == ["s.mms"]


@pytest.mark.linux
def test_no_descriptor_waits_for_the_collector():
    old, new = pair()
    mm.save(old, "b.safetensors")
    gc.collect(), gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        mm.save(old, "c.mms", base="b.safetensors")
        mm.save(new, "d.mms", base="c.mms")
        mm.load("d.mms"), mm.load("d.mms", into=new), mm.load("d.mms", base="c.mms")
        assert len(os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()
