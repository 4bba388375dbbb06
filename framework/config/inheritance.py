"""`"extends"`: a config that starts from another and changes a few keys."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from framework.config.overrides import RIVALS, with_values

DEFAULT_OPTIMIZER = "AdamW"


def merge(base: Any, changes: Any) -> Any:
    """Dicts merge key by key. One that names something else starts anew, because the old arguments would not fit."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    renamed = "name" in base and changes.get("name", base["name"]) != base["name"]
    if renamed or not all(isinstance(key, str) for key in changes):  # the second: batch sizes by sample count
        return changes
    return {**base, **{key: merge(base.get(key), value) for key, value in changes.items()}}


def extend(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A dotted key acts as `--set` does."""
    dotted = {key: value for key, value in changes.items() if "." in str(key)}
    base, changes = dict(base), {key: value for key, value in changes.items() if key not in dotted}
    if isinstance(optim := base.get("optim"), Mapping) and "name" in (changes.get("optim") or ()):
        base["optim"] = {"name": DEFAULT_OPTIMIZER, **optim}
    if isinstance(base.get("pretrained"), str | PurePath):
        base["pretrained"] = {"path": base["pretrained"]}
    merged = {**base, **{key: merge(base.get(key), value) for key, value in changes.items()}}
    train = changes.get("train")
    for given, rivals in RIVALS.items():
        if isinstance(train, Mapping) and train.get(given):
            merged["train"] = {
                key: value for key, value in merged["train"].items() if key in train or key not in rivals
            }
    return with_values(merged, dotted.items())
