"""Where a run's checkpoints are kept: saving, listing, loading, pruning and copying them."""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from framework.checkpoint.reading import read_checkpoint
from framework.checkpoint.seal import seal
from framework.run_folder.checkpoints import FILE_NAME, CheckpointRef
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL

_DRAFT = ".saving"  # always the same name, so that kills leave one draft at most


class Checkpoint(dict[str, Any]):
    """A checkpoint's content, by key."""

    def __init__(self, content: Mapping[str, Any], ref: CheckpointRef) -> None:
        super().__init__(content)
        self.ref = ref

    @property
    def iteration(self) -> int:
        return int(self.get("num_iterations") or 0)

    @property
    def is_ours(self) -> bool:
        """One from a hand-written launcher has only weights, an optimizer and counters."""
        return "format" in self


class CheckpointStore:
    """Those in a run's folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def ref(self, name: str) -> CheckpointRef:
        """Whether or not it has been saved."""
        return CheckpointRef(self._folder.path / name / FILE_NAME)

    def exists(self, name: str) -> bool:
        return self.ref(name).file.exists()

    def holds(self, checkpoint: CheckpointRef | None) -> bool:
        run = checkpoint and checkpoint.run
        return bool(run and run.resolve() == self._folder.path.resolve())

    def list(self) -> list[CheckpointRef]:
        """Oldest first."""
        return [CheckpointRef(file) for file in self._folder.checkpoints()]

    @staticmethod
    def load(checkpoint: CheckpointRef) -> Checkpoint:
        return Checkpoint(read_checkpoint(checkpoint.file), checkpoint)

    def save(self, name: str, content: Mapping[str, Any]) -> None:
        def write(draft: BinaryIO) -> None:
            torch.save(content, draft)
            seal(draft)

        if self._folder.metrics.exists():
            _sync(self._folder.metrics)  # a resume counts on the rows up to here
        self._publish(name, write)

    def prune(self, keep: int, protected: Collection[str]) -> None:
        for checkpoint in self.list()[:-keep]:
            if checkpoint.name not in protected:
                checkpoint.file.unlink()
                checkpoint.file.with_name(JOURNAL).unlink(missing_ok=True)
                with suppress(OSError):  # whatever else the user put in the folder stays
                    checkpoint.file.parent.rmdir()

    def copy_in(self, origin: CheckpointRef, name: str, best_name: str | None) -> None:
        """A checkpoint from elsewhere, with its run's metrics and best checkpoint, so that this run stands alone."""
        if origin.run is not None:
            source = CheckpointStore(folder := RunFolder(origin.run))
            if folder.metrics.exists():
                shutil.copyfile(folder.metrics, self._folder.metrics)
            if best_name and best_name != name and source.exists(best_name):
                self._copy(source.ref(best_name), best_name)
        self._copy(origin, name)

    def _copy(self, checkpoint: CheckpointRef, name: str) -> None:
        with checkpoint.file.open("rb") as original:
            self._publish(name, lambda draft: shutil.copyfileobj(original, draft))
        with suppress(FileNotFoundError):
            shutil.copyfile(checkpoint.file.with_name(JOURNAL), self.ref(name).file.with_name(JOURNAL))

    def _publish(self, name: str, write: Callable[[BinaryIO], None]) -> None:
        """Make a checkpoint appear whole or not at all, whenever the process is killed or the power fails."""
        folder = self._folder
        (folder.path / _DRAFT).mkdir(exist_ok=True)
        try:
            with (folder.path / _DRAFT / FILE_NAME).open("w+b") as opened:
                write(opened)
                opened.flush()
                os.fsync(opened.fileno())
            run = folder.path  # asked again, because it may have been renamed during a long write
            if (run / name).exists():
                (run / _DRAFT / FILE_NAME).replace(run / name / FILE_NAME)
            else:
                (run / _DRAFT).rename(run / name)
            _sync(folder.path / name)
            _sync(folder.path)
        finally:
            shutil.rmtree(folder.path / _DRAFT, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
