"""The files of `log_text`: one for each name, with a line for each iteration.

A run may log at every step. So its training texts are appended to, and no reader needs a whole file.
"""

import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from framework.run_folder.curves import parse_row
from framework.run_folder.folder import TEXT_SUFFIX
from framework.run_folder.json_files import Row

Table = list[dict[str, str | float | None]]  # rows with the same keys

FORMAT = 1


def text_line(table: Table, iteration: int, samples: int) -> bytes:
    line = json.dumps({"format": FORMAT, "iter": iteration, "samples": samples, "rows": table}, ensure_ascii=False)
    return line.encode(errors="backslashreplace") + b"\n"  # which writes a lone surrogate as JSON does


def parse_text_line(line: bytes) -> Row | None:
    """None for a line that is torn, or of another format."""
    entry = parse_row(line)
    if entry is None or entry.get("format") != FORMAT or not isinstance(entry.get("samples"), int):
        return None
    rows = entry.get("rows")
    return entry if rows and isinstance(rows, list) and all(isinstance(row, dict) for row in rows) else None


def text_files(folder: Path) -> dict[str, Path]:
    """Those of a split's folder, or of predictions/train/, by "<split>/<name>" or "train/<name>"."""
    return {
        f"{folder.name}/{file.name.removesuffix(TEXT_SUFFIX)}": file for file in sorted(folder.glob(f"*{TEXT_SUFFIX}"))
    }


def evaluation_text_files(evaluation: Path) -> dict[str, Path]:
    """Those of all its splits."""
    return {name: file for split in sorted(evaluation.glob("*")) for name, file in text_files(split).items()}


def sample_tables(path: Path, most: int) -> tuple[dict[int, Table], bool]:
    """Up to `most` by iteration, evenly through the file from the first to the last, and whether those are all."""
    with path.open("rb") as file:
        lines = list(islice(file, most + 1))
        is_all = len(lines) <= most
        if not is_all:
            last = _start_of_last_line(file)
            lines = [_line_from(file, last * n // (most - 1)) for n in range(most)]
    return {entry["iter"]: entry["rows"] for entry in map(parse_text_line, lines) if entry}, is_all


def _line_from(file: BinaryIO, offset: int) -> bytes:
    """The first that starts at this byte or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return file.readline()


def _start_of_last_line(file: BinaryIO) -> int:
    """Of the last whole one."""
    end, reach = file.seek(0, os.SEEK_END), 2**16
    while True:
        start = file.seek(max(end - reach, 0))
        tail = file.read(end - start)
        found = tail.rfind(b"\n", 0, max(tail.rfind(b"\n"), 0))
        if found >= 0 or start == 0:
            return start + found + 1
        reach *= 4


class TrainingTexts:
    """Follows the files of predictions/train/ as they grow, without going back to their start."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._offsets = folder, dict[str, int]()

    def latest(self, after: float, through: float) -> dict[str, Table]:
        """Of each name, the last table between these sample counts. They must not go back from call to call."""
        tables = {}
        for name, file in text_files(self._folder).items():
            for entry, end in entries_from(file, self._offsets.get(name, 0)):
                if entry["samples"] > through:
                    break
                self._offsets[name] = end
                if entry["samples"] > after:
                    tables[name] = entry["rows"]
        return tables


def entries_from(path: Path, offset: int = 0) -> Iterator[tuple[Row, int]]:
    """Each whole line from this byte on, and the byte after it."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            if line.endswith(b"\n") and (entry := parse_text_line(line)):
                yield entry, offset
