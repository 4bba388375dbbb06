"""A study's trials in Optuna's storage, and who is running which.

A trial is added with its values in one transaction. Whoever runs it holds a lock that ends with the process, so a
trial that is running and not locked is one to resume.
"""

import functools
import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from framework.cluster.locks import FileLocks, Lock, Locks
from framework.config.plain import to_yaml
from framework.run_folder.json_files import Row, strict
from framework.search.bayes import quiet_optuna
from framework.search.databases import Database, sqlalchemy
from framework.search.planning import State, Trial

_OPTUNAS: dict[State, str] = {"running": "RUNNING", "finished": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}
_OURS = {theirs: ours for ours, theirs in _OPTUNAS.items()}


class _AdvisoryLocks:
    """PostgreSQL's, which last as long as the connection. A shared folder's locks may not reach other machines."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._held = connection, set[str]()

    def acquire(self, name: str) -> Lock | None:
        if name in self._held or not self._call("pg_try_advisory_lock", name):
            return None
        self._held.add(name)
        return Lock(-1, functools.partial(self._release, name))

    def _release(self, name: str) -> None:
        self._held.remove(name)
        self._call("pg_advisory_unlock", name)

    def _call(self, function: str, name: str) -> bool:
        key = int.from_bytes(hashlib.sha256(f"samerun {name}".encode()).digest()[:8], "big", signed=True)
        return bool(self._connection.scalar(sqlalchemy().text(f"SELECT {function}(:key)"), {"key": key}))


class Ledger:
    def __init__(self, database: Database, name: str, folder: Path, goal: str, undo: ExitStack) -> None:
        database.check()
        self._locks: Locks = FileLocks(folder / ".claims")
        self._prefix = ""
        if database.is_postgresql:
            engine = database.engine()
            undo.callback(engine.dispose)
            self._locks, self._prefix = _AdvisoryLocks(undo.enter_context(engine.connect())), f"{name} "
        with self._holding("tables"), quiet_optuna() as optuna:
            tables = optuna.storages.RDBStorage(database.url, engine_kwargs=dict(database.engine_options))
            undo.callback(tables.engine.dispose)
            undo.callback(tables.remove_session)
            self._study = optuna.create_study(storage=tables, study_name=name, direction=goal, load_if_exists=True)
        self._optuna = optuna
        self._trials: list[Trial] = []
        self._stored: list[Any] = []

    def adopt(self, folder_id: str) -> bool:
        """Whether the study belongs to the folder with this id. A new one does from now on."""
        with self.exclusively():
            if "folder" not in self._study.user_attrs:
                self._study.set_user_attr("folder", folder_id)
            return bool(self._study.user_attrs["folder"] == folder_id)

    def trials(self) -> list[Trial]:
        self._stored = self._study.get_trials(deepcopy=False)
        for stored in self._stored[len(self._trials) :]:
            self._trials.append(Trial(stored.number, yaml.safe_load(stored.user_attrs["values"])))
        for trial, stored in zip(self._trials, self._stored, strict=True):
            if trial.state != (state := _OURS[stored.state.name]):
                facts = stored.user_attrs.get("facts", {})
                self._trials[trial.number] = Trial(trial.number, trial.values, state, facts.get("score"), facts)
        return list(self._trials)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Against every other command of this study."""
        with self._holding(f"{self._prefix}plan"):
            yield

    @contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        while (lock := self._locks.acquire(name)) is None:
            time.sleep(0.01)
        try:
            yield
        finally:
            lock.release()

    def claim(self, number: int) -> Lock | None:
        return self._locks.acquire(f"{self._prefix}trial-{number}")

    def add(self, values: Row) -> None:
        """Call it within `exclusively`."""
        trial = self._optuna.trial
        self._study.add_trial(
            trial.create_trial(state=trial.TrialState.RUNNING, user_attrs={"values": to_yaml(values)})
        )

    def end(self, number: int, state: State, score: float | None, facts: Row) -> None:
        storage, trial_id = self._study._storage, self._stored[number]._trial_id
        storage.set_trial_user_attr(trial_id, "facts", strict(facts | {"score": score}))
        values = None if state == "failed" or score is None else [score]
        storage.set_trial_state_values(trial_id, self._optuna.trial.TrialState[_OPTUNAS[state]], values)
