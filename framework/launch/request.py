"""What the user asked for on the command line."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from framework.config.files import ConfigFile
from framework.config.overrides import merge_overrides, parse_override
from framework.config.plain import LAUNCH_KEYS
from framework.errors import UsageError, suggest
from framework.run_folder.checkpoints import find_checkpoints, run_of
from framework.run_folder.folder import RunFolder

MODES = ("train_attmpt", "train", "train_resume", "eval")
_FLAG_FOR = {key: f"--{key}" for key in LAUNCH_KEYS} | {"eval_ckpts": "--eval_path"}


@dataclass(frozen=True)
class Request:
    config_file: str
    trainer_mode: str = "train_attmpt"
    eval_path: str | None = None
    nproc: int | None = None
    device: str | None = None
    overrides: list[str] = field(default_factory=list)
    out_dir: str | None = None
    resume_from: str | None = None
    pause_at: int | str | None = None

    def check(self) -> None:
        """Everything that can be checked without importing torch or the config."""
        if self.trainer_mode not in MODES:
            raise UsageError(f"Unknown --trainer_mode {self.trainer_mode!r}. {suggest(self.trainer_mode, MODES)}")
        ConfigFile.find(self.config_file)
        if self.trainer_mode != "eval" and self.eval_path is not None:
            raise UsageError("--eval_path is for evaluating. Add --trainer_mode eval, or leave it out.")
        if self.trainer_mode == "eval" and self.resume_from is not None:
            raise UsageError("--resume_from is for training. Name the checkpoint to evaluate with --eval_path.")
        if self.trainer_mode == "eval" and self.pause_at is not None:
            raise UsageError("--pause_at is for training. Leave it out.")
        if self.out_dir is not None and not self.out_dir.strip():
            raise UsageError("--out_dir is empty. Name a folder, or leave it out to use the config's.")
        for key, _ in map(parse_override, self.all_overrides()):
            if key in _FLAG_FOR:
                raise UsageError(f"--set cannot change {key}, which the launcher gives. Use {_FLAG_FOR[key]}.")

    @property
    def config(self) -> ConfigFile:
        return ConfigFile.find(self.config_file)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.out_dir) if self.out_dir else self.config.path.parent)

    def eval_checkpoints(self) -> list[Path]:
        if self.eval_path is None:
            raise UsageError(
                "--trainer_mode eval needs --eval_path: a checkpoint file, its folder, or a run's folder, "
                f"such as {self.folder.path}"
            )
        return find_checkpoints(self.eval_path, "--eval_path")

    def origin(self) -> Path:
        """The checkpoint that --resume_from names: of a run's folder, the newest."""
        return find_checkpoints(self.resume_from or "", "--resume_from")[-1]

    def all_overrides(self) -> list[str]:
        """The --set values, after those that the run being resumed or evaluated was trained with."""
        own = self.folder
        if self.trainer_mode == "eval":
            run = run_of(self.eval_checkpoints()[0])
        elif self.resume_from is None:
            run = own.path if self.trainer_mode == "train_resume" else None
        elif own.read_record().get("resume_from") == self.resume_from and not Path(self.resume_from).exists():
            run = own.path  # a restarted job, whose starting point has been pruned since
        else:
            run = run_of(self.origin())
        record = RunFolder(run).read_record() if run else {}
        # Values that were set on another config, in another folder, may mean nothing on this one.
        applies = run and (run.resolve() == own.path.resolve() or record.get("config") == [*self.config.names.values()])
        return merge_overrides(record.get("overrides", []) if applies else [], self.overrides)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Request":
        return cls(**json.loads(text))
