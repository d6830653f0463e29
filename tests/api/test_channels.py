"""Networks through paths, files, pipes and sockets."""

import gzip
import io
import os
import socket
import tempfile

import numpy as np
import pytest
from safetensors.numpy import save as safetensors_bytes

import mmstore as mm
from tests.bits import assert_same, noise
from tests.streams import CHANNELS, ROUTES, Trickle, run_python, saved
from tests.systems import WINDOWS

# More than a pipe or a socket holds, so that each side has to wait for the other.
STATE = {"w": noise((300, 300)), "layers": [noise(5, "bfloat16"), (noise((), "int64"), 2)], 3: "x"}

MODELS = {
    "dense": (lambda nn: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), (3, 4)),
    "convolutional": (
        lambda nn: nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)),
        (2, 3, 6, 6),
    ),
    "lstm": (lambda nn: nn.LSTM(4, 6, num_layers=2, bidirectional=True), (5, 2, 4)),
    "gru": (lambda nn: nn.GRU(4, 6), (5, 2, 4)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_containers_cross_every_route(tmp_path, route):
    assert_same(ROUTES[route](tmp_path, lambda file: mm.save(STATE, file), mm.load), STATE)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "route", sorted({"path", "named pipe", "file", "gzip", "BytesIO", "pipe", "socket"} & {*ROUTES})
)
def test_a_transferred_module_computes_the_same(tmp_path, route, model):
    torch, (build, shape) = pytest.importorskip("torch"), MODELS[model]
    torch.manual_seed(0)
    source, target, x = build(torch.nn), build(torch.nn), torch.randn(shape)
    source(x)  # moves the running statistics
    pointers = [p.data_ptr() for p in target.parameters()]
    result = ROUTES[route](
        tmp_path, lambda file: mm.transfer(source, file), lambda file: mm.transfer(file, target)
    )
    assert result is target
    assert [p.data_ptr() for p in target.parameters()] == pointers
    assert_same(target.state_dict(), source.state_dict())
    assert_same(target.eval()(x), source.eval()(x))


@pytest.mark.parametrize("route", CHANNELS)
def test_reading_one_network_stops_at_its_end(tmp_path, route):
    npy = io.BytesIO()
    np.save(npy, np.eye(2))
    foreign = npy.getvalue() + safetensors_bytes({"a": np.ones(3), "b": np.zeros(2)})

    def write(file):
        for state in ({"w": np.ones(2), "v": np.ones(9)}, {}, {"w": np.arange(2.0)}):
            mm.save(state, file)
        (file.sendall if isinstance(file, socket.socket) else file.write)(foreign[:61])
        for at in range(61, len(foreign), 61):
            (file.sendall if isinstance(file, socket.socket) else file.write)(foreign[at : at + 61])
        mm.save(7, file)

    def read(file):
        results = [mm.load(file, select="w"), mm.load(file), mm.load(file, into={"w": np.ones(2)})]
        results += [mm.load(file), mm.load(file, select="a"), mm.load(file)]
        with pytest.raises(mm.FormatError, match="at its end"):
            mm.load(file)
        return results

    expected = [{"w": np.ones(2)}, {}, {"w": np.arange(2.0)}, np.eye(2), {"a": np.ones(3)}, 7]
    assert_same(CHANNELS[route](tmp_path, write, read), expected)


def test_a_network_may_sit_among_other_bytes(path):
    with open(path, "wb") as stream:
        stream.write(b"before")
        mm.save(STATE, stream)
        stream.write(b"after")
    for mmap in (False, True):
        with open(path, "rb") as stream:
            assert stream.read(6) == b"before"
            assert_same(mm.load(stream, mmap=mmap), STATE)
            assert stream.read() == b"after"


def test_a_reply_needs_no_end_of_file():
    a, b = socket.socketpair()
    with a, b:
        b.settimeout(30)
        mm.save({"w": np.ones(3)}, a)
        assert_same(mm.load(b), {"w": np.ones(3)})
        b.settimeout(0.01)
        with pytest.raises(TimeoutError):
            mm.load(b)


@pytest.mark.parametrize("at", [None, "old"])
def test_a_modified_store_goes_through_a_pipe(path, at):
    mm.save({"a": np.zeros(3), "b": np.ones(2)}, path)
    with mm.open(path, "r+") as store:
        store.snapshot("old")
        store["a"][1] = 5
        store["c"] = np.eye(2)
        del store["b"]
    old, new = {"a": np.zeros(3), "b": np.ones(2)}, {"a": np.array([0.0, 5, 0]), "c": np.eye(2)}
    pipe = Trickle(path.read_bytes(), limit=1000)
    mm.transfer(path, pipe)
    assert_same(mm.load(pipe, at=at), old if at else new)
    assert_same(mm.load(pipe), new)
    assert not pipe.held


def test_shapes_are_checked_before_any_data_is_taken():
    pipe = Trickle(saved(STATE))
    target = {"w": np.zeros((300, 299), "float32")}
    with pytest.raises(mm.MismatchError, match=r"'w' has shape \(300, 300\)"):
        mm.load(pipe, into=target)
    assert STATE["w"].tobytes() in pipe.held
    assert not target["w"].any()


def test_the_same_state_gives_the_same_bytes(path):
    code = """
        import sys, numpy as np, mmstore as mm
        padding = np.ones(int(sys.argv[2]))
        base = np.arange(24.0).reshape(4, 6)
        state = {"a": base.T, "b": base[1:], "c": np.eye(5)[:, 0], "tags": set("abcdef")}
        mm.save(state, sys.argv[1] or sys.stdout.buffer, attrs={"n": 1})
    """
    assert run_python(code, path, 1).returncode == 0
    first = path.read_bytes()
    assert run_python(code, path, 1001).returncode == 0
    assert path.read_bytes() == first
    assert saved(mm.load(path), attrs={"n": 1}) == first
    assert bytes(mm.transfer(path, Trickle(limit=61)).held) == first
    assert mm.transfer(Trickle(first), io.BytesIO()).getvalue() == first


def test_a_module_with_layers_called_read_and_write_is_not_a_channel(path):
    nn = pytest.importorskip("torch").nn
    source, target = (
        nn.ModuleDict({"read": nn.Linear(2, 2), "write": nn.Linear(2, 2)}) for _ in "ab"
    )
    mm.transfer(mm.transfer(source, path), target)
    assert_same(target.state_dict(), source.state_dict())


def test_a_dict_whose_keys_are_attributes_is_not_a_channel(path):
    class Config(dict):
        __getattr__ = dict.__getitem__

    mm.transfer(Config(w=np.ones(2)), path)
    assert_same(mm.load(path), {"w": np.ones(2)})


def test_channels_in_the_wrong_mode(path):
    path.write_bytes(saved(1))
    with open(path) as text, tempfile.NamedTemporaryFile("w+") as temporary:
        for stream in (text, temporary, io.StringIO()):
            with pytest.raises(mm.UnsupportedError, match="binary mode"):
                mm.save(1, stream)
            with pytest.raises(mm.UnsupportedError, match="binary mode"):
                mm.load(stream)
    with open(path, "rb") as stream, pytest.raises(mm.UnsupportedError, match="not open to write"):
        mm.save(1, stream)
    with open(path, "ab") as stream, pytest.raises(mm.UnsupportedError, match="not open to read"):
        mm.load(stream)


def test_a_channel_that_takes_nothing_is_an_error_and_not_a_hang():
    with pytest.raises(OSError, match="takes no more"):
        mm.save(STATE, Trickle(limit=0))
    out, into = os.pipe()
    os.close(out)
    with open(into, "wb", 0) as stream, pytest.raises(OSError if WINDOWS else BrokenPipeError):
        mm.save(STATE, stream)


@pytest.mark.parametrize("spoil", [lambda z: z[: len(z) // 2], lambda z: z[:10] + b"\7" + z[11:]])
def test_a_damaged_gzip_file_is_corrupt(path, spoil):
    path.write_bytes(spoil(gzip.compress(saved(STATE), 1)))
    with gzip.open(path) as stream, pytest.raises(mm.CorruptError, match=path.name):
        mm.load(stream)
