"""Means over seeds and folds, and how far a difference between two methods can be trusted."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev, variance
from typing import Any

from framework.errors import import_extra

Scores = dict[tuple[Any, int | None], float]  # by seed and fold
CONFIDENCE = 0.95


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
    freedom = 1 / sum((part / total) ** 2 / own for part, own in terms)
    student_t = import_extra("scipy.special", "scipy", "--baseline").stdtrit(freedom, (1 + CONFIDENCE) / 2)
    return float(student_t) * math.sqrt(total)
