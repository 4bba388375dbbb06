"""The launchers of a job's pods, each connected to that of pod 0: meeting, and ending with one exit status.

Not through torch's store, in which the ranks meet afterwards. That cannot tell when a pod has left, and a pod may be
evicted and made again while the others are still waiting.
"""

import json
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from framework.distributed.pods import Pod
from framework.errors import RunFailure, UsageError

EVICTED = 128 + signal.SIGTERM
_TICK = 0.05
_RETRY = 0.5  # seconds between attempts to reach pod 0
_SILENCE = 60  # seconds after which a machine that does not answer counts as gone
_LONGEST_MESSAGE = 2**20

Message = dict[str, Any]
Waiting = Callable[[list[int]], None]  # called again and again with the pods that are missing. It raises to give up.


@dataclass(frozen=True)
class Outcome:
    """How a pod has ended, or the job because of that pod."""

    pod: int
    status: int
    cause: str | None = None

    @property
    def weight(self) -> int:
        """When a pod is stopped or gone, the others fail for that reason alone."""
        return 3 if self.status == 2 else 2 if self.status > 128 else int(self.status != 0)


class _Link:
    """A connection that carries lines of JSON."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.is_lost, self._unread = connection, False, b""
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # the kernel asks, however busy a pod is
        for name, value in {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": _SILENCE * 1000}.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # `receive` notices that
            self.socket.settimeout(_SILENCE)
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message:
        """All that has arrived, merged. A stranger, such as a health probe, counts as lost."""
        merged: Message = {}
        try:
            self.socket.setblocking(False)
            while not self.is_lost:
                data = self.socket.recv(65536)
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    merged |= json.loads(line)
                self.is_lost = not data or len(self._unread) > _LONGEST_MESSAGE
        except BlockingIOError:
            pass
        except (OSError, TypeError, ValueError):
            self.is_lost = True
        if self.is_lost:
            self.socket.close()
        return merged


class FirstPod:
    """Pod 0, which the others connect to, and which decides the job's status."""

    def __init__(self, pod: Pod, nproc: int, waiting: Waiting) -> None:
        """Returns once every pod is there."""
        self._pod, self._links, self._outcomes = pod, dict[int, _Link](), dict[int, Outcome]()
        self.store_address, self._has_called_off = pod.address, False
        with _listen(0) as reserved:
            self.store_port: int = reserved.getsockname()[1]
            if pod.count > 1:
                with _listen(pod.port) as listener:  # closed then, so a pod that is made again waits for a new pod 0
                    self._gather(listener, _hello(pod, nproc), waiting)
        self._tell_all(all_have_come=True)

    def _gather(self, listener: socket.socket, ours: Message, waiting: Waiting) -> None:
        newcomers: list[_Link] = []
        while missing := self._missing():
            waiting(missing)
            time.sleep(_TICK)
            with suppress(OSError):
                while True:
                    newcomers.append(_Link(listener.accept()[0]))
                    newcomers[-1].send(store_port=self.store_port)
            before = dict(self._links)
            for link in newcomers:
                if (theirs := link.receive()).keys() == ours.keys() and theirs["job"] == ours["job"]:
                    self._admit(link, theirs, ours)
            for link in self._links.values():
                link.receive()
            newcomers = [link for link in newcomers if not link.is_lost and link not in self._links.values()]
            self._links = {index: link for index, link in self._links.items() if not link.is_lost}
            if self._links != before and (missing := self._missing()):
                self._tell_all(missing=missing)

    def _missing(self) -> list[int]:
        return [index for index in range(1, self._pod.count) if index not in self._links]

    def _admit(self, link: _Link, theirs: Message, ours: Message) -> None:
        """In the place of an earlier pod of its index, whose machine may be gone."""
        self._links[theirs["index"]] = link
        for key, words in {"count": "pods in the job", "nproc": "processes in each pod"}.items():
            if theirs[key] != ours[key]:
                mistake = (
                    f"Pod 0 expects {ours[key]} {words}, and pod {theirs['index']} expects {theirs[key]}. Give all "
                    "pods the same command, variables and number of GPUs."
                )
                self._tell_all(mistake=mistake)
                raise UsageError(mistake)

    def is_called_off(self) -> bool:
        """Whether another pod has failed, has stopped or is gone."""
        for index, link in self._links.items():
            if outcome := link.receive().get("outcome"):
                self._outcomes[index] = Outcome(**outcome)
            elif link.is_lost:
                self._outcomes.setdefault(index, _gone(index))
        if any(outcome.status for outcome in self._outcomes.values()) and not self._has_called_off:
            self._has_called_off = True
            self._tell_all(called_off=True)
        return self._has_called_off

    def agree(self, own: Outcome) -> Outcome:
        """Waits until every pod has ended or is gone. Returns the job's outcome."""
        self._outcomes[0], deadline = own, time.monotonic() + 2 * _SILENCE
        while True:
            is_overdue = self.is_called_off() and time.monotonic() > deadline
            if is_overdue or len(self._outcomes) == self._pod.count:
                break
            time.sleep(_TICK)
        outcome = max(self._outcomes.values(), key=lambda one: (one.weight, one.cause is not None))
        self._tell_all(outcome=asdict(outcome))
        return outcome

    def _tell_all(self, **message: Any) -> None:
        for link in self._links.values():
            link.send(**message)


class OtherPod:
    """Any pod but pod 0."""

    def __init__(self, pod: Pod, nproc: int, waiting: Waiting) -> None:
        """Returns once every pod is there."""
        self._heard: Message = {}
        link = None
        while link is None or "all_have_come" not in self._heard:
            if link is None or link.is_lost:
                link, self._heard = self._connect(pod), {}
            self._heard |= (news := link.receive() if link else {})
            if link and "store_port" in news:
                self._check_port(link, news["store_port"])
                link.send(**_hello(pod, nproc))
            if "mistake" in self._heard:
                raise UsageError(self._heard["mistake"])
            if "all_have_come" not in self._heard:
                waiting(self._heard.get("missing", [0]))
                time.sleep(_TICK if link and not link.is_lost else _RETRY)
        self._link, self.store_port = link, int(self._heard["store_port"])

    def _check_port(self, link: _Link, port: int) -> None:
        """The ranks would wait for half an hour. They use ports that the system picks, as this one is."""
        try:
            socket.create_connection((self.store_address, port), timeout=_SILENCE / 3).close()
        except OSError as error:
            time.sleep(_RETRY)
            link.receive()
            if not link.is_lost:  # or pod 0 has just been evicted
                raise RunFailure(
                    f"Pod 0 answers, but not on port {port} ({error}). Let the job's pods reach each other on every "
                    "port: look for a NetworkPolicy or a firewall."
                ) from None

    def _connect(self, pod: Pod) -> _Link | None:
        """By its name each time, which exists only once pod 0 does, and leads elsewhere when it is made again."""
        try:
            link = _Link(socket.create_connection((pod.address, pod.port), timeout=3))
            self.store_address: str = link.socket.getpeername()[0]
        except (OSError, UnicodeError):
            return None
        return link

    def is_called_off(self) -> bool:
        """Whether another pod has failed, has stopped or is gone."""
        self._heard |= self._link.receive()
        return self._link.is_lost or "called_off" in self._heard

    def agree(self, own: Outcome) -> Outcome:
        """Waits until every pod has ended or is gone. Returns the job's outcome."""
        self._link.send(outcome=asdict(own))
        while not (self._link.is_lost or "outcome" in self._heard):
            time.sleep(_TICK)
            self._heard |= self._link.receive()
        if "outcome" in self._heard:
            return Outcome(**self._heard["outcome"])
        return max(own, _gone(0), key=lambda one: one.weight)


def _hello(pod: Pod, nproc: int) -> Message:
    return {"index": pod.index, "count": pod.count, "nproc": nproc, "job": pod.job_id}


def _gone(index: int) -> Outcome:
    """With the status of an eviction, because the pods that are left have done nothing wrong."""
    return Outcome(index, EVICTED, "It was killed, or its machine is out of reach. Nothing more could be saved.")


def _listen(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise UsageError(
            f"Pod 0 cannot listen on port {port}: {error.strerror}. Set another PET_MASTER_PORT."
        ) from None
    listener.setblocking(False)
    return listener
