"""Training a stored run's steps again, launch by launch, so that a stop at any point loses nothing."""

import json
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from framework.atomic_files import replacing
from framework.errors import RunFailure, UsageError
from framework.repeating.launcher import Launch, Launcher, without_mirror
from framework.repeating.options import Options
from framework.replay.history import Leg, StoredRun
from framework.run_folder.curves import PAUSED, checkpoint_name, is_evaluation, parse_row, read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, drop_last_rows, read_json
from framework.run_folder.retrace import RetraceFolder
from framework.run_folder.texts import entries_from, text_files


def relatives_of(folder: RunFolder) -> Row | None:
    """What the folder's run is a fork or a reproduction of, or is going to be. None if there is no run."""
    if plan := RetraceFolder(folder).read():
        return dict(plan["relatives"])
    has_run = any(file.exists() for file in (folder.record, folder.summary, folder.metrics)) or folder.checkpoints()
    return folder.read_record() if has_run else None


def other_run_in(options: Options) -> UsageError:
    plan = RetraceFolder(options.folder).read()
    way_on = f" Or go on with that one: {shlex.join(plan['command'])}" if plan else ""
    return UsageError(f"{options.out_dir} holds another run already. Choose another --out_dir.{way_on}")


@contextmanager
def held(folder: RunFolder) -> Iterator[RetraceFolder]:
    """Against a second command. Each launch takes the lock of the run's folder itself, so this is another."""
    retrace = RetraceFolder(folder)
    if folder.path.is_file():
        raise UsageError(f"{folder.path} is a file. Choose another --out_dir.")
    if folder.is_held(without_locks=False) or RunFolder(retrace.path).is_held(without_locks=False):
        raise UsageError(f"{folder.path} is in use by another launch. Wait for it to end, or choose another --out_dir.")
    with RunFolder(retrace.path).locked():
        try:
            yield retrace
        finally:
            retrace.remove_if_ended()


def legs_up_to(run: StoredRun, start: int, end: int) -> list[Leg]:
    legs = run.legs_between(start, end) if start < end else []
    return [without_mirror(replace(leg, end=min(leg.end, end)), run) for leg in legs]


def had_deviation(run: StoredRun, leg: Leg) -> bool:
    """Its launch was let go on past that, and so the same must be now."""
    return any(leg.start <= deviation["iter"] <= leg.end for deviation in run.summary.get("deviations", ()))


def retrace_leg(run: StoredRun, launcher: Launcher, launch: Launch, folder: RunFolder) -> None:
    """Afterwards the folder stands at the leg's end, unless the run has finished before that."""
    leg = launch.leg
    print(f"Training iterations {leg.start + 1} to {leg.end} again.", flush=True)
    launcher.start(launch)
    summary = read_json(folder.summary)
    if summary["iter"] < leg.end and summary["status"] != "finished":
        command = shlex.join(RetraceFolder(folder).read()["command"])
        raise RunFailure(f"The run's own code has paused it at iteration {summary['iter']}. To go on, run: {command}")
    if launch.pause_at is not None:
        _undo_pause(run, folder, leg.end)


def _undo_pause(run: StoredRun, folder: RunFolder, iteration: int) -> None:
    """A pause logs its step and evaluates. Of that, only what the stored run has too may stay."""
    theirs = [row for row in read_rows(run.folder.metrics) if row["iter"] == iteration]
    with replacing(folder.metrics, durable=True) as draft, draft.open("wb") as kept, folder.metrics.open("rb") as lines:
        for line in lines:
            row = parse_row(line)
            if row is None or row["iter"] != iteration or (is_evaluation(row) and not row.get(PAUSED)):
                kept.write(line)
            elif names := {name for other in theirs if is_evaluation(other) == is_evaluation(row) for name in other}:
                kept.write(json.dumps({name: row[name] for name in row if name in names}).encode() + b"\n")
            elif is_evaluation(row):
                shutil.rmtree(folder.train_predictions / checkpoint_name(row), ignore_errors=True)
    stored = text_files(run.folder.train_images)
    for name, file in text_files(folder.train_images).items():
        if name not in stored or all(entry["iter"] != iteration for entry, _ in entries_from(stored[name])):
            drop_last_rows(file, lambda line: line.get("iter") == iteration)
