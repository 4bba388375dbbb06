"""Importing the code that a run has stored, in the place of what the user's files have now.

As with a snapshot, each module keeps its own path in `__file__`, so data beside it is still found.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib import machinery
from pathlib import Path
from types import ModuleType

from framework.source.imported import is_installed
from framework.source.snapshot import CopyLoader, read_from_copy, use_snapshot

EXTERNAL = "external"


def use_stored_code(project: Path, copy: Path) -> None:
    use_snapshot(project, copy, is_whole=True)
    sys.meta_path.insert(0, _ExternalFinder(copy / EXTERNAL))


class _ExternalFinder:
    """Finds the modules that lay outside the project. The record knows them by their names, and not by their paths."""

    def __init__(self, copies: Path) -> None:
        self._copies = copies

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        stem = self._copies.joinpath(*fullname.split("."))
        copied = next(filter(Path.is_file, (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))), None)
        if copied is None and not stem.is_dir():
            return None
        specs = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        present = next(filter(None, specs), None)
        if copied is None:  # a package with no __init__.py
            return present or machinery.ModuleSpec(fullname, None, is_package=True)
        file = str(copied)
        if present and present.origin and present.origin.endswith(f"/{copied.name}"):
            if is_installed(present.origin):
                return None  # the record also has base configs here, whose names may be those of libraries
            file = present.origin
        read_from_copy(Path(file), copied)
        return importlib.util.spec_from_file_location(fullname, file, loader=CopyLoader(fullname, file))
