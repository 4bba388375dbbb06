"""The work of a step: forward and backward over the micro-batches, summing over the ranks, and the update."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from framework.callbacks.runner import CallbackRunner
from framework.checks.losses import LossChecks
from framework.config.settings import OptimSettings, Settings
from framework.engine.forward import Forward, Objective, Pass
from framework.errors import UsageError
from framework.metrics.averages import exact_sum
from framework.metrics.losses import LossWeights, Shares, weighted
from framework.metrics.step_result import MicroBatchLoss, StepResult
from framework.optim.building import needs_closure
from framework.optim.fusing import prepare_fused
from framework.parallel.buffers import BufferSnapshot, StepBuffers
from framework.parallel.gathering import gather_in_order
from framework.parallel.gradient_norm import clip_gradients, gradient_norm
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.loss_scale import UnscaledGradients
from framework.parallel.reducer import GradientReducer
from framework.state.optimizers import Optimizers
from framework.state.weights import Weights
from framework.trainer_protocol import is_overridden


@dataclass
class Phase:
    """One optimizer, or several that share their backward passes, with what those need."""

    name: str
    optimizers: list[Optimizer]
    settings: list[OptimSettings]  # of each
    reducer: GradientReducer
    unscaled: UnscaledGradients
    parameters: list[nn.Parameter]
    needs_closure: bool
    loss_weights: dict[Any, LossWeights] = field(default_factory=dict)  # for each pair of a loss and a count
    # For a closure: the last backward pass of this step, and the buffers that it began with.
    last: tuple[Objective, list[Shares], BufferSnapshot] | None = None

    @property
    def gradients(self) -> list[torch.Tensor]:
        return [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]

    @property
    def with_gradients(self) -> list[Optimizer]:
        """Of a phase that has any."""
        if len(self.optimizers) == 1:
            return self.optimizers
        return [own for own in self.optimizers if any(p.grad is not None for p in _parameters_of(own))]


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updater:
    """Does what the methods of `Step` ask for. Each method is a collective."""

    def __init__(
        self,
        weights: Weights,
        optimizers: Optimizers,
        settings: Settings,
        forward: Forward,
        callbacks: CallbackRunner,
        checks: LossChecks,
        buffers: StepBuffers,
        reports: LaggedAllReduce[StepResult],
    ) -> None:
        self._forward, self._callbacks, self._checks, self.buffers = forward, callbacks, checks, buffers
        self.reports = reports  # which a reducer may send along with the gradients
        self._parallelism, self._context = forward.parallelism, forward.parallelism.context
        self._scaler, self._parameters = optimizers.scaler, list(weights.trained.parameters())
        self._is_bitwise, self._skips_nonfinite = settings.train.bitwise, settings.train.on_nonfinite == "skip"
        self._may_skip = self._skips_nonfinite or bool(callbacks.judges)
        self._scaler.scale(torch.zeros((), device=self._context.device))  # sets it up, also on a rank with no loss
        self.phases = {
            name: Phase(
                name,
                list(sharing.values()),
                list(map(settings.optim.part, sharing)),
                self._parallelism.gradient_reducer(weights.trained, reports),
                UnscaledGradients(self._scaler, self._context.device),
                [parameter for optimizer in sharing.values() for parameter in _parameters_of(optimizer)],
                any(map(needs_closure, sharing.values())),
            )
            for name, sharing in optimizers.by_phase.items()
        }

    def begin(self, result: StepResult) -> None:
        """Before each `take_step`."""
        self._result, self._applied = result, 0
        self._unapplied: set[str] = set()  # the phases that have had `backward`, and no `apply` since
        self._before_update = self.buffers.snapshot() if self._may_skip else None

    def drop_gradients(self) -> None:
        """As `zero_grad` does, without walking the modules each time."""
        for parameter in self._parameters:
            parameter.grad = None

    def end(self) -> None:
        for phase in self.phases.values():
            phase.last = None
            if phase.name in self._unapplied:
                phase.unscaled.give_up()

    def map(self, calls: Pass) -> list[Any]:
        self.buffers.begin_passes(len(calls.batches))
        with self._parallelism.uneven_calls(), _gradients_kept(self._parameters):
            results = list(self._forward.map(calls, self.buffers))
        self.buffers.end_passes()
        self._result.logged += [(batch.size, logged) for batch, (_, logged) in zip(calls.batches, results, strict=True)]
        return [result for result, _ in results]

    def gather(self, by_number: Mapping[int, Any]) -> list[Any]:
        return gather_in_order(by_number, self._context)

    def update(self, objective: Objective) -> bool:
        phase = self.phases[objective.phase]
        if phase.name in self._unapplied:  # if that earlier pass has overflowed in fp16, this update is skipped too
            self.backward(objective)
            return self.apply(phase.name)
        with self._forward.in_phase(phase.name):
            self._backward(phase, objective)
            return self._apply(phase)

    def backward(self, objective: Objective) -> None:
        """The user's code comes next, and may read the gradients and keep them."""
        phase = self.phases[objective.phase]
        with self._forward.in_phase(phase.name):
            self._backward(phase, objective)
        if phase.reducer.reuses_memory:
            for parameter in phase.parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        phase.unscaled.unscale(phase.gradients)
        self._unapplied.add(phase.name)

    def grad_norm(self, phase: str) -> torch.Tensor:
        gradients, device = self.phases[phase].gradients, self._context.device
        return gradient_norm(gradients, device, self._is_bitwise) if gradients else torch.zeros((), device=device)

    def apply(self, phase: str) -> bool:
        """The gradients may also be the user's own work, as in an evolution strategy."""
        own = self.phases[phase]
        if phase not in self._unapplied and (not own.gradients or (own.needs_closure and own.last is None)):
            raise UsageError("step.apply has no gradients to apply. Call step.backward first, or use step.update.")
        own.unscaled.scale_again(own.gradients)
        with self._forward.in_phase(phase):
            return self._apply(own)

    # The backward pass.

    def _backward(self, phase: Phase, objective: Objective) -> None:
        losses, result = objective.losses, self._result
        kind = (_name_of(losses.function), _name_of(objective.count)) if is_overridden(objective.count) else None
        weights = phase.loss_weights.get(kind) or phase.loss_weights.setdefault(kind, LossWeights(self._context))
        shares = weights.shares(losses.batches, self._forward.counts(objective), result.layout)
        self._checks.before_backward(losses.function, objective.count, weights.counted)
        if phase.needs_closure:
            phase.last = objective, shares, self.buffers.snapshot()
        self._sum_gradients(phase, objective, shares, result)

    def _sum_gradients(self, phase: Phase, objective: Objective, shares: Sequence[Shares], result: StepResult) -> None:
        result.backwards.append(phase.name)
        forwards = [functools.partial(self._loss, objective, *pair, result) for pair in enumerate(shares)]
        waiting = [(p, p.grad) for name in self._unapplied - {phase.name} for p in self.phases[name].parameters]
        self.drop_gradients()
        self.buffers.begin_passes(len(forwards))
        phase.reducer.accumulate(forwards, result.layout)
        self._checks.after_backward()
        self.buffers.end_passes()
        for parameter, gradient in waiting:  # for the `apply` of another phase
            parameter.grad = gradient
        self._forward.seeder.seed_for_step("update", *objective.losses.place)  # from here on, every rank draws alike

    def _loss(self, objective: Objective, index: int, shares: Shares, result: StepResult) -> torch.Tensor:
        """One micro-batch's part of the step's loss."""
        batch, observers = objective.losses.batches[index], self._callbacks.observers
        self.buffers.before_forward()
        for observer in observers:
            observer.before_forward(batch, result.position + result.layout.micro_batches[batch.number].start)
        terms, logged = self._forward.loss(objective, index)
        for observer in observers:
            observer.after_forward(batch, terms)
        self._checks.after_forward(terms, objective.phase, batch.size, objective.losses.inputs[index])
        parts = weighted(terms, shares)
        detached = {name: part.detach() for name, part in parts.items()}
        if not result.losses:
            result.first_terms = [detached[name] if t is parts[name] else t.detach() for name, t in terms.items()]
        result.losses.append(MicroBatchLoss(batch.number, len(result.backwards) - 1, detached))
        result.logged.append((batch.size, logged))
        return self._scaler.scale(functools.reduce(torch.add, parts.values()))

    # The update.

    def _apply(self, phase: Phase) -> bool:
        result, gradients = self._result, phase.gradients
        if gradients:
            if self._scaler.is_enabled():
                with self._parallelism.updating():
                    for optimizer in phase.with_gradients:
                        self._scaler.unscale_(optimizer)
            self._clip(phase, gradients, result)
        is_skipped = self._skips_nonfinite and not self._is_finite()
        if gradients and self._callbacks.judges and not is_skipped:
            is_skipped = self._is_spike(phase)
        if is_skipped and self._before_update is not None:
            self._before_update.restore()
            result.skipped = True
        elif gradients:
            self._callbacks.call("before_update", update=self._applied)
            self._step_optimizer(phase)
            result.updated.append(phase.name)
        if gradients:
            self._scaler.update()
        if self._may_skip and not is_skipped:
            self._before_update = self.buffers.snapshot()
        self._applied += 1
        self._unapplied.discard(phase.name)
        return bool(gradients) and not is_skipped

    def _clip(self, phase: Phase, gradients: list[torch.Tensor], result: StepResult) -> None:
        for observer in self._callbacks.observers:
            observer.before_clipping(phase.parameters)
        device, exact = self._context.device, self._is_bitwise
        if len(phase.settings) == 1 or len({(own.clip_grad_norm, own.clip_grad_value) for own in phase.settings}) == 1:
            result.grad_norms[phase.name] = clip_gradients(gradients, phase.settings[0], device, exact)
            return
        result.grad_norms[phase.name] = gradient_norm(gradients, device, exact)
        for optimizer, settings in zip(phase.optimizers, phase.settings, strict=True):  # each has a limit of its own
            if own := [parameter.grad for parameter in _parameters_of(optimizer) if parameter.grad is not None]:
                clip_gradients(own, settings, device, exact)

    def _is_finite(self) -> bool:
        """Waits for every rank's loss, and for the device: the price of skipping a step before it is taken."""
        norm = 0 if self._scaler.is_enabled() else self._result.grad_norm()  # the scaler has its own skip
        return bool(self._context.all_reduce_sum(self._result.loss() + norm).isfinite())

    def _is_spike(self, phase: Phase) -> bool:
        """Waits for every rank's loss too. Its parts are added exactly, so that no process count decides otherwise."""
        result = self._result
        last = max((number for number, name in enumerate(result.backwards) if name == phase.name), default=None)
        mine = [float(term) for micro in result.losses if micro.backward == last for term in micro.terms.values()]
        terms, norms = zip(*self._context.gather_shares((mine, float(result.grad_norms[phase.name]))), strict=True)
        loss = exact_sum(chain.from_iterable(terms))
        reason = self._callbacks.why_to_skip(phase.name, loss, norms[0])
        if not math.isfinite(loss + norms[0]):  # which is for train.on_nonfinite, or for fp16's loss scale
            return False
        if reason:
            result.spike, result.wants_row = reason, True
        return reason is not None

    def _step_optimizer(self, phase: Phase) -> None:
        if phase.last is None:
            with self._parallelism.updating():
                for optimizer in phase.with_gradients:
                    prepare_fused(optimizer)
                    self._scaler.step(optimizer)
            return
        after = self.buffers.snapshot()
        phase.optimizers[0].step(functools.partial(self._closure, phase, *phase.last))  # type: ignore[arg-type]
        after.restore()

    def _closure(
        self, phase: Phase, objective: Objective, shares: list[Shares], buffers: BufferSnapshot
    ) -> torch.Tensor:
        """The same loss again, for a line search. Waits for every rank's part, so that all search alike."""
        first = self._result
        again = StepResult(first.iteration, first.position, first.layout, first.rates, first.device)
        buffers.restore()
        self._sum_gradients(phase, objective, shares, again)
        if gradients := phase.gradients:
            self._clip(phase, gradients, again)
        return self._context.all_reduce_sum(again.exact_loss())

    def before_optimizer_steps(self, optimizer: Optimizer) -> None:
        """For one that `take_step` steps by itself. That is allowed where `apply` would do nothing else."""
        stepped = set(_parameters_of(optimizer))
        for phase in self.phases.values():
            if stepped.isdisjoint(phase.parameters):
                continue
            passed_over = {
                "clipping": any(own.clip_grad_norm or own.clip_grad_value for own in phase.settings),
                "fp16's loss scale": self._scaler.is_enabled(),
                "train.on_nonfinite": self._skips_nonfinite,
                "skip_spikes": self._callbacks.judges,
                "before_update": self._callbacks.is_heard("before_update"),
            }
            if names := [name for name, is_wanted in passed_over.items() if is_wanted]:
                raise UsageError(
                    f"take_step steps the optimizer by itself, which passes over {names[0]}. Call step.apply() instead."
                )
            for own in phase.optimizers:
                prepare_fused(own)
            self._result.updated.append(phase.name)


@contextmanager
def _gradients_kept(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """A function of `step.map` may call `backward` for the gradient of an input. The weights' would be this rank's."""
    held = {parameter: parameter.grad for parameter in parameters}
    for parameter in held:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in held.items():
            parameter.grad = gradient


def _name_of(function: Any) -> str:
    """The same on every rank and in every step, even for a lambda that each step makes anew."""
    function = function.func if isinstance(function, functools.partial) else function
    code = getattr(function, "__code__", None)
    return type(function).__name__ if code is None else f"{code.co_name}:{code.co_firstlineno}"
