"""The table for a paper: a row for each method, with its means over seeds and folds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from framework.errors import abridge
from framework.report.baselines import find_baselines
from framework.report.directions import is_higher_better
from framework.report.estimates import CONFIDENCE, deviation, mean, paired_difference
from framework.report.groups import FORKED_AT, Group, group_runs, label_text
from framework.report.listing import ranked
from framework.report.runs import Run, differing_keys
from framework.report.tables import choose_metrics, column, evaluation_of, header_of, order
from framework.run_folder.json_files import Row

INCOMPLETE = "†"
_OWN = ("name", "finished", "lacks", "at", "deviated", "baseline")  # columns, which a config may have as keys too


class Cell(NamedTuple):
    text: str
    bold: bool = False


@dataclass(frozen=True)
class TableOptions:
    by: Sequence[str] = ()
    pool: Sequence[str] = ()
    metrics: Sequence[str] = ()  # each may end in ":max" or ":min"
    baseline: str | None = None
    digits: int | None = None  # after the point
    sort: str | None = None
    reverse: bool = False
    aligns_digits: bool = True  # or else each mean has four significant ones, unless `digits` is given


@dataclass
class PaperTable:
    groups: list[Group]
    records: list[Row]  # with every digit, for a program
    header: list[str]
    rows: list[list[Cell]]
    label_count: int  # of the columns that name a row
    notes: list[str] = field(default_factory=list)

    def add_column(self, title: str, cells: Sequence[Cell]) -> None:
        self.header.append(title)
        for row, cell in zip(self.rows, cells, strict=True):
            row.append(cell)


def paper_table(runs: Sequence[Run], options: TableOptions | None = None) -> PaperTable:
    options = options or TableOptions()
    follows_searches = options.sort is None and any(run.entry for run in runs)
    in_order = ranked(list(runs), reverse=options.reverse) if follows_searches else runs
    groups = group_runs(in_order, options.by, options.pool)
    metrics = choose_metrics(runs, options.metrics, options.sort)
    found = find_baselines(groups, options.baseline) if options.baseline and groups else [None] * len(groups)
    records = _records(groups, found, list(metrics), metrics_are_chosen=bool(options.metrics))
    places = range(len(groups)) if follows_searches else order(records, runs, options.sort, options.reverse)
    groups, records = [groups[place] for place in places], [records[place] for place in places]
    baselines = [found[place] for place in places]

    keys = list(dict.fromkeys(key for group in groups for key in group.labels))
    labels = [[Cell(label_text(group.labels.get(key))) for key in keys] for group in groups]
    table = PaperTable(groups, records, keys, labels, len(keys))
    table.add_column("n", [Cell(_count(group)) for group in groups])
    for metric, said in metrics.items():
        digits = options.digits
        if digits is None and options.aligns_digits:
            digits = _digits([record.get(metric) for record in records])
        maximize = is_higher_better(metric, runs) if said is None else said
        table.add_column(
            header_of(metric, [run for group in groups for run in group.counted]),
            _means(table, metric, maximize, digits),
        )
        if options.baseline:
            cells = [
                Cell("baseline" if baseline is group else _difference(record, metric, digits))
                for group, baseline, record in zip(groups, baselines, records, strict=True)
            ]
            table.add_column(f"difference [{CONFIDENCE:.0%} CI]", cells)
    for group, record, baseline in zip(groups, records, baselines, strict=True):
        table.notes += _notes_on(group, record, list(metrics))
        if options.baseline and baseline is not group:
            table.notes += _notes_on_pairs(group, baseline)
    if unfinished := [f'"{group.name}"' for group in groups if not group.counted]:
        table.notes.append(f"{INCOMPLETE} No run has finished for {abridge(unfinished, 4)}.")
    if unbuilt := [run.name for run in runs if not run.config]:
        table.notes.append(f"No row has {abridge(unbuilt, 4)}, which did not begin to train.")
    return table


def _records(
    groups: list[Group], baselines: Sequence[Group | None], metrics: list[str], metrics_are_chosen: bool
) -> list[Row]:
    runs = [run for group in groups for run in group.runs]
    within = {key for group in groups for key in differing_keys(group.runs)}
    keys = [key for key in differing_keys(runs) if key not in {*within, "seed"}]
    any_deviates, records = any(run.deviations for run in runs), []
    for group, baseline in zip(groups, baselines, strict=True):
        first = group.runs[0]
        record: Row = {"name": group.name, "params_hash": first.summary.get("params_hash"), "count": len(group.cells)}
        record |= {"finished": len(group.counted), "lacks": "; ".join(group.gaps) or None}
        record["at"] = evaluation_of(metrics[0], group.counted) if metrics else None
        if first.forked_at:
            record[FORKED_AT] = first.forked_at
        if any_deviates:
            record["deviated"] = sum(bool(run.deviations) for run in group.counted)
        if baseline:
            record["baseline"] = baseline.name
        others = [] if metrics_are_chosen else [name for run in group.counted for name in run.metrics]
        for metric in dict.fromkeys([*metrics, *others]):
            record |= _figures(group, metric, baseline if metric in metrics else None)
        values = {key: first.shown(key) for key in keys} | group.labels
        values.pop(FORKED_AT, None)
        records.append(record | {f"config.{key}" if key in _OWN else column(key): values[key] for key in values})
    return records


def _figures(group: Group, metric: str, baseline: Group | None) -> Row:
    if not (scores := group.scores(metric)):
        return {}
    figures: Row = {metric: mean(scores), f"{metric} std": deviation(scores), f"{metric} count": len(scores)}
    if baseline is None or baseline is group or not group.has_folds_of(baseline):
        return figures
    if gain := paired_difference(scores, baseline.scores(metric), group.folds):
        low, high = (None, None) if gain.margin is None else (gain.mean - gain.margin, gain.mean + gain.margin)
        figures |= {f"{metric} difference": gain.mean, f"{metric} low": low, f"{metric} high": high}
        figures[f"{metric} pairs"] = gain.pairs
    return figures


def _count(group: Group) -> str:
    return f"{len(group.cells)}{INCOMPLETE if group.gaps else ''}"


def _digits(means: Sequence[float | None]) -> int:
    """The same for a whole column: four significant ones for its largest mean, and at least two for its smallest."""
    sizes = [math.floor(math.log10(abs(value))) for value in means if value] or [0]
    return min(max(3 - max(sizes), 1 - min(sizes), 0), 12)


def _number(value: float, digits: int | None, significant: int = 4, sign: str = "") -> str:
    return f"{value:{sign}.{significant}g}" if digits is None else f"{value:{sign}.{digits}f}"


def _means(table: PaperTable, metric: str, maximize: bool | None, digits: int | None) -> list[Cell]:
    best, cells = set() if maximize is None else _best(table, metric, maximize, digits), []
    for place, record in enumerate(table.records):
        text = _number(record[metric], digits) if metric in record else ""
        if (spread := record.get(f"{metric} std")) is not None:
            text += f" ± {_number(spread, digits, significant=2)}"
        if (count := record.get(f"{metric} count", record["count"])) != record["count"]:
            text += f" (n={count}){INCOMPLETE}"
        cells.append(Cell(text, place in best))
    return cells


def _best(table: PaperTable, metric: str, maximize: bool, digits: int | None) -> set[int]:
    """The rows that print the best mean of those with the same data, fold and baseline, unless they lack runs."""
    rivals, best = defaultdict[object, dict[int, float]](dict), set[int]()
    split, records = metric.partition("/")[0], table.records
    data = {
        place: (group.counted[0].summary.get("data_digests") or {}).get(split)
        for place, group in enumerate(table.groups)
        if metric in records[place]
    }
    for place, digest in data.items():
        contest = (
            digest if all(data.values()) else None,
            _how_scored(table.groups[place].counted[0], metric),
            table.groups[place].labels.get("fold"),
            records[place].get("baseline"),
        )
        rivals[contest][place] = float(_number(records[place][metric], digits))
    for means in rivals.values():
        top = (max if maximize else min)(means.values())
        best |= {place for place, value in means.items() if value == top and len(means) > 1}
    return {n for n in best if not records[n]["lacks"] and records[n][f"{metric} count"] == records[n]["count"]}


def _how_scored(run: Run, metric: str) -> str:
    """Beside the data's files, what makes a score one of another kind."""
    split, _, name = metric.partition("/")
    keys = ("eval.max_batches", f"data.evaluate.{split}.targets", *(("criterion", "dpo") if name == "loss" else ()))
    chosen = {key: value for key, value in run.config.items() if f"{key}.".startswith(tuple(f"{k}." for k in keys))}
    return repr((sorted(chosen.items(), key=repr), (run.summary.get("data_digests") or {}).get("folds")))


def _difference(record: Row, metric: str, digits: int | None) -> str:
    if f"{metric} difference" not in record:
        return ""
    gain, low, high = (record[f"{metric} {name}"] for name in ("difference", "low", "high"))
    text = _number(gain, digits, sign="+")
    if low is not None:
        text += f" [{_number(low, digits, sign='+')}, {_number(high, digits, sign='+')}]"
    return text + (f" (n={pairs})" if (pairs := record[f"{metric} pairs"]) != record["count"] else "")


def _notes_on(group: Group, record: Row, metrics: list[str]) -> list[str]:
    notes = [group.note] if group.note else []
    if group.gaps and group.counted:
        notes.append(f"{INCOMPLETE} {group.name} lacks: {abridge(group.gaps, 6)}.")
    for metric in metrics:
        has_metric = any(metric in run.metrics for run in group.counted)
        if has_metric and (missing := record["count"] - record.get(f"{metric} count", 0)):
            notes.append(f"{INCOMPLETE} {group.name} has {missing} run(s) with no finite {metric}.")
    if twins := [run.name for runs in group.cells.values() if len(runs) > 1 for run in runs]:
        notes.append(
            f"In {group.name}, runs with the same seed and fold count once, by their mean: {abridge(twins, 4)}."
        )
    if record.get("deviated"):
        notes.append(f"{group.name} has {record['deviated']} run(s) with deviations.")
    return notes


def _notes_on_pairs(group: Group, baseline: Group | None) -> list[str]:
    if baseline is None:
        return [f"No row of the baseline is otherwise like {group.name}."]
    if not group.cells:
        return []
    shared = group.cells.keys() & baseline.cells.keys()
    if baseline.cells and not group.has_folds_of(baseline):
        return [f"{group.name} has other folds than {baseline.name}, so their runs cannot be paired."]
    if not shared:
        return [f"{group.name} and {baseline.name} have no finished runs with the same seed and fold to pair."]
    notes = []
    if len(shared) < max(len(group.cells), len(baseline.cells)):
        notes.append(f"{group.name} is compared with {baseline.name} on the {len(shared)} run(s) that both have.")
    if len({fold for _, fold in shared} if group.folds else shared) < 2:
        notes.append(f"An interval for {group.name} needs at least two {'folds' if group.folds else 'seeds'}.")
    return notes
