"""Finding the runs below a folder, and what each says of itself."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from framework.config.plain import LAUNCH_KEYS, flatten, for_the_record
from framework.errors import UsageError
from framework.mirror.bucket import is_url
from framework.mirror.reading import RECORDS, MirroredRun, find_mirrors
from framework.report.changes import Change, read_changes
from framework.report.family import Ancestor, ancestors
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json

logger = logging.getLogger(__name__)

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, where PyYAML was built with it
_PLACE = (*LAUNCH_KEYS, "group", "config")  # a run's path says that
_NO_RUNS_INSIDE = {"attempts", "predict", "predictions", "eval_predictions", "tensorboard", "wandb", "profile", "code"}

_LOCK = ".lock"
FOLD = "train.folds.fold"

At = Literal["best", "last"]  # the evaluation that a score is from


class Goal(NamedTuple):
    metric: str
    maximize: bool


@dataclass(frozen=True)
class Entry:
    """What a study or a population says of one of its runs."""

    search: Path
    place: tuple[int, ...]  # in its ranking
    goal: Goal
    score: float | None
    mean: float | None = None  # over the seeds of its settings
    error: str | None = None
    at: At | None = None  # the evaluation that its search scores, if that is not the run's own default


@dataclass
class Run:
    folder: RunFolder
    summary: Row
    config: Row  # by dotted key
    name: str = ""  # its path from the folder that it shares with the other runs
    url: str | None = None  # of the mirror that the folder is a copy of
    entry: Entry | None = None
    ancestors: Sequence[Ancestor] = ()  # of a fork, its parent first
    original: str | None = None  # the name of the run that it reproduces, if that is at hand
    at: At | None = None  # the evaluation to report, if one was chosen

    @classmethod
    def read(cls, path: Path, is_alive: Callable[[], bool] | None = None) -> "Run":
        folder = RunFolder(path)
        summary = read_json(folder.summary)
        if not summary and not folder.train_config.exists() and (path / _LOCK).exists():
            return cls(folder, {"status": "running" if folder.is_held(without_locks=False) else "failed"}, {})
        try:
            config = yaml.load(folder.train_config.read_bytes(), _Loader) if folder.train_config.exists() else {}
            if summary["status"] == "running" and not (is_alive or folder.is_held)():
                summary = read_json(folder.summary)  # it may have ended since
                summary["status"] = summary["status"].replace("running", "dead")
            flat = flatten(for_the_record(config))
            run = cls(folder, summary, {key: value for key, value in flat.items() if key not in _PLACE})
            _ = run.metrics, run.progress, run.deviations, str.lower(run.status)
            _ = range(summary.get("folds") or 0), {run.fold, summary.get("trainer"), summary.get("params_hash")}
            _ = dict(summary.get("data_digests") or {})
        except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise UsageError(f"{path} has a missing or damaged summary.json or config_train.yaml ({cause}).") from None
        return run

    @classmethod
    def fetch(cls, mirror: MirroredRun, with_curves: bool) -> "Run":
        path = Path(tempfile.mkdtemp(prefix="samerun-"))
        atexit.register(shutil.rmtree, path, ignore_errors=True)
        was_alive = mirror.is_alive()  # a launch may end, or begin, while its summary is being copied
        mirror.copy(path, [name for name in RECORDS if with_curves or name != "metrics.jsonl"])
        run = replace(cls.read(path, lambda: was_alive or mirror.is_alive()), url=mirror.url)
        if run.status == "failed" or len(run.record.get("launches") or ()) > 1:
            mirror.copy(path, [run.folder.train_log.name])
        return run

    def enter(self, entry: Entry) -> None:
        self.entry = entry
        vars(self).pop("metrics", None)

    def report_at(self, at: At) -> None:
        self.at = at
        vars(self).pop("metrics", None)

    @property
    def goal(self) -> Goal | None:
        """What it is ranked by."""
        return self.entry.goal if self.entry else self.own_goal

    @property
    def own_goal(self) -> Goal | None:
        return Goal(self.monitor, self.summary.get("mode") == "max") if self.monitor else None

    @property
    def place(self) -> str:
        return self.url or str(self.folder.path)

    @property
    def status(self) -> str:
        return self.summary["status"]  # type: ignore[no-any-return]

    @property
    def monitor(self) -> str | None:
        return self.summary.get("monitor")

    @property
    def best_iteration(self) -> int | None:
        return (self.summary.get("best") or {}).get("iter")

    @property
    def deviations(self) -> str | None:
        """Their kinds."""
        return " ".join(deviation_kinds(self.summary)) or None

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """At the evaluation that it reports. A run of a search has the score that it has there."""
        values = self.summary["best"]["metrics"] if self.evaluation == "best" else self.summary.get("last") or {}
        if self.entry and self._at_of_entry:
            values = values | {self.entry.goal.metric: self.entry.score}
        return {name: None if value is None else float(value) for name, value in values.items()}

    @property
    def evaluation(self) -> At:
        """The one that it reports. A run that monitors nothing has no best."""
        return (self.at or self._default_at) if self.summary.get("best") else "last"

    def evaluation_of(self, metric: str) -> At:
        return (self.entry and metric == self.entry.goal.metric and self._at_of_entry) or self.evaluation

    @property
    def _default_at(self) -> At:
        """A fold's best evaluation is picked on the very samples that it is scored on."""
        return (self.entry and self.entry.at) or ("best" if self.fold is None else "last")

    @property
    def _at_of_entry(self) -> At | None:
        """None if another evaluation was chosen than the one that its search scores."""
        return self._default_at if self.at in (None, self._default_at) else None

    @property
    def seed(self) -> Any:
        return self.config.get("seed", 0)

    @property
    def fold(self) -> int | None:
        return self.summary.get("fold", self.config.get(FOLD))

    @property
    def config_name(self) -> str | None:
        """None for a script."""
        return (self.record.get("config") or [None])[-1]  # type: ignore[no-any-return]

    @property
    def forked_at(self) -> int:
        """0 for a trial, which equals its lone run."""
        return self.ancestors[0].iteration if self.ancestors and not self.entry else 0

    @cached_property
    def deciding(self) -> Row:
        """The keys that count for its `params_hash`."""
        return self._deciding_of({key: value for key, value in self.config.items() if key != FOLD})

    def _deciding_of(self, keys: Row) -> Row:
        from framework.config.identity import deciding_keys  # late: a plain table seldom needs pydantic
        from framework.config.settings import HashSettings

        given = {name: self.config.get(f"params_hash.{name}") or [] for name in ("ignore", "include")}
        try:
            return deciding_keys(keys, HashSettings(**given))
        except ValueError:  # the file was edited by hand
            return deciding_keys(keys)

    @cached_property
    def changes(self) -> list[Change]:
        """Of deciding keys, at its resumes."""
        if len(self.record.get("launches") or ()) == 1:  # which spares reading the log
            return []
        done = self.summary.get("iter")  # a launch may have failed before its first step
        changes = [one for one in read_changes(self.folder.train_log) if done is None or one.iteration < done]
        return [one for one in changes if self._deciding_of({one.key: self.config.get(one.key, one.before)})]

    @property
    def changed_keys(self) -> list[str]:
        return list(dict.fromkeys(change.key for change in self.changes))

    def shown(self, key: str) -> Any:
        """A key's value, or all that it has had, like "0.1 → 0.01 at 200"."""
        if changes := [change for change in self.changes if change.key == key]:
            return changes[0].before + "".join(f" → {change.after} at {change.iteration}" for change in changes)
        return self.config.get(key)

    @cached_property
    def record(self) -> Row:
        try:
            return self.folder.read_record()
        except (UsageError, OSError, TypeError) as error:
            logger.warning("The resumes and commands of %s are not shown: %s", self.name, error)
            return {}

    @property
    def progress(self) -> str:
        done, total = self.summary.get("iter"), self.summary.get("total_iters")
        return "" if done is None else f"{done:d}/{total:d}" if total else f"{done:d}"


def find_runs(folders: Iterable[str | Path], with_curves: bool = False, at: At | None = None) -> list[Run]:
    """By path. A broken folder costs one warning. Of a mirror, the curves are fetched only `with_curves`.

    They report the evaluation `at`. By default that is the best, or the last for all if any has folds.
    """
    runs, seen = [], set[tuple[int, int]]()
    for given in folders:
        if is_url(given):
            readers = [partial(Run.fetch, mirror, with_curves) for mirror in find_mirrors(str(given))]
        elif (top := Path(given).expanduser()).is_dir():
            readers = [partial(Run.read, path) for path in _walk(top, seen)]
        else:
            raise UsageError(f"{given} is not a folder. Name a run's folder, or one with runs below it.")
        for read in readers:
            try:
                runs.append(read())
            except (UsageError, OSError) as error:
                logger.warning("Skipping a run: %s", error)
    _name([run for run in runs if run.url is None])
    _name(mirrored := [run for run in runs if run.url is not None])
    for run in mirrored if len(mirrored) < len(runs) else ():
        run.name = run.place
    _find_families(runs)
    if at := at or ("last" if any(run.fold is not None for run in runs) else None):
        for run in runs:
            run.report_at(at)
    return runs


def _find_families(runs: list[Run]) -> None:
    records = []
    for run in runs:
        try:
            records.append(vars(run).setdefault("record", run.folder.read_record()))
        except (UsageError, OSError, TypeError):  # the report says so, where it needs more of the record
            records.append({})
    names = {str(record["id"]): run.name for run, record in zip(runs, records, strict=True) if record.get("id")}
    for run, record in zip(runs, records, strict=True):
        run.ancestors = list(ancestors(record, names))
        run.original = names.get(str(record.get("reproduces", {}).get("id")))
        for ancestor in run.ancestors:
            if ancestor.deviation:  # which is found between two launches, so that no summary has it
                deviation = {"iter": ancestor.iteration, "kind": "fork", "message": ancestor.deviation}
                run.summary["deviations"] = [deviation, *run.summary.get("deviations", ())]


def _name(runs: list[Run]) -> None:
    if paths := [Path(run.place) for run in runs]:
        shared = Path(os.path.commonpath(paths))
        shared = shared.parent if shared in paths else shared
        for run, path in zip(runs, paths, strict=True):
            run.name = str(path.relative_to(shared))


def _walk(top: Path, seen: set[tuple[int, int]]) -> Iterator[Path]:
    """Follows links, because output/ often is one."""
    for path, folders, files in os.walk(os.path.abspath(top), followlinks=True):  # noqa: PTH100
        stat = Path(path).stat()
        if (stat.st_dev, stat.st_ino) in seen or "pyvenv.cfg" in files:
            folders.clear()
            continue
        seen.add((stat.st_dev, stat.st_ino))
        is_run = "summary.json" in files or "config_train.yaml" in files or _was_launched(path, files, folders)
        passed_over = _NO_RUNS_INSIDE if is_run else ()
        kept = [name for name in folders if not name.startswith((".", "epc[")) and name not in passed_over]
        folders[:] = sorted(kept, key=lambda name: (name.rstrip("0123456789"), len(name), name))  # 2 before 10
        if is_run:
            yield Path(path)


def _was_launched(path: str, files: list[str], folders: list[str]) -> bool:
    """A launch that ends before it trains leaves its lock, and a log unless it was refused or killed."""
    if _LOCK not in files:
        return False
    return "train.txt" in files or {*files, *folders} <= {_LOCK, f"{Path(path).name}.py", "__pycache__"}


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Between the runs, or within one that was resumed with another value."""
    runs = [run for run in runs if run.config]
    changed = dict.fromkeys(key for run in runs for key in run.changed_keys)
    keys = dict.fromkeys(key for run in runs for key in run.config)
    unset: Any = object()
    return [
        key
        for key in keys | changed
        if key in changed or any(run.config.get(key, unset) != runs[0].config.get(key, unset) for run in runs)
    ]
