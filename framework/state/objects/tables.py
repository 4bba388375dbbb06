"""pandas' tables as NumPy arrays and back. pandas is imported only by a run that has one."""

from typing import Any

import numpy as np


def is_table_class(kind: type) -> bool:
    """By name, because a tracker's thread may be halfway through importing pandas."""
    return kind.__name__ in ("DataFrame", "Series") and kind.__module__.partition(".")[0] == "pandas"


def parts_of(table: Any) -> dict[str, Any]:
    """A column is its values and the name of its dtype."""
    frame = table.to_frame() if table.ndim == 1 else table
    return {
        "name": [table.name] if table.ndim == 1 else None,
        "index": _labels(frame.index),
        "columns": _labels(frame.columns),
        "values": [_column(column) for _, column in frame.items()],
    }


def _labels(index: Any) -> tuple[list[Any], list[Any]]:
    return list(index.names), [_column(index.get_level_values(level)) for level in range(index.nlevels)]


def _column(column: Any) -> tuple[Any, str]:
    is_of_pandas = not isinstance(column.dtype, np.dtype)
    return column.to_numpy(object, na_value=None) if is_of_pandas else column.to_numpy(), str(column.dtype)


def table_from(parts: dict[str, Any], present: Any) -> Any:
    """Into `present` if that is such a table, so that whatever else refers to it sees the change."""
    import pandas as pd

    def labels(names: list[Any], levels: list[Any]) -> Any:
        indices = [
            pd.Index(values, dtype=dtype, name=name) for name, (values, dtype) in zip(names, levels, strict=True)
        ]
        return pd.MultiIndex.from_arrays(indices) if len(indices) > 1 else indices[0]

    index = labels(*parts["index"])
    columns = [pd.Series(values, dtype=dtype) for values, dtype in parts["values"]]
    frame = pd.DataFrame(dict(enumerate(columns)), index=range(len(index)))
    frame.index, frame.columns = index, labels(*parts["columns"])
    table = frame.iloc[:, 0].rename(*parts["name"]) if parts["name"] else frame
    if type(present) is not type(table):
        return table
    present.__init__(table)
    return present
