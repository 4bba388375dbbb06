"""Keys that mean nothing to a search. W&B only warns of them, and so do we, unless one was meant to have an effect."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from framework.errors import UsageError, nearest

logger = logging.getLogger(__name__)

Layout = Mapping[str, Collection[str]]  # the keys of each section, with "" for the top level

_OF_A_PARAMETER = {"value", "values", "min", "max", "distribution", "parameters"}
_GOALS = ("min", "max", "minimize", "maximize", "minimise", "maximise")
_LIMITS = ("count", "max_runs", "num_runs", "max_trials", "num_trials", "n_trials")


def with_run_cap(raw: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """`count: 20` means nothing to W&B, but whoever wrote it wants 20 trials."""
    limits = [key for key in _LIMITS if type(raw.get(key)) is int and raw[key] > 0]
    if len(limits) != 1 or "run_cap" in raw:
        return raw
    return {"run_cap" if key in limits else key: value for key, value in raw.items()}


def without_unknown_keys(raw: Mapping[Any, Any], layout: Layout, labels: Collection[str]) -> dict[Any, Any]:
    """`labels` are the top-level keys without effect, so that a misspelt one does no harm."""

    def known(entries: Mapping[Any, Any], section: str) -> dict[Any, Any]:
        for key in entries:
            if key not in layout[section]:
                _judge(str(key), entries[key], section, layout, labels)
        return {key: value for key, value in entries.items() if key in layout[section]}

    return {
        key: known(value, key) if key in layout and isinstance(value, Mapping) else value
        for key, value in known(raw, "").items()
    }


def _judge(key: str, value: Any, section: str, layout: Layout, labels: Collection[str]) -> None:
    path, own = f"{section}.{key}".lstrip("."), [name for name in layout[section] if section or name not in labels]
    unknown = f"Unknown study file key {path}."
    for other, names in layout.items():
        if other != section and key.removeprefix(f"{other}.") in names and (other or key not in labels):
            raise UsageError(f"{unknown} Move it {f'under {other}' if other else 'to the top level'}, or take it out.")
    swapped = next((name for name in own if sorted(name) == sorted(key.lower())), None)
    if meant := swapped or nearest(key, own, cutoff=0.8):
        raise UsageError(f"{unknown} Did you mean {meant!r}? If not, take it out.")
    if isinstance(value, Mapping) and _OF_A_PARAMETER & value.keys():
        raise UsageError(f"{unknown} It looks like a parameter: indent it under parameters, or take it out.")
    if value in _GOALS:
        raise UsageError(f"{unknown} If it is the metric's goal, write 'goal: {value[:3]}imize' under metric.")
    if key in _LIMITS and "run_cap" in own:
        hint = " To limit the trials, use run_cap or --count."
    else:
        hint = f" Did you mean {meant}?" if (meant := nearest(key, own)) else ""
    logger.warning("The study file's key %s is unknown, and has no effect.%s", path, hint)
