"""From the entries of `train.callbacks` to callbacks."""

from collections.abc import Sequence
from typing import Any

from framework.callbacks.callback import Callback
from framework.callbacks.gradient_norms import GradientNorms
from framework.callbacks.gradual_unfreezing import GradualUnfreezing
from framework.callbacks.lm_eval import LmEval
from framework.callbacks.skip_spikes import SkipSpikes
from framework.callbacks.time_limit import TimeLimit
from framework.callbacks.weight_averaging import StochasticWeightAveraging
from framework.errors import UsageError
from framework.registry import build_entry, parse_entry
from framework.seeding import Seeder

BUILT_IN = {
    "gradient_norms": GradientNorms,
    "gradual_unfreezing": GradualUnfreezing,
    "lm_eval": LmEval,
    "skip_spikes": SkipSpikes,
    "swa": StochasticWeightAveraging,
    "time_limit": TimeLimit,
}
POINTS = (
    "setup",
    "before_training",
    "before_update",
    "after_step",
    "before_evaluation",
    "after_evaluation",
    "after_training",
)


def overrides(callback: Callback, method: str) -> bool:
    return method in vars(callback) or getattr(type(callback), method) is not getattr(Callback, method)


def build_callbacks(entries: Sequence[Any], seeder: Seeder) -> dict[str, Callback]:
    """By their keys, which do not depend on their places in the list, so that a resume may add or drop one."""
    by_key: dict[str, Callback] = {}
    for number, entry in enumerate(entries):
        where = f"train.callbacks.{number}"
        callback = entry if isinstance(entry, Callback) else _build(entry, where, seeder)
        _check_methods(callback, where)
        key = str(callback.state_key or type(callback).__name__)
        if key in by_key and (overrides(callback, "state_dict") or overrides(by_key[key], "state_dict")):
            raise UsageError(
                f"Two callbacks keep their state under {key!r}, so a resume could not tell whose it is. Give one of "
                "them another state_key, or take it out."
            )
        while key in by_key:
            key += "'"
        by_key[key] = callback
    return by_key


def _build(entry: Any, where: str, seeder: Seeder) -> Callback:
    if not isinstance(entry, str | dict) and not callable(entry):
        raise _not_a_callback(entry, where)
    factory, _ = parse_entry(entry, where, BUILT_IN)
    with seeder.aside("build", "callback", getattr(factory, "__name__", "")):
        callback = build_entry(entry, where, known=BUILT_IN)
    if not isinstance(callback, Callback):
        raise _not_a_callback(callback, where)
    return callback


def _not_a_callback(value: Any, where: str) -> UsageError:
    return UsageError(f"{where} is a {type(value).__name__}. Make it a subclass of samerun.Callback.")


def _check_methods(callback: Callback, where: str) -> None:
    name = type(callback).__name__
    if overrides(callback, "state_dict") and not overrides(callback, "load_state_dict"):
        raise UsageError(f"{where}: {name} has a state_dict, but no load_state_dict. Add one.")
