"""`code/` in a run's folder: a numbered copy of the source and the package versions, for each launch with others."""

import logging
import shutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from framework.config.files import loaded_project
from framework.config.secrets import masked_source
from framework.errors import abridge
from framework.run_folder.folder import CODE_INDEX, RunFolder
from framework.run_folder.json_files import Row, read_json, write_json
from framework.source.cells import notebook_sources
from framework.source.imported import digests, edited, imported_sources, package_versions
from framework.source.late_imports import late_sources, source_root
from framework.source.stored import present_text, stored_sources

logger = logging.getLogger(__name__)

FORMAT = 1
LATER_FILES = "later_files"  # of a version, if it has any

_of_parent: dict[str, bytes] = {}


def sources_in_use() -> dict[str, bytes]:
    imported = _of_parent | notebook_sources() | imported_sources(loaded_project())
    return dict(sorted((imported | late_sources(imported)).items()))


def inherit_sources(sources: Mapping[str, bytes]) -> None:
    """Those of the process that has sent this one its functions and classes, which come without their text."""
    _of_parent.update(sources)


@dataclass(frozen=True)
class Code:
    sources: Mapping[str, bytes]
    packages: Mapping[str, str]

    @classmethod
    def of_this_process(cls) -> "Code":
        return cls(sources_in_use(), package_versions())

    def identity(self) -> Row:
        return {"files": digests(self.sources), "packages": dict(self.packages)}

    def announce_changes(self, before: Row) -> list[str]:
        """Say what differs from an earlier `identity`, and return it."""
        files = edited(before["files"], digests(self.sources))
        packages = [
            f"{n} {before['packages'][n]} -> {self.packages[n]}" for n in edited(before["packages"], self.packages)
        ]
        if files:
            logger.warning("Code that has changed since the checkpoint: %s", abridge(files, 20))
        if packages:
            logger.info("Packages that have changed since the checkpoint: %s", abridge(packages, 20))
        return files + packages

    def write(self, folder: RunFolder, iteration: int) -> str:
        """Returns the name of its version."""
        home = folder.code
        if home.name != "code" and not home.exists():
            logger.info("%s is not Samerun's, so the record of the code goes to %s", folder.path / "code", home)
        versions = code_versions(folder)
        if versions and self._is_version(versions[-1]):
            return str(versions[-1]["folder"])
        if not home.exists():
            _begin_record(folder, [], home)
        copy = home / str(len(versions) + 1)
        shutil.rmtree(copy, ignore_errors=True)  # what a launch left that was killed just here
        packages = "".join(f"{name}=={version}\n" for name, version in self.packages.items())
        _write(copy / "packages.txt", packages)
        _write_sources(copy, self.sources)
        versions.append({"folder": copy.name, "iter": iteration, **self.identity()})
        write_json(home / CODE_INDEX, {"format": FORMAT, "versions": versions})
        return copy.name

    def _is_version(self, version: Row) -> bool:
        """Its later files count as they would be imported now."""
        later, stored = version.get(LATER_FILES, {}), stored_sources()
        now = {name: stored[name] if name in stored else present_text(name, source_root()) for name in later}
        return {key: version[key] for key in ("files", "packages")} == self.identity() and digests(now) == later


class LaterImports:
    """Adds to a version the modules that its launch imports by name, once training has begun."""

    def __init__(self, folder: RunFolder, version: str) -> None:
        self._folder, self._version, self._modules = folder, version, 0

    def store(self) -> None:
        """Cheap enough for every step. A launch that runs stored code keeps all of that, for the steps to come."""
        if self._modules == len(sys.modules):
            return
        self._modules, versions = len(sys.modules), code_versions(self._folder)
        for version in (version for version in versions if version["folder"] == self._version):
            known, sources = files_of(version), stored_sources() | sources_in_use()
            if new := {name: sources[name] for name in sources if name not in known}:
                _write_sources(self._folder.code / self._version, new)
                version[LATER_FILES] = version.get(LATER_FILES, {}) | digests(new)
                write_json(self._folder.code / CODE_INDEX, {"format": FORMAT, "versions": versions})


def files_of(version: Row) -> dict[str, str]:
    """The digests of all that its copy has."""
    return dict(version["files"] | version.get(LATER_FILES, {}))


def inherit_code(parent: RunFolder, fork: RunFolder, used: Collection[str | None]) -> set[str]:
    """The parent's versions up to the last of those `used`, under the same numbers. Returns those."""
    versions = code_versions(parent)
    while versions and versions[-1]["folder"] not in used:
        versions.pop()
    if not versions or fork.code.exists():
        return set()
    _begin_record(fork, versions, parent.code)
    return {version["folder"] for version in versions}


def _begin_record(folder: RunFolder, versions: list[Row], source: Path) -> None:
    """It appears with its index, by which it is known to be ours."""
    shutil.rmtree(draft := folder.path / ".code", ignore_errors=True)
    draft.mkdir()
    for number in map(str, range(1, len(versions) + 1)):
        if (source / number).is_dir():
            shutil.copytree(source / number, draft / number, symlinks=True, copy_function=shutil.copyfile)
    write_json(draft / CODE_INDEX, {"format": FORMAT, "versions": versions}, durable=False)
    draft.rename(folder.code)


def code_versions(folder: RunFolder) -> list[Row]:
    return list(read_json(folder.code / CODE_INDEX).get("versions", []))


def edited_since(folder: RunFolder, project: Path) -> list[str]:
    """The project's files that are no longer as the run's last launch imported them."""
    then = files_of(versions[-1]) if (versions := code_versions(folder)) else {}
    return edited(then, digests({name: (project / name).read_bytes() for name in then if (project / name).is_file()}))


def _write_sources(copy: Path, sources: Mapping[str, bytes]) -> None:
    for name, source in sources.items():
        _write(copy / name, masked_source(source.decode(errors="surrogateescape")))


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode(errors="surrogateescape"))
