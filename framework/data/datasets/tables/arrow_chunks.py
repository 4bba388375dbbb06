"""The rows of Parquet and Arrow files, whose columns have their types already."""

import json
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from framework.data.datasets.tables import chunks
from framework.errors import import_extra

# The features of Hugging Face's `datasets` whose stored values are not what a sample holds.
_ENCODED_FEATURES = ("Audio", "Image", "Json", "Nifti", "Pdf", "Video")


def parquet_chunks(file: Path) -> Iterator[pa.Table]:
    with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as source:
        for number in range(source.num_row_groups):
            group = source.metadata.row_group(number)
            rows = min(2**16, group.num_rows * chunks.MOST_CHARACTERS // max(group.total_byte_size, 1))
            for batch in source.iter_batches(max(rows, 1), row_groups=[number], use_threads=False):
                yield _without_empty_rows(batch, source.schema_arrow)


def arrow_chunks(file: Path) -> Iterator[pa.Table]:
    source = pa.memory_map(str(file))
    if _is_feather(file):
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(source)
    return (_without_empty_rows(batch, reader.schema) for batch in batches)


def map_in_place(file: Path) -> pa.Table | None:
    """The whole of an Arrow file, if it needs no copy in the cache. Feather files do, as most are compressed."""
    if _is_feather(file):
        return None
    with pa.memory_map(str(file)) as source:
        table = pa.ipc.open_stream(source).read_all()
    return None if _empty_rows(table) is not None else table


def encoded_features(schema: pa.Schema) -> dict[str, Any]:
    """By column, the features with which `datasets` turns what it stored back into pictures, sounds and the like."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    names = [
        name
        for name, feature in described.items()
        if name in schema.names and any(f'"_type": "{kind}"' in json.dumps(feature) for kind in _ENCODED_FEATURES)
    ]
    if not names:
        return {}
    datasets = import_extra("datasets", "datasets", f"The column {names[0]!r}")
    return {name: datasets.Features.from_dict({name: described[name]}) for name in names}


def _is_feather(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(6) == b"ARROW1"


def _without_empty_rows(batch: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    table = pa.Table.from_batches([batch]).replace_schema_metadata(schema.metadata)
    is_empty = _empty_rows(table)
    return table if is_empty is None else table.filter(compute.invert(is_empty))


def _empty_rows(table: pa.Table) -> pa.ChunkedArray | None:
    if table.num_columns < 2 or not all(column.null_count for column in table.columns):
        return None
    is_empty = reduce(compute.and_, (column.is_null() for column in table.columns))
    return is_empty if compute.any(is_empty).as_py() else None
