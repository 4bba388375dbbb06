"""Mixup and cutmix: each sample of a micro-batch is mixed with the one before it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from framework.config.settings import OpenSection, TrainSettings
from framework.config.validation import parse_section
from framework.errors import UsageError

_Alpha = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_MOST_CHANNELS = 4
_NEEDS_TWO = "Mixup and cutmix mix the samples of one micro-batch with each other"


class ClassificationSettings(OpenSection):
    mixup: _Alpha | None = None
    """Blend pairs of training samples. This is the alpha of the Beta distribution that their shares are drawn from,
    like 0.2 or 0.8. See docs/reference/tasks.md#mixup-and-cutmix."""
    cutmix: _Alpha | None = None
    """Paste a box from one training picture into another. This is the alpha for the box's area, like 1.0."""
    mix_probability: _Probability = 1.0
    """The chance that a micro-batch is mixed."""
    cutmix_share: _Probability = 0.5
    """With both `mixup` and `cutmix`, the share of the mixed micro-batches that get cutmix."""

    @classmethod
    def of(cls, configs: Mapping[str, Any]) -> "ClassificationSettings":
        """A program may keep something of its own under the section's name."""
        is_section = isinstance(configs.get("classification"), Mapping)
        return parse_section(cls, configs, "classification") if is_section else cls()

    @property
    def mixes(self) -> bool:
        return bool((self.mixup or self.cutmix) and self.mix_probability)


class Mixed(NamedTuple):
    inputs: Tensor
    share: float  # of each sample's own input. The rest is its partner's.


def partners(values: Tensor) -> Tensor:
    return values.roll(1, 0)


def mix(inputs: Any, targets: Any, settings: ClassificationSettings) -> Mixed | None:
    """None if this micro-batch is left as it is. NumPy draws: on the host, and the same numbers in every version."""
    _check(inputs, targets, settings)
    if np.random.random() >= settings.mix_probability:
        return None
    cuts = np.random.random() < settings.cutmix_share if settings.mixup and settings.cutmix else bool(settings.cutmix)
    alpha = settings.cutmix if cuts else settings.mixup
    assert alpha is not None
    share = float(np.random.beta(alpha, alpha))
    if not cuts:
        return mixup(inputs, share)
    return cutmix(inputs, share, np.random.randint(inputs.shape[-2]), np.random.randint(inputs.shape[-1]))


def mixup(inputs: Tensor, share: float) -> Mixed:
    blended = inputs * share + partners(inputs) * (1 - share)
    return Mixed(blended.round().to(torch.uint8) if inputs.dtype == torch.uint8 else blended, share)


def cutmix(inputs: Tensor, share: float, row: int, column: int) -> Mixed:
    """The box has its middle at `row` and `column`. What reaches over an edge is lost, and the share is corrected."""
    height, width = inputs.shape[-2:]
    rows, columns = _span(row, height, share), _span(column, width, share)
    pasted = inputs.clone()  # the dataset may own the batch's memory
    pasted[..., rows, columns] = partners(inputs[..., rows, columns])
    return Mixed(pasted, 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width))


def _span(middle: int, length: int, share: float) -> slice:
    half = int(length * math.sqrt(1 - share) / 2)
    return slice(max(middle - half, 0), min(middle + half, length))


def check_batch_sizes(train: TrainSettings) -> None:
    """As far as the config tells. Cuts that follow the number of processes show in the first step."""
    if train.batch_tokens or train.micro_batch_tokens:
        raise UsageError(
            f"{_NEEDS_TWO}, and a budget of tokens may leave a sample alone. Give train.batch_size and "
            "train.micro_batch_size in its place."
        )
    for size in train.batch_sizes:
        micro = train.known_micro_batch_size or size
        if (size % micro or micro) == 1:
            raise UsageError(
                f"{_NEEDS_TWO}, and a batch of {size} in micro-batches of {micro} leaves a sample alone. Change "
                "train.batch_size or train.micro_batch_size."
            )


def _check(inputs: Any, targets: Any, settings: ClassificationSettings) -> None:
    """Before the draws, so that what cannot work fails in the first step."""
    if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)):
        raise UsageError(
            f"Mixup and cutmix need a tensor of inputs and one of targets, and the batch has a {type(inputs).__name__} "
            f"and a {type(targets).__name__}. Take the keys out of `classification`, and mix in your own compute_loss."
        )
    if inputs.shape[:1] != targets.shape[:1]:
        raise UsageError(
            f"{_NEEDS_TWO}, so the first axis must count the samples. The inputs have shape {tuple(inputs.shape)} and "
            f"the targets {tuple(targets.shape)}. Change your collate, or take the keys out of `classification`."
        )
    if len(inputs) < 2:
        raise UsageError(
            f"{_NEEDS_TWO}, and one has a single sample. Set train.micro_batch_size to 2 or more, so that it divides "
            "train.batch_size."
        )
    are_bytes_of_pictures = inputs.dtype == torch.uint8 and inputs.ndim > 2
    if settings.mixup and not (inputs.is_floating_point() or inputs.is_complex() or are_bytes_of_pictures):
        raise UsageError(
            f"classification.mixup cannot blend inputs of {inputs.dtype}. If they are measurements, let the dataset "
            "give floats. If they are token ids or categories, take the key out."
        )
    if settings.cutmix:
        _check_can_cut(inputs, targets)


def _check_can_cut(inputs: Tensor, targets: Tensor) -> None:
    has_channels_last = inputs.ndim > 3 and inputs.shape[-1] <= _MOST_CHANNELS < inputs.shape[1]
    if inputs.ndim < 3 or min(inputs.shape[-2:]) < 3 or has_channels_last:
        raise UsageError(
            "classification.cutmix needs pictures whose last two axes are the height and the width, and an input has "
            f"shape {tuple(inputs.shape[1:])}. Put the channels first, or use classification.mixup alone."
        )
    if sum(side > 1 for side in targets.shape[1:]) > 1:
        raise UsageError(
            "classification.cutmix weighs the targets of whole pictures by area, and a target has shape "
            f"{tuple(targets.shape[1:])}. For a target at each pixel, use classification.mixup alone."
        )
