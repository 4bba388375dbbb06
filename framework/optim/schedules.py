"""The schedules of a run's one or several optimizers, as one."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.optim import Optimizer

from framework.config.intervals import Interval
from framework.config.settings import OptimSettings
from framework.errors import UsageError
from framework.optim.layer_decay import is_lower_layer, log_layers, set_rates_of_layers
from framework.optim.schedule import Schedule

ONLY = ""  # the name of an optimizer that has no other beside it


def by_name(optimizer: Optimizer | Mapping[str, Optimizer]) -> dict[str, Optimizer]:
    return dict(optimizer) if isinstance(optimizer, Mapping) else {ONLY: optimizer}


def name_of(wanted: Optimizer, optimizers: Optimizer | Mapping[str, Optimizer]) -> str:
    return next(name for name, optimizer in by_name(optimizers).items() if optimizer is wanted)


class Schedules(dict[str, Schedule]):
    @classmethod
    def of(
        cls,
        optimizers: Mapping[str, Optimizer],
        settings: OptimSettings,
        in_iterations: Callable[[Interval | None], int],
        parameter_names: Mapping[Any, str],
    ) -> "Schedules":
        schedules = cls()
        for name, optimizer in optimizers.items():
            own = settings.part(name)
            schedules[name] = Schedule(optimizer, in_iterations(own.warmup), own.scheduler, parameter_names)
        log_layers(optimizers.values(), parameter_names)
        return schedules

    def start(self, total_steps: int, build_scheduler: Callable[[Optimizer], Any]) -> None:
        for schedule in self.values():
            schedule.start(total_steps, functools.partial(build_scheduler, schedule.optimizer))
            set_rates_of_layers(schedule.optimizer)

    def advance(self) -> None:
        for schedule in self.values():
            schedule.advance()
            set_rates_of_layers(schedule.optimizer)

    def observe(self, score: float) -> None:
        for schedule in self.values():
            schedule.observe(score)
            set_rates_of_layers(schedule.optimizer)

    @property
    def follow_metric(self) -> bool:
        return any(schedule.follows_metric for schedule in self.values())

    def rates(self) -> dict[str, float]:
        """By the names to log them under: "lr", "lr/1" for the next group, "lr/generator" for a named optimizer."""
        rates: dict[str, float] = {}
        for name, schedule in self.items():
            groups = zip(schedule.optimizer.param_groups, schedule.rates(), strict=True)
            full = [rate for group, rate in groups if not is_lower_layer(group)]
            rates |= {_name_of_rate(name, number): rate for number, rate in enumerate(full)}
        return rates

    def shaped(self, values: dict[str, Any]) -> Any:
        """One value for the only optimizer, or a dict of them for several."""
        return values[ONLY] if ONLY in self else values

    def state_dict(self) -> dict[str, Any]:
        states = {name: schedule.state_dict() for name, schedule in self.items()}
        keys = ("optimizer", "scheduler", "schedule")
        return {key: self.shaped({name: state[key] for name, state in states.items()}) for key in keys}

    def load_state_dict(self, state: Mapping[str, Any], steps: int, retyped: Collection[Any] = ()) -> None:
        if state.get("schedule"):  # by optimizer, if there were several
            is_one = state["schedule"].keys() == {"recipe", "scores"}
        else:  # from a hand-written launcher
            is_one = "param_groups" in state["optimizer"] or ONLY in self
        saved = [ONLY] if is_one else sorted(state["optimizer"])
        if saved != sorted(self):
            before, now = (" and ".join(names) or "the whole model" for names in (saved, sorted(self)))
            raise UsageError(f"The checkpoint optimizes {before}, and the config {now}. Change optim.parts back.")
        for name, schedule in self.items():
            mine = {key: state[key] for key in ("optimizer", "scheduler", "schedule") if state.get(key)}
            schedule.load_state_dict(mine if name == ONLY else {key: mine[key][name] for key in mine}, steps, retyped)
            set_rates_of_layers(schedule.optimizer)


@functools.cache
def _name_of_rate(optimizer: str, group: int) -> str:
    return "/".join(str(part) for part in ("lr", optimizer, group) if part)
