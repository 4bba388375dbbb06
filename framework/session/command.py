"""The command line of a launch, from which messages make the commands that they offer."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LaunchCommand:
    """Its paths are absolute, so that a command works in any folder, and it has no secret."""

    config_file: Path
    mode: str
    source: Sequence[str]  # the flags that name the checkpoint to begin with
    hardware: Sequence[str]
    changes: Sequence[str]  # --set and --pause_at

    def text(self, out_dir: Path, *flags: str) -> str:
        place = ["--config_file", str(self.config_file), "--out_dir", str(out_dir)]
        return shlex.join(["samerun", "run", *place, *self.hardware, *flags])
