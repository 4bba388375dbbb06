"""How far a run has come."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.config.intervals import Interval
from framework.config.settings import TrainSettings
from framework.data.batch_plan import BatchPlan
from framework.errors import UsageError
from framework.run_folder.checkpoints import folder_name
from framework.state.stage import Stage


class Progress:
    """The counts of finished steps and of their samples."""

    def __init__(self, plan: BatchPlan, settings: TrainSettings, stage: Stage) -> None:
        section = f"train.stages.{stage.number}" if stage.is_listed else "train"
        self._plan, self._length_key = plan, f"{section}.{settings.length_key}"
        self.iteration = 0  # finished steps
        self.samples = 0
        self._last_batch_size = 0
        self.zero = (0, 0)  # the iteration and the samples from which the trainer's counters count

    @contextmanager
    def counted_from_stage(self) -> Iterator[None]:
        """To a scheduler, which counts its steps from there, a stage is the whole run."""
        outer, self.zero = self.zero, (self._plan.start_iteration, self._plan.start)
        try:
            yield
        finally:
            self.zero = outer

    @property
    def in_data(self) -> int:
        """The position in the present training set."""
        return self.samples + self._plan.shift

    def _count_for(self, interval: Interval, samples_ago: int = 0) -> int:
        """The samples or the tokens that its marks lie among."""
        if interval.unit == "tok":
            return self._plan.tokens_at(self.samples - samples_ago)
        return (self.in_data if interval.unit == "ep" else self.samples) - samples_ago

    def advance(self) -> None:
        self._last_batch_size = self._plan.batch_size_at(self.samples)
        self.iteration += 1
        self.samples += self._last_batch_size

    @property
    def total_iterations(self) -> int:
        return self._plan.total_iterations(self.iteration, self.samples)

    @property
    def epoch(self) -> float:
        return self.in_data / self._plan.epoch_length if self._plan.epoch_length else 0.0

    @property
    def checkpoint_name(self) -> str:
        return folder_name(int(self.epoch), self.iteration, self.samples)

    def has_reached(self, point: Interval) -> bool:
        return point.is_reached(self.iteration, self._count_for(point), self._epoch_length_for(point))

    def is_due(self, interval: Interval) -> bool:
        """Whether the step that has just finished reached one of the interval's points."""
        if interval.unit in ("iter", "list"):
            return interval.is_due(self.iteration, 0, 0, None)
        now, before = self._count_for(interval), self._count_for(interval, self._last_batch_size)
        return interval.is_due(self.iteration, now, now - before, self._epoch_length_for(interval))

    def _epoch_length_for(self, interval: Interval) -> int | None:
        if interval.unit == "ep" and self._plan.epoch_length is None:
            raise UsageError("The training set has no length, so nothing can count in epochs. Give iterations.")
        return self._plan.epoch_length

    def refuse_if_past_end(self) -> None:
        if self.total_iterations < self.iteration:
            raise UsageError(
                f"The run has done {self.iteration} iterations, more than {self._length_key} now allows. Raise it, or "
                "go back to an earlier checkpoint with --resume_from."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"num_iterations": self.iteration, "num_samples": self.samples, "batch_size": self._last_batch_size}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self.iteration, self.samples = int(checkpoint["num_iterations"]), int(checkpoint["num_samples"])
        self._last_batch_size = checkpoint["batch_size"]
