"""Which runs the page averages into one curve, and the points that each gives to it.

The page takes the mean itself, because that depends on which runs are hidden, on the axis and on the smoothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.report.columns import Curve
from framework.report.groups import Group
from framework.report.runs import Run

_MOST_METHODS, _MOST_RUNS = 50, 300


@dataclass(frozen=True)
class Method:
    name: str
    members: list[Run]  # one for each seed and fold
    runs: list[Run]  # these, and any that repeat one of them


def methods_of(groups: Sequence[Group]) -> list[Method]:
    """Those with several seeds or folds. A run that has not finished counts for as far as it has come."""
    methods = []
    for group in groups:
        members = dict[object, Run]()
        for run in sorted(group.runs, key=lambda run: (run.status != "finished", -(run.summary.get("iter") or 0))):
            members.setdefault((run.seed, run.fold), run)
        if len(members) > 1:
            methods.append(Method(group.name, list(members.values()), group.runs))
    return methods


def within_limits(methods: Sequence[Method]) -> list[Method]:
    """The first ones, each whole: the mean of a method's better runs would flatter it."""
    kept, count = list[Method](), 0
    for method in methods[:_MOST_METHODS]:
        count += len(method.members)
        if kept and count > _MOST_RUNS:
            break
        kept.append(method)
    return kept


def stretch_for(curves: Sequence[Curve], most: int) -> int:
    """How many iterations become one point. It is the same for all runs of a method, or their spread would not be."""
    if all(len(curve) <= most for curve in curves):
        return 1
    return math.ceil(max(float(curve[-1, 0]) for curve in curves) / most)


def coarsened(curve: Curve, stretch: int) -> Curve:
    """The mean of the finite values in each stretch, or NaN if it has none. Both ends stay as they are."""
    if stretch == 1 or len(curve) <= 2:
        return curve
    inner = curve[1:-1]
    _, places, sizes = np.unique(inner[:, 0] // stretch, return_inverse=True, return_counts=True)
    counts = np.bincount(places, np.isfinite(inner[:, 1]))
    values = np.bincount(places, np.nan_to_num(inner[:, 1])) / np.where(counts > 0, counts, np.nan)
    return np.vstack([curve[0], np.column_stack([np.bincount(places, inner[:, 0]) / sizes, values]), curve[-1]])
