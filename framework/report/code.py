"""Whether two runs had the same code, from the copies in their folders."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.errors import UsageError
from framework.report.runs import Run
from framework.source.edits import behaviour
from framework.source.record import code_versions, files_of

Version = frozenset[tuple[str, str]]  # each file's name and digest
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class _File:
    whole: str  # empty if it has only a config's plain values
    parts: Mapping[str, str]  # by the name that each defines. What defines none is under "".


class StoredCode:
    """Reads each distinct file once, however many runs have it."""

    def __init__(self) -> None:
        self._copies: dict[str, Path] = {}
        self._files: dict[str, _File] = {}

    def versions_of(self, run: Run) -> frozenset[Version]:
        """Those that have trained it. Empty if its folder does not say."""
        with suppress(UsageError, OSError, LookupError, TypeError, AttributeError):
            used, home = {launch.get("code") for launch in run.record.get("launches", ())}, run.folder.code
            stored = code_versions(run.folder)
            versions = [version for version in stored if version["folder"] in used] or stored
            for version in versions:
                for name, digest in files_of(version).items():
                    if digest not in self._copies and (copy := home / version["folder"] / name).is_file():
                        self._copies[digest] = copy
            return frozenset(frozenset(files_of(version).items()) for version in versions)
        return frozenset()

    def differing_files(self, one: Version, other: Version) -> list[str]:
        """A config counts as a whole, whatever its name. In another file, a definition that only one has is no edit."""
        mine, theirs = dict(one - other), dict(other - one)
        edited = [
            name
            for name in mine.keys() & theirs.keys()
            if not _is_config(name) and self._conflict(mine[name], theirs[name])
        ]
        configs = [self._with_code({n: d for n, d in files.items() if _is_config(n)}) for files in (mine, theirs)]
        if any(_is_config(name) for name, _ in one | other):
            return sorted({*edited, *_unmatched(*configs)})
        # Nothing says which file is a script's own. It is one that the other run lacks, and the other way round.
        own = [
            self._with_code({n: d for n, d in a.items() if n not in b and not n.startswith("notebook/")})
            for a, b in ((mine, theirs), (theirs, mine))
        ]
        is_other_script = own[0].keys() - own[1].keys() and own[1].keys() - own[0].keys()
        return sorted({*edited, *(_unmatched(*own) if is_other_script else ())})

    def _conflict(self, one: str, other: str) -> bool:
        mine, theirs = self._file(one).parts, self._file(other).parts
        return any(mine[name] != theirs[name] for name in mine.keys() & theirs.keys())

    def _with_code(self, files: Mapping[str, str]) -> dict[str, str]:
        """Their names, by what they do."""
        return {whole: name for name, digest in files.items() if (whole := self._file(digest).whole)}

    def _file(self, digest: str) -> _File:
        if digest not in self._files:
            try:
                self._files[digest] = _parse(self._copies[digest].read_text(encoding="utf-8", errors="replace"))
            except (KeyError, OSError, SyntaxError, ValueError):  # so any edit counts
                self._files[digest] = _File(digest, {"": digest})
        return self._files[digest]


def _is_config(name: str) -> bool:
    return name.startswith("output/") and Path(name).stem == Path(name).parent.name


def _unmatched(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return [{**one, **other}[whole] for whole in one.keys() ^ other.keys()]


def _parse(source: str) -> _File:
    module = ast.Module(behaviour(source), [])
    for node in ast.walk(module):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    parts = {"": ""}
    for statement in module.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin = getattr(statement, "module", "")
            texts = {alias.asname or alias.name: f"{origin} {alias.name}" for alias in statement.names}
        else:
            texts = {statement.name if isinstance(statement, _DEFINITIONS) else "": ast.dump(statement)}
        for name, text in texts.items():
            parts[name] = parts.get(name, "") + text
    return _File("".join(map(ast.dump, module.body)), parts)
