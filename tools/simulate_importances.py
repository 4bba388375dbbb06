"""Prints the figures on parameter importances in docs/guides/studies.md, from simulated studies.

The real planners choose the trials, and a formula with noise scores them. Only `lr` matters, or `lr` and `second`.
"""

import argparse
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Grid, InOrder, Planner, Sampling, Trial
from framework.search.results.importances import Settings, importances
from framework.search.results.table import Results
from framework.search.space.distributions import Choice, Distribution, Number
from framework.search.specs.study_file import Metric

SIZES = (8, 20, 50)
METHODS = ("grid", "random", "bayes")
LOSS = Metric(name="val/loss", goal="minimize")
KINDS = list(itertools.product(("listed", "named", "continuous"), ("listed", "continuous")))  # decider, decoys


@dataclass(frozen=True)
class Response:
    """How the loss depends on the places of the deciding parameters in their ranges, from 0 to 1."""

    deciders: tuple[str, ...]
    loss: Callable[[float, float, float], float]  # also of a place that differs from study to study. NaN diverges.
    noise: float = 0.02
    mishaps: float = 0  # the share of trials that end with a huge loss, whatever their values


RESPONSES = {
    "monotone": Response(("lr",), lambda a, b, at: math.exp(-3 * a)),
    "U-shaped": Response(("lr",), lambda a, b, at: 3 * (a - at) ** 2),
    "cliff": Response(("lr",), lambda a, b, at: math.nan if a > 0.4 + at / 2 else 1 - 0.1 * a),
    "collapse": Response(("lr",), lambda a, b, at: 2.3 if a > 0.5 + at / 2 else 0.3),
    "noisy": Response(("lr",), lambda a, b, at: a, noise=0.15),
    "two matter": Response(("lr", "second"), lambda a, b, at: 3 * (a - at) ** 2 + 0.4 * b),
    "interaction": Response(("lr", "second"), lambda a, b, at: (a - 0.2 - 0.6 * b) ** 2),
    "outliers": Response(("lr",), lambda a, b, at: 10 ** (2 * abs(a - at)), noise=0.1, mishaps=0.05),
    "nothing matters": Response((), lambda a, b, at: 0),
    "only outliers": Response((), lambda a, b, at: 0, mishaps=0.1),
}


@dataclass(frozen=True)
class Simulated:
    """A study of a made-up model."""

    response: str
    method: str
    kinds: tuple[str, str]
    trials: list[Trial]

    def outcome(self) -> tuple[str, bool]:
        """What its chart has first, and whether an unused parameter has a bar."""
        found = importances(Settings.of(Results(self.trials, LOSS)))
        shown, deciders = list(found.shares), RESPONSES[self.response].deciders
        first = "nothing" if not shown else "right" if shown[0] in deciders else "wrong"
        return first, any(key not in deciders for key in shown)


def _parameter(kind: str, size: int, on_grid: bool) -> Distribution:
    if kind == "continuous":
        return Number(0, size - 1, step=1) if on_grid else Number(1e-5, 1e-1, log=True)
    return Choice([f"kind {n}" if kind == "named" else 10.0 ** (n - 5) for n in range(size)])


def _space(response: Response, kinds: tuple[str, str], grid: int | None, chance: random.Random) -> Row:
    """`grid` is the number of trials that it must have."""
    keys = ["lr", *response.deciders[1:]]
    if grid:
        sizes = {8: [4, 2] if len(keys) == 1 else [2, 2, 2], 20: [5, 2, 2], 50: [5, 5, 2]}[grid]
    else:
        sizes = [4, 3, 4, 3, 2, 5][: chance.randint(4, 6)]
    space = [(key, _parameter(kinds[0], size, bool(grid))) for key, size in zip(keys, sizes, strict=False)]
    for n, size in enumerate(sizes[len(keys) :]):
        kind = "named" if kinds[1] == "listed" and chance.random() < 0.5 else kinds[1]
        space.append((f"unused{n}", _parameter(kind, size, bool(grid))))
    chance.shuffle(space)  # so that no tie goes to the right one
    return dict(space)


def _place(space: Row, values: Row, key: str) -> float:
    if key not in space:
        return 0
    place: float = space[key].place(values[key])
    return place / (space[key].size - 1) if isinstance(space[key], Choice) else place


def _search(name: str, method: str, kinds: tuple[str, str], size: int, seed: int) -> list[Trial]:
    response, chance = RESPONSES[name], random.Random(f"{name} {method} {kinds} {seed}")
    space, at = _space(response, kinds, size if method == "grid" else None, chance), chance.uniform(0.3, 0.7)
    cost = LOSS.cost if method == "bayes" else None
    planner: Planner = Sampling(space, [], cost, chance.getrandbits(32))
    if method == "grid":
        planner = InOrder([Grid(space).walk()])
    trials: list[Trial] = []
    while len(trials) < size and (values := planner.next(trials)) is not None:
        loss = response.loss(_place(space, values, "lr"), _place(space, values, "second"), at)
        loss += chance.gauss(0, response.noise)
        if chance.random() < response.mishaps:
            loss += 10 ** chance.uniform(1, 4)
        number = len(trials)
        trials.append(Trial(number, values, "failed") if math.isnan(loss) else Trial(number, values, "finished", loss))
    return trials


def simulate(method: str, seeds: Iterable[int], sizes: tuple[int, ...] = SIZES) -> Iterator[Simulated]:
    """For each seed, a study of each response and size. The kinds of parameter take turns."""
    for seed, (turn, name) in itertools.product(seeds, enumerate(RESPONSES)):
        kinds = KINDS[(seed + turn) % len(KINDS)]
        longest = _search(name, method, kinds, max(sizes), seed)
        for size in sizes:  # a shorter search is the start of a longer one, but a smaller grid is another grid
            trials = _search(name, method, kinds, size, seed) if method == "grid" else longest[:size]
            yield Simulated(name, method, kinds, trials)


def table(studies: Iterable[Simulated]) -> Iterator[str]:
    counts = defaultdict[tuple[int, str, int], Counter[str]](Counter)
    for study in studies:
        first, has_decoy = study.outcome()
        groups = [(4, f"nothing matters, {study.method}"), (4, "nothing matters")]
        if RESPONSES[study.response].deciders:
            groups = [(0, "all"), (1, study.method), (2, study.response), (3, "{} among {}".format(*study.kinds))]
        for group in groups:
            counts[(*group, len(study.trials))].update({first: 1, "decoy": has_decoy, "studies": 1})
    yield "| Studies | Trials | Count | Right one first | No chart | Wrong one first | An unused one has a bar |"
    yield "| --- " * 7 + "|"
    for (_, name, size), count in sorted(counts.items()):
        shares = (f"{count[column] / count['studies']:.1%}" for column in ("right", "nothing", "wrong", "decoy"))
        yield f"| {name} | {size} | {count['studies']} | {' | '.join(shares)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--first_seed", type=int, default=3000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(*table(study for method in METHODS for study in simulate(method, seeds)), sep="\n")


if __name__ == "__main__":
    main()
