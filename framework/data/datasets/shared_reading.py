"""Reading that the ranks share, and that may take longer than any timeout."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from framework.data.datasets.digests import Progress
from framework.distributed.context import ProcessContext
from framework.distributed.watchdog import note_background_progress

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 4  # a network's disk answers several requests in the time of one
_MEET_EVERY, _LOG_EVERY = 0.25, 15.0  # seconds


class _Meter:
    """The threads take no lock, as a lost count does no harm."""

    def __init__(self) -> None:
        self.calls = self.bytes = 0

    def note(self, size: int) -> None:
        self.calls += 1
        self.bytes += size


def read_shared(jobs: Sequence[Callable[[Progress], T]], context: ProcessContext) -> Iterator[T]:
    """A collective. Every rank has the same jobs, and gets the results of its own share, in no fixed order."""
    meter, pool = _Meter(), ThreadPoolExecutor(_THREADS)
    pending = {pool.submit(job, meter.note) for job in jobs[context.rank :: context.world_size]}
    logged, calls_before, left = time.monotonic(), 0, len(jobs)
    try:
        while left:
            done, pending = wait(pending, _MEET_EVERY)
            yield from (future.result() for future in done)
            # Waits for no rank's reading, so that a rank which has finished never sits in a collective for long.
            reports = context.all_gather_object((len(pending), meter.calls, meter.bytes))
            left, calls, size = map(sum, zip(*reports, strict=True))
            if calls != calls_before:  # a disk that hangs should still end the job
                note_background_progress()
            calls_before = calls
            if left and context.is_main and time.monotonic() - logged > _LOG_EVERY:
                share = 100 * (len(jobs) - left) // len(jobs)
                logger.info("Fingerprinting the data's files: %d%% done, %.1f GB read.", share, size / 1e9)
                logged = time.monotonic()
    finally:
        pool.shutdown(wait=not pending, cancel_futures=True)
