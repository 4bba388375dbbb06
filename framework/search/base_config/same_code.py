"""Scores can be ranked together only if their runs had the same code, and the same config but for the parameters."""

import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from framework.cluster import fork_server
from framework.errors import UsageError
from framework.launching.project import import_project
from framework.launching.request import LaunchRequest
from framework.run_folder.earlier_run import EarlierRun
from framework.run_folder.folder import RunFolder
from framework.source.edits import copies_differ
from framework.source.record import code_versions
from framework.source.snapshot import take_snapshot

logger = logging.getLogger(__name__)


@contextmanager
def from_a_snapshot(request: LaunchRequest, jobs_may_outlive: bool) -> Iterator[LaunchRequest]:
    """The request, to run from a copy of the code, so that edits do not reach the runs of this command.

    Secrets in the code are copied too. So only its owner can read the copy, and it is removed unless jobs on Slurm may
    still need it.
    """
    request.check()
    config = request.config
    with ExitStack() as undo:
        try:
            if jobs_may_outlive:
                (into := config.home / ".snapshots" / f"user-{os.getuid()}").mkdir(0o700, parents=True, exist_ok=True)
            else:
                scratch = tempfile.TemporaryDirectory(prefix=".snapshot-", dir=config.home, ignore_cleanup_errors=True)
                into = Path(undo.enter_context(scratch))
            request = replace(request, snapshot=str(take_snapshot(config.project, config.path, into)))
        except (OSError, UsageError):
            logger.warning("The project cannot be copied, so do not edit it while this runs. --snapshot says why.")
        yield request


def first_difference(requests: Sequence[LaunchRequest]) -> tuple[Path, str] | None:
    """The first folder whose run is not the one that its request gives today, and words that complete "a run"."""
    return fork_server.call(functools.partial(_first_difference, requests)) if requests else None


def _first_difference(requests: Sequence[LaunchRequest]) -> tuple[Path, str] | None:
    project = import_project(requests[0])
    for request in requests:
        if difference := EarlierRun.in_folder(request.folder).difference(project.configs(request, request.overrides)):
            return request.folder.path, difference
    return None


class CodeWatch:
    """Notices edits between the runs of one command, in code that the snapshot lacks, such as another checkout."""

    def __init__(self) -> None:
        self.edited: set[str] = set()
        self._first: dict[str, tuple[str, bytes]] = {}  # each file's digest and text

    def new_edits(self, folder: RunFolder) -> list[str]:
        """The files in which this run is the first to differ from the runs before, by more than comments and layout."""
        found = []
        for version in code_versions(folder)[-1:]:
            for name, digest in version["files"].items():
                if name in self.edited or (name in self._first and self._first[name][0] == digest):
                    continue
                with suppress(OSError):
                    text = (folder.code / version["folder"] / name).read_bytes()
                    if copies_differ(self._first.setdefault(name, (digest, text))[1], text):
                        found.append(name)
        self.edited.update(found)
        return found
