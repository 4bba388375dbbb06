"""Stored labels as class numbers."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from framework.data.datasets.label_checks import Describe, check_are_classes, check_stay_apart
from framework.data.datasets.text_numbers import is_plain_number
from framework.errors import UsageError, abridge, suggest

logger = logging.getLogger(__name__)


class Labels(NamedTuple):
    rows: Any
    classes: list[Any] | None = None
    are_inferred: bool = False  # the classes are those that happen to be in this file


def read_labels(rows: Any, classes: Sequence[Any] | None, where: object, describe: Describe | None = None) -> Labels:
    """Text is numbered in sorted order. With `classes`, any label has its place in that list.

    `describe` says where the sample with some index is, for the start of a message.
    """
    describe = describe or (lambda index: f"Sample {index} of {where}")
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
    labels = _as_text(stored, where, describe) if is_text else stored.tolist()
    are_numbers_as_text = is_text and all(map(is_plain_number, set(labels)))
    if classes is not None:
        if are_numbers_as_text and all(type(name) in (int, float) for name in classes):
            labels, is_text = _as_numbers(labels), False
        known = [str(name) for name in classes] if is_text else classes
        return Labels(_places(labels, known, describe), list(classes))
    if are_numbers_as_text:
        check_stay_apart(labels, describe)
        return Labels(np.array(_as_numbers(labels)))
    check_are_classes(labels, describe)
    found = sorted(set(labels))
    logger.info("The labels of %s are numbered from 0: %s", where, abridge(found, 12))
    return Labels(_places(labels, found, describe), found, are_inferred=True)


def _as_text(stored: npt.NDArray[Any], where: object, describe: Describe) -> list[str]:
    try:
        labels = [(item.decode("utf-8-sig") if isinstance(item, bytes) else item).strip() for item in stored.tolist()]
    except UnicodeDecodeError as error:
        raise UsageError(f"{where} has the label {error.object!r}, which is not UTF-8. Store it as that.") from None
    if "" in labels:
        raise UsageError(f"{describe(labels.index(''))} has an empty label. Give it one, or take it out.")
    # An accent may be part of its letter or follow it. Where both forms occur, they are one label.
    composed = {label: unicodedata.normalize("NFC", label) for label in set(labels)}
    return [composed[label] if composed[label] in composed else label for label in labels]


def _as_numbers(labels: list[str]) -> list[Any]:
    with suppress(ValueError):
        return [int(label) for label in labels]
    return [float(label) for label in labels]


def _places(labels: list[Any], classes: Sequence[Any], describe: Describe) -> npt.NDArray[np.int64]:
    places = {name: place for place, name in enumerate(classes)}
    for index, label in enumerate(labels):
        if label not in places:
            raise UsageError(
                f'{describe(index)} has the label {label!r}, which is not among the "classes". '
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
