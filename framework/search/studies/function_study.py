"""`Study`: trials of any Python function."""

import pickle
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from framework.cluster.executors import Hardware
from framework.cluster.interface import Cluster
from framework.cluster.leases import GpuOptions
from framework.cluster.pickled_call import dumps
from framework.cluster.ray import RaySettings
from framework.cluster.slurm import SlurmSettings
from framework.errors import UsageError, suggest
from framework.logs.capture import announcing
from framework.report.frames import as_frame
from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Planner, Retrying, Trial
from framework.search.results.table import Results
from framework.search.specs.function_spec import Spec
from framework.search.specs.study_file import dotted
from framework.search.storage.folder import StudyFolder
from framework.search.studies.function_trials import OUTCOME, FunctionSearch, config_file
from framework.search.studies.trials import Limits, began_badly

if TYPE_CHECKING:
    from pandas import DataFrame


class Study:
    """Calls `perform_trial(config)` for configs from `config_spec`, each in its own process, and keeps the results.

    In the spec a list is an axis of the grid, a callable is called for each trial's value, and the rest is constant.
    The function returns a number or a dict. The study lives in `folder/name`, and these two alone reopen it to read.
    """

    def __init__(
        self,
        perform_trial: Callable[[dict[str, Any]], Any] | None = None,
        config_spec: Mapping[str, Any] | None = None,
        *,
        name: str = "study",
        folder: str | Path = "studies",
        shuffle: bool = False,
        storage: str | None = None,
        gpus: str | None = None,
        trials_per_gpu: int = 1,
        executor: Literal["local", "slurm", "ray", "auto"] | None = None,
        slurm: Mapping[str, Any] | None = None,
        ray: Mapping[str, Any] | None = None,
    ) -> None:
        if not name or name.startswith(".") or "/" in name:
            raise UsageError(f"A study's name is its folder's, and cannot be {name!r}. Give the rest as folder.")
        self._executor = executor or ("ray" if ray is not None else "slurm" if slurm is not None else "local")
        self._cluster = _cluster_for(self._executor, slurm, ray)
        self.name, self._folder = name, StudyFolder(Path(folder, name))
        self.perform_trial, self.config_spec = perform_trial, config_spec
        self._shuffle, self._storage = shuffle, storage
        self._gpus = GpuOptions(gpus, trials_per_gpu=trials_per_gpu)
        if perform_trial is None and not self._folder.record.exists():
            raise UsageError(f"There is no study in {self.path}. Check name and folder, or give a function and a spec.")

    @property
    def path(self) -> Path:
        """The study's folder."""
        return self._folder.path

    def run(
        self, num_trials: int = -1, max_workers: int | None = None, *, strict: bool = False, retry_failed: bool = False
    ) -> None:
        """Run this many more trials. With `-k`, continue until the grid has had `k` passes in all.

        Trials that were interrupted are run first. `strict` stops at the first failure, and `retry_failed` runs the
        failed trials once more.
        """
        if not callable(self.perform_trial) or self.config_spec is None:
            raise UsageError("To run trials, give the study its perform_trial function and its config_spec.")
        if type(num_trials) is not int:
            raise UsageError(f"num_trials should be a count, or -k for k passes over the grid, not {num_trials!r}.")
        spec = Spec(self.config_spec)
        dumps(self.perform_trial)  # one that cannot be sent is refused before anything is written
        executor = Hardware(self._executor, max_workers, self._gpus, self._cluster).build(None, None)
        planner: Planner = spec.planner(-num_trials if num_trials < 0 else None, self._shuffle)
        with announcing(), ExitStack() as undo:
            store = self._folder.open_store(self._storage, self.name, "minimize", undo)
            if retry_failed or began_badly(store.trials()):
                planner = Retrying(planner)
            search = FunctionSearch(self._folder, store, planner, self.perform_trial, spec)
            search.run(executor, Limits(None if num_trials < 0 else num_trials, strict))

    @property
    def configs(self) -> "DataFrame":
        """A row for each trial, and a column for each dotted key."""
        return self._configs(self._trials())

    @property
    def outcomes(self) -> "DataFrame":
        """What each trial returned. A number is in the column "outcome"."""
        return self._outcomes(self._trials())

    def covariates(self) -> "DataFrame":
        """The columns of `configs` that vary."""
        return self._covariates(self._trials())

    def results_df(self) -> "DataFrame":
        """Each trial's state, covariates, outcome and error."""
        trials = self._trials()
        table = _by_trial([{"state": trial.state} for trial in trials])
        for kind, part in (("config", self._covariates(trials)), ("outcome", self._outcomes(trials))):
            table = table.join(part.rename(columns={name: f"{kind}.{name}" for name in (*table, "error")}))
        return table.assign(error=[trial.facts.get("error") for trial in trials])

    def _trials(self) -> list[Trial]:
        if not self._folder.record.exists():
            return []
        with ExitStack() as undo:
            return self._folder.open_store(self._storage, self.name, "minimize", undo).trials()

    def _configs(self, trials: list[Trial]) -> "DataFrame":
        return _by_trial([dict(dotted(_load(config_file(self._folder, trial)) or trial.values)) for trial in trials])

    def _covariates(self, trials: list[Trial]) -> "DataFrame":
        configs, varying = self._configs(trials), Results(trials, None).keys
        return configs[[key for key in configs if any(f"{name}.".startswith(f"{key}.") for name in varying)]]

    def _outcomes(self, trials: list[Trial]) -> "DataFrame":
        files = [self._folder.trial(trial.number) / OUTCOME if trial.state == "finished" else None for trial in trials]
        return _by_trial([_load(file) or t.facts.get("metrics", {}) for t, file in zip(trials, files, strict=True)])


def _load(file: Path | None) -> Row | None:
    """None if it is gone, or needs a module that is. The store still has it as plain data."""
    try:
        return pickle.loads(file.read_bytes()) if file else None
    except (FileNotFoundError, ImportError, AttributeError):
        return None


def _by_trial(rows: list[Row]) -> "DataFrame":
    return as_frame(rows).reindex(range(len(rows))).rename_axis("trial")


def _cluster_for(executor: str, slurm: Mapping[str, Any] | None, ray: Mapping[str, Any] | None) -> Cluster:
    if (slurm if executor == "ray" else ray) is not None:
        raise UsageError(
            f"{'slurm' if executor == 'ray' else 'ray'} does not go with the executor {executor!r}. Leave it out."
        )
    name, kind, settings = ("ray", RaySettings, ray) if executor == "ray" else ("slurm", SlurmSettings, slurm)
    known = [field.name for field in fields(kind)]
    for key in set(settings or ()).difference(known):
        others = " sbatch takes a dict of any others." if name == "slurm" else ""
        raise UsageError(f"{name} has no setting {key!r}. {suggest(key, known)}{others}")
    return kind(**settings or {})
