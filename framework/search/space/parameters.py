"""The `parameters` of a study file, in Weights & Biases' sweep format."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from framework.config.intervals import as_whole_number
from framework.config.plain import LAUNCH_KEYS
from framework.errors import UsageError, import_extra, suggest
from framework.search.space.distributions import Choice, Distribution, Number
from framework.search.space.groups import as_group, outer_first

_BOUNDS: dict[str, float | None] = {"min": None, "max": None}
_BELL, _BETA, _STEP = {"mu": 0, "sigma": 1}, {"a": 1, "b": 1}, {"q": 1}
# Each one's keys, with their defaults. None is required.
_NUMERIC: dict[str, Mapping[str, float | None]] = {
    **dict.fromkeys(("uniform", "int_uniform", "log_uniform", "log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("inv_log_uniform", "inv_log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("q_uniform", "q_log_uniform", "q_log_uniform_values"), _BOUNDS | _STEP),
    **dict.fromkeys(("normal", "log_normal"), _BELL),
    **dict.fromkeys(("q_normal", "q_log_normal"), _BELL | _STEP),
    "beta": _BETA,
    "q_beta": _BETA | _STEP,
}
_KEYS = {
    "constant": ("value",),
    **dict.fromkeys(("categorical", "categorical_w_probabilities"), ("values", "probabilities")),
    **_NUMERIC,
}
_ALL_KEYS = {"distribution", "parameters", *(key for keys in _KEYS.values() for key in keys)}
_SMALLEST_EXPONENT = 0.01  # a positive one below this is a value, such as a learning rate
_LARGEST_EXPONENT = 700
_LARGEST_LIKELY_EXPONENT = 25  # e to this power is 72 billion


def parse_parameters(entries: Any, has_begun: bool = False) -> dict[str, Distribution]:
    """By dotted key. A population that `has_begun` cannot change its bounds, so they are not doubted then."""
    given: dict[str, Any] = {}
    for key, entry in _by_dotted_key(entries, ""):
        if repr(given.setdefault(key, entry)) != repr(entry):
            raise UsageError(f"{key} is given twice, as {given[key]} and as {entry}. Keep one of them.")
    check_keys(given)
    found = {key: _parse(key, entry, has_begun) for key, entry in outer_first(given.items())}
    for key, choice in found.items():
        if isinstance(choice, Choice):
            found[key] = replace(choice, values=[as_group(key, value, found) for value in choice.values])
    return found


def _by_dotted_key(entries: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(entries, Mapping) or not entries:
        raise UsageError(f"{prefix}parameters should hold config keys, each like 'optim.lr: {{values: [0.1, 0.01]}}'.")
    for name, entry in entries.items():
        if isinstance(entry, Mapping) and list(entry) == ["parameters"]:
            yield from _by_dotted_key(entry["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def check_keys(keys: Iterable[str]) -> None:
    """That they can be given together to `--set`."""
    earlier: set[str] = set()
    for key in keys:
        if "=" in key or key != key.strip() or not all(key.split(".")):
            raise UsageError(f"{key!r} is not a config key. Write it like optim.lr.")
        if key in (*LAUNCH_KEYS, "task", "group", "config"):
            raise UsageError(f"{key} cannot be a parameter, because the launcher gives it. Take it out.")
        if key in earlier:
            raise UsageError(f"{key} is given twice. Keep one of them.")
        earlier.add(key)


def _parse(key: str, entry: Any, has_begun: bool) -> Distribution:
    if not isinstance(entry, Mapping) or not entry:
        form = "values" if isinstance(entry, list) else "value"
        raise UsageError(f"{key} needs value, values, or min and max. Write it like '{key}: {{{form}: {entry}}}'.")
    for name in entry.keys() - _ALL_KEYS:
        nested = f"To nest, write {key}.{name}, or put it under 'parameters'." if type(entry[name]) is dict else None
        raise UsageError(f"{key} has the unknown key {name!r}. {nested or suggest(name, _ALL_KEYS)}")
    kind = str(entry.get("distribution") or _implied(entry))
    if kind not in _KEYS:
        raise UsageError(f"{key} has the unknown distribution {kind!r}. {suggest(kind, _KEYS)}")
    for name in entry.keys() - {"distribution", *_KEYS[kind]}:
        raise UsageError(f"{key} is {kind}, which takes {', '.join(_KEYS[kind])} and no {name}. Change one of them.")
    if kind == "constant":
        return _choice(key, [entry["value"]] if "value" in entry else None, None)
    if kind not in _NUMERIC:
        return _choice(key, entry.get("values"), entry.get("probabilities"))
    numbers = {name: _number(key, name, entry.get(name, default)) for name, default in _NUMERIC[kind].items()}
    if kind.endswith("log_uniform") and not has_begun:
        _check_exponents(key, kind, numbers["min"], numbers["max"])
    if (parsed := _numeric(key, kind, numbers)).size == 0:
        raise UsageError(f"{key} has no multiple of q from its min to its max. Lower q, or widen the range.")
    return parsed


def _implied(entry: Mapping[str, Any]) -> str:
    if "value" in entry or "values" in entry:
        return "constant" if "value" in entry else "categorical"
    return "int_uniform" if type(entry.get("min")) is type(entry.get("max")) is int else "uniform"


def _choice(key: str, values: Any, weights: Any) -> Choice:
    if not isinstance(values, list) or not values:
        raise UsageError(f"{key} needs a value, or values as a list like [32, 64], not {values!r}.")
    for value, count in Counter(repr(as_whole_number(value)) for value in values).items():
        if count > 1:
            raise UsageError(f"{key} lists {value} twice. List each value once, and write decimals with a point.")
    if weights is None:
        return Choice(values)
    weights = [_number(key, "probabilities", weight) for weight in weights] if isinstance(weights, list) else []
    if len(weights) != len(values) or min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=0.011):
        raise UsageError(f"{key} needs a probability for each of its {len(values)} values, and they must add up to 1.")
    return Choice(*zip(*(pair for pair in zip(values, weights, strict=True) if pair[1]), strict=True))


def _number(key: str, name: str, value: Any) -> float:
    if type(value) not in (int, float) or abs(value) > 1e300:
        raise UsageError(f"{key} needs a number for {name}, like 0.001 or 1e-3 without quotes, not {value!r}.")
    if name in ("sigma", "a", "b", "q") and value <= 0:
        raise UsageError(f"{key} has {name} {value}. Make it positive.")
    return value  # type: ignore[no-any-return]


def _numeric(key: str, kind: str, given: Mapping[str, float]) -> Number:
    step, log = as_whole_number(given.get("q")), "log_" in kind
    if "min" not in given:
        stats = import_extra("scipy.stats", "scipy", f"The distribution {kind}")
        if "a" in given:
            return Number(0, 1, step=step, shape=stats.beta(given["a"], given["b"]))
        return Number(0 if log else -math.inf, log=log, step=step, shape=stats.norm(given["mu"], given["sigma"]))
    low, high = given["min"], given["max"]
    if low > high:
        raise UsageError(f"{key} has its min ({low}) above its max ({high}). Swap them.")
    if kind == "int_uniform":
        if low % 1 or high % 1:
            raise UsageError(f"{key} is int_uniform, from {low} to {high}. Give integers, or make it uniform.")
        return Number(int(low), int(high), step=1)
    if kind.endswith("log_uniform"):
        low, high = _from_exponents(key, kind, low, high)
    if log and low <= 0:
        raise UsageError(f"{key} is {kind}, so its min cannot be {low}. Make it positive.")
    return Number(low, high, log, step)


def _from_exponents(key: str, kind: str, low: float, high: float) -> tuple[float, float]:
    meant = f"For values from {low} to {high}, use {kind}_values."
    if max(-low, high) > _LARGEST_EXPONENT:
        raise UsageError(f"{key} is {kind}, whose min and max are natural logarithms. {meant}")
    return (math.exp(-high), math.exp(-low)) if kind.startswith("inv") else (math.exp(low), math.exp(high))


def _check_exponents(key: str, kind: str, low: float, high: float) -> None:
    """W&B's log_uniform takes logarithms, and is often given the values themselves."""
    is_small = 0 < low <= _SMALLEST_EXPONENT or (0 <= low <= high <= 1 and (low, high) != (0, 1))
    is_large = low >= 0 and high > _LARGEST_LIKELY_EXPONENT and not kind.startswith("inv")
    if is_small or is_large:
        least, most = _from_exponents(key, kind, low, high)
        raise UsageError(
            f"{key} is {kind}, whose min and max are natural logarithms, so it would lie from {least:.5g} to "
            f"{most:.5g}. For values from {low} to {high}, use {kind}_values. If you do want that other range, give "
            f"it to {kind}_values too."
        )
