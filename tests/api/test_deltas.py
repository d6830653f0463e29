"""Compressed files and deltas: what they hold, where their base is found, and loading in place."""

import copy
import gc
import io
import os
import pickle
import shutil
import signal
import tracemalloc
from unittest import mock

import fsspec
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mmstore as mm
from mmstore.buffers import lazy
from mmstore.copy import decode
from mmstore.formats.links import link_to
from tests.bits import DTYPES, assert_same, noise
from tests.streams import CHANNELS, ROUTES, Trickle, saved

MIB = 1 << 20
SMALL = 12 << 10  # the roots, and a record of a few tensors


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(shape, dtype=ml_dtypes.bfloat16, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(dtype)


def nudged(array, share=0.01, seed=1):
    """Return a copy in which some elements have their lowest bit flipped."""
    new = array.copy(order="K")
    data, rng = new.ravel(order="K").view(np.uint8), np.random.default_rng(seed)
    data[np.flatnonzero(rng.random(new.size) < share) * new.itemsize] ^= 1
    return new


def pair():
    old = {"w": weights((1100, 1000)), "frozen": weights((300, 1000), "f4", 2), "step": 1}
    return old, {"w": nudged(old["w"]), "frozen": old["frozen"].copy(), "step": 2}


def size(path):
    return os.path.getsize(path)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.Linear(300, 200))


def stepped(model):
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.flatten()[::97] *= 1.0001
    return model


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
    assert len(saved(old, base=old)) < SMALL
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
    assert len(saved(model.state_dict(), base={"run": {"model": model}})) < SMALL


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


def test_jax_arrays_and_stores_are_bases_too():
    import jax.numpy as jnp

    old = {"w": weights(30_000, "f4")}
    delta = saved(new := {"w": nudged(old["w"])}, base={"w": jnp.asarray(old["w"])})
    assert len(delta) < SMALL
    target = {"v": jnp.asarray(old["w"])}
    assert_same(mm.load(io.BytesIO(delta), into=target, rename={"w": "v"})["v"], new["w"])
    mm.save(old, "s.mms")
    with mm.open("s.mms", "r+") as store:
        mm.load(io.BytesIO(delta), into=store)
    assert_same(mm.load("s.mms"), new)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("how", ["target", "network", "file", "linked"])
@pytest.mark.parametrize("name", ["w", "frozen"])
def test_a_wrong_base_leaves_the_target_untouched(name, how, verify):
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base=old if how == "target" else "b.mms")
    old[name][-1, -1] = 7
    mm.save(old, "b.mms" if how == "linked" else "other.mms")
    base, target = {"network": old, "file": "other.mms"}.get(how), copy.deepcopy(old)
    with pytest.raises(mm.MismatchError, match=f"'{name}' has other values"):
        mm.load("d.mms", into=target, base=base, verify=verify)
    assert_same(target, old)
    if how != "target":
        with pytest.raises(mm.MismatchError, match="not saved against"):
            mm.load("d.mms", base=base, verify=verify)


def test_a_base_that_lacks_a_tensor_or_has_no_values_is_wrong():
    old, new = pair()
    mm.save(new, "d.mms", base=old)
    with pytest.raises(mm.MismatchError, match="no tensor 'w'"):
        mm.load("d.mms", base={"frozen": old["frozen"]})
    with pytest.raises(mm.MismatchError, match=r"its 'w' is .*\(5, 1000\)"):
        mm.load("d.mms", base={**old, "w": old["w"][:5]})
    with pytest.raises(mm.MismatchError, match="not its base"):
        mm.load(io.BytesIO(saved(network(), base=network())), into=network().to("meta"))


def test_a_missing_base_is_named_unless_the_target_is_it():
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    os.remove("b.mms")
    zeros = {name: np.zeros_like(old[name]) for name in ("w", "frozen")} | {"step": 0}
    for options in ({}, {"into": zeros}, {"into": old, "base": "b.mms"}):
        with pytest.raises(FileNotFoundError, match=r"b\.mms") as caught:
            mm.load("d.mms", **options)
        assert isinstance(caught.value, mm.MismatchError)
    assert not zeros["w"].any() and zeros["step"] == 0
    assert mm.match("d.mms", zeros) and list(mm.open("d.mms")) == ["w", "frozen"]
    assert_same(mm.load("d.mms", into=old), new)


def test_damage_is_found_in_a_delta_and_in_its_base():
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    for path, offset in (("d.mms", 9000), ("b.mms", MIB)):
        flip(path, offset)
        target = {**copy.deepcopy(old), "w": old["w"] * 0}
        with pytest.raises(mm.CorruptError, match=f"{path}: the checksum does not match for 'w'"):
            mm.load("d.mms", into=target)
        assert not target["w"].any()
        assert mm.open("d.mms").verify().damaged == ["w"]
        assert_same(mm.load("d.mms", select="frozen"), {"frozen": new["frozen"]})
        flip(path, offset)
    flip("b.mms", MIB)
    with pytest.raises(mm.CorruptError, match=r"b\.mms"):
        mm.save(new, "e.mms", base="b.mms")
    assert not os.path.exists("e.mms")


def test_a_compressed_base_is_checked_without_being_decoded():
    old, new = pair()
    mm.save(old, "b.mms", compress=True)
    mm.save(new, "d.mms", base="b.mms")
    zeros = {name: np.zeros_like(old[name]) for name in ("w", "frozen")} | {"step": 0}
    with mock.patch.object(decode.codec, "decode", wraps=decode.codec.decode) as counted:
        assert_same(mm.load("d.mms", into=copy.deepcopy(zeros)), new)
    assert counted.call_count == 2 * (3 + 2)  # each block of each file, once
    flip("b.mms", MIB)
    with pytest.raises(mm.CorruptError, match=r"b\.mms"):
        mm.load("d.mms", into=zeros)
    mm.save({**old, "frozen": nudged(old["frozen"])}, "b.mms", compress=True)
    with pytest.raises(mm.MismatchError, match="'frozen' has other values"):
        mm.load("d.mms", into=zeros)
    assert not (zeros["w"].any() or zeros["frozen"].any())


def test_a_directory_can_be_moved_and_reached_through_links():
    old, new = pair()
    os.makedirs("run/bases")
    mm.save(old, "run/bases/b.mms")
    os.symlink("bases/b.mms", "run/current.mms")
    mm.save(new, "run/d.mms", base="run/current.mms")
    os.remove("run/current.mms")
    os.rename("run", "moved")
    os.symlink("moved/d.mms", "latest.mms")
    with open("moved/d.mms", "rb") as file:
        for source in ("moved/d.mms", "latest.mms", file, f"file://{os.getcwd()}/latest.mms"):
            assert_same(mm.load(source), new)
    # As in the hub's cache, where each name is a link to a blob.
    os.makedirs("blobs"), os.makedirs("snapshot/bases")
    for name, blob in (("d.mms", "1"), ("bases/b.mms", "2")):
        os.rename(f"moved/{name}", f"blobs/{blob}")
        os.symlink(os.path.abspath(f"blobs/{blob}"), f"snapshot/{name}")
    assert_same(mm.load("snapshot/d.mms"), new)


def test_a_path_outside_the_directory_is_followed_only_if_it_is_passed():
    old, new = pair()
    newer = {**new, "w": nudged(new["w"], seed=2)}
    os.mkdir("run")
    mm.save(old, "b.mms")
    mm.save(new, "run/1.mms", base="b.mms")
    with pytest.raises(mm.MismatchError, match=r"'\.\./b\.mms', which is outside"):
        mm.load("run/1.mms")
    assert_same(mm.load("run/1.mms", base="b.mms"), new)
    with pytest.raises(mm.MismatchError, match="outside"):
        mm.save(newer, "run/2.mms", base="run/1.mms")
    with mm.open("run/1.mms", base="b.mms") as first:
        mm.save(newer, "run/2.mms", base=first)
        assert_same(pickle.loads(pickle.dumps(first))["w"], new["w"])
    assert_same(mm.load("run/2.mms", base="b.mms"), newer)
    mm.save(old, "run/b.mms")
    mm.save(new, "run/3.mms", base="run/b.mms")
    os.remove("run/b.mms")
    os.symlink("../b.mms", "run/b.mms")
    with pytest.raises(mm.MismatchError, match="outside"):
        mm.load("run/3.mms")


def test_a_snapshot_is_a_base_while_its_store_moves_on():
    old, new = pair()
    with mm.open("s.mms", "w") as store:
        mm.transfer(old, store).snapshot("first")
        mm.save(new, "d.mms", base=mm.open("s.mms", at="first"))
        store["w"] = old["w"] * 2
        assert_same(mm.load("d.mms"), new)
        store.drop_snapshot("first")
    with pytest.raises(mm.MismatchError, match="no snapshot 'first'"):
        mm.load("d.mms")


def test_chains_load_up_to_their_limit():
    state = {"w": weights(5000)}
    mm.save(state, "0.mms")
    for step in range(1, decode.MAX_DELTAS + 1):
        state = {"w": nudged(state["w"], seed=step)}
        mm.save(state, f"{step}.mms", base=f"{step - 1}.mms")
    assert_same(mm.load(last := f"{decode.MAX_DELTAS}.mms"), state)
    with pytest.raises(mm.UnsupportedError, match="limit of 64 deltas"):
        mm.save(state, "next.mms", base=last)
    with pytest.raises(mm.MismatchError, match="not saved against"):
        mm.load(last, base="0.mms")
    mm.transfer(last, "whole.mms")
    assert open("whole.mms", "rb").read() == saved(state)  # noqa: SIM115


def test_a_save_never_replaces_what_its_delta_needs():
    old, new = pair()
    mm.save(old, "b.mms")
    mm.save(new, "d.mms", base="b.mms")
    os.link("b.mms", "linked.mms")
    for path in ("d.mms", "b.mms", "./linked.mms"):
        with pytest.raises(mm.UnsupportedError, match="holds the base"):
            mm.save(new, path, base="d.mms")
    assert_same(mm.load("d.mms"), new)
    os.rename("d.mms", "b.mms")
    with pytest.raises(mm.MismatchError, match="whose place it has taken"):
        mm.load("b.mms")


@pytest.mark.parametrize("part", [..., np.s_[::2]])
def test_a_save_never_replaces_the_file_that_its_base_is_mapped_from(part):
    old, new = pair()
    mm.save(old, "b.mms")
    mapped = mm.load("b.mms", mmap=True)["w"][part]
    with pytest.raises(mm.UnsupportedError, match="holds the base"):
        mm.save(new["w"][part], "b.mms", base=mapped)
    for _ in range(2):
        mm.save(new["w"][part], "d.mms", base=mapped)


@pytest.mark.parametrize(
    "url", ["https://me:secret@host", "ftp://me:secret?@host/a.mms", "https://host/a.mms#secret"]
)
def test_no_secret_of_a_url_is_recorded(url):
    for delta in (None, "d.mms", "https://host/d.mms"):
        assert link_to(url, delta).path in ("host", "a.mms")


def test_urls():
    old, new = pair()
    fs, run = fsspec.filesystem("memory"), "memory://deltas/run"
    try:
        mm.save(old, f"{run}/b.safetensors")
        mm.save(new, f"{run}/d.mms", base=f"{run}/b.safetensors")
        assert fs.size(f"{run}/d.mms") < 3 * SMALL
        assert_same(mm.load(f"{run}/d.mms"), new)
        with pytest.raises(mm.UnsupportedError, match="holds the base"):
            mm.save(new, f"{run}/d.mms", base=f"{run}/d.mms")
        mm.save(new, "local.mms", base=f"{run}/b.safetensors")
        assert_same(mm.load("local.mms", base=f"{run}/b.safetensors"), new)
        os.mkdir("sub"), mm.save(old, "b.mms"), mm.save(new, "sub/d.mms", base="b.mms")
        fs.put("b.mms", "/deltas/b.mms"), fs.put("sub/d.mms", "/deltas/run/up.mms")
        with pytest.raises(mm.MismatchError, match="outside"):
            mm.load(f"{run}/up.mms")
    finally:
        fs.rm("/deltas", recursive=True)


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
    before = open("c.mms", "rb").read()  # noqa: SIM115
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
    assert open("c.mms", "rb").read() == before  # noqa: SIM115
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
