"""Passing a run's own files on to its trackers.

Each tracker follows metrics.jsonl on a thread of its own. So training never waits for one, nothing piles up in memory
when one stalls, and whatever one has missed is sent by the next launch.
"""

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from framework.errors import FolderLost, UsageError
from framework.registry import build_entry
from framework.run_folder.curves import (
    PAUSED,
    BestSoFar,
    checkpoint_name,
    is_evaluation,
    parse_row,
    pictures,
    training_pictures,
)
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json, write_json
from framework.run_folder.texts import Table, TrainingTexts, entries_from, evaluation_text_files
from framework.tracking.mlflow import MlflowTracker
from framework.tracking.tensorboard import TensorBoardTracker
from framework.tracking.texts import excerpt
from framework.tracking.tracker import ServerTracker, TrackedRun, Tracker, Unreachable
from framework.tracking.wandb import WandbTracker

logger = logging.getLogger(__name__)

_BUILT_IN = {"tensorboard": TensorBoardTracker, "wandb": WandbTracker, "mlflow": MlflowTracker}
_STALL = 120.0  # seconds in one call
_BETWEEN_BATCHES, _BETWEEN_TRIES = 1.0, 5.0  # seconds, to spare a server that many runs share
_CATCH_UP = "Training is not affected, and --trainer_mode train_resume sends what it missed."
_KEEPS_TRYING = "Training goes on, and the tracker catches up when the server is back."


def build_trackers(specs: Sequence[Any]) -> list[Tracker]:
    trackers = []
    for number, spec in enumerate(specs):
        tracker = spec if isinstance(spec, Tracker) else build_entry(spec, f"track.{number}", known=_BUILT_IN)
        if not all(callable(getattr(tracker, method, None)) for method in ("start", "log", "finish")):
            raise UsageError(f"track.{number} is a {type(tracker).__name__}. Make it a subclass of samerun.Tracker.")
        trackers.append(tracker)
    return trackers


class Relay:
    """One serves all the stages of a launch."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self.trackers, self._followers = trackers, list[_Follower]()

    def start(self, run: TrackedRun, folder: RunFolder) -> None:
        seen = Counter[str]()
        for tracker in () if self._followers else self.trackers:
            seen[kind := type(tracker).__name__] += 1
            name = kind if seen[kind] == 1 else f"{kind}-{seen[kind]}"
            self._followers.append(_Follower(tracker, name, run, folder))

    def send_through(self, iteration: int) -> None:
        """The rows up to this iteration are all written."""
        for follower in self._followers:
            follower.through, busy_since = iteration, follower.busy_since
            follower.wake.set()
            if busy_since is not None and time.monotonic() - busy_since > _STALL:
                follower.warn(f"has not answered for {_STALL:.0f} s")

    def close(self, patience: float) -> None:
        """Once summary.json says how the launch ended."""
        followers, self._followers, deadline = self._followers, [], time.monotonic() + patience
        for follower in followers:
            follower.closing.set()
            follower.wake.set()
        for follower in followers:
            follower.join(max(deadline - time.monotonic(), 0))
            if follower.is_alive():
                follower.warn(f"did not finish within {patience:.0f} s")
        for tracker in self.trackers:
            if isinstance(tracker, ServerTracker):
                tracker.close()


class _Follower(threading.Thread):
    def __init__(self, tracker: Tracker, name: str, run: TrackedRun, folder: RunFolder) -> None:
        super().__init__(name=name, daemon=True)
        self._tracker, self._run, self._folder = tracker, run, folder
        self.through, self.closing, self.wake = 0, threading.Event(), threading.Event()
        self.busy_since: float | None = None
        self._warned, self._has_met_outage, self._samples_passed = False, False, -1
        self._training_texts = TrainingTexts(folder.train_images)
        self._seconds, self._timed = 0.0, {"iter": 0, "epoch": 0.0}  # training time, and the position that it led to
        self.start()

    @property
    def _mark(self) -> Path:
        return self._folder.tracked / f"{self.name}.json"

    def warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("The tracker %s %s. %s", self.name, problem, _CATCH_UP)

    def run(self) -> None:
        try:
            self._follow()
        except FolderLost:
            pass  # the run says so itself
        except Unreachable as error:
            self.warn(f"could not reach its server before the run ended ({error})")
        except (Exception, SystemExit) as error:
            self.warn(f"failed with {error!r}")
            logger.debug("Its traceback:", exc_info=True)

    def _follow(self) -> None:
        mark, summary = read_json(self._mark), read_json(self._folder.summary)
        delivered = mark["iter"] if mark.get("id") == self._run.id else 0
        has = self._call(self._tracker.start, replace(self._run, delivered=delivered))
        has, with_best = delivered if has is None else has, BestSoFar(summary.get("monitor"), summary.get("mode"))
        self._mark.parent.mkdir(exist_ok=True)
        with self._folder.metrics.open("rb") as file:
            while True:
                self.wake.wait()
                self.wake.clear()
                is_last_round = self.closing.is_set()
                for iteration, rows in groupby(map(with_best, self._new_rows(file)), itemgetter("iter")):
                    merged = functools.reduce(dict.__or__, rows)
                    if iteration > has:
                        self._deliver(iteration, merged)
                    self._samples_passed = merged.get("samples", 0)
                if isinstance(self._tracker, ServerTracker):
                    self._call(self._tracker.flush)
                    self.closing.wait(_BETWEEN_BATCHES)
                if is_last_round:
                    break
        self._call(self._tracker.finish, self._summary())

    def _new_rows(self, file: IO[bytes]) -> Iterator[Row]:
        through = self.through
        while line := file.readline():
            row = parse_row(line)
            if not line.endswith(b"\n") or (row and row["iter"] > through):
                file.seek(-len(line), 1)
                return
            if row:
                if "time/step" in row:
                    self._seconds += row["time/step"] * (row["iter"] - self._timed["iter"])
                    self._timed = row
                yield row

    def _deliver(self, iteration: int, merged: Row) -> None:
        values = {name: value for name, value in merged.items() if value is not None and name not in ("iter", PAUSED)}
        images: dict[str, Path] = pictures(self._folder, merged) if is_evaluation(merged) else {}
        images |= training_pictures(self._folder, self._samples_passed, merged.get("samples", 0))
        if hasattr(self._tracker, "log_texts") and (texts := self._texts(merged)):  # it need not be a `Tracker`
            self._call(self._tracker.log_texts, iteration, texts)
        self._call(self._tracker.log, iteration, values, images)
        write_json(self._mark, {"id": self._run.id, "iter": iteration}, durable=False)

    def _texts(self, merged: Row) -> dict[str, Table]:
        tables = self._training_texts.latest(self._samples_passed, merged.get("samples", 0))
        if is_evaluation(merged):
            files = evaluation_text_files(self._folder.train_predictions / checkpoint_name(merged))
            tables |= {name: entry["rows"] for name, file in files.items() for entry, _ in entries_from(file)}
        return {name: excerpt(table) for name, table in tables.items()}

    def _summary(self) -> Row:
        stored = read_json(self._folder.summary)
        summary = {"status": stored["status"], "params_hash": self._run.params_hash}
        if best := stored.get("best"):
            summary |= {"best/iter": best["iter"]} | {f"best/{name}": value for name, value in best["metrics"].items()}
        return summary | ({"time/epoch": self._seconds / self._timed["epoch"]} if self._timed["epoch"] else {})

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Until the server answers. Once the launch is ending, there is one more try."""
        while True:
            is_last_try = self.closing.is_set()
            try:
                return self._call_once(method, *arguments)
            except Unreachable as error:
                self.busy_since = None
                if is_last_try:
                    raise
                if not self._has_met_outage:
                    self._has_met_outage = True
                    logger.warning("The tracker %s cannot reach its server (%s). %s", self.name, error, _KEEPS_TRYING)
                self.closing.wait(_BETWEEN_TRIES)

    def _call_once(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._folder.path != self._run.folder:  # a tracker keeps the old path, where another run may be now
            raise FolderLost("The run's folder has moved.")
        self.busy_since = time.monotonic()
        result = method(*arguments)
        self.busy_since = None
        return result
