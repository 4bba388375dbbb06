"""The code that a run has stored, made fit to run: where its project is now, and the secrets that its copy lacks."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.config.files import ConfigFile
from framework.config.secrets import MASK, could_have_been
from framework.replay.history import Leg, StoredRun
from framework.source.imported import digests, edited, package_versions
from framework.source.record import code_versions, files_of
from framework.source.stored import present_text


def find_project(run: StoredRun) -> Path | None:
    """It may have moved with the run, or the run without it. One that is gone keeps its former place."""
    by_folder = None
    if relative := run.record.get("config_file"):
        with suppress(IndexError):  # the run has moved to near the root
            by_folder = ConfigFile(Path(os.path.normpath(run.folder.path / relative))).project
    recorded = Path(run.record["project"]) if "project" in run.record else None
    tasks = Path("output", *(run.record.get("config") or ())[:1])
    if by_folder and (by_folder / tasks).is_dir():
        return by_folder
    if recorded and recorded.is_dir():
        return recorded
    return Path.cwd() if (Path.cwd() / tasks).is_dir() else recorded or by_folder


@dataclass(frozen=True)
class StoredCode:
    """One version in a run's `code/`."""

    folder: Path
    files: dict[str, str]  # the digest of each, as it was before its secrets were masked
    packages: dict[str, str]

    @classmethod
    def of(cls, run: StoredRun, leg: Leg) -> "StoredCode | None":
        for version in code_versions(run.folder):
            if version["folder"] == leg.code:
                return cls(run.folder.code / version["folder"], files_of(version), version["packages"])
        return None

    def can_run(self, leg: Leg) -> bool:
        """A script's cannot: it would do whatever else it did, and train into the run's own folder."""
        return leg.config in self.files and all((self.folder / name).is_file() for name in self.files)

    def changed_packages(self) -> list[str]:
        now = package_versions()
        changes = [f"{name} {self.packages[name]} -> {now[name]}" for name in edited(self.packages, now)]
        return changes + [f"{name} {version} -> none" for name, version in self.packages.items() if name not in now]

    def write_runnable(self, into: Path, project: Path) -> list[str]:
        """With the secrets that the project's own files still have. Returns the files that keep a mask."""
        masked = []
        for file in self.folder.rglob("*.py"):
            name, text = file.relative_to(self.folder).as_posix(), file.read_bytes()
            if not self._is_original(name, text) and MASK.encode() in text:
                text, lacks_secret = self._unmasked(name, text, present_text(name, project))
                masked += [name] if lacks_secret else []
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            (into / name).write_bytes(text)
        return sorted(masked)

    def _is_original(self, name: str, text: bytes) -> bool:
        return digests({name: text})[name] == self.files.get(name)

    def _unmasked(self, name: str, stored: bytes, present: bytes) -> tuple[bytes, bool]:
        """In a file that has been edited since, a masked line is taken from the one line that it could have been."""
        if self._is_original(name, present):
            return present, False
        choices = set(present.decode(errors="surrogateescape").splitlines(keepends=True))
        lines, lacks_secret = stored.decode(errors="surrogateescape").splitlines(keepends=True), False
        for number, line in enumerate(lines):
            if MASK in line and line not in choices:
                fitting = [choice for choice in choices if _fits(line, choice)]
                lines[number] = fitting[0] if len(fitting) == 1 else line
                lacks_secret |= len(fitting) != 1
        return "".join(lines).encode(errors="surrogateescape"), lacks_secret


def _fits(masked_line: str, line: str) -> bool:
    """A mask stands for a part of one literal, so it must not take in code that has been added behind that."""
    has_same_literals = all(masked_line.count(mark) == line.count(mark) for mark in "\"'")
    return has_same_literals and could_have_been(masked_line, line)
