"""Making sure that a class has the same number in every dataset of a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from framework.errors import UsageError


def shared_classes(datasets: Mapping[str, Any]) -> list[Any] | None:
    """The `classes` of the datasets that have any. A folder that lacks one class would shift the labels after it."""
    lists = [(name, classes) for name, dataset in datasets.items() for classes in _class_lists(dataset)]
    for name, classes in lists:
        first, expected = lists[0]
        if classes != expected:
            odd = sorted(set(classes) ^ set(expected), key=str) or "their order"
            where = f"the parts of {name}" if name == first else f"{name} and {first}"
            raise UsageError(f'The classes of {where} differ in {odd}. Give every dataset the same "classes" list.')
    return lists[0][1] if lists else None


def _class_lists(dataset: Any) -> Iterator[list[Any]]:
    if isinstance(classes := getattr(dataset, "classes", None), list | tuple):
        yield list(classes)
    elif isinstance(parts := getattr(dataset, "datasets", None), list):
        for part in parts:
            yield from _class_lists(part)
    elif hasattr(dataset, "dataset"):
        yield from _class_lists(dataset.dataset)
