"""Exploit and explore. Each round is a pure function of the file and the round before, whoever works it out."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from framework.errors import RunFailure
from framework.report.ranking import Standing, in_order, rank
from framework.run_folder.json_files import Row
from framework.search.pbt.file import PbtFile
from framework.search.space.distributions import draw, generator_for
from framework.search.specs.study_file import Metric


@dataclass(frozen=True)
class Outcome:
    """The score and the progress with which a member has ended an interval."""

    score: float | None  # None if it, or a loss, is not finite
    iter: int
    samples: int
    finished: bool  # the run has reached its full length


@dataclass(frozen=True)
class Turn:
    """One member's interval in one round."""

    round: int
    member: int
    parent: int | None  # the member of the round before whose state it starts from
    values: Row
    attempt: int = 0  # how often it has been claimed
    outcome: Outcome | None = None

    @property
    def score(self) -> float | None:
        return self.outcome.score if self.outcome else None


def first_round(file: PbtFile) -> list[Turn]:
    turns = []
    for member in range(file.rules.population):
        values = draw(file.parameters, generator_for(file.seed, member))
        turns.append(Turn(0, member, None, values | (file.initial[member] if member < len(file.initial) else {})))
    return turns


def standings(turns: Sequence[Turn], metric: Metric, must_have_finished: bool = False) -> list[Standing[Turn]]:
    """Of one round. A tie goes to the lower number."""
    return rank(
        sorted(turns, key=lambda turn: turn.member),
        lambda turn: turn.score,
        maximize=metric.maximize,
        is_final=lambda turn: not must_have_finished or bool(turn.outcome and turn.outcome.finished),
    )


def ranking(turns: Sequence[Turn], metric: Metric) -> list[Turn]:
    """Best first. Refuses a round that has no survivor."""
    ranked = in_order(standings(turns, metric))
    if ranked[0].score is None:
        raise RunFailure(
            f"In round {ranked[0].round} no member had a finite loss and {metric.name}. Narrow the parameters' ranges, "
            "and start a new population."
        )
    return ranked


def winner(turns: Sequence[Turn], metric: Metric) -> Turn | None:
    """Of a round that has ended, if it was the last."""
    first = standings(ranking(turns, metric), metric, must_have_finished=True)[0]
    return first.members[0] if first.can_win else None


def next_round(turns: Sequence[Turn], file: PbtFile) -> list[Turn]:
    rules, ranked = file.rules, ranking(turns, file.rules.metric)
    cut = min(max(math.floor(rules.fraction * len(ranked) + 0.5), rules.fraction > 0), len(ranked) // 2)
    donors = [turn for turn in ranked[: max(cut, 1)] if turn.score is not None]
    replaced = {turn.member for place, turn in enumerate(ranked) if place >= len(ranked) - cut or turn.score is None}
    following = []
    for turn in turns:
        generator, parent, values = generator_for(file.seed, turn.member, turn.round + 1), turn, turn.values
        if turn.member in replaced:
            parent = donors[int(generator.random() * len(donors))]
            values = _explore(parent.values, file, generator)
        following.append(Turn(turn.round + 1, turn.member, parent.member, values))
    return following


def _explore(values: Row, file: PbtFile, generator: random.Random) -> Row:
    explored, factors = {}, file.rules.factors
    for key, distribution in file.parameters.items():
        if generator.random() < file.rules.resample:
            explored[key] = distribution.at(generator.random())
        else:
            explored[key] = distribution.nudge(values[key], factors[int(generator.random() * len(factors))])
    return explored


def ancestry(last: Turn, history: Sequence[Turn]) -> list[Turn]:
    """The turns that made this one's weights, from the first round on."""
    by_place, line = {(turn.round, turn.member): turn for turn in history}, [last]
    while (parent := line[-1].parent) is not None:
        line.append(by_place[line[-1].round - 1, parent])
    return line[::-1]
