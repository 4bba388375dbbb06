"""The time of an ordinary step."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from typing import Any, NamedTuple

import torch

from tools.benchmark.contenders import PEERS, Entry, plain_loop, samerun
from tools.benchmark.rounds import in_processes, in_turns, ratio
from tools.benchmark.workloads import WORKLOADS

Contender = Callable[[Entry], None]


class Seconds(NamedTuple):
    wall: float
    cpu: float  # of all of rank 0's threads


def time_a_step(contender: Contender, name: str, device_type: str, steps: int | None = None) -> Seconds:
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
            times.append(Seconds(time.perf_counter(), time.process_time()))

    contender(Entry(WORKLOADS[name], warm_up + steps, device, tick))
    return Seconds(*((end - start) / steps for start, end in zip(*times, strict=True)))


def _tuned(contender: Contender, entry: Entry) -> None:
    entry.tune()
    contender(entry)


def _take_turns(
    ways: Mapping[str, Contender], name: str, processes: int, device: str, rounds: int
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Wall times, and CPU times."""
    measure = functools.partial(in_processes, processes, time_a_step)
    times = in_turns({key: functools.partial(measure, way, name, device) for key, way in ways.items()}, rounds)
    return {key: [t.wall for t in times[key]] for key in ways}, {key: [t.cpu for t in times[key]] for key in ways}


def step_table(names: list[str], counts: list[int], device: str, rounds: int) -> Iterator[str]:
    ways: dict[str, Contender] = {
        "Baseline": plain_loop,
        "Tuned loop": functools.partial(_tuned, plain_loop),
        "Samerun": samerun,
    }
    for peer in PEERS:
        ways |= {peer.__name__.title(): peer, f"{peer.__name__.title()}, tuned": functools.partial(_tuned, peer)}
    columns = ["Workload", "Processes", *ways, "Samerun over the tuned loop", "The same, in CPU time"]
    yield f"| {' | '.join(columns)} |"
    yield "| --- " * len(columns) + "|"
    for name in names:
        for count in counts:
            wall, cpu = _take_turns(ways, name, count, device, rounds)
            baseline = wall.pop("Baseline")
            ratios = [ratio(values, baseline) for values in wall.values()]
            ratios += [ratio(times["Samerun"], times["Tuned loop"]) for times in (wall, cpu)]
            yield f"| {name} | {count} | {median(baseline) * 1000:.2f} ms | {' | '.join(ratios)} |"


def bitwise(rounds: int) -> Iterator[str]:
    ways = {str(on): functools.partial(samerun, micro_batch_size=32, bitwise=on) for on in (False, True)}
    times, _ = _take_turns(ways, "cnn", 2, "cpu", rounds)
    yield f"Step with train.bitwise, over the default: {ratio(times['True'], times['False'])}"


def exactness_on_gpu(names: list[str], rounds: int) -> Iterator[str]:
    """On one GPU, where each of the two settings costs only what its kernels do."""
    for name in names:
        settings: dict[str, dict[str, Any]] = {
            "default": {},
            "deterministic": {"deterministic": True},
            "bitwise": {"bitwise": True, "micro_batch_size": WORKLOADS[name].batch_size},
        }
        ways = {key: functools.partial(samerun, **train) for key, train in settings.items()}
        times, _ = _take_turns(ways, name, 1, "cuda", rounds)
        default = times.pop("default")
        costs = ", ".join(f"with train.{key} {ratio(values, default)}" for key, values in times.items())
        yield f"A step of {name}, over the default ({median(default) * 1000:.2f} ms): {costs}"
