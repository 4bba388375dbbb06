"""The trainer's optimizers, with their schedules and the loss scale."""

from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from framework.checkpoint.store import Checkpoint
from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.engine.state.progress import Progress
from framework.engine.state.weights import Weights
from framework.engine.trainer_protocol import TrainerProtocol
from framework.optim.saved_state import unsaved_inner_optimizers
from framework.optim.schedules import Schedules, by_name, name_of
from framework.run_folder.deviations import Deviations
from framework.seeding import Seeder


class Optimizers:
    def __init__(
        self,
        trainer: TrainerProtocol,
        settings: Settings,
        weights: Weights,
        plan: BatchPlan,
        progress: Progress,
        seeder: Seeder,
        deviations: Deviations,
    ) -> None:
        self._trainer, self._optim, self._weights, self._plan = trainer, settings.optim, weights, plan
        self._progress, self._seeder, self._deviations = progress, seeder, deviations
        self.scaler = torch.amp.GradScaler(seeder.device.type, enabled=settings.train.precision == "fp16")

    @property
    def by_name(self) -> dict[str, Optimizer]:
        return by_name(self._trainer.optimizer)

    @cached_property
    def schedules(self) -> Schedules:
        """Built on first use, because the run's length may need the training data."""
        schedules = Schedules.of(self.by_name, self._optim, self._plan.in_iterations, self._weights.parameter_names())
        schedules.start(self._progress.total_iterations, self._build_scheduler)
        return schedules

    def _build_scheduler(self, optimizer: Optimizer) -> Any:
        with self._seeder.aside("build", "scheduler", name_of(optimizer, self._trainer.optimizer)):
            return self._trainer.build_scheduler(optimizer)

    def unsaved(self) -> list[str]:
        return [
            f"{type(optimizer).__name__}.state_dict() leaves out the state of its inner optimizer ({attribute})"
            for optimizer in self.by_name.values()
            for attribute in unsaved_inner_optimizers(optimizer)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {**self.schedules.state_dict(), "scaler": self.scaler.state_dict(), "unsaved": self.unsaved()}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        iteration = checkpoint.iteration
        self._progress.refuse_if_past_end()
        if self._weights.criterion is not None and "criterion" not in checkpoint:
            self._drop_criterion(iteration)
        self.schedules.start(self._progress.total_iterations, self._build_scheduler)
        self.schedules.load_state_dict(checkpoint, iteration, self._weights.retyped_since(checkpoint))
        self._weights.schedule_free.train(self.by_name.values())
        if checkpoint.get("scaler") and self.scaler.is_enabled():
            self.scaler.load_state_dict(checkpoint["scaler"])
        for account in checkpoint.get("unsaved", ()):
            self._deviations.add(
                iteration, "optimizer_state", f"{account}, which starts anew at iteration {iteration}."
            )

    def _drop_criterion(self, iteration: int) -> None:
        """A run of checkpoint format 1 has no optimizer group for it."""
        optimizer = self._trainer.optimizer
        for parameter in optimizer.param_groups.pop()["params"]:
            parameter.requires_grad_(False)
            optimizer.state.pop(parameter, None)
        self._weights.set_criterion(None)
        vars(self).pop("schedules", None)
        message = "This run began without training its criterion's parameters, so they stay as they are."
        self._deviations.add(iteration, "criterion", message)
