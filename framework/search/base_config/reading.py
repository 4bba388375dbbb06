"""Reading the config in a forked process, because a search's own imports neither torch nor the user's code."""

import functools

from framework.cluster import fork_server
from framework.launching.request import LaunchRequest
from framework.search.base_config.baseline import Baseline, Examples
from framework.search.specs.study_file import Metric


def read_baseline(
    request: LaunchRequest, examples: Examples, metric: Metric | None, may_match: bool = False
) -> Baseline:
    """Refuses keys and values that do not fit the config, and such a metric too unless it `may_match` another."""
    request.check()
    return fork_server.call(functools.partial(_inspect, request, examples, metric, may_match))


def read_logged_names(request: LaunchRequest, examples: Examples, with_training: bool) -> list[str]:
    return fork_server.call(functools.partial(_logged_names, request, examples, with_training))


def _inspect(request: LaunchRequest, examples: Examples, metric: Metric | None, may_match: bool) -> Baseline:
    from framework.search.base_config.inspection import inspect

    return inspect(request, examples, metric, may_match)


def _logged_names(request: LaunchRequest, examples: Examples, with_training: bool) -> list[str]:
    from framework.search.base_config.logged_names import logged_names

    return logged_names(request, examples, with_training)
