"""A real ResNet-18, stored in oneDNN's blocked layout and used from there by real oneDNN."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import mmstore as mm
from tests.kernels import oracle

LAYOUT = "OIhw16i16o"
# A process of its own, since oneDNN has to be loaded before NumPy.
CONVOLVE = """
import sys
from bench import onednn
import numpy as np
import mmstore as mm

path, name, images, result = sys.argv[1:]
with mm.open(path) as store:
    weight, x = store[name], mm.repack(np.load(images), "nChw16c")
    y = mm.zeros(mm.Desc((len(x), len(weight), *x.shape[2:]), layout="nChw16c"))
    start = weight.buffer.ctypes.data
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.rstrip().endswith(path)]
    assert any(int(low, 16) <= start < int(high, 16) for low, high in spans), "not mapped"
    operands = [
        (onednn.describe(tensor.shape, "float32", tag), tensor.buffer.ctypes.data)
        for tensor, tag in ((x, "aBcd16b"), (weight, "ABcd16b16a"), (y, "aBcd16b"))
    ]
    onednn.convolution(*operands, padding=weight.shape[-1] // 2)()
np.save(result, y)
"""


@pytest.fixture(scope="module")
def weights(resnet18):
    return load_file(resnet18)


@pytest.fixture(scope="module")
def blocked_file(resnet18, tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet").resolve() / "resnet18.mms"
    with mm.open(resnet18) as model:
        mm.save(model, path, layouts={"*conv?.weight": LAYOUT, "*downsample.0.weight": LAYOUT})
    return path


def test_every_convolution_is_stored_blocked(blocked_file, weights):
    convolutions = {name: array for name, array in weights.items() if array.ndim == 4}
    assert len(convolutions) == 20
    with mm.open(blocked_file) as store:
        for name, array in convolutions.items():
            desc = mm.Desc(array.shape, "float32", LAYOUT)
            assert store[name].desc == desc
            assert np.array_equal(store[name].buffer, oracle.write(array, desc))


def test_it_loads_back_bit_identical(blocked_file, weights):
    loaded = mm.load(blocked_file)
    assert loaded.keys() == weights.keys()
    for name, array in weights.items():
        found = loaded[name]
        assert (found.shape, found.dtype) == (array.shape, array.dtype), name
        assert found.tobytes() == array.tobytes(), name


@pytest.mark.usefixtures("onednn_library")
@pytest.mark.parametrize("name", ["conv1.weight", "layer2.0.conv1.weight"])
def test_onednn_convolves_with_the_mapped_weight(blocked_file, weights, name, tmp_path):
    weight = torch.from_numpy(weights[name])
    images = torch.randn(2, weight.shape[1], 14, 14, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "images.npy", images.numpy())
    arguments = [blocked_file, name, tmp_path / "images.npy", tmp_path / "result.npy"]
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", CONVOLVE, *arguments], cwd=root, check=True, timeout=200)
    expected = torch.nn.functional.conv2d(images.double(), weight.double(), padding="same")
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), expected, rtol=1e-4, atol=1e-4)
