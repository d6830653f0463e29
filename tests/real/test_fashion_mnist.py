import gzip

import numpy as np
import torch

import mmstore as mm


def map_split(directory, split, scratch):
    tensors = []
    for name in (f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"):
        (scratch / name).write_bytes(gzip.decompress((directory / f"{name}.gz").read_bytes()))
        tensors.append(mm.map_tensor(scratch / name, mode="r"))
    return tensors


def test_a_classifier_learns_from_shuffled_batches_of_the_mapped_file(fashion_mnist, tmp_path):
    images, labels = map_split(fashion_mnist, "train", tmp_path)
    assert (images.desc, labels.desc) == (
        mm.Desc((60000, 28, 28), "uint8"),
        mm.Desc(60000, "uint8"),
    )

    torch.manual_seed(0)
    layers = [torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)]
    model = torch.nn.Sequential(torch.nn.Flatten(), *layers)
    optimizer, seen = torch.optim.Adam(model.parameters(), 3e-3), np.zeros(10, int)
    for x, y in mm.batches(images, labels, size=256, shuffle=True, seed=0, dtype="float32"):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.torch() / 255), y.torch()).backward()
        optimizer.step()
        seen += np.bincount(y, minlength=10)
    assert seen.tolist() == [6000] * 10

    test = mm.batches(*map_split(fashion_mnist, "t10k", tmp_path), size=3000, dtype="float32")
    correct = sum(int((model(x.torch() / 255).argmax(1) == y.torch()).sum()) for x, y in test)
    assert correct > 8000  # of 10,000; guessing gets 1,000
