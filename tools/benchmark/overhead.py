"""What a step's time goes to, beyond the model and the optimizer. Each part is timed where it is called."""

import pkgutil
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from tools.benchmark.contenders import Entry, samerun
from tools.benchmark.rounds import in_processes
from tools.benchmark.steps import time_a_step
from tools.benchmark.workloads import WORKLOADS

_PARTS = {
    "Seeding": ["seeding:Seeder.seed_for_step"],
    "The gradient's norm": ["engine.updater:Updater._clip"],
    "Buffers": [f"parallel.buffers:StepBuffers.{name}" for name in ("begin_passes", "before_forward", "end_passes")],
    "Checking the loss, signals and logging": ["engine.loop:Loop.do_what_is_due"],
}
_CASES = [
    ("mlp, whole batches", 1),
    ("mlp, whole batches", 2),
    ("narrow transformer", 1),
    ("narrow transformer", 2),
    ("cnn", 1),
]


def _seconds_a_step(name: str) -> dict[str, float]:
    spent, by_step = dict.fromkeys(_PARTS, 0.0), list[dict[str, float]]()

    def timed(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **keywords)
            spent[part] += time.perf_counter() - started
            return result

        return call

    def contender(entry: Entry) -> None:
        def noting_tick(tick: Callable[[], None] = entry.tick) -> None:
            by_step.append(dict(spent))
            tick()

        entry.tick = noting_tick
        samerun(entry)

    for part, places in _PARTS.items():
        for owner, _, method in (place.rpartition(".") for place in places):
            kind = pkgutil.resolve_name(f"framework.{owner}")
            setattr(kind, method, timed(part, getattr(kind, method)))
    whole, steps = time_a_step(contender, name, "cpu").wall, WORKLOADS[name].steps
    return {"The whole step": whole} | {
        part: (by_step[-1][part] - by_step[-1 - steps][part]) / steps for part in _PARTS
    }


def overhead(rounds: int) -> Iterator[str]:
    for name, processes in _CASES:
        results = [in_processes(processes, _seconds_a_step, name) for _ in range(rounds)]
        parts = (f"{part} {median(result[part] for result in results) * 1e6:,.0f}" for part in results[0])
        yield f"Microseconds of a step of {name} on {processes} process(es): {', '.join(parts)}"
