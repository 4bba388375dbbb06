"""The rows of a table's files, as one sequence."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from framework.data.datasets.tables.arrow_chunks import encoded_features
from framework.data.datasets.tables.chunks import Chunk
from framework.data.datasets.tables.columns import Column
from framework.data.datasets.tables.conversion import FORMATS, read_chunks
from framework.data.datasets.tables.csv_chunks import UNUSED
from framework.data.datasets.text_files import suffix_of
from framework.errors import UsageError, abridge


class Rows:
    """Columns are matched by name, so the files may have them in any order."""

    transient = ("_chunks", "_starts", "columns")  # they never change, and may be too many to watch

    def __init__(self, files: Sequence[Path], csv_options: Mapping[str, Any]) -> None:
        self._files, self._csv_options = [file.absolute() for file in files], csv_options
        kinds = {FORMATS.get(suffix_of(file)) for file in files}
        if len(kinds) > 1 or None in kinds:
            raise UsageError(f"{abridge(files, 2)} should be files of one of these kinds: {', '.join(FORMATS)}.")
        self._chunks = [chunk for file in files for chunk in read_chunks(file, csv_options) if chunk.table.num_rows]
        if not self._chunks:
            raise UsageError(f"{abridge(files, 2)} has no rows. Check that it was written completely.")
        for chunk in self._chunks:
            _strip_names(chunk)
        if kinds != {"JSON"}:  # where each row has the keys that it needs
            _check_same_columns(self._chunks)
        self._starts = [0, *accumulate(chunk.table.num_rows for chunk in self._chunks)]
        names = dict.fromkeys(name for chunk in self._chunks for name in chunk.columns)
        used = set[str]().union(*map(_used_names, self._chunks))
        features = encoded_features(self._chunks[0].table.schema)
        self.columns = {name: Column(name, self._chunks, features.get(name)) for name in names if name in used}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the cache for itself, and is not sent a copy of all the rows."""
        return Rows, (self._files, self._csv_options)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int, names: Iterable[str], as_text: Container[str] = ()) -> dict[str, Any]:
        chunk, row = self._find(index)
        readers = {
            name: self.columns[name].as_written if name in as_text else self.columns[name].value for name in names
        }
        return {name: read(chunk, row) for name, read in readers.items()}

    def describe(self, index: int) -> str:
        """For the start of a message, such as "Sample 7 of train.csv (line 9)"."""
        chunk, row = self._find(index)
        return f"Sample {index} {'of' if len(self._files) == 1 else 'in'} {chunk.place(row)}"

    def _find(self, index: int) -> tuple[Chunk, int]:
        number = bisect_right(self._starts, index) - 1
        return self._chunks[number], index - self._starts[number]


def _strip_names(chunk: Chunk) -> None:
    """People leave spaces around the names of columns."""
    new_names = {name: name for name in chunk.columns}
    taken = {"", *chunk.columns}
    for name in chunk.columns:
        if name.strip() not in taken:
            new_names[name] = name.strip()
            taken.add(name.strip())
    chunk.columns = {new_names[name]: column for name, column in chunk.columns.items()}
    chunk.notes = {new_names[name]: note for name, note in chunk.notes.items() if name in new_names}


def _used_names(chunk: Chunk) -> set[str]:
    return {name for name in chunk.columns if chunk.notes.get(name) != UNUSED}


def _check_same_columns(chunks: Sequence[Chunk]) -> None:
    first = chunks[0]
    for chunk in chunks:
        for one, other in ((first, chunk), (chunk, first)):
            if odd := sorted(_used_names(one) - other.columns.keys()):
                raise UsageError(
                    f"{other.file} lacks these columns of {one.file}: {abridge(map(repr, odd), 5)}. "
                    "Give every part the same columns, in any order."
                )
