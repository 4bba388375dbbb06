"""A scheduler's step counts, given in epochs or samples."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from framework.config.intervals import Interval, as_whole_number
from framework.errors import UsageError

_OF_TORCH = ("milestones", "step_size", "step_size_up", "step_size_down", "T_max", "T_0", "total_iters", "total_steps")
_WITH_UNIT = re.compile(r"\s*[\d.]+\s*(ep|sap)\s*")


def in_steps(entry: Any, to_steps: Callable[[Interval], int], where: str) -> Any:
    """The scheduler's entry, with a number of steps in the place of each "2ep" or "50000sap"."""
    if not isinstance(entry, Mapping):
        return entry
    name = str(getattr(entry.get("name"), "__name__", entry.get("name")))

    def convert(key: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            if key == "schedulers":
                return [in_steps(part, to_steps, f"{where}.{key}.{number}") for number, part in enumerate(value)]
            return type(value)(convert(key, item) for item in value)
        is_count = key in _OF_TORCH and name.endswith(("LR", "Restarts"))
        if isinstance(value, str) and (is_count or _WITH_UNIT.fullmatch(value)):
            if name.endswith("ReduceLROnPlateau"):
                raise UsageError(f"{where}.{key} counts evaluations, so it cannot be {value!r}. Give a number.")
            try:
                return to_steps(Interval.parse_length(value))
            except ValueError as error:
                raise UsageError(f"{where}.{key} {error}, not {value!r}.") from None
        if is_count and key == "milestones" and isinstance(as_whole_number(value), float):
            raise UsageError(f'{where}.{key} has {value!r}, which no step reaches. Give whole steps, or like "2.5ep".')
        return value

    return {key: value if key == "name" else convert(key, value) for key, value in entry.items()}
