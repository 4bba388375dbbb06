"""A manifest lists the objects that make up a run at one moment. It is written after them, and never changed.

    writers/<launch>.json                               who may write: see claim.py
    manifests/<attempt>-<launch>-<serial>.json
    attempts/<attempt>/<launch>/<checkpoint>.<tag>/     a checkpoint's files, as in the run's folder
    attempts/<attempt>/<launch>/blocks/<sha256>         a piece of any other file

A launch writes only below its own number, so one that has been replaced cannot damage what its successor has listed.
An attempt has the number of the launch that began it. A launch deletes only within its own attempt.
"""

import json
import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel, ValidationError

from framework.errors import UsageError
from framework.mirror.bucket import Bucket
from framework.run_folder.checkpoints import FILE_NAME, samples_in

FORMAT = 1
MANIFESTS = "manifests"
_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.json")


def _inside(path: str) -> str:
    if {"", ".", ".."} & set(path.split("/")):
        raise ValueError("leads out of its folder")
    return path


Relative = Annotated[str, AfterValidator(_inside)]


class Version(NamedTuple):
    """The number of a manifest, by which a later one compares as greater."""

    launch: int
    serial: int
    attempt: int

    @property
    def name(self) -> str:
        return f"{MANIFESTS}/{self.attempt}-{self.launch}-{self.serial}.json"

    @property
    def folder(self) -> str:
        return f"attempts/{self.attempt}"


class TornManifest(UsageError):
    """The manifest that counts cannot be read, and none is left that could stand in for it."""

    def __init__(self, message: str, version: Version | None = None) -> None:
        super().__init__(message)  # pickle, which takes it to the other ranks, passes the message alone
        self.version = version


class StoredCheckpoint(BaseModel):
    """Where a checkpoint's files lie in the mirror."""

    folder: Relative
    files: list[Relative]
    digest: str  # of the main file

    def objects(self) -> set[str]:
        return {f"{self.folder}/{file}" for file in self.files}


class Manifest(BaseModel):
    """The objects that make up a run at one moment."""

    format: int = FORMAT
    version: Version
    run_id: str
    files: dict[Relative, list[Relative]] = {}  # the blocks of each, by its path in the run's folder
    checkpoints: dict[Relative, StoredCheckpoint] = {}
    protected: list[str] = []  # the best, as of the newest

    @property
    def checkpoint_names(self) -> list[str]:
        """Oldest first."""
        return sorted(self.checkpoints, key=samples_in)

    @property
    def samples(self) -> int:
        return max(map(samples_in, self.checkpoints), default=0)

    @property
    def needed_to_resume(self) -> list[str]:
        return [name for name in self.checkpoint_names if name in self.protected or samples_in(name) == self.samples]

    def objects(self) -> set[str]:
        """By their path from the attempt's folder."""
        blocks = {block for blocks in self.files.values() for block in blocks}
        return blocks.union(*(stored.objects() for stored in self.checkpoints.values()))


def version_in(name: str) -> Version | None:
    match = _NAME.fullmatch(name)
    return Version(int(match[2]), int(match[3]), int(match[1])) if match else None


def versions(bucket: Bucket) -> list[Version]:
    """Oldest first."""
    return sorted(filter(None, map(version_in, bucket.names_in(MANIFESTS))))


def _had_only_begun(bucket: Bucket, version: Version) -> bool:
    """Whether this is the first manifest of its attempt, and there is no checkpoint that it could have listed."""
    is_first = version.launch == version.attempt and version.serial == 1
    return is_first and not any(name.endswith(f"/{FILE_NAME}") for name in bucket.names_below(version.folder))


def read_latest(bucket: Bucket, attempt: int | None = None) -> Manifest | None:
    present = [version for version in versions(bucket) if attempt in (None, version.attempt)]
    while present:
        version = present.pop()
        try:
            content = json.loads(bucket.read(version.name))
        except FileNotFoundError:  # its writer has just replaced it
            return read_latest(bucket, attempt)
        except ValueError:
            # Where a write is not atomic, a kill can tear one. The one before it has not been deleted then.
            if any(other.attempt == version.attempt for other in present) or _had_only_begun(bucket, version):
                continue
            raise TornManifest(
                f"{bucket.url}/{version.name} is damaged, so it is not known which files make up the mirror's run. "
                f"Restore it from a backup. Or copy a checkpoint from {bucket.url}/{version.folder}, and give it to "
                "--resume_from with a new checkpoint.mirror. To start afresh, give --trainer_mode train.",
                version,
            ) from None
        where = f"{bucket.url}/{version.name}"
        if isinstance(content, dict) and content.get("format", FORMAT) != FORMAT:
            raise UsageError(f"{where} has format {content['format']!r}, from a newer Samerun. Upgrade to open it.")
        try:
            return Manifest.model_validate(content)
        except ValidationError:
            raise UsageError(
                f"{where} is not a manifest that Samerun wrote. Restore it, or use another mirror."
            ) from None
    return None
