"""`samerun study`, for a study file."""

import itertools
import logging
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from framework.cluster import fork_server
from framework.cluster.executors import Hardware
from framework.config.overrides import show_override
from framework.errors import UsageError, abridge, blamed_on
from framework.launching.request import LaunchRequest
from framework.report.commands import command
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.search.algorithms.bayes import RANDOM_AT_FIRST
from framework.search.algorithms.planning import (
    Capped,
    Grid,
    InOrder,
    Planner,
    Retrying,
    Sampling,
    Trial,
    repeated,
    repeats_of,
)
from framework.search.base_config.metric_choice import baseline_with_metric
from framework.search.base_config.remembered import check_stored_values, to_remember, with_remembered
from framework.search.results.table import Results
from framework.search.specs.study_file import AS_IT_IS, StudyFile, read_study_file
from framework.search.storage.folder import StudyFolder
from framework.search.storage.trial_store import TrialStore
from framework.search.studies.comparable import Comparable, comparable_trials
from framework.search.studies.config_trials import ConfigSearch
from framework.search.studies.out_of_fold import predict_out_of_fold, trials_to_predict
from framework.search.studies.shared_stages import describe_saving
from framework.search.studies.trial_request import trial_request
from framework.search.studies.trials import Limits, began_badly
from framework.source.record import edited_since

logger = logging.getLogger(__name__)

_SHAPES_LOSS = re.compile(r"criterion\b|dpo\.")
_SHOWN_OF_ENDLESS = 10
_MOST_COUNTED = 1000  # trials, to say what they share


def study_name(study_file: Path | None) -> str:
    return study_file.stem if study_file else "folds"


def study_folder(request: LaunchRequest, name: str) -> StudyFolder:
    return StudyFolder(request.config.home / "studies" / name)


class ConfigStudy:
    """Sets up and runs the study that a study file describes."""

    def __init__(
        self,
        request: LaunchRequest,
        study_file: Path | None,
        storage: str | None,
        retry_failed: bool,
        metric: str | None = None,
    ) -> None:
        """Checks everything, and writes nothing. With no file, it runs the folds of the config as it is."""
        self._storage, self._retry_failed = storage, retry_failed
        self.folder = study_folder(request, study_name(study_file))
        fork_server.start()
        file = read_study_file(study_file, has_metric_flag=metric is not None) if study_file else AS_IT_IS
        self._asked = {"file": file.metric and file.metric.name, "flag": metric}
        request = replace(request, config_file=str(request.config.path))
        self._base = with_remembered(request, self._earlier_overrides(), self.folder.path)
        self._taken_over = [text for text in self._base.overrides if text not in request.overrides]
        earlier = self._earlier_metric()
        goal = self.folder.read()["metric"]["goal"] if earlier else None
        with blamed_on(study_file) if study_file else nullcontext():
            self._baseline = baseline_with_metric(self._base, file.examples, file.metric, metric, earlier, goal)
        self._file = replace(file, metric=self._baseline.metric) if file.metric or metric or earlier else file
        if study_file is None and not self._baseline.folds:
            raise UsageError("Give either --study_file or --wandb_sweep. Only a config with train.folds needs neither.")
        self._check_scores_compare(is_metric_named=bool(file.metric or metric))
        self._repeats = repeats_of(file.seeds, self._baseline.folds)

    def _check_scores_compare(self, is_metric_named: bool) -> None:
        record, metric = self.folder.read(), self._baseline.metric
        has_scores = any(trial["state"] != "failed" for trial in record.get("trials", ()))
        if has_scores and record.get("cut") != self._baseline.cut:
            raise UsageError(
                "train.folds has changed since the study's earlier trials, and scores of two cuts cannot be averaged. "
                "Change it back, or copy the study file to another name for a new study."
            )
        of_loss = [key for key, values in self._file.examples.items() if _SHAPES_LOSS.match(key) and len(values) > 1]
        if of_loss and metric and metric.name.endswith("/loss") and not (is_metric_named or record):
            raise UsageError(
                f"The study varies {of_loss[0]}, which gives {metric.name} another meaning in each trial. Name a "
                "metric to rank by, like 'metric: {name: val/accuracy}'."
            )

    def _earlier_overrides(self) -> list[str]:
        """They are forgotten if every trial has failed, because one of them may be the cause."""
        record = self.folder.read()
        states = {trial["state"] for trial in record.get("trials", ())}
        return [] if states == {"failed"} else list(record.get("overrides", ()))

    def _earlier_metric(self) -> str | None:
        """The name that the study has settled on. It stands until the file's name or --metric is another."""
        record = self.folder.read()
        if not record.get("metric"):
            return None
        name: str = record["metric"]["name"]
        asked = record.get("metric_asked", {"file": name, "flag": None})
        if asked["file"] != self._asked["file"] or self._asked["flag"] not in (None, asked["flag"]):
            return None
        self._asked = asked
        return name if any(asked.values()) else None

    def run(self, hardware: Hardware, limits: Limits) -> None:
        executor = hardware.build(self._base.nproc, self._base.device)
        base = replace(self._base, nproc=executor.nproc)
        with ExitStack() as undo:
            store = self._open(undo)
            self._check_stored_trials(store)
            comparable, planner = self._note_settings(store), self._planner(store.trials())
            search = ConfigSearch(self.folder, store, planner, self._file, base, self._baseline, comparable)
            logger.info("%s Up to %d at once, in %s", self._size(), executor.workers, self.folder.path)
            if self._taken_over:
                logger.info("As in an earlier command: --set %s", " --set ".join(self._taken_over))
            search.run(executor, limits)
            best = search.results(store.trials()).best
        print(f"Results: {self.folder.results}")
        if self.folder.best.exists() and self._baseline.folds:
            print("For the mean and the deviation:", command("runs", self.folder.path, "--group"))
        elif self.folder.best.exists():
            print("To train the best:", command("run", "--config_file", self.folder.best))
        if best and (files := edited_since(RunFolder(self.folder.trial(best.trial.number)), base.config.project)):
            logger.warning(
                "best.py uses the project as it is now, and these have changed since trial %d ran: %s. That trial's "
                "folder has them as they were, in code/.",
                *(best.trial.number, abridge(files, 6)),
            )

    def predict(self, hardware: Hardware, number: int | None) -> None:
        """Out of fold, for that trial's setting or else for the winner's."""
        if not self._baseline.folds:
            raise UsageError("--predict is for a config with train.folds. Use samerun run --trainer_mode predict.")
        executor, trials = hardware.build(self._base.nproc, self._base.device), []
        with ExitStack() as undo:
            if self.folder.record.exists():
                trials = (store := self._open(undo)).trials()
                check_stored_values(self._base, [t.values for t in trials], self._file.examples, self.folder.path)
                comparable_trials(self.folder, store, self._base, self._baseline)
        chosen = trials_to_predict(Results(trials, self._baseline.metric, folds=self._baseline.folds), number)
        base = replace(self._base, nproc=executor.nproc)
        requests = [trial_request(base, self._baseline, t.values, self.folder.trial(t.number)) for t in chosen]
        logger.info("Predicting with trials %s.", abridge((trial.number for trial in chosen), 16))
        print(f"Out-of-fold predictions: {predict_out_of_fold(self.folder, chosen, requests, executor)}")

    def dry_run(self, count: int | None) -> Iterator[str]:
        """A shell script: comments, and a command for each trial that is still to run."""
        with ExitStack() as undo:
            trials = []
            if self.folder.record.exists():
                self._check_metric(store := self._open(undo))
                self._check_stored_trials(store)
                comparable_trials(self.folder, store, self._base, self._baseline)
                trials = store.trials()
        yield f"# {self._size()}"
        yield f"# So far: {Results(trials, None).tally()}."
        file, upcoming = self._file, self._upcoming(trials)
        if file.method == "bayes":
            yield "# Trials after the first, random ones depend on the results, and are not shown."
            foreseen = RANDOM_AT_FIRST * len(self._repeats)
            upcoming = itertools.takewhile(lambda trial: trial.number < max(foreseen, len(trials)), upcoming)
        elif count is None and self._total() is None:
            yield f"# The next {(count := _SHOWN_OF_ENDLESS)} follow."
        upcoming, ahead = itertools.tee(itertools.islice(upcoming, count))
        points = (trial.values for trial in itertools.islice(ahead, _MOST_COUNTED))
        if saving := describe_saving(points, self._baseline.stage_lengths):
            yield f"# {saving} Each command below trains its trial alone."
        for trial in upcoming:
            values = trial.values | (
                {"checkpoint.mirror": None} if self._baseline.has_mirror else {}
            )  # not one for all
            request = trial_request(self._base, self._baseline, values, self.folder.by_hand(trial.number))
            flags = ("config_file", "trainer_mode", "out_dir", "nproc", "device")
            words = [word for f in flags if (value := getattr(request, f)) for word in (f"--{f}", str(value))]
            words += [word for text in request.overrides for word in ("--set", show_override(text))]
            yield command("run", *words)

    def _upcoming(self, trials: list[Trial]) -> Iterator[Trial]:
        yield from [trial for trial in trials if trial.state == "running"]
        planner, trials = self._planner(trials), list(trials)
        while (values := planner.next(trials)) is not None:
            trials.append(Trial(len(trials), values))
            yield trials[-1]

    def _open(self, undo: ExitStack) -> TrialStore:
        name = "/".join([*self._base.config.names.values(), self.folder.path.name])
        goal = self._baseline.metric.goal if self._baseline.metric else "minimize"
        return self.folder.open_store(self._storage, name, goal, undo)

    @property
    def _metric(self) -> Row | None:
        return self._baseline.metric.model_dump(include={"name", "goal"}) if self._baseline.metric else None

    def _check_metric(self, store: TrialStore) -> None:
        """Another command's running trials are about to be scored by the study's metric too."""
        if (theirs := self.folder.read().get("metric")) in (None, self._metric):
            return
        for trial in store.trials():
            if trial.score is not None or (trial.state == "running" and not store.claims.is_free(trial.number)):
                raise UsageError(
                    f"The study's trials were scored to {theirs['goal']} {theirs['name']}. Put that metric back, in "
                    "the file or with --metric, or copy the study file to another name for a new study."
                )

    def _check_stored_trials(self, store: TrialStore) -> None:
        """Interrupted and failed trials may be run again, with the values that the database has for them."""
        unfinished = [trial.values for trial in store.trials() if trial.state in ("running", "failed")]
        check_stored_values(self._base, unfinished, self._file.examples, self.folder.path)

    def _note_settings(self, store: TrialStore) -> Comparable:
        with store.exclusively():
            self._check_metric(store)
            comparable = comparable_trials(self.folder, store, self._base, self._baseline)
            self.folder.update(
                metric=self._metric,
                metric_asked=self._asked,
                params_hash=self._baseline.params_hash,
                group=self._file.group,
                cut=self._baseline.cut,
                overrides=to_remember(self._base),
                comparable_from=comparable.first,
            )
        return comparable

    def _planner(self, trials: list[Trial]) -> Planner:
        planner = _planner_for(self._file, self._baseline.folds, self._baseline.seed, self._cap)
        return Retrying(planner) if self._retry_failed or began_badly(trials) else planner

    def _points(self) -> int | None:
        return len(self._file.experiments) or Grid(self._file.parameters).size

    @property
    def _cap(self) -> int | None:
        """All the folds of a trial count as one."""
        return self._file.run_cap and self._file.run_cap * max(self._baseline.folds, 1)

    def _total(self) -> int | None:
        points = self._points()
        total = min(points * len(self._repeats) if points else math.inf, self._cap or math.inf)
        return None if total == math.inf else int(total)

    def _size(self) -> str:
        file, points, total = self._file, self._points(), self._total()
        space = f"{points:,} points" if points else "a continuous space"
        what = f"{points} experiments" if file.experiments else f"A {file.method} search of {space}"
        what = "The config as it is" if file.experiments == [{}] else what
        counts = [f"{n} {unit}" for n, unit in ((len(file.seeds), "seeds"), (self._baseline.folds, "folds")) if n]
        seeds = f", with {' and '.join(counts)} each" if counts else ""
        return f"{what}{seeds}: " + (f"{total:,} trials." if total else "it has no run_cap, and goes on until halted.")


def _planner_for(file: StudyFile, folds: int, seed: int, cap: int | None) -> Planner:
    planner: Planner
    if file.method == "grid":
        planner = InOrder([repeated(file.experiments or Grid(file.parameters).walk(), repeats_of(file.seeds, folds))])
    else:
        cost = file.metric.cost if file.metric and file.method == "bayes" else None
        planner = Sampling(file.parameters, file.seeds, cost, seed, folds)
    return Capped(planner, cap) if cap else planner
