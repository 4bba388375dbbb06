"""`samerun study --predict`: each sample's prediction by the run that held it out, in one file."""

import functools
import heapq
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framework.atomic_files import replacing
from framework.cluster.executors import OUTPUT, Executor, Job
from framework.config.identity import FOLD
from framework.errors import RunFailure, UsageError, abridge
from framework.launching.request import LaunchRequest
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Trial
from framework.search.dispatch import dispatch, failure_reason, train
from framework.search.results.table import Results
from framework.search.storage.folder import StudyFolder


def trials_to_predict(results: Results, number: int | None) -> list[Trial]:
    """All folds and seeds of that trial's setting, or else of the winner's."""
    whole = [sorted(one.members, key=lambda trial: trial.number) for one in results.standings if one.can_win]
    for members in whole:
        if number is None or number in (trial.number for trial in members):
            return members
    if not whole:
        raise UsageError("No setting has finished all its folds yet. Run the study first, without --predict.")
    others = abridge((members[0].number for members in whole), 8)
    raise UsageError(f"Trial {number} is of no setting that has finished all its folds. These are: {others}.")


@dataclass
class _Prediction:
    trial: Trial
    job: Job

    def should_stop(self) -> bool:
        return False

    def end(self, status: int, stopped: bool) -> None:
        if status and not stopped:
            reason = failure_reason(self.job.folder, status)
            raise RunFailure(f"Trial {self.trial.number} could not predict. See {self.job.folder / OUTPUT}\n{reason}")


class _Predictions:
    """The source of work for `dispatch`."""

    def __init__(self, predictions: Sequence[_Prediction]) -> None:
        self._waiting = list(predictions)

    def has_work(self) -> bool:
        return bool(self._waiting)

    def claim(self) -> _Prediction:
        return self._waiting.pop(0)

    def is_done(self) -> bool:
        return True

    def refresh(self) -> None:
        pass


def predict_out_of_fold(
    folder: StudyFolder, trials: Sequence[Trial], requests: Sequence[LaunchRequest], executor: Executor
) -> Path:
    """With each trial's last checkpoint, because its best one was chosen on these very samples."""
    predictions, checkpoints = [], []
    for trial, request in zip(trials, requests, strict=True):
        overrides = [*request.overrides, "data.predict=None"]
        request = replace(request, trainer_mode="predict", checkpoint="last", overrides=overrides)
        checkpoints.append(request.eval_checkpoints()[0].parent.name)
        predictions.append(_Prediction(trial, Job(functools.partial(train, request), folder.trial(trial.number))))
    dispatch(_Predictions(predictions), executor)
    file = folder.out_of_fold(trials[0].number)
    file.parent.mkdir(exist_ok=True)
    by_fold = [
        _rows(RunFolder(folder.trial(trial.number)).predict / checkpoint, trial, file.parent)
        for trial, checkpoint in zip(trials, checkpoints, strict=True)
    ]
    with replacing(file) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for row in heapq.merge(*by_fold, key=lambda row: row["index"]):
            stream.write(json.dumps(row, ensure_ascii=False) + "\n")
    return file


def _rows(predicted: Path, trial: Trial, home: Path) -> Iterator[Row]:
    own = {"fold": trial.values[FOLD]} | {key: trial.values[key] for key in ("seed",) if key in trial.values}
    with (predicted / "val.jsonl").open(encoding="utf-8", newline="\n") as stream:
        for row in map(json.loads, stream):
            for key in own.keys() & row.keys():
                raise UsageError(f"predict_step gives a {key!r}, which --predict writes too. Give it another name.")
            yield {"index": row["index"], **own, **_with_paths_from(home, row, predicted, f"val/{row['index']}.")}


def _with_paths_from(home: Path, value: Any, predicted: Path, stem: str) -> Any:
    """A large entry is in a file of its own, which stays where it is."""
    if isinstance(value, dict):
        return {key: _with_paths_from(home, item, predicted, stem) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_paths_from(home, item, predicted, stem) for item in value]
    is_path = isinstance(value, str) and value.startswith(stem) and os.path.isfile(predicted / value)  # noqa: PTH113
    return os.path.relpath(predicted / value, home) if is_path else value
