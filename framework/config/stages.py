"""`train.stages`: from one config to the config of each of its stages."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from framework.config.inheritance import extend
from framework.config.overrides import with_values
from framework.config.plain import LAUNCH_KEYS, MISSING, flatten, to_plain, value_at
from framework.errors import UsageError, blamed_on

LENGTHS = ("iters", "epochs", "tokens")
LENGTH_KEYS = tuple(f"train.{key}" for key in LENGTHS)
MOST_STAGES = 200
_EXAMPLE = '[{"iters": 800}, {"iters": 200, "optim": {"scheduler": "linear"}}]'
# What is settled once for a whole launch or a whole run.
_OF_THE_WHOLE_RUN = (
    *(*LAUNCH_KEYS, "task", "group", "config", "extends", "seed", "pretrained", "distributed", "track", "params_hash"),
    *("train.stages", "train.folds", "train.bitwise", "train.deterministic", "checkpoint.mirror", "checkpoint.keep"),
)


def has_stages(configs: Any) -> bool:
    train = configs.get("train") if isinstance(configs, Mapping) else None
    return isinstance(train, Mapping) and train.get("stages") is not None


def stage_configs(configs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each is an ordinary config, with its own length and no word of other stages. One without stages is its only."""
    if not has_stages(configs):
        return [dict(configs)]
    base, found = without_stages(configs), list[dict[str, Any]]()
    for number, stage in enumerate(_listed_stages(configs)):
        with blamed_on_stage(number):
            length, changes = _length_of(stage), changes_of(stage)
            merged = extend(found[-1] if found else base, changes)
            _refuse_fixed_keys(base, merged)
            found.append(with_values(merged, [length]))
    return found


def without_stages(configs: Mapping[str, Any]) -> dict[str, Any]:
    """What the first stage's keys are merged into."""
    return {**configs, "train": {key: value for key, value in configs["train"].items() if key != "stages"}}


def changes_of(stage: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stage.items() if key not in LENGTHS}


def blamed_on_stage(number: int) -> AbstractContextManager[None]:
    return blamed_on(f"In train.stages.{number}")


def _listed_stages(configs: Mapping[str, Any]) -> list[Any]:
    stages = configs["train"]["stages"]
    if not isinstance(stages, list | tuple) or not stages:
        raise UsageError(f"train.stages should be a list of one or more stages, like {_EXAMPLE}, not {stages!r}.")
    if len(stages) > MOST_STAGES:
        raise UsageError(f"train.stages has more than {MOST_STAGES:,} stages. For so many changes, write a callback.")
    for key in LENGTHS:
        if configs["train"].get(key) is not None:
            raise UsageError(
                f"Each of train.stages has its own length, so train.{key} cannot be set too. Take it out. To change "
                f"the last stage's length, set train.stages.{len(stages) - 1}.{key}."
            )
    return list(stages)


def _length_of(stage: Any) -> tuple[str, Any]:
    """As a key of the config, and its value."""
    if not isinstance(stage, Mapping):
        raise UsageError(f"A stage should be a dict, as in {_EXAMPLE}, not {stage!r}.")
    given = [key for key in LENGTHS if stage.get(key) is not None]
    is_nested = any(f"train.{key}" in flatten(changes_of(stage)) for key in LENGTHS)
    if len(given) != 1 or is_nested:
        raise UsageError(
            'A stage needs one length at its top: "iters", "epochs" or "tokens". For example, {"iters": 200}.'
        )
    return f"train.{given[0]}", stage[given[0]]


def _refuse_fixed_keys(base: Mapping[str, Any], merged: Mapping[str, Any]) -> None:
    if not isinstance(merged["train"], Mapping):
        raise UsageError(f"train should be a dict, not {merged['train']!r}.")
    base = extend(base, {})  # which spells out a short form
    for key in _OF_THE_WHOLE_RUN:
        if to_plain(value_at(key.split("."), merged)) != to_plain(value_at(key.split("."), base)):
            raise UsageError(f"{key} holds for the whole run, so a stage cannot change it. Set it outside the stages.")


def added_by_stage(configs: Mapping[str, Any], number: int) -> list[tuple[str, ...]]:
    """The paths of the keys that this stage brings into the config, so that one which nothing reads can be refused."""
    before, after = [without_stages(configs), *stage_configs(configs)][number : number + 2]

    def added(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if value_at(path, before) is MISSING:
            yield path
        for key, value in node.items() if isinstance(node, Mapping) else ():
            if isinstance(key, str):
                yield from added(value, (*path, key))

    return list(added(after, ()))


def stage_lengths(configs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Its stages, with their lengths alone."""
    stages = _listed_stages(configs) if has_stages(configs) else []
    return [{key: stage[key] for key in LENGTHS if key in stage} for stage in stages]


def refuse_overruled(configs: Mapping[str, Any], keys: Iterable[str]) -> None:
    """A value that the first stage replaces would hold for no step. `configs` has been given values at these keys."""
    if not has_stages(configs):
        return
    first = stage_configs(configs)[0]
    for key in keys:
        given, used = (value_at(key.split("."), config) for config in (configs, first))
        if not isinstance(given, Mapping) and not key.startswith("train.stages") and to_plain(given) != to_plain(used):
            raise UsageError(
                f"The first stage sets {key} anew, so another value outside the stages has no effect. Set "
                f"train.stages.0.{key}, or that key of another stage."
            )
