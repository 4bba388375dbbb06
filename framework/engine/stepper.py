"""Calling the trainer's `take_step`: for an iteration of the run, or as a rehearsal."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from framework.config.settings import TrainSettings
from framework.data.loading import Batch
from framework.data.transfer import to_device
from framework.distributed.context import ProcessContext
from framework.engine.forward import Forward, Objective, Pass
from framework.engine.rehearsal import Reached, Rehearsal
from framework.engine.step import Step
from framework.engine.step_guard import RanksParted, StepGuard
from framework.engine.updater import Updater
from framework.metrics.step_result import StepResult, total
from framework.optim.schedules import ONLY
from framework.state.run_state import RunState
from framework.trainer_protocol import TrainerProtocol, is_overridden

# Around a step of the user's, the ranks compare their buffers in the first steps of a launch, and then now and again.
_FIRST_STEPS, _EVERY = 3, 100


def has_own_step(trainer: TrainerProtocol) -> bool:
    return is_overridden(type(trainer).take_step)


class Stepper:
    """Every method is a collective, unless it says otherwise."""

    def __init__(self, trainer: TrainerProtocol, state: RunState, settings: TrainSettings, forward: Forward) -> None:
        self._trainer, self._settings, self._forward = trainer, settings, forward
        self._progress, self._plan, self._current = state.progress, state.plan, state.current
        self._weights, self._optimizers = state.weights, state.optimizers
        self._context, self.has_own_step, self._taken = forward.parallelism.context, has_own_step(trainer), 0

    def take(self, batches: Sequence[Batch], updater: Updater) -> StepResult:
        position, rates = self._progress.samples, self._optimizers.schedules.rates()
        layout, device = self._plan.layout_at(position), self._context.device
        result = StepResult(self._progress.iteration + 1, position, layout, rates, device)
        self._current.begin_step()
        if self._settings.skips_step(result.iteration):
            self._current.step_skipped = True
            self._forward.seeder.seed_for_step("update", self._progress.iteration)  # for after_step
            return result
        self._taken += 1
        guard = self._guard(self._context, self._taken <= _FIRST_STEPS or self._taken % _EVERY == 0)
        updater.begin(result)
        if guard is not None:  # a resumed run would not have the last step's
            updater.drop_gradients()
        self._call_take_step(batches, updater, guard)
        updater.end()
        if guard is not None:
            result.logged_by_step, result.samples = dict(self._current.logged), sum(batch.size for batch in batches)
            result.wants_row |= bool(self._context.all_reduce_max(self._current.has_row)[0])
        self._current.step_skipped = result.skipped
        return result

    def _call_take_step(self, batches: Sequence[Batch], work: Updater | Rehearsal, guard: StepGuard | None) -> None:
        trainer, iteration = self._trainer, self._progress.iteration
        step = Step(trainer, self._on_device(batches), iteration, work, guard)
        if guard is not None or ONLY not in work.phases:  # otherwise no code of the user's runs before a micro-batch
            self._forward.seeder.seed_for_step("phases", iteration)
        if guard is None:
            type(trainer).take_step(trainer, step)
            return
        with guard.around_take_step(work.before_optimizer_steps):
            type(trainer).take_step(trainer, step)

    def _guard(self, context: ProcessContext, compares_buffers: bool) -> StepGuard | None:
        if not self.has_own_step:
            return None
        return StepGuard(self._weights.all_models, self._forward, context, self._progress.iteration, compares_buffers)

    def _on_device(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        if not self._context.on_accelerator:
            return batches
        return [batch._replace(data=to_device(batch.data, self._context.device)) for batch in batches]

    # Outside a step. The caller puts back what these change.

    def rehearse(self, batches: Sequence[Batch], at_backward: Callable[[Objective], None], alone: bool = False) -> None:
        """Runs the next step with these micro-batches, up to its first backward pass, and calls `at_backward` there.

        With `alone`, this rank does so by itself, and the call is no collective.
        """
        if self._settings.skips_step(self._progress.iteration + 1) and not alone:
            return
        context = ProcessContext(self._context.device) if alone else self._context
        guard, models = self._guard(context, compares_buffers=False), self._weights.all_models
        rehearsal = Rehearsal(self._optimizers.by_phase, models, self._forward, guard, context, at_backward)
        try:
            with suppress(Reached):
                self._call_take_step(batches, rehearsal, guard)
        except Exception as error:
            if guard is not None and not (rehearsal.has_reached_backward or isinstance(error, RanksParted)):
                with suppress(RanksParted):
                    guard.meet("an error")  # or the other ranks would wait for this one
            raise

    def objectives(self, batches: Sequence[Batch], alone: bool = False) -> list[Objective]:
        """Each optimizer's, for the default step. Of a step of the user's, only the first can be known."""
        if self.has_own_step:
            reached: list[Objective] = []
            self.rehearse(batches, reached.append, alone)
            return reached
        batches = self._on_device(batches)
        losses = Pass(self._trainer.compute_loss, batches, [batch.data for batch in batches], (0,))
        return [Objective(losses, self._trainer.loss_count, name) for name in self._optimizers.by_phase]

    def first_loss(
        self, batches: Sequence[Batch], measure: Callable[[Objective], float | None] | None = None
    ) -> float | None:
        """What the next step's `StepResult.first_loss` will be, or what `measure` gives in its place."""
        found: list[float | None] = [None]

        def at_backward(objective: Objective) -> None:
            try:
                found.append((measure or self.loss_of)(objective))
            finally:  # before the user's code goes on, which may change shards that another rank still needs
                self._forward.parallelism.wait_for_calls()

        self.rehearse(batches, at_backward)
        return found[-1]

    def loss_of(self, objective: Objective) -> float | None:
        """That of this rank's first micro-batch, with no backward pass. No collective."""
        if not objective.losses.batches:
            return None

        def compute() -> float:
            with self._forward.in_phase(objective.phase):
                self._forward.counts(objective)
                terms, _ = self._forward.loss(objective, 0)
            return total(list(terms.values()), self._context.device).item()

        return self._forward.parallelism.call(compute)
