"""Refusing keys that ask for something, and that no code reads."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from framework.config.bypassed_keys import bypassed_keys
from framework.config.key_advice import MIXING_KEYS, advice_for, advice_for_task, advice_in_classification
from framework.config.mentions import Mentions
from framework.config.plain import LAUNCH_KEYS, MISSING, flatten, value_at
from framework.config.settings import DataSettings, Settings
from framework.config.task_keys import keys_of_tasks
from framework.errors import UsageError, nearest

KeyPath = tuple[str, ...]

# Whatever is below our other keys gets checked.
_MAY_BE_THE_USERS = (("model",), ("data",), ("data", "train"), ("classification",))
_NOTES = ("note", "notes", "comment", "description", "tag", "tags")  # which nothing needs to read


def refuse_unread_keys(
    trainer_class: type,
    configs: Mapping[str, Any],
    added: Iterable[KeyPath],
    stored: Mapping[str, Any],
    find_mentions: Callable[[], Mentions],
    only_added: bool = False,
) -> None:
    """`added` are the keys that --set or a stage has added, and `stored` is the config of the loaded checkpoint.

    A run that was trained with a key goes on with it. `find_mentions` is not called unless a key is in doubt.
    """
    ours, mentions = _our_keys(trainer_class), functools.cache(find_mentions)
    bypassed = {} if only_added else bypassed_keys(trainer_class, configs)

    def is_unread(path: KeyPath) -> bool:
        value = value_at(path, configs)
        if value is MISSING or value == value_at(path, stored):
            return False
        if path in bypassed:
            return not (mentions().names(path[-1]) or mentions().takes_whole(path[-2]))
        return not _is_ours(path, ours, configs) and not _may_be_read(path, mentions())

    problems = {path: advice for path, advice in bypassed.items() if is_unread(path)}
    for path in () if only_added else _open_keys(configs, ours):
        of_task = advice_for_task(path[0], keys_of_tasks(trainer_class)) if len(path) == 1 else None
        if not _is_ours(path, ours, configs) and (advice := of_task or _advice(path, configs)) and is_unread(path):
            problems[path] = advice
    for path in filter(is_unread, (path for path in added if path[0] not in _NOTES)):
        if not any(path[:depth] in problems for depth in range(1, len(path) + 1)):
            problems[path] = _advice(path, configs) or _advice_for_added(path, configs, ours)
    if problems:
        lines = "".join(f"\n  {'.'.join(path)}: {advice}" for path, advice in problems.items())
        raise UsageError(
            f"Neither Samerun nor your code reads {'these keys' if len(problems) > 1 else 'this key'}, so the run "
            f'would not be the one that you asked for:{lines}\nTo keep a key as a note, move it under "notes".'
        )


def _our_keys(trainer_class: type) -> set[KeyPath]:
    modules = {kind.__module__ for kind in trainer_class.__mro__}
    at_the_top = (*Settings.model_fields, *LAUNCH_KEYS, "task", "group", "config", *keys_of_tasks(trainer_class))
    deeper: set[KeyPath] = {("data", key) for key in DataSettings.model_fields}
    if "framework.tasks.detection" in modules:
        deeper.add(("model", "*"))  # detectron2 checks those
    if "framework.tasks.classification" in modules:  # key by key, because the section may be the user's own too
        deeper |= {("classification", key) for key in MIXING_KEYS}
    return deeper | {(key,) for key in at_the_top}


def _open_keys(configs: Mapping[str, Any], ours: set[KeyPath]) -> list[KeyPath]:
    paths: list[KeyPath] = [(key,) for key in configs]
    for name in ("data", "classification") if ("classification", "mixup") in ours else ("data",):
        if isinstance(section := configs.get(name), Mapping):
            paths += [(name, key) for key in section]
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
    if path[:-1] == ("classification",):
        return advice_in_classification(path[-1]) if path[-1] not in MIXING_KEYS else None
    return advice_for("".join(path[:-1]), path[-1], configs) if path[:-1] in ((), ("data",)) else None


def _advice_for_added(path: KeyPath, configs: Mapping[str, Any], ours: set[KeyPath]) -> str:
    key = ".".join(path)
    others = [other for other in flatten(configs) if not f"{other}.".startswith(f"{key}.")]
    deeper = next((other for other in others if other.endswith(f".{key}")), None)
    meant = deeper or nearest(key, [*others, *map(".".join, ours)], cutoff=0.7)
    hint = f"Did you mean {meant}? " if meant else ""
    return (
        f"--set or a stage has added it to the config. {hint}If your code does read it, give it a value in the config."
    )
