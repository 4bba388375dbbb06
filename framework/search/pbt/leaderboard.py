"""A population as the tables and the report tell of it, from its history.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from framework.report.commands import command, near
from framework.report.ranking import in_order
from framework.report.runs import Entry, Goal, Run
from framework.report.verdicts import Leaderboard, Winner, ties
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json
from framework.search.pbt.charts import population_figures
from framework.search.pbt.evolution import Outcome, Turn, ancestry, standings
from framework.search.pbt.folder import PopulationFolder
from framework.search.specs.study_file import Metric


def population_leaderboard(path: Path, runs: Mapping[str, Run]) -> list[Leaderboard]:
    """`runs` are by their folders' names."""
    history = (folder := PopulationFolder(path)).read_history()
    turns, has_ended = list(map(_turn, history["turns"])), history["winner"] is not None
    metric = Metric(name=history["metric"], goal=history.get("goal") or _goal_in(folder.read()))
    latest = [turn for turn in turns if turn.round == turns[-1].round]
    first, *others = ranked = standings(latest, metric, must_have_finished=has_ended)
    members = {turn.member: runs[name] for turn in latest if (name := f"member-{turn.member}") in runs}
    for place, turn in enumerate(in_order(ranked)):
        if run := members.get(turn.member):
            # The last, because its best evaluation may be an ancestor's.
            run.enter(Entry(path, (place,), Goal(metric.name, metric.maximize), turn.score, at="last"))
    names, best = {number: run.name for number, run in members.items()}, first.members[0]
    notes = ties([f"member {one.members[0].member}" for one in others if one.can_win and one.score == first.score])
    notes.append("These are its settings in the last round.")
    if kinds := best.member in members and members[best.member].deviations:
        notes.append(f"It has deviations: {kinds}.")
    is_numbered = path.name.removeprefix("pop-").isdecimal()  # a copy under another name cannot be replayed
    replay = _to_replay(folder, best) if is_numbered and folder.schedule.exists() else None
    score, line = f"{metric.name} {best.score:.5g}", ancestry(best, turns)
    winner = Winner(f"member {best.member}", score, best.values, names.get(best.member), replay, notes, has_ended)
    title, tally = f"Population {'/'.join(path.parts[-3:][::2])}", f"{len(latest)} members, {best.round + 1} rounds"
    return [
        Leaderboard(
            title, winner, tally, (), lambda styles: population_figures(turns, line, metric.name, names, styles)
        )
    ]


def _turn(row: Row) -> Turn:
    outcome = Outcome(row["score"], row["iter"], row["samples"], row["finished"])
    return Turn(row["round"], row["member"], row["parent"], row["values"], outcome=outcome)


def _goal_in(record: Row) -> Literal["minimize", "maximize"]:
    """For a history that does not say. The record has the study file's entry as text."""
    is_written = "'goal': 'maximize'" in record["file"]["metric"]
    return "maximize" if is_written or record.get("goal") == "maximize" else "minimize"


def _to_replay(folder: PopulationFolder, winner: Turn) -> str | None:
    member = folder.path / f"member-{winner.member}"
    file = read_json(RunFolder(member).record).get("config_file")
    return file and command("pbt", "--config_file", near(member / file), "--replay", folder.number)
