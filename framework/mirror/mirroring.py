"""What all ranks do for `checkpoint.mirror`. Rank 0 talks to the mirror, and the others wait or help."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist

from framework.distributed.context import ProcessContext
from framework.distributed.shared_folder import FolderOwners
from framework.errors import RunFailure
from framework.mirror import claim as claims
from framework.mirror.mirror import Mirror, MirrorTarget, set_aside
from framework.mirror.resume_policy import ResumePolicy
from framework.mirror.uploading import Follower, Leader
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.run_folder.retention import Saved

logger = logging.getLogger(__name__)

_CLOSE_TIMEOUT = 4.0  # seconds. The launcher gives the ranks five, once one has ended.
_ENDLESS = timedelta(days=365)


class Mirroring:
    """A launch's use of its mirror, in methods that are collectives unless they say otherwise."""

    def __init__(self, target: MirrorTarget, folder: RunFolder, context: ProcessContext, owners: FolderOwners) -> None:
        self._target, self._folder, self._context, self._owners = target, folder, context, owners
        self._thread: Leader | Follower | None = None
        context.on_main_patiently(self._open)

    def _open(self) -> None:
        self._mirror = Mirror(self._target, self._folder)

    def release(self) -> None:
        """No collective."""
        if self._context.is_main:
            self._mirror.release(_CLOSE_TIMEOUT / 4)

    def claim(self, policy: ResumePolicy) -> bool:
        """Returns whether the launch goes on with the mirror's run. The folder then has that, or is further."""

        def claim() -> bool:
            policy.restores(self._mirror)  # which may refuse
            self._mirror.claim()
            if restores := policy.restores(self._mirror):
                self._mirror.restore()
            return restores is not None

        goes_on = self._context.on_main_patiently(claim)
        latest = self._context.on_main(lambda: self._mirror.latest)
        if self._owners.has_this_rank and not self._context.is_main and self._folder.record.exists():
            set_aside(self._folder, latest)  # rank 0 was here once
        return goes_on

    def checkpoint_names(self) -> Collection[str]:
        """On rank 0 alone."""
        return self._mirror.checkpoint_names()

    @property
    def link(self) -> Row:
        """On rank 0 alone."""
        return self._mirror.link

    def fetch(self, name: str) -> None:
        def fetch() -> None:
            if self._mirror.latest is not None and name in self._mirror.checkpoint_names():
                self._mirror.fetch(name, self._mirror.latest)

        self._context.on_main_patiently(fetch)

    @contextmanager
    def uploading(self, start: Saved | None, samples: int, keep: int | None) -> Iterator[None]:
        hosts = self._hosts()
        if self._context.is_main:
            logger.info("Mirroring to %s", self._mirror.bucket.url)
            self._thread = Leader(
                self._mirror.bucket, self._folder, hosts, lambda: self._mirror.publisher(samples, keep), start
            )
        elif hosts.world_size > 1:
            self._thread = Follower(self._target.open(), self._folder if self._owners.has_this_rank else None, hosts)
        if self._thread is not None:
            self._thread.start()
        try:
            yield
        finally:
            if self._thread is not None:
                self._thread.close(_CLOSE_TIMEOUT)

    def _hosts(self) -> ProcessContext:
        """The ranks that upload together. One waits for another's upload, however long that takes.

        With several folders, the ranks that own none take part too. Beside NCCL, a gloo group of only some ranks
        leaves the others waiting for ever, in a split of NCCL's group that the members never enter.
        """
        if len(self._owners.ranks) == 1:
            return replace(self._context, rank=0, world_size=1, host_group=None)
        return replace(self._context, host_group=dist.new_group(backend="gloo", timeout=_ENDLESS))

    def note_saved(self, saved: Saved) -> None:
        """No collective."""
        if isinstance(self._thread, Leader):
            self._thread.note_saved(saved)

    def check(self) -> None:
        """No collective."""
        if self._thread is not None and self._thread.failure is not None:
            raise self._thread.failure

    def wait(self, in_full: Callable[[], bool], patience: float, beat: Callable[[], None]) -> None:
        """Until the mirror has the run as it is now. An outage is waited for only `patience` seconds."""
        started, told, leader = time.monotonic(), False, self._thread

        def state() -> bool | str:
            nonlocal told
            assert isinstance(leader, Leader)
            if leader.has_answered(in_full()):
                return True
            if time.monotonic() - started > 2 and not told:
                told = True
                logger.info("Waiting for the upload to the mirror.")
            time.sleep(0.05)
            if time.monotonic() - max(started, self._mirror.last_contact) > max(patience, claims.LEASE):
                return leader.trouble or f"The mirror {self._mirror.bucket.url} does not answer."
            return (leader.failed_at - started > patience and leader.trouble) or False

        if isinstance(leader, Leader):
            leader.ask()
        while not (answer := self._context.on_main(state)):
            self.check()
            beat()
        if isinstance(answer, str):
            raise RunFailure(
                f"{answer} It was tried for distributed.timeout, {patience:g} s. The run is whole in its folder, and "
                "the mirror is behind. To send the rest, keep this disk and launch with --trainer_mode train_resume."
            )
