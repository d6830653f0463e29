"""The public names and their signatures, all of which are supported for good."""

import copy
import importlib
import importlib.metadata
import inspect
import pickle
from collections.abc import MutableMapping
from typing import get_args

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.formats import registry
from tests.state.support import assert_same, small_net, train

ERRORS = {
    "Error": Exception,
    "BusyError": RuntimeError,
    "CorruptError": mm.FormatError,
    "DeviceError": RuntimeError,
    "FormatError": ValueError,
    "LayoutError": ValueError,
    "MismatchError": ValueError,
    "UnregisteredError": LookupError,
    "UnsupportedError": TypeError,
}
CALLS = {
    "mmstore": [
        "Desc(shape, dtype='float32', layout=None)",
        "zeros(desc, device='cpu')",
        "map_tensor(file, desc=None, mode='r+', offset=0, *, dtype=None, shape=None)",
        "repack(source, layout=None, dtype=None, device=None, *, scale=None, zero_point=None)",
        "Repack(source_desc, target_desc, *, scale=None, zero_point=None)",
        "batches(*tensors, size, shuffle=False, seed=None, axis=0, layout=None, dtype=None, "
        "device=None, scale=None, zero_point=None)",
        "transfer(source, target)",
        "save(obj, file, *, format=None, attrs=None, dtype=None, layouts=None, sync=True, "
        "options=None, compress=False, base=None)",
        "load(file, *, into=None, format=None, at=None, root=None, rename=None, exclude=None, "
        "select=None, framework=None, device=None, dtype=None, mmap=False, verify=True, "
        "strict=True, rebuild=False, base=None)",
        "match(file, target, *, format=None, at=None, root=None, rename=None, exclude=None, "
        "select=None)",
        "open(path, mode='r', *, at=None, base=None)",
        "map_network(file, network, mode='a', *, recover=None, base=None, root=None, rename=None, "
        "exclude=None)",
        "register(cls_or_function=None, *, name=None, aux=(), skip=(), version=1, upgrade=None)",
        "Checkpoints(directory, *, keep=None, every=1, best=None, mode='min', incremental=False, "
        "compress=False)",
        *("MappedNetwork", "Match", "Store", "Tensor", "VerifyReport", "rnn", *ERRORS),
    ],
    "mmstore.rnn": [
        "Spec(cell, input_size, hidden_size, *, num_layers=1, bidirectional=False, bias=True, "
        "proj_size=0)",
        "pack(weights, spec, convention, *, moments=False, stacked=False)",
        "unpack(packed, spec, convention, *, moments=False)",
    ],
    "mmstore.testing": [
        "descs(*, shapes=..., dtypes=...)",
        "tensors(*, descs=...)",
        "networks(*, tensors=..., max_leaves=8)",
        "assert_round_trips(obj)",
    ],
    "mmstore.dcp": [
        "Writer(path)",
        "Reader(path)",
        "SavePlanner()",
        "LoadPlanner(*, allow_partial_load=False)",
    ],
    "mmstore.lightning": [
        "CheckpointIO()",
        "load_from_checkpoint(cls, path, *, map_location=None, hparams_file=None, strict=None, "
        "**kwargs)",
    ],
}
NOT_IN_TENSOR = {"base", "resize", "setflags", "to_device"}
NOT_IN_TENSOR |= {"itemset", "newbyteorder", "ptp", "tostring"}  # only some releases have these
MEMBERS = {
    "Desc": [
        *("shape", "dtype", "layout", "strides", "blocks", "padded_shape", "nbytes"),
        "blocked(shape, dtype, strides, blocks)",
        "from_onednn(library, descriptor)",
    ],
    "Tensor": [
        *("desc", "role", "attrs", "buffer"),
        *("flush()", "numpy()", "to_numpy()", "torch()", "cupy()"),
        *(name for name in dir(np.ndarray) if name[0] != "_" and name not in NOT_IN_TENSOR),
    ],
    "Repack": ["reverse()"],
    "Store": [
        *(name for name in dir(MutableMapping) if not name.startswith("_")),
        *("attrs", "snapshots", "create(name, desc)", "append(name, rows)", "transaction()"),
        *("snapshot(label)", "rollback(label)", "drop_snapshot(label)", "refresh()", "verify()"),
        *(
            "flush()",
            "compact()",
            "rename(old, new)",
            "resize(name, rows)",
            "share(name)",
            "generation",
            "wait(timeout=None)",
            "as_zarr()",
            "close()",
        ),
    ],
    "VerifyReport": ["ok", "damaged", "unreadable", "unsealed"],
    "MappedNetwork": [
        "store",
        "resumed",
        "refresh()",
        "commit()",
        "flush()",
        "snapshot(label)",
        "rollback(label)",
        "close(*, copy=True)",
    ],
    "Checkpoints": [
        "save(step, state, *, metrics=None, wait=True, force=False)",
        *("restore(into, step=None, *, strict=True)", "load(step=None)", "wait()", "close()"),
        *("steps", "latest", "best_step"),
    ],
}


def spelled(name, call):
    """Return a signature without annotations, and with `...` for a default that is no literal."""
    parameters = []
    for parameter in inspect.signature(call).parameters.values():
        default = parameter.default
        if type(default).__module__.startswith("hypothesis"):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def assert_has_only(owner, names, expected):
    wanted = {text.partition("(")[0]: text for text in expected}
    assert sorted(names) == sorted(wanted)
    for name, text in wanted.items():
        value = getattr(owner, name)
        assert text == (spelled(name, value) if "(" in text else name)


@pytest.mark.parametrize("name", CALLS)
def test_a_module_has_these_names_and_no_other(name):
    module = importlib.import_module(name)
    assert_has_only(module, module.__all__, CALLS[name])
    unlisted = [key for key in dir(module) if not key.startswith("_") and key not in module.__all__]
    # Python itself gives a package each of its submodules as an attribute.
    assert [getattr(module, key).__name__ for key in unlisted] == [f"{name}.{k}" for k in unlisted]


@pytest.mark.parametrize("kind", MEMBERS)
def test_an_object_has_these_members_and_no_other(kind, path, tmp_path):
    desc = mm.Desc((2,))
    with mm.map_network(path, {"w": np.ones(2)}) as mapped, mm.Checkpoints(tmp_path / "c") as run:
        value = {
            "Desc": desc,
            "Tensor": mm.zeros(mm.Desc((2, 2))),
            "Repack": mm.Repack(desc, desc),
            "Store": mapped.store,
            "VerifyReport": mapped.store.verify(),
            "MappedNetwork": mapped,
            "Checkpoints": run,
        }[kind]
        assert type(value) is getattr(mm, kind)
        assert_has_only(value, [n for n in dir(value) if not n.startswith("_")], MEMBERS[kind])


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_also_the_built_in_that_a_caller_would_catch(name):
    error = pickle.loads(pickle.dumps(getattr(mm, name)("cause")))
    assert isinstance(error, mm.Error) and isinstance(error, ERRORS[name])
    assert (type(error).__name__, str(error)) == (name, "cause")


def test_the_package_and_its_metadata_have_one_version():
    assert mm.__version__ == importlib.metadata.version("mmstore")


def test_the_types_of_formats_name_those_that_are_taken():
    assert set(get_args(registry.SaveFormat)) == set(registry.writable())
    assert set(get_args(registry.LoadFormat)) == set(registry.loadable())


def test_numpys_spellings_are_answered_with_ours(path):
    with pytest.raises(mm.UnsupportedError, match=r"For NumPy's 'w\+', pass 'w'"):
        mm.map_tensor(path, mm.Desc(2), "w+")
    assert not path.exists()
    with pytest.raises(mm.LayoutError, match=r"column-major.*'ba'.*'cba'"):
        mm.Desc((2, 3), layout="F")
    assert mm.zeros(mm.Desc((2, 3, 4), layout="cba")).numpy().flags.f_contiguous


def test_a_tensor_is_mapped_repacked_and_stored(tmp_path):
    x = mm.map_tensor(tmp_path / "images.bin", mm.Desc((8, 3, 28, 28), "float32", "nchw"), "a")
    x[0] = 1
    y = mm.repack(x, layout="nChw16c", dtype="bfloat16")
    y[1] = 2
    assert mm.transfer(y, x) is x
    firsts = np.fromfile(tmp_path / "images.bin", "f4").reshape(8, -1)[:3, 0]
    assert firsts.tolist() == [1, 2, 0]
    with mm.open(path := tmp_path / "net.mms", "a") as store:
        store["fc/weight"] = np.ones(2)
        store["fc/weight"][0] *= 0.5
        store.snapshot("best")
    assert mm.load(path, at="best")["fc/weight"].tolist() == [0.5, 1]


def test_a_network_is_saved_sent_and_trained_in_its_file(tmp_path):
    def new_state(seed, step):
        model = small_net(seed)
        # A fused step changes its tensors without counting a new `_version`.
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        return {"model": model, "optimizer": optimizer, "step": step}

    def values(state):
        return copy.deepcopy([state[key].state_dict() for key in ("model", "optimizer")])

    heap, state = new_state(0, 7), new_state(1, 0)
    mm.save(heap, tmp_path / "run.mms")
    assert mm.load(tmp_path / "run.mms", into=state) is state and state["step"] == 7
    with open(tmp_path / "model.mms", "xb") as channel:
        mm.transfer(state["model"], channel)
    assert_same(mm.load(tmp_path / "model.mms"), heap["model"].state_dict())
    history = {}
    with mm.map_network(path := tmp_path / "live.mms", state) as mapped:
        for label in ("epoch-1", "epoch-2"):
            for run in (heap, state):
                train(run["model"], run["optimizer"], 2)
            mapped.snapshot(label)
            history[label] = values(heap)
    for label, expected in history.items():
        loaded = mm.load(path, at=label)
        assert_same([loaded["model"], loaded["optimizer"]], expected)
