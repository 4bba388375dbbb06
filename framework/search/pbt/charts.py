"""A population in a report: the scores, the family tree and the winner's schedule."""

from collections.abc import Callable
from typing import Any

from framework.report.charts import Figure, axes, colour, text
from framework.report.formats import show
from framework.run_folder.json_files import Row

_GREY, _WINNER = "#9ca3af", colour(1)


def population_figures(history: Row) -> list[Figure]:
    turns = {(turn["round"], turn["member"]): turn for turn in history["turns"]}
    line, member = list[Row](), history["winner"]
    for number in range(history["turns"][-1]["round"], -1, -1) if member is not None else ():
        line.insert(0, turns[number, member])
        member = line[0]["parent"]

    def figure(title: str, height: Callable[[Row], Any], shape: str = "linear", **layout: Any) -> Figure:
        """Each turn hangs on the one whose state it took."""
        edges = [(turns[turn["round"] - 1, turn["parent"]], turn) for turn in turns.values() if turn["round"]]
        across = [x for parent, child in edges for x in (parent["round"], child["round"], None)]
        heights = [y for parent, child in edges for y in (height(parent), height(child), None)]
        links = {"x": across, "y": heights, "mode": "lines", "line": {"color": _GREY, "width": 1}, "hoverinfo": "skip"}
        data = [links, _dots(list(turns.values()), height, history["metric"]) | {"marker": {"color": _GREY, "size": 5}}]
        winning = {"mode": "lines+markers", "line": {"color": _WINNER, "width": 2.5, "shape": shape}}
        data.append(_dots(line, height, history["metric"]) | winning)
        return {"title": title, "data": data, "layout": axes("round", **layout)}

    figures = [
        figure(f"{history['metric']}, with the winner's ancestry in orange", lambda turn: turn["score"]),
        figure("Family tree", lambda turn: turn["member"], yaxis={"title": {"text": "member"}, "tickformat": "d"}),
    ]
    for key in history["turns"][0]["values"]:
        values = [turn["values"][key] for turn in history["turns"]]
        numeric = all(type(value) in (int, float) for value in values)
        scale = "category" if not numeric else "log" if 0 < 30 * min(values) < max(values) else "linear"
        if any(value != values[0] for value in values):
            figures.append(figure(f"Schedule of {key}", _value_of(key, numeric), yaxis={"type": scale}))
    return figures


def _value_of(key: str, numeric: bool) -> Callable[[Row], Any]:
    return lambda turn: turn["values"][key] if numeric else text(show(turn["values"][key]) or "none")


def _dots(turns: list[Row], height: Callable[[Row], Any], metric: str) -> Figure:
    def label(turn: Row) -> str:
        facts = {"member": turn["member"], "iter": turn["iter"], metric: turn["score"], **turn["values"]}
        return "<br>".join(text(f"{name}: {show(value)}") for name, value in facts.items())

    points = {"x": [turn["round"] for turn in turns], "y": list(map(height, turns)), "text": list(map(label, turns))}
    return points | {"mode": "markers", "hoverinfo": "text"}
