"""Choosing points, and stopping laggards, on made-up scores."""

import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.search.algorithms.planning import Capped, Grid, InOrder, Sampling, Trial, repeated, repeats_of
from framework.search.algorithms.pruning import Pruner
from framework.search.space.distributions import Choice, Number

pytest.importorskip("optuna")


def follow(*planners, score=lambda values: 0, most=1000):
    """The planners take turns, as commands that share a study do."""
    trials = []
    while len(trials) < most and (values := planners[len(trials) % len(planners)].next(trials)) is not None:
        trials.append(Trial(len(trials), values, "finished", score(values)))
    return trials


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 2), st.integers(0, 9))
def test_walkers_in_different_orders_cover_a_grid_once(sizes, repeats, seed):
    grid = Grid({str(axis): Choice(range(size)) for axis, size in enumerate(sizes)})
    walkers = [
        InOrder([repeated(grid.walk(order), repeats_of(range(repeats), 0))]) for order in (None, random.Random(seed))
    ]
    points = [tuple(trial.values.values()) for trial in follow(*walkers)]
    assert len(points) == len(set(points)) == math.prod(sizes) * max(repeats, 1)


def test_a_random_search_repeats_no_point_and_ends_with_a_finite_space():
    space = {"a": Choice(["rare", "usual"], [1e-6, 1]), "b": Number(1, 3, step=1)}
    points = [tuple(trial.values.values()) for trial in follow(Sampling(space, [7, 8], None, 0))]
    assert sorted(points) == [(a, b, seed) for a in ("rare", "usual") for b in (1, 2, 3) for seed in (7, 8)]
    assert len(follow(Capped(Sampling(space, [], None, 0), 4))) == 4


def test_bayes_does_better_than_chance():
    space = {"lr": Number(1e-6, 1, log=True), "kind": Choice(["a", "b", "c"]), "idle": Number(0, 1)}

    def score(values):
        return abs(math.log10(values["lr"]) + 2) + (values["kind"] != "b")

    def late_scores(cost):
        searches = [follow(Sampling(space, [], cost, seed), score=score, most=30) for seed in range(3)]
        return statistics.fmean(trial.score for trials in searches for trial in trials[20:])

    assert late_scores(float) < 0.6 * late_scores(None)


def test_hyperband_keeps_the_best_third_at_each_bracket():
    others = [[cost] * 9 for cost in (1, 2, 3, 4, 5)]
    for pruner in (Pruner(type="hyperband", min_iter=3), Pruner(type="hyperband", max_iter=27, s=2)):
        assert [pruner.lags([cost] * 3, others, []) for cost in (2.5, 3.5)] == [False, True]
        assert not pruner.lags([9, 9], others, []) and not pruner.lags([9] * 3, [], [])
    once_good = [0, 9, 9]
    assert [Pruner(type="hyperband", min_iter=3, strict=s).lags(once_good, [], others) for s in (False, True)] == [0, 1]


def test_the_median_rule_waits_for_finished_trials():
    pruner, others = Pruner(type="median", min_iter=2), [[5, 1], [5, 2], [5, 3]]
    assert [pruner.lags(curve, others, []) for curve in ([9], [9, 2], [9, 2.5], [math.inf] * 2)] == [0, 0, 1, 1]
    assert not pruner.lags([9, 9], others[:2], others)
