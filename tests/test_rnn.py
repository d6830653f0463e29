import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

import mmstore as mm
from mmstore.rnn import Spec, pack, unpack

DATA = Path(__file__).parent / "data" / "rnn"
CONVENTIONS = ["cudnn", "mxnet", "keras", "onednn"]
CELLS = ["lstm", "gru", "tanh", "relu"]


def torch_rnn(spec, weights=None):
    options = {name: getattr(spec, name) for name in ("num_layers", "bidirectional", "bias")}
    if spec.cell == "lstm":
        options["proj_size"] = spec.proj_size
    elif spec.cell != "gru":
        options["nonlinearity"] = spec.cell
    torch.manual_seed(0)
    cls = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(spec.cell, torch.nn.RNN)
    module = cls(spec.input_size, spec.hidden_size, **options)
    if weights is not None:
        module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return module


def weights_of(spec):
    return {name: value.numpy() for name, value in torch_rnn(spec).state_dict().items()}


def named(packed):
    if isinstance(packed, np.ndarray):
        return {"": packed}
    return packed if isinstance(packed, dict) else dict(enumerate(packed))


def mapped(function, packed):
    if isinstance(packed, dict):
        return {name: function(array) for name, array in packed.items()}
    return list(map(function, packed)) if isinstance(packed, list) else function(packed)


def assert_same_bits(actual, expected):
    assert type(actual) is type(expected)
    assert named(actual).keys() == named(expected).keys()
    for name, array in named(actual).items():
        other = named(expected)[name]
        assert type(array) is np.ndarray
        assert (array.dtype, array.shape) == (other.dtype, other.shape), name
        assert array.tobytes() == other.tobytes(), name


def recorded(case):
    """Return the Spec, the weights in the framework's order, and its input and outputs."""
    facts = json.loads((DATA / f"{case}.expected.json").read_text())
    sizes, arrays = facts["rnn"], load_file(DATA / f"{case}.expected.safetensors")
    options = {name: sizes[name] for name in ("num_layers", "bidirectional")}
    cell = sizes["mode"].removeprefix("rnn_")
    spec = Spec(cell, sizes["input_size"], sizes["hidden_size"], **options)
    io = load_file(DATA / f"{case}.io.safetensors")
    return spec, [arrays[name] for name in facts["order"]], io


# The frameworks themselves


@pytest.mark.parametrize("case", ["lstm0", "gru1", "rnn2", "lstm3", "gru4"])
def test_cudnn_weight_space(case):
    with safe_open(DATA / "cudnn" / "rnn_weight_space.safetensors", "np") as file:
        arguments = json.loads(file.metadata()[case])
        weights = {name: file.get_tensor(f"{case}/{name}") for name in arguments.pop("offsets")}
        flat = file.get_tensor(f"{case}/flat")
    del arguments["size"]
    spec = Spec({"LSTM": "lstm", "GRU": "gru", "RNN": "tanh"}[arguments.pop("cell")], **arguments)
    assert_same_bits(unpack(flat, spec, "cudnn"), weights)
    assert_same_bits(pack(weights, spec, "cudnn"), flat)


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_mxnet_weights_reproduce_its_outputs(cell):
    spec, [flat], io = recorded(f"mxnet/fused_{cell}")
    module = torch_rnn(spec, unpack(flat, spec, "mxnet"))
    with torch.no_grad():
        output, state = module(torch.from_numpy(io["input"]))
    if cell == "lstm":
        state, memory = state
        np.testing.assert_allclose(memory, io["final_c"], atol=1e-5)
    np.testing.assert_allclose(state, io["final_h"], atol=1e-5)
    np.testing.assert_allclose(output, io["output"], atol=1e-5)
    assert_same_bits(pack(module.state_dict(), spec, "mxnet"), flat)


@pytest.mark.parametrize(
    ("cell", "prefix", "gates"),
    [
        ("lstm", "lstm", ["_i", "_f", "_c", "_o"]),
        ("gru", "gru", ["_r", "_z", "_o"]),
        ("tanh", "rnn_tanh", [""]),
    ],
)
def test_mxnet_unpacks_its_vector_the_same_way(cell, prefix, gates):
    # Outputs cannot tell apart two biases that are only ever added together.
    spec, [flat], _ = recorded(f"mxnet/fused_{cell}")
    theirs = load_file(DATA / "mxnet" / f"fused_{cell}_unpacked.expected.safetensors")
    for name, array in unpack(flat, spec, "mxnet").items():
        kind, side, layer, *reverse = name.split("_")
        stem = f"arg:{prefix}_{'r' if reverse else 'l'}{layer[1:]}_{side[0]}2h"
        parts = [theirs.pop(f"{stem}{gate}_{kind}") for gate in gates]
        assert_same_bits(array, np.concatenate(parts))
    assert not theirs


@pytest.mark.parametrize("case", ["lstm", "bilstm", "gru_reset_after"])
def test_keras_weights_reproduce_its_outputs(case):
    spec, arrays, io = recorded(f"keras/{case}")
    module = torch_rnn(spec, unpack(arrays, spec, "keras"))
    with torch.no_grad():
        output, _ = module(torch.from_numpy(io["input"]).transpose(0, 1))
    np.testing.assert_allclose(output.transpose(0, 1), io["output"], atol=1e-5)
    assert_same_bits(pack(module.state_dict(), spec, "keras"), arrays)


# This has its own process because oneDNN must be loaded before NumPy brings an older libstdc++.
# The numbers are enum values and argument indices from dnnl_types.h.
RUN_ONEDNN = """
import ctypes, os, sys
dnnl = ctypes.CDLL(os.environ["ONEDNN_LIB"])
dnnl.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
import numpy as np

WEIGHTS = (33, 34, 36)

def new(name, *arguments):
    handle = ctypes.c_void_p()
    status = getattr(dnnl, "dnnl_" + name)(ctypes.byref(handle), *arguments)
    assert status == 0, (name, status)
    return handle

def describe(array, *, any_layout=False):
    assert array.flags.c_contiguous and array.dtype == np.float32
    dims = (ctypes.c_int64 * 12)(*array.shape)
    if any_layout:
        return new("memory_desc_create_with_tag", array.ndim, dims, 3, 1)
    return new("memory_desc_create_with_strides", array.ndim, dims, 3, None)

def execute(plan, memories):
    words = [word for role, memory in memories.items() for word in (role, memory.value)]
    arguments = (ctypes.c_uint64 * len(words))(*words)
    primitive = new("primitive_create", plan)
    assert dnnl.dnnl_primitive_execute(primitive, stream, len(memories), arguments) == 0
    assert dnnl.dnnl_stream_wait(stream) == 0

def memory_for(plan, role, array):
    plain = describe(array)
    memory = new("memory_create", plain, engine, ctypes.c_void_p(array.ctypes.data))
    if role not in WEIGHTS:
        return memory
    # The primitive chooses the layout of its weights, and oneDNN's own reorder supplies it.
    chosen = ctypes.c_void_p(dnnl.dnnl_primitive_desc_query_md(plan, 255, role))
    target = new("memory_create", chosen, engine, ctypes.c_void_p(-1))
    reorder = new("reorder_primitive_desc_create", plain, engine, chosen, engine, None)
    execute(reorder, {1: memory, 17: target})
    return target

def run_layer(cell, x, layer, recurrent, bias, projection):
    ways = layer.shape[1]
    y = np.zeros((*x.shape[:2], ways * recurrent.shape[2]), np.float32)
    arrays = {1: x, 33: layer, 34: recurrent, 36: projection, 41: bias, 17: y}
    src, wl, wi, wp, b, dst = (
        None if array is None else describe(array, any_layout=role in WEIGHTS)
        for role, array in arrays.items()
    )
    direction, zero = 3 if ways == 2 else 1, ctypes.c_float(0)
    if cell == "lstm":
        name, rest = "lstm", (direction, src, None, None, wl, wi, None, wp, b, dst, None, None, 0)
    elif cell == "gru":
        name, rest = "lbr_gru", (direction, src, None, wl, wi, b, dst, None, 0)
    else:
        activation = {"relu": 0x20, "tanh": 0x21}[cell]
        name = "vanilla_rnn"
        rest = (activation, direction, src, None, wl, wi, b, dst, None, 0, zero, zero)
    plan = new(name + "_forward_primitive_desc_create", engine, 96, *rest, None)
    execute(plan, {role: memory_for(plan, role, a) for role, a in arrays.items() if a is not None})
    return y

engine = new("engine_create", 1, ctypes.c_size_t(0))
stream = new("stream_create", engine, 1)
for path in sys.argv[1:]:
    case = dict(np.load(path))
    x, layer = case["input"], 0
    while f"weights_layer_l{layer}" in case:  # a stack is one call
        names = ("weights_layer", "weights_iter", "bias", "weights_projection")
        x = run_layer(str(case["cell"]), x, *(case.get(f"{name}_l{layer}") for name in names))
        layer += 1
    np.save(path + ".npy", x)
"""


@pytest.fixture
def onednn():
    if not os.environ.get("ONEDNN_LIB"):
        reason = "needs oneDNN: set ONEDNN_LIB to the path of libdnnl.so.3"
        (pytest.fail if os.environ.get("MMSTORE_REQUIRE_REAL") == "1" else pytest.skip)(reason)
    return lambda paths: subprocess.run(
        [sys.executable, "-c", RUN_ONEDNN, *paths], check=True, timeout=120
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_onednn_computes_what_torch_does(tmp_path, onednn):
    cells = [(cell, 0) for cell in CELLS] + [("lstm", 2)]
    specs = [
        Spec(cell, 3, 5, num_layers=2, bidirectional=both, bias=bias, proj_size=size)
        for (cell, size), both, bias in product(cells, [False, True], [False, True])
    ]
    paths = [tmp_path / f"{index}.npz" for index in range(len(specs))]
    x = np.random.default_rng(0).standard_normal((4, 2, 3), np.float32)
    for spec, path in zip(specs, paths, strict=True):
        np.savez(path, cell=spec.cell, input=x, **pack(weights_of(spec), spec, "onednn"))
    onednn(paths)
    for spec, path in zip(specs, paths, strict=True):
        expected = torch_rnn(spec)(torch.from_numpy(x))[0].detach().numpy()
        assert expected.any(), spec
        np.testing.assert_allclose(np.load(f"{path}.npy"), expected, atol=1e-5, err_msg=str(spec))


# Stacked layers

STACKS = [
    Spec(cell, size or 5, 5, num_layers=3, bidirectional=both, proj_size=size)
    for (cell, size), both in product([*((c, 0) for c in CELLS), ("lstm", 2)], [False, True])
]


def stack_of(spec):
    """Return random weights in the shapes that oneDNN's guide gives."""
    front, hidden = (spec.num_layers, 1 + spec.bidirectional), spec.hidden_size
    gates = {"lstm": 4, "gru": 3}.get(spec.cell, 1)
    shapes = {
        "weights_layer_l0": (spec.input_size, gates, hidden),
        "weights_iter_l0": (spec.proj_size or hidden, gates, hidden),
        "bias_l0": (gates + (spec.cell == "gru"), hidden),
        **({"weights_projection_l0": (hidden, spec.proj_size)} if spec.proj_size else {}),
    }
    rng = np.random.default_rng(0)
    return {name: rng.uniform(-0.7, 0.7, front + s).astype("f4") for name, s in shapes.items()}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_torch_computes_what_a_stack_of_onednn_does(tmp_path, onednn):
    paths = [tmp_path / f"{index}.npz" for index in range(len(STACKS))]
    x = np.random.default_rng(0).standard_normal((4, 2, 5), np.float32)
    for spec, path in zip(STACKS, paths, strict=True):
        np.savez(path, cell=spec.cell, input=x[..., : spec.input_size].copy(), **stack_of(spec))
    onednn(paths)
    for spec, path in zip(STACKS, paths, strict=True):
        module = torch_rnn(spec, unpack(stack_of(spec), spec, "onednn"))
        output = module(torch.from_numpy(x[..., : spec.input_size]))[0].detach().numpy()
        assert output.any(), spec
        np.testing.assert_allclose(np.load(f"{path}.npy"), output, atol=1e-5, err_msg=str(spec))


@pytest.mark.parametrize("moments", [False, True])
def test_a_stack_keeps_every_bit(moments):
    for spec in STACKS:
        packed = mapped(lambda a: any_bits(a, np.random.default_rng(0)), stack_of(spec))
        weights = unpack(packed, spec, "onednn", moments=moments)
        assert_same_bits(pack(weights, spec, "onednn", moments=moments, stacked=True), packed)


def test_a_stack_may_follow_a_layer_of_another_width():
    spec = Spec("lstm", 3, 4, num_layers=3)
    packed = pack(weights_of(spec), spec, "onednn")
    expected = unpack(packed, spec, "onednn")
    for name in ("weights_layer", "weights_iter", "bias"):
        packed[f"{name}_l1"] = np.concatenate([packed[f"{name}_l1"], packed.pop(f"{name}_l2")])
    assert_same_bits(unpack(packed, spec, "onednn"), expected)


def test_what_no_stack_can_hold_is_refused():
    for spec, convention, message in [
        (Spec("lstm", 3, 4, num_layers=2), "onednn", "the first has 3 and the next 4"),
        (Spec("lstm", 4, 4, num_layers=2, bidirectional=True), "onednn", "both directions"),
        (Spec("lstm", 4, 4), "keras", "only 'onednn' stacks"),
    ]:
        with pytest.raises(mm.UnsupportedError, match=message):
            pack(weights_of(spec), spec, convention, stacked=True)


def test_a_stack_must_fit_its_spec():
    packed = stack_of(Spec("tanh", 4, 4, num_layers=3))
    fewer, more = (Spec("tanh", 4, 4, num_layers=count) for count in (2, 4))
    assert "bias_l0 has shape (3, 1, 1, 4), not (2, 1, 1, 4)" in problems(
        unpack, packed, fewer, "onednn"
    )
    assert "bias_l3 is missing" in problems(unpack, packed, more, "onednn")
    with pytest.raises(mm.MismatchError, match="stacks 3 layers, whose inputs must be equally"):
        unpack(packed, Spec("tanh", 3, 4, num_layers=3), "onednn")


@pytest.mark.parametrize("bias", [True, False])
def test_deep_diamonds_gru_is_refused(bias):
    spec = Spec("gru", 4, 4, num_layers=2, bias=bias)
    packed = stack_of(spec) | {"bias_l0": np.zeros((2, 1, 3, 4), "f4")}
    with pytest.raises(mm.UnsupportedError, match=r"Deep Diamond's gru.*resets its state before"):
        unpack(packed, spec, "onednn")


# Properties. The oracle takes its shapes from torch, and places each gate by its letter.


def oracle(weights, spec, convention):
    ours, theirs = {"lstm": ("ifgo", "ifgo"), "gru": ("rzn", "zrn")}.get(spec.cell, ("h", "h"))
    ways = ["", "_reverse"][: 1 + spec.bidirectional]
    ends = [f"_l{layer}{way}" for layer in range(spec.num_layers) for way in ways]

    def gates(name):
        by_letter = dict(zip(ours, np.split(weights[name], len(ours)), strict=True))
        return [by_letter[letter] for letter in theirs]

    def sums(end):
        return [a + b for a, b in zip(gates("bias_ih" + end), gates("bias_hh" + end), strict=True)]

    if convention in ("cudnn", "mxnet"):
        zeros = np.zeros_like(weights["weight_ih_l0"][:, 0])
        sides = ["ih", "hh", "hr"] if spec.proj_size else ["ih", "hh"]
        parts = [weights[f"weight_{side}{end}"].ravel() for end in ends for side in sides]
        parts += [weights.get(f"bias_{side}{end}", zeros) for end in ends for side in sides[:2]]
        return np.concatenate(parts)
    if convention == "keras":
        result = []
        for end in ends:
            result += [np.vstack(gates(f"weight_{side}{end}")).T for side in ("ih", "hh")]
            if spec.bias and spec.cell == "gru":
                result.append(np.block([gates("bias_ih" + end), gates("bias_hh" + end)]))
            elif spec.bias:
                result.append(np.hstack(sums(end)))
        return result
    result = {}
    for end in ends:
        cell = {
            "weights_layer": np.array(gates("weight_ih" + end)).transpose(2, 0, 1),
            "weights_iter": np.array(gates("weight_hh" + end)).transpose(2, 0, 1),
        }
        if not spec.bias:
            shape = (len(ours) + (spec.cell == "gru"), spec.hidden_size)
            cell["bias"] = np.zeros(shape, weights["weight_ih_l0"].dtype)
        elif spec.cell == "gru":
            candidates = [gates(f"bias_{side}{end}")[2] for side in ("ih", "hh")]
            cell["bias"] = np.array(sums(end)[:2] + candidates)
        else:
            cell["bias"] = np.array(sums(end))
        if spec.proj_size:
            cell["weights_projection"] = weights["weight_hr" + end].T
        for name, array in cell.items():
            result.setdefault(name + end.removesuffix("_reverse"), []).append(array)
    return {name: np.array([directions]) for name, directions in result.items()}


@st.composite
def cases(draw):
    convention, cell = draw(st.sampled_from(CONVENTIONS)), draw(st.sampled_from(CELLS))
    hidden = draw(st.integers(1, 5))
    projects = cell == "lstm" and convention != "keras"
    spec = Spec(
        cell,
        draw(st.integers(1, 5)),
        hidden,
        num_layers=draw(st.integers(1, 3)),
        bidirectional=draw(st.booleans()),
        bias=draw(st.booleans()),
        proj_size=draw(st.integers(0, hidden - 1)) if projects else 0,
    )
    dtypes = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
    dtype, rng = draw(st.sampled_from(dtypes)), np.random.default_rng(draw(st.integers(0, 999)))
    weights = mapped(lambda a: rng.uniform(1, 99, a.shape).astype(dtype), weights_of(spec))
    return spec, convention, weights, rng


def any_bits(like, rng):
    """Return random bits, with many negative zeros and signalling NaNs among them."""
    unsigned = f"u{like.itemsize}"
    minus_zero, infinity = np.array([-0.0, np.inf], like.dtype).view(unsigned)
    bits = np.frombuffer(rng.bytes(like.nbytes), unsigned).copy()
    bits[rng.random(like.size) < 0.2] = minus_zero
    bits[rng.random(like.size) < 0.2] = infinity + 1
    return bits.view(like.dtype).reshape(like.shape)


@given(cases())
def test_pack_agrees_with_the_oracle(case):
    spec, convention, weights, rng = case
    weights |= {name: any_bits(a, rng) for name, a in weights.items() if "weight" in name}
    assert_same_bits(pack(weights, spec, convention), oracle(weights, spec, convention))


@given(cases())
def test_unpack_gives_weights_that_the_oracle_packs_alike(case):
    spec, convention, weights, _ = case
    packed = oracle(weights, spec, convention)
    result = unpack(packed, spec, convention)
    assert list(result) == list(weights)
    assert_same_bits(oracle(result, spec, convention), packed)


@given(cases(), st.booleans())
def test_a_round_trip_keeps_every_bit(case, moments):
    spec, convention, weights, rng = case
    if spec.bias:
        packed = mapped(lambda a: any_bits(a, rng), oracle(weights, spec, convention))
    else:  # the room for biases has to stay zero
        packed = oracle(mapped(lambda a: any_bits(a, rng), weights), spec, convention)
    result = unpack(packed, spec, convention, moments=moments)
    assert_same_bits(pack(result, spec, convention, moments=moments), packed)


@given(cases(), st.booleans())
def test_results_are_row_major_and_share_no_memory(case, moments):
    spec, convention, weights, _ = case
    weights = mapped(np.asfortranarray, weights)
    packed = pack(weights, spec, convention, moments=moments)
    result = unpack(packed, spec, convention, moments=moments)
    seen = list(weights.values())
    for array in [*named(packed).values(), *result.values()]:
        assert array.flags.c_contiguous and array.flags.writeable
        assert not any(np.may_share_memory(array, other) for other in seen)
        seen.append(array)


# Optimizer moments


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_moments_are_those_of_training_the_packed_weights(cell, convention):
    spec = Spec(cell, 3, 4, num_layers=2, bidirectional=True)
    module = torch_rnn(spec).double()
    packed = pack(module.state_dict(), spec, convention)
    leaves = [torch.tensor(array, requires_grad=True) for array in named(packed).values()]

    # Unpacking numbered elements shows where each one goes, which lets autograd follow it.
    numbers = iter(range(1, 10**6))
    places = mapped(lambda a: np.fromiter(numbers, int, a.size).reshape(a.shape), packed)
    places = unpack(places, spec, convention)

    # With a rate of zero both sides stay at the same point, and see the same gradients.
    ours, theirs = torch.optim.Adam(module.parameters(), lr=0), torch.optim.Adam(leaves, lr=0)
    for x in torch.randn(3, 5, 2, 3, dtype=torch.float64):
        flat = torch.cat([torch.zeros(1), *(leaf.ravel() for leaf in leaves)])
        gathered = {name: flat[torch.from_numpy(place)] for name, place in places.items()}
        outputs = module(x)[0], torch.func.functional_call(torch_rnn(spec), gathered, x)[0]
        for optimizer, output in zip([ours, theirs], outputs, strict=True):
            optimizer.zero_grad()
            output.square().sum().backward()
            optimizer.step()

    for key in ("exp_avg", "exp_avg_sq"):
        moments = {name: ours.state[value][key] for name, value in module.named_parameters()}
        converted = pack(moments, spec, convention, moments=True)
        for array, leaf in zip(named(converted).values(), leaves, strict=True):
            np.testing.assert_allclose(array, theirs.state[leaf][key], rtol=1e-7)
        for name, array in unpack(converted, spec, convention, moments=True).items():
            np.testing.assert_allclose(array, moments[name], rtol=1e-7)


# Kinds of input


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_bfloat16_parameters(convention):
    spec = Spec("gru", 3, 4, bidirectional=True)
    parameters = dict(torch_rnn(spec).bfloat16().named_parameters())
    arrays = mapped(lambda p: p.detach().float().numpy().astype(ml_dtypes.bfloat16), parameters)
    assert_same_bits(pack(parameters, spec, convention), oracle(arrays, spec, convention))


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        mm.repack,
        lambda a: mm.repack(a, layout="A" + "bcde"[: a.ndim - 1] + "8a"),
        lambda a: a.astype(">f4"),
        lambda a: np.flip(np.flip(a).copy()),
    ],
    ids=["torch", "Tensor", "blocked", "big-endian", "negative strides"],
)
def test_any_kind_of_array(convert, convention):
    spec = Spec("gru", 3, 4, bidirectional=True)
    weights = weights_of(spec)
    packed = oracle(weights, spec, convention)
    assert_same_bits(pack(mapped(convert, weights), spec, convention), packed)
    result = unpack(mapped(convert, packed), spec, convention)
    assert_same_bits(oracle(result, spec, convention), packed)


@pytest.mark.parametrize("convention", ["keras", "onednn"])
def test_biases_may_be_wider_than_matrices(convention):
    spec = Spec("lstm", 3, 4)
    weights = weights_of(spec)
    weights |= {n: a.astype(ml_dtypes.bfloat16) for n, a in weights.items() if "weight" in n}
    packed = pack(weights, spec, convention)
    assert_same_bits(packed, oracle(weights, spec, convention))
    assert_same_bits(oracle(unpack(packed, spec, convention), spec, convention), packed)


def test_no_framework_is_imported():
    script = """
import sys, numpy as np
from mmstore.rnn import Spec, pack, unpack
spec = Spec("gru", 1, 1)
pack(unpack(np.ones(12), spec, "cudnn"), spec, "onednn")
assert not {"torch", "keras", "mxnet", "numba"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


# Refusals


def test_a_reset_before_keras_gru_is_refused():
    spec, arrays, _ = recorded("keras/gru_reset_before")
    with pytest.raises(mm.UnsupportedError, match="reset_after=True"):
        unpack(arrays, spec, "keras")


def test_a_reset_before_onednn_gru_is_refused():
    spec = Spec("gru", 3, 4)
    packed = pack(weights_of(spec), spec, "onednn")
    packed["bias_l0"] = packed["bias_l0"][:, :, :3]
    with pytest.raises(mm.UnsupportedError, match=r"bias_l0 has 3 gates.*lbr_gru"):
        unpack(packed, spec, "onednn")


def test_keras_has_no_projection():
    spec = Spec("lstm", 3, 4, proj_size=2)
    with pytest.raises(mm.UnsupportedError, match="no projection"):
        pack(weights_of(spec), spec, "keras")
    with pytest.raises(mm.UnsupportedError, match="no projection"):
        unpack([], spec, "keras")


def problems(function, *arguments):
    with pytest.raises(mm.MismatchError) as caught:
        function(*arguments)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_every_wrong_weight_is_listed():
    spec = Spec("lstm", 3, 4)
    weights = weights_of(spec)
    weights["rnn.bias_hh_l0"] = weights.pop("bias_hh_l0")
    weights["weight_ih_l0"] = weights["weight_ih_l0"].T
    assert problems(pack, weights, spec, "cudnn") == [
        "bias_hh_l0 is missing",
        "rnn.bias_hh_l0 is unexpected",
        "weight_ih_l0 has shape (3, 16), not (16, 3)",
    ]


@pytest.mark.parametrize(
    ("convention", "spec", "expected"),
    [
        ("keras", Spec("gru", 2, 4), ["kernel_l0 (item 0) has shape (3, 12), not (2, 12)"]),
        ("keras", Spec("gru", 3, 4, bias=False), ["item 2 is unexpected"]),
        (
            "keras",
            Spec("gru", 3, 4, bidirectional=True),
            [
                "kernel_l0_reverse (item 3) is missing",
                "recurrent_kernel_l0_reverse (item 4) is missing",
                "bias_l0_reverse (item 5) is missing",
            ],
        ),
        (
            "onednn",
            Spec("gru", 2, 4),
            ["weights_layer_l0 has shape (1, 1, 3, 3, 4), not (1, 1, 2, 3, 4)"],
        ),
    ],
)
def test_unpacking_with_the_wrong_spec(convention, spec, expected):
    actual = Spec("gru", 3, 4)
    packed = pack(weights_of(actual), actual, convention)
    assert problems(unpack, packed, spec, convention) == expected


@pytest.mark.parametrize("shape", [(107,), (109,), (108, 1), ()])
def test_a_vector_of_the_wrong_shape(shape):
    with pytest.raises(mm.MismatchError, match="108 elements") as caught:
        unpack(np.zeros(shape), Spec("gru", 3, 4), "cudnn")
    assert str(shape) in str(caught.value)


def test_onednn_biases_may_be_absent_but_are_not_dropped():
    spec = Spec("gru", 3, 4, bias=False)
    weights = weights_of(spec)
    packed = pack(weights, spec, "onednn")
    bias = packed.pop("bias_l0")
    assert_same_bits(unpack(packed, spec, "onednn"), weights)
    assert problems(unpack, packed, Spec("gru", 3, 4), "onednn") == ["bias_l0 is missing"]
    with pytest.raises(mm.MismatchError, match=r"holds bias_l0,.*bias=True"):
        unpack(packed | {"bias_l0": bias + 1}, spec, "onednn")


def test_biases_in_a_vector_are_not_dropped():
    vector = np.zeros(108)
    vector[-1] = 1
    with pytest.raises(mm.MismatchError, match=r"holds bias_hh_l0,.*bias=True"):
        unpack(vector, Spec("gru", 3, 4, bias=False), "mxnet")


@pytest.mark.parametrize(
    ("convention", "names"),
    [
        ("cudnn", ["bias_ih_l0", "bias_hh_l0"]),
        ("keras", ["bias_hh_l0"]),
        ("onednn", ["weight_hh_l0"]),
    ],
)
def test_mixed_dtypes_are_not_cast(convention, names):
    spec = Spec("lstm", 3, 4)
    weights = weights_of(spec)
    weights |= {name: weights[name].astype(np.float16) for name in names}
    with pytest.raises(mm.MismatchError, match=f"float32, {names[0]} is float16"):
        pack(weights, spec, convention)


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.float16, 40000), (ml_dtypes.float8_e4m3fn, 256), (np.int8, 64)]
)
def test_a_sum_of_biases_that_overflows(dtype, value):
    spec = Spec("tanh", 1, 1)
    weights = mapped(lambda a: np.full(a.shape, value, dtype), weights_of(spec))
    with pytest.raises(mm.UnsupportedError, match=f"bias_hh_l0, which overflows {np.dtype(dtype)}"):
        pack(weights, spec, "keras")


def test_arguments_of_the_wrong_kind():
    spec = Spec("tanh", 1, 1)
    weights = weights_of(spec)
    for function, arguments, message in [
        (pack, (weights, spec, "onnx"), "'onnx' is not supported; use one of 'cudnn'"),
        (unpack, (np.ones(4), "cudnn", spec), "must be an mmstore.rnn.Spec, got a str"),
        (pack, (torch_rnn(spec), spec, "cudnn"), "dict of arrays .* got a RNN"),
        (pack, (weights | {"bias_ih_l0": [1.0]}, spec, "cudnn"), "bias_ih_l0: .* got a list"),
        (unpack, (weights, spec, "cudnn"), "packed vector: .* got a dict"),
        (unpack, (weights, spec, "keras"), "get_weights.* got a dict"),
        (unpack, ([], Spec("gru", 1, 1), "onednn"), "'weights_layer_l0', got a list"),
    ]:
        with pytest.raises(mm.UnsupportedError, match=message):
            function(*arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cell": "LSTM"}, mm.UnsupportedError, "use one of 'lstm'"),
        ({"cell": ["gru"]}, mm.UnsupportedError, "use one of 'lstm'"),
        ({"input_size": 0}, mm.LayoutError, "input_size .* at least 1, got 0"),
        ({"hidden_size": 4.0}, mm.LayoutError, "hidden_size must be an integer"),
        ({"num_layers": True}, mm.LayoutError, "num_layers must be an integer"),
        ({"proj_size": -1}, mm.LayoutError, "proj_size .* at least 0"),
        ({"proj_size": 4}, mm.LayoutError, "smaller than hidden_size"),
        ({"cell": "gru", "proj_size": 2}, mm.UnsupportedError, "only an LSTM"),
        ({"bidirectional": "False"}, mm.UnsupportedError, "bidirectional must be True or False"),
    ],
)
def test_a_bad_spec(changes, error, message):
    with pytest.raises(error, match=message):
        Spec(**{"cell": "lstm", "input_size": 3, "hidden_size": 4} | changes)


def test_a_spec_takes_numpy_scalars():
    spec = Spec("lstm", np.uint8(100), np.uint8(100), bias=np.True_)
    assert {spec} == {Spec("lstm", 100, 100)}
    assert unpack(np.zeros(80_800), spec, "cudnn")["weight_ih_l0"].shape == (400, 100)
