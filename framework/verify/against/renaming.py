"""Reading a checkpoint with code in which modules, attributes or callbacks have got other names."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import FORMAT, read_checkpoint
from framework.checkpoint.seal import save_sealed
from framework.source.usage import Usage
from framework.state.migrations import migrate

Names = dict[str, list[str]]  # by the part of a checkpoint that has them, in their order

_WEIGHTS = ("model", "frozen", "criterion", "auxiliary weights")
_LEFT_AS_IT_IS = ("config", "overrides", "code", "classes", "datasets")


def names_in(checkpoint: Mapping[str, Any]) -> Names:
    """Those that the user's code has chosen."""
    auxiliary, callbacks = checkpoint["auxiliary_models"], checkpoint["callbacks"]
    attributes = checkpoint["attributes"]
    parts: dict[str, Iterable[Any]] = {
        "model": checkpoint["model"],
        "frozen": checkpoint.get("frozen") or (),
        "criterion": checkpoint.get("criterion") or (),
        "auxiliary models": auxiliary,
        "auxiliary weights": [key for saved in auxiliary.values() for key in (*saved["model"], *saved["frozen"])],
        "optimizers": checkpoint["inner_optimizers"],
        "state": _of_rank_zero(checkpoint["extra"]),
        "callbacks": callbacks,
        "callbacks' state": [key for by_rank in callbacks.values() for key in _of_rank_zero(by_rank)],
        "attributes": [*attributes["shared"], *_of_rank_zero(attributes["by_rank"])],
        "flags": (checkpoint["flags"] or {}).get("changed", ()),
    }
    return {part: [name for name in names if isinstance(name, str)] for part, names in parts.items()}


def _of_rank_zero(by_rank: Any) -> Any:
    return by_rank[0] if by_rank else {}


def left_behind(saved: Mapping[str, Any], now: Mapping[str, Any], code: Usage) -> list[str]:
    """The state of a checkpoint that has found no place. `now` is what the run would save, just after loading it."""
    before, after = names_in(saved), names_in(now)
    parts = (part for part in before if part not in _WEIGHTS)  # those load completely or not at all
    lost = [name for part in parts for name in before[part] if name not in after[part]]
    # An attribute that a step had made is restored in any case, also where the code now looks for another.
    made = {path: entry["attribute"] for path, entry in now["attributes"]["shared"].items() if not entry["was_built"]}
    for own in now["attributes"]["by_rank"][:1]:
        made |= {path: entry["attribute"] for path, entry in own.items() if not entry["was_built"]}
    return lost + [path for path, name in made.items() if name is not None and not code.names(name)]


def find_renames(before: Names, after: Names) -> dict[str, str]:
    """New names by the old ones. A name that has gone is taken to have become the new one in its place."""
    renames: dict[str, str] = {}
    for part, old in before.items():
        new = after[part]
        if part not in _WEIGHTS or len(old) != len(new) or set(old) == set(new):  # else a name may have moved on
            old, new = [name for name in old if name not in new], [name for name in new if name not in old]
        for one, other in zip(old, new, strict=True) if len(old) == len(new) else ():
            renames |= dict(zip(_with_owners(one), _with_owners(other), strict=False))
            if part == "attributes":
                renames.setdefault(_last_word(one), _last_word(other))
    return {old: new for old, new in renames.items() if old != new}


def describe_renames(renames: Mapping[str, str]) -> list[str]:
    """Without those that follow from another."""
    own = (old for old in renames if old.rpartition(".")[0] not in renames and not old.startswith("self."))
    return [f"{old} -> {renames[old]}" for old in own if old != renames[old]]


def _with_owners(path: str) -> Iterator[str]:
    """`a.b[0]`, `a.b` and `a`."""
    yield path
    yield from (path[: match.start()] for match in reversed(list(re.finditer(r"[.\[]", path))))


def _last_word(path: str) -> str:
    return str(re.findall(r"\w+", path)[-1])


def write_renamed(checkpoint: Path, renames: Mapping[str, str], target: Path) -> None:
    """As one file, also if it is sharded."""
    content = migrate(read_checkpoint(checkpoint))
    content.pop("shards", None)
    schedules = content["schedule"] or {}
    for schedule in [schedules] if "recipe" in schedules else schedules.values():
        schedule["recipe"].pop("members", None)  # a digest of the parameters' names
    renamed = {key: value if key in _LEFT_AS_IT_IS else _renamed(value, renames) for key, value in content.items()}
    with target.open("wb") as file:
        save_sealed(renamed | {"format": FORMAT}, file)


def _renamed(value: Any, renames: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return renames.get(value, value)
    if type(value) in (list, tuple):
        return type(value)(_renamed(item, renames) for item in value)
    if not isinstance(value, dict):
        return value
    items = OrderedDict((_renamed(key, renames), _renamed(item, renames)) for key, item in value.items())
    if not hasattr(value, "_metadata"):
        return dict(items)
    vars(items)["_metadata"] = _renamed(value._metadata, renames)  # the versions of a module's layers
    return items
