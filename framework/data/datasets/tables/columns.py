"""One column of a table, which has one type in all its chunks."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import compute, types

from framework.data.datasets.fields import length_of
from framework.data.datasets.tables import csv_chunks
from framework.data.datasets.tables.chunks import Chunk
from framework.data.datasets.tables.json_chunks import AS_JSON

_NEARLY_ALL = 0.9
_PARSERS: dict[pa.DataType, Callable[[str], Any]] = {
    pa.int64(): int,
    pa.float64(): float,
    pa.bool_(): lambda cell: cell.strip().lower() == "true",
    pa.string(): str,
}


class Column:
    """Whole numbers become decimal numbers if any chunk has those. Values with no type in common stay as they are."""

    def __init__(self, name: str, chunks: Sequence[Chunk], features: Any = None) -> None:
        self._name, self._chunks, self._features = name, chunks, features
        notes = {chunk.notes.get(name) for chunk in chunks}
        self.is_from_csv = not notes <= {None, AS_JSON}
        self.has_unclear_points = csv_chunks.UNCLEAR_POINTS in notes
        self._type: pa.DataType | None = None
        if self.is_from_csv:
            self._type = _type_of_cells({note for note in notes if note})
        elif AS_JSON not in notes and features is None:
            self._type = _common_type({chunk.columns[name].type for chunk in chunks if name in chunk.columns})

    @property
    def is_text(self) -> bool:
        return self._type is not None and _is_text(self._type)

    @property
    def is_mixed(self) -> bool:
        return self._type is None

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers, truth values, or lists."""
        tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, _is_list)
        return self._type is not None and any(test(self._type) for test in tests)

    def value(self, chunk: Chunk, row: int) -> Any:
        stored = chunk.columns.get(self._name)
        return None if stored is None else self._decoded(stored[row].as_py(), chunk)

    def as_written(self, chunk: Chunk, row: int) -> Any:
        """A number or a truth value as the text that the file has for it. Anything else is as `value` gives it."""
        value = self.value(chunk, row)
        if not isinstance(value, int | float):
            return value
        return chunk.columns[self._name][row].as_py() if self.is_from_csv else json.dumps(value)

    def values(self, as_written: bool = False) -> Iterator[Any]:
        """Of a column with no gaps. `as_written` gives a CSV file's cells as text, whatever they look like."""
        for chunk, array in self._arrays():
            if (as_written and self.is_from_csv) or (self.is_text and array.type == self._type):
                yield from array.to_pylist()
            else:
                yield from (self._decoded(value, chunk) for value in array.to_pylist())

    def first_gap(self) -> int | None:
        """The first row with no value. In a text file NaN counts as none, because pandas and NumPy write a gap so."""
        start = 0
        for chunk in self._chunks:
            stored, note = chunk.columns.get(self._name), chunk.notes.get(self._name)
            if stored is None:
                return start
            gaps = None
            if note == AS_JSON or (note == csv_chunks.WITH_NAN and not self.is_text):
                gaps = compute.match_substring_regex(stored, csv_chunks.padded(csv_chunks.NAN)).fill_null(True)
            elif stored.null_count or (chunk.is_from_text_file and types.is_floating(stored.type)):
                gaps = stored.is_null(nan_is_null=chunk.is_from_text_file)
            if gaps is not None and (row := int(compute.index(gaps, True).as_py())) >= 0:
                return start + row
            start += len(stored)
        return None

    def first_stray_text(self) -> int | None:
        """In a CSV file's column of nearly all numbers, the first of the cells that make it text."""
        start = 0
        for chunk in self._chunks:
            if chunk.notes.get(self._name) == csv_chunks.TEXT:
                are_numbers = compute.match_substring_regex(
                    chunk.columns[self._name], csv_chunks.padded(csv_chunks.NUMBER)
                )
                is_stray = _NEARLY_ALL <= compute.mean(are_numbers).as_py() < 1
                return start + compute.index(are_numbers, False).as_py() if is_stray else None
            start += chunk.table.num_rows
        return None

    def lengths(self) -> npt.NDArray[Any]:
        """Of a column with no gaps. A number stands for itself."""
        parts = []
        for chunk, array in self._arrays():
            if _is_list(array.type):
                parts.append(compute.list_value_length(array).to_numpy())
            elif self.is_text and array.type in (pa.string(), pa.large_string()):
                parts.append(compute.utf8_length(array).to_numpy())
            elif types.is_integer(array.type):
                parts.append(array.to_numpy())
            else:
                parts.append(np.array([length_of(self._decoded(value, chunk)) for value in array.to_pylist()], int))
        return np.concatenate(parts)

    def _arrays(self) -> Iterator[tuple[Chunk, pa.Array]]:
        return ((chunk, array) for chunk in self._chunks for array in chunk.columns[self._name].chunks)

    def _decoded(self, value: Any, chunk: Chunk) -> Any:
        if value is None:
            return None
        if self.is_from_csv:
            return _PARSERS[self._type](value)
        if self._name in chunk.notes:
            return json.loads(value)
        if self._features is not None:
            return self._features.decode_example({self._name: value})[self._name]
        if self._type is None or self._type == chunk.columns[self._name].type:
            return value
        try:
            return pa.scalar(value, self._type).as_py()
        except (pa.ArrowException, OverflowError):  # a whole number that no float equals
            return value


def _type_of_cells(notes: set[str]) -> pa.DataType:
    notes = notes - {csv_chunks.EMPTY, csv_chunks.UNUSED}
    if all(note.startswith(csv_chunks.QUOTED) for note in notes):
        return pa.string()
    notes = {note.removeprefix(csv_chunks.QUOTED) for note in notes}
    if notes == {csv_chunks.WHOLE}:
        return pa.int64()
    if notes <= set(csv_chunks.OF_NUMBERS):
        return pa.float64()
    return pa.bool_() if notes == {csv_chunks.BOOLEAN} else pa.string()


def _common_type(kinds: set[pa.DataType]) -> pa.DataType | None:
    if len(kinds) > 1 and all(map(_is_text, kinds)):
        return pa.large_string()
    schemas = [pa.schema({"column": kind}) for kind in sorted(kinds, key=str)]  # the same order on every rank
    try:
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
    return pa.float64() if len(kinds) > 1 and types.is_floating(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if types.is_dictionary(kind) else kind
    return str(kind) in ("string", "large_string", "string_view")


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))
