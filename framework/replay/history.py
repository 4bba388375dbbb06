"""What a run's folder says of how it came to a step."""

import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import iteration_of, peek_at_checkpoint
from framework.config.overrides import parse_override, show_override
from framework.config.secrets import MASK
from framework.errors import UsageError
from framework.launching.trust import check_stored_config
from framework.mirror.bucket import is_url
from framework.run_folder.curves import read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json
from framework.session.launches import recorded_launches
from framework.state.migrations import overrides_as_of, without_dropped_settings


@dataclass(frozen=True)
class Leg:
    """The steps that one launch took, as far as they lead to the one in question."""

    start: int  # the iterations done before it
    end: int
    processes: int
    cut_for: int
    overrides: list[str]
    hardware: dict[str, Any]
    is_latest: bool
    config: str | None  # its file, from the project. None for a script.
    code: str | None  # the number of its version in `code/`
    cwd: str | None  # from the project


class StoredRun:
    """A run's launches, checkpoints and losses."""

    def __init__(self, run: str | Path, has_steps: bool = True) -> None:
        self.folder = RunFolder(Path(run))
        if is_url(run) or not (record := self.folder.read_record()):
            raise UsageError(f"{run} is not a run's folder on this machine: it has no run.json. Name the folder.")
        self.record, self.summary = record, read_json(self.folder.summary)
        if has_steps and "total_iters" not in self.summary:
            raise UsageError(f"{run} has taken no step in Samerun's own loop, so there is none to do again.")
        self.checkpoints = {iteration_of(file): file for file in self.folder.checkpoints()}

    @cached_property
    def losses(self) -> dict[int, float | None]:
        """The logged ones, by iteration. None for one that was not finite."""
        return {row["iter"]: row["train/loss"] for row in read_rows(self.folder.metrics) if "train/loss" in row}

    @property
    def reached(self) -> int:
        """The last iteration that it is known to have done."""
        return int(max(self.summary.get("iter", 0), *self.losses, *self.checkpoints, 0))

    @cached_property
    def launches(self) -> list[Row]:
        """Each with its --set values. An older record has only the latest's, but a checkpoint may have others."""
        launches = recorded_launches(self.folder, self.record)
        if not launches:
            first = next(map(peek_at_checkpoint, self.checkpoints.values()), {})
            only = {"iter": 0, "processes": first.get("world_size", 1)}
            launches = recorded_launches(self.folder, self.record | {"launches": [only]})
        for launch, following in pairwise(launches):
            if launch.get("overrides") is None:
                launch["overrides"] = self._overrides_saved_at(following["iter"], launches[-1]["overrides"] or [])
        return launches

    def _overrides_saved_at(self, iteration: int, latest: list[str]) -> list[str]:
        saved = peek_at_checkpoint(self.checkpoints[iteration]) if iteration in self.checkpoints else {}
        if saved.get("overrides") is not None:
            return list(saved["overrides"])
        by_key = {parse_override(text)[0]: text for text in latest}
        return list(overrides_as_of(saved["config"], by_key)) if saved.get("config") else latest

    def legs_between(self, start: int, iteration: int) -> list[Leg]:
        """Those of the steps after `start`. The last ends where its launch did, and may go on beyond `iteration`."""
        ends = [launch["iter"] for launch in self.launches[1:]] + [max(iteration, *self.losses, 0)]
        starts = [0, *ends[:-1]]  # an earlier release kept no launch of a parent, so the first has to stand for them
        return [
            Leg(
                max(begin, start),
                end,
                launch["processes"],
                launch.get("cut_for") or launch["processes"],
                self._overrides(launch),
                launch.get("hardware", {}),
                launch is self.launches[-1],
                launch["config"],
                launch["code"],
                launch.get("cwd"),
            )
            for launch, begin, end in zip(self.launches, starts, ends, strict=True)
            if begin < iteration and end > start
        ]

    def _overrides(self, launch: Row) -> list[str]:
        """Only the latest launch's have their secrets."""
        by_key = {parse_override(text)[0]: text for text in self.record.get("overrides", [])}
        texts = without_dropped_settings(launch["overrides"] or [])
        return [by_key.get(parse_override(text)[0], text) if MASK in text else text for text in texts]

    def micro_batch_size(self) -> int | None:
        """What "auto" came to."""
        return next((peek_at_checkpoint(file).get("micro_batch_size") for file in self.checkpoints.values()), None)


class History(StoredRun):
    """The way to one step, from the checkpoint before it."""

    def __init__(self, run: str, iteration: int, config_file: str | None) -> None:
        super().__init__(run)
        self.iteration, total = iteration, self.summary["total_iters"]
        if not 1 <= iteration <= total:
            raise UsageError(f"--iter should be from 1 to the run's {total}, not {iteration}.")
        self.config_file = Path(os.path.normpath(config_file or self.folder.path / self.record.get("config_file", "")))
        if not (config_file or self.config_file.is_file()):
            raise UsageError(
                f"The config file of {run} is not there: it has moved, or the run was made by a script. Name a file "
                "with its config in --config_file."
            )
        if not config_file:
            check_stored_config(self.config_file, self.folder.path)
        self.start = max((done for done in self.checkpoints if done < iteration), default=0)
        self.checkpoint = self.checkpoints.get(self.start)

    def legs(self) -> list[Leg]:
        return self.legs_between(self.start, self.iteration)

    def command_to_go_on(self, override: str) -> str:
        """From before the step, with one more --set."""
        words = ["samerun", "run", "--config_file", _shortest(self.config_file)]
        if self.folder.path.resolve() != self.config_file.parent.resolve():
            words += ["--out_dir", _shortest(self.folder.path)]
        if self.checkpoint is not None:
            words += ["--resume_from", _shortest(self.checkpoint.parent)]
        if (processes := self.legs()[-1].processes) > 1:
            words += ["--nproc", str(processes)]
        saved = peek_at_checkpoint(self.checkpoint).get("overrides") or [] if self.checkpoint else []
        key = parse_override(override)[0]
        own = [show_override(text) for text in self.legs()[-1].overrides if parse_override(text)[0] != key]
        words += [word for text in (*own, override) if text not in saved for word in ("--set", text)]
        return shlex.join(words)


def _shortest(path: Path) -> str:
    return min(os.path.relpath(path), str(path), key=len)
