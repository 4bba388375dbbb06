"""metrics.jsonl as an array for each name, read quickly enough for millions of rows."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
from pydantic_core import from_json

from framework.run_folder.curves import PAUSED, is_evaluation, parse_row
from framework.run_folder.json_files import Row

Curve = npt.NDArray[np.float64]  # a row for each point: its iteration and its value
_BLOCK = 2**17  # bytes. The rows of a larger one would not stay in the processor's cache.


def read_columns(path: Path, of_evaluation: Callable[[Row], Row]) -> dict[str, Curve]:
    """A value that was not finite is NaN, and text is left out. `of_evaluation` may add values to each such row."""
    pieces = defaultdict[str, list[Curve]](list)
    for block in _blocks(path):
        for alike in _by_names([of_evaluation(row) if is_evaluation(row) else row for row in block]):
            names, table = list(alike[0]), _as_table(alike)
            for place, name in enumerate(names):
                if name not in ("iter", "epoch", PAUSED):
                    pieces[name].append(table[:, [names.index("iter"), place]])
    curves = {name: np.concatenate(parts) for name, parts in pieces.items()}
    curves = {name: curve[~np.isinf(curve[:, 1])] for name, curve in curves.items()}
    return {name: curve[curve[:, 0].argsort(kind="stable")] for name, curve in curves.items() if len(curve)}


def _blocks(path: Path) -> Iterator[list[Row]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        while lines := file.readlines(_BLOCK):
            try:
                rows = from_json(b"[%b]" % b",".join(lines), cache_strings="keys")
            except ValueError:  # a line is torn
                rows = map(parse_row, lines)
            yield [row for row in rows if isinstance(row, dict) and isinstance(row.get("iter"), int)]


def _by_names(rows: list[Row]) -> list[list[Row]]:
    groups = defaultdict[tuple[str, ...], list[Row]](list)
    for names, alike in itertools.groupby(rows, tuple):
        groups[names] += alike
    return list(groups.values())


def _as_table(rows: list[Row]) -> Curve:
    values = list(itertools.chain.from_iterable(map(dict.values, rows)))
    if not set(map(type, values)) <= {int, float}:
        values = [value if isinstance(value, int | float) else np.nan if value is None else np.inf for value in values]
    return np.array(values, np.float64).reshape(len(rows), -1)
