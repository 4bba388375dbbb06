"""Exact averages of what batches report, however the batches are spread over the ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from framework.distributed.context import ProcessContext
from framework.errors import UsageError

Sums = dict[tuple[str, str], list[tuple[float, float]]]  # by name and part: each batch's sum and count


class MetricAverager:
    """Keeps each batch's sum and count on its device, until `averages` is asked for."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[str, str], list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def add(self, name: str, value: Any, batch_size: int) -> None:
        """`value` is one value per sample, a `(sum, count)` pair, the batch's mean, or a dict of those to add up."""
        for part, item in value.items() if isinstance(value, Mapping) else [("", value)]:
            if isinstance(item, tuple) and len(item) == 2:
                total, count = (_as_tensor(name, side).sum() for side in item)
            elif (values := _as_tensor(name, item)).ndim == 0:
                total, count = values * batch_size, _as_tensor(name, batch_size)
            else:
                total, count = values.sum(), _as_tensor(name, values.numel())
            self._pairs[name, part].append((total, count))

    def on_host(self) -> Sums:
        return {key: [(float(total), float(count)) for total, count in pairs] for key, pairs in self._pairs.items()}

    def averages(self, context: ProcessContext) -> dict[str, float]:
        """A collective."""
        return averages_of(context.gather_shares(self.on_host()))  # waits for every rank's last batch


def averages_of(by_rank: Iterable[Sums]) -> dict[str, float]:
    """A value that counted nothing is NaN."""
    merged: Sums = defaultdict(list)
    for sums in by_rank:
        for key, pairs in sums.items():
            merged[key] += pairs
    means: dict[str, list[float]] = defaultdict(list)
    for (name, _), pairs in merged.items():
        total, count = map(exact_sum, zip(*pairs, strict=True))
        means[name] += [total / count] if count else []
    return {name: exact_sum(parts) if parts else math.nan for name, parts in means.items()}


def averages_of_logged(logged: Mapping[str, Any]) -> dict[str, float]:
    """For what this rank has logged outside any batch."""
    averager = MetricAverager()
    for name, value in logged.items():
        averager.add(name, value, 1)
    return averages_of([averager.on_host()])


def exact_sum(values: Iterable[float]) -> float:
    """Rounded once, so the order makes no difference."""
    try:
        return math.fsum(values)
    except (ValueError, OverflowError):  # infinities of both signs
        return math.nan


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64).detach()
    except (TypeError, ValueError):
        raise UsageError(
            f"The value reported as {name!r} is a {type(value).__name__} that holds something other than numbers. "
            "Give one number per sample, a (sum, count) pair, or the batch's mean."
        ) from None
