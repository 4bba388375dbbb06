"""`samerun runs`: which runs to show, in what order, and with which columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from framework.report.failures import Failure, failure_of
from framework.report.ranking import in_order, rank
from framework.report.runs import Run, differing_keys
from framework.report.tables import MEAN, as_row, choose_metrics, column, family_of, header_of, order, shared_goal
from framework.run_folder.json_files import Row


@dataclass(frozen=True)
class Listing:
    brief: list[Row]  # for a person
    flat: list[Row]  # for a spreadsheet
    whole: list[Row]  # for a program


def list_runs(
    runs: list[Run],
    sort: str | None = None,
    reverse: bool = False,
    metrics: Sequence[str] = (),
    digits: int | None = None,
) -> Listing:
    runs = ranked(runs, sort, reverse)
    keys = differing_keys(runs)
    headers = {name: header_of(name, runs) for name in choose_metrics(runs, metrics, sort)}
    any_deviates = any(run.deviations for run in runs)
    any_fork = any(run.ancestors for run in runs)
    any_mean = any(run.entry and run.entry.mean is not None for run in runs)
    of_setting = "mean of folds" if any(run.fold is not None for run in runs) else MEAN
    failures = list(map(failure_of, runs))
    brief = [
        {"run": run.name, "status": run.status, "progress": _progress(run, failure)}
        | ({"parent": str(run.ancestors[0]) if run.ancestors else None} if any_fork else {})
        | ({"deviations": run.deviations} if any_deviates else {})
        | ({of_setting: run.entry and run.entry.mean} if any_mean else {})
        | {header: _rounded(run.metrics.get(name), digits) for name, header in headers.items()}
        | {column(key): run.shown(key) for key in keys}
        for run, failure in zip(runs, failures, strict=True)
    ]
    causes = [{"cause": failure.cause} if failure else {} for failure in failures]
    flat = [as_row(run, keys) | cause for run, cause in zip(runs, causes, strict=True)]
    whole = [
        run.summary
        | {"path": run.place, "config": run.config}
        | family_of(run)
        | cause
        | ({"changes": [change._asdict() for change in run.changes]} if run.changes else {})
        for run, cause in zip(runs, causes, strict=True)
    ]
    return Listing(brief, flat, whole)


def _rounded(value: float | None, digits: int | None) -> float | str | None:
    return value if value is None or digits is None else f"{value:.{digits}f}"


def _progress(run: Run, failure: Failure | None) -> str:
    """A run that diverged before it logged anything has got further than its summary says."""
    done = max(failure.iteration - 1, run.summary.get("iter", 0)) if failure and failure.iteration else None
    return run.progress if done is None else replace(run, summary=run.summary | {"iter": done}).progress


def ranked(runs: list[Run], sort: str | None = None, reverse: bool = False) -> list[Run]:
    """By default each search's runs stand together, in its own order, and the single runs come last."""
    places = {run.name: (run.entry.search, run.entry.place) for run in runs if run.entry}
    of_searches = sorted((run for run in runs if run.entry), key=lambda run: places[run.name])
    single = [run for run in runs if run.entry is None]
    if goal := shared_goal(single):
        single = in_order(rank(single, lambda run: run.metrics.get(goal.metric), goal.maximize))
    if sort is None and (of_searches or not reverse):
        return (of_searches + single)[:: -1 if reverse else 1]
    rows = [as_row(run) | {"run": run.name, "progress": run.summary.get("iter")} for run in runs]
    return [runs[place] for place in order(rows, runs, sort, reverse)]
