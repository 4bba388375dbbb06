"""A run that checks itself: it keeps the journal of each checkpoint, and holds a resume against the one before it."""

import logging
import math
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing

import torch

from framework.checks.resume import ResumeCheck
from framework.config.identity import canonical, deciding_keys
from framework.config.settings import HashSettings
from framework.config.validation import parse_section
from framework.data.loading import Batch
from framework.device import HostCopy
from framework.engine.run import Run
from framework.engine.step import Step
from framework.metrics.step_result import StepResult
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import MOST_STEPS, Journal, JournalWriter
from framework.run_folder.json_files import Row, strict
from framework.state.rollback import no_side_effects

logger = logging.getLogger(__name__)


class Journaling:
    """Rank 0 does the work, because it has micro-batch 0 on any process count.

    A step is known by the loss of that micro-batch, and by the norm of the whole gradient.
    """

    def __init__(self, run: Run, folder: RunFolder) -> None:
        self._run, self._folder = run, folder
        self._writer: JournalWriter | None = None
        self._check: ResumeCheck | None = None
        self._on_their_way: deque[tuple[int, HostCopy]] = deque()
        self._needs_header = False
        self._has_stepped = False  # since the launch began
        self._has_own_state = bool(run.trainer.state_dict())  # on every rank, because it may be a collective
        if not run.context.is_main or not (run.settings.checkpoint.enabled or run.checkpointer.origin):
            return
        if run.checkpointer.origin is None or run.progress.iteration >= run.progress.total_iterations:
            return
        self._expect_header()
        journal = Journal.beside(run.checkpointer.origin.file)
        if journal is None or not self._fits(journal):
            logger.info("Resume check not made: no step after this checkpoint is on record.")
            self._writer = JournalWriter(folder, run.progress.checkpoint_name)
        elif not run.deviations.has_new:  # which would be the cause of any difference
            self._check = ResumeCheck(journal, run.deviations, run.provenance.code_changes, run.attributes)

    def _fits(self, journal: Journal) -> bool:
        """A kill can come between saving a checkpoint again, after an evaluation that was put off, and its journal."""
        run, header = self._run, journal.header
        if header["iter"] != run.progress.iteration + 1:
            return False
        if not self._evaluation_may_steer():
            return True
        # That evaluation may also be what the loss was waiting for, if the stop could not compute it.
        return header["evaluation_due"] == run.evaluations.is_owed(run.progress.iteration) and bool(
            journal.steps or not header["evaluation_due"]
        )

    def _evaluation_may_steer(self) -> bool:
        return self._run.evaluation_may_steer or self._has_own_state

    def before_put_off_evaluation(self, step: Step) -> None:
        """A collective. The journal's step was computed without this evaluation, which may now steer the run.

        So here alone the resume computes it the same way, and does not wait for the real step.
        """
        run, check = self._run, self._check
        if not run.context.on_main(lambda: check is not None and self._evaluation_may_steer()):
            return
        if run.context.on_main(lambda: run.attributes.has_iterators):  # which an extra call could advance for good
            self._check = None
            logger.info("Resume check not made: an evaluation that the stop had put off comes first.")
            return
        steps = run.data.loader.steps(range(run.progress.iteration, run.progress.iteration + 1), run.progress.samples)
        with closing(steps), no_side_effects(run), run.parallelism.uneven_calls():
            batches = next(steps)
            if check is not None:
                check.begin(strict(self._header(batches[0])))
            loss = step.first_loss(batches)
        if check is not None:
            check.compare(strict({"iter": run.progress.iteration + 1, "loss": loss}))
            check.end()

    def before_step(self, batches: Sequence[Batch]) -> None:
        self._has_stepped = True
        if self._needs_header:
            self._begin(batches[0])

    def after_step(self, result: StepResult) -> None:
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

    def after_save(self) -> None:
        """A checkpoint that is saved again before any step keeps its journal, while that has yet to be compared."""
        if self._run.context.is_main and (self._has_stepped or self._check is None or self._check.has_ended):
            self._writer = JournalWriter(self._folder, self._run.progress.checkpoint_name)
            self._expect_header()

    def look_ahead(self, step: Step, steps: Iterator[list[Batch]]) -> None:
        """At a clean stop, once the checkpoint is safe: compute the next step's first loss, for the resume to find.

        Every rank computes, because the loss may span the batch.
        """
        with self._run.parallelism.uneven_calls():
            self._try_next_loss(step, steps)
        self.catch_up()

    def _try_next_loss(self, step: Step, steps: Iterator[list[Batch]]) -> None:
        run = self._run
        try:
            with no_side_effects(run):
                batches = next(steps)
                if self._needs_header:
                    self._begin(batches[0])
                loss = step.first_loss(batches)
            if self._writer is not None and loss is not None:
                self._writer.add({"iter": run.progress.iteration + 1, "loss": loss})
        except Exception:  # the stop has gone well, and the step will meet the same error when it is really taken
            logger.debug("The next step's loss could not be computed for the resume check:", exc_info=True)

    def close(self) -> None:
        """However the loop ended. It does not wait for the device, which may be stuck."""
        if self._check is not None:
            self._check.end()
        if self._writer is not None:
            self._writer.flush()

    def _expect_header(self) -> None:
        self._needs_header = True
        self._run.data.loader.fingerprint_step(self._run.progress.iteration)

    def _begin(self, batch: Batch) -> None:
        header, self._needs_header = self._header(batch), False
        if self._check is not None and not self._check.has_begun and self._has_stepped:
            self._check.begin(strict(header))
        if self._writer is not None:
            self._writer.begin(header)

    def _header(self, batch: Batch) -> Row:
        run = self._run
        keys = deciding_keys(run.provenance.config, parse_section(HashSettings, run.provenance.config, "params_hash"))
        return {
            "iter": run.progress.iteration + 1,
            "config": {key: zlib.crc32(repr(canonical(value)).encode()) for key, value in keys.items()},
            "conditions": run.numerics.conditions() | self._way_of_summing(),
            "repeatable": run.numerics.is_repeatable,
            "tolerance": run.numerics.rounding_tolerance,
            "evaluation_due": run.evaluations.is_owed(run.progress.iteration),
            "size": batch.size,
            "indices": [] if batch.indices is None else batch.indices[:64].tolist(),
            "samples": batch.fingerprints or {},
            "rates": run.optimizers.schedules.rates(),
            "left_out": run.attributes.left_out,
        }

    def _way_of_summing(self) -> Row:
        """These settings change no result, and so excuse no difference. But they may change the rounding."""
        settings = self._run.settings
        return (
            {}
            if settings.train.bitwise
            else {"distributed": repr([settings.distributed.ddp, settings.distributed.shard])}
        )

    def _read_oldest(self) -> None:
        iteration, numbers = self._on_their_way.popleft()
        self._note(iteration, *numbers.read())

    def _note(self, iteration: int, loss: float, grad_norm: float) -> None:
        step: Row = {"iter": iteration, "loss": loss, "grad_norm": grad_norm}
        if self._writer is not None:
            self._writer.add(step)
        if self._check is not None and not self._check.has_ended:
            self._check.compare(step if math.isfinite(loss + grad_norm) else strict(step))
