"""Named locks that belong to an open descriptor.

Such a lock needs no timer. It lasts while any process that has the descriptor lives, suspended or not, and the kernel
gives it up when the last one ends, however it ends.
"""

import fcntl
import functools
import getpass
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from framework.config.secrets import masked
from framework.errors import UsageError, import_extra


@dataclass(frozen=True)
class Lock:
    descriptor: int
    release: Callable[[], object]


class Locks(Protocol):
    def acquire(self, name: str) -> Lock | None:
        """Never waits."""


class FileLocks:
    """For all users who can reach the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def acquire(self, name: str) -> Lock | None:
        try:
            descriptor = self._open(name)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
        except BlockingIOError:
            return None
        except OSError as error:
            raise UsageError(
                f"Cannot take a lock in {self._folder}: {error.strerror}. Let every user write there, on a file system "
                "that has locks. Or keep GPU leases elsewhere with --leases, and a study in PostgreSQL with --storage."
            ) from None
        os.ftruncate(descriptor, 0)
        os.write(descriptor, _who().encode())
        return Lock(descriptor, functools.partial(os.close, descriptor))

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


class RedisLocks:
    """To hold a lock is to be the only subscriber of its channel. Two who arrive together both step back."""

    def __init__(self, url: str) -> None:
        self._url, self._redis = url, import_extra("redis", "redis", "Keeping leases in Redis")
        try:
            self._client = self._redis.Redis.from_url(url, socket_timeout=30, socket_keepalive=True)
            self._client.ping()
        except (ValueError, self._redis.RedisError) as error:
            raise UsageError(f"Cannot reach Redis at {masked(url)}: {error} Start it, or correct --leases.") from None

    def acquire(self, name: str) -> Lock | None:
        with suppress(self._redis.ConnectionError, self._redis.TimeoutError):  # it may be back by the next try
            if self._subscribers(name) == 0:
                subscription = self._client.pubsub()
                subscription.subscribe(f"samerun:{name}", f"samerun:{name}:{_who()}")
                if subscription.get_message(timeout=30) and self._subscribers(name) == 1:
                    return Lock(subscription.connection._sock.fileno(), subscription.close)
                subscription.close()
        return None

    def holder(self, name: str) -> str:
        try:
            channels = self._client.pubsub_channels(f"samerun:{name}:*")
        except self._redis.RedisError:
            return f"unknown: {masked(self._url)} does not answer"
        return ", ".join(channel.decode().removeprefix(f"samerun:{name}:") for channel in channels)

    def _subscribers(self, name: str) -> int:
        return int(self._client.pubsub_numsub(f"samerun:{name}")[0][1])


def _who() -> str:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}, pid {os.getpid()}"
