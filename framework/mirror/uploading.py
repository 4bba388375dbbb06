"""The thread that keeps a mirror up to date behind training, through any outage."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import NamedTuple

from framework.distributed.context import ProcessContext
from framework.errors import RunFailure, UsageError
from framework.mirror.bucket import Bucket, Unreachable
from framework.mirror.checkpoints import size_here, upload_checkpoints
from framework.mirror.manifest import Version
from framework.mirror.publishing import Publisher
from framework.run_folder.folder import RunFolder
from framework.run_folder.retention import Saved

logger = logging.getLogger(__name__)

_PAUSE = 60.0  # seconds between rounds, unless a checkpoint is saved
_LONGEST_RETRY = 15.0
# Older checkpoints join a round up to these limits, which keep the next new one from waiting long.
_ROUND_BYTES, _ROUND_CHECKPOINTS = 2**24, 32


class _UploadRequest(NamedTuple):
    """The checkpoints whose shards rank 0 asks the other hosts to upload."""

    names: list[str]
    version: Version


class Leader(threading.Thread):
    """Rank 0's upload thread, which also tells each `Follower` what to send where hosts share no folder."""

    def __init__(
        self,
        bucket: Bucket,
        folder: RunFolder,
        hosts: ProcessContext,
        connect: Callable[[], Publisher],
        saved: Saved | None,
    ) -> None:
        super().__init__(name="mirror", daemon=True)
        self._bucket, self._folder, self._hosts, self._connect = bucket, folder, hosts, connect
        self._saved, self._saves = saved, deque[Saved]()  # the latest that a round has seen, and those since
        self._publisher: Publisher | None = None
        self._wake, self._is_closing = threading.Event(), False
        self._asked = self._answered = self._answered_in_full = 0
        self._retry_in = 0.0
        self.trouble: str | None = None  # why the last round failed
        self.failed_at = 0.0
        self.failure: Exception | None = None  # that no retry can mend

    def note_saved(self, saved: Saved) -> None:
        self._saves.append(saved)
        self._wake.set()

    def ask(self) -> None:
        """For a round that has all that is in the folder now."""
        self._asked, self._retry_in = self._asked + 1, 0.0
        self._wake.set()

    def has_answered(self, in_full: bool) -> bool:
        """With the checkpoints that a resume needs, or `in_full` with the older ones too."""
        return (self._answered_in_full if in_full else self._answered) == self._asked

    def close(self, patience: float) -> None:
        """After one more round, for the last words of the log and the summary."""
        self._is_closing = True
        self._wake.set()
        self.join(patience)

    def run(self) -> None:
        try:
            is_last = False
            while not is_last:
                self._wake.clear()
                is_last = self._is_closing
                if not self._try_round(is_last) and not is_last:
                    self._wake.wait(self._retry_in or _PAUSE)
            self._hosts.all_gather_object(None)  # no more orders
        except Exception as error:
            is_explained = isinstance(error, RunFailure | UsageError)
            self.failure = RunFailure(str(error) if is_explained else f"Mirroring has failed: {error!r}")

    def _try_round(self, is_last: bool) -> bool:
        """Returns whether there is more to send at once."""
        try:
            has_more = self._round(is_last)
        except Unreachable as error:
            if self.trouble is None:
                logger.warning("%s Training goes on, and the upload is tried again.", error)
                self._trouble_began = time.monotonic()
            self.failed_at = time.monotonic()
            self.trouble, self._retry_in = str(error), min(2 * self._retry_in or 1, _LONGEST_RETRY)
            if self._publisher is not None:
                self._publisher.is_in_doubt = True
            return False
        if self.trouble is not None:
            logger.info("The mirror is back, after %.0f s.", time.monotonic() - self._trouble_began)
        self.trouble, self._retry_in = None, 0.0
        return has_more

    def _round(self, is_last: bool) -> bool:
        asked, summary = self._asked, self._folder.despite_renames(lambda: self._folder.summary.read_bytes())
        saves = [self._saves.popleft() for _ in range(len(self._saves))]
        saved = self._saved = saves[-1] if saves else self._saved
        publisher = self._publisher or self._connect()
        self._publisher, uploaded = publisher, {}
        publisher.is_in_doubt |= asked > self._answered
        needed, older = publisher.missing(saved, [save.name for save in saves])
        if names := needed if is_last or asked > self._answered else self._one_round_of(needed, older):
            self._hosts.all_gather_object(_UploadRequest(names, publisher.version))
            uploaded = upload_checkpoints(self._bucket, self._folder, names, publisher.version, self._hosts)
        publisher.publish(saved, summary, names, uploaded)
        has_more = bool(set(older) - set(names))
        self._answered, self._answered_in_full = asked, self._answered_in_full if has_more else asked
        return has_more

    def _one_round_of(self, needed: list[str], older: list[str]) -> list[str]:
        """Each round ends with a manifest, so small checkpoints that went one by one could never catch up."""
        names = (needed + older)[:_ROUND_CHECKPOINTS]
        totals = accumulate(size_here(self._folder, name) for name in names) if older else ()
        fitting = len(list(takewhile(lambda total: total <= _ROUND_BYTES, totals)))
        return (needed + older)[: max(fitting, len(needed), 1)]


class Follower(threading.Thread):
    """Any other rank's upload thread, where hosts share no folder. The one with a `folder` sends its shards."""

    def __init__(self, bucket: Bucket, folder: RunFolder | None, hosts: ProcessContext) -> None:
        super().__init__(name="mirror", daemon=True)
        self._bucket, self._folder, self._hosts = bucket, folder, hosts
        self.failure: Exception | None = None

    def close(self, patience: float) -> None:
        self.join(patience)

    def run(self) -> None:
        no_request: _UploadRequest | None = None
        try:
            while request := self._hosts.all_gather_object(no_request)[0]:
                with suppress(Unreachable):  # the leader has heard of it
                    upload_checkpoints(self._bucket, self._folder, *request, self._hosts)
        except Exception as error:
            self.failure = error
