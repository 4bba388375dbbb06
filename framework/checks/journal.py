"""A run that checks itself: it keeps the journal of each checkpoint, and holds a resume against the one before it."""

import logging
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import torch

from framework.checks.first_steps import RECORDED_STEPS, FirstSteps
from framework.checks.resume import ResumeCheck
from framework.config.identity import canonical, deciding_keys
from framework.config.settings import HashSettings, Settings
from framework.config.validation import parse_section
from framework.data.loading import Batch
from framework.device import HostCopy
from framework.metrics.step_result import StepResult
from framework.parallel.numerics import Numerics
from framework.parallel.parallelism import Parallelism
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL, MOST_STEPS, Journal, JournalWriter
from framework.run_folder.json_files import Row, strict
from framework.state.rollback import Rollback
from framework.state.run_state import RunState

FirstLoss = Callable[[Sequence[Batch]], float | None]  # of the next step, if it had these micro-batches

logger = logging.getLogger(__name__)


class Journaling:
    """Rank 0 does the work, because it has micro-batch 0 on any process count.

    A step is known by the loss of that micro-batch, and by the norm of the whole gradient.
    """

    def __init__(
        self,
        state: RunState,
        settings: Settings,
        numerics: Numerics,
        parallelism: Parallelism,
        rollback: Rollback,
        folder: RunFolder,
    ) -> None:
        self._state, self._progress, self._loader = state, state.progress, state.data.loader
        self._numerics, self._parallelism, self._context = numerics, parallelism, parallelism.context
        self._rollback, self._folder = rollback, folder
        self._writer: JournalWriter | None = None
        self._check: ResumeCheck | None = None
        self._on_their_way: deque[tuple[int, HostCopy]] = deque()
        self.trial_evaluation: Mapping[str, float] = {}  # of a batch on each rank, which the launch began with
        self._needs_header = False
        self._has_stepped = False  # since the launch began
        self._evaluation_may_steer = state.evaluation_may_steer()
        if self._context.is_main and state.origin and self._progress.iteration < self._progress.total_iterations:
            self._open(Journal.beside(state.origin.file))
        self._first_steps: FirstSteps | None = None
        if self._progress.iteration == 0:
            self.record_first_steps(folder.first_steps.name, RECORDED_STEPS)

    def record_first_steps(self, name: str, count: int) -> None:
        """So many from here on, in a file of the run's folder, whatever is saved meanwhile."""
        if self._context.is_main:
            self._first_steps = FirstSteps(self._state, JournalWriter(self._folder, name), count)
            self._expect_header()

    def _open(self, journal: Journal | None) -> None:
        state = self._state
        self._expect_header()
        if journal is None or not self._fits(journal):
            if not state.stage.has_just_begun:
                logger.info("Resume check not made: no step after this checkpoint is on record.")
            self._writer = self._writer_beside_checkpoint()
        elif not state.deviations.has_new:  # which would be the cause of any difference
            self._check = ResumeCheck(journal, state.deviations, state.provenance.code_changes, state.attributes)

    def _fits(self, journal: Journal) -> bool:
        """A kill can come between saving a checkpoint again, after an evaluation that was put off, and its journal."""
        iteration, was_due = self._progress.iteration, journal.header["evaluation_due"]
        if journal.header["iter"] != iteration + 1:
            return False
        if not self._evaluation_may_steer:
            return True
        # That evaluation may also be what the loss was waiting for, if the stop could not compute it.
        return was_due == self._state.evaluations.is_owed(iteration) and bool(journal.steps or not was_due)

    def before_put_off_evaluation(self, first_loss: FirstLoss) -> None:
        """A collective. The journal's step was computed without this evaluation, which may now steer the run.

        So here alone the resume computes it the same way, and does not wait for the real step.
        """
        check, iteration = self._check, self._progress.iteration
        if not self._context.on_main(lambda: check is not None and self._evaluation_may_steer):
            return
        if self._context.on_main(lambda: self._state.attributes.has_iterators):  # an extra call could advance one
            self._check = None
            logger.info("Resume check not made: an evaluation that the stop had put off comes first.")
            return
        steps = self._loader.steps(range(iteration, iteration + 1), self._progress.samples)
        with closing(steps), self._rollback.no_side_effects():
            batches = next(steps)
            if check is not None:
                check.begin(strict(self._header(batches[0])))
            loss = first_loss(batches)
        if check is not None:
            check.compare(strict({"iter": iteration + 1, "loss": loss or 0.0}))
            check.end()

    def before_step(self, batches: Sequence[Batch]) -> None:
        self._has_stepped = True
        if self._needs_header:
            self._begin(batches[0])

    def after_step(self, result: StepResult) -> None:
        if self._first_steps is not None and self._first_steps.is_open:
            self._first_steps.add(result)
        is_checking = self._check is not None and not self._check.has_ended
        if not (is_checking or (self._writer is not None and self._writer.steps < MOST_STEPS)):
            return
        loss = result.first_loss()
        if loss.is_cpu:
            self._note(result.iteration, loss.item(), result.grad_norm().item())
            return
        self._on_their_way.append((result.iteration, HostCopy(torch.stack([loss, result.grad_norm()]))))
        while self._on_their_way and self._on_their_way[0][1].has_arrived():
            self._read_oldest()

    def catch_up(self) -> None:
        """Take in every step so far, and write it down. Waits for the device."""
        while self._on_their_way:
            self._read_oldest()
        if self._writer is not None:
            self._writer.flush()
        if self._first_steps is not None:
            self._first_steps.flush(waits=True)

    def before_save(self) -> JournalWriter | None:
        """Returns the new checkpoint's journal.

        A checkpoint that is saved again before any step keeps its journal, while that has yet to be compared.
        """
        if self._context.is_main and (self._has_stepped or self._check is None or self._check.has_ended):
            self._writer = self._writer_beside_checkpoint()
            self._expect_header()
            return self._writer
        return None

    def look_ahead(self, first_loss: FirstLoss, steps: Iterator[list[Batch]]) -> None:
        """At a clean stop, once the checkpoint is safe: compute the next step's first loss, for the resume to find.

        Every rank computes, because the loss may span the batch.
        """
        batches = loss = None
        with self._parallelism.uneven_calls(), _errors_left_to_the_step(), self._rollback.no_side_effects():
            with _errors_left_to_the_step():
                batches = next(steps)
                if self._needs_header:
                    self._begin(batches[0])
            if not self._context.all_reduce_max(batches is None)[0]:  # waits for every rank's batches
                loss = first_loss(batches or ())
        if self._writer is not None and loss is not None:
            self._writer.add({"iter": self._progress.iteration + 1, "loss": loss})
        self.catch_up()

    def close(self) -> None:
        """However the loop ended. It does not wait for the device, which may be stuck."""
        if self._check is not None:
            self._check.end()
        if self._writer is not None:
            self._writer.flush()
        if self._first_steps is not None:
            self._first_steps.flush(waits=False)

    def _writer_beside_checkpoint(self) -> JournalWriter:
        return JournalWriter(self._folder, f"{self._progress.checkpoint_name}/{JOURNAL}")

    def _expect_header(self) -> None:
        self._needs_header = True
        self._loader.fingerprint_step(self._progress.iteration)

    def _begin(self, batch: Batch) -> None:
        header, self._needs_header = self._header(batch), False
        if self._check is not None and not self._check.has_begun and self._has_stepped:
            self._check.begin(strict(header))
        if self._writer is not None:
            self._writer.begin(header)
        if self._first_steps is not None and not self._first_steps.has_begun:
            self._first_steps.begin(header | {"evaluation": dict(self.trial_evaluation)})

    def _header(self, batch: Batch) -> Row:
        state, config, iteration = self._state, self._state.provenance.config, self._progress.iteration
        keys = deciding_keys(config, parse_section(HashSettings, config, "params_hash"))
        return {
            "iter": iteration + 1,
            "config": {key: zlib.crc32(repr(canonical(value)).encode()) for key, value in keys.items()},
            "conditions": self._numerics.conditions(),
            "repeatable": self._numerics.is_repeatable,
            "tolerance": self._numerics.rounding_tolerance,
            "evaluation_due": state.evaluations.is_owed(iteration),
            "size": batch.size,
            "indices": [] if batch.indices is None else batch.indices[:64].tolist(),
            "samples": batch.fingerprints or {},
            "rates": state.optimizers.schedules.rates(),
            "left_out": state.attributes.left_out,
        }

    def _read_oldest(self) -> None:
        iteration, numbers = self._on_their_way.popleft()
        self._note(iteration, *numbers.read())

    def _note(self, iteration: int, loss: float, grad_norm: float) -> None:
        step: Row = {"iter": iteration, "loss": loss, "grad_norm": grad_norm}
        if self._writer is not None:
            self._writer.add(step)
        if self._check is not None and not self._check.has_ended:
            self._check.compare(step if math.isfinite(loss + grad_norm) else strict(step))


@contextmanager
def _errors_left_to_the_step() -> Iterator[None]:
    """The stop has gone well, and the step will meet the same error when it is really taken."""
    try:
        yield
    except Exception:
        logger.debug("The next step's loss could not be computed for the resume check:", exc_info=True)
