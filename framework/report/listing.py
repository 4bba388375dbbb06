"""`samerun runs`: which runs to show, in what order, and with which columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from framework.report.failures import Failure, failure_of
from framework.report.formats import show
from framework.report.ranking import in_order, rank
from framework.report.runs import Run, differing_keys
from framework.report.tables import MEAN, as_row, column, family_of, headline_metrics, order, seed_groups, shared_goal
from framework.run_folder.json_files import Row


@dataclass(frozen=True)
class Listing:
    brief: list[Row]  # for a person
    flat: list[Row]  # for a spreadsheet
    whole: list[Row]  # for a program


def list_runs(runs: list[Run], sort: str | None = None, reverse: bool = False) -> Listing:
    runs = ranked(runs, sort, reverse)
    keys, metrics = differing_keys(runs), headline_metrics(runs)
    if sort and sort not in metrics and any(sort in run.metrics for run in runs):
        metrics.append(sort)
    any_deviates = any(run.deviations for run in runs)
    any_fork = any(run.ancestors for run in runs)
    any_mean = any(run.entry and run.entry.mean is not None for run in runs)
    failures = list(map(failure_of, runs))
    brief = [
        {"run": run.name, "status": run.status, "progress": _progress(run, failure)}
        | ({"parent": str(run.ancestors[0]) if run.ancestors else None} if any_fork else {})
        | ({"deviations": run.deviations} if any_deviates else {})
        | ({MEAN: run.entry and run.entry.mean} if any_mean else {})
        | {name: run.metrics.get(name) for name in metrics}
        | {column(key): run.config.get(key) for key in keys}
        for run, failure in zip(runs, failures, strict=True)
    ]
    causes = [{"cause": failure.cause} if failure else {} for failure in failures]
    flat = [as_row(run, keys) | cause for run, cause in zip(runs, causes, strict=True)]
    whole = [
        run.summary | {"path": run.place, "config": run.config} | family_of(run) | cause
        for run, cause in zip(runs, causes, strict=True)
    ]
    return Listing(brief, flat, whole)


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


def list_groups(runs: list[Run], sort: str | None = None, reverse: bool = False) -> Listing:
    follows_searches = sort is None and any(run.entry for run in runs)
    rows = seed_groups(ranked(runs, reverse=reverse) if follows_searches else runs)
    rows = rows if follows_searches else [rows[place] for place in order(rows, runs, sort, reverse)]
    metrics, every_metric = headline_metrics(runs), {name for run in runs for name in run.metrics}
    return Listing([_brief_group(row, metrics, every_metric) for row in rows], rows, rows)


def _brief_group(row: Row, metrics: Sequence[str], every_metric: set[str]) -> Row:
    brief: Row = {name: row[name] for name in ("params_hash", "count", "finished", "deviated") if name in row}
    for name in metrics:
        deviation, count = row.get(f"{name} std"), row.get(f"{name} count", row["count"])
        brief[name] = show(row.get(name)) + (f" ± {deviation:.2g}" if deviation is not None else "")
        brief[name] += f" ({count} of them)" if count != row["count"] else ""
    statistics = {f"{name}{kind}" for name in every_metric for kind in ("", " std", " count")}
    return brief | {name: value for name, value in row.items() if name not in statistics}
