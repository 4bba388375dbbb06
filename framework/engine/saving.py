"""Saving a checkpoint during training, from the run's state to the thread that writes it."""

import logging

import torch

from framework.checkpoint.sharded_writing import ShardedWriter
from framework.checkpoint.writing import CheckpointWriter
from framework.checks.during_training import why_not_resumable
from framework.checks.journal import Journaling
from framework.checks.nonfinite import NonFiniteGuard
from framework.config.settings import Settings
from framework.parallel.parallelism import Parallelism
from framework.session.folder import FolderSession
from framework.state.run_state import RunState

logger = logging.getLogger(__name__)


class Saver:
    """Every rank calls it. Rank 0 writes, and under sharding each rank writes its own rows."""

    def __init__(
        self,
        state: RunState,
        settings: Settings,
        parallelism: Parallelism,
        session: FolderSession,
        guard: NonFiniteGuard,
        journal: Journaling,
    ) -> None:
        self._state, self._settings, self._store, self._journal = state, settings, session.store, journal
        self._context, self._is_sharded = parallelism.context, parallelism.sharding is not None
        arguments = session.store, settings.checkpoint.keep, guard.check_saved
        if self._is_sharded:
            self.writer: CheckpointWriter = ShardedWriter(*arguments, self._context, session.owners.has_this_rank)
        else:
            self.writer = CheckpointWriter(*arguments)
        if session.mirroring is not None:
            self.writer.on_saved = session.mirroring.note_saved

    def save(self, is_backup: bool) -> None:
        """Returns once the state is copied. A thread then checks it, writes it, and prunes earlier checkpoints."""
        state, name = self._state, self._state.progress.checkpoint_name
        if self._is_sharded:
            state.weights.model.zero_grad()  # to make room for the copy. The next step would drop them anyway.
        state.backups.note_save(name, is_backup)
        content = state.state_dict()
        if self._context.is_main or self._is_sharded:
            self.writer.wait_for_turn(warns=self._context.is_main)
            self._journal.catch_up()  # now that the last checkpoint's folder is there, and before it is pruned
            self.writer.start(content, state.saved, self._journal.before_save())
        state.origin = state.weights_origin = self._store.ref(name)
        logger.debug("Saving %s", state.origin)
        if state.is_finished:  # which has no resume to fear
            return
        for problem in why_not_resumable(state.weights, state.attributes):  # only now, so that no step is lost
            self.writer.wait()
            self._context.barrier()  # waits until the checkpoint is safe: once one rank exits, the rest are killed
            state.deviations.refuse(problem)

    def prepare(self) -> None:
        """Have buffers ready for the bulk of the first checkpoint, found without calling the user's code."""
        if self._is_sharded or not self._settings.checkpoint.enabled:
            return
        weights, optimizers = self._state.weights, self._state.optimizers.by_name.values()
        saved = [p for p in weights.trained.parameters() if p.requires_grad or self._settings.saves_frozen]
        averaged = [p for p in saved if p.requires_grad and weights.average is not None]
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        moments = [v for state in states if isinstance(state, dict) for v in state.values() if torch.is_tensor(v)]
        self.writer.prepare(saved + averaged + moments)
