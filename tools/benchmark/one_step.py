"""Measuring one step of a sleeping model, in new processes. The steps before it have neither sleeps nor a slow link."""

import ctypes
import os
import time
from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from tools.benchmark import counters
from tools.benchmark.rounds import in_processes
from tools.benchmark.sleepers import Job, Sleeper, train
from tools.benchmark.slow_link import Link, new_link

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Measured(NamedTuple):
    seconds: float
    sent: Counter[tuple[int, int]]  # bytes, by the ranks of the sender and the receiver
    memory: int  # the peak in bytes beyond what was there before the first step, on the fullest rank

    def bytes_within_and_between(self, node_size: int) -> tuple[int, int]:
        within = sum(count for (one, other), count in self.sent.items() if one // node_size == other // node_size)
        return within, self.sent.total() - within


def seconds_on_a_slow_link(job: Job) -> float:
    with new_link() as link:
        return float(in_processes(job.ranks, _measure, job, link).seconds)


def bytes_and_memory(job: Job) -> Measured:
    measured: Measured = in_processes(job.ranks, _measure, job, None)
    return measured


def _measure(job: Job, link: Link | None) -> Measured:
    _set_allocator(keeps_freed_memory=link is not None)
    if link:
        link.enter()
    if job.node:
        os.environ.update(LOCAL_WORLD_SIZE=str(job.node), LOCAL_RANK=str(int(os.environ["RANK"]) % job.node))
    train(job, _warm_up(job) + 1, (meter := _Meter(job, link)).tick)
    return meter.measured


def _warm_up(job: Job) -> int:
    """DDP lays out its buckets anew in its second step, and a sharded model learns the order of its collectives."""
    return 2 if job.shards == 1 else 3


def _set_allocator(keeps_freed_memory: bool) -> None:
    """For a time, every contender gets the setting that Samerun chooses. For memory, only live tensors may count."""
    mapped_from, trimmed_from = (2**25, 2**30) if keeps_freed_memory else (2**17, 2**17)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(mapped_from)  # too late for glibc, but Samerun then leaves it alone
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mapped_from)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, trimmed_from)


class _Meter:
    def __init__(self, job: Job, link: Link | None) -> None:
        self._job, self._link, self._steps = job, link, -1

    def tick(self) -> None:
        self._steps += 1
        if self._steps == 0:
            self._memory_at_rest = counters.memory()
        elif self._steps == _warm_up(self._job):
            self._start()
        elif self._steps > _warm_up(self._job):
            self._stop()

    def _start(self) -> None:
        dist.barrier()  # waits until the last step's bytes have arrived
        if self._link and dist.get_rank() == 0:
            self._link.slow_down()
        Sleeper.seconds = self._job.forward / self._job.layers, self._job.backward / self._job.layers
        counters.reset_peak_memory()
        self._received = counters.bytes_received()
        dist.barrier()  # waits until every rank has read its counters
        self._started = time.perf_counter()

    def _stop(self) -> None:
        dist.barrier()  # waits for the slowest rank
        seconds, memory = time.perf_counter() - self._started, counters.peak_memory() - self._memory_at_rest
        received = {ends: count - self._received.get(ends, 0) for ends, count in counters.bytes_received().items()}
        by_rank: list[Any] = [None] * self._job.ranks
        dist.all_gather_object(by_rank, (memory, received))
        rank_at = {ends: rank for rank, (_, received) in enumerate(by_rank) for ends in received}
        sent = Counter[tuple[int, int]]()
        for rank, (_, received) in enumerate(by_rank):
            for (here, there), count in received.items():
                if count:
                    sent[rank_at[there, here], rank] += count
        self.measured = Measured(seconds, sent, max(memory for memory, _ in by_rank))
