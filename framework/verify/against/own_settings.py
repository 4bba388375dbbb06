"""Samerun's own settings that decide a run, stage by stage, in one spelling for all that mean the same."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from framework.callbacks.building import BUILT_IN as CALLBACKS
from framework.config.inheritance import DEFAULT_OPTIMIZER, extend
from framework.config.intervals import Interval, as_whole_number
from framework.config.overrides import with_values
from framework.config.plain import to_plain
from framework.config.secrets import MASK
from framework.config.settings import EmaSettings, EvalSettings, OptimSettings, TrainSettings
from framework.config.stages import LENGTHS, changes_of, has_stages, without_stages
from framework.errors import UsageError
from framework.optim.building import OPTIMIZERS, SCHEDULERS
from framework.state.best_metric import DEFAULT_MONITOR, default_monitor, infer_mode

# The other keys of these sections change only the rounding, or show in the very first step.
_OF_TRAIN = ("batch_tokens", "overfit_batch", "precision", "on_nonfinite")
_OF_EVAL = ("patience", "max_batches", "generate")
_OF_OPTIM = ("clip_grad_norm", "clip_grad_value", "layer_decay")
_KERNELS = ("fused", "foreach", "capturable")
_CALLBACKS_WITHOUT_EFFECT = ("gradient_norms", "time_limit")
_USERS_CODE = re.compile(r"^(?!torch\.)[A-Za-z_]\w*(\.(\w+|<locals>))+(?=$| with )")
_OWN_CODE = "your own"

Factories = Mapping[str, Callable[..., Any]]


class Renamable(dict[str, Any]):
    """Its keys are names that the user has chosen."""


@dataclass(frozen=True, repr=False)
class Entry:
    name: Any
    kind: str  # the same for all of the user's classes, which may have got new names
    options: dict[str, Any]

    def __repr__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True, repr=False)
class Parameters:
    patterns: list[str]
    numbers: set[int] | None  # in today's model. None if a pattern matches nothing there.

    def may_be(self, now: "Parameters") -> bool:
        """A pattern that matches nothing any more has followed a new name."""
        return len(self.patterns) == len(now.patterns) if self.numbers is None else self.numbers == now.numbers

    def __repr__(self) -> str:
        return repr(self.patterns)


@dataclass(frozen=True)
class Spelling:
    """What it takes to know which values mean the same."""

    samples_in: Mapping[int, Mapping[str, Fraction]]  # by stage and unit
    selected: Mapping[str, list[int]]  # today's parameters, by pattern
    metrics: set[str]
    renamed_metrics: set[str]  # those that only the run has, or only today's steps


def stages_of(keys: Mapping[str, Any], spelling: Spelling) -> list[dict[str, Any]]:
    """From the dotted keys of a record."""
    configs = [whole := _nested(keys)]
    if has_stages(whole):
        configs = [without_stages(whole)]
        for stage in whole["train"]["stages"]:
            lengths = [(f"train.{key}", stage[key]) for key in LENGTHS if stage.get(key)]
            configs.append(with_values(extend(configs[-1], changes_of(stage)), lengths))
        del configs[0]
    return [_Stage(config, number, spelling).settings() for number, config in enumerate(configs)]


def _nested(keys: Mapping[str, Any]) -> Any:
    branches: dict[str, dict[str, Any]] = {}
    for key, value in keys.items():
        first, _, rest = key.partition(".")
        branches.setdefault(first, {})[rest] = value
    if len(branches) > 1:  # a stage may have both "optim": {} and "optim.lr"
        branches.pop("", None)
    if "" in branches:
        return keys[""]
    items = {int(name) if name.isdecimal() else name: _nested(branch) for name, branch in branches.items()}
    return [items[number] for number in range(len(items))] if set(items) == set(range(len(items))) else items


class _Stage:
    def __init__(self, config: Mapping[str, Any], number: int, spelling: Spelling) -> None:
        self._config, self._train, self._spelling = config, config.get("train") or {}, spelling
        sizes = self._train.get("batch_size")
        self._batch_size: Any = sizes[0] if isinstance(sizes, list) else sizes  # {0: 32} was read as a list
        # A stage that no step has reached is taken to have epochs as long as the one before.
        known = [units for stage, units in sorted(spelling.samples_in.items()) if stage <= number]
        self._samples_in = known[-1] if known and isinstance(self._batch_size, int) else {}

    def settings(self) -> dict[str, Any]:
        config, train, ema = self._config, self._train, self._config.get("ema")
        callbacks = [self._entry(entry, CALLBACKS) for entry in _as_list(train.get("callbacks"))]
        return {
            "seed": config.get("seed", 0),
            "the length in iterations": self._length(),
            "train": _with_defaults(train, TrainSettings, _OF_TRAIN)
            | {key: train.get(key) or None for key in ("skip_samples", "skip_steps")}
            | {"batch_size": self._batch_size}
            | {"callbacks": [_of_callback(e) for e in callbacks if e.kind not in _CALLBACKS_WITHOUT_EFFECT]},
            "optim": self._optim(config.get("optim") or {}),
            "ema": _with_defaults(ema, EmaSettings, tuple(EmaSettings.model_fields)) if isinstance(ema, dict) else ema,
            "eval": self._eval(config.get("eval", {})),
        }

    def _length(self) -> Any:
        given = {key: self._train[key] for key in LENGTHS if self._train.get(key)}
        if MASK in given.values() or not given:
            return MASK
        key, length = given.popitem()
        return length if key == "iters" else self._steps(f"{length}{'ep' if key == 'epochs' else 'tok'}")

    def _steps(self, length: str, rounds: Callable[[Fraction], Any] = math.ceil) -> Any:
        """Any other text stays as it is."""
        with suppress(ValueError, KeyError):
            interval = Interval.parse(length)
            return as_whole_number(rounds(interval.amount * self._samples_in[interval.unit] / self._batch_size))
        return length

    def _eval(self, section: Any) -> Any:
        section, spelling = section if isinstance(section, dict) else {"enabled": section}, self._spelling
        if not section.get("enabled", True):
            return False
        monitor = section.get("monitor") or default_monitor(spelling.metrics)
        has_no_epochs = bool(self._samples_in) and "ep" not in self._samples_in
        return _with_defaults(section, EvalSettings, _OF_EVAL) | {
            "every": self._value(section.get("every", 1000 if has_no_epochs else "1ep"), "every"),
            "monitor": "another metric" if monitor in spelling.renamed_metrics else monitor,
            "mode": section.get("mode") or _mode_by_name(monitor),
        }

    def _optim(self, section: Mapping[str, Any]) -> dict[str, Any]:
        """A part has what it inherits."""
        found: dict[str, Any] = {"freeze": self._parameters(section.get("freeze"))}
        if not (parts := section.get("parts")):
            return found | self._optimizer(section)
        common, by_part = {"name": DEFAULT_OPTIMIZER, **section}, Renamable()
        for name, own in parts.items() if isinstance(parts, dict) else enumerate(parts):
            is_alike = own.get("name", common["name"]) == common["name"]
            inherited = {key: value for key, value in common.items() if is_alike or key in OptimSettings.model_fields}
            by_part[str(name)] = self._optimizer(inherited | own)
        return found | {"parts": by_part}

    def _optimizer(self, section: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {key: value for key, value in section.items() if key not in OptimSettings.model_fields}
        return _with_defaults(section, OptimSettings, _OF_OPTIM) | {
            "": self._entry({"name": section.get("name", DEFAULT_OPTIMIZER), **arguments}, OPTIMIZERS),
            "scheduler": self._value(section.get("scheduler"), "scheduler"),
            "warmup": self._value(section.get("warmup") or 0),
            "groups": [self._value({"lr_scale": 1} | group) for group in section.get("groups") or ()],
        }

    def _entry(self, spec: Any, known: Factories, has_defaults: bool = True) -> Entry:
        options = dict(spec) if isinstance(spec, dict) else {"name": spec}
        name = options.pop("name", None)
        options = {key: value for key, value in options.items() if key not in _KERNELS}
        for short, factory in known.items():
            if name in (short, to_plain(factory), f"torch.optim.{short}", f"torch.optim.lr_scheduler.{short}"):
                if not has_defaults:
                    return Entry(short, short, self._value(options))
                # Beside its own arguments there may be keys that the user's code reads.
                return Entry(short, short, Renamable(self._value(_defaults_of(factory) | options)))
        return Entry(name, _OWN_CODE, Renamable(self._value(options)))

    def _value(self, value: Any, key: Any = None) -> Any:
        if key == "match":
            return self._parameters(value)
        if key in ("scheduler", "schedulers") and value and not isinstance(value, list):
            return self._entry(value, SCHEDULERS)
        if key == "optimizer" and value:  # a group's, whose defaults may be those of the section
            return self._entry(value, OPTIMIZERS, has_defaults=False)
        if isinstance(value, dict):
            return {name: self._value(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, key) for item in value]
        if isinstance(value, str):
            return self._steps(_USERS_CODE.sub(_OWN_CODE, value), float if key == "every" else math.ceil)
        return value

    def _parameters(self, given: Any) -> Parameters:
        patterns, selected = _as_list(given), self._spelling.selected
        is_known = all(pattern in selected for pattern in patterns)
        return Parameters(patterns, {n for pattern in patterns for n in selected[pattern]} if is_known else None)


def _mode_by_name(monitor: str | None) -> str | None:
    with suppress(UsageError):
        return infer_mode(monitor or DEFAULT_MONITOR)
    return None


def _of_callback(entry: Entry) -> Entry:
    """The arguments of the user's are the user's keys, and may be anything, such as a folder."""
    return Entry(entry.name, entry.kind, {}) if entry.kind == _OWN_CODE else entry


def _with_defaults(section: Mapping[str, Any], kind: type[BaseModel], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: section.get(key, kind.model_fields[key].default) for key in keys}


def _defaults_of(factory: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: to_plain(p.default) for p in parameters if p.default is not p.empty and p.name not in _KERNELS}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
