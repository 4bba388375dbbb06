"""What is trained. Every contender gets the same model, samples, loss and optimizer."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

from trainers.convnet import ConvNet
from trainers.transformer import Transformer

LEARNING_RATE = 1e-3  # for AdamW


class Samples(Dataset[tuple[Tensor, Tensor]]):
    """A dataset as a user writes it. It goes round the tensors until it has `length` samples."""

    def __init__(self, inputs: Tensor, targets: Tensor, length: int) -> None:
        self.inputs, self.targets, self.length, self.rows = inputs, targets, length, len(inputs)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.inputs[index % self.rows], self.targets[index % self.rows]


class WholeBatches(Samples):
    """The way that torch's loader offers to read a batch at once."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices) % self.rows
        return [self.inputs.index_select(0, rows), self.targets.index_select(0, rows)]


class TorchNoise(Samples):
    """This and the next two augment each sample with one random number, each from another global generator."""

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.inputs[index % self.rows] + torch.rand(1), self.targets[index % self.rows]


class PythonNoise(Samples):
    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.inputs[index % self.rows] + random.random(), self.targets[index % self.rows]


class NumpyNoise(Samples):
    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.inputs[index % self.rows] + np.random.rand(), self.targets[index % self.rows]


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    tensors: Callable[[], tuple[Tensor, Tensor]]
    batch_size: int  # for each process
    steps: int
    whole_batches: bool = False  # whether Samerun and the tuned contenders index a batch at once
    channels_last: bool = False
    bf16: bool = False
    workers: int = 0
    dataset: type[Samples] = Samples


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def vectors() -> tuple[Tensor, Tensor]:
    return torch.randn(65_536, 64), torch.randint(10, (65_536,))


def fashion_images() -> tuple[Tensor, Tensor]:
    from torch.utils.data import default_collate

    from trainers.fashion_mnist import fashion_mnist

    images = fashion_mnist("t10k")
    inputs, targets = default_collate([images[index] for index in range(4096)])
    return inputs, targets


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_normed(channels, width, 1),
            nn.ReLU(),
            *_normed(width, width, 3, stride),
            nn.ReLU(),
            *_normed(width, 4 * width, 1),
        )
        self.bypass = nn.Sequential(*_normed(channels, 4 * width, 1, stride) if channels != 4 * width else ())

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.branch(features) + self.bypass(features))


def _normed(channels: int, width: int, side: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(channels, width, side, stride, side // 2, bias=False), nn.BatchNorm2d(width)


def resnet50() -> nn.Module:
    layers, channels = [*_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def narrow_transformer() -> nn.Module:
    """24 layers of width 8, with 288 tensors: all of its step is the host's work."""
    return nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 32, dropout=0, batch_first=True) for _ in range(24)))


def sequences() -> tuple[Tensor, Tensor]:
    return torch.randn(4096, 8, 8), torch.randint(8, (4096, 8))


def photographs() -> tuple[Tensor, Tensor]:
    return torch.randn(512, 3, 224, 224), torch.randint(1000, (512,))


def texts() -> tuple[Tensor, Tensor]:
    tokens = torch.randint(50_257, (256, 1025))
    return tokens[:, :-1], tokens[:, 1:]


_MLP = Workload(mlp, vectors, 32, 500)
WORKLOADS = {
    "mlp": _MLP,
    "mlp, whole batches": replace(_MLP, whole_batches=True),
    "mlp, torch draws": replace(_MLP, dataset=TorchNoise),
    "mlp, Python draws": replace(_MLP, dataset=PythonNoise),
    "mlp, NumPy draws": replace(_MLP, dataset=NumpyNoise),
    "narrow transformer": Workload(narrow_transformer, sequences, 8, 50),
    "cnn": Workload(lambda: ConvNet(28, hidden=256), fashion_images, 64, 25, whole_batches=True, channels_last=True),
    "resnet50": Workload(resnet50, photographs, 128, 40, channels_last=True, bf16=True, workers=8),
    "gpt2": Workload(lambda: Transformer(50_304, 1024, 12, 12, 768), texts, 8, 40, bf16=True, workers=2),
}
