"""The folder of one run."""

import errno
import fcntl
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from framework.errors import UsageError
from framework.run_folder.checkpoints import list_checkpoints, samples_in_name
from framework.run_folder.json_files import Row, read_json, write_json

logger = logging.getLogger(__name__)

FORMAT = 1
Status = Literal["running", "finished", "stopped", "failed"]
_TAKEN = (errno.EACCES, errno.EAGAIN)  # any other error of a lock means that the file system has none
_held: set[str] = set()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().absolute()
        self.record = path / "run.json"
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.train_log = path / "train.txt"
        self.train_config = path / "config_train.yaml"
        self.train_predictions = path / "predictions"
        self.profile = path / "profile"
        self.tracked = path / ".tracked"
        self.eval_rows = path / "eval.jsonl"
        self.eval_log = path / "eval.txt"
        self.eval_config = path / "config_eval.yaml"
        self.eval_predictions = path / "eval_predictions"

    def checkpoints(self) -> list[Path]:
        return list_checkpoints(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other launches. The kernel lets go when this process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out_dir.") from None
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
            except OSError as error:
                if error.errno in _TAKEN:
                    raise UsageError(
                        f"{self.path} is in use by another launch. Wait for it to end, stop it, or give this one "
                        "a folder of its own with --out_dir."
                    ) from None
                logger.warning("The file system of %s has no locks, so a second launch cannot be refused.", self.path)
            _held.add(real_path := os.path.realpath(self.path))
            try:
                yield
            finally:
                _held.discard(real_path)

    def is_held(self, without_locks: bool = True) -> bool:
        """Whether a launch is alive in it, on any machine that shares the folder's locks. Without any, a guess."""
        if os.path.realpath(self.path) in _held:  # closing the file would let go of this process's own lock
            return True
        try:
            with (self.path / ".lock").open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except FileNotFoundError:
            return False
        except OSError as error:
            return error.errno in _TAKEN or without_locks
        return False

    def read_record(self) -> Row:
        """What the latest training launch noted for the next: its `--set` values and its job."""
        record = read_json(self.record)
        if record.get("format", FORMAT) > FORMAT:
            raise UsageError(f"{self.path} has format {record['format']}, from a newer Samerun. Upgrade to open it.")
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_json(self.record, {"format": FORMAT, **record})

    def end_if_running(self, status: Status, diverged: bool = False) -> None:
        """Note how the run ended, from any process, unless that is noted already."""
        with suppress(OSError, UsageError):  # on an error path, where a full disk must not hide the first cause
            summary = read_json(self.summary)
            if summary.get("status") == "running":
                write_json(self.summary, summary | {"status": status} | ({"diverged": True} if diverged else {}))

    def archive(self, with_trackers: bool) -> Path | None:
        """Move an earlier attempt's files to `attempts/<n>/`. Files that Samerun doesn't write stay where they are."""
        ours = [
            *(folder for folder in self.path.iterdir() if samples_in_name(folder) is not None),
            *(self.summary, self.metrics, self.train_log, self.train_config, self.train_predictions, self.profile),
            *(self.eval_rows, self.eval_log, self.eval_config, self.eval_predictions),
            self.record,
            *[self.tracked, self.path / "tensorboard", self.path / "wandb"] * with_trackers,
        ]
        return self._move_to_new_attempt(path for path in ours if path.exists())

    def unarchive(self, attempt: Path) -> None:
        """Undo `archive`, for every name that is still free."""
        for path in list(attempt.iterdir()):
            if not (self.path / path.name).exists():
                path.rename(self.path / path.name)
        for emptied in (attempt, attempt.parent):
            with suppress(OSError):
                emptied.rmdir()

    def archive_after(self, samples: int) -> Path | None:
        """Move aside the checkpoints beyond the one a run goes on from, with a copy of the records that led to them."""
        later = [file.parent for file in self.checkpoints() if (samples_in_name(file.parent) or 0) > samples]
        attempt = self._move_to_new_attempt(later)
        if attempt:
            for path in (self.metrics, self.summary, self.train_config, self.record):
                if path.exists():
                    shutil.copy(path, attempt)
            for path in list(self.train_predictions.glob("epc*")):
                if (samples_in_name(path) or 0) > samples:
                    (attempt / self.train_predictions.name).mkdir(exist_ok=True)
                    path.rename(attempt / self.train_predictions.name / path.name)
        return attempt

    def _move_to_new_attempt(self, paths: Iterable[Path]) -> Path | None:
        paths = list(paths)
        if not paths:
            return None
        attempts = self.path / "attempts"
        taken = [int(folder.name) for folder in attempts.glob("*") if folder.name.isdecimal()]
        attempt = attempts / str(max(taken, default=0) + 1)
        attempt.mkdir(parents=True)
        for path in paths:
            path.rename(attempt / path.name)
        return attempt
