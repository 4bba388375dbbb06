"""Splitting a CSV or TSV file into its header and its rows, each of which must fit that header."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from framework.data.datasets.text_files import read_lines
from framework.errors import UsageError


class Record(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    text: str  # as it is in the file


class BadRecord(UsageError):
    """A row that does not read in the layout that was tried."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Layout:
    """How a file is written."""

    delimiter: str
    is_quoted: bool = True  # otherwise a quotation mark is a character like any other
    is_spaced: bool = False  # a space follows each delimiter
    skipped_lines: int = 0
    columns: Sequence[str] | None = None  # the names, for a file that has no header

    def records(self, file: Path) -> Iterator[Record]:
        """All but the empty ones."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for line in islice(read_lines(file), self.skipped_lines, None):
                taken.append(line)
                yield line

        csv.field_size_limit(2**31 - 1)  # a cell may hold a whole book
        reader = csv.reader(
            lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        line = self.skipped_lines + 1
        try:
            for cells in reader:
                text = "".join(taken)
                # `""` alone is how a table with one column writes a missing value.
                if any(map(str.strip, cells)) or (len(cells) == 1 and text.startswith('"')):
                    yield Record(line, cells, text)
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            raise BadRecord(_explain(error, file, line, line + len(taken) - 1), line) from None

    def table(self, file: Path) -> Iterator[Record]:
        """The header, and then the rows with one cell for each of its columns."""
        records = self.records(file)
        header = Record(0, list(self.columns), "") if self.columns else next(records, None)
        if header is None:
            return
        yield header
        width = len(header.cells)
        for record in records:
            if len(record.cells) != width:
                record = self._fitted(record, header, file)
            yield record

    def _fitted(self, record: Record, header: Record, file: Path) -> Record:
        """Delimiters at the end of a line do no harm. Any other difference may have shifted the cells."""
        width, count = len(header.cells), len(record.cells)
        if not any(map(str.strip, record.cells[width:] + header.cells[count:])):
            return record._replace(cells=record.cells[:width] + [""] * (width - count))
        names = '"columns"' if self.columns else f"line {header.line}, {header.text.strip()[:60]!r},"
        problem = (
            f"Line {record.line} of {file} has {_count(count, 'cell')}, but {names} names {_count(width, 'column')}."
        )
        if count < width:
            fix = "Give the row a cell for each column, and put a text that has line breaks in quotation marks."
        else:
            fix = f"Put a cell that contains {self.delimiter!r} in quotation marks."
            if not self.columns:
                fix += " If there is a title or a note above the names of the columns, take it out."
        raise BadRecord(f"{problem} {fix}", record.line)

    def quoted_cells(self, record: Record) -> list[bool]:
        """Which of its cells are in quotation marks. `csv` does not tell."""
        if not self.is_quoted or '"' not in record.text:
            return [False] * len(record.cells)
        flags, position = [], 0
        for cell in record.cells:
            while self.is_spaced and record.text.startswith(" ", position):
                position += 1
            flags.append(record.text.startswith('"', position))
            position += len(cell) + 1 + (cell.count('"') + 2 if flags[-1] else 0)
        return flags


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _explain(error: csv.Error, file: Path, first: int, last: int) -> str:
    if "end of data" in str(error):
        problem = "opens a quotation that is never closed"
    elif "expected after" in str(error):
        problem = f"opens a quotation whose closing mark, on line {last}, is not at the end of a cell"
    else:
        return f"Line {last} of {file} does not read: {error}. Correct it."
    return (
        f"Line {first} of {file} {problem}. Inside a quoted cell, write each quotation mark twice. "
        'If this file never quotes its cells, give "quoted": False.'
    )
