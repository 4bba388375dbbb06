"""`swa`: stochastic weight averaging (Izmailov et al., 2018)."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch

from framework.callbacks.callback import Callback
from framework.callbacks.moving_average import at_least_fp32
from framework.config.settings import Every, Length, Natural, Section
from framework.config.validation import validate
from framework.errors import UsageError
from framework.nested import plain_name
from framework.trainer_protocol import TrainerProtocol

logger = logging.getLogger(__name__)


class _Options(Section):
    """The arguments of `swa`, checked."""

    start: Length
    every: Every
    batch_norm_steps: Natural


class StochasticWeightAveraging(Callback):
    """The plain mean of the weights at each mark from `start` on, with BatchNorm's statistics measured for it.

    Training goes on from the model's own weights, so a finished run can still be made longer.
    """

    _draws_random_numbers = _state_follows_batches = False
    state_key = "swa"

    def __init__(self, start: int | str, every: int | str = "1ep", batch_norm_steps: int = 100) -> None:
        options = validate(_Options, {"start": start, "every": every, "batch_norm_steps": batch_norm_steps}, ("swa",))
        if options.every is None or options.every.timed:
            raise UsageError("swa.every decides the result, so it cannot be a time or None. Give iterations or epochs.")
        self._options = options
        self._start, self._every, self._batch_norm_steps = start, every, options.batch_norm_steps
        self._averages: dict[str, torch.Tensor] = {}
        self._counts: dict[str, int] = {}  # by parameter, because one may thaw later
        self._statistics: Mapping[str, torch.Tensor] = {}

    def before_training(self, trainer: TrainerProtocol) -> None:
        """Whatever cannot work fails now, and not most of the way through the run."""
        try:
            trainer.has_reached(self._start)
            trainer.is_due(self._every)
        except UsageError as error:
            raise UsageError(f"swa.start is {self._start!r} and swa.every is {self._every!r}. {error}") from None
        self._has_tried = False
        # `samerun verify` and a replay shorten a run on purpose, and let it deviate.
        is_strict = trainer.settings.train.on_deviation == "stop"
        is_strict &= trainer._run.state.stage.is_last  # type: ignore[attr-defined]
        if is_strict and not trainer.num_iterations and self._earliest_mark(trainer) > trainer.total_iterations:
            raise UsageError(
                f"swa would average nothing: the run ends at iteration {trainer.total_iterations}, before its first "
                "mark. Lower swa.start or swa.every, or make the run longer."
            )

    def _earliest_mark(self, trainer: TrainerProtocol) -> float:
        """The first iteration that is averaged. For marks in epochs or samples, it may be later still."""
        every = self._options.every
        assert every is not None, "the constructor refuses this"
        start = max(trainer.iterations_in(self._start), 1)
        if every.unit == "list":
            return min((mark for mark in every.iterations if mark >= start), default=math.inf)
        period = trainer.iterations_in(self._every)
        return math.ceil(start / period) * period if every.unit == "iter" else max(start, period)

    def after_step(self, trainer: TrainerProtocol) -> None:
        if not self._has_tried:  # not before, when a micro-batch size of "auto" has yet to be found
            self._has_tried = True
            trainer.measure_batch_norm({}, min(self._batch_norm_steps, 1))
        if not (trainer.has_reached(self._start) and trainer.is_due(self._every)):
            return
        for path, parameter in trainer.model.named_parameters():
            name, value = plain_name(path), at_least_fp32(parameter)
            if name in self._averages:
                self._counts[name] += 1
                self._averages[name] = self._averages[name].to(value.device).lerp_(value, 1 / self._counts[name])
            elif parameter.requires_grad:
                self._averages[name], self._counts[name] = value.clone(), 1
        self._statistics = trainer.measure_batch_norm(self._averages, self._batch_norm_steps)

    def after_training(self, trainer: TrainerProtocol) -> None:
        if not self._averages and trainer.rank == 0:
            logger.warning("swa has averaged nothing: the run ended too early. Lower swa.start or swa.every.")

    def evaluation_weights(self) -> Mapping[str, torch.Tensor]:
        return {**self._averages, **self._statistics}

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "counts": self._counts, "batch_norm": self._statistics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages, self._counts, self._statistics = state["averages"], state["counts"], state["batch_norm"]
