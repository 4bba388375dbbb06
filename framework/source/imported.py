"""The user's source files that this process has imported, and the packages that it could import."""

import hashlib
import os
import platform
import re
import site
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from framework.source.snapshot import read_source

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_OUR_FOLDERS = [f"{Path(__file__).parents[2] / package}{os.sep}" for package in ("framework", "samerun")]
_NOT_THE_USERS = (*LIBRARY_FOLDERS, *_OUR_FOLDERS)
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info")

# Each module's text when it was first seen, because the file may be edited later. A reload gives it a new spec.
_first_seen: WeakKeyDictionary[ModuleType, tuple[Any, bytes]] = WeakKeyDictionary()


def imported_sources(project: Path | None) -> dict[str, bytes]:
    """By their paths in the project, which for a script is the script's folder. Others go under `external/`."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    root, sources = project or (Path(script).absolute().parent if script else Path.cwd()), {}
    for name, module in list(sys.modules.items()):
        # Not by getattr, which makes a lazy module load.
        members = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        file = members.get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or is_installed(file):
            continue
        path, spec = Path(file).absolute(), members.get("__spec__")
        if project and name in ("__main__", "__mp_main__"):  # the launcher's, which differs with the way to launch
            continue
        with suppress(OSError):
            if module not in _first_seen or _first_seen[module][0] is not spec:
                _first_seen[module] = spec, read_source(path)
            sources[_name_for(path, name, root)] = _first_seen[module][1]
    return dict(sorted(sources.items()))


def is_users(definition: Any) -> bool:
    """Whether a module, a class or a function is the user's own, and not a library's or Samerun's."""
    if isinstance(definition, FunctionType):
        file = definition.__code__.co_filename
        return not (is_installed(file) or file.startswith("<frozen"))
    name = definition.__name__ if isinstance(definition, ModuleType) else str(definition.__module__)
    top = name.partition(".")[0]
    if top in sys.builtin_module_names:
        return False
    for module in (sys.modules.get(name), sys.modules.get(top)):  # an extension's inner modules have no file
        if path := getattr(module, "__file__", None):
            return not is_installed(path)
    return top not in sys.stdlib_module_names and not top.startswith("pybind11")


def is_installed(file: str) -> bool:
    return file.startswith(_NOT_THE_USERS) or "/site-packages/" in file or "/dist-packages/" in file


def _name_for(path: Path, module: str, root: Path) -> str:
    path = Path(os.path.normpath(path))
    for folder in (root, root.resolve()):
        if path.is_relative_to(folder):
            return str(path.relative_to(folder))
    depth = module.count(".") + 1 + (path.name == "__init__.py")
    return str(Path("external", *path.parts[1:][-depth:]))


def package_versions() -> dict[str, str]:
    """From the names of their folders. importlib.metadata opens a file for each, which takes longer than a trial."""
    versions = {"python": platform.python_version()}
    for entry in sys.path:
        with suppress(OSError):
            for match in filter(None, (_INSTALLED.fullmatch(path.name) for path in Path(entry).glob("*-info"))):
                versions.setdefault(match[1].lower().replace("_", "-"), match[2])
    return dict(sorted(versions.items()))


def digests(sources: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(text).hexdigest()[:12] for name, text in sources.items()}


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names whose digests differ. A file that only one side has imported is no edit."""
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
