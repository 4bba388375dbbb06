"""A study file: Weights & Biases' sweep format, or a list of experiments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from framework.config.settings import Count, Natural, Section
from framework.config.validation import validate
from framework.errors import UsageError, blamed_on
from framework.report import ranking
from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Grid, Method, identity
from framework.search.algorithms.pruning import Pruner
from framework.search.space.distributions import Choice, Distribution
from framework.search.space.groups import with_groups_first
from framework.search.space.parameters import check_keys, parse_parameters
from framework.search.specs.unknown_keys import with_run_cap, without_unknown_keys
from framework.search.specs.yaml_files import read_yaml

LARGEST_GRID = 10**6
_MOST_REPEATS = 1000

Goal = Literal["minimize", "maximize"]
_IN_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Metric(Section):
    """The logged value that a search ranks by, and which way is better."""

    name: str
    goal: Annotated[Goal, _IN_ANY_CASE] = "minimize"
    target: float | None = None
    impute: Any = None  # W&B's, and without effect here
    impute_while_running: Any = None

    @property
    def maximize(self) -> bool:
        return self.goal == "maximize"

    def cost(self, score: float | None) -> float:
        return ranking.cost(score, self.maximize)

    def renamed(self, name: str) -> "Metric":
        return self.model_copy(update={"name": name})

    @property
    def has_goal(self) -> bool:
        return "goal" in self.model_fields_set

    def with_goal(self, goal: Goal) -> "Metric":
        return self.model_copy(update={"goal": goal})


class Labels(Section):
    """Keys that are accepted from W&B's files, and have no effect."""

    program: Any = None
    command: Any = None
    project: Any = None
    entity: Any = None
    name: Any = None
    description: Any = None
    controller: Any = None


class _Content(Labels):
    """The top-level keys of a study file, as they are validated."""

    method: Annotated[Method | None, _IN_ANY_CASE] = None
    metric: Metric | None = None
    parameters: Any = None
    early_terminate: Pruner | None = None
    run_cap: Count | None = None
    repeats: Any = None
    experiment_group: Any = None
    experiments: Annotated[list[Any], Field(min_length=1)] | None = None


class _Repeats(Section):
    """Validates `repeats` where it lists the seeds."""

    repeats: Annotated[list[Natural], Field(min_length=1, max_length=_MOST_REPEATS)]


@dataclass(frozen=True)
class StudyFile:
    """A study file, checked and parsed."""

    method: Method
    metric: Metric | None
    parameters: dict[str, Distribution]  # empty for a list of experiments
    experiments: list[Row]
    seeds: list[int]  # empty without repeats
    pruner: Pruner | None
    run_cap: int | None
    group: str | None

    @property
    def examples(self) -> dict[str, list[Any]]:
        """For each key, values that stand for all that it may take."""
        found = {key: distribution.examples() for key, distribution in self.parameters.items()}
        for experiment in self.experiments:
            for key, value in experiment.items():
                found.setdefault(key, []).append(value)
        return found


AS_IT_IS = StudyFile("grid", None, {}, [{}], [], None, None, None)  # for the folds of a config, with no search


def known_keys(raw: Mapping[Any, Any], *further: str) -> dict[Any, Any]:
    """Those of a study, and these `further` ones at the top level. It warns of the rest, or refuses them."""
    layout = {
        "": [*_Content.model_fields, *further],
        "metric": Metric.model_fields,
        "early_terminate": Pruner.model_fields,
    }
    return without_unknown_keys(raw, layout, Labels.model_fields)


def read_study_file(path: Path, has_metric_flag: bool = False) -> StudyFile:
    with blamed_on(path):
        raw = read_yaml(path)
        if "population" in raw:
            raise UsageError("it has a population, so run it with samerun pbt.")
        content = validate(_Content, known_keys(with_run_cap(raw)), (), "study file")
        if content.experiments is not None and (content.parameters is not None or content.method not in (None, "grid")):
            raise UsageError("it has experiments, and also a method or parameters. Keep one kind.")
        if content.repeats is not None and content.experiments is content.parameters is content.method is None:
            content = content.model_copy(update={"experiments": [{}]})  # the config as it is
        if content.experiments is None and content.method is None:
            raise UsageError("method is missing. Add 'method: grid', random or bayes, or a list of experiments.")
        file = StudyFile(
            method=content.method or "grid",
            metric=content.metric,
            parameters={} if content.experiments else parse_parameters(content.parameters),
            experiments=_experiments(content.experiments or []),
            seeds=_seeds(content.repeats),
            pruner=content.early_terminate,
            run_cap=content.run_cap,
            group=None if content.experiment_group is None else str(content.experiment_group),
        )
        _check_together(file, has_metric_flag)
    return file


def _experiments(entries: list[Any]) -> list[Row]:
    found: dict[str, Row] = {}
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, Mapping):
            raise UsageError(f"experiment {number} is {entry!r}. Give config keys, like {{optim.lr: 0.01}}, or {{}}.")
        pairs = list(dotted(entry))
        check_keys(key for key, _ in pairs)
        if found.setdefault(identity(values := with_groups_first(dict(pairs))), values) is not values:
            raise UsageError(f"experiment {number} is the same as an earlier one. Take it out, or give it a seed.")
    return list(found.values())


def dotted(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys as dotted ones. A dict with other keys, such as batch sizes by sample count, stays one value."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _seeds(repeats: Any) -> list[int]:
    if repeats is None or (type(repeats) is int and 1 <= repeats <= _MOST_REPEATS):
        return list(range(repeats or 0))
    if not isinstance(repeats, list):
        raise UsageError(f"repeats cannot be {repeats!r}. Give a count from 1 to {_MOST_REPEATS}, or a list of seeds.")
    seeds = validate(_Repeats, {"repeats": repeats}, (), "study file").repeats
    if len(set(seeds)) < len(seeds):
        raise UsageError("repeats lists a seed twice. List each once.")
    return seeds


def _check_together(file: StudyFile, has_metric_flag: bool) -> None:
    user = "bayes" if file.method == "bayes" else file.pruner and "early_terminate"
    if user and file.metric is None and not has_metric_flag:
        raise UsageError(f"{user} needs a metric. Add one like 'metric: {{name: val/loss, goal: minimize}}'.")
    if file.seeds and "seed" in file.examples:
        raise UsageError("repeats sets the seed, so seed cannot be a parameter too. Take one of them out.")
    if file.method != "grid":
        return
    for key, distribution in file.parameters.items():
        if not isinstance(distribution, Choice) and (distribution.size is None or distribution.log):
            raise UsageError(f"a grid cannot cover {key}, a continuous range. List its values, or use method: random.")
    size = (Grid(file.parameters).size or 0) * max(len(file.seeds), 1)
    if size > LARGEST_GRID and file.run_cap is None:
        raise UsageError(
            f"the grid has {size:,} points, more than {LARGEST_GRID:,}. Add a run_cap, or make it smaller."
        )
