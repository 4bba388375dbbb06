"""Reading the config values that may be written in several forms. Each function raises ValueError with the fix."""

import re
from typing import Any

from framework.config.intervals import as_whole_number

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def micro_batch_size(value: Any) -> Any:
    value = as_whole_number(value)
    if value in (None, "auto") or (type(value) is int and value > 0):
        return value
    raise ValueError('should be a positive integer or "auto"')


def compile_arguments(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) and "modules" in value:
        patterns = [value["modules"]] if isinstance(value["modules"], str) else value["modules"]
        if not (isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)):
            raise ValueError('should have paths or class names as its "modules", like ["generator", "Block"]')
        return value | {"modules": list(patterns)}
    if isinstance(value, dict) or value is None:
        return value
    if isinstance(value, bool):
        return {} if value else None
    if value in _COMPILE_MODES:
        return {"mode": value}
    raise ValueError(
        f"should be true, false, a dict of torch.compile's arguments or one of {', '.join(_COMPILE_MODES)}"
    )


def deterministic(value: Any) -> Any:
    if isinstance(value, bool) or value == "warn":
        return value
    raise ValueError('should be true, false or "warn"')


def iteration_range(value: Any) -> range | None:
    if value is None:
        return None
    edges = [as_whole_number(edge) for edge in value] if isinstance(value, list | tuple) else []
    if [type(edge) for edge in edges] != [int, int] or not 1 <= edges[0] <= edges[1]:
        raise ValueError("should be the first and the last iteration to trace, like [10, 14]")
    return range(edges[0], edges[1] + 1)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def blocks(value: Any) -> list[str] | None:
    """No patterns stand for the model's repeated blocks."""
    if isinstance(value, bool) or value in (None, [], ()):
        return [] if value is True else None
    if all(isinstance(pattern, str) for pattern in as_list(value)):
        return as_list(value)
    raise ValueError('should be true, false or patterns of modules, like ["blocks.*"]')


def shard_group(value: Any) -> Any:
    value = as_whole_number(value)
    if value in ("job", "node") or (type(value) is int and value > 0):
        return value
    raise ValueError('should be "job", "node" or a number of processes')


def skipped_samples(value: Any) -> dict[int, int]:
    """From each dataset index to the first iteration that goes without it."""
    pairs = value.items() if isinstance(value, dict) else ((index, 1) for index in _numbers(value))
    found = {int(index) if str(index).isdecimal() else -1: as_whole_number(first) for index, first in pairs}
    if -1 in found or not all(type(first) is int and first > 0 for first in found.values()):
        raise ValueError("should be dataset indices, like [17, 40], or each with its first iteration, like {17: 500}")
    return found


def skipped_steps(value: Any) -> list[range]:
    items = map(as_whole_number, _numbers(value))
    try:
        return [iteration_range(item if isinstance(item, list | tuple) else [item, item]) or range(0) for item in items]
    except ValueError:
        raise ValueError("should be iterations, or pairs of a first and a last one, like [312, [500, 520]]") from None


def _numbers(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [] if value is None else [value]


def url(value: Any) -> str | None:
    if value is None or value is False:
        return None
    if re.search(r"/attempts/\d+/*$|/epc\[[^/]*/*$", str(value)):
        raise ValueError("should be a whole mirror. To go on from an attempt or a checkpoint, use --resume_from")
    if isinstance(value, str) and re.fullmatch(r"[a-z][a-z0-9+]*://.*[^/\s].*", value.strip()):
        return value.strip().rstrip("/")
    raise ValueError("should be a URL, such as s3://bucket/runs/name or file:///mnt/runs/name")


def name_or_function(value: Any) -> Any:
    if value is None or callable(value) or (isinstance(value, str) and value):
        return value
    raise ValueError('should be the name of a column or an attribute, like "targets", or a function of the dataset')
