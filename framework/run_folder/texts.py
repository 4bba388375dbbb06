"""The files of `log_text`: one for each name, with a line for each iteration.

A run may log at every step. So its training texts are appended to, and no reader needs a whole file.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from framework.run_folder.curves import parse_row
from framework.run_folder.json_files import Row

Table = list[dict[str, str | float | None]]  # rows with the same keys

FORMAT = 1
SUFFIX = ".text.jsonl"


def text_line(table: Table, iteration: int, samples: int) -> bytes:
    line = json.dumps({"format": FORMAT, "iter": iteration, "samples": samples, "rows": table}, ensure_ascii=False)
    return line.encode(errors="backslashreplace") + b"\n"  # which writes a lone surrogate as JSON does


def parse_text_line(line: bytes) -> Row | None:
    """None for a line that is torn, or of another format."""
    entry = parse_row(line)
    if entry is None or entry.get("format") != FORMAT or not isinstance(entry.get("rows"), list):
        return None
    return entry if all(isinstance(row, dict) for row in entry["rows"]) else None


def text_files(folder: Path) -> dict[str, Path]:
    """Those of a split's folder, or of predictions/train/, by "<split>/<name>" or "train/<name>"."""
    return {f"{folder.name}/{file.name.removesuffix(SUFFIX)}": file for file in sorted(folder.glob(f"*{SUFFIX}"))}


def evaluation_text_files(evaluation: Path) -> dict[str, Path]:
    """Those of all its splits."""
    return {name: file for split in sorted(evaluation.glob("*")) for name, file in text_files(split).items()}


def entries_from(path: Path, offset: int = 0) -> Iterator[tuple[Row, int]]:
    """Each whole line from this byte on, and the byte after it."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            if line.endswith(b"\n") and (entry := parse_text_line(line)):
                yield entry, offset
