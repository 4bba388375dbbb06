"""One training step: for each optimizer, forward and backward over this rank's micro-batches, then the update."""

import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.distributed.ballot import Ballot
from framework.distributed.collectives import copy_from_rank_zero, sum_over_ranks
from framework.distributed.context import world
from framework.engine.acceleration import check_accumulation
from framework.engine.bitwise import BitwiseGradients
from framework.engine.buffers import StepBuffers
from framework.engine.gradients import DistributedGradients, Gradients, LocalGradients
from framework.engine.losses import LossWeights, Shares, named_terms
from framework.engine.numerics import forward_pass
from framework.engine.outcome import MicroOutcome, Outcome, total
from framework.engine.state import RunState
from framework.errors import UsageError, suggest
from framework.optim.fusing import prepare_fused
from framework.optim.schedules import ONLY, by_name

logger = logging.getLogger(__name__)


class Step:
    def __init__(self, state: RunState) -> None:
        self._state, model = state, state.weights.trained
        if any(len(layout.micro_batches) > world().size for layout in state.feed.layouts.values()):
            check_accumulation(state.settings.train)
        copy_from_rank_zero(model.parameters())  # waits for rank 0's weights
        self.buffers = buffers = StepBuffers(model)
        state.scaler.scale(torch.zeros((), device=world().device))  # sets it up, on a rank that never gets a loss too
        optimizers = by_name(state.task.optimizer)
        self.ballot = Ballot[Outcome]()
        self._phases = {name: Phase(state, name, each, buffers, self.ballot) for name, each in optimizers.items()}

    def __call__(self, batches: Sequence[Batch]) -> Outcome:
        state, layout = self._state, self._state.feed.layout_at(self._state.num_samples)
        outcome = Outcome(state.num_iterations + 1, state.num_samples, layout, state.schedules.rates())
        state.notes, batches = {}, _on_device(batches)
        for turn, phase in enumerate(self._phases_of_this_step()):
            phase.run(batches, outcome, turn)
        if not outcome.skipped:
            state.weights.after_update()
        return outcome

    def first_loss(self, batches: Sequence[Batch]) -> float | None:
        """What the next step's `Outcome.first_loss` will be, with no backward pass and no callback."""
        phases = self._phases_of_this_step()
        return phases[0].first_loss(_on_device(batches)) if phases and batches else None

    def _phases_of_this_step(self) -> list["Phase"]:
        if ONLY in self._phases:
            return [self._phases[ONLY]]
        self._state.seed_for("phases", self._state.num_iterations)
        names = list(self._state.task.phases())
        for name in names:
            if name not in self._phases:
                raise UsageError(f"phases() gave {name!r}, which is no optimizer. {suggest(name, self._phases)}")
        return [self._phases[name] for name in names]


def _on_device(batches: Sequence[Batch]) -> Sequence[Batch]:
    device = world().device
    return (
        batches if device.type == "cpu" else [batch._replace(data=to_device(batch.data, device)) for batch in batches]
    )


class Phase:
    """One optimizer's part of a step."""

    def __init__(
        self, state: RunState, name: str, optimizer: Optimizer, buffers: StepBuffers, ballot: Ballot[Outcome]
    ) -> None:
        self._state, self._name, self._optimizer, self._buffers = state, name, optimizer, buffers
        self._train, self._optim, model = state.settings.train, state.settings.optim.part(name), state.weights.trained
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._all_parameters = list(model.parameters())
        self._others = [] if name == ONLY else list(set(model.parameters()) - set(self._parameters))
        self._group_count = len(optimizer.param_groups)
        self._needs_closure = needs_closure(optimizer)
        self._loss_weights = LossWeights(state.task)
        self._warned_of_no_gradient = False
        self._gradients: Gradients
        if self._train.bitwise:
            self._gradients = BitwiseGradients(model)
        elif world().size > 1:
            self._gradients = DistributedGradients(model, ballot, state.settings.distributed.ddp)
        else:
            self._gradients = LocalGradients()

    def run(self, batches: Sequence[Batch], outcome: Outcome, turn: int) -> None:
        state, may_skip = self._state, self._train.on_nonfinite == "skip"
        if len(self._optimizer.param_groups) != self._group_count:
            raise UsageError(
                "The optimizer has gained a parameter group during training, which a resume could not rebuild. Give "
                "it every group from the start, and thaw parameters with requires_grad_(True)."
            )
        self._place = (state.num_iterations, f"turn {turn}") if turn else (state.num_iterations,)
        with self._alone():
            counts = self._loss_weights.counts(batches, self._seed_for)
            work = list(zip(batches, self._loss_weights.shares(batches, counts, outcome.layout), strict=True))
            self._buffers.begin_step(will_rewind=len(batches) > 1 or may_skip or self._needs_closure)
            has_gradient = self._compute_gradients(work, outcome)
            skip = may_skip and not self._is_finite(outcome)
            if skip:
                self._buffers.undo_step()
                outcome.skipped = True
            else:
                self._buffers.end_step()
            if has_gradient and not skip:
                state.task.before_update()
                self._update(work, outcome)
                outcome.updated.append(self._name)
        if has_gradient:
            state.scaler.update()

    def first_loss(self, batches: Sequence[Batch]) -> float:
        self._place = (self._state.num_iterations,)
        with self._alone():
            self._loss_weights.counts(batches, self._seed_for)  # a step calls it first, and it may prepare the batch
            return total(list(self._compute_loss(batches[0], {}).values())).item()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """The other optimizers' parameters are frozen meanwhile, so no gradient is computed or sent for them."""
        held = [parameter.requires_grad_(False) for parameter in self._others if parameter.requires_grad]
        self._state.phase = self._name or None
        try:
            yield
        finally:
            self._state.phase = None
            for parameter in held:
                parameter.requires_grad_(True)

    def _compute_gradients(self, work: Sequence[tuple[Batch, Shares]], outcome: Outcome) -> bool:
        """Returns whether any parameter has one."""
        for parameter in self._all_parameters:  # as zero_grad does, without walking the modules each time
            parameter.grad = None
        self._gradients.accumulate([functools.partial(self._forward, *pair, outcome) for pair in work], outcome.layout)
        self._state.seed_for("update", *self._place)  # from here on, every rank draws alike
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if gradients:
            self._state.scaler.unscale_(self._optimizer)
            outcome.grad_norms[self._name] = self._clip(gradients)
        elif not self._warned_of_no_gradient and world().rank == 0:
            self._warned_of_no_gradient = True
            logger.warning("No parameter got a gradient at iteration %d. Is the loss detached?", outcome.iteration)
        return bool(gradients)

    def _forward(self, batch: Batch, shares: Shares, outcome: Outcome) -> torch.Tensor:
        self._buffers.before_forward()
        notes: dict[str, Any] = {}
        terms = self._compute_loss(batch, notes)
        if not outcome.micro_batches:
            outcome.first_terms = [term.detach() for term in terms.values()]
        terms = self._loss_weights.apply(terms, shares)
        detached = {name: term.detach() for name, term in terms.items()}
        outcome.micro_batches.append(MicroOutcome(batch.number, batch.size, detached, notes))
        return self._state.scaler.scale(functools.reduce(torch.add, terms.values()))

    def _compute_loss(self, batch: Batch, notes: dict[str, Any]) -> dict[str, torch.Tensor]:
        """`notes` takes what the trainer logs meanwhile."""
        state, notes_of_step = self._state, self._state.notes
        self._seed_for(batch)
        state.batch, state.notes = batch, notes
        try:
            with forward_pass(self._train):
                return named_terms(state.task.compute_loss(batch.data), self._name or "loss")
        finally:
            state.batch, state.notes = None, notes_of_step

    def _seed_for(self, batch: Batch) -> None:
        self._state.seed_for("forward", *self._place, batch.number)

    def _clip(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """Returns the norm before clipping, which also tells whether the gradient is finite."""
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
        if limit := self._optim.clip_grad_norm:
            torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
        if limit := self._optim.clip_grad_value:
            nn.utils.clip_grad_value_(self._parameters, limit)
        return norm

    def _is_finite(self, outcome: Outcome) -> bool:
        """Waits for every rank's loss, and for the device: the price of skipping a step before it is taken."""
        norm = 0 if self._state.scaler.is_enabled() else outcome.grad_norm()  # the scaler has its own skip
        return bool(sum_over_ranks(outcome.loss() + norm).isfinite())

    def _update(self, work: Sequence[tuple[Batch, Shares]], outcome: Outcome) -> None:
        def closure() -> torch.Tensor:
            again = Outcome(outcome.iteration, outcome.position, outcome.layout, outcome.rates)
            self._compute_gradients(work, again)
            return sum_over_ranks(again.loss().clone())  # waits for every rank's part, so that all search alike

        prepare_fused(self._optimizer)
        if self._needs_closure:
            self._state.scaler.step(self._optimizer, closure)
            self._buffers.end_step()
        else:
            self._state.scaler.step(self._optimizer)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
