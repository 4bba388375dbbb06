"""The rows of a CSV or TSV file.

The cells stay as they are written, because a column's type is known only when every row of every part has been seen.
The note of a column says what its cells in this chunk look like.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import compute

from framework.data.datasets.tables import chunks
from framework.data.datasets.tables.csv_layout import find_layout
from framework.data.datasets.tables.csv_records import Layout, Record
from framework.errors import UsageError

EMPTY, WHOLE, DECIMAL, BOOLEAN, TEXT = "empty", "whole", "decimal", "boolean", "text"
QUOTED = "quoted "  # in front of a note: every cell is in quotation marks, in a file that does not quote everything
WITH_NAN = "with nan"  # decimal numbers, of which some are missing
UNCLEAR_POINTS = "unclear points"  # like 1.200, in a file that has decimal commas
UNUSED = "unused"  # no name and no values, as a delimiter at the end of each line leaves
OF_NUMBERS = (WHOLE, DECIMAL, WITH_NAN, UNCLEAR_POINTS)

NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:nan|inf|infinity))"
NAN = r"[+-]?(?i:nan)"
_WHOLE = r"[+-]?\d+"
_CODE = r"0\d+|[+-]?\d{20,}"  # a number would lose its zeros, or not fit in 64 bits
_DECIMAL_COMMA = r"[+-]?[\d.]+,(\d{1,2}|\d{4,})|[+-]?0,\d+"
_THOUSANDS_POINT = r"[+-]?[1-9]\d{0,2}\.\d{3}"


def csv_chunks(
    file: Path, delimiter: str | None, quoted: bool | None, columns: Sequence[str] | None
) -> Iterator[pa.Table]:
    layout = find_layout(file, delimiter, quoted, columns)
    records = layout.table(file)
    header, first = next(records, None), next(records, None)
    if header is None or first is None:
        return
    if not columns:
        _check_is_header(header, first, file)
    elif any(_name(cell).casefold() == name.casefold() for cell, name in zip(first.cells, columns, strict=True)):
        raise UsageError(
            f'Line {first.line} of {file} names the columns, and with "columns" it would be a row. Leave that out, and '
            "use the names in the file."
        )
    names = set(map(_name, header.cells))
    rows: list[Record] = []
    characters = 0
    for record in chain([first], records):
        if len(names) > 1 and _name(record.cells[0]) in names and set(map(_name, record.cells)) == names:
            raise UsageError(
                f"Line {record.line} of {file} repeats the names of the columns, as happens when files are joined. "
                'Take that line out, or keep the files apart and list them all in "path".'
            )
        rows.append(record)
        characters += len(record.text)
        if len(rows) * (len(header.cells) + 4) >= chunks.MOST_CELLS or characters >= chunks.MOST_CHARACTERS:
            yield _as_chunk(header, rows, layout)
            rows, characters = [], 0
    if rows:
        yield _as_chunk(header, rows, layout)


def _name(cell: str) -> str:
    """A file that was joined to another brings its byte order mark, behind which `csv` sees no quotation."""
    return cell.strip(' \ufeff"')


def _check_is_header(header: Record, first: Record, file: Path) -> None:
    cells = [cell.strip() for cell in header.cells]
    # Columns may be named 0, 1, 2, or by years or wavelengths.
    if all(map(_is_number, cells)) and any(float(a) >= float(b) for a, b in pairwise(cells)):
        raise UsageError(
            f"Line {header.line} of {file} holds numbers, where the names of the columns should be. "
            'Add a line with the names, or list them in "columns".'
        )
    first_name = next((place for place, cell in enumerate(cells) if cell), 0)  # an index has no name, and comes first
    below_gaps = [below for cell, below in zip(cells[first_name:], first.cells[first_name:], strict=True) if not cell]
    if below_gaps and all(map(str.strip, below_gaps)) and not any(_is_number(cell.strip()) for cell in first.cells):
        raise UsageError(
            f"Line {header.line} of {file} names only some of the columns, so it looks like a title. "
            "Take out the lines above the names of the columns, or give every column a name."
        )


def _is_number(cell: str) -> bool:
    return re.fullmatch(NUMBER, cell) is not None


def _as_chunk(header: Record, rows: Sequence[Record], layout: Layout) -> pa.Table:
    # All columns in one array, one after the other: a call for each would be slow for a table with thousands.
    cells = pa.array(chain.from_iterable(zip(*(row.cells for row in rows), strict=True)), pa.string())
    cells = compute.if_else(compute.equal(cells, ""), pa.scalar(None, pa.string()), cells)
    notes = _notes(cells, len(header.cells), layout.delimiter)
    for place in _quoted_columns(header, rows, layout, notes):
        notes[place] = QUOTED + notes[place]
    notes = [
        UNUSED if note == EMPTY and not name.strip() else note for name, note in zip(header.cells, notes, strict=True)
    ]
    names = _unique_names(header.cells)
    columns = {name: cells.slice(n * len(rows), len(rows)) for n, name in enumerate(names)}
    return chunks.make_chunk(columns, [row.line for row in rows], dict(zip(names, notes, strict=True)))


def _notes(cells: pa.Array, width: int, delimiter: str) -> list[str]:
    def per_column(flags: pa.Array) -> npt.NDArray[np.int64]:
        return np.asarray(flags.to_numpy(zero_copy_only=False).reshape(width, -1).sum(1))

    def count(pattern: str) -> npt.NDArray[np.int64]:
        return per_column(compute.match_substring_regex(cells, padded(pattern)).fill_null(False))

    filled, whole = per_column(cells.is_valid()), count(_WHOLE)
    are_numbers = (count(NUMBER) == filled) & (count(_CODE) == 0)
    may_be_thousands = np.zeros(width, bool)
    if delimiter != "," and (count(_DECIMAL_COMMA) > filled / 2).any():
        may_be_thousands = whole + count(_THOUSANDS_POINT) == filled
    tests = {  # the first that holds gives the note
        EMPTY: filled == 0,
        WHOLE: are_numbers & (whole == filled),
        WITH_NAN: are_numbers & (count(NAN) > 0),
        UNCLEAR_POINTS: are_numbers & may_be_thousands,
        DECIMAL: are_numbers,
        BOOLEAN: count("(?i:true|false)") == filled,
    }
    return [str(note) for note in np.select(list(tests.values()), list(tests), TEXT)]


def padded(pattern: str) -> str:
    """Matches a whole cell, which may have spaces around it."""
    return rf"^[ \t]*({pattern})[ \t]*$"


def _quoted_columns(header: Record, rows: Sequence[Record], layout: Layout, notes: Sequence[str]) -> list[int]:
    """Those that only their quotation marks show to be text. Where everything is quoted, the marks show nothing."""
    places = [place for place, note in enumerate(notes) if note in (*OF_NUMBERS, BOOLEAN)]
    quotes_everything = True
    for record in chain([header] if header.text else [], rows):
        if not places:
            return []
        flags = [flag or not cell for flag, cell in zip(layout.quoted_cells(record), record.cells, strict=True)]
        quotes_everything = quotes_everything and all(flags)
        if record is not header:
            places = [place for place in places if flags[place]]
    return [] if quotes_everything else places


def _unique_names(header: Sequence[str]) -> list[str]:
    """As pandas names them: `Unnamed: 0` for a column with no name, and `x.1` for the second one that is called `x`."""
    given = [name if name.strip() else f"Unnamed: {place}" for place, name in enumerate(header)]
    names: dict[str, None] = {}
    for name in given:
        if name in names:
            candidates = (f"{name}.{number}" for number in itertools.count(1))
            name = next(other for other in candidates if other not in names and other not in given)
        names[name] = None
    return list(names)
