"""A small convolutional classifier."""

from collections.abc import Sequence

from torch import nn


def convolutions(channels: int, widths: Sequence[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in widths:
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.MaxPool2d(2), nn.ReLU()]
        channels = width
    return layers


class ConvNet(nn.Sequential):
    """A convolution, BatchNorm and pooling for each width, then two linear layers. `size` is the images' side."""

    def __init__(
        self,
        size: int,
        channels: int = 1,
        widths: Sequence[int] = (32, 64),
        hidden: int = 128,
        classes: int = 10,
        dropout: float = 0.25,
    ) -> None:
        layers = convolutions(channels, widths)
        channels, size = (channels, *widths)[-1], size // 2 ** len(widths)
        head = [nn.Linear(channels * size * size, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, classes)]
        super().__init__(*layers, nn.Flatten(), *head)
