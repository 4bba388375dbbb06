"""A study as the tables and the report tell of it, from its study.json."""

from collections.abc import Mapping
from pathlib import Path

from framework.report.commands import command, near
from framework.report.failures import Failure, gist
from framework.report.runs import Entry, Goal, Run
from framework.report.verdicts import Leaderboard, Winner, ties
from framework.run_folder.folder import RunFolder
from framework.search.algorithms.planning import without_seed
from framework.search.results.charts import study_figures
from framework.search.results.table import Results
from framework.search.storage.folder import StudyFolder


def study_leaderboard(path: Path, runs: Mapping[str, Run]) -> list[Leaderboard]:
    """`runs` are by their folders' names."""
    record = (folder := StudyFolder(path)).read()
    results, failures, names = Results.from_record(record), [], dict[int, str]()
    goal = Goal(results.metric.name, results.metric.maximize) if results.metric else None
    sibling = next(iter(runs.values())).name
    for place, standing in enumerate(results.standings):
        for trial in standing.members:
            home, error = folder.trial(trial.number), trial.facts.get("error")
            if run := runs.get(home.name):
                mean = standing.score if results.repeats and standing.can_win else None
                if goal is not None:  # or else they are ranked like any other runs
                    run.enter(Entry(path, (place, standing.members.index(trial)), goal, trial.score, mean, error))
                if trial.state in ("pruned", "failed") and run.status != "running":
                    run.summary["status"] = trial.state
                names[trial.number] = run.name
            elif trial.state == "failed" and not RunFolder(home).summary.exists():
                error = error or f"It failed before it began to train. {near(home)} has its output."
                name = str(Path(sibling).with_name(home.name))
                failures.append(Failure(name, gist(error), error))
    title = f"Study {'/'.join(path.parts[-3:][::2])}" + (f" ({record['group']})" if record.get("group") else "")
    winner = _winner(results, folder, names, record.get("edits"))
    return [Leaderboard(title, winner, results.tally(), failures, lambda styles: study_figures(results, names, styles))]


def _winner(results: Results, folder: StudyFolder, names: Mapping[int, str], edits: str | None) -> Winner | None:
    if (best := results.best) is None:
        return None
    first, *others = (standing for standing in results.standings if standing.can_win)
    level = [one for one in others if (one.score, len(one.members)) == (first.score, len(first.members))]
    notes = ties([f"trial {one.members[0].number}" for one in level])
    if results.repeats and not results.folds:
        numbers = ", ".join(map(str, sorted(trial.number for trial in first.members)))
        notes.append(f"These settings were run as trials {numbers}. Trial {best.trial.number} had the best seed.")
    if kinds := best.trial.facts.get("deviations"):
        notes.append(f"It has deviations: {kinds}.")
    if edits:
        notes.append(edits.partition(" The column")[0])
    return Winner(
        f"the setting of {results.name_of_best()}" if results.folds else results.name_of_best(),
        results.describe_score(),
        without_seed(best.trial.values) if results.folds else best.trial.values,
        None if results.folds else names.get(best.trial.number),
        command("run", "--config_file", near(folder.best)) if folder.best.exists() and not results.folds else None,
        notes,
        is_final=all(trial.state != "running" for trial in results.trials),
    )
