"""The study file of a population."""

import json
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from framework.config.intervals import Interval
from framework.config.settings import Count, Positive
from framework.config.validation import validate
from framework.errors import UsageError, blamed_on, suggest
from framework.run_folder.json_files import Row
from framework.search.space.distributions import Distribution
from framework.search.space.parameters import parse_parameters
from framework.search.specs.study_file import Goal, Labels, Metric, known_keys
from framework.search.specs.yaml_files import read_yaml

LARGEST_POPULATION = 1000


class Rules(Labels):
    """The keys of a population's study file, as they are validated."""

    metric: Metric
    parameters: Any
    population: Annotated[Count, Field(ge=2, le=LARGEST_POPULATION)]
    interval: Annotated[Interval, PlainValidator(Interval.parse_length)]
    fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    factors: Annotated[list[Positive], Field(min_length=1)] = [0.8, 1.2]  # noqa: RUF012
    resample: Annotated[float, Field(ge=0, le=1)] = 0.25
    initial: list[dict[str, Any]] = []  # noqa: RUF012
    method: Any = None


@dataclass(frozen=True)
class PbtFile:
    """A population's study file, with its parameters parsed."""

    rules: Rules
    parameters: dict[str, Distribution]
    initial: list[Row]
    content: Row  # all that decides the result, as it was written
    seed: int = 0  # the config's

    @property
    def examples(self) -> dict[str, list[Any]]:
        """For each key, values that stand for all that it may take."""
        return {key: distribution.examples() for key, distribution in self.parameters.items()}

    def scored_by(self, name: str, goal: Goal) -> "PbtFile":
        metric = self.rules.metric.renamed(name).with_goal(goal)
        return replace(self, rules=self.rules.model_copy(update={"metric": metric}))

    def pause_after(self, round_number: int) -> int | str:
        """As `--pause_at` takes it."""
        amount, unit = self.rules.interval.amount * (round_number + 1), self.rules.interval.unit
        return int(amount) if unit == "iter" else f"{Decimal(amount.numerator) / amount.denominator:f}{unit}"


def read_pbt_file(path: Path, has_begun: bool = False) -> PbtFile:
    with blamed_on(path):
        raw = known_keys(read_yaml(path), *Rules.model_fields)  # Rules refuses those that only a study has
        rules = validate(Rules, raw, (), "study file")
        parameters = parse_parameters(rules.parameters, has_begun)
        for key, distribution in parameters.items():
            if json.loads(json.dumps(values := distribution.examples())) != values:  # best_schedule.json must hold them
                raise UsageError(f"{key} has a dict whose keys are not text. Vary a single value instead.")
        if rules.metric.target is not None:
            raise UsageError("a population trains to the run's end, and has no metric.target. Take it out.")
        if len(rules.initial) > rules.population:
            raise UsageError(f"initial has {len(rules.initial)} members, of a population of {rules.population}.")
        initial = [{key: _within(parameters, key, value) for key, value in given.items()} for given in rules.initial]
    return PbtFile(rules, parameters, initial, {key: raw[key] for key in raw if key not in Labels.model_fields})


def _within(parameters: dict[str, Distribution], key: str, value: Any) -> Any:
    if key not in parameters:
        raise UsageError(f"initial has {key}, which is not a parameter. {suggest(key, parameters)}")
    if parameters[key].place(value) is None:
        raise UsageError(f"initial gives {key} the value {value!r}, which that parameter cannot take. Change either.")
    return parameters[key].nudge(value, 1)
