"""The form in which every kind of file is handed on: a run of rows as an Arrow table, with notes on its columns."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa

# A reader ends a chunk at either limit, which is what bounds its memory.
MOST_CELLS, MOST_CHARACTERS = 2**19, 2**23

_LINES, _NOTES = "samerun:line", b"samerun"


def make_chunk(columns: Mapping[str, pa.Array], lines: Sequence[int], notes: Mapping[str, str]) -> pa.Table:
    """`lines` has the line on which each row starts. A column with a note is stored as text that the note explains."""
    table = pa.table({**columns, _LINES: pa.array(lines, pa.int64())})
    return table.replace_schema_metadata({_NOTES: json.dumps(notes)})


class Chunk:
    """Some consecutive rows of a file."""

    def __init__(self, file: Path, table: pa.Table) -> None:
        self.file, self.table = file, table
        self.notes: dict[str, str] = json.loads((table.schema.metadata or {}).get(_NOTES, "{}"))
        self.columns: dict[str, pa.ChunkedArray] = dict(zip(table.column_names, table.columns, strict=True))
        self._lines = self.columns.pop(_LINES, None)

    @property
    def is_from_text_file(self) -> bool:
        return self._lines is not None

    def place(self, row: int) -> str:
        return str(self.file) if self._lines is None else f"{self.file} (line {self._lines[row].as_py()})"
