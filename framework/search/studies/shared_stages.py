"""Trials that agree in their first stages. The first of them trains those, and the others fork from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from framework.config.identity import FOLD
from framework.config.overrides import stage_in_key, with_values
from framework.config.stages import LENGTHS
from framework.errors import UsageError
from framework.run_folder.checkpoints import FILE_NAME
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json
from framework.search.algorithms.planning import Trial, identity
from framework.search.storage.folder import StudyFolder

_ALL = "train.stages"


def stages_of(values: Row, lengths: Sequence[Row]) -> list[Row]:
    """Each stage of a trial as far as the study decides it. `lengths` are those of the config's own stages."""
    own = [(key, value) for key, value in values.items() if key == _ALL or stage_in_key(key)]
    with suppress(UsageError):  # the trial will say what is wrong
        stages = with_values({"train": {"stages": list(lengths) or None}}, own)["train"].get("stages")
        if isinstance(stages, list | tuple) and all(isinstance(stage, Mapping) for stage in stages):
            return list(stages)
    return []


def starts_of(values: Row, lengths: Sequence[Row]) -> list[str]:
    """For each stage, a text that two trials share only if they are the same up to that stage's end."""
    by_stage = [dict[str, Any]() for _ in stages_of(values, lengths)]
    for key, value in values.items() if by_stage else ():
        if key == _ALL:
            for own, stage in zip(by_stage, value, strict=False):
                own[key] = stage
        else:  # a key outside the stages may act from the first step
            by_stage[min((stage_in_key(key) or [0])[0], len(by_stage) - 1)][key] = value
    return list(accumulate(map(identity, by_stage)))


def first_varied_stage(keys: Iterable[str]) -> int:
    """The earliest stage in which these keys can make two trials of one seed differ."""
    return min(((stage_in_key(key) or [0])[0] for key in keys if key not in ("seed", FOLD)), default=0)


def describe_saving(points: Iterable[Row], lengths: Sequence[Row]) -> str | None:
    """A sentence, if these trials share any stage."""
    trained, alone, count, units = dict[str, float](), 0.0, 0, set[str]()
    for values in points:
        count += 1
        for start, stage in zip(starts_of(values, lengths), stages_of(values, lengths), strict=True):
            unit = next((key for key in LENGTHS if isinstance(stage.get(key), int | float)), None)
            trained[start] = stage[unit] if unit else 0
            alone += trained[start]
            units.add(unit or "")
    if (together := sum(trained.values())) == alone:
        return None
    opening = f"Stages that these {count:,} trials share are trained once"
    if len(units) > 1:
        return f"{opening}, so they train only {len(trained):,} stages in all."
    unit = units.pop().replace("iters", "iterations")
    return (
        f"{opening}: {together:,.10g} {unit} in place of {alone:,.10g}, which is the cost of "
        f"{count * together / alone:.3g} runs."
    )


class SharedStages:
    """Decides from the trials' values and folders alone, so that every command of a study decides alike."""

    def __init__(self, folder: StudyFolder, lengths: Sequence[Row], processes: int, first: int) -> None:
        """Trials before `first` ran other code or another config."""
        self._folder, self._lengths, self._processes, self._first = folder, lengths, processes, first
        self._starts: dict[int, list[str]] = {}

    def has_stages(self, trial: Trial) -> bool:
        return bool(self._starts_of(trial))

    def end_of(self, trial: Trial, stage: int) -> float:
        """The iteration at which that stage of the trial has ended. Infinite until it has."""
        with suppress(UsageError, LookupError):
            return int(read_json(self._run(trial).summary)["stages"][stage]["iter"])
        return math.inf

    def origin(self, trial: Trial, trials: Sequence[Trial]) -> Path | None:
        """The furthest checkpoint of another trial that this one can begin from."""
        return self._look(trial, trials)[0]

    def must_wait(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        """Whether an earlier trial is still on its way to a further one."""
        return self._look(trial, trials)[1]

    def _look(self, trial: Trial, trials: Sequence[Trial]) -> tuple[Path | None, bool]:
        if not self.has_stages(trial) or self._run(trial).record.exists():  # which has begun
            return None, False
        origin, reached, coming = None, 0, 0
        for other, shared in self._sharing(trial, trials):
            if shared <= reached:
                break
            ends = self._ends(other)
            for count, checkpoint in enumerate(ends[:shared], start=1):
                if count > reached and checkpoint.exists() and self._is_alike(other):
                    origin, reached = checkpoint, count
            if other.state == "running" and other.number < trial.number and len(ends) < shared:
                coming = max(coming, shared)
        return origin, coming > reached

    def _sharing(self, trial: Trial, trials: Sequence[Trial]) -> list[tuple[Trial, int]]:
        """The others with the number of stages that each shares, from the most."""
        own = set(self._starts_of(trial))
        others = (other for other in trials[self._first :] if other.number != trial.number)
        pairs = [(other, len(own.intersection(self._starts_of(other)))) for other in others]
        return sorted(pairs, key=lambda pair: -pair[1])

    def _starts_of(self, trial: Trial) -> list[str]:
        if trial.number not in self._starts:
            self._starts[trial.number] = starts_of(trial.values, self._lengths)
        return self._starts[trial.number]

    def _run(self, trial: Trial) -> RunFolder:
        return RunFolder(self._folder.trial(trial.number))

    def _ends(self, trial: Trial) -> list[Path]:
        run = self._run(trial)
        with suppress(UsageError):
            return [run.path / end["checkpoint"] / FILE_NAME for end in read_json(run.summary).get("stages", ())]
        return []

    def _is_alike(self, trial: Trial) -> bool:
        """Whether it was trained as a trial of this command would be."""
        run = self._run(trial)
        with suppress(UsageError):
            counts = {launch["processes"] for launch in run.read_record().get("launches", ())}
            return counts == {self._processes} and not read_json(run.summary).get("deviations")
        return False
