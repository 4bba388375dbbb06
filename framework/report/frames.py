"""Runs as pandas tables."""

from pathlib import Path
from typing import TYPE_CHECKING

from framework.errors import UsageError, import_extra
from framework.report.runs import At, find_runs
from framework.report.tables import as_row
from framework.run_folder.curves import BestSoFar, read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json

if TYPE_CHECKING:
    from pandas import DataFrame


def read_curves(run: str | Path) -> "DataFrame":
    """A run's metrics.jsonl, with one row for each `iter`. Values that an iteration lacks are NaN."""
    folder = RunFolder(Path(run))
    if not folder.metrics.exists():
        raise UsageError(f"{run} has no metrics.jsonl. Name one run's folder; read_runs takes a folder of many.")
    summary, rows = read_json(folder.summary), dict[int, Row]()
    for row in map(BestSoFar(summary.get("monitor"), summary.get("mode")), read_rows(folder.metrics)):
        rows.setdefault(row["iter"], {}).update({name: value for name, value in row.items() if value is not None})
    return as_frame(list(rows.values()))


def read_runs(*folders: str | Path, at: At | None = None) -> "DataFrame":
    """A row for each run below the folders: its status, its metrics, and its config's dotted keys.

    The metrics are `at` the "best" evaluation or the "last". The default is the best, or the last if there are folds.
    """
    if at not in (None, "best", "last"):
        raise UsageError(f'read_runs got at={at!r}. Give "best" or "last".')
    return as_frame([as_row(run) for run in find_runs(folders or ["."], at=at)])


def as_frame(rows: list[Row]) -> "DataFrame":
    return import_extra("pandas", "pandas", "Making a table").DataFrame(rows)
