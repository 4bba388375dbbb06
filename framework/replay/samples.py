"""The samples of a step, each with the loss that it has alone, and with what can be shown of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from framework.data.datasets.origins import file_of, tokenizer_of
from framework.data.loading import Batch
from framework.data.training import TrainLoader
from framework.engine.stepper import Stepper, has_own_step
from framework.errors import UsageError
from framework.nested import leaves
from framework.replay.watching import worst_first
from framework.state.rollback import Rollback
from framework.state.train_flags import in_eval_mode
from framework.torch_compat import is_dropout, is_normalisation
from framework.tracking.pictures import to_png
from framework.trainer import Trainer

_SMALLEST_PICTURE = 8  # pixels a side


@dataclass
class Sample:
    number: int  # its dataset index, or for a stream its position
    loss: float
    data: Any  # as a batch of one

    def picture(self) -> bytes | None:
        for leaf in leaves(self.data):
            if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.dtype == torch.uint8):
                image = leaf[0] if leaf.ndim == 4 else leaf
                if image.ndim == 3 and sorted(image.shape)[1] >= _SMALLEST_PICTURE and min(image.shape) <= 4:
                    with suppress(UsageError):  # it has other channels, or Pillow is not there
                        return to_png(image)
        return None


def rank_samples(
    trainer: Trainer, batches: Sequence[Batch], loader: TrainLoader, stepper: Stepper, rollback: Rollback
) -> list[Sample]:
    """Worst first. Normalisation layers are in eval mode, and so is dropout, whose noise would blur the order."""
    samples, position = [], 0 if trainer.settings.train.overfit_batch else trainer.num_samples
    with rollback.no_side_effects(), ExitStack() as modes:
        for module in trainer.model.modules():
            if is_normalisation(module) or is_dropout(module):
                modes.enter_context(in_eval_mode(module))
        for number, alone in _each_alone(batches, loader, position):
            with rollback.no_side_effects() if has_own_step(trainer) else nullcontext():
                # What a step of the user's gathers has only this one, so that is its place there.
                loss = stepper.first_loss([alone._replace(number=0) if has_own_step(trainer) else alone])
            samples.append(Sample(number, math.nan if loss is None else loss, alone.data))
    return sorted(samples, key=lambda sample: worst_first(sample.loss))


def _each_alone(batches: Sequence[Batch], loader: TrainLoader, position: int) -> Iterator[tuple[int, Batch]]:
    for batch in batches:
        for place in range(batch.size):
            alone = loader.sample_alone(batch, position, place)
            number = position + place if batch.indices is None else int(batch.indices[place])
            yield number, alone or Batch(batch.number, 1, _row_of(batch.data, place, batch.size))
        position += batch.size


def _row_of(data: Any, place: int, size: int) -> Any:
    """A stream's sample cannot be read again, so it is cut out of its batch."""
    if isinstance(data, Mapping):
        return {key: _row_of(value, place, size) for key, value in data.items()}
    if isinstance(data, list | tuple) and (
        len(data) != size or all(getattr(v, "shape", ())[:1] == (size,) for v in data)
    ):
        parts = [_row_of(value, place, size) for value in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    is_by_sample = isinstance(data, list | tuple) or getattr(data, "shape", ())[:1] == (size,)
    return data[place : place + 1] if is_by_sample else data


def describe(trainer: Trainer, loader: TrainLoader, sample: Sample) -> str:
    """Its file and its text, as far as those can be had."""
    dataset = trainer.train_data
    is_indexed = loader.indices(0, 1) is not None
    parts = [file_of(dataset, sample.number) if is_indexed else None, _text(trainer, sample)]
    return "  ".join(filter(None, parts))


def _text(trainer: Trainer, sample: Sample) -> str | None:
    found = list(leaves(sample.data))
    ids = [leaf for leaf in found if isinstance(leaf, torch.Tensor) and leaf.ndim == 2 and leaf.dtype == torch.int64]
    with suppress(UsageError):  # a task asks for the model's tokenizer, and that may have none
        tokenizer = ids and (getattr(trainer, "tokenizer", None) or tokenizer_of(trainer.train_data))
        if hasattr(tokenizer, "decode") and ids[0].min() >= 0:
            return repr(tokenizer.decode(ids[0][0].tolist()))
    texts = [leaf for leaf in found if isinstance(leaf, str)]
    return repr(max(texts, key=len)) if texts else None
