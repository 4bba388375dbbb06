"""Rows as text for a terminal, and as CSV. What came from a user stays text in both."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from framework.run_folder.json_files import Row

_WIDEST = 48
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def exactly(value: Any) -> str:
    """For a value that names something, and so must not be rounded."""
    is_shown_whole = not isinstance(value, float) or (abs(value) >= 1e5 and float(show(value)) == value)
    return show(value) if is_shown_whole else repr(value)


def as_text(rows: Sequence[Row]) -> str:
    """Aligned columns. The first, which names the row, is never cut."""
    names = columns_of(rows)
    lines = [names, *([show(row.get(name)) for name in names] for row in rows)]
    cells = [[printable(cell, cut=line is not names and n > 0) for n, cell in enumerate(line)] for line in lines]
    return aligned(cells)


def aligned(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def printable(text: str, cut: bool = False) -> str:
    text = text if text.isprintable() else repr(text)[1:-1]
    return text[: _WIDEST - 3] + "..." if cut and len(text) > _WIDEST else text


def as_csv(rows: Sequence[Row], names: Sequence[str] | None = None) -> str:
    names, text = names or columns_of(rows), io.StringIO()
    csv.writer(text).writerows([map(_cell, names), *([_cell(row.get(name)) for name in names] for row in rows)])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet takes the apostrophe to mean that text follows
        return f"'{value}" if value.lstrip(" ").startswith(_STARTS_A_FORMULA) else value
    return show(value) if isinstance(value, list | dict) else value
