"""A study's trials in Optuna's storage.

A trial is added with its values in one transaction. Whoever runs it has a claim that ends with the process, so a
trial that is running and not claimed is one to resume.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml

from framework.config.plain import to_yaml
from framework.run_folder.json_files import Row, strict
from framework.search.algorithms.bayes import quiet_optuna
from framework.search.algorithms.planning import State, Trial
from framework.search.storage.claims import Claims, FileClaims, PostgresqlClaims
from framework.search.storage.databases import Database, sqlalchemy

_OPTUNAS: dict[State, str] = {"running": "RUNNING", "finished": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}
_OURS = {theirs: ours for ours, theirs in _OPTUNAS.items()}


class _NumberTaken(Exception):
    """Another command has added a trial with this number first."""


class TrialStore:
    """Adds, lists and ends the trials of one study in its database."""

    def __init__(self, database: Database, name: str, folder: Path, goal: str, undo: ExitStack) -> None:
        database.check()
        self.claims: Claims = FileClaims(folder / ".claims")
        self._prefix = ""
        if database.is_postgresql:
            self._prefix = f"{name} "
            self.claims = PostgresqlClaims(database, self._prefix, folder / ".claims", self)
        undo.callback(self.claims.close)
        with self.claims.holding("tables"):
            self.claims.retrying(functools.partial(self._open, database, name, goal, undo))
        self._trials: list[Trial] = []
        self._stored: list[Any] = []

    def _open(self, database: Database, name: str, goal: str, undo: ExitStack) -> None:
        with quiet_optuna() as optuna:
            tables = optuna.storages.RDBStorage(database.url, engine_kwargs=dict(database.engine_options))
            undo.callback(tables.engine.dispose)
            undo.callback(tables.remove_session)
            self._study = optuna.create_study(storage=tables, study_name=name, direction=goal, load_if_exists=True)
        self._optuna, self._tables = optuna, tables

    def adopt(self, folder_id: str) -> bool:
        """Whether the study belongs to the folder with this id. A new one does from now on."""

        def owner() -> str:
            if "folder" not in self._study.user_attrs:
                self._study.set_user_attr("folder", folder_id)
            return str(self._study.user_attrs["folder"])

        with self.exclusively():
            return self.claims.retrying(owner) == folder_id

    def trials(self) -> list[Trial]:
        with quiet_optuna():  # it would blame a dropped connection on SQLite's limits
            self._stored = self.claims.retrying(lambda: self._study.get_trials(deepcopy=False))
        for stored in self._stored[len(self._trials) :]:
            self._trials.append(Trial(stored.number, yaml.safe_load(stored.user_attrs["values"])))
        for trial, stored in zip(self._trials, self._stored, strict=True):
            if trial.state != (state := _OURS[stored.state.name]):
                facts = stored.user_attrs.get("facts", {})
                self._trials[trial.number] = Trial(trial.number, trial.values, state, facts.get("score"), facts)
        return list(self._trials)

    def exclusively(self) -> AbstractContextManager[None]:
        """Against every other command of this study."""
        return self.claims.holding(f"{self._prefix}plan")

    def add(self, number: int, values: Callable[[], Row]) -> None:
        """Call it within `exclusively`. It adds nothing if there is a trial of this number already.

        That happens after a dropped connection: another command has planned meanwhile, or our own first try got in.
        """
        if len(self.trials()) != number:
            return
        kinds, sql, session = self._optuna.trial, sqlalchemy(), self._tables.scoped_session()
        trial = kinds.create_trial(state=kinds.TrialState.RUNNING, user_attrs={"values": to_yaml(values())})

        def check(_: object) -> None:  # inside Optuna's transaction, which has locked the study's row
            count = sql.text("SELECT count(*) FROM trials WHERE study_id = :study")
            if session.scalar(count, {"study": self._study._study_id}) > number + 1:
                raise _NumberTaken

        sql.event.listen(session, "before_commit", check)
        try:
            with suppress(_NumberTaken):
                self.claims.retrying(lambda: self._study.add_trial(trial))
        finally:
            sql.event.remove(session, "before_commit", check)

    def end(self, number: int, state: State, score: float | None, facts: Row) -> None:
        storage, trial_id = self._study._storage, self._stored[number]._trial_id
        values = None if state == "failed" or score is None else [score]

        def write() -> None:
            with suppress(self._optuna.exceptions.UpdateFinishedTrialError):  # by a try whose answer was lost
                storage.set_trial_user_attr(trial_id, "facts", strict(facts | {"score": score}))
                storage.set_trial_state_values(trial_id, self._optuna.trial.TrialState[_OPTUNAS[state]], values)

        self.claims.retrying(write)

    def read_claim(self, number: int) -> Row | None:
        claim: Row | None = self._tables.get_trial_system_attrs(self._stored[number]._trial_id).get("samerun:claim")
        return claim

    def write_claim(self, number: int, claim: Row | None) -> None:
        with suppress(self._optuna.exceptions.UpdateFinishedTrialError):  # nobody claims that one again
            self._tables.set_trial_system_attr(self._stored[number]._trial_id, "samerun:claim", claim)
