"""Holding today's values against the recorded ones: bit for bit where docs/promise.md promises that.

Elsewhere rounding differs, and grows from step to step at a rate that depends on the model. So no fixed tolerance
would do beyond the first step. Where a value is off by more than that one, the stretch is trained again with slightly
disturbed weights, and a difference counts only if it is well beyond what that does to the same value.
"""

import importlib.metadata
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from framework.source.imported import edited
from framework.verify.against.attempts import Attempt
from framework.verify.against.orders import Facts
from framework.verify.against.record import OF_TRAINING, Launch, Record, Values

NUDGE = 0.1  # of the tolerance. On the CPU, that is about a hundred times the rounding of one operation.
_MARGIN = 5  # over what the nudge does
_LOOKS_AHEAD = 2  # steps, because a nudge may by chance leave one value nearly as it was
RATES, _RATE_TOLERANCE = ("lr", "lowest_lr"), 1e-9
_MEANINGLESS = 0.5  # an allowance from which on nearly anything would pass


class Pair(NamedTuple):
    iteration: int
    name: str
    then: float | None
    now: float | None

    @property
    def distance(self) -> float:
        """As a share. Below 0.1, a loss or a metric may be the small difference of large terms."""
        if self.then is None or self.now is None or self.then == self.now:
            return 0.0 if self.then == self.now else math.inf
        floor = 0 if self.name in (*RATES, "grad_norm", "movement") else 0.1
        return abs(self.then - self.now) / max(abs(self.then), abs(self.now), floor)


@dataclass(frozen=True)
class Outcome:
    agreed: list[Pair]
    difference: Pair | None
    blurred_from: int | None  # the iteration at which rounding had grown too large to tell


class Comparison:
    """Of one attempt with the record."""

    def __init__(
        self, record: Record, today: Attempt, up_to_rounding: bool, nudged: Callable[[float], Attempt]
    ) -> None:
        self.record, self.today, self._up_to_rounding, self._train_nudged = record, today, up_to_rounding, nudged
        self.first_batch = record.first_batches.get(today.stretch.start + 1)
        self.tolerance = max(today.stretch.launch.tolerance, today.facts.tolerance)
        self._nudged: dict[float, dict[int, Values]] = {}  # today's steps, by the nudge
        self.outcome = self._compare()

    @property
    def agrees(self) -> bool:
        today = self.today
        return today.error is None and today.facts.reached == today.stretch.end and self.outcome.difference is None

    def _compare(self) -> Outcome:
        agreed, blurred = list[Pair](), list[int]()
        for pair in self._pairs():
            if pair.distance > self._fixed_tolerance(pair):
                allowed = self._allowance(pair)
                if pair.distance > allowed:
                    return Outcome(agreed, pair, None)
                if allowed >= _MEANINGLESS:
                    blurred.append(pair.iteration)
                    continue
            agreed.append(pair)
        return Outcome(agreed, None, min(blurred, default=None))

    def why_not_exact(self, iteration: int) -> list[str]:
        """What the promise of the same bits lacks, for the steps of the stretch up to this one."""
        if self._up_to_rounding:
            return ["--up_to_rounding was given"]
        facts, start = self.today.facts, self.today.stretch.start
        launches = [self.record.launch_of(max(min(start + 1, iteration), 1)) or self.today.stretch.launch]
        launches += [launch for launch in self.record.launches if start < launch.start < iteration]
        reasons = ["the micro-batches have another size"] if self.is_cut_otherwise else []
        for launch in launches:
            then, now = launch.conditions, facts.conditions
            changed = [key for key in then | now if then.get(key) != now.get(key)] if then else []
            changed += _upgraded_packages(launch, facts)
            reasons += [f"{name} changed" for name in changed]
            if not (changed or (launch.repeatable and facts.repeatable)):
                on_gpu = launch.device not in (None, "CPU")
                reasons.append(
                    "train.deterministic is not true" if on_gpu else "the run's conditions are not on record"
                )
        return list(dict.fromkeys(reasons))

    def may_be_rounding(self, pair: Pair) -> bool:
        return pair.distance <= (_RATE_TOLERANCE if pair.name in RATES else self.tolerance)

    @property
    def is_cut_otherwise(self) -> bool:
        return self.first_batch is not None and self.today.header.get("size") not in (None, self.first_batch.size)

    def _pairs(self) -> Iterator[Pair]:
        """In the order in which the values arise, so that the first to differ is nearest to the cause.

        The evaluation before the first step comes last, because a change of the model would show in that too.
        """
        stretch, recorded, computed = self.today.stretch, self.record.steps, self.today.steps
        shared = sorted(at for at in recorded.keys() & computed.keys() if stretch.start <= at <= stretch.end)
        for iteration in sorted(shared, key=lambda at: at == stretch.start):
            then, now = recorded[iteration], computed[iteration]
            if "lr" in then and "lr" in now:  # with one rate, that is also the lowest
                then, now = ({"lowest_lr": values["lr"]} | values for values in (then, now))
            names = (*OF_TRAINING, *self.record.evaluation_at(iteration))
            pairs = (Pair(iteration, name, then[name], now[name]) for name in names if name in then and name in now)
            yield from filter(self._is_comparable, pairs)

    def _is_comparable(self, pair: Pair) -> bool:
        today = self.today
        if pair.name == "loss":
            return not self.is_cut_otherwise
        if pair.name == "movement":
            is_measured_alike = self.first_batch is not None and self.first_batch.matrices == today.header["matrices"]
            return today.stretch.start == 0 and is_measured_alike
        if pair.name == "buffers":  # later, a running mean follows a bias whose gradient is nothing but rounding
            is_steady = pair.iteration == 1 or not self.why_not_exact(pair.iteration)
            return today.stretch.start == 0 and is_steady and not self.is_cut_otherwise
        if pair.iteration == 0:
            then, now = (config.get("eval.batch_size") for config in (self.record.config, today.facts.config or {}))
            is_known = self.first_batch is not None and self.first_batch.eval_batch_size is not None
            return today.facts.has_runs_trial and (is_known or (then == now and not self.is_cut_otherwise))
        if pair.iteration == today.stretch.start and today.facts.has_after_evaluation:
            return pair.distance <= self.tolerance  # the run called that before it saved, so a difference says nothing
        return True

    def _fixed_tolerance(self, pair: Pair) -> float:
        if not self.why_not_exact(pair.iteration):
            return 0.0
        return _RATE_TOLERANCE if pair.name in RATES else self.tolerance

    def _allowance(self, pair: Pair) -> float:
        """Rounding may have tipped a ReLU that was all but zero. One of two opposite nudges tips it too."""
        if not (math.isfinite(pair.distance) and self.why_not_exact(pair.iteration)):
            return 0.0
        allowed = _MARGIN * self._drift(pair, NUDGE)
        return allowed if pair.distance <= allowed else _MARGIN * self._drift(pair, -NUDGE)

    def _drift(self, pair: Pair, nudge: float) -> float:
        """The most that it has moved that value so far. For a metric, which is rare, any value counts."""
        if nudge not in self._nudged:
            self._nudged[nudge] = self._train_nudged(nudge * self.tolerance).steps
        last, nudged = pair.iteration + _LOOKS_AHEAD * (pair.iteration > self.today.stretch.start), self._nudged[nudge]
        distances = (
            Pair(iteration, name, value, nudged[iteration][name]).distance
            for iteration, values in self.today.steps.items()
            for name, value in values.items()
            if iteration <= last and name in nudged.get(iteration, {})
            if name == pair.name or pair.name not in OF_TRAINING
        )
        return max(filter(math.isfinite, distances), default=0.0)


def _upgraded_packages(launch: Launch, facts: Facts) -> list[str]:
    """Of those that today's code imports. No other can have changed a bit."""
    then = dict(package.partition("=")[::2] for package in launch.packages.split())
    upgraded = edited(then, facts.packages)
    owners = _packages_by_module() if upgraded else {}
    imported = {name.lower().replace("_", "-") for module in facts.modules for name in owners.get(module, ())}
    return [name for name in upgraded if name in imported or name == "python" or name.startswith("nvidia-")]


_packages_by_module = cache(importlib.metadata.packages_distributions)
