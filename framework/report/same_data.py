"""Whether two runs' `data.root` hold the same files, for datasets of which a run keeps no digest."""

import filecmp
import os
from contextlib import suppress
from pathlib import Path

from framework.report.runs import Run

_MOST_FILES, _MOST_BYTES = 20_000, 2**28  # so that a table never reads all of ImageNet


def have_same_files(one: Run, other: Run) -> bool:
    """False if that cannot be seen: a folder is gone, is too large, or has changed since its run."""
    with suppress(OSError, RuntimeError):
        if (mine := _root_of(one)) and (theirs := _root_of(other)):
            if mine.samefile(theirs):
                return True
            sizes = _sizes(mine, one)
            return (
                bool(sizes)
                and sizes == _sizes(theirs, other)
                and all(filecmp.cmp(mine / name, theirs / name, shallow=False) for name in sizes)
            )
    return False


def _root_of(run: Run) -> Path | None:
    root = run.config.get("data.root")
    if run.url or not isinstance(root, str):
        return None
    launch = (run.record.get("launches") or [{}])[-1]
    return Path(run.record.get("project", ""), launch.get("cwd", ""), Path(root).expanduser())


def _sizes(root: Path, run: Run) -> dict[str, int]:
    """By each file's path from the root."""
    sizes, total, launched = dict[str, int](), 0, run.folder.train_config.stat().st_mtime
    for count, (folder, _, names) in enumerate(os.walk(root, followlinks=True)):
        for path in (Path(folder, name) for name in names):
            stat = path.stat()
            total += stat.st_size
            if stat.st_mtime > launched or total > _MOST_BYTES or len(sizes) > _MOST_FILES:
                return {}
            sizes[str(path.relative_to(root))] = stat.st_size
        if count > _MOST_FILES:
            return {}
    return sizes
