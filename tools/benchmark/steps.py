"""The time of an ordinary step."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch

from tools.benchmark.contenders import CONTENDERS, Entry, samerun
from tools.benchmark.rounds import in_processes, in_turns, ratio
from tools.benchmark.workloads import WORKLOADS


def seconds_a_step(contender: Callable[[Entry], None], name: str, device_type: str, steps: int | None = None) -> float:
    """The mean, after a fifth as many steps of warming up."""
    steps = steps or WORKLOADS[name].steps
    warm_up, done, times = max(steps // 5, 1), 0, []
    device = torch.device(device_type)
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

    def tick() -> None:
        nonlocal done
        done += 1
        if done in (warm_up, warm_up + steps):
            if device_type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    contender(Entry(WORKLOADS[name], warm_up + steps, device, tick))
    return (times[1] - times[0]) / steps


def _measure(processes: int, contender: Callable[[Entry], None], name: str, device: str) -> Callable[[], float]:
    return functools.partial(in_processes, processes, seconds_a_step, contender, name, device)


def step_table(names: list[str], counts: list[int], device: str, rounds: int) -> Iterator[str]:
    yield "| Workload | Processes | Baseline | Limit | Lightning | Accelerate | Samerun | Samerun over the limit |"
    yield "| --- " * 8 + "|"
    for name in names:
        for count in counts:
            times = in_turns({each.__name__: _measure(count, each, name, device) for each in CONTENDERS}, rounds)
            reference = times.pop("baseline")
            ratios = [ratio(values, reference) for values in times.values()] + [ratio(times["samerun"], times["limit"])]
            yield f"| {name} | {count} | {median(reference) * 1000:.2f} ms | {' | '.join(ratios)} |"


def bitwise(rounds: int) -> Iterator[str]:
    ways = {str(on): functools.partial(samerun, micro_batch_size=32, bitwise=on) for on in (False, True)}
    times = in_turns({key: _measure(2, way, "cnn", "cpu") for key, way in ways.items()}, rounds)
    yield f"Step with train.bitwise, over the default: {ratio(times['True'], times['False'])}"
