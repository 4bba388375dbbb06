"""`journal.jsonl`, beside a checkpoint: what the steps after it gave, for a resume to compare its own with.

The first line describes the launch and the first of those steps. Each further line is a step. `first_steps.jsonl`, in
the run's folder, is the journal of the run's start.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from framework.run_folder.curves import read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, strict

FORMAT = 1
JOURNAL = "journal.jsonl"
MOST_STEPS = 1000
_WRITTEN_AT_ONCE, _PAUSE = 8, 0.5  # steps, and the seconds between writes after those


@dataclass(frozen=True)
class Journal:
    header: Row
    steps: dict[int, Row]  # by iteration

    @classmethod
    def beside(cls, checkpoint: Path) -> "Journal | None":
        return cls.read(checkpoint.with_name(JOURNAL))

    @classmethod
    def read(cls, file: Path) -> "Journal | None":
        header, *steps = list(read_rows(file)) or [{}]
        return cls(header, {step["iter"]: step for step in steps}) if header.get("format") == FORMAT else None


class JournalWriter:
    """The checkpoint's folder appears once a thread has saved it. Until then the lines wait here."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        """`name` is the file's path in the folder."""
        self._folder, self._name = folder, name
        self._waiting: list[Row] = []
        self._written, self._last_write = 0, 0.0
        self._lock = threading.RLock()  # against that thread
        self.steps = 0

    def begin(self, header: Row) -> None:
        with self._lock:
            self._waiting.append({"format": FORMAT, **header})

    def add(self, step: Row) -> None:
        with self._lock:
            self._waiting.append(step)
            self.steps += 1
            if self._written <= _WRITTEN_AT_ONCE or time.monotonic() - self._last_write > _PAUSE:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._waiting and self._write_to(self._folder.path / self._name):
                self._note_written()

    @contextmanager
    def carried_by(self, draft: Path) -> Iterator[None]:
        """Around the rename of `draft` to the checkpoint's folder, which then appears with every step so far."""
        with self._lock:
            is_carried = self.steps > 0 and self._write_to(draft / JOURNAL)
            yield
            if is_carried:
                self._note_written()

    def _write_to(self, path: Path) -> bool:
        self._last_write = time.monotonic()
        try:
            with path.open("a" if self._written else "w", encoding="utf-8") as file:
                file.writelines(json.dumps(strict(row)) + "\n" for row in self._waiting)
        except OSError:  # a full disk is reported by the save that it breaks
            return False
        return True

    def _note_written(self) -> None:
        self._written, self._waiting = self._written + len(self._waiting), []
