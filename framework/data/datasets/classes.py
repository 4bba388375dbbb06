"""Making sure that a class has the same number in every dataset of a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from framework.config.plain import to_plain
from framework.errors import UsageError


def shared_classes(datasets: Mapping[str, Any]) -> list[Any] | None:
    """The `classes` of the datasets that have any. A folder that lacks one class would shift the labels after it."""
    lists = [(name, list(part.classes)) for name, dataset in datasets.items() for part in _with_classes(dataset)]
    for name, classes in lists:
        first, expected = lists[0]
        if classes != expected:
            odd = sorted(set(classes) ^ set(expected), key=str) or "their order"
            where = f"the parts of {name}" if name == first else f"{name} and {first}"
            raise UsageError(f'The classes of {where} differ in {odd}. Give every dataset the same "classes" list.')
    return lists[0][1] if lists else None


def class_names(dataset: Any) -> list[Any] | None:
    """Its `classes`, if they are plain values on which all its parts agree."""
    lists = [to_plain(part.classes) for part in _with_classes(dataset)]
    is_plain = lists and all(isinstance(name, str | int | float) for name in lists[0])
    return lists[0] if is_plain and all(names == lists[0] for names in lists) else None


def numbered_otherwise(one: Any, other: Any) -> list[Any]:
    """The classes that both datasets have, under different numbers. With a `target_transform`, nothing can be said."""
    if any(getattr(part, "target_transform", None) for dataset in (one, other) for part in _with_classes(dataset)):
        return []
    numbers = {name: number for number, name in enumerate(class_names(one) or [])}
    return [name for number, name in enumerate(class_names(other) or []) if numbers.get(name, number) != number]


def has_inferred_classes(dataset: Any) -> bool:
    """Whether its text labels are numbered by which of them are in its own file."""
    return any(getattr(part, "classes_are_inferred", False) for part in _with_classes(dataset))


def sorted_labels(dataset: Any) -> list[Any]:
    """Its classes, if sorting their names has numbered them. Such numbers are no quantity."""
    for part in _with_classes(dataset):
        is_sorted = getattr(part, "classes_are_inferred", False) or getattr(part, "classes_are_folders", False)
        if is_sorted and not all(name.isdecimal() and int(name) == n for n, name in enumerate(map(str, part.classes))):
            return list(part.classes)
    return []


def _with_classes(dataset: Any) -> Iterator[Any]:
    if isinstance(getattr(dataset, "classes", None), list | tuple):
        yield dataset
    elif isinstance(parts := getattr(dataset, "datasets", None), list):
        for part in parts:
            yield from _with_classes(part)
    elif hasattr(dataset, "dataset"):
        yield from _with_classes(dataset.dataset)
