"""Checkpoints by name: `epc[1]_iter[5000]_sap[60009]/ckpt.pth.tar`. No file is opened here."""

import re
from dataclasses import dataclass
from pathlib import Path

from framework.errors import UsageError

FILE_NAME = "ckpt.pth.tar"
SHARDS, SHARD_METADATA = "shards", ".metadata"
SHARD_PATTERNS = (SHARD_METADATA, "__*.distcp")
# Hand-written launchers also wrote epc[1_25], and left the iteration out.
_FOLDER_NAME = re.compile(r"epc\[[^\]]*\](?:_iter\[\d+\])?_sap\[(\d+)\]")


@dataclass(frozen=True)
class CheckpointRef:
    """One checkpoint, of this run or from anywhere. A `CheckpointStore` opens it."""

    file: Path

    @property
    def name(self) -> str:
        return self.file.parent.name

    @property
    def samples(self) -> int | None:
        return samples_in_name(self.file.parent)

    @property
    def run(self) -> Path | None:
        return run_of(self.file)

    def __str__(self) -> str:
        return str(self.file)


def folder_name(epoch: int, iteration: int, samples: int) -> str:
    return f"epc[{epoch}]_iter[{iteration}]_sap[{samples}]"


def iteration_in_name(folder: Path) -> int | None:
    named = re.search(r"_iter\[(\d+)\]", folder.name)
    return int(named[1]) if named else None


def samples_in_name(folder: Path) -> int | None:
    """The `sap` of a checkpoint's folder, or None for any other name."""
    match = _FOLDER_NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def samples_in(name: str) -> int:
    match = _FOLDER_NAME.fullmatch(name)
    return int(match[1]) if match else 0


def is_checkpoint_name(name: str) -> bool:
    return _FOLDER_NAME.fullmatch(name) is not None


def list_checkpoints(run: Path) -> list[Path]:
    """A run's checkpoint files, by rising `sap`."""
    found = [(samples_in_name(folder), folder / FILE_NAME) for folder in run.glob("epc*")]
    return [file for _, file in sorted(pair for pair in found if pair[0] is not None and pair[1].is_file())]


def shard_files(checkpoint: Path) -> list[Path]:
    """Those beside a checkpoint's main file. A checkpoint that is saved again has them in `shards-2/`."""
    patterns = (f"{SHARDS}*/{pattern}" for pattern in SHARD_PATTERNS)
    return sorted(file for pattern in patterns for file in checkpoint.parent.glob(pattern))


def find_checkpoints(given: str | Path, flag: str) -> list[Path]:
    """What a user means by a path: one checkpoint file, the one in a checkpoint folder, or all of a run's."""
    path = Path(given).expanduser().absolute()
    if not str(given).strip() or not path.exists():
        raise UsageError(f"{flag} {str(given)!r} does not exist. Give a checkpoint file, its folder or a run's folder.")
    for file in (path, path / FILE_NAME):
        if file.is_file():
            return [followed(file)]
    if files := list_checkpoints(path):
        return files
    raise UsageError(
        f"{flag} {given} holds no checkpoint: neither {FILE_NAME} nor a folder epc[..]_iter[..]_sap[..] with one. "
        "Train first, or give another folder."
    )


def followed(checkpoint: Path) -> Path:
    """The file under its own folder's name, if it was given through a link such as `latest`."""
    return checkpoint.resolve() if run_of(checkpoint) is None and run_of(checkpoint.resolve()) else checkpoint


def run_of(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint file lies in, if it lies in one."""
    return None if samples_in_name(checkpoint.parent) is None else checkpoint.parent.parent
