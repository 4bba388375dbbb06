"""Commands for the reader to copy."""

import os
import shlex
from pathlib import Path


def command(*words: object) -> str:
    return shlex.join(["samerun", *map(str, words)])


def near(path: Path) -> Path:
    """From the working directory, if it lies below that."""
    path = Path(os.path.normpath(path))
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
