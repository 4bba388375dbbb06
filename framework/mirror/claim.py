"""One writer at a time. Each launch creates the next of the numbered claims, and renews it while it lives.

A newcomer is refused while the latest claim is being renewed. A writer that finds a later claim has been replaced.
So the clocks decide only how long a newcomer waits, and never whether two launches write over each other.
"""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from framework.distributed.hosts import namespace_identity
from framework.errors import RunFailure, UsageError
from framework.mirror.bucket import Bucket, Unreachable
from framework.run_folder.json_files import Row

logger = logging.getLogger(__name__)

LEASE = 30.0  # seconds without a renewal, after which a launch counts as dead
_RENEWALS = 6  # in that time
_LOOK_AGAIN = 0.5  # seconds


class Replaced(RunFailure):
    """Another launch has taken over the mirror."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"Another launch has taken over the mirror {url}, which this one had not reached for a while. So this one "
            "ends, and leaves the mirror alone. Its checkpoints are in its own folder."
        )


class Claim:
    """One launch's lease on writing to a mirror."""

    def __init__(self, bucket: Bucket, folder: Path, waits: bool) -> None:
        """If it `waits`, it does so until the mirror is free, or refuses. The caller holds the lock of `folder`."""
        self._bucket = bucket
        # Machines that were cloned from one image may have the same name, and so may containers with their own folders.
        self._owner = {"host": socket.gethostname(), "folder": str(folder), "boot": namespace_identity("mnt")}
        while True:
            self.number = _latest(bucket) + 1
            if self.number > 1 and waits:
                self._wait_for_end_of(self.number - 1)
            self._last_try = time.monotonic()
            with suppress(FileExistsError):  # another newcomer was quicker
                bucket.create(_name(self.number), self._content(LEASE))
                break
        self.renewed = time.monotonic()
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="mirror claim", daemon=True)
        self._renewing.start()

    def check(self) -> None:
        with suppress(FileNotFoundError):
            self._bucket.read(_name(self.number + 1))
            raise Replaced(self._bucket.url)

    def release(self, patience: float) -> None:
        self._released.set()
        self._renewing.join(patience)

    def _wait_for_end_of(self, number: int) -> None:
        asked_at, claim = time.time(), _read(self._bucket, number)
        left = _seconds_left(claim, asked_at) if claim else LEASE
        if self._owner.items() <= claim.items() or left <= 0:  # ours would hold the lock
            return
        owner = f"{claim.get('folder', 'a folder')} on {claim.get('host', 'another host')}"
        logger.info(
            "The launch in %s has not let go of the mirror. Waiting up to %.0f s for a sign of life.", owner, left
        )
        deadline = time.monotonic() + left
        while time.monotonic() < deadline:
            time.sleep(_LOOK_AGAIN)
            if (now := _read(self._bucket, number)) and now != claim:
                if not now["lease"]:
                    return
                raise UsageError(
                    f"The mirror {self._bucket.url} is in use by the launch in {now['folder']} on {now['host']}. Wait "
                    "for it to end, stop it, or give this one a checkpoint.mirror of its own."
                )

    def _renew(self) -> None:
        is_last = False
        while not is_last:
            # A renewal that was slow to arrive is old by then, so the pause counts from when it was sent.
            is_last = self._released.wait(self._last_try + LEASE / _RENEWALS - time.monotonic())
            self._last_try = time.monotonic()
            with suppress(Unreachable):  # the uploads report that
                # A sync could wait for all of a large checkpoint that is being copied to the same disk.
                self._bucket.write(_name(self.number), self._content(0 if is_last else LEASE), durable=False)
                self.renewed = time.monotonic()

    def _content(self, lease: float) -> bytes:
        return json.dumps(self._owner | {"renewed": time.time(), "lease": lease}).encode()


def is_held(bucket: Bucket) -> bool:
    """By this machine's clock, which is read first, so that a slow answer does not make the claim look old."""
    asked_at = time.time()
    if not (number := _latest(bucket)):
        return False
    if not (claim := _read(bucket, number)):
        time.sleep(_LOOK_AGAIN)  # one that stays torn was left so by a power cut
        claim = _read(bucket, number)
    return bool(claim) and _seconds_left(claim, asked_at) > 0


def _name(number: int) -> str:
    return f"writers/{number}.json"


def _latest(bucket: Bucket) -> int:
    numbers = (name.removesuffix(".json") for name in bucket.names_in("writers"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _read(bucket: Bucket, number: int) -> Row:
    """Empty if it is torn, as a file is while it is written."""
    with suppress(ValueError):
        return dict(json.loads(bucket.read(_name(number))))
    return {}


def _seconds_left(claim: Row, now: float) -> float:
    return float(min(claim["lease"], claim["renewed"] + claim["lease"] - now))
