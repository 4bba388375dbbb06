"""Finding at the start of a run the images that a list names and the disk lacks."""

import functools
import os
from collections.abc import Iterable


def find_missing(files: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Each folder is listed once, which on a network's disk is far quicker than asking after each file."""

    @functools.cache
    def files_in(folder: str) -> set[str]:
        try:
            return {entry.name for entry in os.scandir(folder or ".") if entry.is_file()}
        except OSError:
            return set()

    def exists(file: str) -> bool:
        folder, name = os.path.split(file)
        return name in files_in(folder) or os.access(file, os.F_OK)  # the file system may ignore case

    return [(index, file) for index, file in files if not exists(file)]
