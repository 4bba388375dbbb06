"""Trials that are runs of a config."""

import functools
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from framework.cluster.executors import Job
from framework.config.identity import FOLD
from framework.config.overrides import parse_override
from framework.config.secrets import MASK, masked
from framework.errors import RunFailure, UsageError, abridge, suggest
from framework.launching.request import LaunchRequest
from framework.run_folder.curves import POSITION, Tail
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json, replace_text
from framework.search.algorithms.planning import Planner, Trial, without_seed
from framework.search.algorithms.pruning import Curve
from framework.search.base_config.baseline import Baseline
from framework.search.base_config.same_code import CodeWatch
from framework.search.dispatch import train
from framework.search.results.table import Results
from framework.search.specs.study_file import StudyFile
from framework.search.storage.folder import StudyFolder
from framework.search.storage.trial_store import TrialStore
from framework.search.studies.comparable import Comparable
from framework.search.studies.same_data import changed_data
from framework.search.studies.shared_stages import SharedStages, first_varied_stage
from framework.search.studies.trial_request import trial_request
from framework.search.studies.trials import Search
from framework.source.record import code_versions

logger = logging.getLogger(__name__)

_MOST_WAITING_OF_GRID = 100


def _kinds(summary: Row) -> str | None:
    return " ".join(deviation_kinds(summary)) or None


def _varied_keys(file: StudyFile) -> list[str]:
    of_experiments = [key for values in file.experiments for key in values]
    return of_experiments or [key for key, distribution in file.parameters.items() if distribution.size != 1]


class ConfigSearch(Search):
    """A search whose trials each train the config with other values."""

    def __init__(
        self,
        folder: StudyFolder,
        store: TrialStore,
        planner: Planner,
        file: StudyFile,
        base: LaunchRequest,
        baseline: Baseline,
        comparable: Comparable,
    ) -> None:
        super().__init__(folder, store, planner, baseline.metric)
        self._file, self._base, self._baseline = file, base, baseline
        self._comparable, self._watch = comparable, CodeWatch()
        self._shared = SharedStages(folder, baseline.stage_lengths, base.nproc or 1, comparable.first)
        self._first_varied = first_varied_stage(_varied_keys(file))
        self._edits: list[str] = []  # that it has warned of
        self._tails: dict[int, Tail] = {}
        self._final_curves: dict[int, Curve] = {}
        self._judged: dict[int, tuple[int, int]] = {}

    def job(self, trial: Trial) -> Job:
        folder = self.folder.trial(trial.number)
        request = trial_request(self._base, self._baseline, trial.values, folder)
        if self._shared.has_stages(trial):  # a checkpoint of a shared stage remembers another trial's values
            origin = self._shared.origin(trial, self.trials)
            request = replace(request, remembers=False, resume_from=str(origin) if origin else None)
        # With the study's id, because a study that is begun again may give that number to other values.
        part = f"{self.folder.path.name}-{self.folder.read()['id'][:8]}/{folder.name}"
        return Job(functools.partial(train, replace(request, mirror_part=part)), folder)

    def waits(self, trial: Trial) -> bool:
        return self._shared.must_wait(trial, self.trials)

    def most_waiting(self, workers: int) -> int:
        """A grid is known in advance. Any other search would draw its next points without the results to come."""
        return _MOST_WAITING_OF_GRID if self._file.method == "grid" else workers

    def _rows(self, trial: Trial) -> list[Row]:
        """Those that have the metric, after the stages that all trials have alike."""
        if self.metric is None:
            return []
        tail = self._tails.setdefault(trial.number, Tail(RunFolder(self.folder.trial(trial.number)).metrics))
        after = self._shared.end_of(trial, self._first_varied - 1) if self._first_varied else -1
        return [row for row in tail.read() if self.metric.name in row and row["iter"] > after]

    def read(self, trial: Trial) -> tuple[float | None, Row]:
        summary: Row = {}
        with suppress(UsageError):
            summary = read_json(RunFolder(self.folder.trial(trial.number)).summary)
        facts = {key: summary.get(key) for key in ("params_hash", "parameter_count", "iter", "data_digests")}
        best = None if self._baseline.folds else summary.get("best")
        row, score = (best or {}).get("metrics") or summary.get("last") or {}, None
        if (metric := self.metric) and (rows := self._rows(trial)):
            # A fold's best score would be picked on the very samples that it is meant to judge by.
            row = rows[-1] if self._baseline.folds else min(rows, key=lambda row: metric.cost(row[metric.name]))
            score = row[metric.name]
        if self._file.metric and score is None and summary.get("status") == "finished":
            name = self._file.metric.name
            hint = "" if name in (logged := summary.get("last", {})) else suggest(name, logged)
            facts["error"] = f"It logged no finite {name}. {hint}".strip()
        metrics = {name: row[name] for name in row if name not in POSITION and not name.startswith("time/")}
        return score, facts | {"metrics": metrics, "code": self._code(trial), "deviations": _kinds(summary)}

    def _code(self, trial: Trial) -> list[Row]:
        """For each version that it has run: its files' digests, and that of the config with this command's --set."""
        same = self._comparable.digests if trial.number >= self._comparable.first else {}
        same = {name: digest for name, digest in same.items() if name not in self._watch.edited}
        with suppress(UsageError):
            versions = code_versions(RunFolder(self.folder.trial(trial.number)))
            digests = [version["files"] | {"the config": self._baseline.params_hash} for version in versions]
            return [{name: same.get(name, digest) for name, digest in files.items()} for files in digests]
        return []

    def conclude(self, trial: Trial, status: int, stopped: bool, pruned: bool) -> None:
        is_ranked = status == 0 or pruned
        edits = self._watch.new_edits(RunFolder(self.folder.trial(trial.number))) if is_ranked else []
        super().conclude(trial, status, stopped, pruned)
        if edits and not self._base.accept_deviation:
            raise RunFailure(
                f"Trial {trial.number} ran other code than the trials before it ({abridge(edits, 6)}), so their scores "
                "cannot be compared. Copy the study file to another name for a new study. To rank them together all "
                "the same, go on with --accept_deviation."
            )
        if not self._base.accept_deviation and (change := changed_data(self.trials[self._comparable.first :])):
            raise RunFailure(change)

    def _curve(self, trial: Trial) -> Curve:
        assert self.metric is not None, "a study file's early_terminate needs one"
        if trial.number in self._final_curves:
            return self._final_curves[trial.number]
        curve = [self.metric.cost(row[self.metric.name]) for row in self._rows(trial)]
        if trial.state != "running":
            self._final_curves[trial.number] = curve
        return curve

    def lags(self, trial: Trial) -> bool:
        if self._file.pruner is None:
            return False
        curve = self._curve(trial)
        news = (len(curve), len(self._final_curves))
        if not curve or self._judged.get(trial.number) == news:
            return False
        self._judged[trial.number] = news
        fold = trial.values.get(FOLD)  # another one may be easier
        others = [other for other in self.trials if other.number != trial.number and other.values.get(FOLD) == fold]
        finished = [self._curve(other) for other in others if other.state == "finished"]
        unfinished = [self._curve(other) for other in others if other.state in ("running", "pruned")]
        return self._file.pruner.lags(curve, finished, unfinished)

    def scores_for_target(self) -> list[float | None]:
        if not self._baseline.folds:
            return super().scores_for_target()
        return [standing.score for standing in self.results(self.trials).standings if standing.can_win]

    def results(self, trials: Sequence[Trial]) -> Results:
        varied = [key for key, distribution in self._file.parameters.items() if distribution.size != 1]
        return Results(trials, self.metric, varied, bool(self._file.seeds), self._baseline.folds)

    def publish(self, results: Results) -> None:
        super().publish(results)
        if results.edits and results.edits != self._edits:
            self._edits = results.edits
            logger.warning("%s", results.describe_edits())
        self._tails = {
            number: tail for number, tail in self._tails.items() if results.trials[number].state == "running"
        }
        if results.best is not None:
            self.folder.best.parent.mkdir(exist_ok=True)
            replace_text(self.folder.best, self._as_config(results.best.trial), durable=False)

    def _as_config(self, trial: Trial) -> str:
        request = trial_request(self._base, self._baseline, trial.values, self.folder.path)
        record = RunFolder(self.folder.trial(trial.number)).read_record()  # it may be from a command with other --set
        values = dict(map(parse_override, record.get("overrides", request.overrides)))
        secrets = [key for key, value in values.items() if key not in trial.values and MASK in str(masked(value, key))]
        extends = os.path.relpath(self._base.config.path, self.folder.best.parent)
        config = {"extends": extends} | {key: value for key, value in values.items() if key not in secrets}
        title = f"Trial {trial.number}, the best of its study so far"
        if self._baseline.folds:
            title = f"The setting of trial {trial.number}, which has the best mean so far"
            # Without the study's monitor, so that it can also train on all the data, where nothing is held out.
            config = {key: value for key, value in without_seed(config).items() if key not in self._baseline.monitoring}
        return (
            f'"""{title}. The study writes this file again."""\n\n'
            + "".join(f"# Give the secret {key!r} with --set.\n" for key in secrets)
            + "trainer_configs = {\n"
            + "".join(f"    {key!r}: {value!r},\n" for key, value in config.items())
            + "}\n"
        )
