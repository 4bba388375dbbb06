"""Where a run's checkpoints are kept: saving, listing, loading, pruning and copying them."""

import itertools
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from framework.atomic_files import sync
from framework.checkpoint.pruning import prune
from framework.checkpoint.seal import save_sealed
from framework.checkpoint.sharing import copy_rows, link_or_copy, share_pictures_and_texts
from framework.errors import UsageError
from framework.run_folder.checkpoints import (
    FILE_NAME,
    SHARDS,
    CheckpointRef,
    iteration_in_name,
    samples_in,
    shard_files,
)
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL, JournalWriter
from framework.run_folder.retention import Saved

logger = logging.getLogger(__name__)

_DRAFT = ".saving"  # always the same name, so that kills leave one draft at most
_MOST_COPIED = 2**30  # bytes of a parent's earlier checkpoints


class Pruned(UsageError):
    """A parent that is still training has taken away the checkpoint."""


class Checkpoint(dict[str, Any]):
    """A checkpoint's content, by key."""

    def __init__(self, content: Mapping[str, Any], ref: CheckpointRef) -> None:
        super().__init__(content)
        self.ref = ref

    @property
    def iteration(self) -> int:
        return int(self.get("num_iterations") or 0)


class CheckpointStore:
    """The checkpoints in a run's folder."""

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

    def save(self, name: str, content: Mapping[str, Any], journal: JournalWriter | None) -> None:
        with self.draft():
            self.complete(name, content, journal)

    def prune(self, keep: int | None, saved: Saved) -> None:
        if keep or saved.backups:
            with self._folder.opened() as run:
                prune(run, keep, saved)

    def copy_in(self, origin: CheckpointRef, name: str, best_name: str | None) -> None:
        """A checkpoint from elsewhere, with its run's history up to there, so that this run stands alone."""
        if origin.run is None:
            self._bring(origin, name, shutil.copyfile)
            return
        parent, before = RunFolder(origin.run), self.list()
        try:
            copy_rows(parent, self._folder, iteration_in_name(Path(name)) or 0)
            self._bring(origin, name, _way_to_bring(parent))
            self._bring_earlier(parent, samples_in(name), best_name)
            share_pictures_and_texts(parent, self._folder, name)
        except Exception:  # the files that made room for these are about to come back
            for checkpoint in set(self.list()) - set(before):
                shutil.rmtree(checkpoint.file.parent, ignore_errors=True)
            self._folder.metrics.unlink(missing_ok=True)
            self._folder.first_steps.unlink(missing_ok=True)
            raise

    def _bring_earlier(self, parent: RunFolder, samples: int, best_name: str | None) -> None:
        """Links cost nothing. Copies keep the other ranks waiting, so apart from the best there is a limit to them."""
        earlier = [found for found in CheckpointStore(parent).list()[::-1] if samples_in(found.name) < samples]
        copied, left = 0, 0
        for checkpoint in earlier:
            if copied > _MOST_COPIED and checkpoint.name != best_name:
                left += 1
                continue
            with suppress(Pruned):
                self._bring(checkpoint, checkpoint.name, _way_to_bring(parent))
                main = self.ref(checkpoint.name).file
                stats = [file.stat() for file in (main, *shard_files(main))]
                copied += sum(stat.st_size for stat in stats if stat.st_nlink == 1)
        if left:
            logger.info("%d earlier checkpoint(s) stay in %s alone, because they cannot be linked.", left, parent.path)

    def _bring(self, checkpoint: CheckpointRef, name: str, bring: Callable[[Path, Path], object]) -> None:
        with self.draft():
            try:
                before = checkpoint.file.stat()
                for file in (*shard_files(checkpoint.file), checkpoint.file):
                    part = FILE_NAME if file == checkpoint.file else f"{file.parent.name}/{file.name}"
                    (path := self.draft_path / part).parent.mkdir(exist_ok=True)
                    bring(file, path)
                    sync(path)
                is_whole = os.path.samestat(before, checkpoint.file.stat())  # its shards go after it
            except FileNotFoundError:
                is_whole = False
            if not is_whole:
                raise Pruned(f"{checkpoint} has just been pruned or replaced by its run. Name a later checkpoint.")
            with suppress(FileNotFoundError):  # never linked, because it is appended to and written again
                shutil.copyfile(checkpoint.file.with_name(JOURNAL), self.draft_path / JOURNAL)
            self._publish(name)

    def receive(self, name: str, files: Iterable[str], fetch: Callable[[str, Path], object]) -> None:
        """A checkpoint with these files. `fetch` writes one of them to a path."""
        with self.draft():
            for file in files:
                (path := self.draft_path / file).parent.mkdir(exist_ok=True)
                fetch(file, path)
                sync(path)
            self._publish(name)

    # A checkpoint is put together in a draft folder, and then appears whole or not at all, whenever a process is
    # killed or the power fails.

    @property
    def draft_path(self) -> Path:
        """Asked for anew each time, because the run's folder may be renamed during a long write."""
        return self._folder.path / _DRAFT

    @contextmanager
    def draft(self) -> Iterator[None]:
        shutil.rmtree(self.draft_path, ignore_errors=True)
        self.draft_path.mkdir(exist_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(self.draft_path, ignore_errors=True)

    def free_shard_folder(self, name: str) -> str:
        """A checkpoint that is saved again keeps its old shards until the new main file is in place."""
        names = (SHARDS if number == 1 else f"{SHARDS}-{number}" for number in itertools.count(1))
        return next(folder for folder in names if not (self._folder.path / name / folder).exists())

    def complete(self, name: str, content: Mapping[str, Any], journal: JournalWriter | None) -> None:
        """Add the main file to the draft, and publish that."""
        if self._folder.metrics.exists():
            sync(self._folder.metrics)  # a resume counts on the rows up to here
        with (self.draft_path / FILE_NAME).open("wb") as file:
            save_sealed(content, file)
        sync(self.draft_path / FILE_NAME)
        self._publish(name, journal)

    def _publish(self, name: str, journal: JournalWriter | None = None) -> None:
        shard_folders = {file.parent for file in shard_files(self.draft_path / FILE_NAME)}
        for folder in shard_folders:
            sync(folder)
        if (target := self._folder.path / name).exists():
            outdated = shard_files(target / FILE_NAME)
            for folder in shard_folders:
                folder.rename(target / folder.name)
            (self.draft_path / FILE_NAME).replace(target / FILE_NAME)
            sync(target)
            _remove(outdated)
        else:
            with journal.carried_by(self.draft_path) if journal else nullcontext():
                self.draft_path.rename(target)
            sync(self._folder.path / name)
        sync(self._folder.path)


def _way_to_bring(parent: RunFolder) -> Callable[[Path, Path], object]:
    """Samerun only ever replaces a checkpoint whole. A loop of the user's own, with no metrics, may write in place."""
    return link_or_copy if parent.metrics.exists() else shutil.copyfile


def _remove(shards: Collection[Path]) -> None:
    for file in shards:
        file.unlink()
    for folder in {file.parent for file in shards}:
        with suppress(OSError):
            folder.rmdir()
