"""Which of the runs' metrics a search follows, given its file's name for it, `--metric`, and earlier commands."""

import logging

from framework.errors import RunFailure, UsageError, abridge
from framework.launching.request import LaunchRequest
from framework.search.base_config.baseline import Baseline, Examples
from framework.search.base_config.reading import read_baseline, read_logged_names
from framework.search.specs.metric_names import fitting, names_a_held_out_split
from framework.search.specs.study_file import Goal, Metric

logger = logging.getLogger(__name__)


def baseline_with_metric(
    request: LaunchRequest,
    examples: Examples,
    written: Metric | None,
    flag: str | None,
    earlier: str | None = None,
    earlier_goal: Goal | None = None,
) -> Baseline:
    """Its metric has the name that the runs log. `earlier` is what an earlier command made of the same question.

    The `earlier_goal` stands where neither the file nor the name gives one.
    """
    if (asked := earlier or flag or (written.name if written else None)) is None:
        return read_baseline(request, examples, None)
    metric = (written or Metric(name=asked)).renamed(asked)
    baseline = read_baseline(request, examples, metric, may_match=earlier is None)
    if baseline.doubt == "foreign" or (baseline.doubt and flag is None):
        metric = metric.renamed(_match(request, examples, asked, may_stand=baseline.doubt != "foreign"))
    if baseline.doubt:
        baseline = read_baseline(request, examples, metric)
    implied = baseline.implied_goal
    if written is None:
        if implied is None:
            raise UsageError(
                f"--metric {asked} does not say whether higher or lower is better. Add a metric with a goal to the "
                f"file, like 'metric: {{name: {metric.name}, goal: maximize}}'."
            )
        logger.warning("The search will %s %s.", implied, metric.name)
        return read_baseline(request, examples, Metric(name=metric.name, goal=implied))
    if not written.has_goal:
        if (goal := implied or earlier_goal) is None:  # W&B would minimize it, whatever it is
            raise UsageError(
                f"Is a higher or a lower {metric.name} better? Add 'goal: maximize' or 'goal: minimize' under metric."
            )
        if goal != metric.goal:
            baseline = read_baseline(request, examples, metric.with_goal(goal))
    elif flag not in (None, written.name) and implied not in (None, written.goal):
        raise UsageError(
            f"Its goal is to {written.goal} {written.name}, which does not suit --metric {flag}. Write "
            f"'goal: {implied}' under metric. To really {written.goal} {metric.name}, write that name there too."
        )
    if metric.name != written.name:
        why = "as in an earlier command" if earlier else "by --metric" if flag else "the only one that fits"
        logger.warning("The metric %s is taken as %s, %s.", written.name, metric.name, why)
    return baseline


def _match(request: LaunchRequest, examples: Examples, name: str, may_stand: bool) -> str:
    """A name that `may_stand` has our form. If the runs lack it after all, each says so before its first step."""
    try:
        logged = read_logged_names(request, examples, with_training=not (may_stand or names_a_held_out_split(name)))
    except (UsageError, RunFailure) as error:
        if may_stand:
            return name
        raise UsageError(
            f"The metric {name!r} is not named as in metrics.jsonl. Give that name, like --metric val/loss, because "
            f"a short run on the CPU to find it has failed:\n{error}"
        ) from None
    match fitting(name, logged):
        case [only]:
            return only
        case []:
            if may_stand:
                return name
            raise UsageError(
                f"The metric {name!r} fits nothing that the runs log, such as {abridge(logged, 25)}. Choose one with "
                "--metric NAME."
            )
        case several:
            raise UsageError(f"The metric {name!r} may be {' or '.join(several)}. Choose one with --metric NAME.")
