"""What is said above a table of runs: who won each search among them, and what failed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.errors import abridge
from framework.report.commands import command, near
from framework.report.failures import Failure, failure_of
from framework.report.formats import printable, show
from framework.report.ranking import rank
from framework.report.runs import Run, differing_keys
from framework.report.styles import Style
from framework.report.tables import shared_goal
from framework.run_folder.json_files import Row

_MOST_CAUSES = 10  # in a terminal


@dataclass(frozen=True)
class Winner:
    name: str  # like "trial 3"
    score: str  # in words
    settings: Row
    run: str | None  # the name of its run, if that is among those shown
    command: str | None
    notes: Sequence[str] = ()
    is_final: bool = True


@dataclass(frozen=True)
class Leaderboard:
    """The winner and the failures of a study, a population, or the runs that belong to neither."""

    title: str
    winner: Winner | None
    tally: str = ""
    failures: Sequence[Failure] = ()  # those that left no run's folder
    figures: Callable[[Mapping[str, Style]], list[dict[str, Any]]] = field(default=lambda styles: [])


def ties(others: Sequence[object]) -> list[str]:
    return [f"It ties with {abridge(others, 8)}, and the first of them counts."] if others else []


def of_leased_run(runs: Sequence[Run]) -> list[Leaderboard]:
    """None unless there are several, all are judged alike, and none is a fold."""
    runs = [run for run in runs if run.entry is None]
    if any(run.fold is not None for run in runs):  # an easy fold would win
        return []
    if len(runs) < 2 or (goal := shared_goal(runs)) is None:
        return []
    best, *others = rank(runs, lambda run: run.metrics.get(goal.metric), goal.maximize)
    if not best.can_win:
        return []
    run = best.members[0]
    notes = ties([other.members[0].name for other in others if other.score == best.score])
    notes += [f"Its status is {run.status}."] * (run.status != "finished")
    notes += [f"It has deviations: {run.deviations}."] * bool(run.deviations)
    if len({other.seed for other in runs}) > 1:
        notes.append("That is one seed's score, which may be luck. Compare the means over the seeds too.")
    settings = {key: run.shown(key) for key in differing_keys(runs) if key in run.config}
    is_final = all(run.status != "running" for run in runs)
    again = to_reproduce(run, run.folder.path.with_name(f"{run.folder.path.name}-again"))
    winner = Winner(run.name, f"{goal.metric} {best.score:.5g}", settings, run.name, again, notes, is_final)
    return [Leaderboard(f"Of {len(runs)} single runs", winner)]


def to_reproduce(run: Run, out_dir: Path) -> str | None:
    """None for a mirror, and for a run that a script has made."""
    if run.url or not run.record.get("config_file"):
        return None
    return command("reproduce", near(run.folder.path), "--out_dir", near(out_dir))


def failures(runs: Sequence[Run], leaderboards: Sequence[Leaderboard]) -> list[Failure]:
    return [*filter(None, map(failure_of, runs)), *(failure for board in leaderboards for failure in board.failures)]


def as_lines(leaderboards: Sequence[Leaderboard], failed: Sequence[Failure]) -> list[str]:
    """For a terminal."""
    lines = []
    for leaderboard in leaderboards:
        if winner := leaderboard.winner:
            settings = "".join(f", {key}={show(value)}" for key, value in winner.settings.items())
            verb = "wins" if winner.is_final else "leads"
            lines += ["", f"{leaderboard.title}: {winner.name} {verb} with {winner.score}{settings}"]
            lines += [f"  {line}" for line in (*winner.notes, winner.command) if line]
    by_cause = defaultdict[str, list[Failure]](list)
    for failure in failed:
        by_cause[failure.cause].append(failure)
    for cause, (first, *others) in list(by_cause.items())[:_MOST_CAUSES]:
        names = abridge((failure.name for failure in (first, *others)), 3)
        lines += ["", f"{names}: {cause}", *([f"  {first.command}"] if first.command else [])]
    if len(by_cause) > _MOST_CAUSES:
        lines += ["", f"There are {len(by_cause) - _MOST_CAUSES} more causes. samerun report gives them all."]
    return list(map(printable, lines))
