"""`params_hash`: what runs share when they differ only by seed or fold, by place, and in ways that change no result."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from framework.config.files import loaded_project
from framework.config.intervals import as_whole_number
from framework.config.plain import LAUNCH_KEYS, flatten, without_stage
from framework.config.settings import HashSettings
from framework.config.validation import parse_section

_IGNORED = (
    *LAUNCH_KEYS,
    *("seed", "group", "config", "checkpoint", "distributed", "track", "params_hash"),
    *("data.root", "data.predict", "data.num_workers", "data.allow_length_change", "train.log_every", "train.profile"),
    *("train.on_deviation", "train.activation_checkpointing", "train.max_unreadable"),
    *("train.peak_flops", "train.flops_per_token"),
)
FOLD = "train.folds.fold"  # it decides the run, but runs that differ in it are repeats of one method, as with the seed
_PARAM_DTYPE = "distributed.shard.param_dtype"  # the only key of its section that changes the arithmetic
_CALLBACKS_WITHOUT_EFFECT = ("gradient_norms", "time_limit")


def deciding_keys(plain: Mapping[str, Any], settings: HashSettings | None = None) -> dict[str, Any]:
    ignore, include = (settings.ignore, settings.include) if settings else ([], [])
    flat = flatten(plain)
    if flat.get(_PARAM_DTYPE) and not is_under(_PARAM_DTYPE, ignore):
        include = [*include, _PARAM_DTYPE]
    if callbacks := flat.pop("train.callbacks", None):
        listed = callbacks if isinstance(callbacks, list) else [callbacks]
        if deciding := [entry for entry in listed if _name_of(entry) not in _CALLBACKS_WITHOUT_EFFECT]:
            flat["train.callbacks"] = deciding
    return {key: flat[key] for key in flat if is_under(key, include) or not is_under(key, (*_IGNORED, *ignore))}


def changed_deciding_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    settings = parse_section(HashSettings, after, "params_hash")
    old, new = (canonical(deciding_keys(plain, settings)) for plain in (before, after))
    return [key for key in old | new if repr(old.get(key)) != repr(new.get(key))]


def _name_of(entry: Any) -> Any:
    return entry.get("name") if isinstance(entry, Mapping) else entry


def is_under(key: str, patterns: Iterable[str]) -> bool:
    names = {key, without_stage(key)}
    return any(fnmatchcase(name, form) for pattern in patterns for form in (pattern, f"{pattern}.*") for name in names)


def params_hash(plain: Mapping[str, Any]) -> str:
    keys = deciding_keys(plain, parse_section(HashSettings, plain, "params_hash"))
    keys.pop(FOLD, None)
    return hashlib.sha256(json.dumps(canonical(keys), sort_keys=True).encode()).hexdigest()[:12]


def canonical(value: Any) -> Any:
    """1e3 is 1000, and a path is the same wherever the project and the home folder lie."""
    if isinstance(value, Mapping):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(canonical, value))
    if isinstance(value, str) and value.startswith("/"):
        for root, name in ((loaded_project(), "."), (Path.home(), "~")):
            if root and Path(value).is_relative_to(root):
                return f"{name}/{Path(value).relative_to(root)}"
    return as_whole_number(value)
