"""What a tracker is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same after a resume
    name: str
    folder: Path
    config: Mapping[str, Any]  # plain data, with secrets masked
    params_hash: str
    iteration: int  # where this launch begins
    delivered: int  # the last iteration that this tracker was given by an earlier launch, or 0


class Tracker:
    """Override what you need. All calls come in order, on a thread of this tracker's own, on rank 0."""

    def start(self, run: TrackedRun) -> int | None:
        """Called at each launch. Return the last iteration that needs no sending, or None for `run.delivered`.

        `run` has `id` (the same after a resume), `name`, `folder`, `config`, `params_hash`, `iteration` (where this
        launch begins) and `delivered` (the last iteration that an earlier launch gave to this tracker).
        """
        return None

    def log(self, iteration: int, values: Mapping[str, float], images: Mapping[str, Path]) -> None:
        """Called once for each iteration that has a row in metrics.jsonl, with its numbers and its pictures' paths."""

    def log_texts(self, iteration: int, texts: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """Called before `log` if there are texts, with the rows of each by name. Long ones are shortened."""

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Called with the content of summary.json when the launch ends, unless it is killed."""


class Unreachable(Exception):
    """A tracker's server gives no answer, and may later."""


class ServerTracker(Tracker):
    """A built-in tracker that sends rows in batches. A call that raises `Unreachable` is made again."""

    def flush(self) -> None:
        """Called when no further row is ready, and so before `finish` too."""

    def close(self) -> None:
        """Called on the trainer's thread, also while another call hangs. The next launch must be the only writer."""
