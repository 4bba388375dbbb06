"""Importing the code that a run has stored, in the place of what the user's files have now.

As with a snapshot, each module keeps its own path in `__file__`, so data beside it is still found.
"""

import importlib.util
import logging
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType

from framework.errors import UsageError
from framework.source.imported import is_installed
from framework.source.snapshot import CopyLoader, read_from_copy, read_source, use_snapshot

logger = logging.getLogger(__name__)

EXTERNAL = "external"

_sources: dict[str, bytes] = {}


def use_stored_code(project: Path, copy: Path) -> None:
    use_snapshot(project, copy, is_whole=True)
    sys.meta_path.insert(0, _ExternalFinder(copy / EXTERNAL))
    _sources.update({file.relative_to(copy).as_posix(): file.read_bytes() for file in copy.rglob("*.py")})


def stored_sources() -> dict[str, bytes]:
    """All of the stored code that this process runs, imported or not."""
    return dict(_sources)


def present_text(name: str, project: Path) -> bytes:
    """Of the user's file that a record has under this name. Empty if it is gone."""
    places = [project / name]
    if name.startswith(f"{EXTERNAL}/"):
        places += [Path(entry, name.removeprefix(f"{EXTERNAL}/")) for entry in sys.path]
    for place in places:
        with suppress(OSError):
            return read_source(place)
    return b""


class UnstoredFinder:
    """Keeps a project's file that the copy lacks from running unasked. It need not be what the run had."""

    def __init__(self, project: Path, copy: Path, values: Iterable[str], refusal: str | None) -> None:
        """A module that one of the user's `values` names may run. So may any, with no `refusal` to end the message."""
        self._roots, self._copy, self._refusal = (project, project.resolve()), copy, refusal
        self._words = {word for value in values for word in re.findall(r"\w+", value)}
        self._named: set[str] = set()  # the files that have run for that reason

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = None if fullname in sys.builtin_module_names else machinery.PathFinder.find_spec(fullname, path, target)
        if not (spec and spec.origin and type(spec.loader) is machinery.SourceFileLoader) or is_installed(spec.origin):
            return None
        file = Path(spec.origin).absolute()
        name = next((file.relative_to(root) for root in self._roots if file.is_relative_to(root)), None)
        if name is None or (self._copy / name).is_file():
            return None
        check = partial(self._check, file, name)

        class Loader(machinery.SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType | None:
                """Only now, because code may look for a module that it never imports."""
                check()
                return super().get_code(fullname)

        spec.loader = Loader(fullname, spec.origin)
        return spec

    def _check(self, file: Path, name: Path) -> None:
        is_package = name.name == "__init__.py"
        names = {file.parent.name, *(path.stem for path in file.parent.iterdir())} if is_package else {name.stem}
        importers = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
        if names & self._words or importers & self._named:
            self._named.add(str(file))
        elif self._refusal is not None:
            raise UsageError(
                f"The stored code imports {name}, of which the run has no copy, and today's file may be another. "
                f"{self._refusal}"
            )
        logger.info("The run has no copy of %s, so that runs as it is today.", name)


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
