"""JSON through `datasets`, with all text left as it is. Arrow takes "1978-05-14" for a time, and has no switch."""

import functools
from collections.abc import Sequence
from typing import Any
from unittest import mock

_CHUNK = 2**25  # bytes


def read_json_rows(paths: Sequence[str], cache: str) -> Any:
    import datasets
    import pandas
    import pyarrow.json

    read = pyarrow.json.read_json

    def read_without_times(file: Any, **options: Any) -> Any:
        table = read(file, **options)
        schema = pyarrow.schema(map(_with_text_for_times, table.schema))
        if schema == table.schema:
            return table
        file.seek(0)
        return read(file, **options, parse_options=pyarrow.json.ParseOptions(explicit_schema=schema))

    of_list = functools.partial(pandas.read_json, convert_dates=False, dtype=False)  # which older releases call
    with (
        mock.patch.object(pyarrow.json, "read_json", read_without_times),
        mock.patch.object(pandas, "read_json", of_list),
    ):
        return datasets.Dataset.from_json(paths, cache_dir=cache, chunksize=_CHUNK)


def _with_text_for_times(field: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_struct(field.type):
        return field.with_type(pyarrow.struct(map(_with_text_for_times, field.type)))
    if pyarrow.types.is_list(field.type):
        return field.with_type(pyarrow.list_(_with_text_for_times(field.type.value_field)))
    return field.with_type(pyarrow.string()) if pyarrow.types.is_timestamp(field.type) else field
