"""Which samples the step at a position takes, how they are cut into micro-batches, and how many steps a length is."""

import bisect
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

from framework.config.intervals import Interval
from framework.config.settings import TrainSettings
from framework.data.grouping import GroupedSteps
from framework.errors import UsageError


def split_evenly(length: int, parts: int) -> tuple[range, ...]:
    """Contiguous runs that cover `range(length)`. The first ones are longer where the numbers don't divide."""
    size, longer = divmod(length, parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(edges))


@dataclass(frozen=True)
class StepLayout:
    """How one step's batch is cut, and which rank gets which part."""

    batch_size: int
    micro_batches: tuple[range, ...]  # by number: the offsets that it takes from the global batch
    waves: tuple[tuple[range, ...], ...]  # each by data-parallel rank: the numbers of its micro-batches in that wave

    @classmethod
    def cut(
        cls, batch_size: int, micro_batch_size: int | None, dp_size: int, in_a_row: int | None = None, parts: int = 0
    ) -> "StepLayout":
        """A wave deals up to `in_a_row` consecutive micro-batches to each rank. With None, one wave deals them all."""
        if micro_batch_size is None:
            micro_batches = split_evenly(batch_size, min(parts or dp_size, batch_size))
        else:
            starts = range(0, batch_size, micro_batch_size)
            micro_batches = tuple(range(start, min(start + micro_batch_size, batch_size)) for start in starts)
        count = len(micro_batches)
        per_wave = count if in_a_row is None else in_a_row * dp_size
        waves = (range(start, min(start + per_wave, count)) for start in range(0, count, per_wave))
        dealt = (tuple(wave[run.start : run.stop] for run in split_evenly(len(wave), dp_size)) for wave in waves)
        return cls(batch_size, micro_batches, tuple(dealt))

    @cached_property
    def shares(self) -> tuple[tuple[int, ...], ...]:
        """By data-parallel rank: the numbers of all its micro-batches. Rank 0 always has number 0."""
        return tuple(tuple(chain.from_iterable(runs)) for runs in zip(*self.waves, strict=True))


class BatchPlan:
    """A position is the number of samples that the run has trained on. Lengths count from the start of the stage."""

    def __init__(
        self,
        settings: TrainSettings,
        dp_size: int,
        find_epoch_length: Callable[[], int | None],
        find_grouped: Callable[[], GroupedSteps | None] = lambda: None,
        in_a_row: int | None = None,
        start: tuple[int, int, int] = (0, 0, 0),
        find_tokens_per_sample: Callable[[], int | None] = lambda: None,
    ) -> None:
        """What follows from the training data is asked for on first use, so that evaluating needs none."""
        self._settings, self._dp_size, self._in_a_row = settings, dp_size, in_a_row
        self._find_epoch_length, self._find_grouped = find_epoch_length, find_grouped
        self.start_iteration, self.start, self._start_tokens = start
        self._find_tokens_per_sample = find_tokens_per_sample
        self.shift = -self.start  # from a position in the run to that in the present training set
        self.repeats_one_batch = settings.overfit_batch
        self.cut_for = dp_size  # the number of micro-batches, where the config gives them no size
        self._cut_before: int | None = None
        self.is_auto = settings.micro_batch_size == "auto"
        self.set_micro_batch_size(settings.known_micro_batch_size)

    def set_micro_batch_size(self, size: int | None) -> None:
        """None cuts one micro-batch for each rank, as for "auto" until a size has been found."""
        self.micro_batch_size = size
        self._layout = functools.cache(self._cut)

    def cut_as_on(self, processes: int) -> None:
        """Have the micro-batches, and so the random draws, that a job of so many processes would."""
        self.cut_for, self._cut_before = processes, None
        self.set_micro_batch_size(self.micro_batch_size)

    def keep_cuts(self, why_not: str | None) -> str | None:
        """On a resume, cut as the launch before did: dropout masks, BatchNorm's batches and memory follow the cuts.

        `why_not` says why a process cannot take several micro-batches. Returns what the user should be told.
        """
        before, now = self._cut_before, self.cut_for
        if before is None or before == now or not self._cuts_by_processes:
            return None
        if before < now or why_not:
            reason = why_not if before > now else f"{now - before} process(es) would stand idle"
            change = "Dropout masks and BatchNorm's batches change with that"
            return (
                f"Each step is cut anew, into {now} micro-batch(es) in place of {before}, because {reason}. {change}."
            )
        self.cut_as_on(before)
        return f"Each step keeps its {before} micro-batches, so a process now takes several."

    @property
    def _cuts_by_processes(self) -> bool:
        return not (self.micro_batch_size or self.is_auto or self._settings.micro_batch_tokens)

    def dealt_to(self, processes: int) -> "BatchPlan":
        """The plan that a job of so many processes has."""
        plan = copy.copy(self)
        plan._dp_size = processes
        plan.cut_as_on(max(processes, self.cut_for))
        return plan

    def _cut(self, batch_size: int, width: int) -> StepLayout:
        """`width` is the length that the step's samples count as."""
        size = self.micro_batch_size
        if tokens := self._settings.micro_batch_tokens:
            size = math.ceil(batch_size / math.ceil(batch_size / (tokens // width)))  # no more of them, but more even
        return StepLayout.cut(batch_size, size, self._dp_size, self._in_a_row, self.cut_for)

    @cached_property
    def grouped(self) -> GroupedSteps | None:
        """The steps, if they have a budget of tokens or the samples have groups."""
        return None if self._settings.overfit_batch else self._find_grouped()

    @cached_property
    def _repeated(self) -> tuple[int, int] | None:
        """The size and the width of such a step, if the run repeats its first."""
        grouped = self._find_grouped() if self._settings.overfit_batch else None
        return grouped.step_at(0) if grouped else None

    @cached_property
    def _stages(self) -> Sequence[tuple[int, int]]:
        """Each batch size, after the position at which it begins."""
        if self._repeated:
            return [(0, self._repeated[0])]
        return self._settings.batch_size.stages if self._settings.batch_size else ()

    @cached_property
    def epoch_length(self) -> int | None:
        return self._find_epoch_length()

    @cached_property
    def tokens_per_sample(self) -> int | None:
        return self._find_tokens_per_sample()

    def tokens_at(self, position: int) -> int:
        return self._start_tokens + (position - self.start) * self._needed_tokens_per_sample()

    def _needed_tokens_per_sample(self) -> int:
        if self.tokens_per_sample is None:
            raise UsageError(
                "Counting in tokens needs training samples that all have the same number of them, as those of "
                "`documents` and `tokens` do. Give your dataset an attribute tokens_per_sample, or count in iterations."
            )
        return self.tokens_per_sample

    @property
    def layouts(self) -> list[StepLayout]:
        """One for each batch size of the run."""
        if self.grouped:
            return [self._layout(*kind) for kind in self.grouped.kinds()]
        return [self.layout_at(start) for start, _ in self._stages]

    @property
    def largest_layout(self) -> StepLayout:
        return max(self.layouts, key=lambda layout: layout.batch_size)

    @property
    def default_eval_batch_size(self) -> int | None:
        return self.micro_batch_size or next(iter(self._settings.batch_sizes), None)

    def batch_size_at(self, position: int) -> int:
        if self.grouped:
            return self.grouped.step_at(position + self.shift)[0]
        return self._stages[bisect.bisect_right(self._stages, (position, math.inf)) - 1][1]

    def layout_at(self, position: int) -> StepLayout:
        if self.grouped:
            return self._layout(*self.grouped.step_at(position + self.shift))
        return self._layout(*self._repeated or (self.batch_size_at(position), 1))

    def steps(self, iterations: range, position: int) -> Iterator[tuple[int, int, StepLayout]]:
        """Each iteration with its position and layout. The first starts at `position`."""
        for iteration in iterations:
            layout = self.layout_at(position)
            yield iteration, position, layout
            position += layout.batch_size

    def total_iterations(self, iterations_done: int, position: int) -> int:
        """The iteration at which the run ends. The part already done may have had another batch size."""
        if self._settings.iters is not None:
            return self.start_iteration + self._settings.iters
        if position < self.start:  # the checkpoint has yet to be loaded
            iterations_done, position = self.start_iteration, self.start
        if self._settings.tokens is not None:
            samples = Fraction(self._settings.tokens, self._needed_tokens_per_sample())
        else:
            assert self.epoch_length is not None, "Settings.check_without_epochs refuses this"
            samples = Fraction(str(self._settings.epochs)) * self.epoch_length
        return iterations_done + self.steps_between(position, self.start + samples)

    def in_iterations(self, length: Interval | None, after: int = 0) -> int:
        """The steps that a stretch takes, which starts `after` so many steps of the stage."""
        if length is None:
            return 0
        if length.unit == "iter":
            return int(length.amount)
        if length.unit == "ep" and self.epoch_length is None:
            raise UsageError("The training set has no length, so a schedule cannot count in epochs. Give iterations.")
        start = self.position_after(after)
        each = self._needed_tokens_per_sample() if length.unit == "tok" else 1
        return self.steps_between(start, start + length.in_samples(self.epoch_length) / each)

    def steps_between(self, position: int, target: Fraction) -> int:
        """How many steps lead from `position` to at least `target`. Negative if that was a whole step ago."""
        if self.grouped:
            steps_before = self.grouped.steps_before
            return steps_before(math.ceil(target) + self.shift) - steps_before(position + self.shift)
        count = 0
        for change, _ in self._stages:
            if position < change < target:
                size = self.batch_size_at(position)
                more = math.ceil(Fraction(change - position, size))
                count, position = count + more, position + more * size
        if count and position >= target:
            return count
        return count + math.ceil((target - position) / self.batch_size_at(min(position, math.ceil(target) - 1)))

    def position_after(self, steps: int) -> int:
        """So many steps into the stage."""
        if self.grouped:
            return self.grouped.position_after(self.grouped.steps_before(self.start + self.shift) + steps) - self.shift
        position = self.start
        for change, _ in self._stages:
            size = self.batch_size_at(position)
            taken = min(max(math.ceil(Fraction(change - position, size)), 0), steps)
            position, steps = position + taken * size, steps - taken
        return position + steps * self.batch_size_at(position)

    def state_dict(self) -> dict[str, Any]:
        return {"micro_batch_size": self.micro_batch_size, "cut_for": self.cut_for if self._cuts_by_processes else None}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._cut_before, self.shift = checkpoint["cut_for"], (checkpoint["data"] or {}).get("shift", 0)
        if self.is_auto and checkpoint["micro_batch_size"]:
            self.set_micro_batch_size(checkpoint["micro_batch_size"])
