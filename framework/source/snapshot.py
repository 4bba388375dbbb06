"""`--snapshot`: running from a copy of the project's Python files, while the originals are edited.

Modules keep their own paths in `__file__`, and only their text comes from the copy. So data that a config finds
through `__file__` is still found, and the run is recorded as it would be without a snapshot.
"""

import hashlib
import importlib.util
import linecache
import os
import pkgutil
import shutil
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType

from framework.config.secrets import masked_source
from framework.errors import UsageError

_MOST_LEVELS_WITHOUT_CODE = 2  # so that a data set inside the project is not searched
_MOST_FILES = 50_000
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
)


@dataclass(frozen=True)
class _Snapshot:
    project: Path
    copy: Path
    is_whole: bool  # whether it has all that was imported, so that it overrules what the project has gained since
    elsewhere: dict[Path, Path] = field(default_factory=dict)  # the copies of files outside the project

    def of(self, path: Path) -> Path | None:
        for root in (self.project, self.project.resolve()):
            if path.is_relative_to(root) and (copied := self.copy / path.relative_to(root)).exists():
                return copied
        return self.elsewhere.get(path)

    def of_config(self, path: Path) -> Path | None:
        """A record has a base config from outside the project by its name alone."""
        by_name = self.copy / "external" / path.name
        is_outside = self.is_whole and not path.is_relative_to(self.project)
        return self.of(path) or (by_name if is_outside and by_name.is_file() else None)


_in_use: _Snapshot | None = None


def take_snapshot(project: Path, config: Path, into: Path) -> Path:
    """Returns the copy's folder, which is named by its content, so that unchanged code is stored once."""
    draft, digest = into / f".{uuid.uuid4().hex}", hashlib.sha256()
    try:
        for count, file in enumerate(sorted({config, *project.glob("output/*/*/*/*.py"), *_modules(project, 0)})):
            if count == _MOST_FILES:
                raise UsageError(f"{project} has more than {_MOST_FILES:,} Python files, too many for --snapshot.")
            copied = draft / file.relative_to(project)
            copied.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copied)  # with its permissions, because nothing in it is masked
            if masked_source(text := copied.read_text(encoding="utf-8", errors="replace")) != text:
                copied.chmod(0o600)
            digest.update(bytes(file.relative_to(project)) + hashlib.sha256(copied.read_bytes()).digest())
        folder = into / digest.hexdigest()[:12]
        return folder if folder.exists() else draft.rename(folder)
    except OSError as error:
        raise UsageError(
            f"--snapshot cannot copy the code to {into}: {error}. Fix that, or leave out --snapshot."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _modules(folder: Path, levels_without_code: int) -> Iterator[Path]:
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    files = [Path(entry.path) for entry in entries if entry.name.endswith(".py") and entry.is_file()]
    yield from files
    levels_without_code = 0 if files else levels_without_code + 1
    if levels_without_code <= _MOST_LEVELS_WITHOUT_CODE:
        for entry in entries:
            leads_back = entry.is_symlink() and folder.resolve().is_relative_to(Path(entry.path).resolve())
            if entry.is_dir() and not leads_back and not Path(entry.path, "run.json").exists():
                yield from _modules(Path(entry.path), levels_without_code)


def use_snapshot(project: Path, copy: Path, is_whole: bool = False) -> None:
    """From now on, this process imports the project from the copy. A file that the copy lacks is read in place."""
    global _in_use
    if not copy.is_dir():
        raise UsageError(f"The snapshot {copy} has been removed. Give the command again, to take a new one.")
    _in_use = _Snapshot(project, copy, is_whole)
    sys.path_hooks.insert(0, _finder_for)
    sys.path_importer_cache.clear()


def read_from_copy(file: Path, copied: Path) -> None:
    """For a file outside the project."""
    assert _in_use is not None
    _in_use.elsewhere[file] = copied


def read_source(file: Path) -> bytes:
    """A Python file as this process runs it."""
    if _in_use is None or (copied := _in_use.of(file)) is None:
        return file.read_bytes()
    source = copied.read_bytes()
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache[str(file)] = (len(source), None, lines, str(file))  # for tracebacks. With no time, it stays.
    return source


def source_exists(file: Path) -> bool:
    if _in_use is not None and (copied := _in_use.of_config(file)):
        read_from_copy(file, copied)
        return True
    return file.is_file()


def _finder_for(entry: str) -> "_Finder":
    if _in_use is None or (copied := _in_use.of(Path(entry).absolute())) is None:
        raise ImportError(entry)  # which leaves the entry to Python's own finders
    return _Finder(Path(entry).absolute(), copied)


class _Finder(machinery.FileFinder):
    def __init__(self, folder: Path, copied: Path) -> None:
        super().__init__(str(folder), *_LOADERS)
        self._folder, self._copied = folder, copied

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        for relative in (f"{name}/__init__.py", f"{name}.py"):
            if (self._copied / relative).is_file():
                file = str(self._folder / relative)
                return importlib.util.spec_from_file_location(fullname, file, loader=CopyLoader(fullname, file))
        if _in_use and _in_use.is_whole and (self._copied / name).is_dir():  # a package with no __init__.py
            spec = machinery.ModuleSpec(fullname, None)
            spec.submodule_search_locations = [str(self._folder / name)]
            return spec
        return super().find_spec(fullname, target)


@pkgutil.iter_importer_modules.register  # type: ignore[attr-defined, untyped-decorator]
def _list_modules(finder: _Finder, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """For a package that imports all its modules."""
    copies = machinery.FileFinder(str(finder._copied))
    return pkgutil.iter_importer_modules(copies, prefix)  # type: ignore[attr-defined, no-any-return]


class CopyLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from `__pycache__`, which belongs to the original."""
        return compile(read_source(Path(self.path)), self.path, "exec", dont_inherit=True)
