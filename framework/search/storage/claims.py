"""Which command runs which trial of a study, and the lock under which they plan.

In PostgreSQL a lock also ends when its connection drops, while its command lives and its trial goes on. So a claim
is recorded with the trial too. A command that finds a recorded claim without its lock leaves the holder time to take
the lock again, and a holder that cannot reach the database ends its trials within that time.
"""

import logging
import random
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeVar

from framework.cluster.locks import FileLocks, Lock
from framework.errors import UsageError
from framework.run_folder.json_files import Row
from framework.search.storage.advisory_locks import AdvisoryLocks
from framework.search.storage.databases import Database, connection_error, database_failures

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

PATIENCE = 60.0  # seconds that a command tries to reach the database
GRACE = 120.0  # seconds that others wait for it: its patience, and the time to notice a cut and to give up a try
_PAUSE = 0.01


class Claims(Protocol):
    """The locks by which a study's commands share out its trials."""

    def holding(self, name: str) -> AbstractContextManager[None]:
        """Waits for this lock."""

    def retrying(self, operation: Callable[[], Result]) -> Result:
        """For each use of the database. The operation may be repeated after it has taken effect."""

    def is_free(self, number: int) -> bool: ...

    def take(self, number: int) -> bool: ...

    def holds(self, number: int) -> bool:
        """False once it has passed to another command."""

    def release(self, number: int) -> None: ...

    def close(self) -> None: ...


class Records(Protocol):
    """The claims that are stored with the trials."""

    def read_claim(self, number: int) -> Row | None: ...

    def write_claim(self, number: int, claim: Row | None) -> None: ...


class FileClaims:
    """Claims that are file locks in the study's folder."""

    def __init__(self, folder: Path) -> None:
        self._locks, self._held = FileLocks(folder, across_machines=True), dict[int, Lock]()

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        while (lock := self._locks.acquire(name)) is None:
            time.sleep(_PAUSE)
        try:
            yield
        finally:
            lock.release()

    def retrying(self, operation: Callable[[], Result]) -> Result:
        return operation()

    def is_free(self, number: int) -> bool:
        if free := self.take(number):
            self.release(number)
        return free

    def take(self, number: int) -> bool:
        if lock := self._locks.acquire(f"trial-{number}"):
            self._held[number] = lock
        return lock is not None

    def holds(self, number: int) -> bool:
        return number in self._held

    def release(self, number: int) -> None:
        if lock := self._held.pop(number, None):
            lock.release()

    def close(self) -> None:
        for number in list(self._held):
            self.release(number)


class PostgresqlClaims:
    """Claims that are advisory locks, and file locks too: on one machine those tell at once if a holder lives."""

    def __init__(self, database: Database, prefix: str, folder: Path, records: Records) -> None:
        self._locks, self._files, self._prefix = AdvisoryLocks(database), FileClaims(folder), prefix
        self._records, self._command = records, uuid.uuid4().hex
        self._trials = set[int]()
        self._unconfirmed = set[int]()  # of those, the ones whose lock has gone with a connection
        self._wanted = set[str]()  # the locks of `holding`
        self._unlocked_since: dict[str, float] = {}  # by the token of another command's claim
        self._away_since: float | None = None

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        self._wanted.add(name)
        try:
            self.retrying(lambda: None)  # which takes it
            yield
        finally:
            self._wanted.remove(name)
            self._locks.release(name)

    def retrying(self, operation: Callable[[], Result]) -> Result:
        with database_failures():
            while True:
                try:
                    self._restore_locks()
                    result = operation()
                except Exception as error:
                    if (cause := connection_error(error)) is None or not self._may_retry(cause):
                        raise
                    time.sleep(random.uniform(0.05, 0.5))
                else:
                    self._away_since = None
                    return result

    def _may_retry(self, cause: str) -> bool:
        if self._away_since is None:
            self._away_since = time.monotonic()
            logger.warning("Lost the database (%s). Connecting again, for up to %.0f s.", cause, PATIENCE)
        return time.monotonic() - self._away_since < PATIENCE

    def _restore_locks(self) -> None:
        while True:
            self._unconfirmed |= {number for number in self._trials if not self._locks.holds(self._name(number))}
            for number in list(self._unconfirmed):
                self._take_again(number)
            if all(map(self._locks.acquire, self._wanted)):
                return
            self._away_since = None
            time.sleep(_PAUSE)

    def _take_again(self, number: int) -> None:
        """The lock may be busy for a while, with another command's look or our own old session. The record decides."""
        locked = self._locks.acquire(self._name(number))
        if (self._records.read_claim(number) or {}).get("command") != self._command:
            logger.warning("Trial %d has passed to another command, while this one had lost the database.", number)
            self._forget(number)
        elif locked:
            self._record(number)  # with a new token, so that those who were waiting start again
            self._unconfirmed.remove(number)

    def is_free(self, number: int) -> bool:
        if number in self._trials:
            return False
        try:
            return self.retrying(lambda: self._lock_if_free(number))
        finally:
            self._forget(number)

    def take(self, number: int) -> bool:
        def lock_and_record() -> bool:
            if free := self._lock_if_free(number):
                self._record(number)
            return free

        if number in self._trials:
            return False
        if self.retrying(lock_and_record):
            self._trials.add(number)
        else:
            self._forget(number)
        return number in self._trials

    def _lock_if_free(self, number: int) -> bool:
        if not self._locks.acquire(self._name(number)):
            return False
        with suppress(UsageError):  # a file system without locks
            if not (self._files.holds(number) or self._files.take(number)):
                return False
        claim = self._records.read_claim(number)
        if claim is None or claim["command"] == self._command:
            return True
        if claim["host"] is not None and claim["host"] == self._host(number):  # and its file lock was free
            return True
        if claim["token"] not in self._unlocked_since:
            self._unlocked_since[claim["token"]] = time.monotonic()
            logger.info("Trial %d's command has lost its lock, and has %.0f s to come back.", number, GRACE)
        return time.monotonic() - self._unlocked_since[claim["token"]] >= GRACE

    def _host(self, number: int) -> str | None:
        return socket.gethostname() if self._files.holds(number) else None

    def _record(self, number: int) -> None:
        claim = {"command": self._command, "host": self._host(number), "token": uuid.uuid4().hex}
        self._records.write_claim(number, claim)

    def holds(self, number: int) -> bool:
        return number in self._trials

    def release(self, number: int) -> None:
        def erase() -> None:
            if self.holds(number):
                self._records.write_claim(number, None)

        try:
            self.retrying(erase)
        finally:
            self._forget(number)

    def _forget(self, number: int) -> None:
        self._trials.discard(number)
        self._unconfirmed.discard(number)
        self._files.release(number)
        self._locks.release(self._name(number))

    def close(self) -> None:
        self._files.close()
        self._locks.close()

    def _name(self, number: int) -> str:
        return f"{self._prefix}trial-{number}"
