"""The folder of one population.

Each claim trains in a hidden folder of its own, so a worker whose claim has lapsed can harm nobody. `member-<n>` is a
link to the member's latest whole interval.
"""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from framework.atomic_files import replacing
from framework.config.secrets import masked
from framework.errors import RunFailure, UsageError, abridge
from framework.run_folder.checkpoints import shard_files
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL
from framework.run_folder.json_files import Row, write_json
from framework.search.pbt.evolution import Turn
from framework.search.specs.study_file import Metric
from framework.search.storage.folder import read_versioned

logger = logging.getLogger(__name__)

FORMAT = 1
_ATTEMPT = re.compile(r"\.round-(\d+)-member-\d+-\d+")


class PopulationFolder:
    """The paths in a population's folder, and the reading and writing of its files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "population.json"
        self.database = path / "population.db"
        self.history = path / "history.json"
        self.weights = path / "best_weights.pt"
        self.schedule = path / "best_schedule.json"
        self.replay = path / "replay"
        self._has_links = True

    @classmethod
    def create(cls, home: Path) -> "PopulationFolder":
        try:
            (home / "populations").mkdir(exist_ok=True)
            for number in itertools.count(max(_numbers(home, "pop-*"), default=0) + 1):
                with suppress(FileExistsError):
                    (path := home / "populations" / f"pop-{number:03d}").mkdir()
                    break
        except OSError as error:
            raise UsageError(
                f"Cannot write to {home}: {error.strerror}. A population lives beside its config."
            ) from None
        return cls(path)

    @classmethod
    def find(cls, home: Path, given: str) -> "PopulationFolder":
        """By number or name, or -1 for the latest."""
        present = _numbers(home, "pop-*/population.json")
        match = re.fullmatch(r"(?:pop-)?(\d+)", given)
        number = max(present, default=None) if given == "-1" else match and int(match[1])
        if number not in present:
            hint = f"It has: {abridge(present, 20)}." if present else "Start one, by leaving out -p and --replay."
            raise UsageError(f"{home} has no population {given}. {hint}")
        return cls(home / "populations" / f"pop-{number:03d}")

    @property
    def number(self) -> int:
        return int(self.path.name.removeprefix("pop-"))

    def read(self) -> Row:
        return read_versioned(self.record, FORMAT)

    def read_history(self) -> Row:
        return read_versioned(self.history, FORMAT)

    def of(self, turn: Turn) -> RunFolder:
        return RunFolder(self.path / f".round-{turn.round}-member-{turn.member}-{turn.attempt}")

    def copy_start_state(self, turn: Turn, parent: Turn | None) -> None:
        """Give a new claim the state to go on from: that of an earlier claim if it saved any, or else the parent's."""
        target = self.of(turn)
        earlier = [self.of(replace(turn, attempt=attempt)) for attempt in range(turn.attempt - 1, 0, -1)]
        for source in earlier + ([self.of(parent)] if parent else []):
            with suppress(FileNotFoundError):  # its worker may be alive, and pruning
                if _copy_state(source, target):
                    return
            shutil.rmtree(target.path, ignore_errors=True)
        if parent is not None:
            raise RunFailure(f"{self.of(parent).path} has lost its checkpoint. Restore it, or start a new population.")

    def publish(self, history: Sequence[Turn], metric: Metric, last: Turn | None) -> None:
        """Link the members to the latest round, which has ended, and remove the intervals that nobody needs now."""
        latest = [turn for turn in history if turn.round == history[-1].round]
        if self._has_links:
            self._link_members(latest)
        rows = [
            {"round": turn.round, "member": turn.member, "parent": turn.parent, "values": masked(turn.values)}
            | (asdict(turn.outcome) if turn.outcome else {})
            for turn in history
        ]
        content = {"metric": metric.name, "goal": metric.goal, "winner": last and last.member, "turns": rows}
        write_json(self.history, {"format": FORMAT, **content}, durable=False)
        needed = {self.of(turn).path.name for turn in latest}
        for path in self.path.glob(".round-*"):
            if (
                (match := _ATTEMPT.fullmatch(path.name))
                and int(match[1]) <= latest[0].round
                and path.name not in needed
            ):
                shutil.rmtree(path, ignore_errors=True)

    def _link_members(self, latest: Sequence[Turn]) -> None:
        """The links are for the user alone, so the population goes on without them."""
        for turn in latest:
            try:
                with replacing(self.path / f"member-{turn.member}") as draft:
                    draft.symlink_to(self.of(turn).path.name)
            except OSError as error:
                self._has_links = False
                logger.warning(
                    "Cannot make the links member-<n> in %s: %s. Find the members' runs there as .round-*.",
                    self.path,
                    error.strerror,
                )
                return


def _numbers(home: Path, pattern: str) -> list[int]:
    names = [path.relative_to(home).parts[1][4:] for path in home.glob(f"populations/{pattern}")]
    return sorted(int(name) for name in names if name.isdecimal())


def _copy_state(source: RunFolder, target: RunFolder) -> bool:
    """A checkpoint is only ever replaced whole, so a hard link is as good as a copy."""
    files = source.checkpoints()
    for file in files:
        for part in (*shard_files(file), file):
            link = target.path / part.relative_to(source.path)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(part, link)
            except OSError:  # a file system without them
                shutil.copyfile(part, link)
        with suppress(FileNotFoundError):  # copied, because it grows
            shutil.copyfile(file.with_name(JOURNAL), link.with_name(JOURNAL))
    if files:
        shutil.copyfile(source.metrics, target.metrics)  # last, so that it has every row of those checkpoints
    return bool(files)
