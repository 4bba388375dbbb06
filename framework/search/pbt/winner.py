"""The winner's weights and schedule, and training that schedule again as one run."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from framework.cluster import fork_server
from framework.cluster.executors import OUTPUT, Executor, Job
from framework.errors import RunFailure, UsageError
from framework.run_folder.checkpoints import samples_in_name
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json, write_json
from framework.search.dispatch import dispatch, failure_reason
from framework.search.pbt.evolution import Turn, ancestry
from framework.search.pbt.file import PbtFile
from framework.search.pbt.folder import FORMAT, PopulationFolder
from framework.search.pbt.members import Members
from framework.search.storage.folder import read_versioned

logger = logging.getLogger(__name__)


def write_winner(folder: PopulationFolder, file: PbtFile, winner: Turn, history: Sequence[Turn]) -> None:
    """Every worker that sees the end may do this. The schedule comes last, and so marks the population as done."""
    if folder.schedule.exists() and folder.weights.exists():
        return
    fork_server.call(functools.partial(_write_weights, folder.of(winner).checkpoints()[-1], folder.weights))
    schedule = [
        {"round": turn.round, "member": turn.member, "values": turn.values, "pause_at": file.pause_after(turn.round)}
        | {"iter": turn.outcome.iter, "samples": turn.outcome.samples, "score": turn.score}
        for turn in ancestry(winner, history)
        if turn.outcome
    ]
    content = {"member": winner.member, "metric": file.rules.metric.name, "score": winner.score, "schedule": schedule}
    deviations = read_json(folder.of(winner).summary).get("deviations", [])
    write_json(folder.schedule, {"format": FORMAT, **content, "deviations": deviations})


def _write_weights(checkpoint: Path, file: Path) -> None:
    from framework.report.export import evaluated_weights, save_weights

    save_weights(evaluated_weights(checkpoint), file)


def _are_same(checkpoint: Path, file: Path) -> bool:
    import torch

    from framework.checkpoint.names import with_plain_names
    from framework.nested import fingerprint
    from framework.report.export import evaluated_weights

    stored = with_plain_names(torch.load(file, weights_only=True))
    return fingerprint(dict(evaluated_weights(checkpoint))) == fingerprint(dict(stored))


class Replay:
    """The source of work for `dispatch`, and its one item at a time. It pauses wherever the members did."""

    job: Job

    def __init__(self, folder: PopulationFolder, members: Members, executor: Executor) -> None:
        self._folder, self._run, self._members, self._executor = folder, RunFolder(folder.replay), members, executor
        done = max((samples_in_name(file.parent) or 0 for file in self._run.checkpoints()), default=0)
        self._ahead, self._busy = [entry for entry in read_schedule(folder) if entry["samples"] >= done], False

    def run(self) -> None:
        if self._run.is_held():
            raise UsageError(f"{self._run.path} is in use by another replay. Wait for it to end.")
        dispatch(self, self._executor)
        if not fork_server.call(functools.partial(_are_same, self._run.checkpoints()[-1], self._folder.weights)):
            raise RunFailure(
                f"The replay's weights differ from {self._folder.weights}. The same bits need the same code, libraries "
                "and kind of hardware, and train.deterministic on a GPU. samerun verify checks the config's own code."
            )

    def has_work(self) -> bool:
        return bool(self._ahead) and not self._busy

    def is_done(self) -> bool:
        return True

    def refresh(self) -> None:
        pass

    def claim(self) -> "Replay":
        interval, self._busy = self._ahead[0], True
        self.job = self._members.job(self._run, interval["values"], interval["pause_at"], "replay")
        return self

    def should_stop(self) -> bool:
        return False

    def end(self, status: int, stopped: bool) -> None:
        self._busy = False
        if status and not stopped:
            raise RunFailure(
                f"The replay failed: {failure_reason(self._run.path, status)}\nSee {self._run.path / OUTPUT}"
            )
        if not status:
            entry = self._ahead.pop(0)
            logger.info("Replayed round %d, up to iteration %d.", entry["round"], entry["iter"])


def read_schedule(folder: PopulationFolder) -> list[Row]:
    if not folder.schedule.exists():
        raise UsageError(f"Population {folder.number} has no winner yet. Finish it first, with -p {folder.number}.")
    return list(read_versioned(folder.schedule, FORMAT)["schedule"])
