"""Stopping a trial that lags. A curve has a cost for each time that the metric was logged, and lower is better."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, model_validator

from framework.config.settings import Count, Section
from framework.errors import UsageError

Curve = Sequence[float]


class Pruner(Section):
    """A study file's `early_terminate`."""

    type: Literal["hyperband", "median"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Annotated[Count, Field(le=100)] | None = None
    eta: Annotated[float, Field(ge=1.01, le=1000)] = 3
    strict: bool = False
    min_trials: Count = 3

    @model_validator(mode="after")
    def _check_together(self) -> "Pruner":
        others = {"min_trials"} if self.type == "hyperband" else {"max_iter", "s", "eta"}
        for key in others & self.model_fields_set:
            raise UsageError(f"early_terminate is {self.type}, which takes no {key}. Take it out.")
        if self.type == "hyperband" and not (self.min_iter or (self.max_iter and self.s)):
            raise UsageError("early_terminate needs to know its brackets. Give min_iter, or else max_iter and s.")
        return self

    def lags(self, curve: Curve, finished: Sequence[Curve], unfinished: Sequence[Curve]) -> bool:
        """Against the other trials, of which the `unfinished` are running or pruned."""
        if self.type == "median":
            at = len(curve) if len(curve) >= (self.min_iter or 1) else 0
            rivals = [other[at - 1] for other in finished if 0 < at <= len(other)]
            return len(rivals) >= self.min_trials and self._own(curve, at) > statistics.median(rivals)
        if not (at := self._last_bracket(len(curve))):
            return False
        ranked = sorted(other[at - 1] for other in (curve, *finished, *unfinished) if at <= len(other))
        return self._own(curve, at) > ranked[int(len(ranked) / self.eta)]

    def _own(self, curve: Curve, at: int) -> float:
        return curve[at - 1] if self.strict else min(curve)

    def _last_bracket(self, reached: int) -> int:
        """0 before the first. As in W&B, max_iter and s count where both are given."""
        if self.max_iter and self.s:
            brackets = [int(self.max_iter / self.eta**n) for n in range(1, self.s + 1)]
            return max((bracket for bracket in brackets if bracket <= reached), default=0)
        last, bracket = 0, float(self.min_iter or 1)
        while int(bracket) <= reached:
            last, bracket = int(bracket), bracket * self.eta
        return last
