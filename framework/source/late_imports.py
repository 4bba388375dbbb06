"""The project's modules that are imported inside a function, perhaps only in a later step or in a loader's worker."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from framework.config.files import loaded_project
from framework.source.snapshot import read_source

_INDENTED_IMPORT = re.compile(rb"^[ \t]+(from|import)[ \t]", re.MULTILINE)
_OURS = ("framework", "samerun")  # the project may be a checkout of Samerun


def source_root() -> Path:
    """The folder from which the record names its files."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return loaded_project() or (Path(script).absolute().parent if script else Path.cwd())


def late_sources(imported: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that the import statements of these lead to, and that are not among them. None is run."""
    root, found = source_root(), dict[str, bytes]()
    waiting = [
        (name, text)
        for name, text in imported.items()
        if not name.startswith("external/") and _INDENTED_IMPORT.search(text)
    ]
    while waiting:
        for name in set(_files_named_in(*waiting.pop())) - imported.keys() - found.keys():
            with suppress(OSError, SyntaxError):  # most are libraries, which the project has no file for
                found[name] = read_source(root / name)
                waiting.append((name, found[name]))
    return found


def _files_named_in(name: str, text: bytes) -> Iterator[str]:
    for module in _modules_named_in(name, text):
        if module and module[0] not in _OURS:
            for depth in range(1, len(module) + 1):
                path = "/".join(module[:depth])
                yield from (f"{path}.py", f"{path}/__init__.py")


def _modules_named_in(name: str, text: bytes) -> Iterator[list[str]]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # Python reports it, if the file is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = PurePath(name).parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*package, *module, alias.name] for alias in node.names)
