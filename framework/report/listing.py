"""`samerun runs`: which runs to show, in what order, and with which columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.report.formats import show
from framework.report.runs import Run, differing_keys
from framework.report.tables import as_row, column, headline_metrics, order, seed_groups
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
    brief = [
        {"run": run.name, "status": run.status, "progress": run.progress}
        | ({"deviations": run.deviations} if any_deviates else {})
        | {name: run.metrics.get(name) for name in metrics}
        | {column(key): run.config.get(key) for key in keys}
        for run in runs
    ]
    whole = [run.summary | {"path": run.place, "config": run.config} for run in runs]
    return Listing(brief, [as_row(run, keys) for run in runs], whole)


def ranked(runs: list[Run], sort: str | None = None, reverse: bool = False) -> list[Run]:
    rows = [as_row(run) | {"run": run.name, "progress": run.summary.get("iter")} for run in runs]
    return [runs[place] for place in order(rows, runs, sort, reverse)]


def list_groups(runs: list[Run], sort: str | None = None, reverse: bool = False) -> Listing:
    rows = seed_groups(runs)
    rows = [rows[place] for place in order(rows, runs, sort, reverse)]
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
