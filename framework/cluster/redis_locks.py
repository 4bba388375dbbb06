"""Named locks in Redis. To hold one is to be the only subscriber of its channel, so it ends with its connection.

A connection can be cut while its holder lives. A thread watches each, and takes the lock again or reports its loss.
"""

import logging
import os
import select
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from framework.cluster.locks import Lock, who
from framework.config.secrets import masked
from framework.errors import UsageError, import_extra

logger = logging.getLogger(__name__)

_TIMEOUT, _PAUSE = 30, 0.2  # seconds for an answer, and between tries
_LOOKS = 10  # at a rival's subscription. One that has only come to try has stepped back by the last.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}  # a silent cut shows after 25 s


class _Unreachable(UsageError):
    """It may be back by the next try."""


class RedisLocks:
    def __init__(self, url: str, on_loss: Callable[[str, str], None]) -> None:
        """`on_loss` gets a lock's name and the cause, on another thread."""
        self.shown, self._on_loss = masked(url), on_loss
        self._redis = import_extra("redis", "redis", "Keeping leases in Redis")
        options: dict[str, Any] = {"socket_timeout": _TIMEOUT}
        if not url.startswith("unix:"):
            keepalive = {getattr(socket, name): value for name, value in _KEEPALIVE.items() if hasattr(socket, name)}
            options |= {"socket_keepalive": True, "socket_keepalive_options": keepalive}
        try:
            with self._explaining(), ExitStack() as undo:  # every command once, so that a missing right shows now
                self._client = self._redis.Redis.from_url(url, **options)
                self._subscribers(name := uuid.uuid4().hex)
                self.subscribe(name, undo)
                self.holders(name)
        except (TypeError, ValueError) as error:  # an option of the URL becomes an argument of the connection
            cause = str(error).rpartition("got an ")[2].replace("unexpected keyword argument", "unknown option")
            raise UsageError(f"Cannot use the Redis URL {self.shown}: {cause.rstrip('.')}. Correct --leases.") from None

    def acquire(self, name: str) -> Lock | None:
        """Two who arrive together both step back."""
        with suppress(_Unreachable), self._explaining(), ExitStack() as undo:
            if self._subscribers(name) == 0:
                descriptor = self.subscribe(name, undo)
                if self._subscribers(name) == 1:
                    held = _HeldLock(self, name, descriptor, undo.pop_all(), self._on_loss)
                    return Lock(held.descriptor, held.release)
        return None

    def holder(self, name: str) -> str:
        try:
            return ", ".join(self.holders(name))
        except _Unreachable:
            return f"unknown: {self.shown} does not answer"

    def holders(self, name: str) -> list[str]:
        with self._explaining():
            channels = self._client.pubsub_channels(f"samerun:{name}:*")
        texts = (channel.decode() if isinstance(channel, bytes) else channel for channel in channels)
        return [text.removeprefix(f"samerun:{name}:") for text in texts]

    def subscribe(self, name: str, undo: ExitStack) -> int:
        """Until `undo` is closed. Returns the connection's descriptor."""
        with self._explaining():
            subscription = self._client.pubsub()
            undo.callback(subscription.close)
            subscription.subscribe(f"samerun:{name}", f"samerun:{name}:{who()}")
            if not subscription.get_message(timeout=_TIMEOUT):
                raise self._redis.TimeoutError("It does not answer.")
            return int(subscription.connection._sock.fileno())

    def _subscribers(self, name: str) -> int:
        return int(self._client.pubsub_numsub(f"samerun:{name}")[0][1])

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        kinds = self._redis.exceptions
        try:
            yield
        except (kinds.RedisError, OSError) as error:  # early releases let a socket's own errors through
            cause = str(error).rstrip(".")
            if isinstance(error, kinds.NoPermissionError):
                raise UsageError(
                    f"Redis at {self.shown} does not let this user keep leases: {cause}. Have its administrator run: "
                    "ACL SETUSER <user> &samerun:* +subscribe +pubsub"
                ) from None
            if isinstance(error, kinds.AuthenticationError) or cause.startswith("WRONGPASS"):
                raise UsageError(
                    f"Redis at {self.shown} refuses the user name or password. Give them in --leases, like "
                    "redis://user:password@host:port."
                ) from None
            may_pass = isinstance(error, kinds.ConnectionError | kinds.TimeoutError | OSError)
            kind = _Unreachable if may_pass else UsageError
            raise kind(f"Cannot reach Redis at {self.shown}: {cause}. Start it, or correct --leases.") from None


class _HeldLock:
    def __init__(
        self, locks: RedisLocks, name: str, descriptor: int, undo: ExitStack, on_loss: Callable[[str, str], None]
    ) -> None:
        self._locks, self._name, self._subscription, self._on_loss = locks, name, undo, on_loss
        self.descriptor = os.dup(descriptor)  # keeps its number when the connection is replaced
        self._released, self._changing = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="lease", daemon=True).start()

    def release(self) -> None:
        with self._changing:
            self._released.set()
            self._subscription.close()
            os.close(self.descriptor)

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self.descriptor, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not self._released.is_set():
            if poll.poll(_PAUSE * 1000) and (cause := self._take_again()):
                with self._changing:
                    if not self._released.is_set():
                        self._on_loss(self._name, cause)
                return

    def _take_again(self) -> str | None:
        """Returns why it is lost, if it is. While Redis is away the work goes on, since nobody can lease there."""
        has_warned = False
        while not self._released.is_set():
            try:
                return self._subscribe_again()
            except _Unreachable:
                if not has_warned:
                    has_warned = True
                    logger.warning("Redis at %s is away. Its lease is taken again once it is back.", self._locks.shown)
                self._released.wait(_PAUSE)
            except UsageError as error:
                return str(error)
        return None

    def _subscribe_again(self) -> str | None:
        """Without asking first, so that a rival who arrives at the same moment is the one to step back."""
        with ExitStack() as undo:
            descriptor = self._locks.subscribe(self._name, undo)
            for _ in range(_LOOKS):
                # By name, because Redis may still count our own old connection.
                if not (rivals := set(self._locks.holders(self._name)) - {who()}):
                    break
                self._released.wait(_PAUSE)
            else:
                return f"its connection to Redis was cut, and it has passed to {', '.join(sorted(rivals))}."
            with self._changing:
                if not self._released.is_set():
                    os.dup2(descriptor, self.descriptor, os.get_inheritable(self.descriptor))
                    self._subscription.close()
                    self._subscription = undo.pop_all()
        return None
