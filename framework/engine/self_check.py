"""A run that checks itself: it keeps the journal of each checkpoint, and holds a resume against the one before it."""

import logging
import math
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from framework.config.identity import canonical, deciding_keys
from framework.config.settings import HashSettings
from framework.config.validation import parse_section
from framework.data.loading import Batch
from framework.device import HostCopy
from framework.distributed.collectives import on_rank_zero
from framework.distributed.context import world
from framework.engine.attributes import attributes_kept, describe_attributes, has_iterators
from framework.engine.buffers import Buffers
from framework.engine.numerics import describe_conditions, is_repeatable, rounding_tolerance
from framework.engine.outcome import Outcome
from framework.engine.resume_check import ResumeCheck
from framework.engine.state import RunState
from framework.engine.step import Step
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import MOST_STEPS, Journal, JournalWriter
from framework.run_folder.json_files import Row, strict
from framework.seeding import generators_kept

logger = logging.getLogger(__name__)


class SelfCheck:
    """Rank 0 does the work, because it has micro-batch 0 on any process count.

    A step is known by the loss of that micro-batch, and by the norm of the whole gradient.
    """

    def __init__(self, state: RunState, folder: RunFolder) -> None:
        self._state, self._folder = state, folder
        self._writer: JournalWriter | None = None
        self._check: ResumeCheck | None = None
        self._on_their_way: deque[tuple[int, HostCopy]] = deque()
        self._needs_header = False
        self.has_news = False  # whether a step was taken since the launch began
        self._has_own_state = bool(state.task.state_dict())  # on every rank, because it may be a collective
        if world().rank != 0 or not (state.settings.checkpoint.enabled or state.origin):
            return
        self._attributes_at_launch = describe_attributes(state.task)
        if state.origin is None or state.num_iterations >= state.total_iterations:
            return
        self._expect_header()
        journal = Journal.beside(state.origin)
        if journal is None or not self._fits(journal):
            logger.info("Resume check not made: no step after this checkpoint is on record.")
            self._writer = JournalWriter(folder, state.checkpoint_name)
        elif not state.deviations.has_new:  # which would be the cause of any difference
            self._check = ResumeCheck(journal, state.deviations, state.code_changes)

    def _fits(self, journal: Journal) -> bool:
        """A kill can come between saving a checkpoint again, after an evaluation that was put off, and its journal."""
        state, header = self._state, journal.header
        if header["iter"] != state.num_iterations + 1:
            return False
        if not self._evaluation_may_steer():
            return True
        # That evaluation may also be what the loss was waiting for, if the stop could not compute it.
        return header["evaluation_due"] == state.books.evaluation_due and bool(
            journal.steps or not header["evaluation_due"]
        )

    def _evaluation_may_steer(self) -> bool:
        task = self._state.task
        has_callback = getattr(task.after_evaluation, "__qualname__", "") != "Trainer.after_evaluation"
        return has_callback or self._state.schedules.follow_metric or self._has_own_state

    def before_put_off_evaluation(self, step: Step) -> None:
        """A collective. The journal's step was computed without this evaluation, which may now steer the run.

        So here alone the resume computes it the same way, and does not wait for the real step.
        """
        state, check = self._state, self._check
        if not on_rank_zero(lambda: check is not None and self._evaluation_may_steer()):
            return
        if on_rank_zero(lambda: has_iterators(state.task)):  # which an extra call could advance for good
            self._check = None
            logger.info("Resume check not made: an evaluation that the stop had put off comes first.")
            return
        steps = state.feed.steps(range(state.num_iterations, state.num_iterations + 1), state.num_samples)
        with closing(steps), _no_trace(state, keeps_weights=True):
            batches = next(steps)
            if check is not None:
                check.begin(strict(self._header(batches[0])))
            loss = step.first_loss(batches)
        if check is not None:
            check.compare(strict({"iter": state.num_iterations + 1, "loss": loss}))
            check.end()

    def before_step(self, batches: Sequence[Batch]) -> None:
        self.has_news = True
        if self._needs_header:
            self._begin(batches[0])

    def after_step(self, outcome: Outcome) -> None:
        is_checking = self._check is not None and not self._check.has_ended
        if not (is_checking or (self._writer is not None and self._writer.steps < MOST_STEPS)):
            return
        loss = outcome.first_loss()
        if loss.is_cpu:
            self._note(outcome.iteration, loss.item(), outcome.grad_norm().item())
            return
        self._on_their_way.append((outcome.iteration, HostCopy(torch.stack([loss, outcome.grad_norm()]))))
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
        if world().rank == 0 and (self.has_news or self._check is None or self._check.has_ended):
            self._writer = JournalWriter(self._folder, self._state.checkpoint_name)
            self._expect_header()

    def look_ahead(self, step: Step, steps: Iterator[list[Batch]], keeps_weights: bool) -> None:
        """At a clean stop, once the checkpoint is safe: compute the next step's first loss, for the resume to find.

        Every rank computes, because the loss may span the batch.
        """
        state = self._state
        try:
            with _no_trace(state, keeps_weights):
                batches = next(steps)
                if self._needs_header:
                    self._begin(batches[0])
                loss = step.first_loss(batches)
            if self._writer is not None and loss is not None:
                self._writer.add({"iter": state.num_iterations + 1, "loss": loss})
        except Exception:  # the stop has gone well, and the step will meet the same error when it is really taken
            logger.debug("The next step's loss could not be computed for the resume check:", exc_info=True)
        self.catch_up()

    def close(self) -> None:
        """However the loop ended. It does not wait for the device, which may be stuck."""
        if self._check is not None:
            self._check.end()
        if self._writer is not None:
            self._writer.flush()

    def _expect_header(self) -> None:
        self._needs_header, self._state.feed.fingerprinted = True, self._state.num_iterations

    def _begin(self, batch: Batch) -> None:
        header, self._needs_header = self._header(batch), False
        if self._check is not None and not self._check.has_begun and self.has_news:
            self._check.begin(strict(header))
        if self._writer is not None:
            changed = dict(header["attributes"].items() - self._attributes_at_launch.items())  # by training
            self._writer.begin(header | {"attributes": changed})

    def _header(self, batch: Batch) -> Row:
        state, train = self._state, self._state.settings.train
        keys = deciding_keys(state.config, parse_section(HashSettings, state.config, "params_hash"))
        return {
            "iter": state.num_iterations + 1,
            "config": {key: zlib.crc32(repr(canonical(value)).encode()) for key, value in keys.items()},
            "conditions": describe_conditions(train),
            "repeatable": is_repeatable(train),
            "tolerance": rounding_tolerance(train),
            "evaluation_due": state.books.evaluation_due,
            "size": batch.size,
            "indices": [] if batch.indices is None else batch.indices[:64].tolist(),
            "samples": batch.fingerprints or {},
            "rates": state.schedules.rates(),
            "attributes": describe_attributes(state.task),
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
def _no_trace(state: RunState, keeps_weights: bool) -> Iterator[None]:
    """A script may go on using its trainer after a stop. A forward pass can write even to parameters."""
    parameters = [p for p in state.weights.trained.parameters() if keeps_weights]
    weights = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    with (
        generators_kept(world().device),
        state.feed.position_kept(),
        state.own_state_kept(),
        attributes_kept(state.task),
        Buffers(state.weights.trained, with_caches=True).unchanged(),
    ):
        try:
            yield
        finally:
            for parameter, value in zip(parameters, weights, strict=True):
                parameter.data.copy_(value)
