"""Files of `torch.save` against what torch itself reads from them."""

import argparse
import collections
import importlib.util
import io
import json
import pathlib
import pickle
import pickletools
import random
import struct
import tarfile
import warnings
import zipfile

import ml_dtypes
import numpy as np
import pytest

import mmstore as mm
from tests.formats.fuzzing_pickles import assert_refused_or_read
from tests.formats.optional import nn, torch
from tests.formats.wire import expected_tensors
from tests.streams import run_python

DATA = pathlib.Path(__file__).parents[1] / "data/torch"
CONTAINERS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "pre-zip"])

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, of beta features


@pytest.fixture
def saved(tmp_path):
    def save(value, zipped=True, **options):
        torch.save(value, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped, **options)
        return tmp_path / "x.pt"

    return save


def bits(tensor):
    dense = (
        tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    )
    return dense.flatten().view(torch.uint8).tolist()


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        form = lambda t: (t.dtype, t.shape, t.layout, t.requires_grad)  # noqa: E731
        assert form(ours) == form(theirs)
        if theirs.is_quantized:
            assert torch.equal(ours, theirs)
        else:
            assert bits(ours.to_dense()) == bits(theirs.to_dense())
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert getattr(ours, "_metadata", None) == getattr(theirs, "_metadata", None)
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


def rezip(path, change=lambda name, data: data, order=list, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = [
            (name, change(name.partition("/")[2], old.read(name))) for name in old.namelist()
        ]
    with zipfile.ZipFile(path, "w", method) as new:
        for name, data in order(members):
            if data is not None:
                new.writestr(name, data)
    return path


def trained(seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return train(state, steps)


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(12.0).reshape(4, 3).sin()).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def state_dicts(state):
    return {key: part.state_dict() for key, part in state.items()}


@pytest.mark.parametrize("case", ["dtypes", "legacy_views", "state_dict_views", "train_adam"])
def test_a_fixture_has_the_names_strides_ties_and_bytes_that_torch_read(case):
    facts = json.loads((DATA / f"{case}.expected.json").read_text())
    expected = expected_tensors(DATA / f"{case}.expected.safetensors")
    with mm.open(DATA / f"{case}.pt") as store:
        assert list(store) == facts["order"] and store.verify().ok
        starts = collections.defaultdict(set)
        for name, view in facts["views"].items():
            tensor = store[name]
            assert np.asarray(tensor).tobytes() == expected[name][2]
            assert tensor.dtype.name == view["dtype"]
            if tensor.desc.nbytes:
                assert list(tensor.desc.strides) == view["stride"]
                offset = view["storage_offset"] * tensor.dtype.itemsize
                starts[view["storage_group"]].add(tensor.buffer.ctypes.data - offset)
        assert all(len(found) == 1 for found in starts.values())


@CONTAINERS
@pytest.mark.parametrize("protocol", range(6))
def test_what_a_training_checkpoint_holds_equals_what_was_saved(saved, zipped, protocol):
    legacy = np.random.RandomState(1)
    value = {
        **state_dicts(trained(0, 2)),
        "parameters": [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), False)],
        "torch": (torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), torch.device("cpu")),
        "rng": (torch.get_rng_state(), legacy.get_state(), random.Random(2).getstate()),
        "arrays": [
            np.arange(6.0).reshape(2, 3).T,
            np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
            np.array(3, "int8"),
            np.zeros((0, 2), bool),
            np.arange(3).astype(ml_dtypes.bfloat16),
        ],
        "numpy": [np.float32(0.1), np.int64(-3), np.bool_(True), np.dtype("f2"), np.float32],
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("a/é"), tags={"x", 1}),
        "python": [
            b"",
            b"\xff\n",
            bytearray(b"ab"),
            1j,
            2**100,
            -(2**40),
            float("inf"),
            None,
            True,
        ],
        "more": [frozenset([2]), range(1, 5), slice(2, None), collections.deque([1], 3), "\\\n😀"],
        "keys": {1: 1, "1": 2, (1, "a"): 3, None: 4, "a/b": torch.ones(1), torch.half: 5},
        "empty": [{}, (), [], set(), collections.OrderedDict(), collections.Counter()],
    }
    assert_same(mm.load(saved(value, zipped, pickle_protocol=protocol)), value)


@CONTAINERS
def test_every_dtype_and_lazy_flag_is_bit_exact(saved, zipped):
    names = (
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
    )
    names += " complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
    value = {n: torch.arange(1, 7).to(getattr(torch, n))[1:] for n in names.split()}
    z = torch.tensor([[1 + 2j, -0.0 - 3j], [float("nan"), 4j]])
    value |= {"z": z, "conj": z.conj().T, "neg": z.clone().conj().imag}
    value |= {"scale": torch.ones(2).to(torch.float8_e8m0fnu), "none": torch.ones(0, 2)}
    assert value["conj"].is_conj() and value["neg"].is_neg()
    assert_same(mm.load(saved(value, zipped)), value)


def test_dtypes_that_only_torch_has_keep_their_values_or_bits(saved):
    halves = torch.tensor([1 + 2j, 3 - 4j, 5j]).to(torch.complex32)
    assert mm.load(saved(halves[1:].conj())).tolist() == [3 + 4j, -5j]
    packed = torch.tensor([0x12, 0xF7], dtype=torch.uint8)
    for dtype in (torch.float4_e2m1fn_x2, torch.bits4x2, torch.bits16):
        loaded = mm.load(saved({"w": packed.view(dtype)}))["w"]
        assert loaded.dtype == dtype and loaded.view(torch.uint8).tolist() == [0x12, 0xF7]


@CONTAINERS
def test_sparse_and_quantized_tensors_come_back_as_they_were(saved, zipped, tmp_path):
    dense = torch.tensor([[0, 1.5, 0, 0], [2, 0, 0, -3]])
    value = {
        "coo": dense.to_sparse(),
        "repeats": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((1, 2)),
        "tensor": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        "wide": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint32),
        "channel": torch.quantize_per_channel(
            dense, torch.tensor([0.1, 0.2]), torch.tensor([1, 2]), 0, torch.qint8
        ),
        "floats": torch.quantize_per_channel(
            dense, torch.tensor([0.1, 0.2]), torch.tensor([1.5, 2]), 0, torch.quint8
        ),
    }
    loaded = mm.load(saved(value, zipped))
    assert_same(loaded, value)
    assert loaded["coo"].is_coalesced() and not loaded["repeats"].is_coalesced()
    mm.save(value, tmp_path / "native.mms")
    plain = [mm.load(tmp_path / name, framework="numpy") for name in ("x.pt", "native.mms")]
    assert_same(*plain)


def test_a_quantized_module_is_filled(saved):
    def quantized(seed):
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))

    model, other = quantized(0), quantized(1)
    mm.load(saved(model.state_dict()), into=other)
    assert torch.equal(other(torch.ones(1, 4)), model(torch.ones(1, 4)))


@pytest.mark.parametrize("protocol", [2, 5])
def test_random_generators_go_on_where_they_were(saved, protocol):
    value = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    value += [np.random.Generator(np.random.Philox(4)), torch.Generator().manual_seed(5)]
    draw = lambda g: [*(one.random() for one in g[:4]), torch.rand(1, generator=g[4])]  # noqa: E731
    draw(value)
    assert draw(mm.load(saved(value, pickle_protocol=protocol))) == draw(value)


def test_values_that_a_native_file_has_no_type_for_come_as_plain_data(saved):
    tagged = nn.Parameter(torch.ones(1))
    tagged.note = "dropped"
    value = {
        "counts": collections.defaultdict(int, a=1),
        "lists": collections.defaultdict(list, a=[1]),
        "objects": np.asfortranarray(np.array([[{"a": 1}, None], [2, 3]], object)),
        "text": (np.str_("a"), np.str_(""), torch.__version__),
        "windows": pathlib.PureWindowsPath("C:/runs/a"),
        "tensors": [tagged, nn.Buffer(torch.ones(1)), torch.ones(1, requires_grad=True)],
    }
    expected = {
        "counts": collections.defaultdict(int, a=1),
        "lists": collections.defaultdict(list, a=[1]),
        "objects": [[{"a": 1}, None], [2, 3]],
        "text": ("a", "", str(torch.__version__)),
        "windows": pathlib.PurePosixPath("C:/runs/a"),
        "tensors": [nn.Parameter(torch.ones(1)), torch.ones(1), torch.ones(1)],
    }
    assert_same(mm.load(saved(value)), expected)


def test_an_omegaconf_configuration_is_read():
    loaded = mm.load(DATA / "omegaconf.pt")
    rate = "${lr}" if importlib.util.find_spec("omegaconf") else 0.1
    assert loaded["cfg"] == {"lr": 0.1, "net": {"sizes": [2, {"a": None}], "rate": rate}}
    assert loaded["w"].tolist() == [1, 1]


@CONTAINERS
def test_ties_and_strides_survive_a_load_and_a_conversion(saved, zipped, tmp_path):
    base = torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    path = saved({"a": base, "b": base.detach(), "row": base[0, 1], "own": base.clone()}, zipped)
    for file in (path, mm.transfer(path, tmp_path / "x.mms")):
        loaded = mm.load(file)
        assert loaded["a"].stride()[1:] == base.stride()[1:]
        loaded["a"] += 100
        assert loaded["b"].min() == 100 and loaded["row"].min() == 112 and loaded["own"].min() == 0


@CONTAINERS
def test_storages_are_mapped_and_not_copied(saved, zipped):
    path = saved({"w": torch.full((64,), 7, dtype=torch.uint8)}, zipped)
    with mm.open(path) as store:
        array = np.asarray(store["w"])
        with open(path, "r+b") as file:
            file.seek(path.read_bytes().index(b"\7" * 64))
            file.write(b"\1")
        assert array[:2].tolist() == [1, 7]


@CONTAINERS
def test_training_resumes_bit_identically_through_into(saved, zipped):
    first = trained(0, 2)
    path = saved({**state_dicts(first), "epoch": 2}, zipped)
    second = mm.load(path, into={**trained(1, 0), "epoch": 0})
    assert second.pop("epoch") == 2
    assert_same(state_dicts(train(second, 2)), state_dicts(train(first, 2)))


def test_a_module_is_filled_or_left_alone(saved):
    source, target = trained(0, 1)["model"], trained(1, 0)["model"]
    path = saved(source.state_dict())
    assert mm.load(path, into=target) is target
    assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(mm.MismatchError, match=r"'0.weight' has shape \(3, 3\)"):
        mm.load(path, into=nn.Sequential(nn.Linear(2, 2)))


def test_a_file_is_read_with_no_torch(saved, tmp_path):
    value = {
        "w": nn.Parameter(torch.ones(2)),
        "size": torch.Size([2]),
        "s": torch.eye(2).to_sparse(),
    }
    code = """
        import sys, mmstore as mm
        sys.modules["torch"] = None
        mm.transfer(sys.argv[1], sys.argv[2])
        loaded = mm.load(sys.argv[1], framework="numpy")
        print(mm.open(sys.argv[1])["w"].role, loaded["w"], loaded["size"], loaded["s"]["values"])
    """
    result = run_python(code, saved(value), tmp_path / "x.mms")
    assert (result.stdout, result.stderr) == ("param [1. 1.] (2,) [1. 1.]\n", "")
    assert_same(mm.load(tmp_path / "x.mms"), value)


@CONTAINERS
def test_a_file_object_is_read(saved, zipped):
    stream = io.BytesIO(saved([torch.ones(2)], zipped).read_bytes())
    assert_same(mm.load(stream), [torch.ones(2)])
    assert stream.read() == b""


@CONTAINERS
def test_tensors_from_a_gpu_load_on_the_cpu(saved, zipped, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = saved(torch.ones(2), zipped)
    assert b"cuda:3" in path.read_bytes()
    assert_same(mm.load(path), torch.ones(2))


@pytest.mark.parametrize("dtype", ["float32", "int64", "bfloat16", "complex64", "uint16", "bool"])
def test_a_big_endian_file_gives_the_same_values(saved, dtype):
    tensor = torch.arange(6).to(getattr(torch, dtype))
    width = tensor.itemsize // (1 + tensor.is_complex())

    def swap(name, data):
        if name.startswith("data/"):
            return np.frombuffer(data, f"u{width}").byteswap().tobytes()
        return b"big" if name == "byteorder" else data

    value = [tensor, tensor[1::2], tensor.conj()]
    assert_same(mm.load(rezip(saved(value), swap)), value)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again_reads_the_same(saved, method, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)  # so that sizes and offsets are zip64's
    big = torch.arange(300_000) % 7
    value = {"big": big, "part": big[5:9], "none": torch.ones(0)}
    shuffle = lambda members: [("x/", b""), ("x/data/", b""), *members[::-1]]  # noqa: E731
    path = rezip(saved(value), order=shuffle, method=method)
    assert_same(mm.load(path)["part"], value["part"])
    with mm.open(path, "c") as store:
        assert np.array_equal(store["big"], big) and store.verify().ok
        store["big"][5] = -1
        assert store["part"][0] == -1


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_flipped_bit_is_named_and_the_other_tensors_load(saved, method):
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 800, "uint8"))
    value = {"bad": noise.view(torch.complex64).conj(), "good": torch.ones(2)}
    path = rezip(saved(value), method=method)
    data = bytearray(path.read_bytes())
    data[data.index(noise.numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(mm.CorruptError, match=r"x\.pt.*('bad'|'x/data/0')"):
        mm.load(path)
    with mm.open(path) as store:
        assert list(store.verify().damaged) == ["bad"]
    assert mm.load(path, select="good")["good"].tolist() == [1, 1]


def test_a_changed_pickle_fails_its_checksum(saved):
    path = saved({"name": 1})
    path.write_bytes(path.read_bytes().replace(b"name", b"nome"))
    with pytest.raises(mm.CorruptError, match=r"CRC.*data\.pkl"):
        mm.open(path)


def test_an_archive_without_checksums_loads(saved):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = saved([torch.ones(2)])
    assert not zipfile.ZipFile(path).getinfo("x/data/0").CRC
    assert_same(mm.load(path), [torch.ones(2)])


def tar_file():
    """Return an archive as torch 0.1 wrote them, with a matrix and a view of part of it."""
    dumps = lambda *parts: b"".join(pickle.dumps(part, 2) for part in parts)  # noqa: E731
    storages = dumps(1, (7, "cpu", torch.FloatStorage)) + struct.pack("<q6f", 6, *range(6))
    tensors = dumps(2, (10, 7, None)) + struct.pack("<6q", 2, 3, 2, 1, 3, 0)
    tensors += dumps((11, 8, None)) + struct.pack("<4q", 1, 2, 1, 1)
    members = {
        "sys_info": dumps({}),
        "pickle": b"\x80\2}(U\1wU\00210QU\1vU\00211Qu.",
        "tensors": tensors,
        "storages": storages + dumps([(8, 7, 2, 4)]),
    }
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5  # which takes an extended header
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def test_the_tar_archive_of_torch_0_1_is_read_as_torch_reads_it(tmp_path):
    (tmp_path / "old.pth").write_bytes(data := tar_file())
    loaded = mm.load(tmp_path / "old.pth")
    assert_same(loaded, torch.load(tmp_path / "old.pth", weights_only=False))
    assert loaded["v"].tolist() == [3, 4]
    assert_refused_or_read(data)


def test_a_file_of_python_2_and_torch_0_3_is_read(tmp_path):
    text = lambda data: b"U" + bytes([len(data)]) + data  # noqa: E731
    storage = b"(" + text(b"storage") + b"ctorch.cuda\nFloatStorage\n" + text(b"7")
    storage += text(b"cuda:0") + b"K\4(" + text(b"8") + b"K\1K\3ttQ"  # a view of three elements
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\1K\2\x85K\1\x85tRq\1"
    parameter = b"ctorch.nn.parameter\nParameter\n)R(h\1NN\x88\x89tb"
    pairs = b"](](" + text("é".encode()) + tensor + b"e](" + text(b"p") + parameter + b"ee"
    body = b"\x80\2ccollections\nOrderedDict\n" + pairs + b"\x85R."
    pickletools.dis(body.replace(b"h\1", b"N"), io.StringIO())
    head = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    tail = pickle.dumps(["7"], 2) + struct.pack("<q4f", 4, 0, 1, 2, 3)
    (tmp_path / "old.pth").write_bytes(head + body + tail)
    two = torch.tensor([2.0, 3.0])
    assert_same(mm.load(tmp_path / "old.pth"), collections.OrderedDict(é=two, p=nn.Parameter(two)))


@CONTAINERS
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(1, 1), r"'a/0' is a whole pickled module, 'torch.nn.*state_dict\(\)"),
        (lambda: nn.functional.relu, "'a/0' needs 'torch.nn.functional.relu'.*weights_only"),
        (lambda: torch.ones(1, device="meta"), "'a/0' .*a meta tensor"),
        (lambda: np.zeros(1, "i4,f4"), "'a/0' .*NumPy's dtype 'V8'"),
    ],
    ids=["module", "function", "meta", "records"],
)
def test_what_is_not_data_is_refused_by_name(saved, zipped, make, message):
    with pytest.raises(mm.UnsupportedError, match=rf"x\.pt: {message}"):
        mm.load(saved({"a": [make()]}, zipped))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_with_the_way_out(tmp_path):
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script.pt")
    with pytest.raises(mm.UnsupportedError, match=r"script\.pt: .*TorchScript.*torch\.jit\.load"):
        mm.load(tmp_path / "script.pt")


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("data/0", lambda data: None, "lacks storage '0'"),
        ("data/0", lambda data: data[:-4], "'w': its storage should have 5 elements"),
        ("data.pkl", lambda data: data.replace(b"K\5\x85", b"K\6\x85"), "'w': .* ends at byte 24"),
        ("data.pkl", lambda data: data.replace(b"K\1\x85", b"J\xff\xff\xff\xff\x85"), "negative"),
        ("byteorder", lambda data: b"middle", "byte order"),
    ],
    ids=["missing", "short", "outside", "negative", "order"],
)
def test_an_inconsistent_archive_is_refused(saved, member, change, message):
    path = rezip(saved({"w": torch.ones(5)}), lambda n, data: change(data) if n == member else data)
    with pytest.raises(mm.FormatError, match=rf"x\.pt: .*{message}"):
        mm.open(path)


@pytest.mark.parametrize("case", ["legacy_views", "state_dict_views"])
def test_a_file_that_is_cut_short_is_refused(case):
    data = (DATA / f"{case}.pt").read_bytes()
    for size in range(1, len(data), 23):
        with pytest.raises(mm.FormatError):
            mm.load(io.BytesIO(data[:size]))


@pytest.mark.parametrize("form", ["pre-zip", "zip", "deflated"])
def test_random_damage_gives_only_mmstore_errors(saved, form):
    value = {
        "w": nn.Parameter(torch.ones(2, 2).T),
        "z": torch.ones(2, dtype=torch.complex64).conj(),
        "u": torch.ones(2).to(torch.uint16),
        "q": torch.quantize_per_channel(
            torch.eye(1), torch.ones(1), torch.ones(1), 0, torch.quint8
        ),
        "s": torch.eye(2).to_sparse(),
        "n": [np.ones(2), np.float32(1), np.array(["a"]), np.random.default_rng(0), {1}],
    }
    with torch.utils.serialization.config.patch({"save.compute_crc32": form == "deflated"}):
        path = saved(value, form != "pre-zip")
    if form == "deflated":
        rezip(path, method=zipfile.ZIP_DEFLATED)
    assert_refused_or_read(path.read_bytes())


def test_what_a_failed_save_leaves_is_explained(tmp_path):
    with pytest.raises(TypeError):
        torch.save({"module": io}, tmp_path / "x.pt")
    with pytest.raises(mm.FormatError, match=r"x\.pt: it holds no data"):
        mm.load(tmp_path / "x.pt")


@pytest.mark.parametrize("name", ["bfloat16", "int64"])
def test_a_tensor_that_an_older_torch_saved_from_a_tpu(tmp_path, name):
    dtype = getattr(torch, name)
    values = torch.arange(6).reshape(2, 3).to(dtype)
    array = (values.float() if dtype.is_floating_point else values).numpy()

    class OnTpu:
        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_numpy, (array, dtype, "xla:0", False)

    torch.save({"w": OnTpu()}, tmp_path / "x.pt")
    torch.testing.assert_close(mm.load(tmp_path / "x.pt")["w"], values, rtol=0, atol=0)
