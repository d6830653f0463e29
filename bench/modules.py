"""Torch modules to save and load, with random weights. None needs a forward pass."""

import torch
from torch import nn


class Bottleneck(nn.Module):
    """The layers of one block of a ResNet."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalized(inputs, width, 1, 1)
        self.conv2, self.bn2 = _normalized(width, width, 3, stride)
        self.conv3, self.bn3 = _normalized(width, 4 * width, 1, 1)
        self.relu = nn.ReLU(inplace=True)
        if inputs != 4 * width:
            self.downsample = nn.Sequential(*_normalized(inputs, 4 * width, 1, stride))


def _normalized(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50() -> nn.Module:
    layers, inputs = [*_normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        rest = [Bottleneck(4 * width, width, 1) for _ in range(count - 1)]
        layers.append(nn.Sequential(Bottleneck(inputs, width, stride), *rest))
        inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def small_layers() -> nn.Module:
    groups = (nn.Sequential(*(nn.Linear(16, 16) for _ in range(40))) for _ in range(50))
    return nn.Sequential(*groups)


def with_adam(model: nn.Module) -> dict:
    """Return a model and an optimizer that has taken a step."""
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}
