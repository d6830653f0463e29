"""The options of `save`, `load` and `transfer`, and what bad input does to them."""

import io
import os

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from tests.bits import assert_same, noise
from tests.kernels import oracle
from tests.streams import Trickle, saved, sources


def state():
    rng = np.random.default_rng(0)
    conv = {"weight": rng.normal(size=(5, 3, 2, 2)).astype("f4"), "bias": rng.normal(size=5)}
    return {"conv": conv, "ids": np.arange(40), "z": np.array([1j], "c8"), "step": 7}


def blank(tree):
    if isinstance(tree, dict):
        return {key: blank(part) for key, part in tree.items()}
    return np.zeros_like(tree) if isinstance(tree, np.ndarray) else 0


def cast(tree, dtype):
    return {**tree, "conv": {key: part.astype(dtype) for key, part in tree["conv"].items()}}


@pytest.fixture(params=["path", "BytesIO", "pipe"])
def source(request, tmp_path):
    """A function that puts bytes behind one kind of source."""
    return lambda data: sources(data, tmp_path)[["path", "BytesIO", "pipe"].index(request.param)]


@pytest.mark.parametrize("dtype", [np.float16, "float64", ml_dtypes.bfloat16])
def test_dtype_casts_real_floats_only(source, dtype):
    expected = cast(state(), dtype)
    assert_same(mm.load(source(saved(state(), dtype=dtype))), expected)
    assert_same(mm.load(source(saved(state())), dtype=dtype), expected)


def test_layouts_change_what_is_stored_and_the_first_glob_counts(path):
    mm.save(state(), path, layouts={"*/weight": "OIhw4i4o", "conv/*": (2,)}, dtype="float64")
    expected = cast(state(), "float64")
    with mm.open(path) as store:
        weight = store["conv/weight"]
        assert weight.desc == mm.Desc((5, 3, 2, 2), "float64", "OIhw4i4o")
        assert_same(oracle.read(weight.buffer, weight.desc), expected["conv"]["weight"])
        assert store["conv/bias"].desc.strides == (2,)
    for file in (path, Trickle(path.read_bytes())):
        assert_same(loaded := mm.load(file), expected)
        assert loaded["conv"]["weight"].flags.c_contiguous
    assert_same(mm.load(path, into=blank(state())), state())


def test_tied_tensors_stay_tied_through_a_cast_and_a_layout():
    base = np.arange(24, dtype="float32").reshape(4, 6)
    tree = {"a": base, "b": base[...], "c": (other := base + 1), "d": other[1:, ::2]}
    loaded = mm.load(io.BytesIO(saved(tree, dtype="float16", layouts={"a": "aB4b"})))
    assert_same(loaded, {key: part.astype("float16") for key, part in tree.items()})
    assert np.shares_memory(loaded["a"], loaded["b"])
    assert np.shares_memory(loaded["c"], loaded["d"])


def test_attrs_are_kept_by_a_transfer_between_files(tmp_path, path):
    mm.save(state(), path, attrs={"epoch": 3, "classes": ("cat", "dog")})
    with mm.open(mm.transfer(path, tmp_path / "copy")) as store:
        assert dict(store.attrs) == {"epoch": 3, "classes": ("cat", "dog")}


def test_sync_decides_whether_the_disk_is_waited_for(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    with open(path.with_name("channel"), "wb") as stream:
        for file in (path, stream):
            mm.save(state(), file, sync=False)
        assert synced == []
        for file in (path, stream):
            mm.save(state(), file)
    assert synced == [p.stat().st_ino for p in (path, path.parent, path.with_name("channel"))]


@pytest.mark.parametrize("name", ["no suffix", "é.pt", "x.safetensors"])
def test_the_format_is_recognised_by_content(tmp_path, name):
    mm.save(state(), tmp_path / name, format="native")
    assert_same(mm.load(tmp_path / name), state())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "pickle"}, mm.UnsupportedError, "pickle"),
        ({"dtype": "int8"}, mm.UnsupportedError, "floating"),
        ({"dtype": "flaot"}, mm.UnsupportedError, "flaot"),
        ({"attrs": {1: 2}}, mm.UnsupportedError, "string"),
        ({"attrs": {"a": np.ones(2)}}, mm.UnsupportedError, "attrs/a"),
        ({"layouts": "nhwc"}, mm.UnsupportedError, "globs"),
        ({"layouts": {"fc*": "ab"}}, mm.MismatchError, "conv/weight"),
        ({"layouts": {"conv/b*": "nhwc"}}, mm.LayoutError, "conv/bias"),
        ({"layouts": {"ids": (0,)}}, mm.LayoutError, "ids"),
    ],
)
def test_a_bad_option_of_save_writes_nothing(path, options, error, message):
    path.write_bytes(b"old")
    for file in (path, pipe := Trickle()):
        with pytest.raises(error, match=message):
            mm.save(state(), file, **options)
    assert (path.read_bytes(), pipe.held, os.listdir(path.parent)) == (b"old", b"", [path.name])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"framework": "caffe"}, mm.UnsupportedError),
        ({"device": "cuda:99"}, mm.DeviceError),
        ({"dtype": "int8"}, mm.UnsupportedError),
        ({"select": "nothing*"}, mm.MismatchError),
        ({"select": [1]}, mm.UnsupportedError),
        ({"at": "never"}, mm.MismatchError),
        ({"into": {}, "mmap": True}, mm.UnsupportedError),
        ({"into": 3}, mm.UnsupportedError),
    ],
)
def test_a_bad_option_of_load(source, options, error):
    with pytest.raises(error):
        mm.load(source(saved(state())), **options)


def test_arguments_in_the_wrong_order(path):
    with pytest.raises(mm.UnsupportedError, match=r"save\(obj, file\)"):
        mm.save(path, state())
    with pytest.raises(mm.UnsupportedError):
        mm.load(state())
    with pytest.raises(FileNotFoundError):
        mm.load(path)


def test_select(source):
    data, conv = saved(state()), state()["conv"]
    assert_same(mm.load(source(data), select="conv/*"), {"conv": conv})
    assert_same(
        mm.load(source(data), select=iter(["*bias", "step"])),
        {"conv": {"bias": conv["bias"]}, "step": 7},
    )
    target = {"conv": blank(conv)}
    assert_same(mm.load(source(data), into=target, select=["conv/*"]), {"conv": conv})


def test_framework_and_device(source):
    tree = [np.ones(2), torch.ones(2), nn.Parameter(torch.ones(2))]
    for framework, kinds in {
        None: [np.ndarray, torch.Tensor, nn.Parameter],
        "numpy": [np.ndarray] * 3,
        "torch": [torch.Tensor, torch.Tensor, nn.Parameter],
    }.items():
        loaded = mm.load(source(saved(tree)), framework=framework, device=torch.device("cpu"))
        assert list(map(type, loaded)) == kinds
        assert_same(loaded, tree)


def test_strict(source):
    data, target = saved(state()), {"ids": np.zeros(40, int), "more": np.ones(2)}
    with pytest.raises(mm.MismatchError, match=r"(?s)missing.*'more'.*extra.*'conv/weight'"):
        mm.load(source(data), into=target)
    assert not target["ids"].any()
    with pytest.warns(RuntimeWarning, match="loaded in part"):
        mm.load(source(data), into=target, strict=False)
    assert_same([target["ids"], target["more"]], [np.arange(40), np.ones(2)])


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("mmap", [False, True])
def test_what_is_loaded_can_be_changed_and_the_source_is_not(source, mmap, framework):
    file = source(data := saved(state()))
    loaded = mm.load(file, mmap=mmap, framework=framework)
    assert_same(loaded, state())
    loaded["ids"] += 1
    if not isinstance(file, Trickle):
        assert (file.getvalue() if isinstance(file, io.BytesIO) else file.read_bytes()) == data


def test_mmap_views_the_file_where_a_load_owns_a_copy(path):
    mm.save(state(), path)
    owned, viewed = mm.load(path), mm.load(path, mmap=True)
    with mm.open(path, "r+") as store:
        store["ids"][0] = 9
    assert (owned["ids"][0], viewed["ids"][0]) == (0, 9)


def test_at_names_a_snapshot(path):
    with mm.open(path, "w") as store:
        store["w"] = np.zeros(2)
        store.snapshot("first")
        store["w"] = np.ones(2)
        for file in (path, store):
            assert_same(mm.load(file, at="first"), {"w": np.zeros(2)})
            assert_same(mm.load(file), {"w": np.ones(2)})


def test_damage_is_named_and_can_be_stepped_around(source, tmp_path):
    data = bytearray(saved(state()))
    data[data.index(np.arange(40).tobytes())] = 1
    target = blank(state())
    for call in (
        mm.load,
        lambda f: mm.transfer(f, target),
        lambda f: mm.transfer(f, tmp_path / "o"),
    ):
        with pytest.raises(mm.CorruptError, match="for 'ids'"):
            call(source(data))
    assert_same(target, blank(state()))
    assert not (tmp_path / "o").exists()
    assert_same(mm.load(source(data), select="conv/*")["conv"], state()["conv"])
    assert mm.load(source(data), verify=False)["ids"][0] == 1
    assert mm.load(source(data), verify=False, into=target)["ids"][0] == 1


def interesting_offsets(data):
    """Return a sample of the places that hold more than padding."""
    busy = np.flatnonzero(np.frombuffer(data, "u1")).tolist()
    return sorted({*range(12), *busy[::7], 4096, 8191, 8192, len(data) - 1})


def test_a_truncated_file_never_touches_the_target(source):
    data, target = saved(state()), blank(state())
    for size in interesting_offsets(data):
        with pytest.raises(mm.CorruptError if size >= 8 else mm.FormatError):
            mm.load(source(data[:size]), into=target)
    assert_same(target, blank(state()))


def test_a_flipped_bit_is_refused_or_harmless(source):
    data, refused = saved(state()), 0
    for offset in interesting_offsets(data):
        spoiled, target = bytearray(data), blank(state())
        spoiled[offset] ^= 1 << offset % 8
        try:
            mm.load(source(spoiled), into=target)
        except mm.CorruptError:
            refused += 1
            assert offset >= 8192, "one root slot should be enough"
            assert_same(target, blank(state()))
        else:
            assert_same(target, state())
    assert refused > 50


def test_transfer_between_arrays_of_any_kind(path):
    values = np.arange(24, dtype="float32").reshape(2, 3, 4)
    records = np.zeros((2, 3, 4), "u1,f4")
    targets = [
        np.zeros((2, 3, 4), ">f8", order="F"),
        np.zeros((2, 3, 8), "int16")[:, ::-1, ::2],
        records["f1"],
        torch.zeros(4, 3, 2, dtype=torch.bfloat16).permute(2, 1, 0),
        torch.zeros(2, 3, 4, requires_grad=True),
        mm.map_tensor(path, mm.Desc((2, 3, 4), "float16", "aBc2b"), "w", 1),
        mm.zeros(mm.Desc((2, 5, 4), "int32", "aBc4b"))[:, 1:4],
    ]
    source = values
    for target in targets:
        assert mm.transfer(source, target) is target
        seen = target.detach().float() if isinstance(target, torch.Tensor) else target
        assert np.array_equal(seen, values)
        source = target
    assert not records["f0"].any()


@pytest.mark.parametrize(
    ("target", "error"),
    [
        (lambda: np.zeros(3, "c8"), mm.MismatchError),
        (lambda: np.zeros((1, 2), "c8"), mm.MismatchError),
        (lambda: np.zeros(2), mm.UnsupportedError),
        (lambda: np.frombuffer(bytes(16), "c8"), mm.UnsupportedError),
        (lambda: torch.zeros(1, dtype=torch.complex64).expand(2), mm.LayoutError),
    ],
)
def test_one_bad_target_leaves_the_others_alone(target, error):
    tree = {"good": np.zeros(2), "bad": target()}
    with pytest.raises(error, match="'bad'"):
        mm.transfer({"good": np.ones(2), "bad": np.ones(2, "c8")}, tree)
    assert not tree["good"].any()


def test_a_transfer_reads_every_source_before_it_writes():
    a, b = np.zeros(3), np.ones(3)
    mm.transfer([a, b], [b, a])
    assert_same([a, b], [np.ones(3), np.zeros(3)])


def test_a_file_may_be_saved_over_while_it_is_the_source(path):
    mm.save({"w": noise(5000)}, path)
    mm.save({"v": np.ones(3), **mm.load(path, mmap=True)}, path)
    assert_same(mm.load(path), {"v": np.ones(3), "w": noise(5000)})


def test_autograd_notices_a_parameter_that_was_loaded_under_it():
    model = nn.Linear(2, 2)
    loss = (model.weight**2).sum()
    mm.transfer(nn.Linear(2, 2), model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*unsealed")
@pytest.mark.parametrize("count, size", [(2, 3), (2, 3 << 20), (70, 5000)])
@pytest.mark.parametrize(
    "export",
    [mm.Tensor.numpy, mm.Tensor.torch, lambda tensor: tensor],
    ids=["numpy", "torch", "Tensor"],
)
@pytest.mark.parametrize("way", ["path", "store", "arrays"])
def test_a_file_loads_into_arrays_over_its_own_other_tensors(path, count, size, export, way):
    mm.save({str(k): np.full(size, k, "f4") for k in range(count)}, path)
    with mm.open(path, "r+") as store:
        shifted = {str(k): export(store[str((k + 1) % count)]) for k in range(count)}
        source = path if way == "path" else mm.open(path)
        if way == "arrays":
            source = {name: np.asarray(tensor) for name, tensor in source.items()}
        mm.transfer(source, shifted)
        assert [set(np.asarray(array).tolist()) for array in shifted.values()] == [
            {k} for k in range(count)
        ]
