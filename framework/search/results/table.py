"""A study's trials as a table, and the best of them."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from framework.config.secrets import masked
from framework.errors import abridge
from framework.report.formats import as_csv, columns_of, show
from framework.report.ranking import Standing, rank
from framework.run_folder.json_files import Row, replace_text
from framework.search.algorithms.planning import Trial, identity, without_seed
from framework.search.specs.study_file import Metric
from framework.search.storage.folder import StudyFolder
from framework.source.imported import edited

_FACTS = ("trial", "state", "params_hash", "parameter_count", "iter", "error")
_RECORDED = ("error", "deviations", "setting")


@dataclass(frozen=True)
class Best:
    """A study's winning trial, with the score of its point."""

    trial: Trial  # with folds no one trial wins, and this is the setting's first
    score: float  # the mean of its point's seeds and folds
    numbers: list[int]  # of all those trials

    @property
    def seeds(self) -> int:
        return len(self.numbers)


def _setting_of(trial: Trial) -> Hashable:
    """A record numbers its settings, because two that differ in a secret look alike there."""
    number = trial.facts.get("setting")
    return identity(without_seed(trial.values)) if number is None else number


class Results:
    """A study's trials, ranked by its metric."""

    def __init__(
        self,
        trials: Sequence[Trial],
        metric: Metric | None,
        varied: Sequence[str] = (),
        repeats: bool = False,
        folds: int = 0,
    ) -> None:
        """`varied` are keys to show even while all trials agree on them."""
        self.trials, self.metric, self._varied, self.folds = trials, metric, varied, folds
        self.repeats = repeats or folds > 0

    @classmethod
    def from_record(cls, record: Row) -> "Results":
        """From what `write` left in study.json, which has only the values that vary."""
        trials = [
            Trial(row["trial"], row["values"], row["state"], row["score"], {k: row.get(k) for k in _RECORDED})
            for row in record.get("trials", ())
        ]
        repeats = record.get("repeats", ", the mean of " in (record.get("best") or ""))  # older records do not say
        metric = Metric(**record["metric"]) if record.get("metric") else None
        return cls(trials, metric, repeats=repeats, folds=record.get("folds", 0))

    @cached_property
    def keys(self) -> list[str]:
        """The parameters that vary."""
        first = self.trials[0].values if self.trials else {}
        return [
            key
            for key in columns_of([trial.values for trial in self.trials])
            if key in self._varied or any(trial.values.get(key, ...) != first.get(key, ...) for trial in self.trials)
        ]

    @cached_property
    def standings(self) -> list[Standing[Trial]]:
        """Only finished trials can win. With repeats, those that differ only in their seed or fold stand together.

        A fold counts only once all the folds of its setting and seed have a score.
        """

        def of_all_folds(trial: Trial) -> Hashable:
            return (_setting_of(trial), repr(trial.values.get("seed"))) if self.folds else trial.number

        scored = Counter(of_all_folds(t) for t in self.trials if t.state == "finished" and t.score is not None)
        return rank(
            self.trials,
            lambda trial: trial.score,
            maximize=self.metric is not None and self.metric.maximize,
            is_final=lambda trial: trial.state == "finished" and scored[of_all_folds(trial)] >= self.folds,
            settings_of=_setting_of if self.repeats else None,
        )

    @cached_property
    def best(self) -> Best | None:
        for first in self.standings[:1] if self.metric else ():
            if first.can_win and first.score is not None:
                by_number = sorted(first.members, key=lambda trial: trial.number)
                return Best((by_number if self.folds else first.members)[0], first.score, [t.number for t in by_number])
        return None

    @cached_property
    def _code_versions(self) -> tuple[dict[int, str], list[str]]:
        """Each trial's versions of the code, numbered in the order of first use, and the files that tell them apart."""
        versions: list[Row] = []
        labels, edits = {}, set[str]()
        for trial in self.trials:
            numbers = []
            for files in trial.facts.get("code", ()):
                number = next((n for n, known in enumerate(versions) if not edited(known, files)), len(versions))
                edits.update(*(edited(known, files) for known in versions[:number]))
                versions[number : number + 1] = [{**files, **(versions[number] if number < len(versions) else {})}]
                numbers.append(str(number + 1))
            labels[trial.number] = "+".join(dict.fromkeys(numbers))
        return labels, sorted(edits)

    @property
    def edits(self) -> list[str]:
        return self._code_versions[1]

    def describe_edits(self) -> str | None:
        if not self.edits:
            return None
        return (
            f"The trials did not all run the same code, because of changes to {abridge(self.edits, 6)}. The column "
            '"code" says which version each ran.'
        )

    def marks(self, trial: Trial) -> Row:
        """Why its score may not compare with the others'. A column appears once a trial needs it."""
        code = {"code": self._code_versions[0].get(trial.number) or None} if self.edits else {}
        return code | ({"deviations": kinds} if (kinds := trial.facts.get("deviations")) else {})

    def values(self, trial: Trial) -> Row:
        """Those that vary, by their columns."""
        taken = {*_FACTS, *self.marks(trial), *trial.facts.get("metrics", ())}
        shown = {key: masked(trial.values[key], key) for key in self.keys if key in trial.values}
        return {f"config.{key}" if key in taken else key: value for key, value in shown.items()}

    def row(self, trial: Trial) -> Row:
        facts, score = trial.facts, {self.metric.name: trial.score} if self.metric else {}
        return {
            "trial": trial.number,
            "state": trial.state,
            "params_hash": facts.get("params_hash"),
            **self.values(trial),
            **score,
            **{f"outcome.{k}" if k in _FACTS else k: value for k, value in facts.get("metrics", {}).items()},
            **self.marks(trial),
            **{name: facts.get(name) for name in _FACTS[3:]},
        }

    def tally(self) -> str:
        counts = Counter(trial.state for trial in self.trials)
        return ", ".join(f"{count} {state}" for state, count in sorted(counts.items())) or "no trials"

    def describe_score(self) -> str:
        """The winner's."""
        assert self.best is not None and self.metric is not None
        score, count = f"{self.metric.name} {self.best.score:.5g}", len(self.best.numbers)
        if not self.folds:
            return f"{score}, the mean of {count} seeds" if self.repeats else score
        seeds = f" and {count // self.folds} seeds" if count > self.folds else ""
        return f"{score}, the mean of {self.folds} folds{seeds} at their last evaluation"

    def name_of_best(self) -> str:
        assert self.best is not None
        numbers = self.best.numbers
        if not self.folds:
            return f"trial {self.best.trial.number}"
        is_stretch = numbers[-1] - numbers[0] + 1 == len(numbers)
        return f"trials {numbers[0]} to {numbers[-1]}" if is_stretch else f"trials {abridge(numbers, 16)}"

    def describe_best(self) -> str | None:
        if self.best is None:
            return None
        values = self.values(self.best.trial)
        values = without_seed(values) if self.folds else values
        where = "".join(f", {key}={show(value)}" for key, value in (values | self.marks(self.best.trial)).items())
        return f"{self.describe_score()} ({self.name_of_best()}{where})"

    def write(self, folder: StudyFolder) -> None:
        """results.csv, and the same in study.json for a report."""
        rows = list(map(self.row, self.trials))
        first = [*_FACTS[:3], *columns_of(list(map(self.values, self.trials)))]
        names = [*dict.fromkeys([*first, *(name for name in columns_of(rows) if name not in _FACTS)]), *_FACTS[3:]]
        replace_text(folder.results, as_csv(rows, names), durable=False)
        numbers = {setting: n for n, setting in enumerate(dict.fromkeys(map(_setting_of, self.trials)))}
        trials = [
            {"trial": trial.number, "state": trial.state, "values": self.values(trial), "score": trial.score}
            | self.marks(trial)
            | ({"setting": numbers[_setting_of(trial)]} if self.repeats else {})
            | ({"error": masked(error)} if (error := trial.facts.get("error")) else {})
            for trial in self.trials
        ]
        words = {"best": self.describe_best(), "tally": self.tally(), "edits": self.describe_edits()}
        folder.update(**words, repeats=self.repeats, folds=self.folds, trials=trials)
