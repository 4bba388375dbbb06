"""What the tables and the report say of the studies and populations that their runs belong to."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from framework.errors import UsageError
from framework.report.runs import Run
from framework.report.verdicts import Leaderboard, to_reproduce
from framework.run_folder.folder import RunFolder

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

                leaderboards += [_with_own_code(board, path, runs) for board in study_leaderboard(path, by_folder)]
            elif (path / "history.json").exists() and (path / "population.json").exists():
                from framework.search.pbt.leaderboard import population_leaderboard

                leaderboards += population_leaderboard(path, by_folder)
        except (UsageError, LookupError, TypeError, ValueError) as error:
            logger.warning("Skipping the search in %s: %r", path, error)
    return leaderboards


def _with_own_code(board: Leaderboard, study: Path, runs: Sequence[Run]) -> Leaderboard:
    """The study's best.py extends the config as it is today, so the winner is trained from its own copy of that."""
    winner = board.winner
    run = next((run for run in runs if winner and run.name == winner.run), None)
    if winner is None or run is None or run.status != "finished":
        return board
    folder = study / "best"
    if RunFolder(folder).summary.exists():
        folder = study / f"best-{run.folder.path.name}"
    return replace(board, winner=replace(winner, command=to_reproduce(run, folder) or winner.command))
