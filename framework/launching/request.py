"""What the user asked for on the command line."""

import json
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from framework.config.files import ConfigFile
from framework.config.overrides import parse_override
from framework.config.plain import LAUNCH_KEYS
from framework.errors import UsageError, suggest
from framework.launching.retracing import Retrace
from framework.mirror.bucket import is_url
from framework.run_folder.checkpoints import find_checkpoints
from framework.run_folder.choosing import choose_checkpoints
from framework.run_folder.folder import RunFolder
from framework.run_folder.retrace import RetraceFolder
from framework.source.snapshot import take_snapshot

MODES = ("train_attmpt", "train", "train_resume", "eval", "predict")
_FLAG_FOR = {key: f"--{key}" for key in LAUNCH_KEYS} | {"eval_ckpts": "--eval_path"}


def check_overrides(overrides: list[str]) -> None:
    for key, _ in map(parse_override, overrides):
        if key in _FLAG_FOR:
            raise UsageError(f"--set cannot change {key}, which the launcher gives. Use {_FLAG_FOR[key]}.")


@dataclass(frozen=True)
class LaunchRequest:
    """The arguments of one `samerun run`, in a form that can be sent to its ranks."""

    config_file: str
    trainer_mode: str = "train_attmpt"
    eval_path: str | None = None
    nproc: int | None = None
    device: str | None = None
    overrides: list[str] = field(default_factory=list)
    out_dir: str | None = None
    resume_from: str | None = None
    pause_at: int | str | None = None
    verbose: bool = False
    checkpoint: str | None = None  # which of `eval_path`
    smoke: bool = False
    accept_deviation: bool = False
    snapshot: str | None = None  # the folder with a copy of the project's code
    is_shipped: bool = False  # whether this machine may have that copy alone
    remembers: bool = True  # whether the --set values of the checkpoint apply too
    mirror_part: str | None = None  # where below checkpoint.mirror a search has this run
    mirror_is_copy: bool = False  # whether the search alone decides where it goes on from
    retrace: Retrace | None = None

    def check(self) -> None:
        """Everything that can be checked without importing torch or the config."""
        self.check_flags()
        if self.trains and self.retrace is None and (plan := RetraceFolder(self.folder).read()):
            raise UsageError(
                f"{self.folder.path} is still following the history of another run. Choose another --out_dir, or go "
                f"on with: {shlex.join(plan['command'])}"
            )
        if not self.trains:
            self.eval_checkpoints()
        elif self.resume_from is not None and not (self.url_to_read or self.has_gone_past_origin()):
            self.origin()

    def check_flags(self) -> None:
        """What holds on any machine that has the config."""
        if self.trainer_mode not in MODES:
            raise UsageError(f"Unknown --trainer_mode {self.trainer_mode!r}. {suggest(self.trainer_mode, MODES)}")
        _ = self.config
        if self.trains and self.eval_path is not None:
            raise UsageError("--eval_path is for evaluating. Add --trainer_mode eval or predict, or leave it out.")
        if self.trains and self.checkpoint is not None:
            raise UsageError("--checkpoint is for --trainer_mode eval and predict. To train on, use --resume_from.")
        if not self.trains and self.resume_from is not None:
            raise UsageError("--resume_from is for training. Name the checkpoint to evaluate with --eval_path.")
        if not self.trains and self.pause_at is not None:
            raise UsageError("--pause_at is for training. Leave it out.")
        if self.out_dir is not None and not self.out_dir.strip():
            raise UsageError("--out_dir is empty. Name a folder, or leave it out to use the config's.")
        if self.trainer_mode == "eval" and self.eval_path is None and self.checkpoint is None:
            raise UsageError(
                "--trainer_mode eval needs --eval_path: a checkpoint file, its folder, or a run's folder, "
                f"such as {self.folder.path}. Or choose one of this run's with --checkpoint best, last or an iteration."
            )
        check_overrides(self.overrides)

    @property
    def trains(self) -> bool:
        return self.trainer_mode not in ("eval", "predict")

    @property
    def leaves_start_open(self) -> bool:
        """Whether the folder and the mirror decide if the run goes on or starts afresh."""
        return self.trainer_mode == "train_attmpt" and self.resume_from is None

    @property
    def config(self) -> ConfigFile:
        """That of a stored run need no longer exist, and a shipped one may be on another machine."""
        return ConfigFile(Path(self.config_file)) if self.whole_copy else ConfigFile.find(self.config_file)

    @property
    def whole_copy(self) -> Path | None:
        """The copy of the code that stands in for the project, which need not be on this machine."""
        return Path(self.snapshot) if self.snapshot and self.is_shipped else self.stored_code

    @property
    def stored_code(self) -> Path | None:
        return Path(self.retrace.code) if self.retrace and self.retrace.code else None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.out_dir) if self.out_dir else self.config.path.parent)

    @property
    def url_to_read(self) -> str | None:
        """The mirror that --eval_path or --resume_from names."""
        return next(filter(is_url, (self.eval_path, self.resume_from)), None)

    def eval_checkpoints(self) -> list[Path]:
        """None yet, if they are to be fetched."""
        if self.url_to_read:
            return []
        if self.eval_path is not None:
            return self.chosen_among(Path(self.eval_path).expanduser(), find_checkpoints(self.eval_path, "--eval_path"))
        own = self.folder.path if self.folder.checkpoints() else self.config.path.parent
        return self.chosen_among(own, find_checkpoints(own, "The run"))

    def chosen_among(self, run: Path, files: list[Path], url: str | None = None) -> list[Path]:
        """Unless --checkpoint says which, an evaluation takes them all and a prediction the best."""
        if self.checkpoint is None and self.trainer_mode == "eval":
            return files
        return choose_checkpoints(run, files, [] if self.checkpoint is None else [self.checkpoint], url=url)

    def origin(self) -> Path:
        """The checkpoint that --resume_from names: of a run's folder, the newest."""
        return find_checkpoints(self.resume_from or "", "--resume_from")[-1]

    def has_gone_past_origin(self) -> bool:
        """Whether this is a restarted job, whose --resume_from has been pruned since."""
        recorded = self.folder.read_record().get("resume_from")
        return recorded is not None and recorded == self.resume_from and not Path(recorded).exists()

    def with_snapshot(self) -> "LaunchRequest":
        """The same request, to run from a copy of the project's code that is taken now."""
        config = self.config
        return replace(self, snapshot=str(take_snapshot(config.project, config.path, config.home / ".snapshots")))

    def flags(self) -> list[str]:
        """Those of `samerun run` that ask for the same. Each has its value in one word, which may begin with a dash."""
        names = ("config_file", "out_dir", "nproc", "device", "eval_path", "checkpoint", "resume_from", "pause_at")
        flags = [f"--{name}={value}" for name in names if (value := getattr(self, name)) is not None]
        if self.trainer_mode != "train_attmpt":
            flags.append(f"--trainer_mode={self.trainer_mode}")
        flags += [f"--{name}" for name in ("accept_deviation", "verbose") if getattr(self, name)]
        return [*flags, *(f"--set={text}" for text in self.overrides)]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "LaunchRequest":
        fields = json.loads(text)
        retrace = fields.pop("retrace", None)
        return cls(**fields, retrace=retrace and Retrace(**retrace))
