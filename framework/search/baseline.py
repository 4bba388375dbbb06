"""What a search knows of the config that it varies."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from framework.cluster import fork_server
from framework.launch.request import LaunchRequest
from framework.run_folder.json_files import Row
from framework.search.study_file import Metric

Examples = Mapping[str, list[Any]]


@dataclass(frozen=True)
class Baseline:
    params_hash: str
    seed: Any
    metric: Metric | None  # the search's, or else the one that the config monitors
    monitoring: Row  # values that make a run keep its best checkpoint by that metric
    track: Any

    @staticmethod
    def of(request: LaunchRequest, examples: Examples, metric: Metric | None) -> "Baseline":
        """Refuses keys, values and a metric that do not fit the config."""
        request.check()
        return fork_server.call(functools.partial(_inspect, request, examples, metric))


def _inspect(request: LaunchRequest, examples: Examples, metric: Metric | None) -> Baseline:
    from framework.search.inspection import inspect

    return inspect(request, examples, metric)
