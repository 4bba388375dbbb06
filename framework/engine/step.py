"""One training step: forward and backward over this rank's micro-batches, then the update."""

import functools
import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.distributed.collectives import copy_from_rank_zero, sum_over_ranks
from framework.distributed.context import world
from framework.engine.bitwise import BitwiseGradients
from framework.engine.buffers import Buffers
from framework.engine.gradients import DistributedGradients, Gradients, LocalGradients
from framework.engine.losses import LossWeights, Shares, named_terms
from framework.engine.numerics import autocast
from framework.engine.state import RunState
from framework.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass
class MicroOutcome:
    number: int
    size: int
    terms: dict[str, torch.Tensor]  # weighted: over all micro-batches they add up to the step's loss
    notes: dict[str, Any]


@dataclass
class Outcome:
    """What a step produced on this rank. It stays on the device unless the step is logged."""

    iteration: int  # counted from 1
    position: int
    rates: list[float]
    loss: torch.Tensor
    grad_norm: torch.Tensor
    micro_batches: list[MicroOutcome] = field(default_factory=list)
    skipped: bool = False


class Step:
    def __init__(self, state: RunState) -> None:
        self._state, self._task, self._settings = state, state.task, state.settings
        model, layout = state.task.model, state.feed.layout
        self._parameters = [p for group in state.task.optimizer.param_groups for p in group["params"]]
        self._needs_closure = _needs_closure(state.task.optimizer)
        self._check(model)
        self._zero = torch.zeros((), device=world().device)
        self._weights, self._buffers = LossWeights(state.task, layout), Buffers(model)
        self._warned_of_no_gradient = False
        copy_from_rank_zero([*model.parameters(), *self._buffers.current()])  # waits for rank 0's weights
        self._gradients: Gradients
        if self._settings.train.bitwise:
            self._gradients = BitwiseGradients(model, layout)
        else:
            self._gradients = DistributedGradients(model) if world().size > 1 else LocalGradients()
        if (idle := world().size - len(layout.micro_batches)) > 0 and world().rank == 0:
            logger.warning(
                "A step has %d micro-batch(es) for %d processes, so %d will idle. Lower train.micro_batch_size or "
                "raise train.batch_size to use them all.",
                *(len(layout.micro_batches), world().size, idle),
            )

    def __call__(self, batches: Sequence[Batch]) -> Outcome:
        state, may_skip = self._state, self._settings.train.on_nonfinite == "skip"
        outcome = Outcome(state.num_iterations + 1, state.num_samples, state.schedule.rates(), self._zero, self._zero)
        if world().device.type != "cpu":
            batches = [batch._replace(data=to_device(batch.data, world().device)) for batch in batches]
        shares = self._weights.shares(batches)
        self._buffers.begin_step(will_rewind=len(batches) > 1 or may_skip or self._needs_closure)
        self._compute_gradients(batches, shares, outcome)
        outcome.skipped = may_skip and not self._is_finite(outcome)
        if not outcome.skipped:
            self._update(batches, shares, outcome)
        if state.scaler.is_enabled() and self._has_gradient:
            state.scaler.update()
        self._buffers.end_step()
        if outcome.skipped:
            self._buffers.undo_step()
        return outcome

    def _compute_gradients(self, batches: Sequence[Batch], shares: Sequence[Shares], outcome: Outcome) -> None:
        self._task.model.zero_grad()
        pairs = zip(batches, shares, strict=True)
        self._gradients.accumulate([functools.partial(self._forward, *pair, outcome) for pair in pairs])
        self._state.seed_for("update", self._state.num_iterations)  # from here on, every rank draws alike
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        self._has_gradient = bool(gradients)
        if gradients:
            self._state.scaler.unscale_(self._task.optimizer)
            outcome.grad_norm = self._clip(gradients)
        elif not self._warned_of_no_gradient and world().rank == 0:
            self._warned_of_no_gradient = True
            logger.warning("No parameter got a gradient at iteration %d. Is the loss detached?", outcome.iteration)

    def _forward(self, batch: Batch, shares: Shares, outcome: Outcome) -> torch.Tensor:
        state = self._state
        self._buffers.before_forward()
        state.seed_for("forward", state.num_iterations, batch.number)
        state.micro_batch, state.notes = batch, {}
        with autocast(self._settings.train):
            terms = self._weights.apply(named_terms(self._task.compute_loss(batch.data)), shares)
        loss = functools.reduce(torch.add, terms.values()) if terms else self._zero
        detached = {name: term.detach() for name, term in terms.items()}
        outcome.micro_batches.append(MicroOutcome(batch.number, batch.size, detached, state.notes))
        outcome.loss = outcome.loss + loss.detach()
        state.micro_batch, state.notes = None, {}
        return state.scaler.scale(loss)

    def _clip(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """Returns the norm before clipping, which also tells whether the gradient is finite."""
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
        if limit := self._settings.optim.clip_grad_norm:
            torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
        if limit := self._settings.optim.clip_grad_value:
            nn.utils.clip_grad_value_(self._parameters, limit)
        return norm

    def _is_finite(self, outcome: Outcome) -> bool:
        """Waits for every rank's loss, and for the device: the price of skipping a step before it is taken."""
        norm = self._zero if self._state.scaler.is_enabled() else outcome.grad_norm  # the scaler has its own skip
        return bool(sum_over_ranks(outcome.loss + norm).isfinite())

    def _update(self, batches: Sequence[Batch], shares: Sequence[Shares], outcome: Outcome) -> None:
        def closure() -> Any:
            again = Outcome(outcome.iteration, outcome.position, outcome.rates, self._zero, self._zero)
            self._compute_gradients(batches, shares, again)
            return sum_over_ranks(again.loss.clone())  # waits for every rank's part, so that all search alike

        self._task.before_update()
        if self._needs_closure:
            self._task.optimizer.step(closure)
        elif self._has_gradient:
            self._state.scaler.step(self._task.optimizer)

    def _check(self, model: nn.Module) -> None:
        if not set(self._parameters) <= set(model.parameters()):
            raise UsageError(
                "The optimizer has parameters that are not the model's, so they would be neither synced nor saved. "
                "Make them part of the module that build_model returns."
            )
        if self._needs_closure and (self._settings.train.bitwise or self._state.scaler.is_enabled()):
            raise UsageError(
                f"{type(self._task.optimizer).__name__} evaluates the loss again within a step, which works with "
                "neither fp16 nor train.bitwise. Turn those off, or choose another optimizer."
            )


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
