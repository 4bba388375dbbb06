"""What a run's folder says of how it came to a step."""

import os
import shlex
from dataclasses import dataclass
from functools import cached_property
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
from framework.run_folder.json_files import read_json
from framework.state.migrations import without_dropped_settings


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


class History:
    def __init__(self, run: str, iteration: int, config_file: str | None) -> None:
        self.folder, self.iteration = RunFolder(Path(run)), iteration
        if is_url(run) or not (record := self.folder.read_record()):
            raise UsageError(f"{run} is not a run's folder on this machine: it has no run.json. Name the folder.")
        self._record, summary = record, read_json(self.folder.summary)
        if "total_iters" not in summary:
            raise UsageError(f"{run} has taken no step in Samerun's own loop, so there is none to replay.")
        if not 1 <= iteration <= summary["total_iters"]:
            raise UsageError(f"--iter should be from 1 to the run's {summary['total_iters']}, not {iteration}.")
        self.config_file = Path(os.path.normpath(config_file or self.folder.path / record.get("config_file", "")))
        if not (config_file or self.config_file.is_file()):
            raise UsageError(
                f"The config file of {run} is not there: it has moved, or the run was made by a script. Name a file "
                "with its config in --config_file."
            )
        if not config_file:
            check_stored_config(self.config_file, self.folder.path)
        self._checkpoints = {iteration_of(file): file for file in self.folder.checkpoints()}
        self.start = max((done for done in self._checkpoints if done < iteration), default=0)
        self.checkpoint = self._checkpoints.get(self.start)

    @cached_property
    def losses(self) -> dict[int, float | None]:
        """The logged ones, by iteration. None for one that was not finite."""
        return {row["iter"]: row["train/loss"] for row in read_rows(self.folder.metrics) if "train/loss" in row}

    def legs(self) -> list[Leg]:
        """From the checkpoint on. The last ends where its launch did, and may go on beyond the step."""
        launches = self._record.get("launches") or [{"iter": 0, "processes": 1}]
        ends = [launch["iter"] for launch in launches[1:]] + [max(self.iteration, *self.losses, 0)]
        starts = [0, *ends[:-1]]  # of a fork, the first launch has to stand for its parent's too
        return [
            Leg(
                max(start, self.start),
                end,
                launch["processes"],
                launch.get("cut_for", launch["processes"]),
                self._overrides(launch, end),
                launch.get("hardware", {}),
                launch is launches[-1],
            )
            for launch, start, end in zip(launches, starts, ends, strict=True)
            if start < self.iteration and end > self.start
        ]

    def _overrides(self, launch: dict[str, Any], end: int) -> list[str]:
        """Only the latest launch's have their secrets. An older record has no others, but a checkpoint may."""
        latest, texts = self._record.get("overrides", []), launch.get("overrides")
        if texts is None and end in self._checkpoints:
            texts = peek_at_checkpoint(self._checkpoints[end]).get("overrides")
        by_key = {parse_override(text)[0]: text for text in latest}
        texts = without_dropped_settings(latest if texts is None else texts)
        return [by_key.get(parse_override(text)[0], text) if MASK in text else text for text in texts]

    def micro_batch_size(self) -> int | None:
        """What "auto" came to."""
        return next((peek_at_checkpoint(file).get("micro_batch_size") for file in self._checkpoints.values()), None)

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
