"""Runs' curves as Plotly figures. A trace's `meta` is the name of its run."""

import html
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framework.report.averages import Method, coarsened, stretch_for
from framework.report.columns import Curve, read_columns
from framework.report.failures import failure_of
from framework.report.runs import Run
from framework.report.styles import Style
from framework.run_folder.curves import SKIPPED, BestSoFar

Figure = dict[str, Any]

_POINTS_A_CHART, _POINTS_A_CURVE = 20_000, 2_000
_POINTS_A_MEAN = (100, 500)  # at least and at most, from each of its runs
_FEW_POINTS = 30  # which each get a marker


@dataclass(frozen=True)
class Curves:
    sections: dict[str, list[Figure]]
    clocks: dict[str, dict[str, list[list[float]]]]  # for each run, its samples and its seconds at some iterations


def text(value: object) -> str:
    """Plotly reads tags in a label, and %{...} in what it shows on hovering."""
    return html.escape(str(value), quote=False).replace("%{", "%&#123;")


def axes(across: str, **layout: Any) -> Figure:
    return {"xaxis": {"title": {"text": text(across)}}, **layout}


def whole_numbers(title: str, highest: int) -> Figure:
    """An axis that counts from 0."""
    step = next(n * 10**power for power in range(9) for n in (1, 2, 5) if highest <= 10 * n * 10**power)
    return {"title": {"text": title}, "tick0": 0, "dtick": step, "tickformat": "d", "zeroline": False}


def thin(curve: Curve, most: int) -> Curve:
    """Both ends, and of each stretch the lowest point, the highest, and the first NaN: so no spike or gap is lost."""
    if len(curve) <= most:
        return curve
    kept, start = [0, len(curve) - 1], 0
    for stretch in np.array_split(curve[:, 1], most // 2 - 1):
        gaps = np.isnan(stretch)
        places = [np.nanargmin(stretch), np.nanargmax(stretch)] if not gaps.all() else []
        kept += [start + int(place) for place in places + ([gaps.argmax()] if gaps.any() else [])]
        start += len(stretch)
    return curve[np.unique(kept)]


def _means(curve: Curve, most: int) -> Curve:
    """For smoothing, which would get from the extremes the middle of their range."""
    finite = curve[np.isfinite(curve[:, 1])]
    starts = np.unique(np.linspace(0, len(finite), most // 4, endpoint=False).astype(int))
    return np.add.reduceat(finite, starts) / np.diff(starts, append=len(finite))[:, None] if len(finite) else finite


class Mark(NamedTuple):
    iteration: int
    label: str
    symbol: str


def marks_of(run: Run, skipped: Sequence[int]) -> list[Mark]:
    """Where it skipped a spike, left its parent, changed its stage, and was resumed."""
    marks, forked_at = [Mark(iteration, "skipped a spike", "triangle-up-open") for iteration in skipped], 0
    if run.ancestors:
        forked_at = run.ancestors[0].iteration
        marks.append(Mark(forked_at, f"forked from {text(run.ancestors[0].name)}", "triangle-right"))
    for number, end in enumerate(run.summary.get("stages") or (), start=1):
        if end["iter"] < run.summary["iter"]:
            marks.append(Mark(end["iter"], f"stage {number} begins", "square-open"))
    launches = run.record.get("launches", [])
    for before, launch in zip([None, *launches], launches, strict=False):
        if launch["iter"] <= forked_at:  # the first launch, or one of the parent's or on the way to the fork
            continue
        if before and before["processes"] != launch["processes"]:
            label = f"resumed, {before['processes']} → {launch['processes']} processes"
            marks.append(Mark(launch["iter"], label, "diamond"))
        else:
            marks.append(Mark(launch["iter"], "resumed", "circle-open"))
    return sorted(marks)  # by iteration, as the page's other axes need


def curve_charts(
    runs: Sequence[Run], styles: Mapping[str, Style], headline: Sequence[str], methods: Sequence[Method] = ()
) -> Curves:
    """The runs of `methods` are averaged, whether or not they are among the `runs` that are drawn one by one."""
    most = min(_POINTS_A_CHART // max(len(runs), 1), _POINTS_A_CURVE)
    most_to_average = int(np.clip(_POINTS_A_CHART // max(sum(len(one.members) for one in methods), 1), *_POINTS_A_MEAN))
    clocks, of_runs = {}, dict[str, dict[str, list[Figure]]]()
    to_average = defaultdict[str, list[Figure]](list)

    def read(run: Run) -> dict[str, Curve]:
        curves = read_columns(run.folder.metrics, BestSoFar(run.monitor, run.summary.get("mode")))
        clocks[run.name] = _clocks(curves, most // 2)
        curves.pop("samples", None)
        skipped = curves.pop(SKIPPED, np.zeros((0, 2)))[:most, 0].astype(int).tolist()
        if run.name in styles:
            of_runs[run.name] = _run_traces(run, styles, curves, skipped, most)
        return curves

    for method in methods:  # one at a time, so that few runs' whole curves are in memory
        members = {run.name: read(run) for run in method.members}
        for name in dict.fromkeys(name for curves in members.values() for name in curves):
            found = {run: curves[name] for run, curves in members.items() if name in curves}
            stretch = stretch_for(list(found.values()), most_to_average)
            to_average[name] += [
                _points(coarsened(curve, stretch)) | {"run": run, "stretch": stretch} for run, curve in found.items()
            ]
    traces = defaultdict[str, list[Figure]](list)
    for run in runs:
        if run.name not in of_runs:
            read(run)
        for name, drawn in of_runs[run.name].items():
            traces[name] += drawn
    main, later = list(dict.fromkeys([*headline, "train/loss"])), [f"best/{name}" for name in headline[1:]]
    first = [*main, *later, "time/samples_per_second"]
    sections: dict[str, list[Figure]] = {"Main curves": [], "Evaluation": [], "Training": [], "Throughput": []}
    for name in sorted(traces | to_average, key=lambda name: first.index(name) if name in first else len(first)):
        if name in first or not name.startswith("best/"):
            section = {"train": "Training", "time": "Throughput"}.get(name.partition("/")[0], "Evaluation")
            is_noisy = not name.startswith(("best/", "train/lr"))
            figure = {"title": name, "data": traces[name], "layout": {}, "curves": True, "smooths": is_noisy}
            if name in to_average:
                figure["toAverage"] = to_average[name]
            sections["Main curves" if name in main else section].append(figure)
    return Curves({section: figures for section, figures in sections.items() if figures}, clocks)


def _run_traces(
    run: Run, styles: Mapping[str, Style], curves: Mapping[str, Curve], skipped: Sequence[int], most: int
) -> dict[str, list[Figure]]:
    marks, style, traces = marks_of(run, skipped), styles[run.name], dict[str, list[Figure]]()
    # While one of these is shown, the page leaves out what the fork shares with it.
    shared = [[one.name, one.iteration] for one in run.ancestors if one.is_at_hand and one.name in styles]
    for name, curve in curves.items():
        drawn = _traces(run.name, style, curve, most, marks)
        traces[name] = [trace | {"ancestors": shared} for trace in drawn] if shared else drawn
    if (failure := failure_of(run)) and failure.iteration:
        traces.setdefault("train/loss", []).append(_crosses(run.name, style, [failure.iteration], "diverged"))
    return traces


def _clocks(curves: Mapping[str, Curve], most: int) -> dict[str, list[list[float]]]:
    """The time is that of the steps alone, without evaluating, saving and waiting to be resumed."""
    none = np.zeros((0, 2))
    samples, steps = (np.concatenate([[[0, 0]], curves.get(name, none)]) for name in ("samples", "time/step"))
    seconds = np.cumsum(np.diff(steps[:, 0], prepend=0) * np.nan_to_num(steps[:, 1]))
    clocks = {"samples": samples, "time": np.column_stack([steps[:, 0], seconds.round(4)])}
    return {
        name: clock[np.unique(np.linspace(0, len(clock) - 1, most).round().astype(int))].T.tolist()
        for name, clock in clocks.items()
    }


def _points(curve: Curve) -> Figure:
    values = [None if np.isnan(value) else float(f"{value:.6g}") for value in curve[:, 1]]
    return {"x": curve[:, 0].astype(int).tolist(), "y": values}


def _traces(run: str, style: Style, whole: Curve, most: int, marks: list[Mark]) -> list[Figure]:
    curve = thin(whole, most)
    gaps = np.isnan(curve[:, 1])
    is_alone = ~gaps & np.r_[True, gaps[:-1]] & np.r_[gaps[1:], True]  # and so on no line
    line = _points(curve) | {
        "mode": "lines+markers" if len(curve) < _FEW_POINTS or is_alone.any() else "lines",
        "line": style.line | {"width": 1.5},
        "marker": {
            "size": 5 if len(curve) < _FEW_POINTS or not gaps.any() else (5 * is_alone).tolist(),
            "symbol": style.symbol,
        },
        "hovertemplate": f"{text(run)}<br>%{{y:.5g}} at %{{x}}<extra></extra>",
        "name": text(run),
        "meta": run,
    }
    traces = [line | ({"means": _points(_means(whole, most))} if len(curve) < len(whole) else {})]
    if marks and not gaps.all():
        traces.append(_marks(run, style, marks))
    if gaps.any():
        traces.append(_crosses(run, style, curve[gaps, 0].astype(int).tolist(), "not finite"))
    return traces


def _marks(run: str, style: Style, marks: list[Mark]) -> Figure:
    """The page sets them on the line before them, wherever smoothing and the axes put that."""
    iterations, labels, symbols = map(list, zip(*marks, strict=True))
    return {
        "x": iterations,
        "legendgroup": "marks",
        "text": labels,
        "mode": "markers",
        "marker": {"color": style.colour, "size": 11, "symbol": symbols, "line": {"width": 1.5}},
        "hovertemplate": f"{text(run)}<br>%{{text}} at %{{x}}<extra></extra>",
        "meta": run,
    }


def _crosses(run: str, style: Style, iterations: list[int], label: str) -> Figure:
    """Along the chart's top, on a second axis that runs from 0 to 1."""
    return {
        "x": iterations,
        "y": [0.96] * len(iterations),
        "yaxis": "y2",
        "mode": "markers",
        "marker": {"color": style.colour, "size": 10, "symbol": "x"},
        "hovertemplate": f"{text(run)}<br>{label} at %{{x}}<extra></extra>",
        "meta": run,
    }
