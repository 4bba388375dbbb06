"""Giving a fork the files of its parent, which may be training, saving and pruning meanwhile."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from framework.run_folder.checkpoints import iteration_in_name, samples_in, samples_in_name
from framework.run_folder.curves import parse_row, pictures_in
from framework.run_folder.folder import RunFolder
from framework.run_folder.texts import evaluation_text_files, text_files


def link_or_copy(original: Path, path: Path) -> None:
    """Only for a file that is never changed in place."""
    try:
        os.link(original.resolve(), path)
    except OSError:  # another file system, one without hard links, or another user's file
        shutil.copyfile(original, path)


def copy_rows(parent: RunFolder, fork: RunFolder, iteration: int) -> None:
    """Those of metrics.jsonl and first_steps.jsonl up to this iteration."""
    for original, path in ((parent.metrics, fork.metrics), (parent.first_steps, fork.first_steps)):
        _copy_lines(original, path, iteration)


def copy_training_texts(parent: RunFolder, fork: RunFolder, iteration: int) -> None:
    """No links, because both runs will append to these files."""
    for original in text_files(parent.train_images).values():
        fork.train_images.mkdir(parents=True, exist_ok=True)
        _copy_lines(original, fork.train_images / original.name, iteration)


def _copy_lines(original: Path, path: Path, iteration: int) -> None:
    with suppress(FileNotFoundError), original.open("rb") as rows, path.open("wb") as copy:
        for line in rows:
            row = parse_row(line)
            if not line.endswith(b"\n") or (row and row["iter"] > iteration):
                break
            copy.write(line)


def share_pictures_and_texts(parent: RunFolder, fork: RunFolder, checkpoint: str) -> None:
    """Those of the evaluations and the training steps up to the checkpoint of this name."""
    samples = samples_in(checkpoint)
    copy_training_texts(parent, fork, iteration_in_name(Path(checkpoint)) or 0)

    def steps_in(folder: Path) -> list[Path]:
        return [step for step in folder.glob("epc*") if (samples_in_name(step) or 0) <= samples]

    evaluations = steps_in(parent.train_predictions)
    files = [file for step in evaluations for file in pictures_in(step).values()]
    files += [file for step in evaluations for file in evaluation_text_files(step).values()]
    files += [file for step in steps_in(parent.train_images) for file in step.glob("*.png")]
    for file in files:
        path = fork.path / file.relative_to(parent.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            link_or_copy(file, path)
