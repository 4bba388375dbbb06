"""A run's config against today's. A key counts for what it computes, and not for its name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from framework.config.identity import canonical, deciding_keys
from framework.config.overrides import parse_override
from framework.config.secrets import MASK
from framework.config.settings import HashSettings
from framework.config.stages import LENGTHS
from framework.config.validation import parse_section
from framework.run_folder.json_files import strict

LENGTH_KEYS = tuple(f"train.{name}" for name in LENGTHS)
_STAGE = r"(train\.stages\.\d+\.)?"
_OUTSIDE = re.compile(_STAGE + r"(track|checkpoint|train\.profile)(\.|$)")
_PATTERN = re.compile(r".*\.(freeze|match)(\.\d+)?")


def decisive_keys(plain: Mapping[str, Any]) -> dict[str, Any]:
    """The single values that may change a result, by their dotted keys. An item of a list has its number."""
    keys = deciding_keys(plain, parse_section(HashSettings, plain, "params_hash"))
    keys.pop("task", None)  # the name of a folder
    return dict(_single_values(strict(canonical({"seed": plain.get("seed", 0), **keys})), ""))


def _single_values(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not (isinstance(value, dict | list) and value):
        yield key, value
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _single_values(item, f"{key}.{name}" if key else str(name))


def reaches_outside(key: str) -> bool:
    """Whether it says only where a run's files and curves go."""
    return bool(_OUTSIDE.match(key))


def is_set_by(key: str, overrides: Iterable[str]) -> bool:
    given = (parse_override(text)[0] for text in overrides)
    is_length = key in LENGTH_KEYS  # setting one drops the others
    return any(f"{key}.".startswith(f"{other}.") or (is_length and other in LENGTH_KEYS) for other in given)


def without_stage(text: str) -> str:
    """A --set value, as the config of its stage has it."""
    rest = re.sub(f"^{_STAGE}", "", text)
    return f"train.{rest}" if rest != text and parse_override(rest)[0] in LENGTHS else rest


def changed_keys(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A secret has no known value."""
    keys = (key for key in {**then, **now} if key not in then or key not in now or then[key] != now[key])
    return [key for key in keys if MASK not in (then.get(key), now.get(key))]


def patterns_in(keys: Mapping[str, Any]) -> list[str]:
    """Those that choose parameters."""
    return [value for key, value in keys.items() if isinstance(value, str) and _PATTERN.fullmatch(key)]


def as_if_built(wanted: Mapping[str, Any], given: Mapping[str, Any], built: Mapping[str, Any]) -> dict[str, Any]:
    """What a trainer's constructor would make of `wanted`, if it has made `built` of `given`.

    It may derive its values from others. So for another config they are unknown, like secrets.
    """
    return dict(built) if wanted == given else {**wanted, **dict.fromkeys(changed_keys(given, built), MASK)}


def renamed_keys(then: Iterable[str], now: Iterable[str]) -> dict[str, str]:
    """New keys by the old ones in whose places they stand."""
    old, new, renamed = list(then), list(now), dict[str, str]()
    for kind, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
        if kind == "replace" and old_end - old_start == new_end - new_start:
            for before, after in zip(old[old_start:old_end], new[new_start:new_end], strict=True):
                renamed |= _with_parents(before, after)
    return renamed


def with_renamed_keys(overrides: Iterable[str], then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """These --set values, each for the key that today's config file has in the place of its own."""
    renamed = renamed_keys(then, now)
    present = {parent for key in now for parent in _with_parents(key, key)}

    def rename(text: str) -> str:
        key = parse_override(text)[0]
        return text if key in present else f"{renamed.get(key, key)}={text.partition('=')[2]}"

    return list(map(rename, overrides))


def _with_parents(before: str, after: str) -> dict[str, str]:
    """A --set value may be for a whole list or dict."""
    old, new = before.split("."), after.split(".")
    return {".".join(old[: len(old) - up]): ".".join(new[: len(new) - up]) for up in range(min(len(old), len(new)))}
