"""A small U-Net (Ronneberger et al., 2015)."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional


def _block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Takes images of any size. A clip is segmented frame by frame."""

    def __init__(self, channels: int, classes: int, widths: Sequence[int] = (8, 16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, [channels, *widths], widths))
        self.up = nn.ModuleList(_block(widths[n] + widths[n + 1], widths[n]) for n in reversed(range(len(widths) - 1)))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim == 5:
            frames = self.forward(images.transpose(1, 2).flatten(0, 1))
            return frames.view(len(images), -1, *frames.shape[1:]).transpose(1, 2)
        skips: list[torch.Tensor] = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else images))
        features = skips.pop()
        for block, skip in zip(self.up, reversed(skips), strict=True):
            features = block(torch.cat([skip, functional.interpolate(features, skip.shape[-2:])], dim=1))
        return self.head(features)  # type: ignore[no-any-return]
