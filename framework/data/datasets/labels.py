"""Stored labels as class numbers."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from framework.errors import UsageError, abridge, suggest

logger = logging.getLogger(__name__)


class Labels(NamedTuple):
    rows: Any
    classes: list[Any] | None = None
    are_inferred: bool = False  # the classes are those that happen to be in this file


def read_labels(rows: Any, classes: Sequence[Any] | None, where: object) -> Labels:
    """Text is numbered in sorted order. With `classes`, any label has its place in that list."""
    is_text = rows.dtype.kind in "OSU"
    if classes is None and not is_text:
        return Labels(rows)
    if classes is not None and (
        not isinstance(classes, list | tuple) or max(Counter(classes).values(), default=0) != 1
    ):
        raise UsageError(f'"classes" should be a list with each label once, not {classes!r}.')
    stored = np.asarray(rows[:])
    stored = stored[:, 0] if stored.shape[1:] == (1,) else stored
    if classes is not None and not is_text and stored.shape[1:] == (len(classes),):
        return Labels(_from_one_hot(stored, where), list(classes))
    if stored.ndim != 1:
        raise UsageError(f"{where} has labels in shape {stored.shape}. Store one label a sample.")
    labels = _as_text(stored, where) if is_text else stored.tolist()
    if classes is not None:
        known = [str(name) for name in classes] if is_text else classes
        return Labels(_places(labels, known, where), list(classes))
    for kind in (int, float):  # numbers that were saved as text
        with suppress(ValueError):
            return Labels(np.array([kind(label) for label in labels]))
    found = sorted(set(labels))
    logger.info("The labels of %s are numbered from 0: %s", where, abridge(found, 12))
    return Labels(_places(labels, found, where), found, are_inferred=True)


def _as_text(stored: npt.NDArray[Any], where: object) -> list[str]:
    try:
        labels = [(item.decode("utf-8-sig") if isinstance(item, bytes) else item).strip() for item in stored.tolist()]
    except UnicodeDecodeError as error:
        raise UsageError(f"{where} has the label {error.object!r}, which is not UTF-8. Store it as that.") from None
    if "" in labels:
        raise UsageError(f"Sample {labels.index('')} of {where} has an empty label. Give it one, or take it out.")
    return labels


def _places(labels: list[Any], classes: Sequence[Any], where: object) -> npt.NDArray[np.int64]:
    places = {name: place for place, name in enumerate(classes)}
    for index, label in enumerate(labels):
        if label not in places:
            raise UsageError(
                f'Sample {index} of {where} has the label {label!r}, which is not among the "classes". '
                f"{suggest(label, map(str, classes))}"
            )
    return np.array([places[label] for label in labels], np.int64)


def _from_one_hot(stored: npt.NDArray[Any], where: object) -> npt.NDArray[Any]:
    odd = ((stored != 0).sum(1) != 1) | (stored.max(1) != 1)
    if odd.any():
        raise UsageError(
            f'Sample {odd.argmax()} of {where} is not one-hot. For soft or multiple labels, leave out "classes".'
        )
    return stored.argmax(1)  # type: ignore[no-any-return]
