"""Rows of JSONL, CSV, Parquet or Arrow files. Hugging Face's `datasets` converts them once, and maps the result."""

import glob
import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.data.datasets.digests import file_digest
from framework.data.datasets.fields import FieldDataset, Paths, expand
from framework.data.datasets.json_rows import read_json_rows
from framework.data.datasets.labels import read_labels
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.errors import UsageError, abridge, import_extra, suggest

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_FORMATS |= {".parquet": "parquet", ".arrow": "arrow"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
Columns = str | Sequence[str]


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
    ) -> None:
        super().__init__(inputs, targets, lengths, transform)
        files = expand(path, root)
        self._sources, self._where = large_files(files), abridge(files, 2)
        # `datasets` knows a file by its path and modification time, so each content gets a cache of its own.
        content = hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()[:32]
        with _without_progress_bars():
            self._rows = _tidied(_load(files, delimiter, content), content)
        for given in (inputs, targets, lengths if isinstance(lengths, str) else None):
            for name in [given] if isinstance(given, str) else given or ():
                self._check_column(name, not isinstance(given, str), given is targets and classes is None)
        self._labels = None
        if isinstance(targets, str) and (classes is not None or self._is_text(targets)):
            stored = self._rows.data.column(targets).to_numpy()
            where = f"the column {targets!r} of {self._where}"
            self._labels, self.classes, self.classes_are_inferred = read_labels(stored, classes, where)

    def _is_text(self, name: str) -> bool:
        return "string" in str(self._rows.data.schema.field(name).type).partition("<")[0]

    def _check_column(self, name: str, needs_numbers: bool, may_be_labels: bool) -> None:
        if name not in (names := self._rows.column_names):
            hint = 'If its columns are not set apart by commas, give the "delimiter".' if len(names) == 1 else ""
            raise UsageError(f"{self._where} has no column {name!r}. {suggest(name, names)} {hint}".strip())
        column = self._rows.data.column(name)
        if column.null_count:
            row = int(np.argmax(column.is_null().to_numpy()))
            raise UsageError(f"Sample {row} of {self._where} has nothing in {name!r}. Fill it in, or take the row out.")
        is_mixed = "json" in str(column.type)  # as `datasets` stores a column of several types
        if (needs_numbers or may_be_labels) and (self._is_text(name) or is_mixed):
            values = column.to_pylist()
            odd = [row for row, value in enumerate(values) if not _is_number(value)]
            if needs_numbers or is_mixed or 0 < len(odd) < len(values) / 2:
                fix = "Store a plain number" + ("." if needs_numbers else ', or list the labels in "classes".')
                row = odd[0] if odd else 0
                raise UsageError(f"Sample {row} of {self._where} has the text {values[row]!r} in {name!r}. {fix}")

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [self._sources]

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self, index: int, names: Sequence[Columns] | None) -> list[Any]:
        row = self._rows[index]
        if names is None:
            return [{name: _as_tensor(value) for name, value in row.items()}]
        values = [
            _as_tensor(row[name])
            if isinstance(name, str)
            else torch.tensor([row[n] for n in name], dtype=torch.float32)
            for name in names
        ]
        if self._labels is not None and len(names) == 2:
            values[1] = _as_tensor(self._labels[index].item())
        return values

    def _lengths_of(self, field: str) -> Any:
        from pyarrow import compute

        column = self._rows.data.column(field)
        if self._is_text(field):
            return compute.utf8_length(column).to_numpy()
        return (compute.list_value_length(column) if "list" in str(column.type) else column).to_numpy()


def _as_tensor(value: Any) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, int | float) or first == []:
        try:
            return torch.tensor(value, dtype=torch.int64 if first == [] else None)
        except (ValueError, TypeError, RuntimeError):  # lists of uneven lengths, or with gaps
            pass
    return value


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Every rank would draw one."""
    datasets = import_extra("datasets", "datasets", "A table")
    had_bars = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if had_bars:
            datasets.enable_progress_bars()


def _tidied(rows: Any, content: str) -> Any:
    """Without the spaces around a column's name and the empty rows that people and spreadsheets leave."""
    names = {name: name.strip() for name in rows.column_names if name.strip() not in ("", *rows.column_names)}
    rows = rows.rename_columns(names) if names else rows
    if rows.num_columns > 1 and all(column.null_count for column in rows.data.columns):
        is_empty = np.all([column.is_null().to_numpy() for column in rows.data.columns], axis=0)
        if is_empty.any():
            return rows.select(np.flatnonzero(~is_empty)).flatten_indices(new_fingerprint=content)
    return rows


def _load(files: Sequence[Path], delimiter: str | None, content: str) -> Any:
    import datasets

    suffixes = {(Path(file.stem) if file.suffix in _COMPRESSED else file).suffix.lower() for file in files}
    if len(suffixes) > 1 or (suffix := suffixes.pop()) not in _FORMATS:
        raise UsageError(f"{abridge(files, 2)} should be files of one of these kinds: {', '.join(_FORMATS)}.")
    paths = [glob.escape(str(file.absolute())) for file in files]
    cache = str(Path(datasets.config.HF_DATASETS_CACHE, "samerun", content))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Length of header")  # pandas would cut a row that is too long
            if _FORMATS[suffix] == "arrow":
                return datasets.concatenate_datasets([datasets.Dataset.from_file(str(file)) for file in files])
            # Only an empty cell is missing: "NA" and "null" are text. Not load_dataset, which reports to a server.
            of_csv = {"keep_default_na": False, "na_values": [""], "index_col": False, "float_precision": "round_trip"}
            of_csv |= {"sep": delimiter or ("\t" if suffix == ".tsv" else ","), "chunksize": 10**6}
            if _FORMATS[suffix] == "json":
                return read_json_rows(paths, cache)
            read = getattr(datasets.Dataset, f"from_{_FORMATS[suffix]}")
            return read(paths, cache_dir=cache, **of_csv if _FORMATS[suffix] == "csv" else {})
    except Exception as error:  # each reader has classes of its own
        cause = " ".join(str(error.__cause__ or error).split())[:300] or "it has no rows"
        hint = ' Its first line must name the columns, set apart by the "delimiter".' * (_FORMATS[suffix] == "csv")
        problem = f"does not read as {suffix[1:].upper()} in UTF-8: {cause.rstrip('.!')}."
        raise UsageError(f"{abridge(files, 2)} {problem}{hint or ' Correct it.'}") from None
