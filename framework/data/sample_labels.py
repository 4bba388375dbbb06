"""A value for each sample of a dataset, such as its patient or its class, by the name of a column or an attribute."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from framework.data.datasets.arrays import ArrayPairs
from framework.data.datasets.hdf5 import other_array
from framework.data.datasets.sampling import Weighted
from framework.data.datasets.table import Table
from framework.errors import UsageError, abridge, suggest

TARGETS = "targets"


def stored_labels(dataset: Any, name: str) -> list[Any] | None:
    """If the dataset has them at hand, so that no sample need be loaded."""
    if isinstance(dataset, Subset):
        inner = stored_labels(dataset.dataset, name)
        return None if inner is None else [inner[index] for index in dataset.indices]
    if isinstance(dataset, Weighted):
        return stored_labels(dataset.dataset, name)
    if isinstance(dataset, ConcatDataset):
        parts = [stored_labels(part, name) for part in dataset.datasets]
        return None if None in parts else [value for part in parts for value in part or ()]
    if isinstance(dataset, Table) and (column := dataset.column(name)) is not None:
        return column
    if name in (getattr(dataset, "column_names", None) or ()):  # as Hugging Face's datasets have them
        return as_list(dataset[name])
    if (own := getattr(dataset, name, None)) is not None and not callable(own):
        return as_list(own)
    if isinstance(dataset, TensorDataset) and name == TARGETS and len(dataset.tensors) > 1:
        return as_list(dataset.tensors[1])
    if isinstance(dataset, ArrayPairs) and (array := other_array(dataset.stored_inputs, name)) is not None:
        return as_list(array)
    return _of_samples(dataset, name) if isinstance(dataset, list | tuple) else None


def labels_of(dataset: Any, spec: Any, where: str) -> list[Any]:
    """`spec` is a name, or a function of the dataset."""
    values = as_list(spec(dataset)) if callable(spec) else stored_labels(dataset, spec)
    if values is None and not callable(spec):
        values = _of_samples(dataset, spec)
    if values is None:
        first = dataset[0]
        names = getattr(dataset, "column_names", None) or (first if isinstance(first, Mapping) else ())
        hint = f" {suggest(spec, names)}" if names else ""
        raise UsageError(
            f"{where}: the training set has no column, attribute or key {spec!r}.{hint}"
            " You can also give a function that gets the dataset, and returns a value for each sample."
        )
    if len(values) != len(dataset):
        raise UsageError(f"{where} has {len(values)} values for the {len(dataset)} samples. Give one for each.")
    return values


def as_list(values: Any) -> list[Any]:
    """Of plain values, from a tensor, an array, a column of pandas, or anything else that can be iterated."""
    items = values.tolist() if hasattr(values, "tolist") else values
    return list(map(_plain, items)) if hasattr(items, "__iter__") and not isinstance(items, str) else [items]


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _of_samples(dataset: Any, name: str) -> list[Any] | None:
    """A key of each sample, or for "targets" the second of a pair."""
    first = dataset[0]
    if isinstance(first, Mapping) and name in first:
        return as_list(dataset[index].get(name) for index in range(len(dataset)))
    if isinstance(first, list | tuple) and len(first) > 1 and name == TARGETS:
        return as_list(dataset[index][1] for index in range(len(dataset)))
    return None


def numbered(values: list[Any], where: str) -> npt.NDArray[np.int64]:
    """Each value's place among the distinct ones, in sorted order."""
    keys = [_key(value, index, where) for index, value in enumerate(values)]
    distinct = set(keys)
    spellings: dict[Any, Any] = {}
    for key in sorted(distinct, key=repr):
        other = spellings.setdefault(str(key).strip().casefold() if isinstance(key, str) else str(key), key)
        if other != key and (
            str(other).strip() == str(key).strip() or len(str(key)) < 8
        ):  # ids in base64 may differ so
            raise UsageError(f"{where} has both {other!r} and {key!r}. If they are one, write them alike.")
    is_mixed = len({isinstance(key, int | float) or type(key) for key in distinct}) > 1
    numbers = {key: number for number, key in enumerate(sorted(distinct, key=repr if is_mixed else None))}
    return np.array([numbers[key] for key in keys], np.int64)


def _key(value: Any, index: int, where: str) -> Any:
    if isinstance(value, list | tuple):  # such as a one-hot row, or a site with a patient's number there
        parts = tuple(_key(part, index, where) for part in value)
        return parts[0] if len(parts) == 1 else parts
    if value is None or str(value).strip() in ("", "nan", "<NA>", "NaT"):
        raise UsageError(f"{where} has no value for sample {index}, but {value!r}. Fill it in, or take the sample out.")
    if isinstance(value, Mapping | set):
        raise UsageError(f"{where} should have a number or a text for each sample, not {abridge([value], 1)[:80]}.")
    return value
