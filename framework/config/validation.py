"""Checking a config against the settings, once, and saying what is wrong in the user's terms."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from framework.config.plain import check_depth
from framework.config.settings import CheckpointSettings, DistributedSettings, Settings
from framework.config.stages import blamed_on_stage, has_stages, stage_configs
from framework.errors import UsageError, suggest

Parsed = TypeVar("Parsed", bound=BaseModel)


def parse_settings(configs: Mapping[str, Any]) -> Settings:
    """Of a config with stages, those of the first, once all have been found valid."""
    check_depth(configs)
    if not has_stages(configs):
        return validate(Settings, dict(configs), ())
    first, *later = stage_configs(configs)
    settings = validate(Settings, first, ())
    for number, config in enumerate(later, start=1):
        with blamed_on_stage(number):
            validate(Settings, config, ())
    return settings


def parse_section(kind: type[Parsed], configs: Mapping[str, Any], key: str) -> Parsed:
    """A task's own top-level section."""
    return validate(kind, configs.get(key, {}), (key,))


def validate(kind: type[Parsed], value: Any, prefix: tuple[str, ...], source: str = "config") -> Parsed:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        problems = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"] or error.errors()
        raise UsageError("\n".join(_explain(problem, kind, prefix, source) for problem in problems)) from None


def _explain(problem: Mapping[str, Any], kind: Any, prefix: tuple[str, ...], source: str) -> str:
    place, value = [step for step in problem["loc"] if step != "[key]"], problem["input"]
    path = ".".join(map(str, (*prefix, *place)))
    if problem["type"] == "missing":
        least = 'A config needs at least "train": {"batch_size": 64, "epochs": 10}.'
        return f"{path} is missing. {least if path.startswith('train') else f'Add it to the {source}.'}"
    if problem["type"] == "extra_forbidden":
        for step in place[:-1]:
            annotation = kind.model_fields[step].annotation
            kind = next(iter(get_args(annotation)), annotation)  # the section itself, where it may be None
        return f"Unknown {source} key {path}. {suggest(place[-1], kind.model_fields)}"
    if problem["type"] == "literal_error":
        choices = re.findall("'(.*?)'", problem["ctx"]["expected"])
        return f"{path} cannot be {value!r}. {suggest(value, choices)}"
    if problem["type"] == "model_type":
        return f"{path} should be a dict, not {value!r}."
    return f"{path} {problem['msg'].removeprefix('Value error, ').removeprefix('Input ')}, not {value!r}."


def wants_repeatable_sums(configs: Mapping[str, Any]) -> bool:
    """For the process group too."""
    train = configs.get("train")
    return isinstance(train, Mapping) and bool(train.get("deterministic") or train.get("bitwise"))


def group_settings(configs: Mapping[str, Any]) -> DistributedSettings:
    """`distributed` alone, for the process group, which is made before the trainer checks the rest."""
    try:
        return DistributedSettings.model_validate(configs.get("distributed", {}))
    except (ValidationError, UsageError):
        return DistributedSettings()


def mirror_url(configs: Mapping[str, Any]) -> str | None:
    """`checkpoint.mirror` alone, because the run may have to come from there before there is a trainer."""
    section = configs.get("checkpoint")
    has_one = isinstance(section, Mapping) and "mirror" in section
    return parse_section(CheckpointSettings, configs, "checkpoint").mirror if has_one else None
