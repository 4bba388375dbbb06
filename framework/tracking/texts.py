"""What `log_text` is given, as a table, and the part of a table that a page or a tracker shows."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from framework.errors import UsageError, abridge
from framework.run_folder.texts import Table

MOST_ROWS, MOST_COLUMNS, LONGEST_CELL = 64, 16, 4000
LONGEST_NAME = 64  # bytes. W&B allows 128 for it, the split and the run's id together.
_LONGEST_HEADING = 80
# Control characters but for the tab and the line break, lone surrogates, and marks that reverse the text after them.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def to_table(rows: Any, to_keep: Callable[[torch.Tensor], torch.Tensor]) -> list[dict[str, Any]]:
    """A checked copy. Tensors stay on their device, so that a step that is not logged does not wait for them."""
    if isinstance(rows, str):
        return [{"text": str(rows)}]
    if not isinstance(rows, Sequence):
        _refuse(f"a {type(rows).__name__}")
    for row in rows:
        if not isinstance(row, Mapping):
            _refuse(f"a row that is a {type(row).__name__}")
        if row.keys() != rows[0].keys():
            _refuse(f"a row with the keys {abridge(map(str, row), 8)} after one with {abridge(map(str, rows[0]), 8)}")
    return [{str(key): _cell(key, row[key], to_keep) for key in rows[0]} for row in rows]


def _cell(key: Any, value: Any, to_keep: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.is_complex():
        return to_keep(value).clone()
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, str | int | float | None):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        _refuse(f"a {type(value).__name__}{shape} as {key!r}")
    return value


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"log_text cannot take {what}. Give a string, or a list of dicts with the same keys whose values are strings "
        'or single numbers, like [{"answer": "4", "reward": 1.0}].'
    )


def on_host(table: list[dict[str, Any]]) -> Table:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""

    def plain(value: Any) -> Any:
        value = value.item() if isinstance(value, torch.Tensor) else value
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return [{key: plain(value) for key, value in row.items()} for row in table]


def excerpt(table: Table, most_rows: int = MOST_ROWS, longest_cell: int = LONGEST_CELL) -> Table:
    """The first rows and columns, with long cells shortened, and with escapes for what could not be seen or sent."""
    columns = {key: _shown(key, _LONGEST_HEADING) for row in table[:1] for key in list(row)[:MOST_COLUMNS]}
    return [
        {heading: _shown(row.get(key), longest_cell) for key, heading in columns.items()} for row in table[:most_rows]
    ]


def _shown(value: Any, longest: int) -> Any:
    if not isinstance(value, str):
        return value
    if len(value) > longest:  # both ends stay: a prompt ends with its question, and an answer with its result
        half = longest // 2
        value = f"{value[:half]} [... {len(value) - 2 * half:,} characters left out ...] {value[-half:]}"
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], value.replace("\r\n", "\n"))
