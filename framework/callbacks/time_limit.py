"""`time_limit`: a launch pauses after so long."""

import logging
import time
from contextlib import suppress

from framework.callbacks.callback import Callback
from framework.config.intervals import Interval
from framework.errors import UsageError
from framework.trainer_protocol import TrainerProtocol

logger = logging.getLogger(__name__)


class TimeLimit(Callback):
    """The clock starts when the trainer is built, anew at each launch, as a job's allocation does."""

    _draws_random_numbers = _state_follows_batches = False

    def __init__(self, limit: str) -> None:
        self._limit, self._has_said = limit, False
        self.count_from(time.monotonic())

    def count_from(self, start: float) -> None:
        """A later stage has a new trainer, in the same launch."""
        self._deadline = start + _seconds(self._limit)

    def after_step(self, trainer: TrainerProtocol) -> None:
        if time.monotonic() >= self._deadline:
            if trainer.rank == 0 and not self._has_said:
                self._has_said = True
                logger.info("The time limit of %s has been reached.", self._limit)
            trainer.request_stop()


def _seconds(limit: object) -> float:
    with suppress(ValueError):
        if (interval := Interval.parse(limit)).timed:
            return float(interval.amount)
    raise UsageError(f'time_limit.limit should be a time, like "90s", "45min" or "3.5h", not {limit!r}.')
