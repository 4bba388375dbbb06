"""Running a study's trials: claiming, resuming and recording them. What a trial is, a subclass says."""

import functools
import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from framework.cluster.executors import OUTPUT, Executor, Job
from framework.config.secrets import masked
from framework.errors import RunFailure
from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Planner, State, Trial
from framework.search.dispatch import MOST_RESTARTS, ClaimLost, Throttle, dispatch, failure_reason
from framework.search.results.display import Display
from framework.search.results.table import Results
from framework.search.specs.study_file import Metric
from framework.search.storage.control_file import ControlFile
from framework.search.storage.databases import database_failures
from framework.search.storage.folder import StudyFolder
from framework.search.storage.trial_store import TrialStore

logger = logging.getLogger(__name__)

FIRST_FEW = 3


def none_has_worked(trials: Sequence[Trial]) -> bool:
    return not any(trial.state in ("finished", "pruned") for trial in trials)


def began_badly(trials: Sequence[Trial]) -> bool:
    """Then the cause was probably not the trials' values, and they deserve another try."""
    return none_has_worked(trials) and all(trial.state == "failed" for trial in trials[:FIRST_FEW])


@dataclass(frozen=True)
class Limits:
    """When a command stops starting trials."""

    count: int | None = None  # of trials for this command
    strict: bool = False


class Search(ABC):
    """The source of work for `dispatch`."""

    def __init__(self, folder: StudyFolder, store: TrialStore, planner: Planner, metric: Metric | None) -> None:
        self.folder, self.store, self.planner, self.metric = folder, store, planner, metric
        self.trials = store.trials()

    @abstractmethod
    def job(self, trial: Trial) -> Job: ...

    @abstractmethod
    def read(self, trial: Trial) -> tuple[float | None, Row]:
        """Its score and other facts, from its folder, also while it runs. An "error" among them fails it."""

    def prepare(self, number: int, values: Row) -> Row:
        """Make a new trial of what the planner gave. Returns the values to record."""
        return values

    def waits(self, trial: Trial) -> bool:
        """Whether it should not start yet, because it can take over work that another is still doing."""
        return False

    def most_waiting(self, workers: int) -> int:
        """How many trials may be planned ahead, in the search for one that need not wait."""
        return workers

    def lags(self, trial: Trial) -> bool:
        return False

    def scores_for_target(self) -> list[float | None]:
        """Those that may end the search by reaching the metric's target."""
        return [trial.score for trial in self.trials if trial.state == "finished"]

    def results(self, trials: Sequence[Trial]) -> Results:
        return Results(trials, self.metric)

    def publish(self, results: Results) -> None:
        results.write(self.folder)

    def run(self, executor: Executor, limits: Limits) -> None:
        self._executor, self._limits, self._control_file = executor, limits, ControlFile(self.folder.path)
        self._started, self._halted, self._waits_for_others = 0, False, False
        self._begun: list[int] = []
        self._ended: list[int] = []
        self._patience = FIRST_FEW + 2 * len(self.trials)  # each command gets further, in case the values are the cause
        self._restarts, self._refreshes, self._published = Counter[int](), Throttle(1), dict[int, object]()
        self._planned: tuple[int, Row | None] = (-1, None)
        with Display() as self._display, database_failures():
            try:
                dispatch(self, executor)
            finally:
                self._display.finish(self._publish())
        self._fail_if_none_worked()

    def _fail_if_none_worked(self) -> None:
        if self._ended and none_has_worked(self.trials):
            last = self.trials[self._ended[-1]]
            raise RunFailure(
                f"No trial has worked. Fix the cause and start the study again, which retries them and goes further. "
                f"The last one's output is in {self.folder.trial(last.number) / OUTPUT}\n{last.facts['error']}"
            )

    @property
    def _may_start(self) -> bool:
        return not self._halted and self._started < (math.inf if self._limits.count is None else self._limits.count)

    def has_work(self) -> bool:
        self._halted |= self._control_file.obey(self._executor.pool)
        if not self._may_start:
            return False
        self.trials = self.store.trials()
        unclaimed = [
            trial for trial in self.trials if trial.state == "running" and self.store.claims.is_free(trial.number)
        ]
        return not all(map(self.waits, unclaimed)) or self._plan_beside(len(unclaimed)) is not None

    def _plan_beside(self, waiting: int) -> Row | None:
        left = math.inf if self._limits.count is None else self._limits.count - self._started
        return self._plan() if waiting < min(self.most_waiting(self._executor.workers), left) else None

    def claim(self) -> "_RunningTrial | None":
        with self.store.exclusively():
            while not (found := self._claim_interrupted()):
                waiting = sum(trial.state == "running" and self.waits(trial) for trial in self.trials)
                if (values := self._plan_beside(waiting)) is None:
                    break
                self.store.add(len(self.trials), functools.partial(self.prepare, len(self.trials), values))
        if not found:
            return None
        self._started += 1
        if found.number not in self._begun:
            self._begun.append(found.number)
        resumes = (self.folder.trial(found.number) / OUTPUT).exists()
        self._display.started(found, resumes)
        return _RunningTrial(self, found, self.job(found))

    def _claim_interrupted(self) -> Trial | None:
        self.trials = self.store.trials()
        for trial in self.trials:
            if trial.state == "running" and not self.waits(trial) and self.store.claims.take(trial.number):
                if self.store.trials()[trial.number].state == "running":  # and has not just been ended
                    return trial
                self.store.claims.release(trial.number)
        return None

    def _plan(self) -> Row | None:
        if self.metric and (target := self.metric.target) is not None:
            costs = map(self.metric.cost, self.scores_for_target())
            if min(costs, default=math.inf) <= self.metric.cost(target):
                return None
        news = len(self.trials) + sum(trial.state != "running" for trial in self.trials)
        if self._planned[0] != news:
            self._planned = news, self.planner.next(self.trials)
        return self._planned[1]

    def is_done(self) -> bool:
        """Not while another command runs a trial: it may die, and leave that to us."""
        others = [trial.number for trial in self.trials if trial.state == "running"] if self._may_start else []
        if others and not self._waits_for_others:
            logger.info("Waiting for %d trial(s) that other commands are running.", len(others))
        self._waits_for_others = bool(others)
        return not others

    def refresh(self) -> None:
        if self._refreshes.is_due():
            self._halted |= self._control_file.obey(self._executor.pool)
            self._display.update(self._publish())

    def _publish(self) -> Results:
        with self.store.exclusively():  # or an older table could overwrite a newer one
            self.trials = self.store.trials()
            now = [self._as_it_stands(trial) if trial.state == "running" else trial for trial in self.trials]
            results = self.results(now)
            if self._published != (published := {trial.number: (trial.state, trial.facts) for trial in now}):
                self.publish(results)
                self._published = dict(published)
        return results

    def _as_it_stands(self, trial: Trial) -> Trial:
        score, facts = self.read(trial)
        return replace(trial, score=score, facts=facts)

    def conclude(self, trial: Trial, status: int, stopped: bool, pruned: bool) -> None:
        if status > 128 and not pruned and (stopped or self._restarts[trial.number] < MOST_RESTARTS):
            self._restarts[trial.number] += 1
            self._started -= 1
            return  # it stays running, to be resumed
        state: State = "finished" if status == 0 else "pruned" if pruned else "failed"
        score, facts = self.read(trial)
        error = failure_reason(self.folder.trial(trial.number), status) if state == "failed" else facts.get("error")
        state = "failed" if error else state
        self.store.end(trial.number, state, score, facts | {"error": masked(error)})
        self.trials = self.store.trials()
        self._ended.append(trial.number)
        self._display.ended(self.trials[trial.number], self.results(self.trials))
        if state == "failed" and self._limits.strict:
            raise RunFailure(f"Trial {trial.number} failed. See {self.folder.trial(trial.number) / OUTPUT}\n{error}")
        first = self._begun[: self._patience]  # not the first to end, because failures end soonest
        if len(first) == self._patience and set(first) <= set(self._ended):
            self._fail_if_none_worked()


class _RunningTrial:
    """The work item for a claimed trial, which watches whether to prune it."""

    def __init__(self, search: Search, trial: Trial, job: Job) -> None:
        self._search, self._trial, self._claims, self.job = search, trial, search.store.claims, job
        self._pruned, self._looks = False, Throttle(0.03)

    def should_stop(self) -> bool:
        if not self._claims.holds(self._trial.number):
            raise ClaimLost
        self._pruned = self._pruned or (self._looks.is_due() and self._search.lags(self._trial))
        return self._pruned

    def end(self, status: int, stopped: bool) -> None:
        try:
            if self._claims.holds(self._trial.number):
                self._search.conclude(self._trial, status, stopped, self._pruned)
        finally:
            self._claims.release(self._trial.number)
