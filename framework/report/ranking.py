"""Who is best. Studies, populations, the tables and the report all ask here, so that they name the same winner."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Standing(Generic[T]):
    """A place in a ranking. It has several members if they are the same settings with different seeds."""

    members: list[T]  # best first
    score: float | None  # their mean
    can_win: bool


def cost(score: float | None, maximize: bool) -> float:
    """Lower is better, and a score that is missing or not finite is the worst."""
    if score is None or not math.isfinite(score):
        return math.inf
    return -score if maximize else score


def rank(
    items: Iterable[T],
    score_of: Callable[[T], float | None],
    maximize: bool,
    is_final: Callable[[T], bool] = lambda item: True,
    settings_of: Callable[[T], Hashable] | None = None,
) -> list[Standing[T]]:
    """Best first: final scores, then those that are not final, then the items with none. A tie keeps the earlier one.

    Final scores with equal settings are averaged, and a mean of fewer seeds never beats one of more.
    """

    def cost_of(item: T) -> float:
        return cost(score_of(item), maximize)

    groups, others = defaultdict[Hashable, list[T]](list), list[Standing[T]]()
    for number, item in enumerate(items):
        if is_final(item) and cost_of(item) < math.inf:
            groups[settings_of(item) if settings_of else number].append(item)
        else:
            others.append(Standing([item], score_of(item), can_win=False))
    final = [
        Standing(sorted(same, key=cost_of), fmean(score_of(item) or 0 for item in same), True)
        for same in groups.values()
    ]
    return sorted(final + others, key=lambda one: (not one.can_win, -len(one.members), cost(one.score, maximize)))


def in_order(standings: Iterable[Standing[T]]) -> list[T]:
    return [member for standing in standings for member in standing.members]
