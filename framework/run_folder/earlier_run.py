"""Whether the run that a folder or a mirror holds is the one that a launch asks for."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from framework.config.identity import FOLD, canonical, deciding_keys, params_hash
from framework.config.plain import describe_changes, flatten, for_the_record, masked_alike
from framework.config.settings import HashSettings
from framework.config.validation import parse_section
from framework.errors import abridge
from framework.run_folder.folder import CODE_INDEX, RunFolder
from framework.run_folder.json_files import Row
from framework.source.edits import edited_code


def asked_for(config: Mapping[str, Any]) -> Row:
    """For the run's record. `config_train.yaml` may have another config: a trainer's constructor can change it."""
    plain = for_the_record(config)
    return {"params_hash": params_hash(plain), **_repeat_of(plain)}


def _repeat_of(plain: Row) -> Row:
    """What tells the runs of one `params_hash` apart."""
    return {"seed": plain.get("seed", 0)} | ({"fold": fold} if (fold := flatten(plain).get(FOLD)) else {})


@dataclass(frozen=True)
class EarlierRun:
    read: Callable[[str], bytes | None]  # a file, by its path in the run's folder
    code_folder: str
    has_checkpoint: bool

    @classmethod
    def in_folder(cls, folder: RunFolder) -> "EarlierRun":
        def read(name: str) -> bytes | None:
            with suppress(OSError):
                return (folder.path / name).read_bytes()
            return None

        return cls(read, folder.code.name, bool(folder.checkpoints()))

    @property
    def is_finished(self) -> bool:
        return self._json("summary.json").get("status") == "finished"

    @property
    def has_record_of_code(self) -> bool:
        """Samerun 0.1.0 kept none."""
        return bool(self._code_versions())

    def obstacle(self, config: Mapping[str, Any]) -> str | None:
        """Why a launch with this config does not simply go on with it. Like `difference`, it completes "a run"."""
        if self.is_finished:
            return "that has finished"
        if not self.has_checkpoint:
            return "with no checkpoint"
        return self.difference(config)

    def difference(self, config: Mapping[str, Any]) -> str | None:
        """From its latest launch. Packages and Samerun itself are not the user's code, and may be upgraded."""
        if not (record := self._json("run.json")):
            return "with no run.json"
        if keys := self._changed_keys(record, for_the_record(config)):
            return f"with another config or seed ({abridge(keys, 6)})"
        if versions := self._code_versions():
            copies = f"{self.code_folder}/{versions[-1]['folder']}"
            if files := edited_code(versions[-1]["files"], lambda name: self.read(f"{copies}/{name}")):
                return f"with other code ({abridge(files, 6)})"
        return None

    def _changed_keys(self, record: Row, now: Row) -> list[str]:
        then, asked = self._config(), asked_for(now)
        if asked in (record.get("asked_for"), self._trained_with(then)):
            return []
        if not then:
            return ["its config_train.yaml cannot be read"]
        # Another release may have hashed other keys, so the hashes alone cannot say that the configs differ.
        settings = parse_section(HashSettings, now, "params_hash")
        before, after = (
            canonical(deciding_keys(plain, settings) | {"seed": plain.get("seed", 0)})
            for plain in (masked_alike(then, now), now)
        )
        return describe_changes(before, after)

    def _trained_with(self, config: Row) -> Row:
        return {"params_hash": self._json("summary.json").get("params_hash"), **_repeat_of(config)}

    def _config(self) -> Row:
        with suppress(yaml.YAMLError, TypeError, ValueError):
            return for_the_record(dict(yaml.safe_load(self.read("config_train.yaml") or b"{}")))
        return {}

    def _code_versions(self) -> list[Row]:
        return list(self._json(f"{self.code_folder}/{CODE_INDEX}").get("versions", []))

    def _json(self, name: str) -> Row:
        """Empty if it is torn, as a power cut may leave the summary of a run under way."""
        with suppress(TypeError, ValueError):
            return dict(json.loads(self.read(name) or b"{}"))
        return {}
