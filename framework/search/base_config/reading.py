"""Reading the config in a forked process, because a search's own imports neither torch nor the user's code."""

import functools

from framework.cluster import fork_server
from framework.launch.request import LaunchRequest
from framework.search.base_config.baseline import Baseline, Examples
from framework.search.specs.study_file import Metric


def read_baseline(request: LaunchRequest, examples: Examples, metric: Metric | None) -> Baseline:
    """Refuses keys, values and a metric that do not fit the config."""
    request.check()
    return fork_server.call(functools.partial(_inspect, request, examples, metric))


def _inspect(request: LaunchRequest, examples: Examples, metric: Metric | None) -> Baseline:
    from framework.search.base_config.inspection import inspect

    return inspect(request, examples, metric)
