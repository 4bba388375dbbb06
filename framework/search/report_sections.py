"""What the tables and the report say of the studies and populations that their runs belong to."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from framework.errors import UsageError
from framework.report.runs import Run
from framework.report.verdicts import Leaderboard

logger = logging.getLogger(__name__)


def rank_searches(runs: Sequence[Run]) -> list[Leaderboard]:
    """Also gives each run of a search its `entry`, and the status and the score that it has there."""
    siblings, leaderboards = defaultdict[Path, dict[str, Run]](dict), []
    for run in runs:
        siblings[run.folder.path.parent][run.folder.path.name] = run
    for path, by_folder in siblings.items():
        try:  # the imports are late, because they take longer than a table of runs does
            if (path / "study.json").exists():
                from framework.search.results.leaderboard import study_leaderboard

                leaderboards += study_leaderboard(path, by_folder)
            elif (path / "history.json").exists() and (path / "population.json").exists():
                from framework.search.pbt.leaderboard import population_leaderboard

                leaderboards += population_leaderboard(path, by_folder)
        except (UsageError, LookupError, TypeError, ValueError) as error:
            logger.warning("Skipping the search in %s: %r", path, error)
    return leaderboards
