"""Whether two runs' `data.root` hold the same files, for datasets of which a run keeps no digest."""

import hashlib
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from framework.report.runs import Run

_MOST_FILES, _MOST_BYTES = 20_000, 2**28  # so that a table never reads all of ImageNet


class _Tree:
    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def files(self) -> dict[str, os.stat_result]:
        """By their paths from the root. Empty if there is too much to read."""
        files, total = dict[str, os.stat_result](), 0
        for count, (folder, _, names) in enumerate(os.walk(self._root, followlinks=True)):
            if count + len(files) + len(names) > _MOST_FILES:
                return {}
            for path in (Path(folder, name) for name in names):
                if path.is_file():  # a pipe would never end
                    files[str(path.relative_to(self._root))] = stat = path.stat()
                    total += stat.st_size
        return files if total <= _MOST_BYTES else {}

    @cached_property
    def digests(self) -> dict[str, bytes]:
        return {name: hashlib.sha256((self._root / name).read_bytes()).digest() for name in self.files}

    def is_older_than(self, run: Run) -> bool:
        launched = run.folder.train_config.stat().st_mtime
        return bool(self.files) and all(stat.st_mtime <= launched for stat in self.files.values())


class DataRoots:
    """Reads each folder once."""

    def __init__(self) -> None:
        self._trees: dict[Path, _Tree] = {}

    def have_same_files(self, one: Run, other: Run) -> bool:
        """False if that cannot be seen: a folder is gone, is too large, or has changed since its run."""
        with suppress(
            OSError, RuntimeError, LookupError, TypeError, AttributeError
        ):  # the last are of a damaged record
            if (first := _root_of(one)) and (second := _root_of(other)):
                if first.samefile(second):
                    return True
                mine, theirs = (self._trees.setdefault(root, _Tree(root)) for root in (first, second))
                are_as_then = mine.is_older_than(one) and theirs.is_older_than(other)
                return are_as_then and mine.files.keys() == theirs.files.keys() and mine.digests == theirs.digests
        return False


def _root_of(run: Run) -> Path | None:
    root = run.config.get("data.root")
    if run.url or not isinstance(root, str):
        return None
    launch = (run.record.get("launches") or [{}])[-1]
    return Path(run.record.get("project", ""), launch.get("cwd", ""), Path(root).expanduser())
