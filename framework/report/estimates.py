"""Means over seeds and folds, and how far a difference between two methods can be trusted."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, stdev, variance
from typing import Any

Scores = dict[tuple[Any, int | None], float]  # by seed and fold
CONFIDENCE = 0.95
_PANELS = 64  # of Simpson's rule


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float | None  # half the width of its confidence interval
    pairs: int


def mean(scores: Scores) -> float:
    """Each fold weighs the same, so a hard fold that lacks a seed does not raise it."""
    return fmean(_fold_means(scores).values())


def deviation(scores: Scores) -> float | None:
    return stdev(scores.values()) if len(scores) > 1 else None


def paired_difference(scores: Scores, baseline: Scores, folds: int | None) -> Difference | None:
    """Over the seeds and folds that both have. `folds` is the number of parts that the data was cut into."""
    gains = {cell: score - baseline[cell] for cell, score in scores.items() if cell in baseline}
    if not gains:
        return None
    by_fold = _fold_means(gains)
    by_seed = defaultdict(list)
    for (seed, fold), gain in gains.items():
        by_seed[seed].append(gain - by_fold[fold])
    terms = []  # each is a variance of the mean, and its degrees of freedom
    if folds and (count := len(by_fold)) > 1:
        # Nadeau and Bengio (2003): folds share training samples, so they vary less than new datasets would.
        terms.append(((1 / count + 1 / (folds - 1)) * variance(by_fold.values()), count - 1))
    if (count := len(by_seed)) > 1 and (terms or not folds):
        # A lucky seed may be so in every fold, which the spread of the folds cannot show.
        terms.append((variance(map(fmean, by_seed.values())) / count, count - 1))
    return Difference(mean(gains), _margin(terms) if terms else None, len(gains))


def _fold_means(scores: Scores) -> dict[int | None, float]:
    by_fold = defaultdict(list)
    for (_, fold), score in scores.items():
        by_fold[fold].append(score)
    return {fold: fmean(values) for fold, values in by_fold.items()}


def _margin(terms: list[tuple[float, int]]) -> float:
    """With the degrees of freedom of Welch and Satterthwaite."""
    if not (total := sum(part for part, _ in terms)):
        return 0.0
    return student_t(1 / sum((part / total) ** 2 / freedom for part, freedom in terms)) * math.sqrt(total)


@lru_cache
def student_t(freedom: float) -> float:
    """The t beyond which, on both sides, lies what `CONFIDENCE` leaves. `freedom` is at least 1.

    With t = sqrt(freedom) tan(angle), the density is a power of cos(angle). Newton's method inverts its integral.
    """
    scale = 2 * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)

    def density(angle: float) -> float:
        return scale * math.pow(math.cos(angle), freedom - 1)

    angle, area = 0.0, 0.0
    while CONFIDENCE - area > 1e-12:  # the integral is concave, so no step goes too far
        width = (CONFIDENCE - area) / density(angle) / _PANELS
        for _ in range(_PANELS):
            area += width / 6 * (density(angle) + 4 * density(angle + width / 2) + density(angle + width))
            angle += width
    return math.sqrt(freedom) * math.tan(angle)
