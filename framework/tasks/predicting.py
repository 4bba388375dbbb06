"""What the tasks' `predict_step`s share."""

from collections.abc import Sequence
from typing import Any

import torch

from framework.data.datasets.origins import file_of
from framework.trainer import Trainer

_MOST_LISTED = 100  # classes. Of more, a row has the likeliest.
_LIKELIEST = 10


def inputs_of(batch: Any) -> Any:
    """A sample to predict may come with its target or without."""
    return batch[0] if isinstance(batch, list | tuple) else batch


def files_of_batch(trainer: Trainer) -> dict[str, list[str | None]]:
    files = [file_of(trainer.predicted_dataset(), index) for index in trainer.batch_indices or ()]
    return {"file": files} if any(files) else {}


def class_predictions(
    probabilities: torch.Tensor, classes: Sequence[Any] | None, multi_label: bool = False
) -> dict[str, list[Any]]:
    """Each sample's class, or with `multi_label` its list of them, and the probabilities by class."""
    values, count = probabilities.float().cpu().numpy(), probabilities.shape[1]
    names = classes if classes is not None and len(classes) == count else range(count)
    listed = [range(count) if count <= _MOST_LISTED else (-row).argsort(kind="stable")[:_LIKELIEST] for row in values]
    by_class = [{names[n]: row[n] for n in numbers} for row, numbers in zip(values, listed, strict=True)]
    if multi_label:
        return {"classes": [[names[n] for n in (row > 0.5).nonzero()[0]] for row in values], "probabilities": by_class}
    return {"class": [names[n] for n in values.argmax(1)], "probabilities": by_class}
