"""Which runs are of one method: the same deciding keys, trainer, code and data, whatever their seeds and folds."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.identity import canonical, is_under
from framework.config.stages import LENGTH_KEYS
from framework.report.code import StoredCode, Version
from framework.report.data_roots import DataRoots
from framework.report.runs import Run
from framework.run_folder.json_files import Row

CODE, TRAINER, DATA = "code", "trainer", "data.root"
_PATH = re.compile(r"data\.(?:evaluate\.([^.]+)|(train))\.path")
_SCHEDULE = re.compile(r"optim\.(.*\.)?(scheduler|warmup)")


@dataclass(frozen=True)
class _Origin:
    """What a run's config leaves unsaid. Each part is empty where the run's folder does not tell."""

    trainer: str | None
    code: frozenset[Version]
    config: tuple[str, ...]
    digests: frozenset[tuple[str, str]]
    root: str
    paths: frozenset[tuple[str, str]]  # by split


class Methods:
    def __init__(self, pool: Sequence[str] = ()) -> None:
        """Runs that differ only in the keys of `pool` count as one method."""
        self._pool, self._code, self._roots = pool, StoredCode(), DataRoots()
        self._origins: dict[int, _Origin] = {}

    def split(self, runs: Sequence[Run]) -> list[list[Run]]:
        """The runs of each method. Both are in the order of `runs`."""
        by_settings, first_with_hash = defaultdict[str, list[Run]](list), dict[Hashable, str]()
        for run in runs:
            # Either is enough: releases have hashed other keys, and a hash knows the home folder of its own machine.
            past = json.dumps(self._past(run))
            settings = json.dumps(self.settings(run), sort_keys=True) + past
            if digest := run.summary.get("params_hash"):
                settings = first_with_hash.setdefault((digest, past), settings)
            by_settings[settings].append(run)
        places = {id(run): place for place, run in enumerate(runs)}
        methods = [method for alike in by_settings.values() for method in self._by_origin(alike)]
        methods = [sorted(method, key=lambda run: places[id(run)]) for method in methods]
        return sorted(methods, key=lambda method: places[id(method[0])])

    def settings(self, run: Run) -> Row:
        """Its deciding keys, without those that say where its data lies."""
        return {key: _comparable(run, key) for key in run.deciding if not (self._is_pooled(key) or _split_of(key))}

    def changed_keys(self, run: Run) -> list[str]:
        """Those whose change at a resume has made it another run than that of its last config."""
        has_schedule = bool(run.changes) and any(_SCHEDULE.match(key) and value for key, value in run.config.items())
        keys = [key for key in run.changed_keys if not _split_of(key)]  # a resume checks the data itself
        return [key for key in keys if not self._is_pooled(key) and (has_schedule or key not in LENGTH_KEYS)]

    def differences(self, one: Run, other: Run) -> dict[str, list[str]]:
        """Which of the trainer, the code and the data differ. The code has the names of its files."""
        mine, theirs, found = self._origin(one), self._origin(other), dict[str, list[str]]()
        if mine.trainer and theirs.trainer and mine.trainer != theirs.trainer:
            found[TRAINER] = []
        if mine.code and theirs.code and mine.code != theirs.code:
            if files := {name for a in mine.code for b in theirs.code for name in self._code.differing_files(a, b)}:
                found[CODE] = sorted(files)
        elif not (mine.code and theirs.code) and mine.config != theirs.config:
            found[CODE] = []
        if not self._is_pooled(DATA) and not self._have_same_data(one, other):
            found[DATA] = []
        return {key: files for key, files in found.items() if not self._is_pooled(key)}

    def _past(self, run: Run) -> list[Any]:
        keys = self.changed_keys(run)
        return [run.forked_at, [change for change in run.changes if change.key in keys]]

    def _by_origin(self, runs: list[Run]) -> list[list[Run]]:
        """A run that tells too little to choose between two methods joins neither."""
        twins = defaultdict[_Origin, list[Run]](list)
        for run in runs:
            twins[self._origin(run)].append(run)
        methods: list[list[list[Run]]] = []
        for origin in sorted(twins, key=lambda origin: (not origin.code) + (not origin.digests) + (not origin.trainer)):
            run = twins[origin][0]
            fitting = [method for method in methods if not any(self.differences(run, same[0]) for same in method)]
            if len(fitting) == 1:
                fitting[0].append(twins[origin])
            else:
                methods.append([twins[origin]])
        return [[run for same in method for run in same] for method in methods]

    def _origin(self, run: Run) -> _Origin:
        if id(run) not in self._origins:
            self._origins[id(run)] = _Origin(
                run.summary.get("trainer"),
                self._code.versions_of(run),
                tuple(run.record.get("config") or ()),
                frozenset((run.summary.get("data_digests") or {}).items()),
                str(run.config.get(DATA)),
                frozenset((split, str(_comparable(run, key))) for key in run.deciding if (split := _split_of(key))),
            )
        return self._origins[id(run)]

    def _have_same_data(self, one: Run, other: Run) -> bool:
        mine, theirs = (dict(self._origin(run).digests) for run in (one, other))
        known = mine.keys() & theirs.keys()
        if any(mine[split] != theirs[split] for split in known):
            return False
        moved = {split for split, _ in self._origin(one).paths ^ self._origin(other).paths} - known
        if any(not self._is_pooled(_path_key(split)) for split in moved):
            return False
        splits = {"train", *(key.split(".")[2] for key in one.config if key.startswith("data.evaluate."))}
        if splits <= known or self._origin(one).root == self._origin(other).root:
            return True
        return self._roots.have_same_files(one, other)

    def _is_pooled(self, key: str) -> bool:
        return bool(self._pool) and is_under(key, self._pool)


def places_of_data(runs: Sequence[Run]) -> list[str]:
    """The keys that say where their data lies."""
    return [DATA, *dict.fromkeys(key for run in runs for key in run.config if _split_of(key))]


def _split_of(key: str) -> str | None:
    """If the key is a dataset's path."""
    return (match[1] or match[2]) if (match := _PATH.fullmatch(key)) else None


def _path_key(split: str) -> str:
    return "data.train.path" if split == "train" else f"data.evaluate.{split}.path"


def _comparable(run: Run, key: str) -> Any:
    """As for `params_hash`, where a path in the project counts from there."""
    value, project = run.deciding[key], run.record.get("project")
    if project and isinstance(value, str) and value.startswith(f"{project}/"):
        return f"./{Path(value).relative_to(project)}"
    return canonical(value)
