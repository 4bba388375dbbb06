"""Deleting the checkpoints that a run no longer keeps.

Every name here is relative to an open folder. A path would lead nowhere once the run's folder is renamed, or worse,
into another run that has taken its place.
"""

import fnmatch
import os
from contextlib import suppress

from framework.run_folder.checkpoints import FILE_NAME, SHARD_PATTERNS, SHARDS, is_checkpoint_name
from framework.run_folder.journal import JOURNAL
from framework.run_folder.retention import Saved


def prune(run: int, keep: int | None, saved: Saved) -> None:
    """`run` is a descriptor of the run's folder. Without `keep` only backups can go, so the folder is not listed."""
    names = list(filter(is_checkpoint_name, _names_in(run, ".") if keep else {saved.name, *saved.backups}))
    if not saved.outdated(names, keep):
        return
    whole = [name for name in names if os.access(f"{name}/{FILE_NAME}", os.F_OK, dir_fd=run)]
    for name in saved.outdated(whole, keep):
        _delete(run, name)


def _delete(run: int, name: str) -> None:
    """Whatever else the user has put in the checkpoint's folder stays."""
    shard_folders = [f"{name}/{folder}" for folder in _names_in(run, name) if folder.startswith(SHARDS)]
    files = [f"{name}/{FILE_NAME}", f"{name}/{JOURNAL}"]  # the main file first: without it, this is no checkpoint
    emptied = []
    for folder in shard_folders:
        present = _names_in(run, folder)
        if shards := [file for pattern in SHARD_PATTERNS for file in fnmatch.filter(present, pattern)]:
            files += [f"{folder}/{file}" for file in shards]
            emptied.append(folder)
    for file in files:
        with suppress(FileNotFoundError):
            os.unlink(file, dir_fd=run)
    for folder in (*emptied, name):
        with suppress(OSError):  # unless it is empty
            os.rmdir(folder, dir_fd=run)


def _names_in(run: int, folder: str) -> list[str]:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=run)
    except (FileNotFoundError, NotADirectoryError):
        return []
    try:
        return os.listdir(descriptor)  # noqa: PTH208
    finally:
        os.close(descriptor)
