"""Refusing keys that ask for something, and that no code reads."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from framework.config.key_advice import advice_for
from framework.config.mentions import Mentions
from framework.config.plain import LAUNCH_KEYS, MISSING, flatten, value_at
from framework.config.settings import DataSettings, Settings
from framework.errors import UsageError, nearest

KeyPath = tuple[str, ...]

_OF_TASKS = {
    "classification": ("criterion", "metrics"),
    "gan": ("gan",),
    "huggingface": ("huggingface",),
    "node_classification": ("graph",),
    "segmentation": ("segmentation",),
}
_MAY_BE_THE_USERS = (("model",), ("data",), ("data", "train"))  # whatever is below our other keys gets checked
_NOTES = ("note", "notes", "comment", "description", "tag", "tags")  # which nothing needs to read


def refuse_unread_keys(
    trainer_class: type,
    configs: Mapping[str, Any],
    added: Iterable[KeyPath],
    stored: Mapping[str, Any],
    find_mentions: Callable[[], Mentions],
    only_added: bool = False,
) -> None:
    """`added` are the keys that --set has added to the config, and `stored` is the config of the loaded checkpoint.

    A run that was trained with a key goes on with it. `find_mentions` is not called unless a key is in doubt.
    """
    ours, mentions = _our_keys(trainer_class), functools.cache(find_mentions)

    def is_unread(path: KeyPath) -> bool:
        value = value_at(path, configs)
        if value is MISSING or value == value_at(path, stored) or _is_ours(path, ours, configs):
            return False
        return not _may_be_read(path, mentions())

    problems = {}
    for path in () if only_added else _open_keys(configs):
        if not _is_ours(path, ours, configs) and (advice := _advice(path, configs)) and is_unread(path):
            problems[path] = advice
    for path in filter(is_unread, (path for path in added if path[0] not in _NOTES)):
        if not any(path[:depth] in problems for depth in range(1, len(path))):
            problems[path] = _advice(path, configs) or _advice_for_added(path, configs, ours)
    if problems:
        lines = "".join(f"\n  {'.'.join(path)}: {advice}" for path, advice in problems.items())
        raise UsageError(
            f"Neither Samerun nor your code reads {'these keys' if len(problems) > 1 else 'this key'}, so the run "
            f'would not be the one that you asked for:{lines}\nTo keep a key as a note, move it under "notes".'
        )


def _our_keys(trainer_class: type) -> set[KeyPath]:
    modules = {kind.__module__ for kind in trainer_class.__mro__}
    of_tasks = [key for task, keys in _OF_TASKS.items() if f"framework.tasks.{task}" in modules for key in keys]
    at_the_top = (*Settings.model_fields, *LAUNCH_KEYS, "task", "group", "config", *of_tasks)
    whole = {("model", "*")} if "framework.tasks.detection" in modules else set()  # detectron2 checks those
    return whole | {(key,) for key in at_the_top} | {("data", key) for key in DataSettings.model_fields}


def _open_keys(configs: Mapping[str, Any]) -> list[KeyPath]:
    data = configs.get("data")
    paths = [(key,) for key in configs] + [("data", key) for key in (data if isinstance(data, Mapping) else ())]
    return [path for path in paths if isinstance(path[-1], str)]


def _is_ours(path: KeyPath, ours: set[KeyPath], configs: Mapping[str, Any]) -> bool:
    """Or an argument of an entry, which is checked when that is built."""
    for depth in range(1, len(path)):
        section = value_at(path[:depth], configs)
        is_entry = path[:depth] != ("data",) and (not isinstance(section, Mapping) or "name" in section)
        if is_entry or (*path[:depth], "*") in ours or (path[:depth] in ours and path[:depth] not in _MAY_BE_THE_USERS):
            return True
    return path in ours


def _may_be_read(path: KeyPath, mentions: Mentions) -> bool:
    *sections, key = path
    if mentions.names(key) or any(map(mentions.takes_whole, sections)):
        return True
    # A section of the user's own that is reached in some other way than by lookups, such as `options.augment`.
    return sections not in ([], ["data"]) and mentions.names(sections[-1]) and not mentions.looks_into(sections[-1])


def _advice(path: KeyPath, configs: Mapping[str, Any]) -> str | None:
    return advice_for("".join(path[:-1]), path[-1], configs) if path[:-1] in ((), ("data",)) else None


def _advice_for_added(path: KeyPath, configs: Mapping[str, Any], ours: set[KeyPath]) -> str:
    key = ".".join(path)
    others = [other for other in flatten(configs) if not f"{other}.".startswith(f"{key}.")]
    deeper = next((other for other in others if other.endswith(f".{key}")), None)
    meant = deeper or nearest(key, [*others, *map(".".join, ours)], cutoff=0.7)
    hint = f"Did you mean {meant}? " if meant else ""
    return f"--set has added it to the config. {hint}If your code does read it, give it a value in the config."
