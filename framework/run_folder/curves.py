"""Reading metrics.jsonl, also while it grows, and what follows from its rows."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from framework.run_folder.checkpoints import folder_name, samples_in_name
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row

POSITION = ("iter", "samples", "epoch")
PAUSED = "paused"  # true in the row of an evaluation that only a pause brought about
SKIPPED = "train/skipped_spike"  # 1 in the row of a step that `skip_spikes` has skipped
PICTURE_LABELS = "samerun"  # the key of a PNG's text, which is JSON with its "panels" and "classes"
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
_MOST_PICTURES = 16  # for each split of an evaluation


def read_rows(path: Path) -> Iterator[Row]:
    """Passes over a line that is torn, as the last one may be while a run writes it."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_row, file))


def parse_row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("iter"), int) else None


class Tail:
    """Follows a file of rows that a resume may cut back and write again."""

    def __init__(self, path: Path) -> None:
        self._path, self._end, self._last_line = path, 0, b""
        self._rows: list[Row] = []

    def read(self) -> list[Row]:
        """All its rows. Only what is new is parsed."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._end - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._end, self._last_line, self._rows = file.seek(0), b"", []
            for line in takewhile(lambda line: line.endswith(b"\n"), file):
                self._end, self._last_line = self._end + len(line), line
                self._rows += filter(None, [parse_row(line)])
        return self._rows


def is_evaluation(row: Row) -> bool:
    return "time/eval" in row


def evaluated(row: Row) -> Row:
    """The metrics of the splits."""
    return {name: row[name] for name in row if "/" in name and not name.startswith(("time/", "train/"))}


def checkpoint_name(row: Row) -> str:
    return folder_name(int(row.get("epoch") or 0), row["iter"], row.get("samples", 0))


class BestSoFar:
    """Given a run's rows in order, it adds `best/<split>/<name>` to each evaluation: that value at the best one yet.

    These are not stored, because they depend on how often a run evaluates, and its other values do not.
    """

    def __init__(self, monitor: str | None, mode: str | None) -> None:
        self._monitor, self._sign = monitor, 1 if mode == "max" else -1
        self._best: Row = {}

    def __call__(self, row: Row) -> Row:
        if not is_evaluation(row):
            return row
        score: Any = None if row.get(PAUSED) else row.get(self._monitor or "")
        if score is not None and (
            not self._best or self._sign * score > self._sign * self._best[f"best/{self._monitor}"]
        ):
            self._best = {f"best/{name}": value for name, value in evaluated(row).items()}
        return row | self._best


def pictures(folder: RunFolder, row: Row) -> dict[str, Path]:
    """Those that the evaluation of this row wrote, by "<split>/<file's stem>"."""
    return pictures_in(folder.train_predictions / checkpoint_name(row))


def pictures_in(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for split in sorted(root.glob("*")):
        files = sorted(file for file in split.glob("*") if file.suffix.lower() in _PICTURE_SUFFIXES)
        found |= {f"{split.name}/{file.stem}": file for file in files[:_MOST_PICTURES]}
    return found


def training_pictures(folder: RunFolder, after: float, through: float) -> dict[str, Path]:
    """The latest of each name that `log_image` wrote between these sample counts, by "train/<name>"."""
    steps = sorted((samples_in_name(step) or 0, step) for step in folder.train_images.glob("epc*"))
    chosen = (step for samples, step in steps if after < samples <= through)
    return {f"train/{file.stem}": file for step in chosen for file in sorted(step.glob("*.png"))}
