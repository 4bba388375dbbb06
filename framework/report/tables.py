"""Runs as rows: one each or one for each group of seeds, filtered and sorted."""

import math
import operator
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from framework.config.overrides import parse_override
from framework.errors import UsageError, suggest
from framework.report.runs import Run, differing_keys
from framework.run_folder.json_files import Row

_FACTS = ("path", "status", "iter", "total_iters", "samples", "params_hash", "best_iter")
_CONDITION = re.compile(r"(.+?)(==|!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def column(key: str) -> str:
    """A config key's name in a table."""
    return f"config.{key}" if key in (*_FACTS, "run", "progress", "count", "deviations") else key


def as_row(run: Run, keys: Iterable[str] | None = None) -> Row:
    """Its facts, its metrics at the best point, and these config keys, or all."""
    best_iter = (run.summary.get("best") or {}).get("iter")
    known = run.summary | {"path": run.place, "best_iter": best_iter}
    config = {column(key): run.config.get(key) for key in (run.config if keys is None else keys)}
    marks = {"deviations": run.deviations} if run.deviations else {}
    return {fact: known.get(fact) for fact in _FACTS} | run.metrics | config | marks


def headline_metrics(runs: Sequence[Run]) -> list[str]:
    """What the runs monitor, and the same on their other splits."""
    monitors = dict.fromkeys(run.monitor or "train/loss" for run in runs)
    kinds = {monitor.partition("/")[2] for monitor in monitors}
    present = dict.fromkeys(name for run in runs for name in run.metrics)
    others = [name for name in present if name.partition("/")[2] in kinds and not name.startswith("train/")]
    return [name for name in dict.fromkeys([*monitors, *others]) if name in present]


def select(runs: list[Run], conditions: Iterable[str]) -> list[Run]:
    """Those that meet every condition, such as "optim.lr<0.01" or "status=finished"."""
    rows = [as_row(run) | {"run": run.name} for run in runs]
    tests = [_parse_condition(text, rows) for text in conditions] if runs else []
    return [run for run, row in zip(runs, rows, strict=True) if all(test(row) for test in tests)]


def _parse_condition(text: str, rows: list[Row]) -> Callable[[Row], bool]:
    if not (match := _CONDITION.fullmatch(text)):
        raise UsageError(f"--filter {text!r} is no comparison. Write it like 'optim.lr<0.01' or status=finished.")
    key, sign, typed = (part.strip() for part in match.groups())
    _, wanted = parse_override(f"value={typed}")
    _check_column(key, rows, "--filter")
    if sign in _ORDERS:
        if not _is_number(wanted):
            raise UsageError(f"--filter {text!r} compares with {wanted!r}. Give a number after {sign}.")
        return lambda row: _is_number(row.get(key)) and _ORDERS[sign](row[key], wanted)

    def equal(value: Any) -> bool:
        return value == wanted or (isinstance(value, str) and (value == typed or fnmatchcase(value, typed)))

    return lambda row: equal(row.get(key)) == (sign != "!=")


def _check_column(key: str, rows: list[Row], flag: str) -> None:
    if rows and key not in (known := {name for row in rows for name in row}):
        raise UsageError(f"{flag}: no run has {key!r}. {suggest(key, known)}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)


def order(rows: list[Row], runs: Sequence[Run], key: str | None, reverse: bool) -> list[int]:
    """The places of the rows, rising by `key`, or best first by a monitored metric. Rows without it come last."""
    modes = {run.monitor: run.summary.get("mode") for run in runs if run.monitor}
    if key is None:
        shared = len(modes) == 1 and any(row.get(next(iter(modes))) is not None for row in rows)
        key = next(iter(modes)) if shared else None
    if key is None:
        return list(range(len(rows)))[:: -1 if reverse else 1]
    _check_column(key, rows, "--sort")
    rising = not any(key.partition("/")[2] == name.partition("/")[2] and modes[name] == "max" for name in modes)
    values = [row.get(key) for row in rows]
    present = [place for place, value in enumerate(values) if value is not None]
    present.sort(
        key=lambda n: (0, values[n]) if _is_number(values[n]) else (1, str(values[n])), reverse=rising == reverse
    )
    return present + [place for place, value in enumerate(values) if value is None]


def seed_groups(runs: list[Run]) -> list[Row]:
    """For each `params_hash`: its count of runs, their metrics' means and sample deviations, and its config."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.summary.get("params_hash") or run.name].append(run)
    within = {key for members in groups.values() for key in differing_keys(members)}
    keys = [key for key in differing_keys(runs) if key not in {*within, "seed"}]
    rows = []
    for digest, members in groups.items():
        row: Row = {"params_hash": digest, "count": len(members)}
        row["finished"] = sum(run.status == "finished" for run in members)
        if any(run.deviations for run in runs):
            row["deviated"] = sum(bool(run.deviations) for run in members)
        for name in dict.fromkeys(name for run in members for name in run.metrics):
            if values := [value for run in members if (value := run.metrics.get(name)) is not None]:
                deviation = statistics.stdev(values) if len(values) > 1 else None
                row |= {name: statistics.fmean(values), f"{name} std": deviation, f"{name} count": len(values)}
        rows.append(row | {column(key): members[0].config.get(key) for key in keys})
    return rows
