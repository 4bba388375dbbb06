import math

import pytest

from framework.report.ranking import in_order, rank


@pytest.mark.parametrize(("maximize", "order"), [(True, "bdaec"), (False, "abdec")])
def test_ties_keep_their_order_and_no_score_comes_last(maximize, order):
    scores = {"a": 0.0, "b": 1.0, "e": None, "c": math.inf, "d": 1.0}
    standings = rank(scores, scores.get, maximize)
    assert "".join(in_order(standings)) == order and [one.can_win for one in standings] == [True] * 3 + [False] * 2


def test_a_lucky_seed_and_a_score_that_is_not_final_do_not_win():
    scores = {"lucky 0": 0.9, "pruned 0": 1.0, "steady 0": 0.5, "steady 1": 0.7, "wild 0": 0.8, "wild 1": 0.1}
    standings = rank(scores, scores.get, True, lambda name: "pruned" not in name, lambda name: name.split()[0])
    assert in_order(standings) == ["steady 1", "steady 0", "wild 0", "wild 1", "lucky 0", "pruned 0"]
    assert standings[0].score == 0.6
