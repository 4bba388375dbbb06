"""Trials that are calls of a Python function. Their configs and outcomes are kept as pickles."""

import functools
import numbers
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from framework.cluster.executors import Job
from framework.cluster.pickled_call import dumps
from framework.config.plain import flatten, to_plain
from framework.distributed.failures import describe
from framework.distributed.launchers import placement
from framework.run_folder.json_files import Row, read_json, write_json
from framework.search.algorithms.planning import Planner, Trial
from framework.search.specs.function_spec import Spec
from framework.search.storage.folder import StudyFolder
from framework.search.storage.trial_store import TrialStore
from framework.search.studies.trials import Search

OUTCOME, _PLAIN_OUTCOME = "outcome.pkl", "outcome.json"


class FunctionSearch(Search):
    """A search whose trials each call a function in a process of their own."""

    def __init__(
        self, folder: StudyFolder, store: TrialStore, planner: Planner, function: Callable[[Row], Any], spec: Spec
    ) -> None:
        super().__init__(folder, store, planner, None)
        self._function, self._spec = function, spec

    def prepare(self, number: int, values: Row) -> Row:
        config = self._spec.complete(values)
        folder = self.folder.path / ".configs"  # not yet its own, which only a recorded trial has
        folder.mkdir(exist_ok=True)
        (folder / f"{number}.pkl").write_bytes(dumps(config))
        return Spec.recorded(config)

    def job(self, trial: Trial) -> Job:
        folder = self.folder.trial(trial.number)
        return Job(functools.partial(_perform, self._function, config_file(self.folder, trial), folder), folder)

    def read(self, trial: Trial) -> tuple[float | None, Row]:
        return None, {"metrics": read_json(self.folder.trial(trial.number) / _PLAIN_OUTCOME)}


def config_file(folder: StudyFolder, trial: Trial) -> Path:
    return folder.path / ".configs" / f"{trial.number}.pkl"


def as_columns(outcome: Any) -> Row:
    return {} if outcome is None else flatten(outcome) if isinstance(outcome, Mapping) else {"outcome": outcome}


def _perform(function: Callable[[Row], Any], config: Path, folder: Path) -> int:
    os.environ["SAMERUN_TRIAL_DIR"] = str(folder)
    try:
        outcome = {
            name: value.item() if getattr(value, "shape", None) == () else value  # a tensor may be on a GPU
            for name, value in as_columns(function(pickle.loads(config.read_bytes()))).items()
        }
        if placement().rank == 0:
            (folder / OUTCOME).write_bytes(dumps(outcome))
            simple = {name: value for name, value in outcome.items() if isinstance(value, numbers.Real | str)}
            write_json(folder / _PLAIN_OUTCOME, to_plain(simple))
    except Exception as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        return 1
    return 0
