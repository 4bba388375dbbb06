"""Runs' curves as Plotly figures."""

import html
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.report.columns import Curve, read_columns
from framework.report.runs import Run
from framework.run_folder.curves import BestSoFar

Figure = dict[str, Any]

_COLOURS = (
    "#2563eb",
    "#ea580c",
    "#16a34a",
    "#9333ea",
    "#dc2626",
    "#0891b2",
    "#ca8a04",
    "#db2777",
    "#4b5563",
    "#65a30d",
)
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_POINTS_A_CHART, _POINTS_A_CURVE = 20_000, 2_000


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def text(value: object) -> str:
    """Plotly reads tags in a label, and %{...} in what it shows on hovering."""
    return html.escape(str(value), quote=False).replace("%{", "%&#123;")


def thin(curve: Curve, most: int) -> Curve:
    """The lowest and the highest point of each stretch, so that no spike is lost, and both ends."""
    if len(curve) <= most:
        return curve
    kept, start = [0, len(curve) - 1], 0
    for stretch in np.array_split(curve[:, 1], most // 2 - 1):
        kept += [start + int(stretch.argmin()), start + int(stretch.argmax())]
        start += len(stretch)
    return curve[np.unique(kept)]


def read_thinned(run: Run, most: int) -> dict[str, Curve]:
    curves = read_columns(run.folder.metrics, BestSoFar(run.monitor, run.summary.get("mode")))
    return {name: thin(curve, most) for name, curve in curves.items()}


def resumes(run: Run) -> list[tuple[int, str, bool]]:
    """Each later launch: where it began, what to call it, and whether the process count changed."""
    launches, found = run.launches, []
    for before, launch in zip([None, *launches], launches, strict=False):
        changed = before is not None and before["processes"] != launch["processes"]
        if launch["iter"]:
            label = (
                f"resumed, {before['processes']} → {launch['processes']} processes" if before and changed else "resumed"
            )
            found.append((launch["iter"], label, changed))
    return found


def curve_charts(runs: Sequence[Run], headline: Sequence[str]) -> dict[str, list[Figure]]:
    """By section. A trace's `meta` is its run's number."""
    most = min(_POINTS_A_CHART // len(runs), _POINTS_A_CURVE)
    traces: dict[str, list[Figure]] = defaultdict(list)
    for number, run in enumerate(runs):
        marks = resumes(run)
        for name, curve in read_thinned(run, most).items():
            traces[name] += [_line(number, run, curve), *([_marks(number, run, curve, marks)] if marks else [])]
    first = [*headline, *(f"best/{name}" for name in headline[1:]), "train/loss", "time/samples_per_second"]
    sections: dict[str, list[Figure]] = {"Evaluation": [], "Training": [], "Throughput": []}
    for name in sorted(traces, key=lambda name: first.index(name) if name in first else len(first)):
        if name in first or not name.startswith("best/"):
            section = {"train": "Training", "time": "Throughput"}.get(name.partition("/")[0], "Evaluation")
            sections[section].append({"title": name, "data": traces[name], "layout": axes("iteration")})
    return {section: figures for section, figures in sections.items() if figures}


def axes(across: str, **layout: Any) -> Figure:
    return {"xaxis": {"title": {"text": text(across)}}, **layout}


def _line(number: int, run: Run, curve: Curve) -> Figure:
    return {
        "x": curve[:, 0].astype(int).tolist(),
        "y": [float(f"{value:.6g}") for value in curve[:, 1]],
        "mode": "lines+markers" if len(curve) < 30 else "lines",
        "line": {"color": colour(number), "width": 1.5, "dash": _DASHES[number // len(_COLOURS) % len(_DASHES)]},
        "marker": {"size": 4},
        "hovertemplate": f"{text(run.name)}<br>%{{y:.5g}} at %{{x:,d}}<extra></extra>",
        "meta": number,
    }


def _marks(number: int, run: Run, curve: Curve, marks: list[tuple[int, str, bool]]) -> Figure:
    iterations, labels, changed = map(list, zip(*marks, strict=True))
    symbols = ["diamond" if change else "circle-open" for change in changed]
    return {
        "x": iterations,
        "y": np.interp(iterations, curve[:, 0], curve[:, 1]).tolist(),
        "text": labels,
        "mode": "markers",
        "marker": {"color": colour(number), "size": 11, "symbol": symbols, "line": {"width": 1.5}},
        "hovertemplate": f"{text(run.name)}<br>%{{text}} at %{{x:,d}}<extra></extra>",
        "meta": number,
    }
