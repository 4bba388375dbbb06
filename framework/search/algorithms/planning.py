"""Which point to try next. A planner is shown all trials so far, whoever started them, and repeats none of them."""

import itertools
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Protocol

from framework.config.identity import FOLD, canonical
from framework.run_folder.json_files import Row
from framework.search.algorithms import bayes
from framework.search.space.distributions import Distribution, draw, generator_for

Method = Literal["grid", "random", "bayes"]
State = Literal["running", "finished", "pruned", "failed"]

_DRAWS = 200  # that all hit tried points, before the rest of a finite space is walked


@dataclass(frozen=True)
class Trial:
    """One run of one point, with its result so far."""

    number: int
    values: Row  # by dotted key
    state: State = "running"
    score: float | None = None
    facts: Row = field(default_factory=dict)  # what else is known of it, once it has ended


class Planner(Protocol):
    """Chooses the point that a study tries next."""

    def next(self, trials: Sequence[Trial]) -> Row | None:
        """The values for a new trial. `trials` only ever grows."""


def identity(values: Mapping[str, Any]) -> str:
    return json.dumps(canonical(values), sort_keys=True)


class Grid:
    """Every combination, with the last key changing fastest."""

    def __init__(self, axes: Mapping[str, Distribution]) -> None:
        self._axes = axes
        sizes = [axis.size for axis in axes.values()]
        self.size = None if None in sizes else math.prod(filter(None, sizes))

    def walk(self, shuffle: random.Random | None = None) -> Iterator[Row]:
        size = self.size or 0
        return map(self._point, range(size) if shuffle is None else _shuffled(size, shuffle))

    def _point(self, number: int) -> Row:
        values = {}
        for key, axis in reversed(list(self._axes.items())):
            number, place = divmod(number, axis.size or 1)
            values[key] = axis.nth(place)
        return dict(reversed(values.items()))


def _shuffled(size: int, generator: random.Random) -> Iterator[int]:
    """Fisher and Yates's shuffle, which keeps only the places that it has touched."""
    moved: dict[int, int] = {}
    for place in range(size):
        pick = generator.randrange(place, size)
        yield moved.get(pick, pick)
        moved[pick] = moved.pop(place, place)


class TrialCounter:
    """Counts the trials of each point. It reads each trial once."""

    def __init__(self, point_of: Callable[[Row], str] = identity) -> None:
        self.point_of, self._counts, self._read = point_of, Counter[str](), 0

    def of(self, trials: Sequence[Trial]) -> Counter[str]:
        self._counts.update(self.point_of(trial.values) for trial in trials[self._read :])
        self._read = len(trials)
        return self._counts


class InOrder:
    """Goes through passes of points in order, and offers each until it has had a trial for this pass."""

    def __init__(self, passes: Iterable[Iterable[Row]], point_of: Callable[[Row], str] = identity) -> None:
        self._ahead = ((turn, point) for turn, points in enumerate(passes) for point in points)
        self._here, self._counter = next(self._ahead, None), TrialCounter(point_of)

    def next(self, trials: Sequence[Trial]) -> Row | None:
        counts = self._counter.of(trials)
        while self._here and counts[self._counter.point_of(self._here[1])] > self._here[0]:
            self._here = next(self._ahead, None)
        return self._here[1] if self._here else None


def repeats_of(seeds: Sequence[int], folds: int) -> list[Row]:
    """The values that tell the trials of one point apart. The folds of a seed come one after another."""
    of_folds = [{FOLD: fold} for fold in range(folds)] or [{}]
    return [seed | fold for seed in [{"seed": seed} for seed in seeds] or [{}] for fold in of_folds]


def repeated(points: Iterable[Row], repeats: Sequence[Row]) -> Iterable[Row]:
    return (point | repeat for point in points for repeat in repeats)


def without_seed(values: Row) -> Row:
    """And without the fold."""
    return {key: value for key, value in values.items() if key not in ("seed", FOLD)}


class Sampling:
    """Draws a new point, which then gets all its seeds and folds. With a `cost` for scores, it learns from them."""

    def __init__(
        self,
        parameters: Mapping[str, Distribution],
        seeds: Sequence[int],
        cost: Callable[[float | None], float] | None,
        seed: int,
        folds: int = 0,
    ) -> None:
        self._parameters, self._repeats, self._cost, self._seed = parameters, repeats_of(seeds, folds), cost, seed
        self._counter, self._rest = TrialCounter(), Grid(parameters).walk()
        self._last_resort = next(self._rest, None)

    def next(self, trials: Sequence[Trial]) -> Row | None:
        tried = self._counter.of(trials)
        begun = [self._point_of(trial) for trial in trials[-1:] if self._repeats[0]]
        points = itertools.chain(filter(self._is_ours, begun), self._draws(trials), self._remaining())
        return next((values for values in repeated(points, self._repeats) if identity(values) not in tried), None)

    def _point_of(self, trial: Trial) -> Row:
        return {key: value for key, value in trial.values.items() if key not in self._repeats[0]}

    def _is_ours(self, point: Row) -> bool:
        """The file may have changed since."""
        ours = self._parameters
        return point.keys() == ours.keys() and all(ours[key].place(point[key]) is not None for key in ours)

    def _draws(self, trials: Sequence[Trial]) -> Iterator[Row]:
        generator = generator_for(self._seed, len(trials))
        if self._cost is not None:
            yield from bayes.suggestions(self._parameters, self._evidence(trials, self._cost), generator)
        for _ in range(_DRAWS):
            yield draw(self._parameters, generator)

    def _remaining(self) -> Iterator[Row]:
        while self._last_resort is not None:
            yield self._last_resort
            self._last_resort = next(self._rest, None)

    def _evidence(self, trials: Sequence[Trial], cost: Callable[[float | None], float]) -> list[bayes.Evidence]:
        """Each point with its mean cost. A failure costs most, and a point that still runs has no cost."""
        points, costs = {}, defaultdict(list)
        for trial in trials:
            point = self._point_of(trial)
            points[name := identity(point)] = point
            if trial.state != "running":
                costs[name].append(cost(None if trial.state == "failed" else trial.score))
        return [(point, fmean(costs[name]) if costs[name] else None) for name, point in points.items()]


class Capped:
    """Plans nothing once `cap` different trials exist."""

    def __init__(self, planner: Planner, cap: int) -> None:
        self._planner, self._cap, self._counter = planner, cap, TrialCounter()

    def next(self, trials: Sequence[Trial]) -> Row | None:
        return self._planner.next(trials) if len(self._counter.of(trials)) < self._cap else None


class Retrying:
    """First plans once more what has only failed by the time of its first call."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._earlier = planner, 0
        self._again: InOrder | None = None

    def next(self, trials: Sequence[Trial]) -> Row | None:
        if self._again is None:
            sound = {identity(trial.values) for trial in trials if trial.state != "failed"}
            failed = {name: trial.values for trial in trials if (name := identity(trial.values)) not in sound}
            self._again, self._earlier = InOrder([failed.values()]), len(trials)
        again = self._again.next(trials[self._earlier :])
        return self._planner.next(trials) if again is None else again
