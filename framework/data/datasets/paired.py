"""Augmentations that treat an image or clip and its mask alike. The last axes of both are the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.data.datasets.samples import build_steps
from framework.errors import UsageError

Pair = tuple[Tensor, Tensor]


def random_crop(image: Tensor, mask: Tensor, size: int | Sequence[int]) -> Pair:
    """`size` is a side, [height, width], or for clips [frames, height, width]."""
    sides = [size, size] if isinstance(size, int) else list(size)
    if len(sides) > mask.ndim or not all(0 < a <= b for a, b in zip(sides[::-1], mask.shape[::-1], strict=False)):
        raise UsageError(f"random_crop cannot cut {sides} out of a mask of {list(mask.shape)}. Lower its size.")
    for axis, side in enumerate(sides, start=-len(sides)):
        start = int(torch.randint(mask.shape[axis] - side + 1, ()))
        image, mask = image.narrow(axis, start, side), mask.narrow(axis, start, side)
    return image, mask


def random_flip(image: Tensor, mask: Tensor, vertical: bool = False) -> Pair:
    axes = [axis for axis in ((-1, -2) if vertical else (-1,)) if torch.rand(()) < 0.5]
    return image.flip(axes), mask.flip(axes)


def random_rotate90(image: Tensor, mask: Tensor) -> Pair:
    turns = int(torch.randint(4, ()))
    return image.rot90(turns, (-2, -1)), mask.rot90(turns, (-2, -1))


_BUILT_IN: dict[str, Any] = {step.__name__: step for step in (random_crop, random_flip, random_rotate90)}


def build_paired_transform(spec: Any) -> Callable[[Tensor, Tensor], Pair]:
    steps = build_steps(spec, 2, _BUILT_IN)

    def apply(image: Tensor, mask: Tensor) -> Pair:
        for step in steps:
            image, mask = step(image, mask)
        return image, mask

    return apply
