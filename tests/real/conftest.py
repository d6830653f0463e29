"""Real models, data and libraries. Each test skips without them, unless MMSTORE_REQUIRE_REAL=1."""

import os
from pathlib import Path

import pytest

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))


def absent(reason):
    if os.environ.get("MMSTORE_REQUIRE_REAL") == "1":
        pytest.fail(f"MMSTORE_REQUIRE_REAL is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def download(model, name):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, name)
    # The hub's client raises the errors of whichever HTTP library it has.
    except Exception as error:
        absent(f"{model} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def resnet18():
    """The path of a real model's safetensors file."""
    return download("timm/resnet18.a1_in1k", "model.safetensors")


@pytest.fixture(scope="session")
def distilgpt2():
    """The directory of a real language model whose embeddings are tied."""
    download("distilbert/distilgpt2", "config.json")
    return Path(download("distilbert/distilgpt2", "model.safetensors")).parent


@pytest.fixture(scope="session")
def onednn_library():
    if not Path(os.environ.get("ONEDNN_LIB", "")).is_file():
        absent("ONEDNN_LIB is not the path of a libdnnl.so.3")


@pytest.fixture(scope="session")
def fashion_mnist():
    """The directory of Fashion-MNIST's gzipped IDX files."""
    if not (FASHION_MNIST / "train-images-idx3-ubyte.gz").is_file():
        absent(
            f"{FASHION_MNIST} has no data; install dataset-fashion-mnist, or set FASHION_MNIST_DIR"
        )
    return FASHION_MNIST
