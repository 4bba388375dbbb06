"""What adding up the gradients costs: time on a slow link, memory, and bytes within and between nodes."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from statistics import median

from tools.benchmark.one_step import bytes_and_memory, seconds_on_a_slow_link
from tools.benchmark.rounds import in_turns, ratio
from tools.benchmark.sleepers import Job
from tools.benchmark.slow_link import why_no_link

# The link needs 64 ms for a layer's all-reduce. Accumulation cuts a batch into more micro-batches, and so leaves less
# time to hide that in. A sharded model sends each layer in each round, so five layers show as much as 25.
_TIMED = (
    Job(2, 2, forward=1.2, backward=2.4),
    Job(2, 8, forward=0.15, backward=0.4),
    Job(2, 2, shards=2, forward=0.6, backward=1.6),
    Job(2, 8, shards=2, layers=5, forward=0.03, backward=0.08),
)


def step_times(rounds: int) -> Iterator[str]:
    if reason := why_no_link():
        yield f"No step was timed on a slow link: {reason}"
        return
    for job in _TIMED:
        jobs = {"by hand": replace(job, by_hand=True), "default": job, "bitwise": replace(job, bitwise=True)}
        times = in_turns({name: functools.partial(seconds_on_a_slow_link, job) for name, job in jobs.items()}, rounds)
        by_hand = times["by hand"]
        yield (
            f"A {'sharded ' * (job.shards > 1)}step on 1 Gbit/s, with {job.gradient_bytes / 1e6:.0f} MB of gradients "
            f"and {job.micro_batches} micro-batches of {job.forward:g} + {job.backward:g} s on {job.ranks} ranks, "
            f"over hand-written {'FSDP2' if job.shards > 1 else 'DDP'} ({median(by_hand):.2f} s): "
            f"{ratio(times['default'], by_hand)}, and with train.bitwise {ratio(times['bitwise'], by_hand)}"
        )


def gradient_copies(rounds: int) -> Iterator[str]:
    """Memory hardly varies, so there is one round. 47 has five set bits, and leaves five over on seven ranks."""
    for job in (Job(3, 21), Job(7, 47)):
        peaks = (bytes_and_memory(replace(job, bitwise=on)).memory for on in (False, True))
        default, bitwise = (peak / job.gradient_bytes for peak in peaks)
        yield (
            f"Peak memory beyond the weights, in copies of a gradient of {job.gradient_bytes / 1e6:.0f} MB, with "
            f"{job.micro_batches} micro-batches on {job.ranks} ranks: {default:.2f}, and with train.bitwise "
            f"{bitwise:.2f}, which is {bitwise - default:.2f} more"
        )


def bytes_on_each_link(rounds: int) -> Iterator[str]:
    """Bytes do not vary, so there is one round."""
    for (shards, mode), each in product(
        {1: "whole", 2: "sharded in each node", 4: "sharded over both"}.items(), (1, 4)
    ):
        job, figures = Job(4, 4 * each, shards=shards, layers=3, node=2), []
        for bitwise in (False, True):
            within, between = bytes_and_memory(replace(job, bitwise=bitwise)).bytes_within_and_between(2)
            figures.append(f"{within / job.gradient_bytes:.2f} and {between / job.gradient_bytes:.2f}")
        yield (
            f"Bytes of a step within and between two nodes of two ranks, {mode}, in copies of the gradient, with "
            f"{job.micro_batches} micro-batches: {figures[0]}, and with train.bitwise {figures[1]}"
        )
