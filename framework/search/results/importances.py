"""Which parameters decide a study's scores, as far as its trials can tell.

The scores are fitted by least squares, one effect at a time. An effect is a curve over one parameter, or over a
pair. The strongest is taken if it passes two permutation tests:

- It beats the strongest of *all* effects on shuffled scores. That allows for how many were tried.
- It still adds to what its strongest rival explains. Bayesian search narrows every parameter at once, so that an
  unused one also goes along with the score.

Ranks in place of scores would miss more. Bayesian search spends most trials near the best, where their order is noise.
tools/simulate_importances.py measures how often the result is right.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.identity import FOLD
from framework.report.ranking import Standing
from framework.search.algorithms.planning import Trial, identity
from framework.search.results.table import Results

Array = NDArray[np.float64]

FEWEST_SETTINGS = 6  # of five, even a perfect order comes up by chance too often
_CHANCE = 0.04  # how often shuffled scores may pass a test, at most
_CHANCE_LATER = 0.01  # after the first effect, because each further one is a new chance to be wrong
_DEGREES = (1, 2, 4, 8)  # of the polynomials
_MOST_CLIFFS = 19  # places at which a jump is tried
_MOST_LEVELS = 12  # numbers that may each have a mean of their own
_MOST_PRODUCTS = 40  # columns of a pair's interaction
_SMALLEST_SHARE = 0.005
_ROUNDING = 1e-8


@dataclass(frozen=True)
class Settings:
    """The settings of a study that have ended. Each counts once, however many seeds and folds it has."""

    parameters: dict[str, list[Any]]  # those that vary, with a value for each setting
    costs: list[float]  # of those that have finished. Lower is better.
    unfinished: list[bool]  # for each of the others: whether it was pruned, or else has failed

    @classmethod
    def of(cls, results: Results) -> "Settings":
        assert results.metric is not None
        keys = [key for key in results.keys if not (results.repeats and key in ("seed", FOLD))]
        ended: dict[str, Standing[Trial]] = {}
        for standing in results.standings:  # a setting's finished trials come before its others
            trial = standing.members[0]
            lacks_folds = trial.state == "finished" and trial.score is not None and not standing.can_win
            if trial.state != "running" and not lacks_folds:
                ended.setdefault(identity({key: trial.values.get(key) for key in keys}), standing)
        columns = {key: [one.members[0].values.get(key) for one in ended.values()] for key in keys}
        varying = {key: values for key, values in columns.items() if len(set(map(repr, values))) > 1}
        costs = [results.metric.cost(one.score) for one in ended.values() if one.can_win]  # these stand first
        # A rate at which every trial diverges matters, so failures count.
        return cls(varying, costs, [one.members[0].state == "pruned" for one in ended.values() if not one.can_win])

    def __len__(self) -> int:
        return len(self.costs) + len(self.unfinished)

    def on_one_scale(self, worst: float) -> Array:
        """The costs from 0 to 1, where none counts as higher than `worst`. Pruned and failed settings lie beyond."""
        best = min(self.costs, default=0)
        scaled = [(min(cost, worst) - best) / (worst - best or 1) for cost in self.costs]
        return np.array([*scaled, *(1.25 if is_pruned else 1.5 for is_pruned in self.unfinished)])


@dataclass(frozen=True)
class Importances:
    """What the trials tell about the parameters."""

    shares: dict[str, float]  # of the variance of the scores, largest first. Only those that stand out from chance.
    confounded: Sequence[str] = ()  # one of these matters too, but they changed together


@dataclass(frozen=True, eq=False)
class _Effect:
    """One way in which the costs may depend on a parameter, or on two."""

    keys: tuple[str, ...]
    columns: Array  # a row for each setting


def importances(settings: Settings) -> Importances:
    if len(settings.parameters) < 2 or len(settings) < FEWEST_SETTINGS:
        return Importances({})
    effects = [effect for effect in _effects(settings.parameters) if effect.columns.shape[1] <= len(settings) - 3]
    chance = min(max(0.6 / len(settings), _CHANCE_LATER), _CHANCE)  # a larger study can afford to be stricter
    lower, upper, worst = np.quantile(settings.costs or [0.0], [0.25, 0.75, 1])
    whisker = upper + 1.5 * (upper - lower)  # of a box plot
    if not upper < whisker < worst:
        return _explain(settings.on_one_scale(worst), effects, chance)
    # A huge loss that came by accident hides all else, unless it is clipped. But a parameter may be its cause.
    clipped = _explain(settings.on_one_scale(whisker), effects, chance)
    whole = _explain(settings.on_one_scale(worst), effects, _CHANCE_LATER)
    return max(clipped, whole, key=lambda found: sum(found.shares.values()))


def _explain(costs: Array, effects: Sequence[_Effect], chance: float) -> Importances:
    fit, shares = _Fit(costs, np.ones((len(costs), 1))), defaultdict[str, float](float)
    total, confounded = fit.variance, list[str]()
    while effects and fit.variance > max(_SMALLEST_SHARE * total, _ROUNDING):
        effect, confounded = _next_effect(fit, effects, _CHANCE_LATER if shares else chance)
        if effect is None or fit.variance - fit.adding(effect).variance < _SMALLEST_SHARE * total:
            break
        for key, gain in _gains(fit, effect, effects).items():
            shares[key] += gain / total
        fit = fit.adding(effect)
    largest_first = sorted(shares.items(), key=lambda pair: -pair[1])
    return Importances({key: share for key, share in largest_first if share >= _SMALLEST_SHARE}, confounded)


def _next_effect(fit: "_Fit", effects: Sequence[_Effect], chance: float) -> tuple[_Effect | None, list[str]]:
    """Or none, with the parameters that cannot be told apart if that is why."""
    # There are more pairs than parameters, so a pair needs more evidence.
    handicap = math.log(len({key for effect in effects for key in effect.keys}))
    evidence = fit.evidence(effects) - np.array([[handicap * (len(effect.keys) - 1)] for effect in effects])
    by_chance = np.quantile(evidence[:, 1:].max(axis=0), 1 - chance) + _ROUNDING
    strongest_first = [effects[n] for n in np.argsort(-evidence[:, 0], kind="stable")]
    tried = set[tuple[str, ...]]()
    for effect in strongest_first[: np.count_nonzero(evidence[:, 0] > by_chance)]:
        if effect.keys in tried:
            continue
        tried.add(effect.keys)
        alike = [other for other in effects if other.keys == effect.keys]  # it was the pick of these
        rivals = (next((other for other in strongest_first if key not in other.keys), None) for key in effect.keys)
        as_good = next((rival for rival in rivals if rival and not fit.adding(rival).is_improved_by(alike)), None)
        if as_good is None:
            return effect, []
        if len(effect.keys) == 1:  # a pair may have failed only because one of the two is idle
            return None, [*effect.keys, *as_good.keys]
    return None, []


def _gains(fit: "_Fit", effect: _Effect, effects: Sequence[_Effect]) -> dict[str, float]:
    """Of a pair, each gets what it explains alone, and half of the rest."""
    gain = fit.variance - fit.adding(effect).variance
    if len(effect.keys) == 1:
        return {effect.keys[0]: gain}
    first, second = (min(fit.adding(e).variance for e in effects if e.keys == (key,)) for key in effect.keys)
    lead = min(max(second - first, -gain), gain)
    return dict(zip(effect.keys, [(gain + lead) / 2, (gain - lead) / 2], strict=True))


class _Fit:
    """The least-squares fit of the costs to some columns."""

    def __init__(self, costs: Array, columns: Array) -> None:
        self._costs, self._basis = costs, _orthonormal(columns)
        self._residuals, self._freedom = self._unexplained(costs), len(costs) - self._basis.shape[1]
        # By degree of freedom, so that columns which explain nothing lower it by nothing, on average.
        self.variance = float(self._residuals @ self._residuals) / self._freedom if self._freedom else math.inf

    def _unexplained(self, columns: Array) -> Array:
        return columns - self._basis @ (self._basis.T @ columns)

    def adding(self, effect: _Effect) -> "_Fit":
        return _Fit(self._costs, np.hstack([self._basis, effect.columns]))

    def is_improved_by(self, effects: Sequence[_Effect]) -> bool:
        evidence = self.evidence(effects).max(axis=0)
        return bool(evidence[0] > np.quantile(evidence[1:], 1 - _CHANCE) + _ROUNDING)

    def evidence(self, effects: Sequence[_Effect]) -> Array:
        """A row for each effect. Its first entry is for the residuals, and the others are for shuffles of them."""
        shuffles = min(max(200_000 // len(self._costs), 500), 2000)
        # Seeded, so that the same trials always give the same chart.
        shuffled = np.random.default_rng(0).permuted(np.tile(self._residuals, (shuffles, 1)), axis=1)
        targets = self._unexplained(np.vstack([self._residuals, shuffled]).T)
        targets /= np.maximum(np.linalg.norm(targets, axis=0), math.sqrt(_ROUNDING))
        bases = (_orthonormal(self._unexplained(effect.columns)) for effect in effects)
        return np.array([_surprise(((b.T @ targets) ** 2).sum(axis=0), b.shape[1], self._freedom) for b in bases])


def _surprise(explained: Array, columns: int, freedom: int) -> Array:
    """About minus the logarithm of an F-test's p-value, which makes effects with few and many columns comparable.

    It is Chernoff's bound on the tail of Bartlett's chi-squared statistic. Only the shuffles say what is significant.
    """
    if not 0 < columns <= freedom - 2:
        return np.zeros_like(explained)
    statistic = -(freedom - columns / 2 - 1) * np.log(np.maximum(1 - explained, _ROUNDING))
    ratio = np.maximum(statistic / columns, 1)
    return np.asarray(columns / 2 * (ratio - 1 - np.log(ratio)))


def _orthonormal(columns: Array) -> Array:
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(vectors[:, sizes > _ROUNDING])


def _effects(parameters: Mapping[str, Sequence[Any]]) -> Iterator[_Effect]:
    columns = {key: _Columns(values) for key, values in parameters.items()}
    for key, one in columns.items():
        yield from (_Effect((key,), shape) for shape in one.shapes())
    for (first_key, first), (second_key, second) in itertools.combinations(columns.items(), 2):
        if first.curve(1).shape[1] * second.curve(1).shape[1] > _MOST_PRODUCTS:
            continue
        products = np.einsum("ni,nj->nij", first.curve(1), second.curve(1)).reshape(len(first.places), -1)
        for degree in (1, 2):
            yield _Effect((first_key, second_key), np.hstack([first.curve(degree), second.curve(degree), products]))


class _Columns:
    """A parameter's values, to fit to."""

    def __init__(self, values: Sequence[Any]) -> None:
        is_number = np.array([type(value) in (int, float) and math.isfinite(value) for value in values])
        self.places = np.zeros(len(values))
        self.places[is_number] = _places(np.array(list(itertools.compress(values, is_number)), dtype=float))
        self._levels = np.unique(self.places[is_number])
        names = np.where(is_number, "", list(map(repr, values)))
        self._names = (names[:, None] == np.unique(names)[1:]).astype(float)  # the first is what the others differ from

    def curve(self, degree: int) -> Array:
        """A polynomial through the numbers, and a mean for each other value."""
        degree = min(degree, max(len(self._levels) - 1, 0))
        return np.hstack([np.polynomial.legendre.legvander(self.places, degree)[:, 1:], self._names])

    def shapes(self) -> Iterator[Array]:
        most = max(len(self._levels) - 1, 1)
        degrees = {min(degree, most) for degree in _DEGREES} | ({most} if most < _MOST_LEVELS else set())
        yield from map(self.curve, sorted(degrees))
        if most > 1:
            for level in self._levels[: -1 : math.ceil(most / _MOST_CLIFFS)]:
                yield np.column_stack([self.places > level, self._names])


def _places(numbers: Array) -> Array:
    """From -1 to 1. A few listed values are spread evenly. Others get a log scale, if that spreads them more evenly."""
    levels, order = np.unique(numbers, return_inverse=True)
    if len(levels) < 2:
        return np.zeros_like(numbers)
    scales = [numbers, np.log(numbers)] if levels[0] > 0 else [numbers]
    spread = order if len(levels) <= _MOST_LEVELS else max(scales, key=lambda scale: np.corrcoef(scale, order)[0, 1])
    return np.asarray(2 * (spread - spread.min()) / np.ptp(spread) - 1)
