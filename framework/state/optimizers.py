"""The trainer's optimizers, with their schedules and the loss scale."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.checkpoint.store import Checkpoint
from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.nested import plain_name
from framework.optim.building import needs_closure
from framework.optim.carrying import Outline, carry_state
from framework.optim.deques import deques_as_dicts
from framework.optim.saved_state import inner_optimizers, load_inner_optimizer, unsaved_inner_optimizers
from framework.optim.schedules import ONLY, Schedules, by_name, name_of
from framework.seeding import Seeder
from framework.source.usage import Usage, methods_of, usage_of
from framework.state.deviations import Deviations
from framework.state.migrations import add_criterion_group
from framework.state.progress import Progress
from framework.state.weights import Weights
from framework.trainer_protocol import TrainerProtocol, is_overridden


class Optimizers:
    """Reads them from `trainer.optimizer`, and saves and loads them with all that belongs to them."""

    def __init__(
        self,
        trainer: TrainerProtocol,
        settings: Settings,
        weights: Weights,
        plan: BatchPlan,
        progress: Progress,
        seeder: Seeder,
        deviations: Deviations,
        own_code: Callable[[], Usage],
    ) -> None:
        self._trainer, self._optim, self._weights, self._plan = trainer, settings.optim, weights, plan
        self._progress, self._seeder, self._deviations = progress, seeder, deviations
        self._own_code = own_code
        self._beside: dict[str, list[nn.Parameter]] = {ONLY: []}
        self.scaler = torch.amp.GradScaler(seeder.device.type, enabled=settings.train.precision == "fp16")

    @property
    def by_name(self) -> dict[str, Optimizer]:
        return by_name(self._trainer.optimizer)

    @cached_property
    def by_phase(self) -> dict[str, dict[str, Optimizer]]:
        """Those that each backward pass is for. Several share one, unless the trainer tells their turns apart."""
        by_name = self.by_name
        if ONLY in by_name or self._has_turns():
            return {name: {name: optimizer} for name, optimizer in by_name.items()}
        return {ONLY: by_name}

    def _has_turns(self) -> bool:
        kind = type(self._trainer)
        own = [usage_of(methods_of(kind), [kind]), self._own_code()]
        has_own_step = is_overridden(kind.take_step) and not usage_of(methods_of(kind, ["take_step"])).names(
            "take_step"
        )
        tells_apart = any(code.names("phase") or code.names("phases") for code in own) or any(
            methods_of(kind, ["phases"])
        )
        return tells_apart or has_own_step or any(map(needs_closure, self.by_name.values()))

    @cached_property
    def schedules(self) -> Schedules:
        """Built on first use, because the run's length may need the training data."""
        schedules = Schedules.of(self.by_name, self._optim, self._plan.in_iterations, self._weights.parameter_names())
        with self._progress.counted_from_stage():
            schedules.start(self._progress.total_iterations, self._build_scheduler)
        return schedules

    def advance(self) -> None:
        """Set the rates for the next step."""
        if not self._plan.start:  # which spares most runs a little time in each step
            self.schedules.advance()
            return
        with self._progress.counted_from_stage():
            self.schedules.advance()

    def outlines(self) -> dict[str, Outline]:
        names = self._weights.parameter_names()
        return {name: Outline.of(schedule, names) for name, schedule in self.schedules.items()}

    def parameters_beside(self, name: str) -> list[nn.Parameter]:
        """Those that this optimizer does not train, if there are several."""
        if name not in self._beside:
            own = {parameter for group in self.by_name[name].param_groups for parameter in group["params"]}
            self._beside[name] = [p for p in self._weights.trained.parameters() if p not in own]
        return self._beside[name]

    def _build_scheduler(self, optimizer: Optimizer) -> Any:
        with self._seeder.aside("build", "scheduler", name_of(optimizer, self._trainer.optimizer)):
            return self._trainer.build_scheduler(optimizer)

    def state_dict(self) -> dict[str, Any]:
        inner = {  # those that a wrapper holds, and leaves out of its own state_dict
            name: {part: inner_optimizers(optimizer)[part].state_dict() for part in unsaved_inner_optimizers(optimizer)}
            for name, optimizer in self.by_name.items()
        }
        inner = deques_as_dicts(inner)
        return {**self.schedules.state_dict(), "scaler": self.scaler.state_dict(), "inner_optimizers": inner}

    def is_ours(self, value: Any) -> bool:
        """Whether it is one of these optimizers or their schedulers."""
        schedules = vars(self).get("schedules", {}).values()
        return any(value is own for own in (*self.by_name.values(), *(schedule.scheduler for schedule in schedules)))

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._progress.refuse_if_past_end()
        with self._progress.counted_from_stage():
            self.schedules.start(self._progress.total_iterations, self._build_scheduler)
            sharing = self._inner_that_share_groups()
            inner_states = self._carry(checkpoint) if "earlier_optimizers" in checkpoint else self._load(checkpoint)
        for name, states in inner_states.items():
            for part, state in states.items():
                load_inner_optimizer(inner_optimizers(self.by_name[name])[part], state)
        for wrapper, inner in sharing:  # loading has given the wrapper new ones
            inner.param_groups = wrapper.param_groups
        self._weights.schedule_free.train(self.by_name.values())
        if checkpoint["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(checkpoint["scaler"])

    def _load(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """Returns the states of the optimizers inside others."""
        iteration = checkpoint.iteration
        if self._weights.criterion is not None and "criterion" not in checkpoint:
            add_criterion_group(checkpoint, self._trainer.optimizer)
            message = "This run began without training its criterion's parameters. They train from here on."
            self._deviations.note("criterion", message, iteration)
        steps = iteration - self._plan.start_iteration
        self.schedules.load_state_dict(checkpoint, steps, self._weights.retyped_since(checkpoint))
        return checkpoint["inner_optimizers"]  # type: ignore[no-any-return]

    def _carry(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """At the start of a stage, whose schedules begin anew. Returns the same."""
        before, inner_states = checkpoint["earlier_optimizers"], {}
        saved, schedules = (
            {ONLY: checkpoint[key]} if ONLY in before else checkpoint[key] for key in ("optimizer", "schedule")
        )
        # As they were built when they were saved, which an edit of the config may have changed since.
        before = {name: old._replace(options=schedules[name]["recipe"]["groups"]) for name, old in before.items()}
        retyped, names, kept = self._weights.retyped_since(checkpoint), self._weights.parameter_names(), set[str]()
        for name, outline in self.outlines().items():
            if (same := carry_state(self.by_name[name], outline, before, saved, retyped)) is not None:
                inner_states[name] = checkpoint["inner_optimizers"].get(same, {})
            kept.update(plain_name(names[p]) for p in self.by_name[name].state if p in names)
        if "training_weights" in checkpoint:  # another kind goes on from the weights that a schedule-free one evaluates
            weights = checkpoint["training_weights"]
            checkpoint["training_weights"] = {name: weights[name] for name in weights.keys() & kept}
        return inner_states

    def _inner_that_share_groups(self) -> list[tuple[Optimizer, Optimizer]]:
        pairs = ((outer, inner) for outer in self.by_name.values() for inner in inner_optimizers(outer).values())
        return [
            (outer, inner)
            for outer, inner in pairs
            if list(map(id, inner.param_groups)) == list(map(id, outer.param_groups))
        ]
