"""Named locks that belong to an open descriptor.

Such a lock needs no timer. It lasts while any process that has the descriptor lives, suspended or not, and the kernel
gives it up when the last one ends, however it ends.
"""

import errno
import fcntl
import getpass
import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from framework.errors import UsageError

logger = logging.getLogger(__name__)

_TAKEN = (errno.EAGAIN, errno.EACCES)
_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Lock:
    descriptor: int
    release: Callable[[], object]


class Locks(Protocol):
    def acquire(self, name: str) -> Lock | None:
        """Never waits."""


class FileLocks:
    """For all users who can reach the folder."""

    def __init__(self, folder: Path, across_machines: bool = False) -> None:
        """The part of a lock that holds `across_machines` is not inherited: it ends with the process that took it."""
        self._folder, self._across_machines, self._has_warned = folder, across_machines, False

    def acquire(self, name: str) -> Lock | None:
        with ExitStack() as undo:
            if (descriptor := self._lock(name, fcntl.flock, undo)) is None:
                return None
            # On GPFS flock holds within one node, and a record lock in the whole cluster. That has a file of its own,
            # because closing any descriptor of a file ends the process's record locks on it.
            if self._across_machines and self._lock(f"{name}.posix", fcntl.lockf, undo) is None:
                return None
            self._write_holder(descriptor)
            return Lock(descriptor, undo.pop_all().close)

    def _lock(self, name: str, lock: Callable[[int, int], object], undo: ExitStack) -> int | None:
        descriptor = None
        try:
            descriptor = self._open(name)
            undo.callback(os.close, descriptor)
            lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if descriptor is not None and error.errno in _TAKEN:
                return None
            fix = "Let every user write there, on a file system that has locks"
            raise UsageError(
                f"Cannot take a lock in {self._folder}: {error.strerror}. "
                f"{'Free some space there' if error.errno in _FULL else fix}. "
                "Or keep GPU leases elsewhere with --leases, and a study in PostgreSQL with --storage."
            ) from None
        return descriptor

    def _write_holder(self, descriptor: int) -> None:
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, who().encode())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Cannot write in %s: %s. The locks there hold, but name no holder until there is space.",
                    self._folder,
                    error.strerror,
                )

    def holder(self, name: str) -> str:
        with suppress(OSError):
            return (self._folder / name).read_text(encoding="utf-8", errors="replace")[:100]
        return ""

    def _open(self, name: str) -> int:
        file = self._folder / name
        if not file.exists():  # Linux refuses O_CREAT on another user's file in such a folder
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            mask = os.umask(0)
            try:
                self._folder.mkdir(0o1777, exist_ok=True)
                with suppress(FileExistsError):
                    file.touch(0o666, exist_ok=False)
            finally:
                os.umask(mask)
        return os.open(file, os.O_RDWR | os.O_NOFOLLOW)


def who() -> str:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}, pid {os.getpid()}"
