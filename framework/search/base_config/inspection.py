"""Holding a search's keys against the config, before any trial starts. It imports torch and the user's code."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import nn

from framework.callbacks.lm_eval import LmEval
from framework.config.earlier_hash import earlier_params_hash
from framework.config.identity import params_hash
from framework.config.overrides import stage_in_key, with_values
from framework.config.plain import flatten, for_the_record, to_plain
from framework.config.settings import DataSettings, OptimSettings, Settings
from framework.config.stages import LENGTHS, blamed_on_stage, has_stages, refuse_overruled, stage_configs, stage_lengths
from framework.config.task_keys import keys_of_tasks
from framework.config.validation import parse_settings
from framework.data.datasets import DATASETS
from framework.errors import UsageError, nearest, suggest
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest
from framework.optim.building import OPTIMIZERS, SCHEDULERS
from framework.registry import argument_names, parse_entry, subclasses_in
from framework.search.base_config.baseline import Baseline, Doubt, Examples
from framework.search.specs.metric_names import has_loose_words
from framework.search.specs.study_file import Goal, Metric
from framework.state.best_metric import DEFAULT_MONITOR, BestMetric, infer_mode
from framework.trainer import Trainer

_OPEN: dict[str, type[BaseModel]] = {"": Settings, "data": DataSettings, "optim": OptimSettings}
_CLOSED = ("train", "checkpoint", "eval", "distributed", "ema", "pretrained", "params_hash")  # Settings checks these
# Sections whose keys have defaults. Their task checks them.
_OF_TASKS = ("criterion", "classification", "contrastive", "distillation", "dpo", "grpo", "language_model")
_KNOWN: dict[str, Any] = {**subclasses_in(nn, nn.Module), **OPTIMIZERS, **SCHEDULERS, **DATASETS}
_MOST_EXAMPLES = 50  # for each key


def inspect(request: LaunchRequest, examples: Examples, metric: Metric | None, may_match: bool) -> Baseline:
    trainer_class, configs, _ = load_project(request)
    ours, track = issubclass(trainer_class, Trainer), to_plain(configs.get("track"))
    of_task = keys_of_tasks(trainer_class).intersection(_OF_TASKS)
    for key in examples:
        if f"{key}.".startswith("train.folds."):
            raise UsageError(
                f"{key} cannot be a parameter: every setting is scored on the same folds, and on all of them. Give "
                "train.folds in the config, or with --set."
            )
        if ours and (place := stage_in_key(key)) and place[1] not in (None, *LENGTHS):
            _check_key_of_stage(configs, place[0], key, examples, of_task)
        else:
            _check_key(configs, key, examples, ours, of_task)
    implied = _implied_goal(metric.name) if metric else None
    if not ours:
        return Baseline("", None, metric, {}, track, implied_goal=implied)
    settings, monitoring = _check_values(configs, examples), {}
    refuse_overruled(with_first_values(configs, examples), examples)
    best, own = BestMetric(settings.eval), None
    monitor = best.monitor or (DEFAULT_MONITOR if "val" in settings.split_names else None)
    if monitor and settings.eval.enabled:
        with suppress(UsageError):  # its name does not say which way is better
            own = Metric(name=monitor, goal="maximize" if best.mode == "max" else "minimize")
    if own and metric and own.name == metric.name:  # eval.mode may say what the name does not
        implied = own.goal
    doubt = _doubt(metric.name, settings, trainer_class) if metric and may_match else None
    if metric is not None and not doubt and _is_evaluated(metric.name, settings, trainer_class):
        differs = own is None or (own.name, own.goal) != (metric.name, metric.goal)
        monitoring = {"eval.monitor": metric.name, "eval.mode": metric.goal[:3]} if differs else {}
    identity = params_hash(for_the_record(configs)), configs.get("seed", 0)
    has_mirror, splits = settings.checkpoint.mirror is not None, tuple(settings.split_names)
    earlier, lengths = earlier_params_hash(configs), tuple(stage_lengths(configs))
    baseline = Baseline(
        *identity, metric or own, monitoring, track, has_mirror, splits, doubt, implied, earlier, lengths
    )
    if (folds := settings.train.folds) is None:
        return baseline
    cut = repr(to_plain([folds.count, folds.groups, folds.stratify]))
    return replace(baseline, folds=folds.count, cut=cut, names_a_fold="fold" in folds.model_fields_set)


def _check_key_of_stage(
    configs: Mapping[str, Any], number: int, key: str, examples: Examples, of_task: set[str]
) -> None:
    """Against the config that this stage has, with those of its other keys that the search varies."""
    prefix = f"train.stages.{number}."
    own = {name.removeprefix(prefix): values for name, values in examples.items() if name.startswith(prefix)}
    stages = stage_configs(with_first_values(configs, {k: v for k, v in examples.items() if not k.startswith(prefix)}))
    if number > len(stages) or (number == len(stages) and own.keys().isdisjoint(LENGTHS)) or not has_stages(configs):
        raise UsageError(f"The config has no train.stages.{number}. Stages are numbered from 0.")
    with blamed_on_stage(number):
        _check_key(stages[min(number, len(stages) - 1)], key.removeprefix(prefix), own, ours=True, of_task=of_task)


def _check_key(configs: Mapping[str, Any], key: str, examples: Examples, ours: bool, of_task: set[str]) -> None:
    """It must be in the config, or be a setting, or an argument of what its entry names."""
    node: Any = with_values(configs, [(outer, examples[outer][0]) for outer in examples if key.startswith(f"{outer}.")])
    steps = key.split(".")
    for depth, step in enumerate(steps):
        parent = ".".join(steps[:depth])
        if isinstance(node, list | tuple) and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        elif isinstance(node, Mapping) and step in node:
            node = node[step]
        elif ours and (parent in _CLOSED or steps[0] in of_task):
            return
        elif (allowed := _allowed(node, parent, examples) if ours else set()) is None or step in allowed:
            node = None
        else:
            present = flatten(to_plain(configs))
            meant = nearest(step, allowed | set(map(str, node if isinstance(node, Mapping) else ())))
            meant = ".".join([*steps[:depth], meant, *steps[depth + 1 :]]) if meant else nearest(key, present)
            meant = next((other for other in present if other.endswith(f".{key}")), meant)
            if meant == key or any(f"{other}.".startswith(f"{key}.") for other in present):
                raise UsageError(_out_of_reach(key, parent))
            hint = f"Did you mean {meant}? " if meant else ""
            raise UsageError(
                f"The config has no key {key}. {hint}If your code reads it, give it a value in the config."
            )


def _out_of_reach(key: str, parent: str) -> str:
    """For a key that looks the same as one of the config's, once their steps are joined with dots."""
    whole = f", or vary {parent} as a whole, with dicts as its values" if parent else ""
    return (
        f"{key} cannot be reached, because the config has it under a name that holds a dot or is not text. In a "
        f"parameter's name, each dot leads one level down. Rename that key in the config{whole}."
    )


def _allowed(node: Any, parent: str, examples: Examples) -> set[str] | None:
    """The keys that this entry may have beyond its own. None for any."""
    allowed = set(_OPEN[parent].model_fields if parent in _OPEN else ())
    own_name = node.get("name") if isinstance(node, Mapping) else None
    names = [own_name or (OptimSettings().name if parent == "optim" else None), *examples.get(f"{parent}.name", ())]
    for name in filter(None, names if parent else ()):
        try:
            arguments = argument_names(parse_entry(name, parent, _KNOWN)[0])
        except UsageError:  # a name that only its task knows
            return None
        if arguments is None:
            return None
        allowed |= {"name", *arguments}
        if isinstance(name, str) and name in _KNOWN:  # what is registered under that name may be of another kind
            allowed |= set(argument_names(_KNOWN[name]) or ())
    return allowed


def _check_values(configs: Mapping[str, Any], examples: Examples) -> Settings:
    """Values that merely clash with one another are left to fail in their own trial, unless all do."""
    first = with_first_values(configs, examples)
    variants = [_with_if_it_fits(first, key, v) for key, values in examples.items() for v in values[1:_MOST_EXAMPLES]]
    sound = []
    for variant in (first, *variants):
        stages = stage_configs(variant)
        try:
            sound += list(map(Settings.model_validate, stages))
        except ValidationError:
            parse_settings(variant)
        except UsageError:
            continue
    return sound[0] if sound else parse_settings(configs)


def with_first_values(configs: Mapping[str, Any], examples: Examples) -> Mapping[str, Any]:
    for key, values in examples.items():
        configs = _with_if_it_fits(configs, key, values[0])
    return configs


def _with_if_it_fits(configs: Mapping[str, Any], key: str, value: Any) -> Mapping[str, Any]:
    """One experiment may set an entry as a whole, and another a key inside it."""
    with suppress(UsageError):
        return with_values(configs, [(key, value)])
    return configs


def _implied_goal(name: str) -> Goal | None:
    with suppress(UsageError):
        return "maximize" if infer_mode(name) == "max" else "minimize"
    return None


def _doubt(name: str, settings: Settings, trainer_class: type[Trainer]) -> Doubt | None:
    split, slash, _ = name.partition("/")
    if name == settings.eval.monitor or (slash and split in ("train", "time")):  # which may be logged only late
        return None
    if split == LmEval.split:  # each run checks the rest before its first step
        return None
    splits_are_known = trainer_class.build_eval_data is Trainer.build_eval_data
    if not slash or (splits_are_known and split not in settings.split_names):
        return "foreign"
    return "loose" if has_loose_words(name) or not (splits_are_known or split == "val") else None


def _is_evaluated(name: str, settings: Settings, trainer_class: type[Trainer]) -> bool:
    """Refuses a name that no run can log."""
    split, slash, _ = name.partition("/")
    if slash and split in ("train", "time"):
        return False
    if not slash:
        meant = nearest(name, ["train/loss", "val/loss", settings.eval.monitor or "val/accuracy"], cutoff=0)
        raise UsageError(f"The metric cannot be {name!r}. Name it as metrics.jsonl does, like {meant}.")
    if not settings.eval.enabled:
        raise UsageError(f"The metric is {name}, but the config turns evaluation off. Turn it on, or use train/loss.")
    known = (*settings.split_names, LmEval.split)
    if trainer_class.build_eval_data is Trainer.build_eval_data and split not in known:
        raise UsageError(
            f"The metric is {name}, but the config has no such split. {suggest(split, settings.split_names)}"
        )
    return True
