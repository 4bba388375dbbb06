"""What a parameter may be. Each distribution maps the unit interval to its values, so one sampler serves them all."""

import bisect
import math
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any

_EDGE = 1e-9  # keeps a quantile away from the infinite ends of a normal distribution


@dataclass(frozen=True)
class Choice:
    """A parameter that takes one of a list of values."""

    values: Sequence[Any]
    weights: Sequence[float] | None = None

    @property
    def size(self) -> int:
        return len(self.values)

    def nth(self, number: int) -> Any:
        return self.values[number]

    def at(self, quantile: float) -> Any:
        edges = list(accumulate(self.weights or [1] * self.size))
        return self.values[min(bisect.bisect(edges, quantile * edges[-1]), self.size - 1)]

    def place(self, value: Any) -> int | None:
        """Its number among the values. True is not 1 here."""
        return next((n for n, ours in enumerate(self.values) if repr(ours) == repr(value)), None)

    def examples(self) -> list[Any]:
        return list(self.values)

    def extremes(self) -> list[Any]:
        return []

    def nudge(self, value: Any, factor: float) -> Any:
        """Its neighbour in the list."""
        place = (self.place(value) or 0) + (factor > 1) - (factor < 1)
        return self.values[min(max(place, 0), self.size - 1)]


@dataclass(frozen=True)
class Number:
    """A numeric parameter, which may have bounds, a step and a log scale."""

    low: float = -math.inf
    high: float = math.inf
    log: bool = False
    step: float | None = None  # values are its multiples, and integers if it is one
    shape: Any = None  # has cdf and ppf, as SciPy's distributions do. None is uniform between the bounds.

    @property
    def size(self) -> int | None:
        """None if it is continuous or unbounded."""
        return None if self.step is None or math.isinf(self.high) else self._multiple(1) - self._multiple(-1) + 1

    def nth(self, number: int) -> float:
        return self._times_step(self._multiple(-1) + number)

    def at(self, quantile: float) -> float:
        if self.shape is None:
            low, high = self._span
            drawn = low + quantile * (high - low)
        else:
            drawn = float(self.shape.ppf(min(max(quantile, _EDGE), 1 - _EDGE)))
        return self.settle(math.exp(min(drawn, math.log(sys.float_info.max))) if self.log else drawn)

    def place(self, value: Any) -> float | None:
        """Its quantile."""
        if type(value) not in (int, float) or not self.low <= value <= self.high or (self.log and value <= 0):
            return None
        drawn = math.log(value) if self.log else value
        if self.shape is not None:
            return float(self.shape.cdf(drawn))
        low, high = self._span
        return (drawn - low) / (high - low) if high > low else 0.5

    def examples(self) -> list[float]:
        margin = 0.01  # a bound itself is never drawn from a continuous range, and may be no valid value
        return [self.at(margin), self.at(1 - margin)]

    def extremes(self) -> list[float]:
        """The bounds that `nudge` can end on. No factor makes a zero."""
        return [self.settle(bound) for bound in (self.low, self.high) if bound and math.isfinite(bound)]

    def nudge(self, value: float, factor: float) -> float:
        """Times the factor, and by a whole step where that would round back to the same value."""
        nudged = self.settle(value * factor)
        if nudged == value and self.step and factor != 1:
            return self.settle(value + math.copysign(self.step, (factor - 1) * (value or 1)))
        return nudged

    def settle(self, value: float) -> float:
        """The nearest value that it allows."""
        if self.step is None:
            return float(min(max(float(f"{value:.12g}"), self.low), self.high))
        multiple = round(value / self.step)
        multiple = multiple if math.isinf(self.low) else max(multiple, self._multiple(-1))
        return self._times_step(multiple if math.isinf(self.high) else min(multiple, self._multiple(1)))

    @property
    def _span(self) -> tuple[float, float]:
        if self.log:
            return math.log(self.low), math.log(self.high)
        margin = 0.5 if self.step == 1 else 0  # so that the first and last integer are as likely as the rest
        return self.low - margin, self.high + margin

    def _multiple(self, side: int) -> int:
        """The outermost one within the bounds, on the upper side for 1 and the lower for -1."""
        bound = self.high if side > 0 else self.low
        return side * math.floor(side * Fraction(str(bound)) / Fraction(str(self.step)))

    def _times_step(self, multiple: int) -> float:
        exact = multiple * Fraction(str(self.step))
        return int(exact) if isinstance(self.step, int) else float(exact)


Distribution = Choice | Number


def generator_for(seed: int, *place: int) -> random.Random:
    """Python promises that what its `random` method gives will never change."""
    return random.Random("/".join(map(str, (seed, *place))))


def draw(parameters: Mapping[str, Distribution], generator: random.Random) -> dict[str, Any]:
    return {key: distribution.at(generator.random()) for key, distribution in parameters.items()}
