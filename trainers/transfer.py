"""A classifier for square pictures of any size from 12 pixels, on a body that a `ConvNet` has pretrained."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from trainers.convnet import convolutions


class TransferNet(nn.Module):
    """The head sees a grid of 3 by 3 averages of the body's features, whatever the size of the pictures."""

    def __init__(self, channels: int = 1, widths: Sequence[int] = (32, 64), classes: int = 10) -> None:
        super().__init__()
        self.body = nn.Sequential(*convolutions(channels, widths))
        self.head = nn.Linear(widths[-1] * 3 * 3, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.body(images)
        side = features.shape[-1]  # on a GPU, adaptive pooling has no deterministic backward pass
        grid = functional.avg_pool2d(features, kernel_size=side - 2 * (side // 3), stride=side // 3)
        return self.head(grid.flatten(1))  # type: ignore[no-any-return]


def resize(image: torch.Tensor, size: int) -> torch.Tensor:
    return functional.interpolate(image[None], size, mode="area")[0]
