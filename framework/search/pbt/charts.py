"""A population in a report: the scores, the family tree and the winner's schedule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framework.report.charts import Figure, text, whole_numbers
from framework.report.formats import show
from framework.report.styles import GREY, Style
from framework.search.pbt.evolution import Turn

Height = Callable[[Turn], Any]


def population_figures(
    turns: Sequence[Turn], line: Sequence[Turn], metric: str, names: Mapping[int, str], styles: Mapping[str, Style]
) -> list[Figure]:
    """`line` is the winner's ancestry. `names` has the run of each member that is shown."""
    by_place, winner = {(turn.round, turn.member): turn for turn in turns}, line[-1].member

    def of_member(member: int, height: Height, shape: str) -> list[Figure]:
        """Each turn hangs on the one whose state it took."""
        own, style = [turn for turn in turns if turn.member == member], styles.get(names[member], GREY)
        edges = [(by_place[turn.round - 1, turn.parent], turn) for turn in own if turn.parent is not None]
        links = {
            "x": [x for parent, child in edges for x in (parent.round, child.round, None)],
            "y": [y for parent, child in edges for y in (height(parent), height(child), None)],
            **{"mode": "lines", "line": style.line | {"width": 1, "shape": shape}, "hoverinfo": "skip", "opacity": 0.6},
        }
        dots = {"marker": {"color": style.colour, "symbol": style.symbol, "size": 6}, "name": f"member {member}"}
        return [trace | {"meta": names[member]} for trace in (links, _dots(own, height, metric) | dots)]

    def figure(title: str, height: Height, shape: str = "linear", /, **yaxis: Any) -> Figure:
        data = [trace for member in sorted(names) for trace in of_member(member, height, shape)]
        if winner in names:
            thick = {"color": styles.get(names[winner], GREY).colour, "width": 4, "shape": shape}
            marks = {"mode": "lines", "line": thick, "name": f"the ancestry of member {winner}", "meta": names[winner]}
            data.append(_dots(line, height, metric) | marks)
        layout = {"xaxis": whole_numbers("round", line[-1].round), "yaxis": yaxis}
        return {"title": title, "data": data, "layout": layout, "fixed": "dtick" in yaxis or "categoryorder" in yaxis}

    members = whole_numbers("member", max(turn.member for turn in turns))
    figures = [
        figure(f"{metric} by round", lambda turn: turn.score)
        | {"note": f"The thick line is the ancestry of member {winner}: the rounds that made its weights."},
        figure("Family tree", lambda turn: turn.member, **members)
        | {"note": "A slanted line is a member that took over another's weights."},
    ]
    for key in turns[0].values:
        values = [turn.values[key] for turn in turns]
        if all(type(value) in (int, float) for value in values):
            height, yaxis = _number(key), {"type": "log" if 0 < 30 * min(values) < max(values) else "linear"}
        else:
            height, yaxis = _label(key), {"type": "category", "categoryorder": "trace"}
        if any(value != values[0] for value in values):
            figures.append(figure(f"Schedule of {key}", height, "hvh", **yaxis))  # a value holds for its whole round
    return figures


def _number(key: str) -> Height:
    return lambda turn: turn.values[key]


def _label(key: str) -> Height:
    return lambda turn: text(show(turn.values[key]) or "none")


def _dots(turns: Sequence[Turn], height: Height, metric: str) -> Figure:
    def label(turn: Turn) -> str:
        facts = {"member": turn.member, "iter": turn.outcome and turn.outcome.iter, metric: turn.score, **turn.values}
        return "<br>".join(text(f"{name}: {show(value)}") for name, value in facts.items())

    points = {"x": [turn.round for turn in turns], "y": list(map(height, turns)), "text": list(map(label, turns))}
    return points | {"mode": "markers", "hoverinfo": "text"}
