"""Holding the config that stored code gives today, in another environment, against the one that was recorded."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import peek_at_checkpoint
from framework.config.identity import changed_deciding_keys
from framework.config.overrides import RIVALS, parse_override
from framework.config.plain import flatten, masked_alike, without_stage
from framework.config.stages import has_stages, stage_configs
from framework.repeating.comparing import config_of
from framework.replay.history import Leg, StoredRun
from framework.run_folder.journal import Journal
from framework.run_folder.json_files import Row, strict
from framework.state.provenance import Provenance
from framework.state.stage import earlier_stages


@dataclass(frozen=True)
class RecordedConfig:
    """That of one launch."""

    values: Row
    stage: int | None = None  # if they are those of one stage, and not the whole config
    is_from_json: bool = False  # which has null for a number that is not finite

    @classmethod
    def of(cls, run: StoredRun, leg: Leg, project: Path | None) -> "RecordedConfig | None":
        """config_train.yaml is the latest launch's. It stands for a like one, unless that has a record of its own."""
        *_, latest = run.legs_between(-1, run.reached + 1)
        whole, own = cls(config_of(run.folder)), None if leg.is_latest else _left_by(run, leg)
        is_like_latest = leg.is_latest or (leg.code, _but_mirror(leg)) == (latest.code, _but_mirror(latest))
        found = whole if whole.values and is_like_latest and (own is None or own._is_part_of(whole)) else own
        if found is None or project is None or "project" not in run.record:
            return found
        return cls(_moved(found.values, run.record["project"], str(project)), found.stage, found.is_from_json)

    def _is_part_of(self, whole: "RecordedConfig") -> bool:
        stages = stage_configs(whole.values)[self.stage or 0 :]
        return bool(stages) and not self._differences(stages[0])

    def has(self, override: str) -> bool:
        """Whether this --set value only says what was recorded."""
        key, value = parse_override(override)
        return not self.stage and key in (flat := flatten(self.values)) and bool(flat[key] == value)

    def changes(self, now: Provenance, overrides: Iterable[str]) -> list[str]:
        """Those of deciding keys, which these --set values do not account for."""
        if self.stage not in (None, now.stage.number):
            return []
        keys = [parse_override(text)[0] for text in overrides]
        config = now.whole_config if self.stage is None else now.config
        if self.stage is not None and has_stages(now.whole_config):
            if any(without_stage(key).startswith("train.stages") for key in keys):  # a whole stage was set
                return []
            keys = [f"{prefix}{without_stage(key)}" for key in keys for prefix in ("", "train.")]
        given = [name for key in keys for name in _with_rivals(key)]
        old, new = flatten(self.values), flatten(config)
        return [
            f"{key} is {new.get(key, 'unset')}, and was {old.get(key, 'unset')}"
            for key in self._differences(config)
            if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in given)
        ]

    def _differences(self, config: Row) -> list[str]:
        config = strict(config) if self.is_from_json else config
        return changed_deciding_keys(masked_alike(self.values, config), config)


def _left_by(run: StoredRun, leg: Leg) -> RecordedConfig | None:
    """Not a checkpoint at the launch's end, which the next launch may have saved again, if there is another record."""
    starts = [launch["iter"] for launch in run.launches]
    begin = max((start for start in starts if start <= leg.start), default=0)
    end = min((start for start in starts if start > leg.start), default=run.reached)
    saved = [done for done in sorted(run.checkpoints) if begin < done <= end]
    saved.sort(key=lambda done: (done == end, abs(done - leg.start)))
    if begin == 0 and saved in ([], [end]) and (first := Journal.read(run.folder.first_steps)):
        return RecordedConfig(first.header["values"], 0, is_from_json=True)
    launch = run.launches[starts.index(begin) if begin in starts else 0]
    for content in (peek_at_checkpoint(run.checkpoints[done]) for done in saved):
        if content.get("config") and content.get("overrides") == launch["overrides"]:
            return RecordedConfig(content["config"], len(earlier_stages(content)))
    return None


def _but_mirror(leg: Leg) -> list[str]:
    return [text for text in leg.overrides if not text.startswith(("checkpoint.mirror", "track"))]


def _with_rivals(key: str) -> list[str]:
    section, _, name = key.rpartition(".")
    return [key, *(f"{section}.{rival}" for rival in RIVALS.get(name, ()) if section.startswith("train"))]


def _moved(value: Any, old: str, new: str) -> Any:
    """With the paths that the config would give in the project's new place."""
    if isinstance(value, dict):
        return {key: _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, old, new) for item in value]
    return new + value.removeprefix(old) if isinstance(value, str) and f"{value}/".startswith(f"{old}/") else value
