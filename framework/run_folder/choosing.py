"""`--checkpoint best`, `last` or an iteration: which of a run's checkpoints the user means."""

import re
from collections.abc import Sequence
from pathlib import Path

from framework.errors import UsageError, abridge
from framework.run_folder.checkpoints import FILE_NAME
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import read_json


def choose_checkpoints(
    folder: Path, files: list[Path], names: Sequence[str], average: int | None = None, url: str | None = None
) -> list[Path]:
    """With no names: the best, or the last of a run that monitors nothing or is one of several folds."""
    run = url or folder
    if average is not None:
        if names or not 1 <= average <= len(files):
            raise UsageError(f"--average takes from 1 to the {len(files)} checkpoints of {run}, and no --checkpoint.")
        return files[-average:]
    summary = read_json(RunFolder(folder).summary)
    best, chosen = summary.get("best"), []
    for name in names or ["best" if best and "fold" not in summary else "last"]:
        if name == "best" and not best:
            raise UsageError(f"{run} has no best checkpoint, because it monitored no metric. Use --checkpoint last.")
        pattern = rf".*_iter\[{best['iter'] if best and name == 'best' else re.escape(name)}\]_.*"
        wanted = Path(name.removesuffix(FILE_NAME)).name
        found = [file for file in files if file.parent.name == wanted or re.fullmatch(pattern, file.parent.name)]
        if not (found := files[-1:] if name == "last" else found):
            present = abridge((file.parent.name for file in files), 12)
            raise UsageError(f"{run} has no checkpoint {name!r} on disk. Give --checkpoint last, or one of: {present}.")
        chosen += found
    return chosen
