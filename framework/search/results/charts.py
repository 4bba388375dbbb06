"""Studies in a report: how the search went, which parameters mattered, and parallel coordinates."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from framework.report.charts import Figure, axes, colour, text
from framework.report.formats import columns_of, show
from framework.run_folder.json_files import Row
from framework.search.algorithms import bayes
from framework.search.space.distributions import Choice, Distribution, Number
from framework.search.specs.study_file import Metric

_FEWEST_FOR_IMPORTANCES = 4
_MOST_LABELS = 8  # a parameter with more numbers than this gets a scale
_STATES = {"finished": (colour(0), "circle"), "pruned": (colour(8), "circle-open")}


def study_figures(record: Row) -> list[Figure]:
    trials = [trial for trial in record.get("trials", ()) if trial["state"] in _STATES and trial["score"] is not None]
    if not trials:
        return []
    metric, points = Metric(**record["metric"]), [trial["values"] for trial in trials]
    scales = {key: _scale([point.get(key) for point in points]) for key in columns_of(points)}
    figures = [_history(trials, metric)]
    evidence = [({key: t["values"].get(key) for key in scales}, metric.cost(t["score"])) for t in trials]
    varying = {key: scale for key, scale in scales.items() if scale.size != 1}
    if varying and len(trials) >= _FEWEST_FOR_IMPORTANCES:
        figures.append(_importances(bayes.importances(varying, evidence)))
    return [*figures, _parallel_coordinates(trials, scales, metric)] if scales else figures


def _scale(values: Sequence[Any]) -> Distribution:
    """Judged from the values themselves, because the file may have changed during the study."""
    distinct = list({repr(value): value for value in values}.values())
    if not all(type(value) in (int, float) for value in distinct):
        return Choice(distinct)
    low, high = min(distinct), max(distinct)
    return Choice(sorted(distinct)) if len(distinct) <= _MOST_LABELS else Number(low, high, log=0 < 30 * low < high)


def _history(trials: list[Row], metric: Metric) -> Figure:
    finished = [trial for trial in trials if trial["state"] == "finished"]
    best = itertools.accumulate((trial["score"] for trial in finished), lambda *two: min(two, key=metric.cost))
    line = {"x": [trial["trial"] for trial in finished], "y": list(best), "mode": "lines", "hoverinfo": "skip"}
    dots = {
        "x": [trial["trial"] for trial in trials],
        "y": [trial["score"] for trial in trials],
        "text": ["<br>".join([t["state"], *(text(f"{k}={show(v)}") for k, v in t["values"].items())]) for t in trials],
        "mode": "markers",
        "marker": dict(zip(("color", "symbol"), zip(*(_STATES[t["state"]] for t in trials), strict=True), strict=True)),
        "hovertemplate": "%{y:.5g} in trial %{x}, %{text}<extra></extra>",
    }
    data = [line | {"line": {"shape": "hv", "color": colour(1), "width": 1.5}}, dots]
    return {"title": f"{metric.name} by trial (hollow if pruned)", "data": data, "layout": axes("trial")}


def _importances(shares: dict[str, float]) -> Figure:
    bars = {"type": "bar", "orientation": "h", "x": list(shares.values()), "y": list(map(text, shares))}
    data = [bars | {"marker": {"color": colour(0)}, "hovertemplate": "%{x:.2f}<extra></extra>"}]
    layout = axes("share", yaxis={"autorange": "reversed", "type": "category"})
    return {"title": "Parameter importances", "data": data, "layout": layout, "fixed": True}


def _parallel_coordinates(trials: list[Row], scales: dict[str, Distribution], metric: Metric) -> Figure:
    """As plain lines. Plotly's own needs WebGL, which remote desktops often lack."""
    scores = [trial["score"] for trial in trials]
    columns = [(key, scale, [trial["values"].get(key) for trial in trials]) for key, scale in scales.items()]
    columns.append((metric.name, Number(min(scores), max(scores)), scores))
    labels, lines = [], []
    for across, (_, scale, _) in enumerate(columns):
        marks = scale.values if isinstance(scale, Choice) else [scale.at(n / 4) for n in range(5)]
        place = {"x": across, "xanchor": "left", "showarrow": False, "bgcolor": "rgba(255,255,255,0.8)"}
        labels += [place | {"y": _height(scale, mark), "text": text(show(mark)[:24] or "none")} for mark in marks]
    ranked = sorted(range(len(trials)), key=lambda n: metric.cost(scores[n]), reverse=True)
    for rank, n in enumerate(ranked, start=1):  # the best is drawn last, and darkest
        strength, best = (rank / len(ranked)) ** 3, rank == len(ranked)
        shade = colour(1) if best else f"rgba(37,99,235,{0.12 + 0.8 * strength:.2f})"
        lines.append(
            {
                "y": [_height(scale, values[n]) for _, scale, values in columns],
                "text": [text(f"trial {trials[n]['trial']}: {key}={show(values[n])}") for key, _, values in columns],
                "mode": "lines",
                "line": {"color": shade, "width": 3 if best else 1.5},
                "hoverinfo": "text",
            }
        )
    names = [text(key) for key, _, _ in columns]
    across_axis = {"tickvals": list(range(len(names))), "ticktext": names, "range": [-0.2, len(names) - 0.7]}
    layout = {"xaxis": across_axis | {"gridcolor": "#999"}, "yaxis": {"visible": False}, "annotations": labels}
    return {"title": "Parallel coordinates, with the best in orange", "data": lines, "layout": layout, "wide": True}


def _height(scale: Distribution, value: Any) -> float:
    place = scale.place(value)
    if isinstance(scale, Choice):
        return ((place or 0) + 0.5) / scale.size
    return math.nan if place is None else place
