"""The dataset `table`: rows of JSON, CSV, TSV, Parquet or Arrow files."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.data.datasets.fields import FieldDataset, Paths, expand
from framework.data.datasets.labels import Labels, read_labels
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.datasets.text_numbers import PLAIN_NUMBERS, is_plain_number
from framework.errors import UsageError, abridge, import_extra, nearest, suggest

logger = logging.getLogger(__name__)

Columns = str | Sequence[str]

_MOST_TITLE_ROWS, _MOST_WARNINGS = 20, 5


class Table(FieldDataset):
    """Numbers and lists of them become tensors. Several columns as `inputs` or `targets` become one vector."""

    def __init__(
        self,
        path: Paths,
        inputs: Columns | None = None,
        targets: Columns | None = None,
        classes: Sequence[Any] | None = None,
        delimiter: str | None = None,
        lengths: Any = None,
        transform: Any = None,
        root: str | Path | None = None,
        quoted: bool | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        import_extra("pyarrow", "pyarrow", "A table")
        from framework.data.datasets.tables.rows import Rows

        files = expand(path, root)
        self._sources, self._where = large_files(files), abridge(files, 2)
        self._rows = Rows(files, _csv_options(delimiter, quoted, columns))
        inputs, targets, lengths = map(self._as_in_file, (inputs, targets, lengths))
        super().__init__(inputs, targets, lengths, transform)
        for given in (inputs, targets, lengths if isinstance(lengths, str) else None):
            for name in _as_list(given):
                self._check_column(name)
                if not isinstance(given, str):
                    self._check_has_numbers(name, PLAIN_NUMBERS)
        self._warn_of_stray_text(self._rows.columns if inputs is None else [inputs] if isinstance(inputs, str) else [])
        self._labels, self._as_text, self._has_transform = None, frozenset[str](), transform is not None
        self._is_plain = False
        if isinstance(targets, str) and (labels := self._read_labels(targets, classes)):
            self._labels, self.classes, self.classes_are_inferred = labels

    @property
    def column_names(self) -> list[str]:
        return list(self._rows.columns)

    @property
    def targets(self) -> Any:
        """Of all the samples, with labels as their numbers."""
        if self._targets is None:
            raise AttributeError('The table\'s entry names no "targets".')
        if self._labels is not None:
            return self._labels[:]
        columns = [self.column(name) or [] for name in _as_list(self._targets)]
        return columns[0] if isinstance(self._targets, str) else list(zip(*columns, strict=True))

    def column(self, name: str) -> list[Any] | None:
        """All its values, or None if there is no such column."""
        if (name := self._as_in_file(name)) not in self._rows.columns:
            return None
        if (index := self._rows.columns[name].first_gap()) is not None:
            raise UsageError(f"{self._rows.describe(index)} has no value in {name!r}. Fill it in, or take the row out.")
        return list(self._rows.columns[name].values())

    def keep_as_text(self, names: Iterable[str]) -> None:
        """In a sample that is a dict, these columns are as they are written. As a tensor, 19.99 has other digits."""
        if not self._has_transform:  # which expects the numbers
            self._as_text = frozenset(names)

    def keep_plain(self) -> None:
        """In a sample that is a dict, numbers and lists are Python's own, and no tensors."""
        self._is_plain = not self._has_transform

    def _as_in_file(self, given: Any) -> Any:
        """A name that no column has stands for the one column that differs from it only in capitals."""
        if isinstance(given, list | tuple):
            return [self._as_in_file(name) for name in given]
        if not isinstance(given, str) or given in self._rows.columns:
            return given
        matches = [name for name in self._rows.columns if name.casefold() == given.casefold()]
        return matches[0] if len(matches) == 1 else given

    def _check_column(self, name: str) -> None:
        if name not in self._rows.columns:
            raise UsageError(f"{self._where} has no column {name!r}. {self._advice_on_missing(name)}")
        if (index := self._rows.columns[name].first_gap()) is not None:
            found = "nothing" if self._rows.read(index, [name])[name] is None else "NaN"
            raise UsageError(f"{self._rows.describe(index)} has {found} in {name!r}. Fill it in, or take the row out.")
        if self._rows.columns[name].has_unclear_points:
            raise UsageError(
                f"{self._where} has decimal commas, so a number like 1.200 in {name!r} could also mean 1200. "
                f"{PLAIN_NUMBERS} Do so in every column."
            )

    def _warn_of_stray_text(self, names: Iterable[str]) -> None:
        """Such a column may be meant as text, like the answers to sums, or not be used at all."""
        strays = {name: index for name in names if (index := self._rows.columns[name].first_stray_text()) is not None}
        for name, index in list(strays.items())[:_MOST_WARNINGS]:
            value = self._rows.read(index, [name])[name]
            logger.warning("%s has %r in %r, so that whole column is text.", self._rows.describe(index), value, name)

    def _advice_on_missing(self, name: str) -> str:
        names = list(self._rows.columns)
        if not any(column.is_from_csv for column in self._rows.columns.values()):
            return suggest(name, names)
        for index in range(min(len(self), _MOST_TITLE_ROWS)):
            if name in (str(cell).strip() for cell in self._rows.read(index, names).values()):
                return f"{self._rows.describe(index)} has that name. Take out the lines above the names of the columns."
        if len(names) == 1:
            return (
                f'Its only column is {names[0]!r}. If that should be several, give the "delimiter". '
                "If it is a title, take it out."
            )
        if nearest(name, names):
            return suggest(name, names)
        return f'{suggest(name, names)} If its first line is a row like the others, list the names in "columns".'

    def _check_has_numbers(self, name: str, fix: str) -> None:
        if self._rows.columns[name].is_numeric:
            return
        for index, value in enumerate(self._rows.columns[name].values()):
            if not (is_plain_number(value) if isinstance(value, str) else isinstance(value, int | float)):
                found = f"the text {value[:80]!r}" if isinstance(value, str) else f"a {type(value).__name__}"
                raise UsageError(f"{self._rows.describe(index)} has {found} in {name!r}. {fix}")

    def _read_labels(self, name: str, classes: Sequence[Any] | None) -> Labels | None:
        """None if the targets are used as they are."""
        column = self._rows.columns[name]
        are_names = isinstance(classes, list | tuple) and any(isinstance(label, str) for label in classes)
        if column.is_mixed and isinstance(self._rows.read(0, [name])[name], str | int | float):
            if classes is None:
                self._check_has_numbers(name, f'{PLAIN_NUMBERS} If these are labels, list them in "classes".')
        elif classes is None and not column.is_text:
            return None
        if column.is_text or column.is_mixed or (column.is_from_csv and are_names):
            distinct: dict[str, str] = {}  # so that a row costs a pointer, and not a text of its own
            texts = map(str, column.values(as_written=True))
            stored = np.fromiter((distinct.setdefault(text, text) for text in texts), object, len(self))
        else:
            try:
                stored = np.array(list(column.values()))
            except ValueError:
                raise UsageError(
                    f'The lists in {name!r} of {self._where} are no labels. Leave out "classes".'
                ) from None
        where = f"the column {name!r} of {self._where}"
        return read_labels(stored, classes, where, lambda index: f"{self._rows.describe(index)}, in {name!r},")

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [self._sources]

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self, index: int, names: Sequence[Columns] | None) -> list[Any]:
        if names is None:
            row = self._rows.read(index, self._rows.columns, self._as_text)
            return [row if self._is_plain else {name: _as_tensor(value) for name, value in row.items()}]
        if self._labels is not None and len(names) == 2:
            return [self._field(index, names[0]), _as_tensor(self._labels[index].item())]
        return [self._field(index, name) for name in names]

    def _field(self, index: int, given: Columns) -> Any:
        row = self._rows.read(index, _as_list(given))
        if isinstance(given, str):
            return _as_tensor(row[given])
        values = [float(row[name]) if isinstance(row[name], str) else row[name] for name in given]
        return torch.tensor(values, dtype=torch.float32)

    def _lengths_of(self, field: str) -> Any:
        return self._rows.columns[field].lengths()


def _csv_options(delimiter: Any, quoted: Any, columns: Any) -> dict[str, Any]:
    if delimiter == r"\t":  # as a shell passes it on
        delimiter = "\t"
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise UsageError(f'"delimiter" should be one character, such as ";" or "\\t", not {delimiter!r}.')
    if not isinstance(quoted, bool | None):
        raise UsageError(f'"quoted" should be True or False, not {quoted!r}.')
    if columns is not None:
        are_names = isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns)
        if not are_names or not columns or len(set(columns)) < len(columns):
            raise UsageError(f'"columns" should be a list with another name for each column, not {columns!r}.')
        columns = list(columns)
    return {"delimiter": delimiter, "quoted": quoted, "columns": columns}


def _as_list(given: Columns | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


def _as_tensor(value: Any) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    is_empty = isinstance(first, list)
    if is_empty or isinstance(first, int | float):
        try:
            return torch.tensor(value, dtype=torch.int64 if is_empty else None)
        except (ValueError, TypeError, RuntimeError, OverflowError):  # lists of uneven lengths, or with gaps
            pass
    return value
