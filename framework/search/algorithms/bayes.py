"""Optuna's model of a search, on our distributions: a number is known by its quantile, and a choice by its place."""

import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from framework.errors import import_for_search
from framework.run_folder.json_files import Row
from framework.search.space.distributions import Choice, Distribution

Evidence = tuple[Row, float | None]  # a point and its cost, which is None while it runs

RANDOM_AT_FIRST = 10  # points with a result
_ATTEMPTS = 5


@contextmanager
def quiet_optuna() -> Iterator[ModuleType]:
    optuna = import_for_search("optuna")
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield optuna
    finally:
        optuna.logging.set_verbosity(level)


def suggestions(
    parameters: Mapping[str, Distribution], evidence: Sequence[Evidence], generator: random.Random
) -> list[Row]:
    """A few from the tree-structured Parzen estimator, which keeps away from points that still run."""
    if sum(cost is not None for _, cost in evidence) < RANDOM_AT_FIRST:
        return []
    with quiet_optuna() as optuna:
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=0, seed=generator.getrandbits(32), multivariate=True, constant_liar=True
        )
        study, space = _study(optuna, parameters, evidence, sampler)
        asked = [study.ask(space).params for _ in range(_ATTEMPTS)]
    return [
        {
            key: ours.nth(found[key]) if isinstance(ours, Choice) else ours.at(found[key])
            for key, ours in parameters.items()
        }
        for found in asked
    ]


def _study(
    optuna: ModuleType, parameters: Mapping[str, Distribution], evidence: Sequence[Evidence], sampler: Any
) -> tuple[Any, dict[str, Any]]:
    """Made anew each time, so that earlier trials still count after the file's ranges have changed."""
    kinds, states = optuna.distributions, optuna.trial.TrialState
    space = {
        key: kinds.CategoricalDistribution(range(ours.size))
        if isinstance(ours, Choice)
        else kinds.FloatDistribution(0, 1)
        for key, ours in parameters.items()
    }
    study = optuna.create_study(sampler=sampler)
    for point, cost in evidence:
        places = {key: ours.place(point[key]) for key, ours in parameters.items() if key in point}
        if len(places) == len(space) and None not in places.values():
            state = states.RUNNING if cost is None else states.COMPLETE
            study.add_trial(optuna.trial.create_trial(state=state, value=cost, params=places, distributions=space))
    return study, space
