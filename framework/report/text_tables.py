"""The texts that runs logged, few and short enough to go into one page."""

import html
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.report.gallery import MOST_FRAMES, MOST_RUNS, Gallery, spread
from framework.report.runs import Run
from framework.run_folder.checkpoints import iteration_in_name
from framework.run_folder.texts import Table, evaluation_text_files, sample_tables, text_files
from framework.tracking.texts import LONGEST_CELL, MOST_ROWS, excerpt

_MOST_NAMES = 16  # of one run's training, and of its evaluations
_MOST_TABLES, _ALL = 400, 2**23  # of the page, and their bytes
_MARKUP = 30  # bytes around a cell
_SHORTEST_CELL = 250


@dataclass(frozen=True)
class ShownTable:
    rows: Table
    note: str


@dataclass(frozen=True)
class _Series:
    """What one run has logged under one name."""

    run: Run
    name: str
    files: Path | dict[int, Path]  # that of training, or one for each evaluation


def text_galleries(runs: Sequence[Run]) -> tuple[list[Gallery[ShownTable]], list[str]]:
    """One for each name of the first runs that have texts, and sentences on what is left out."""
    found = [(run, kinds) for run in runs if any(kinds := (_of_evaluations(run), _of_training(run)))]
    series, notes = list[_Series](), list[str]()
    for run, kinds in found[:MOST_RUNS]:
        series += [one for kind in kinds for one in kind[:_MOST_NAMES]]
        if more := sum(len(kind[_MOST_NAMES:]) for kind in kinds):
            notes.append(f"{run.name} has {more} more name(s) in its predictions/ folder.")
    if more := len(found[MOST_RUNS:]):
        notes.append(f"{more} more run(s) have texts: choose them with samerun report --filter.")
    count = max(len(series), 1)
    most = min(max(_MOST_TABLES // count, 2), MOST_FRAMES)
    galleries = []
    for one in series:
        if gallery := _gallery(one, most, _ALL // count):
            galleries.append(gallery)
        else:
            notes.append(f"{one.name} of {one.run.name} cannot be shown: it is damaged, or of a newer Samerun.")
    return galleries, notes


def _of_training(run: Run) -> list[_Series]:
    return [_Series(run, name, file) for name, file in text_files(run.folder.train_images).items()]


def _of_evaluations(run: Run) -> list[_Series]:
    by_name = defaultdict[str, dict[int, Path]](dict)
    for iteration, step in sorted((iteration_in_name(p) or 0, p) for p in run.folder.train_predictions.glob("epc*")):
        for name, file in evaluation_text_files(step).items():
            by_name[name][iteration] = file
    return [_Series(run, name, by_name[name]) for name in sorted(by_name)]


def _gallery(series: _Series, most: int, room: int) -> Gallery[ShownTable] | None:
    run, tables = series.run, dict[int, Table]()
    kind, best, total = "training", None, None
    if isinstance(series.files, Path):
        with suppress(OSError):  # a run that goes back moves and removes files
            tables, is_all = sample_tables(series.files, most)
            total = len(tables) if is_all else None
    else:
        for file in spread(series.files, most, run.best_iteration).values():
            with suppress(OSError):
                tables |= sample_tables(file, most)[0]
        kind, best, total = "evaluation", run.best_iteration, len(series.files)
    if not tables:
        return None
    frames = {iteration: _fitted(table, room // len(tables)) for iteration, table in tables.items()}
    return Gallery(run.name, kind, frames, best if best in frames else None, total, series.name)


def _fitted(table: Table, room: int) -> ShownTable:
    """Cells get shorter first, and then rows get fewer."""
    most_rows, longest = MOST_ROWS, LONGEST_CELL
    while _size(rows := excerpt(table, most_rows, longest)) > room and most_rows > 1:
        if longest > _SHORTEST_CELL:
            longest //= 2
        else:
            most_rows //= 2
    parts = {"rows": (rows, table), "columns": (rows[0], table[0])}
    cuts = [f"{len(some)} of {len(whole):,} {part}" for part, (some, whole) in parts.items() if len(some) < len(whole)]
    return ShownTable(rows, f"These are the first {' and '.join(cuts)}." if cuts else "")


def _size(table: Table) -> int:
    return sum(_MARKUP + len(html.escape(str(cell)).encode()) for row in table for cell in row.values())
