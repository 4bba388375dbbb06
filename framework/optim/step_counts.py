"""A scheduler's step counts: those given in epochs, samples or tokens, and those left out."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any

from framework.config.intervals import Interval, as_whole_number
from framework.errors import UsageError

ToSteps = Callable[[Interval, int], int]  # how many steps a length takes, after so many others

_OF_TORCH = ("milestones", "step_size", "step_size_up", "step_size_down", "T_max", "T_0", "total_iters", "total_steps")
_TORCHS_LENGTH = 5
_WITH_UNIT = re.compile(r"\s*[\d.]+\s*(ep|sap|[kMBT]?tok)\s*")


def in_steps(entry: Any, to_steps: ToSteps, span: range, where: str) -> Any:
    """The scheduler's entry, with a number of steps in the place of each "2ep" or "50000sap". It steps in `span`."""
    if not isinstance(entry, Mapping):
        return entry
    name = str(getattr(entry.get("name"), "__name__", entry.get("name")))

    def convert(key: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            if key == "schedulers":
                return [in_steps(part, to_steps, span, f"{where}.{key}.{number}") for number, part in enumerate(value)]
            return type(value)(convert(key, item) for item in value)
        is_count = key in _OF_TORCH and name.endswith(("LR", "Restarts"))
        if isinstance(value, str) and (is_count or _WITH_UNIT.fullmatch(value)):
            if name.endswith("ReduceLROnPlateau"):
                raise UsageError(f"{where}.{key} counts evaluations, so it cannot be {value!r}. Give a number.")
            try:
                length = Interval.parse_length(value)
            except ValueError as error:
                raise UsageError(f"{where}.{key} {error}, not {value!r}.") from None
            is_at_end = (name, key) == ("wsd", "decay")
            return _last_steps(length, to_steps, span) if is_at_end else to_steps(length, span.start)
        if is_count and key == "milestones" and isinstance(as_whole_number(value), float):
            raise UsageError(f'{where}.{key} has {value!r}, which no step reaches. Give whole steps, or like "2.5ep".')
        return value

    return {key: value if key == "name" else convert(key, value) for key, value in entry.items()}


def _last_steps(length: Interval, to_steps: ToSteps, span: range) -> int:
    """The batches at the end may have another size than those at the start."""
    in_time = bisect_right(span, span.stop, key=lambda start: start + to_steps(length, start))
    return span.stop - span[in_time - 1] if in_time else to_steps(length, span.start)


def refuse_unclear_lengths(optim: Mapping[str, Any], stored: Mapping[str, Any], where: str = "optim") -> None:
    """Both are the plain section `optim`. `stored` is the checkpoint's, whose run goes on as it began."""
    if optim.get("scheduler") != stored.get("scheduler"):
        _refuse_unclear_length(optim.get("scheduler"), f"{where}.scheduler", has_milestone=False)
    for name, part in optim.get("parts", {}).items():
        refuse_unclear_lengths(part, stored.get("parts", {}).get(name, {}), f"{where}.parts.{name}")


def _refuse_unclear_length(entry: Any, where: str, has_milestone: bool) -> None:
    """A decay lasts to the end. A warm-up does not, and nothing says how long it should be."""
    entry = entry if isinstance(entry, Mapping) else {"name": entry}
    name, parts = str(entry.get("name")).removeprefix("torch.optim.lr_scheduler."), entry.get("schedulers", ())
    for number, part in enumerate(parts if name in ("SequentialLR", "ChainedScheduler") else ()):
        ends_early = has_milestone or (name == "SequentialLR" and number < len(parts) - 1)
        _refuse_unclear_length(part, f"{where}.schedulers.{number}", ends_early)
    if "total_iters" in entry:
        return
    if name == "LinearLR" and entry.get("start_factor", 1 / 3) < entry.get("end_factor", 1) and not has_milestone:
        raise UsageError(
            f"{where} is a LinearLR that rises, and nothing says for how long. For a warm-up, give it total_iters, or "
            "use optim.warmup. For a decay to the end of the run, give it start_factor 1.0 and end_factor 0.0."
        )
    is_a_stage = "factor" in entry and has_milestone
    if name == "ConstantLR" and entry.get("factor") != 1 and not is_a_stage:
        raise UsageError(
            f"{where} is a ConstantLR, which multiplies the rate by its factor (1/3 by default) for total_iters steps. "
            "Give it total_iters. For a constant rate, give it factor 1.0, or leave the scheduler out."
        )


def had_torchs_lengths(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two recipes of a schedule differ only in that the saved one is from before lengths were filled in."""

    def with_saved_lengths(value: Any, then: Any) -> Any:
        if isinstance(value, list) and isinstance(then, list) and len(value) == len(then):
            return list(map(with_saved_lengths, value, then))
        if not (isinstance(value, dict) and isinstance(then, dict)):
            return value
        value = {key: with_saved_lengths(item, then.get(key)) for key, item in value.items()}
        is_state = "last_epoch" in then and then.get("total_iters") == _TORCHS_LENGTH
        return value | {"total_iters": _TORCHS_LENGTH} if is_state else value

    has_entry = bool(now["scheduler"] and now["scheduler"][0])  # or else the user's code has changed the length
    return has_entry and saved != now and saved == with_saved_lengths(now, saved)
