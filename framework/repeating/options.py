"""What the user has asked of `samerun fork` or `samerun reproduce`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from framework.config.files import ConfigFile
from framework.config.overrides import parse_override, show_override
from framework.config.secrets import MASK
from framework.distributed.launchers import current_launcher
from framework.distributed.pods import detect_pod
from framework.errors import UsageError
from framework.launching.devices import plan_processes
from framework.launching.request import check_overrides
from framework.mirror.bucket import is_url
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row


@dataclass(frozen=True)
class Options:
    run: str
    out_dir: str
    overrides: list[str] = field(default_factory=list)
    config_file: str | None = None
    project: str | None = None
    nproc: int | None = None
    device: str | None = None
    accept_deviation: bool = False

    @property
    def source(self) -> RunFolder:
        return RunFolder(_absolute(self.run))

    @property
    def folder(self) -> RunFolder:
        return RunFolder(_absolute(self.out_dir))

    @property
    def shown_overrides(self) -> list[str]:
        return list(map(show_override, self.overrides))

    def sets(self, key: str) -> bool:
        """Whether a --set value has this key, or a part of it."""
        return any(f"{parse_override(text)[0]}.".startswith(f"{key}.") for text in self.overrides)

    def values_for(self, keys: set[str]) -> list[str]:
        return [text for text in self.overrides if parse_override(text)[0] in keys]

    def check(self) -> None:
        launcher, pod = current_launcher(), detect_pod()
        if pod.count > 1 if pod else launcher.started_us and launcher.place.size > 1:
            others = "several pods" if pod else launcher.name
            raise UsageError(
                f"This command starts its processes itself, so use --nproc in place of {others}. To fork on "
                "several hosts, give `samerun run` the checkpoint in --resume_from, and an --out_dir."
            )
        if is_url(self.run):
            raise UsageError("RUN must be a folder. To fork from a mirror, give its URL to samerun run --resume_from.")
        if not self.out_dir.strip():
            raise UsageError("--out_dir is empty. Name a folder for the new run.")
        if self.folder.path.resolve() == self.source.path.resolve():
            raise UsageError(f"--out_dir is the folder of {self.run} itself. Name another, for the new run.")
        if self.config_file is not None:
            ConfigFile.find(self.config_file)
        if self.project is not None and not _absolute(self.project).is_dir():
            raise UsageError(f"--project {self.project} is not a folder. Name the one that has the project's output/.")
        check_overrides(self.overrides)
        for text in self.overrides:
            if MASK in text:
                raise UsageError(f"--set {text} has {MASK} in the place of a secret. Give the real value.")
        plan_processes(self.nproc, self.device)

    def command(self, name: str, *flags: str) -> list[str]:
        """With absolute paths, so that it works in any folder."""
        words = ["samerun", name, str(self.source.path), *flags, "--out_dir", str(self.folder.path)]
        for flag, path in (("--config_file", self.config_file), ("--project", self.project)):
            if path is not None:
                words += [flag, str(_absolute(path))]
        for flag, value in (("--nproc", self.nproc), ("--device", self.device)):
            if value is not None:
                words += [flag, str(value)]
        return words + [word for text in self.shown_overrides for word in ("--set", text)]

    def names(self, relative: Row) -> bool:
        """Whether RUN is that run. Once it has been deleted, its path alone tells."""
        if run_id := self.source.read_record().get("id"):
            return bool(run_id == relative["id"])
        return bool(str(self.source.path.resolve()) == relative["path"])


def _absolute(path: str) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))
