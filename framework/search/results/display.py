"""What a study prints: a line for each trial, and in a terminal a live table below them."""

import logging
import sys
import textwrap
from types import TracebackType
from typing import Any

from framework.config.overrides import as_overrides, show_override
from framework.errors import abridge, import_extra
from framework.report.formats import as_text
from framework.report.ranking import in_order
from framework.report.tables import MEAN
from framework.search.algorithms.planning import Trial
from framework.search.results.table import Results

logger = logging.getLogger(__name__)

_ENDED_ROWS, _RUNNING_ROWS = 10, 16
_LONGEST_ERROR = 300


class Display:
    """Prints a study's progress while entered."""

    def __enter__(self) -> "Display":
        self._live: Any = None
        if sys.stdout.isatty():
            self._text = import_extra("rich.text", "rich", "A study's live table").Text
            self._live = import_extra("rich.live", "rich", "A study's live table").Live(
                auto_refresh=False, transient=True
            )
            self._live.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._live is not None:
            self._live.stop()

    def started(self, trial: Trial, resumes: bool) -> None:
        values = abridge(map(show_override, as_overrides(trial.values)), 8) or "the config as it is"
        logger.info("Trial %d %s: %s", trial.number, "resumes" if resumes else "starts", values)

    def ended(self, trial: Trial, results: Results) -> None:
        if trial.state == "failed":
            logger.warning(
                "Trial %d failed: %s",
                trial.number,
                textwrap.shorten(trial.facts["error"], _LONGEST_ERROR, placeholder=" ..."),
            )
            return
        words = "finished" if trial.state == "finished" else f"is pruned at iteration {trial.facts.get('iter')}"
        if results.metric and trial.score is not None:
            words += f": {results.metric.name} {trial.score:.5g}"
        if best := results.best:
            words += f". The best so far is {best.score:.5g}, in {results.name_of_best()}"
        logger.info("Trial %d %s.", trial.number, words)

    def update(self, results: Results) -> None:
        if self._live is not None:
            self._live.update(self._text(f"\n{table(results)}", no_wrap=True, overflow="ellipsis"), refresh=True)

    def finish(self, results: Results) -> None:
        if self._live is not None:
            self._live.stop()
        print(f"\n{table(results)}", flush=True)


def table(results: Results) -> str:
    """The running trials, and the best of the others."""
    metric = results.metric
    running = [trial for trial in results.trials if trial.state == "running"]
    ended = [trial for trial in in_order(results.standings) if trial.state != "running"]
    means = {trial.number: one.score for one in results.standings if one.can_win for trial in one.members}
    rows = [
        {"trial": trial.number, "state": trial.state}
        | ({"iter": trial.facts["iter"]} if "iter" in trial.facts else {})
        | ({metric.name: trial.score} if metric else dict(list(trial.facts.get("metrics", {}).items())[:4]))
        | ({"mean of folds" if results.folds else MEAN: means.get(trial.number)} if metric and results.repeats else {})
        | results.values(trial)
        | results.marks(trial)
        for trial in [*running[:_RUNNING_ROWS], *ended[:_ENDED_ROWS]]
    ]
    best, left_out = results.describe_best(), len(results.trials) - len(rows)
    more = f"... and {left_out} more, in results.csv" if left_out else None
    lines = [as_text(rows) if rows else None, more, f"Trials: {results.tally()}.", best and f"Best: {best}"]
    return "\n".join(filter(None, [*lines, results.describe_edits()]))
