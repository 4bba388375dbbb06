"""Finding out how a CSV or TSV file is written: its delimiter, and whether it puts cells in quotation marks."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from framework.data.datasets.tables.csv_records import BadRecord, Layout
from framework.data.datasets.text_files import read_lines, suffix_of
from framework.errors import UsageError

_DELIMITERS = ",\t;|"
_ROWS_TO_TRY = 100


def find_layout(file: Path, delimiter: str | None, quoted: bool | None, columns: Sequence[str] | None) -> Layout:
    """The arguments are what the user has said about the file, if anything."""
    lines = ((number, line) for number, line in enumerate(read_lines(file), start=1) if line.strip())
    number, first = next(lines, (0, ""))
    skipped_lines = 0
    if for_excel := re.fullmatch(r'"?sep=(.)"?[\r\n]*', first):
        delimiter, skipped_lines, first = delimiter or for_excel[1], number, next(lines, (0, ""))[1]
    if first.startswith("```"):
        raise UsageError(f"{file} begins with the code fence ```. Take out that line, and the one that closes it.")
    first = re.sub(r'"[^"]*"', "quoted", first).strip("\r\n")
    if delimiter is None:
        usual = "\t" if suffix_of(file) == ".tsv" else ","
        has_one_column = columns is not None and len(columns) == 1
        delimiter = usual if usual in first or has_one_column else max(usual + _DELIMITERS, key=first.count)
        rest = [line for _, line in itertools.islice(lines, _ROWS_TO_TRY)]
        fits_semicolons = ";" in first and all(line.count(";") == first.count(";") for line in rest)
        if delimiter == "," and fits_semicolons and not has_one_column:
            raise UsageError(
                f'The cells of {file} could be set apart by commas or by semicolons. Give the "delimiter", "," or ";".'
            )
    later_names = [name for name in first.split(delimiter)[1:] if name]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    layout = Layout(delimiter, True, is_spaced, skipped_lines, columns)
    return replace(layout, is_quoted=_is_quoted(file, layout) if quoted is None else quoted)


def _is_quoted(file: Path, layout: Layout) -> bool:
    """Spreadsheets quote cells. Corpora such as GLUE do not, and a sentence there may open a quotation that another
    closes. Read as quoted, all the rows between those two would become one. So the whole file is tried both ways.
    """
    if not any('"' in line for line in read_lines(file)):
        return True
    is_tsv = layout.delimiter == "\t"
    plain_error = _first_error(file, replace(layout, is_quoted=False))
    if plain_error and not is_tsv:
        return True
    marks = _Marks.of(file, layout)
    if marks.in_header:
        return True
    if plain_error:
        is_plain_with_a_bad_line = marks.swallowing_line and marks.are_bare
        if is_plain_with_a_bad_line or (marks.error and marks.error.line < plain_error.line):
            raise plain_error
        return True
    if marks.error:
        return not is_tsv  # a CSV file is quoted by its standard, so the error stands
    if is_tsv and marks.are_bare and (marks.spanning_line or not marks.are_doubled):
        return False
    doubtful_line = marks.spanning_line if is_tsv else marks.swallowing_line
    if doubtful_line and not marks.are_doubled:
        raise UsageError(
            f"Line {doubtful_line} of {file} opens a quotation that a later line closes, and each of those lines could "
            'also be a row. Give "quoted": True if they are one row, or "quoted": False if they are several.'
        )
    return True


def _first_error(file: Path, layout: Layout) -> BadRecord | None:
    try:
        for _ in layout.table(file):
            pass
    except BadRecord as error:
        return error
    return None


@dataclass
class _Marks:
    """Where the quotation marks are, when a file is read as quoted."""

    in_header: bool = False  # a name is quoted
    are_doubled: bool = False  # within a quoted cell, as only a program that quotes writes them
    are_bare: bool = False  # within a cell that is not quoted, as no such program leaves them
    spanning_line: int = 0  # the first on which a row begins that has several lines
    swallowing_line: int = 0  # the first of those with a line in the middle that looks like a whole row
    error: BadRecord | None = None

    @classmethod
    def of(cls, file: Path, layout: Layout) -> "_Marks":
        marks = cls()
        try:
            for number, record in enumerate(layout.table(file)):
                if '"' not in record.text:
                    continue
                flags = layout.quoted_cells(record)
                if number == 0 and any(flags):
                    return cls(in_header=True)
                with_marks = [is_quoted for cell, is_quoted in zip(record.cells, flags, strict=True) if '"' in cell]
                marks.are_doubled |= any(with_marks)
                marks.are_bare |= not all(with_marks)
                lines = re.split(r"\r\n|\r|\n", record.text.rstrip("\r\n"))
                if len(lines) > 1:
                    marks.spanning_line = marks.spanning_line or record.line
                if any(0 < line.count(layout.delimiter) == len(record.cells) - 1 for line in lines[1:-1]):
                    marks.swallowing_line = marks.swallowing_line or record.line
        except BadRecord as error:
            marks.error = error
        return marks
