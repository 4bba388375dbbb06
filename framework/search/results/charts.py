"""Studies in a report: how the search went, which parameters mattered, and parallel coordinates."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from framework.config.identity import FOLD
from framework.report.charts import Figure, text, whole_numbers
from framework.report.formats import columns_of, show
from framework.report.ranking import Standing
from framework.report.styles import GREY, Style
from framework.search.algorithms.planning import Trial
from framework.search.results.importances import FEWEST_SETTINGS, Importances, Settings, importances
from framework.search.results.table import Results
from framework.search.space.distributions import Choice, Distribution, Number

_MOST_LABELS = 8  # a parameter with more numbers than this gets a scale
_LINE = 28  # characters of a label
_INK = "#111827"


def study_figures(results: Results, names: Mapping[int, str], styles: Mapping[str, Style]) -> list[Figure]:
    """`names` has the run of each trial that is shown."""
    scored = [s for s in results.standings if s.score is not None and s.members[0].state in ("finished", "pruned")]
    if not scored:
        return []
    charts = _Charts(results, scored, names, styles)
    return [charts.history(), *_importances(results), *([charts.parallel_coordinates()] if charts.scales else [])]


def _importances(results: Results) -> list[Figure]:
    settings = Settings.of(results)
    if len(settings.parameters) < 2:
        return []
    figure: Figure = {"title": "Parameter importances", "data": [], "layout": {}, "fixed": True}
    found = importances(settings)
    if not found.shares:
        return [figure | {"note": _why_no_importances(settings, found)}]
    keys = list(dict.fromkeys([*found.shares, *settings.parameters]))
    bars = {
        **{"type": "bar", "orientation": "h", "marker": {"color": "#6b7280"}, "hoverinfo": "skip"},
        "x": [found.shares.get(key, 0) for key in keys],
        "y": list(map(_wrapped, keys)),
        "text": [f"{found.shares[key]:.0%}" if key in found.shares else "no effect found" for key in keys],
        **{"textposition": "outside", "cliponaxis": False},
    }
    across = {"title": {"text": "share explained"}, "range": [0, 1.1], "dtick": 0.25, "tickformat": ".0%"}
    layout = {"xaxis": across, "yaxis": {"autorange": "reversed", "type": "category"}}
    note = f"How much of the variation in score between {len(settings)} settings each parameter explains."
    note += " A parameter with no bar may still have an effect that these trials cannot tell from chance."
    if settings.unfinished:
        note += f" The {len(settings.unfinished)} that were pruned or failed count as worse than the others."
    if found.confounded:
        note += f" {_confounded(found)}"
    return [figure | {"data": [bars], "layout": layout, "note": note}]


def _why_no_importances(settings: Settings, found: Importances) -> str:
    count = len(settings)
    if count < FEWEST_SETTINGS:
        return f"It takes {FEWEST_SETTINGS} settings or more to tell which parameters matter, and {count} have ended."
    if len(set(settings.costs)) == 1 and not settings.unfinished:
        return "All settings have the same score, so no parameter has mattered."
    if found.confounded:
        return _confounded(found)
    return f"These {count} settings cannot tell which parameters matter: none explains their scores better than chance."


def _confounded(found: Importances) -> str:
    return f"{' and '.join(found.confounded)} changed together, so these trials cannot tell which of them matters."


class _Charts:
    """Draws the figures of one study."""

    def __init__(
        self, results: Results, scored: list[Standing[Trial]], names: Mapping[int, str], styles: Mapping[str, Style]
    ) -> None:
        assert results.metric is not None, "they have scores"
        self._results, self._metric, self._scored = results, results.metric, scored
        self._names, self._styles = names, styles
        points = [standing.members[0].values for standing in scored]
        keys = [key for key in columns_of(points) if not (results.repeats and key in ("seed", FOLD))]
        self.scales = {key: _scale([point.get(key) for point in points]) for key in keys}

    def _style(self, trial: Trial) -> Style:
        return self._styles.get(self._names[trial.number], GREY)

    @property
    def _winner(self) -> str:
        return f"{self._results.name_of_best()}, the winner"

    def history(self) -> Figure:
        """With repeats, a setting's mean stands at the last of its trials."""
        best, repeats, folds = self._results.best, self._results.repeats, self._results.folds
        full = [one for one in self._scored if best and one.can_win and len(one.members) == best.seeds]
        ends = sorted((max(trial.number for trial in one.members), one.score) for one in full)
        so_far = itertools.accumulate((score for _, score in ends), lambda *two: min(two, key=self._metric.cost))
        line = {"x": [end for end, _ in ends], "y": list(so_far), "mode": "lines", "name": "the best so far"}
        data: list[Figure] = [line | {"line": {"shape": "hv", "color": GREY.colour, "width": 1.5}, "hoverinfo": "skip"}]
        for standing in self._scored:
            shown = [trial for trial in standing.members if trial.number in self._names]
            data += [self._dot(trial) for trial in shown]
            if repeats and standing.can_win and shown:
                numbers = [trial.number for trial in standing.members]
                bar = {"x": [min(numbers), max(numbers)], "y": [standing.score] * 2, "mode": "lines"}
                hover = f"%{{y:.5g}}, the mean of {len(numbers)} {'trials' if folds else 'seeds'}<extra></extra>"
                wins = folds and standing is self._scored[0]
                bar |= {"line": {"color": _INK, "width": 7 if wins else 3}, "meta": self._names[shown[0].number]}
                data.append(bar | {"hovertemplate": hover} | ({"name": self._winner} if wins else {}))
        note = f"The {'thick bar' if folds else 'star'} is the winner, a hollow dot a pruned trial, "
        note += "and the grey line the best so far."
        if repeats:
            parts = "folds" if folds else "seeds"
            note += f" A black bar is the mean of one setting's {parts}, which is what the study ranks."
        layout = {"xaxis": whole_numbers("trial", self._results.trials[-1].number)}
        return {"title": f"{self._metric.name} by trial", "data": data, "layout": layout, "note": note}

    def _dot(self, trial: Trial) -> Figure:
        best = self._results.best
        wins = best is not None and trial is best.trial and not self._results.folds  # no single fold wins
        symbol = "star" if wins else "circle-open" if trial.state == "pruned" else "circle"
        facts = "<br>".join([trial.state, *(text(f"{key}={show(value)}") for key, value in trial.values.items())])
        return {
            **{"x": [trial.number], "y": [trial.score], "mode": "markers", "meta": self._names[trial.number]},
            "marker": {"color": self._style(trial).colour, "symbol": symbol, "size": 16 if wins else 8},
            "hovertemplate": f"%{{y:.5g}} in trial %{{x}}, {facts}<extra></extra>",
        } | ({"name": self._winner} if wins else {})

    def parallel_coordinates(self) -> Figure:
        """As plain lines. Plotly's own needs WebGL, which remote desktops often lack."""
        scores = [standing.score or 0 for standing in self._scored]
        columns: list[tuple[str, Distribution, list[Any]]] = [
            (k, scale, [s.members[0].values.get(k) for s in self._scored]) for k, scale in self.scales.items()
        ]
        score_scale = Number(min(scores), max(scores)) if len(set(scores)) > 1 else Choice(scores[:1])
        columns.append(
            (f"mean {self._metric.name}" if self._results.repeats else self._metric.name, score_scale, scores)
        )
        labels, lines = [], []
        for across, (_, scale, _) in enumerate(columns):
            marks = scale.values if isinstance(scale, Choice) else [scale.at(n / 4) for n in range(5)]
            place = {"x": across, "xanchor": "left", "align": "left", "showarrow": False, "bgcolor": "#fffc"}
            labels += [place | {"y": _height(scale, mark), "text": _wrapped(show(mark) or "none")} for mark in marks]
        for n, standing in reversed(list(enumerate(self._scored))):  # the best is drawn last, and so on top
            trial, wins = standing.members[0], n == 0 and standing.can_win
            if trial.number in self._names:
                line = {
                    "y": [_height(scale, values[n]) for _, scale, values in columns],
                    "text": [text(f"trial {trial.number}: {key}={show(values[n])}") for key, _, values in columns],
                    "line": self._style(trial).line | {"width": 5 if wins else 1.5},
                    "opacity": 0.35 + 0.65 * (1 - n / len(scores)) ** 2,
                    **{"mode": "lines", "hoverinfo": "text", "meta": self._names[trial.number]},
                }
                is_named = self._names[trial.number] in self._styles
                lines.append(line | ({"name": self._winner if wins else f"trial {trial.number}"} if is_named else {}))
        names = [_wrapped(key) for key, _, _ in columns]
        across_axis = {"tickvals": list(range(len(names))), "ticktext": names, "range": [-0.2, len(names) - 0.7]}
        layout = {"xaxis": across_axis | {"gridcolor": "#999"}, "yaxis": {"visible": False}, "annotations": labels}
        note = "Each line is one setting. The thick one is the winner, and fainter ones did worse."
        return {"title": "Parallel coordinates", "data": lines, "layout": layout, "wide": True, "note": note}


def _wrapped(label: str) -> str:
    return "<br>".join(map(text, textwrap.wrap(label, _LINE)))


def _scale(values: Sequence[Any]) -> Distribution:
    """Judged from the values themselves, because the file may have changed during the study."""
    distinct = list({repr(value): value for value in values}.values())
    if not all(type(value) in (int, float) for value in distinct):
        return Choice(distinct)
    low, high = min(distinct), max(distinct)
    return Choice(sorted(distinct)) if len(distinct) <= _MOST_LABELS else Number(low, high, log=0 < 30 * low < high)


def _height(scale: Distribution, value: Any) -> float:
    place = scale.place(value)
    if isinstance(scale, Choice):
        return ((place or 0) + 0.5) / scale.size
    return math.nan if place is None else place
