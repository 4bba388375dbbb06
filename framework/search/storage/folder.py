"""The folder of one study."""

import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from framework.errors import UsageError
from framework.launching.trust import check_stored_storage, note_given_storage
from framework.run_folder.json_files import Row, read_json, write_json
from framework.search.storage.databases import Database
from framework.search.storage.trial_store import TrialStore

FORMAT = 1
RECORD = "study.json"
_CREATION = 10.0  # seconds that another command gets to write the record


def read_versioned(path: Path, newest: int) -> Row:
    record = read_json(path)
    if record.get("format", newest) > newest:
        raise UsageError(f"{path} has format {record['format']}, from a newer Samerun. Upgrade to open it.")
    return record


class StudyFolder:
    """The paths in a study's folder, and the reading and writing of its record."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().absolute()
        self.record = path / RECORD
        self.results = path / "results.csv"
        self.best = path / "best" / "best.py"

    def trial(self, number: int) -> Path:
        return self.path / f"trial-{number}"

    def by_hand(self, number: int) -> Path:
        """For a trial that the user runs, which the study must not mistake for its own."""
        return self.path / "by-hand" / self.trial(number).name

    def out_of_fold(self, number: int) -> Path:
        """For the setting whose first trial this is."""
        return self.path / "out_of_fold" / f"trial-{number}.jsonl"

    def read(self) -> Row:
        return read_versioned(self.record, FORMAT)

    def update(self, **changes: Any) -> None:
        """Call it within the store's `exclusively`."""
        write_json(self.record, self.read() | changes)

    def open_store(self, storage: str | None, name: str, goal: str, undo: ExitStack) -> TrialStore:
        """A new study is known in its database by `name`. Later commands need no `storage`, bar its password."""
        if not self.record.exists():
            chosen = Database.choose(storage, self.path / "study.db")
            if chosen.remembered:
                chosen.check()
            self._create({"format": FORMAT, "id": uuid.uuid4().hex, "name": name, "storage": chosen.remembered})
        record = self.read()
        database = Database.choose(storage or record["storage"], self.path / "study.db")
        if database.remembered and storage:
            note_given_storage(database.remembered)
        elif database.remembered:
            check_stored_storage(database.remembered, self.path)
        where = f"in {record['storage']}" if record["storage"] else "in its own study.db"
        if (database.remembered is None) != (record["storage"] is None):
            raise UsageError(f"The study {self.path} keeps its trials {where}. Leave out --storage.")
        begun = [int(number) for path in self.path.glob("trial-*") if (number := path.name[6:]).isdecimal()]
        store = TrialStore(database, record["name"], self.path, goal, undo)
        if not store.adopt(record["id"]):
            raise UsageError(
                f"The database has a study {record['name']!r} already, from another folder than {self.path}. To work "
                "on it, share that folder between the machines. For a new study, give it another name."
            )
        if max(begun, default=-1) >= len(store.trials()):
            raise UsageError(
                f"{self.trial(max(begun))} is unknown to the database. The study began {where}: restore or name that "
                "database, or move the folder away to start afresh."
            )
        return store

    def _create(self, record: Row) -> None:
        """Of two commands that start together, one writes the record and both read it."""
        draft = self.path / f".{uuid.uuid4().hex}.json"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(draft, record)
            try:
                self.record.hardlink_to(draft)
            except FileExistsError:
                pass
            except OSError:  # a mounted bucket has no hard links, and each kind says so with another error
                self._create_by_renaming(draft)
            draft.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. A study needs that folder.") from None

    def _create_by_renaming(self, draft: Path) -> None:
        """Renaming would replace another command's record, so only the first to make a marker file does it."""
        marker, deadline = self.path / ".creating", time.monotonic() + _CREATION
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            while not self.record.exists() and time.monotonic() < deadline:  # its maker may have been killed
                time.sleep(0.05)
        if not self.record.exists():
            draft.replace(self.record)
        marker.unlink(missing_ok=True)
