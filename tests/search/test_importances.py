"""Which parameters matter, in made-up studies whose answer is known."""

import math
import random
from collections import Counter

import pytest

from framework.search.algorithms.planning import Grid, Trial, repeated, repeats_of
from framework.search.results.charts import study_figures
from framework.search.results.importances import Settings, importances
from framework.search.results.table import Results
from framework.search.space.distributions import Choice, Number, draw
from tools.simulate_importances import LOSS, RESPONSES, simulate

RATES = Choice([1e-4, 1e-3, 1e-2, 1e-1])


def study(points, loss, **options):
    """A loss of None fails."""
    scores = [(point, loss(point)) for point in points]
    trials = [Trial(n, p, "failed" if score is None else "finished", score) for n, (p, score) in enumerate(scores)]
    return Results(trials, LOSS, **options)


def drawn(count, seed=0, **space):
    generator = random.Random(seed)
    return [draw(space, generator) for _ in range(count)]


def shares(results):
    return importances(Settings.of(results)).shares


def chart(results):
    names = {trial.number: f"trial-{trial.number}" for trial in results.trials}
    return next(figure for figure in study_figures(results, names, {}) if figure["title"] == "Parameter importances")


@pytest.mark.parametrize(
    ("method", "seeds", "sizes"),
    [
        ("grid", 4, (8, 20, 50)),
        ("random", 4, (8, 20, 50)),
        pytest.param("bayes", 6, (20,), marks=pytest.mark.slow),
    ],
)
def test_the_deciding_parameter_is_first_or_nothing_is_shown(method, seeds, sizes):
    if method == "bayes":
        pytest.importorskip("optuna")
    firsts = [(one, one.outcome()[0]) for one in simulate(method, range(2000, 2000 + seeds), sizes)]
    assert sum(first == "wrong" for _, first in firsts) <= 0.05 * len(firsts)
    long = Counter(first for one, first in firsts if len(one.trials) >= 20 and RESPONSES[one.response].deciders)
    assert long["right"] >= 0.85 * long.total()


@pytest.mark.parametrize(("count", "fewest_right"), [(8, 30), (20, 59)])
def test_an_unused_continuous_parameter_does_not_beat_a_listed_rate(count, fewest_right):
    noise, firsts = random.Random(0), Counter()
    for seed in range(60):
        points = drawn(count, seed, unused=Number(0, 1), lr=RATES)
        found = shares(study(points, lambda p: abs(math.log10(p["lr"]) + 2.2) + noise.gauss(0, 0.05)))
        firsts[next(iter(found), None)] += 1
    assert firsts["unused"] <= 3 and firsts["lr"] >= fewest_right


def test_pure_noise_hardly_ever_gets_a_chart():
    noise, space = random.Random(0), {"lr": RATES, "kind": Choice("abc"), "x": Number(0, 1), "y": Number(0, 1)}
    assert sum(bool(shares(study(drawn(12, seed, **space), lambda _: noise.random()))) for seed in range(100)) <= 8


def test_the_shares_of_a_thousand_trials_are_those_of_the_formula():
    """The variances of the three terms are as 4 to 1 to 1."""
    noise, space = random.Random(0), dict.fromkeys("abcdefgh", Number(0, 1))
    found = shares(study(drawn(1000, **space), lambda p: 2 * p["c"] - p["f"] + noise.random()))
    assert found == pytest.approx({"c": 4 / 6, "f": 1 / 6}, abs=0.04)


def test_two_that_matter_only_together_share_the_credit():
    points = Grid({"unused": RATES, "a": Choice([True, False]), "b": Choice(["x", None]), "c": Choice([1, 2])}).walk()
    found = shares(study(points, lambda p: float(p["a"] == bool(p["b"]))))
    assert found == pytest.approx({"a": 0.5, "b": 0.5})


def test_a_rate_at_which_trials_fail_matters():
    results = study(drawn(20, x=Number(0, 1), lr=RATES), lambda p: None if p["lr"] == 0.1 else 1.0)
    [bars] = (figure := chart(results))["data"]
    assert bars["y"] == ["lr", "x"] and bars["text"] == ["100%", "no effect found"]
    assert (
        f"The {sum(trial.state == 'failed' for trial in results.trials)} that were pruned or failed" in figure["note"]
    )


def test_huge_losses_are_put_down_to_their_cause_and_hide_nothing_if_they_have_none():
    noise, points = random.Random(0), drawn(30, x=Number(0, 1), lr=Number(0, 1))
    assert shares(study(points, lambda p: 1e4 * (p["lr"] > 0.85) + noise.random())) == pytest.approx({"lr": 1}, abs=0.1)
    assert list(shares(study(points, lambda p: 1e4 if p is points[7] else p["lr"]))) == ["lr"]


def test_seeds_are_no_further_evidence_even_if_they_fail():
    points = repeated(Grid({"lr": Choice([0.1, 1]), "width": Choice([8, 16])}).walk(), repeats_of(range(10), 0))
    figure = chart(study(points, lambda p: None if p["lr"] == 1 else p["seed"], repeats=True))
    assert not figure["data"] and "and 4 have ended" in figure["note"]


def test_a_fold_is_no_parameter_and_no_winner_and_a_setting_counts_once_it_has_all():
    points = list(repeated(drawn(13, lr=Number(0, 1), x=Number(0, 1)), repeats_of([], 3)))[:-1]
    results = study(points, lambda p: p["lr"] + p["train.folds.fold"], folds=3)
    history, bars, parallel = study_figures(results, {n: f"trial-{n}" for n in range(38)}, {})
    assert bars["data"][0]["y"] == ["lr", "x"] and "12 settings" in bars["note"] and "failed" not in bars["note"]
    assert parallel["layout"]["xaxis"]["ticktext"] == ["lr", "x", "mean val/loss"]
    [winner] = [trace for trace in history["data"] if "winner" in trace.get("name", "")]
    assert winner["y"][0] == pytest.approx(min(p["lr"] for p in points[:36]) + 1)


def test_parameters_that_changed_together_get_no_bars():
    points = [{"lr": 2.0**-n, "batch": 2**n} for n in range(20)]
    figure = chart(study(points, lambda p: math.log(p["lr"])))
    assert not figure["data"] and "changed together" in figure["note"]


@pytest.mark.parametrize(
    "values",
    [[None, *range(11)], [[n] for n in range(12)], [{"a": n % 2} for n in range(12)], [math.inf, 0, 1] * 4],
    ids=["some missing", "all different", "dicts", "infinite"],
)
def test_any_value_may_stand_beside_the_one_that_decides(values):
    points = [point | {"odd": value} for point, value in zip(drawn(12, lr=Number(0, 1)), values, strict=True)]
    assert list(shares(study(points, lambda p: p["lr"]))) == ["lr"]
    assert "same score" in chart(study(points, lambda p: 1.0))["note"]
