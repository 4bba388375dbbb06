"""The rows of a table over seeds and folds: which runs each has, what it is called, and what it lacks."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any

from framework.config.identity import canonical
from framework.errors import UsageError, abridge, suggest
from framework.report.estimates import Scores
from framework.report.formats import exactly
from framework.report.methods import CODE, DATA, TRAINER, Methods, places_of_data
from framework.report.runs import FOLD, Run
from framework.report.tables import is_finite
from framework.run_folder.json_files import Row

NAME, FORKED_AT = "config", "forked_at"
_OWN_MODULE = re.compile(r"\b(samerun_config(_base)*|__main__)\.")
_FACTS: dict[str, Callable[[Run], Any]] = {
    NAME: lambda run: run.config_name,
    "group": lambda run: (run.record.get("config") or [None, None])[1],
    TRAINER: lambda run: run.summary.get("trainer"),
    FORKED_AT: lambda run: run.forked_at or None,
    "seed": lambda run: run.seed,
    "fold": lambda run: run.fold,
    FOLD: lambda run: run.fold,
}


@dataclass
class Group:
    """The runs of one method."""

    runs: list[Run]
    labels: Row  # what tells it from the other groups
    needs_all_folds: bool = True
    note: str | None = None  # why it is apart from a group with the same config

    @property
    def name(self) -> str:
        labels = {key: label_text(value) for key, value in self.labels.items() if value is not None}
        return (
            ", ".join(text if key in (NAME, TRAINER) else f"{key}={text}" for key, text in labels.items()) or "default"
        )

    @cached_property
    def counted(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @cached_property
    def cells(self) -> dict[tuple[Any, int | None], list[Run]]:
        """The finished runs, by seed and fold."""
        cells = defaultdict(list)
        for run in self.counted:
            cells[run.seed, run.fold].append(run)
        return dict(cells)

    @property
    def folds(self) -> int | None:
        return next((run.summary["folds"] for run in self.runs if run.summary.get("folds")), None)

    def has_folds_of(self, other: "Group") -> bool:
        """Whether a fold's number means the same samples in both."""
        cuts = {(run.summary.get("data_digests") or {}).get("folds") for run in (*self.counted, *other.counted)}
        return self.folds == other.folds and len(cuts - {None}) < 2

    def scores(self, metric: str) -> Scores:
        """Runs with the same seed and fold give one score, their mean."""
        values = {
            cell: [value for run in runs if is_finite(value := run.metrics.get(metric))]
            for cell, runs in self.cells.items()
        }
        return {cell: fmean(found) for cell, found in values.items() if found}

    @cached_property
    def gaps(self) -> list[str]:
        """What its means lack. A run that did not finish is no gap if another with its seed and fold did."""
        seeds = {seed for seed, _ in self.cells}
        lost = [run for run in self.runs if run.status != "finished" and (run.seed, run.fold) not in self.cells]
        gaps = [f"{count} {status} run(s)" for status, count in Counter(run.status for run in lost).items()]
        if self.folds and self.needs_all_folds:
            tried = {(run.seed, run.fold) for run in self.runs}
            for seed in sorted(seeds):
                if folds := [fold for fold in range(self.folds) if (seed, fold) not in tried]:
                    gaps.append(f"fold {abridge(folds, 4)} of seed {seed}")
        return gaps


def label_text(value: Any) -> str:
    return _OWN_MODULE.sub("", exactly(value))


def group_runs(runs: Sequence[Run], by: Sequence[str] = (), pool: Sequence[str] = ()) -> list[Group]:
    """A group for each method, or for each value of the keys `by`. Runs may differ in the keys of `pool`.

    A reproduction is no further seed. Nor is a fork, which has had another config up to its iteration.
    """
    names = {run.name for run in runs}
    runs = [run for run in runs if run.config and run.original not in names]
    _check_keys("--group-by", by, runs, list(_FACTS))
    _check_keys("--pool", pool, runs, [CODE, TRAINER, DATA])
    methods = Methods(pool)
    if not by:
        return _named(methods.split(runs), methods)
    by_values = defaultdict[str, list[Run]](list)
    for run in runs:
        by_values[json.dumps([canonical(_value(run, key)) for key in by], sort_keys=True)].append(run)
    is_one_fold = not {"fold", FOLD}.isdisjoint(by)
    groups = [Group(same, {key: _value(same[0], key) for key in by}, not is_one_fold) for same in by_values.values()]
    for group in groups:
        if len(mixed := methods.split(group.runs)) > 1:
            raise UsageError(_why_not_pooled(group, [method[0] for method in mixed], methods))
    return groups


def _check_keys(flag: str, keys: Sequence[str], runs: Sequence[Run], others: list[str]) -> None:
    known = {*others, *(key for run in runs for key in run.config)} if keys else set()
    for key in keys:
        if runs and not any(name == key or name.startswith(f"{key}.") for name in known):
            raise UsageError(f"{flag}: no run has {key!r}. {suggest(key, known)}")


def _value(run: Run, key: str) -> Any:
    """Of a key, of a fact, or of all the keys in a section."""
    if key in run.config or key in run.changed_keys:
        return run.shown(key)
    if key in _FACTS:
        return _FACTS[key](run)
    section = {name.removeprefix(f"{key}."): run.shown(name) for name in run.config if name.startswith(f"{key}.")}
    return section or None


def _keys_that_differ(runs: Sequence[Run], methods: Methods) -> list[str]:
    settings = [
        methods.settings(run) | {key: run.shown(key) for key in methods.changed_keys(run)} | {FORKED_AT: run.forked_at}
        for run in runs
    ]
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]


def _origins_that_differ(runs: Sequence[Run], methods: Methods) -> list[str]:
    """The trainer, and the places of data that is not the same."""
    found = _differences(runs, methods)
    keys = [*([TRAINER] if TRAINER in found else []), *(places_of_data(runs) if DATA in found else [])]
    return _with_other_values(keys, runs)


def _with_other_values(keys: Sequence[str], runs: Sequence[Run]) -> list[str]:
    return [key for key in keys if any(_value(run, key) != _value(runs[0], key) for run in runs)]


def _why_not_pooled(group: Group, runs: Sequence[Run], methods: Methods) -> str:
    """`runs` has one of each method."""
    if keys := _keys_that_differ(runs, methods) or _origins_that_differ(runs, methods):
        what, fix = abridge(keys, 8), "Add " + " ".join(f"--group-by {key}" for key in keys[:8])
    else:
        keys = list(_differences(runs, methods)) or [CODE]
        what, fix = "their data" if keys[0] == DATA else f"their {keys[0]}", "Use --group"
    return (
        f"The row {group.name!r} would mix runs that differ in {what}, and so are not seeds of one method. {fix}, "
        f"or choose some with --filter. If that changes no result, give --pool {keys[0]}."
    )


def _named(split: list[list[Run]], methods: Methods) -> list[Group]:
    """Each step adds columns only if some rows would otherwise look alike."""
    groups = [Group(runs, {}) for runs in split]
    names = [abridge(sorted({name for run in runs if (name := run.config_name)}), 2) or None for runs in split]
    if len(set(names)) > 1 or (len(groups) == 1 and names[0]):
        for group, name in zip(groups, names, strict=True):
            group.labels[NAME] = name
    elif len(groups) == 1:
        groups[0].labels[TRAINER] = _value(split[0][0], TRAINER)
    _add_labels(groups, lambda runs: _with_other_values(["group"], runs))
    _add_labels(groups, lambda runs: _keys_that_differ(runs, methods))
    _add_labels(groups, lambda runs: _origins_that_differ(runs, methods))
    for alike in _look_alike(groups):
        found = _differences([group.runs[0] for group in alike], methods)
        key, what = (CODE, "code") if CODE in found or not found else (DATA, "data")
        files = f" in {abridge(found[CODE], 3)}" if found.get(CODE) else ""
        examples = abridge((group.runs[0].name for group in alike), 4)
        alike[0].note = (
            f"The runs {examples} have the same config and other {what}{files}, so they are in different rows. "
            f"If that changes no result, give --pool {key}."
        )
        for number, group in enumerate(sorted(alike, key=lambda group: min(run.name for run in group.runs)), 1):
            group.labels[what] = f"version {number}"
    return groups


def _differences(runs: Sequence[Run], methods: Methods) -> dict[str, list[str]]:
    return {key: files for pair in combinations(runs, 2) for key, files in methods.differences(*pair).items()}


def _look_alike(groups: list[Group]) -> list[list[Group]]:
    by_labels = defaultdict(list)
    for group in groups:
        by_labels[repr(group.labels)].append(group)
    return [alike for alike in by_labels.values() if len(alike) > 1]


def _add_labels(groups: list[Group], keys_for: Callable[[list[Run]], list[str]]) -> None:
    keys = [key for alike in _look_alike(groups) for key in keys_for([group.runs[0] for group in alike])]
    for group in groups:
        group.labels |= {key: _value(group.runs[0], key) for key in dict.fromkeys(keys)}
