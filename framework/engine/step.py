"""One training step: for each optimizer, forward and backward over this rank's micro-batches, then the update."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from framework.checks.losses import LossChecks
from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.engine.losses import LossWeights, Shares, named_terms
from framework.engine.run import Run
from framework.engine.step_all_reduce_slots import StepReport
from framework.errors import UsageError, abridge, suggest
from framework.metrics.step_result import MicroBatchResult, StepResult, total
from framework.optim.fusing import prepare_fused
from framework.optim.schedules import ONLY
from framework.parallel.buffers import StepBuffers
from framework.parallel.compiling import check_accumulation
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.torch_compat import unwrapped


class Step:
    def __init__(self, run: Run) -> None:
        self._run, context = run, run.context
        if any(len(layout.micro_batches) > context.dp_size for layout in run.plan.layouts):
            check_accumulation(run.settings.train, context.device)
        self.buffers = run.parallelism.begin_training(run.weights.trained, run.optimizers.by_name.values())
        self.reports = LaggedAllReduce[StepResult](context, len(StepReport._fields))
        # Sets the scaler up, also on a rank that never gets a loss.
        run.optimizers.scaler.scale(torch.zeros((), device=context.device))
        self._phases = {
            name: Phase(run, name, optimizer, self.buffers, self.reports)
            for name, optimizer in run.optimizers.by_name.items()
        }
        self.check_nothing_is_replaced()

    def check_nothing_is_replaced(self) -> None:
        """The schedules, the reducers and the checkpoints hold on to the optimizers and the model of the start."""
        run = self._run
        if run.optimizers.by_name != {name: schedule.optimizer for name, schedule in run.optimizers.schedules.items()}:
            raise UsageError(
                "self.optimizer was assigned during training, which a resume could not do again. Return all the "
                "optimizers from build_optimizer. To thaw a part later, give the optimizer its parameters from the "
                "start, and call their requires_grad_(True). To change to another kind of optimizer, start a new run "
                "with this one as `pretrained`."
            )
        if unwrapped(run.trainer.model) is not run.weights.model:
            raise UsageError(
                "self.model was assigned after the optimizer was built, so the new model would never train. Return it "
                "from build_model, or copy its weights with self.model.load_state_dict."
            )

    def __call__(self, batches: Sequence[Batch]) -> StepResult:
        run, position = self._run, self._run.progress.samples
        layout, rates = run.plan.layout_at(position), run.optimizers.schedules.rates()
        result = StepResult(run.progress.iteration + 1, position, layout, rates, run.context.device)
        run.current.begin_step()
        if run.settings.train.skips_step(result.iteration):
            run.current.skip_step()
            run.seeder.seed_for_step("update", run.progress.iteration)  # for after_step
        batches = self._on_device(batches)
        phases = self._phases_of_this_step()
        for turn, phase in enumerate(phases):
            phase.take_turn(batches, result, turn, phases.count(phase))
        return result

    def first_loss(self, batches: Sequence[Batch]) -> float | None:
        """What the next step's `StepResult.first_loss` will be, with no backward pass and no callback."""
        phases = self._phases_of_this_step()
        if not (phases and batches):
            return None
        return self._run.parallelism.call(lambda: phases[0].first_loss(self._on_device(batches)))

    def _phases_of_this_step(self) -> list["Phase"]:
        if self._run.settings.train.skips_step(self._run.progress.iteration + 1):
            return []
        if ONLY in self._phases:
            return [self._phases[ONLY]]
        self._run.seeder.seed_for_step("phases", self._run.progress.iteration)
        names = list(self._run.trainer.phases())
        for name in names:
            if name not in self._phases:
                raise UsageError(f"phases() gave {name!r}, which is not an optimizer. {suggest(name, self._phases)}")
        return [self._phases[name] for name in names]

    def _on_device(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        if not self._run.context.on_accelerator:
            return batches
        return [batch._replace(data=to_device(batch.data, self._run.context.device)) for batch in batches]


class Phase:
    """One optimizer's part of a step."""

    def __init__(
        self, run: Run, name: str, optimizer: Optimizer, buffers: StepBuffers, reports: LaggedAllReduce[StepResult]
    ) -> None:
        self._run, self._name, self._optimizer, self._buffers = run, name, optimizer, buffers
        self._optim, self._scaler, model = run.settings.optim.part(name), run.optimizers.scaler, run.weights.trained
        self._may_skip = run.settings.train.on_nonfinite == "skip"
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._all_parameters = list(model.parameters())
        self._others = [] if name == ONLY else list(set(model.parameters()) - set(self._parameters))
        self._group_count = len(optimizer.param_groups)
        self._needs_closure = needs_closure(optimizer)
        self._loss_weights = LossWeights(run.trainer, run.context)
        self._reducer = run.parallelism.gradient_reducer(model, reports)
        self._checks = LossChecks(run.trainer, len(run.optimizers.by_name) > 1, run.refuse)

    def take_turn(self, batches: Sequence[Batch], result: StepResult, turn: int, turns: int) -> None:
        """`turn` counts among all of the step, of which this optimizer has `turns`."""
        run, self._turns = self._run, turns
        if len(self._optimizer.param_groups) != self._group_count:
            raise UsageError(
                "The optimizer has gained a parameter group during training, which a resume could not rebuild. Give "
                "it every group from the start, and unfreeze parameters with requires_grad_(True)."
            )
        self._place = (run.progress.iteration, f"turn {turn}") if turn else (run.progress.iteration,)
        with self._alone():
            counts = self._loss_weights.counts(batches, self._seed_for)
            work = list(zip(batches, self._loss_weights.shares(batches, counts, result.layout), strict=True))
            self._buffers.begin_step(will_rewind=len(batches) > 1 or self._may_skip or self._needs_closure)
            has_gradient = self._compute_gradients(work, result)
            if self._may_skip and not self._is_finite(result):
                self._buffers.undo_step()
                run.current.skip_step()
                result.skipped = True
            else:
                self._check_buffers()
                self._buffers.end_step()
                if has_gradient:
                    run.callbacks.before_update(turn)
                    self._update(work, result)
                    result.updated.append(self._name)
        if has_gradient:
            self._scaler.update()

    def first_loss(self, batches: Sequence[Batch]) -> float:
        self._place = (self._run.progress.iteration,)
        with self._alone():
            self._loss_weights.counts(batches, self._seed_for)  # a step calls it first, and it may prepare the batch
            terms, _ = self._compute_loss(batches[0])
            return total(list(terms.values()), self._run.context.device).item()

    def _check_buffers(self) -> None:
        if names := self._buffers.lost_writes():
            self._run.refuse(
                f"Each micro-batch writes its own values to the buffer {abridge(names, 4)}, and a step keeps only "
                "those of the first. For a queue or a centre, let compute_loss see the whole batch: declare "
                "loss_spans_batch = True, and write what self.all_gather gives. If the first micro-batch is enough, as "
                'for running statistics, name the buffer in its module\'s class: transient = ("name",).'
            )

    def _alone(self) -> AbstractContextManager[None]:
        return nullcontext() if self._name == ONLY else self._others_frozen()

    @contextmanager
    def _others_frozen(self) -> Iterator[None]:
        """So no gradient is computed or sent for the other optimizers' parameters."""
        held = [parameter.requires_grad_(False) for parameter in self._others if parameter.requires_grad]
        try:
            with self._run.current.in_phase(self._name):
                yield
        finally:
            for parameter in held:
                parameter.requires_grad_(True)

    def _compute_gradients(self, work: Sequence[tuple[Batch, Shares]], result: StepResult) -> bool:
        """Returns whether any parameter has one."""
        for parameter in self._all_parameters:  # as zero_grad does, without walking the modules each time
            parameter.grad = None
        self._reducer.accumulate([functools.partial(self._forward, *pair, result) for pair in work], result.layout)
        self._checks.after_backward()
        self._run.seeder.seed_for_step("update", *self._place)  # from here on, every rank draws alike
        has_gradient = any(parameter.grad is not None for parameter in self._parameters)
        if has_gradient:
            if self._scaler.is_enabled():
                with self._run.parallelism.updating():
                    self._scaler.unscale_(self._optimizer)
            for observer in self._run.callbacks.observers:
                observer.before_clipping(self._parameters)
            result.grad_norms[self._name] = self._run.parallelism.clip_gradients(self._parameters, self._optim)
        return has_gradient

    def _forward(self, batch: Batch, shares: Shares, result: StepResult) -> torch.Tensor:
        observers = self._run.callbacks.observers
        self._buffers.before_forward()
        for observer in observers:
            observer.before_forward(batch, result.position + result.layout.micro_batches[batch.number].start)
        terms, logged = self._compute_loss(batch)
        for observer in observers:
            observer.after_forward(batch, terms)
        self._checks.after_forward(terms, self._loss_weights.counted, batch)
        plain, terms = terms, self._loss_weights.apply(terms, shares)
        detached = {name: term.detach() for name, term in terms.items()}
        if not result.micro_batches:
            result.first_terms = [detached[name] if t is terms[name] else t.detach() for name, t in plain.items()]
        if self._turns > 1:  # the log has their mean
            detached = {name: term / self._turns for name, term in detached.items()}
        result.micro_batches.append(MicroBatchResult(batch.number, batch.size, detached, logged))
        return self._scaler.scale(functools.reduce(torch.add, terms.values()))

    def _compute_loss(self, batch: Batch) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The terms, and what the trainer has logged meanwhile."""
        run = self._run
        self._seed_for(batch)
        with run.numerics.forward_pass():
            loss, logged = run.current.call_with(batch, run.trainer.compute_loss)
            return named_terms(loss, run.context.device, self._name or "loss"), logged

    def _seed_for(self, batch: Batch) -> None:
        self._run.seeder.seed_for_step("forward", *self._place, batch.number)

    def _is_finite(self, result: StepResult) -> bool:
        """Waits for every rank's loss, and for the device: the price of skipping a step before it is taken."""
        norm = 0 if self._scaler.is_enabled() else result.grad_norm()  # the scaler has its own skip
        return bool(self._run.context.all_reduce_sum(result.loss() + norm).isfinite())

    def _update(self, work: Sequence[tuple[Batch, Shares]], result: StepResult) -> None:
        prepare_fused(self._optimizer)
        if self._needs_closure:
            self._scaler.step(self._optimizer, functools.partial(self._closure, work, result))
            self._buffers.end_step()
        else:
            with self._run.parallelism.updating():
                self._scaler.step(self._optimizer)

    def _closure(self, work: Sequence[tuple[Batch, Shares]], first: StepResult) -> torch.Tensor:
        again = StepResult(first.iteration, first.position, first.layout, first.rates, first.device)
        self._compute_gradients(work, again)
        # Waits for every rank's part, so that all search alike.
        return self._run.context.all_reduce_sum(again.exact_loss())


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
