"""The command line of a launch, from which messages make the commands that they offer."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from framework.run_folder.checkpoints import list_checkpoints
from framework.run_folder.json_files import read_json


@dataclass(frozen=True)
class LaunchCommand:
    """A launch's flags, with no secret, and with absolute paths, so that a command works in any folder."""

    config_file: Path
    mode: str
    source: Sequence[str]  # the flags that name the checkpoint to begin with
    hardware: Sequence[str]
    changes: Sequence[str]  # --set and --pause_at
    whole: Sequence[str] = ()  # the `samerun fork` or `samerun reproduce` that has made this launch
    goes_on_by_itself: bool = False  # whether that command follows a pause with another launch

    def text(self, out_dir: Path, *flags: str) -> str:
        place = ["--config_file", str(self.config_file), "--out_dir", str(out_dir)]
        return shlex.join(["samerun", "run", *place, *self.hardware, *flags])

    def to_resume(self, out_dir: Path, *flags: str) -> str:
        """From the newest checkpoint in `out_dir`."""
        if self.whole:
            return shlex.join([*self.whole, *flags])
        return self.text(out_dir, "--trainer_mode", "train_resume", *self.changes, *flags)

    def to_repeat(self, out_dir: Path, resumes: bool, *flags: str) -> str:
        """From where this launch began."""
        if self.whole:
            return self.to_resume(out_dir, *flags)
        mode = "train_resume" if resumes else self.mode
        return self.text(out_dir, "--trainer_mode", mode, *self.source, *self.changes, *flags)


def how_to_go_back_to(attempt: Path, out_dir: Path, command: LaunchCommand | None, launched: bool) -> str:
    """One of `attempts/`, which has a checkpoint."""
    if command is None:
        if launched:
            return f"give --resume_from {shlex.quote(str(attempt))}"
        return f"call trainer.load_ckpt({str(list_checkpoints(attempt)[-1])!r}) before train()"
    its_config = Path(os.path.normpath(out_dir / read_json(attempt / "run.json").get("config_file", "")))
    if its_config.is_file():  # several configs may have used this folder
        command = replace(command, config_file=its_config)
    return f"run: {command.text(out_dir, '--resume_from', str(attempt))}"
