"""What a run pays for keeping its journal, which is too little to show in the difference of two runs' times."""

import functools
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from tools.benchmark.contenders import samerun
from tools.benchmark.rounds import in_processes
from tools.benchmark.steps import time_a_step

_STEPS = {"mlp, whole batches": 800, "mlp": 800, "cnn": 60}  # within the journal's length, after which it costs nothing


def _share_of_a_step(name: str) -> tuple[float, float]:
    """The seconds that rank 0 spends in the journal for each step after a checkpoint, and those of a whole step."""
    from framework.checks.journal import Journaling

    spent, steps = [], _STEPS[name]

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            started = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - started)

        return call

    for method in ("before_step", "after_step"):
        setattr(Journaling, method, timed(getattr(Journaling, method)))
    step = time_a_step(functools.partial(samerun, saves_once_at=steps // 5), name, "cpu", steps).wall
    return sum(spent[-2 * steps :]) / steps, step


def overhead(rounds: int) -> Iterator[str]:
    for name in _STEPS:
        results = [in_processes(1, _share_of_a_step, name) for _ in range(rounds)]
        seconds, share = median(spent for spent, _ in results), median(spent / step for spent, step in results)
        yield f"The resume check's journal, for {name}: {seconds * 1e6:.0f} microseconds a step, which is {share:.2%}"
