"""Runs as rows: their columns, filtered and sorted."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

from framework.config.overrides import parse_override
from framework.errors import UsageError, suggest
from framework.report.runs import Goal, Run
from framework.run_folder.json_files import Row

_FACTS = ("path", "status", "iter", "total_iters", "samples", "params_hash", "best_iter")
_OF_FORKS = ("parent", "forked_at")
MEAN = "mean of seeds"
_CONDITION = re.compile(r"(.+?)(==|!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def column(key: str) -> str:
    """A config key's name in a table."""
    return f"config.{key}" if key in (*_FACTS, "run", "progress", "count", "deviations", *_OF_FORKS) else key


def as_row(run: Run, keys: Iterable[str] | None = None) -> Row:
    """Its facts, its metrics at the evaluation that it reports, and these config keys, or all."""
    known = run.summary | {"path": run.place, "best_iter": run.best_iteration}
    config = {column(key): run.config.get(key) for key in (run.config if keys is None else keys)}
    marks: Row = {"deviations": run.deviations} if run.deviations else {}
    marks |= family_of(run)
    added: Row = {"at": run.evaluation if run.metrics else None}  # a user's own key of such a name takes its place
    if run.fold is not None:
        added["fold"] = run.fold
    if run.changes:
        added["changes"] = "; ".join(f"{key}: {run.shown(key)}" for key in run.changed_keys)
    marks |= {MEAN: run.entry.mean} if run.entry and run.entry.mean is not None else {}
    return {fact: known.get(fact) for fact in _FACTS} | added | run.metrics | config | marks


def family_of(run: Run) -> Row:
    return {"parent": run.ancestors[0].name, "forked_at": run.ancestors[0].iteration} if run.ancestors else {}


def shared_goal(runs: Sequence[Run]) -> Goal | None:
    goals = {run.goal for run in runs if run.goal}
    return goals.pop() if len(goals) == 1 else None


def headline_metrics(runs: Sequence[Run]) -> list[str]:
    """What the runs are ranked by and monitor, and the same on their other splits."""
    ranked_by = [run.goal.metric for run in runs if run.goal]
    monitors = dict.fromkeys(
        [*ranked_by, *(run.monitor or "train/loss" for run in runs if run.monitor or not run.goal)]
    )
    kinds = {monitor.partition("/")[2] for monitor in monitors}
    present = dict.fromkeys(name for run in runs for name in run.metrics)
    others = [name for name in present if name.partition("/")[2] in kinds and not name.startswith("train/")]
    return [name for name in dict.fromkeys([*monitors, *others]) if name in present]


def choose_metrics(runs: Sequence[Run], asked: Sequence[str], sort: str | None = None) -> dict[str, bool | None]:
    """Those to show, each with whether higher is better, if it was asked for like "val/gap:min"."""
    present, chosen = {name for run in runs for name in run.metrics}, dict[str, bool | None]()
    for text in asked or headline_metrics(runs):
        name, _, mode = text.rpartition(":") if text.endswith((":max", ":min")) else (text, "", "")
        if runs and name not in present:
            is_latest = any(name in (run.summary.get("last") or ()) for run in runs)
            hint = "The best evaluation lacks it, so add --at last." if is_latest else suggest(name, present)
            raise UsageError(f"--metric: no run has {name!r}. {hint}")
        chosen[name] = mode == "max" if mode else None
    return chosen | ({sort: None} if sort and sort in present and sort not in chosen else {})


def evaluation_of(metric: str, runs: Sequence[Run]) -> str | None:
    """Which evaluation its values are from. That is "best or last" if only some of the runs have a best."""
    return " or ".join(sorted({run.evaluation_of(metric) for run in runs if metric in run.metrics})) or None


def header_of(metric: str, runs: Sequence[Run]) -> str:
    return f"{metric} ({at})" if (at := evaluation_of(metric, runs)) else metric


def select(runs: list[Run], conditions: Iterable[str], may_be_early: bool = False) -> list[Run]:
    """Those that meet every condition, such as "optim.lr<0.01". If it `may_be_early`, a metric may be yet to come."""
    rows = [as_row(run) | {"run": run.name} for run in runs]
    tests = [_parse_condition(text, [] if may_be_early else rows) for text in conditions]
    return [run for run, row in zip(runs, rows, strict=True) if all(test(row) for test in tests)]


def _parse_condition(text: str, rows: list[Row]) -> Callable[[Row], bool]:
    if not (match := _CONDITION.fullmatch(text)):
        raise UsageError(f"--filter {text!r} is not a comparison. Write it like 'optim.lr<0.01' or status=finished.")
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


def is_finite(value: Any) -> TypeGuard[float]:
    return _is_number(value) and math.isfinite(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)


def order(rows: list[Row], runs: Sequence[Run], key: str | None, reverse: bool) -> list[int]:
    """The places of the rows, rising by `key`, or best first by a monitored metric. Rows without it come last."""
    goals, shared = {run.goal for run in runs if run.goal}, shared_goal(runs)
    if key is None and shared and any(row.get(shared.metric) is not None for row in rows):
        key = shared.metric
    if key is None:
        return list(range(len(rows)))[:: -1 if reverse else 1]
    _check_column(key, rows, "--sort")
    kind = (shared.metric if shared and key == MEAN else key).partition("/")[2]
    rising = not any(goal.maximize and kind == goal.metric.partition("/")[2] for goal in goals)
    values = [row.get(key) for row in rows]
    present = [place for place, value in enumerate(values) if value is not None]
    present.sort(
        key=lambda n: (0, values[n]) if _is_number(values[n]) else (1, str(values[n])), reverse=rising == reverse
    )
    return present + [place for place, value in enumerate(values) if value is None]
