"""The rows of a JSON file, as chunks of a table."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from framework.data.datasets.json_rows import JsonRows
from framework.data.datasets.tables import chunks
from framework.data.datasets.text_files import open_text

AS_JSON = "json"  # the note of a column whose values have no Arrow type in common


def json_chunks(file: Path) -> Iterator[pa.Table]:
    rows: list[dict[str, Any]] = []
    lines: list[int] = []
    names: dict[str, Any] = {}
    start = 0
    with open_text(file, newline=None) as stream:
        reader = JsonRows(stream, file)
        for line, row in reader.rows():
            if len(row) != 1 and all(value is None for value in row.values()):
                continue
            rows.append(row)
            lines.append(line)
            names.update(row)
            if len(rows) * len(names) >= chunks.MOST_CELLS or reader.characters - start >= chunks.MOST_CHARACTERS:
                yield _as_chunk(rows, list(names), lines)
                rows, lines, names, start = [], [], {}, reader.characters
    if rows:
        yield _as_chunk(rows, list(names), lines)


def _as_chunk(rows: Sequence[dict[str, Any]], names: Sequence[str], lines: Sequence[int]) -> pa.Table:
    columns, notes = {}, {}
    for name in names:
        values = [row.get(name) for row in rows]
        columns[name] = _as_array(values)
        if columns[name] is None:
            columns[name] = pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
            notes[name] = AS_JSON
    return chunks.make_chunk(columns, lines, notes)


def _as_array(values: list[Any]) -> pa.Array | None:
    try:
        return pa.array(values) if _are_alike(values) else None
    except (ValueError, OverflowError):  # a number that is too large for Arrow, or half of an escaped emoji
        return None


def _are_alike(values: list[Any]) -> bool:
    """Whether Arrow would keep them as they are. It makes `true` among numbers 1, and gives all objects all keys."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        return _are_alike(list(chain.from_iterable(filter(None, values))))
    if kinds == {dict}:
        objects = [value for value in values if value is not None]
        keys = objects[0].keys()
        if any(value.keys() != keys for value in objects):
            return False
        return all(_are_alike([value[key] for value in objects]) for key in keys)
    return len(kinds) <= 1 or kinds == {int, float}
