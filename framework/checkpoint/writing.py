"""Saving in the background: copy the state, then write, sync, rename and prune while training goes on."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from framework.checkpoint.snapshot import Snapshot
from framework.checkpoint.store import CheckpointStore
from framework.errors import RunFailure
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.journal import JournalWriter
from framework.run_folder.retention import Saved

logger = logging.getLogger(__name__)

_PATIENCE = 5  # seconds that saves may wait for each other, in all, before a warning
_LEAST_STALLS = 3  # a best or a last checkpoint may follow a regular one closely


class CheckpointWriter:
    """Saves checkpoints on a thread of rank 0, one at a time."""

    def __init__(self, store: CheckpointStore, keep: int | None, check: Callable[[Any], None]) -> None:
        """`check` sees each copy before it is written, and may raise a RunFailure."""
        self._store, self._keep, self._check = store, keep, check
        self._snapshot = Snapshot()
        self._thread: threading.Thread | None = None
        self._journal: JournalWriter | None = None  # of the save under way
        self._failure: Exception | None = None
        self.on_saved: Callable[[Saved], None] = lambda saved: None
        self._stalls: list[float] = []
        self._has_warned = False

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """So that the first save holds up training no longer than the others. It will have tensors like these."""
        self._snapshot.prepare(tensors)

    def wait_for_turn(self, warns: bool) -> None:
        """Wait for the last save because the next is due, and say so once if that keeps happening."""
        started, is_busy = time.monotonic(), self._thread is not None and self._thread.is_alive()
        self.wait()
        if not (is_busy and warns) or self._has_warned:
            return
        self._stalls.append(time.monotonic() - started)
        if len(self._stalls) >= _LEAST_STALLS and sum(self._stalls) >= _PATIENCE:
            self._has_warned = True
            logger.warning(
                "Checkpoints come faster than the disk takes them: training has waited %d times for the last one, "
                "%.0f s in all. Raise checkpoint.every (and eval.every, because each new best is saved), or use a "
                "faster disk.",
                *(len(self._stalls), sum(self._stalls)),
            )

    def start(self, state: Mapping[str, Any], saved: Saved, journal: JournalWriter | None) -> None:
        """Returns as soon as `state` may change again."""
        self.wait()
        self._journal = journal
        arguments = (self._snapshot.take(state), self._store.ref(saved.name), saved)
        self._thread = threading.Thread(target=self._write, args=arguments, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the save under way, and raise if it failed. Returns whether one has ended since the last call."""
        if self._thread is None:
            return False
        self._thread.join(timeout)
        if self._thread.is_alive():
            return False
        self._thread = None
        if self._failure is not None:
            raise self._failure
        return True

    def _write(self, state: Any, checkpoint: CheckpointRef, saved: Saved) -> None:
        try:
            self._save(state, saved)
            self.on_saved(saved)
        except RunFailure as failure:
            self._failure = failure
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch.save wraps it
            self._failure = RunFailure(
                f"Could not save {checkpoint}: {cause}. Earlier checkpoints are whole. Make room or repair the disk "
                "(checkpoint.keep limits how many stay), then go on with --trainer_mode train_resume."
            )

    def _save(self, state: Any, saved: Saved) -> None:
        self._check(state)
        self._save_and_prune(state, saved)

    def _save_and_prune(self, state: Any, saved: Saved) -> None:
        file = self._store.ref(saved.name).file
        try:
            self._store.save(saved.name, state, self._journal)
            self._store.prune(self._keep, saved)
        except FileNotFoundError:
            if self._store.ref(saved.name).file == file:
                raise
            self._save_and_prune(state, saved)  # the run's folder was renamed between two calls
