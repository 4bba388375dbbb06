"""Writing tensors as a picture."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import functional

from framework.errors import import_extra

_SMALLEST_SIDE = 48
_MARGIN = 4


def save_grid(images: Sequence[torch.Tensor] | torch.Tensor, columns: int, path: Path) -> None:
    """Equally sized images in [0, 1], channels first. Tiny ones are enlarged, and odd channel counts show the first."""
    pil = import_extra("PIL.Image", "pillow", "Saving pictures")
    tiles = torch.stack([image if len(image) == 3 else image[:1].expand(3, -1, -1) for image in images]).float().cpu()
    zoom = math.ceil(_SMALLEST_SIDE / min(tiles.shape[-2:]))
    tiles = functional.pad(functional.interpolate(tiles, scale_factor=zoom), [_MARGIN] * 4, value=0.25)
    tiles = torch.cat([tiles, tiles.new_zeros(-len(tiles) % columns, *tiles.shape[1:])])
    grid = torch.cat([torch.cat(list(row), dim=2) for row in tiles.split(columns)], dim=1)
    pil.fromarray(grid.nan_to_num().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).numpy()).save(path)
