"""The cost model beside measurements on a slow link."""

from collections.abc import Iterator
from itertools import product

from tools.benchmark.cost_model import Cost, Network, Step, cost
from tools.benchmark.one_step import bytes_and_memory, seconds_on_a_slow_link
from tools.benchmark.sleepers import Job
from tools.benchmark.slow_link import BYTES_A_SECOND, why_no_link

_FORWARD, _BACKWARD = 0.012, 0.024  # seconds for each layer and micro-batch
# Ranks, micro-batches for each, shards and layers.
_SHAPES = [(2, 4, 1, 16), (3, 3, 1, 16), (4, 1, 1, 16), (2, 2, 2, 8), (3, 1, 3, 8), (4, 2, 2, 8)]


def predicted(job: Job) -> Cost:
    """The ranks share one queue, so each has that much less of the link."""
    each, rate = job.micro_batches // job.ranks, BYTES_A_SECOND / job.ranks
    step = Step(job.ranks, each, job.bitwise, job.shards, job.gradient_bytes, job.layers, job.forward, job.backward)
    return cost(step, Network(job.ranks, rate, rate, gloo=True))


def _measured(job: Job) -> Cost:
    counted = bytes_and_memory(job)
    return Cost(seconds_on_a_slow_link(job), counted.sent.total() / job.ranks, counted.memory)


def _rows() -> Iterator[str]:
    columns = ["Mode", "Ranks", "Micro-batches", "Gradient", "Seconds", "MB sent by a rank", "MB beyond the weights"]
    yield f"| {' | '.join(columns)} |"
    yield "| --- " * len(columns) + "|"
    for (ranks, each, shards, layers), bitwise in product(_SHAPES, (False, True)):
        job = Job(ranks, ranks * each, bitwise, shards, False, layers, layers * _FORWARD, layers * _BACKWARD)
        mode = ", ".join([f"sharded over {shards}"] * (shards > 1) + ["bitwise"] * bitwise) or "default"
        cells = [mode, str(ranks), str(job.micro_batches), f"{job.gradient_bytes / 1e6:.0f} MB"]
        for model, real, unit, digits in zip(predicted(job), _measured(job), (1, 1e6, 1e6), (2, 0, 0), strict=True):
            cells.append(f"{model / unit:.{digits}f} / {real / unit:.{digits}f} ({model / real - 1:+.0%})")
        yield f"| {' | '.join(cells)} |"


def check(rounds: int) -> Iterator[str]:
    """There is one round: the time is that of the sleeps and the link."""
    if reason := why_no_link():
        yield f"The cost model was not checked: {reason}"
        return
    yield "The cost model on 1 Gbit/s: predicted / measured (the error)"
    yield "\n".join(_rows())
