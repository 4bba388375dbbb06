"""One launch's hold on its mirror, on rank 0: whether the run comes from there, and where it goes on there."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from framework.errors import DamagedCheckpoint, Unavailable, UsageError
from framework.mirror import claim as claims
from framework.mirror.blocks import download_file, read_file
from framework.mirror.bucket import Bucket, NotMounted, Unreachable
from framework.mirror.checkpoints import download_checkpoint, is_stored
from framework.mirror.claim import Claim, Replaced
from framework.mirror.manifest import Manifest, TornManifest, Version, read_latest
from framework.mirror.publishing import Publisher
from framework.run_folder.checkpoints import samples_in
from framework.run_folder.earlier_run import EarlierRun
from framework.run_folder.folder import CODE_INDEX, RunFolder
from framework.run_folder.json_files import Row, read_json, write_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MirrorTarget:
    """Where a run is to be mirrored."""

    home: str  # checkpoint.mirror
    part: str | None = None  # where below that a search has this run
    # For a member of a population, whose table decides who trains it and from what. Each interval replaces the last.
    is_copy_only: bool = False

    @property
    def url(self) -> str:
        return f"{self.home}/{self.part}" if self.part else self.home

    def open(self) -> Bucket:
        return Bucket(self.url, self.home)


class Mirror:
    """Rank 0's view of a run's mirror, which it claims and restores the folder from."""

    def __init__(self, target: MirrorTarget, folder: RunFolder) -> None:
        """Only reads it, so that a launch which is then refused has replaced nobody."""
        self.bucket, self._folder, self._is_copy_only = target.open(), folder, target.is_copy_only
        self._claim: Claim | None = None
        self.latest: Manifest | None = None
        self._torn: TornManifest | None = None
        link = folder.read_record().get("mirror", {})
        self._last_launch: int | None = link["launch"] if link.get("url") == self.bucket.url else None
        self._is_read = True
        with self._unless_away():
            self.bucket.check_answers(claims.LEASE)
            self._read_latest()

    def _read_latest(self) -> None:
        try:
            self.latest, self._torn = read_latest(self.bucket), None
        except TornManifest as error:
            self.latest, self._torn = None, error

    def refuse_if_torn(self) -> None:
        """A folder that wrote the torn manifest itself has all that it listed, and sends that again."""
        torn = self._torn
        if torn and torn.version and torn.version.launch > (self._last_launch or 0) and not self._is_copy_only:
            raise torn

    @contextmanager
    def _unless_away(self) -> Iterator[None]:
        """A folder that has reached it before may train without it, and claims it when it is back."""
        try:
            yield
        except NotMounted as error:
            raise UsageError(str(error)) from None
        except Unreachable as error:
            if self._last_launch is None and not self._is_copy_only:
                raise Unavailable(
                    f"{error} It may hold a run to go on with, so none is started. Check checkpoint.mirror, the "
                    "credentials and the network."
                ) from None
            self._is_read, self.latest = False, None

    def claim(self) -> None:
        with self._unless_away():
            if self._is_read:
                self._take()

    def _take(self) -> Claim:
        self._claim = self._claim or Claim(self.bucket, self._folder.path, waits=not self._is_copy_only)
        self._read_latest()
        return self._claim

    @property
    def last_contact(self) -> float:
        """By the monotonic clock."""
        return self._claim.renewed if self._claim else 0.0

    def release(self, patience: float) -> None:
        if self._claim is not None:
            self._claim.release(patience)

    @property
    def link(self) -> Row:
        """For the run's record: the folder has everything up to this launch of the mirror."""
        return {
            "url": self.bucket.url,
            "launch": self._claim.number if self._claim and self._is_read else self._last_launch,
        }

    # Where the run comes from.

    @property
    def has_run(self) -> bool:
        return self.latest is not None and not self._is_copy_only

    def read_json(self, name: str) -> Row:
        assert self.latest is not None
        return dict(json.loads(self.read(name)))

    def read(self, name: str) -> bytes:
        assert self.latest is not None
        try:
            return read_file(self.bucket, self.latest, name)
        except FileNotFoundError:
            raise self._lost(name) from None

    def earlier_run(self) -> EarlierRun:
        assert self.latest is not None
        files = self.latest.files
        code = next((str(Path(name).parent) for name in files if Path(name).name == CODE_INDEX), "code")
        return EarlierRun(lambda name: self.read(name) if name in files else None, code, bool(self.latest.checkpoints))

    def _lost(self, name: str) -> UsageError:
        return UsageError(
            f"The mirror {self.bucket.url} has lost a part of {name}. Restore it, or start afresh with "
            "--trainer_mode train."
        )

    @property
    def is_of_folder(self) -> bool:
        """Whether it has the folder's run, or one that the folder has since begun anew."""
        return self._has_folders_run or (self._last_launch or 0) >= (self.latest.version.launch if self.latest else 0)

    def is_of_attempt(self, origin: str) -> bool:
        """Whether `origin` lies in the folder's `attempts/`, and the mirror has the run of one of them."""
        assert self.latest is not None
        attempts = (self._folder.path / "attempts").resolve()
        if not Path(origin).expanduser().resolve().is_relative_to(attempts):
            return False
        return any(read_json(record).get("id") == self.latest.run_id for record in attempts.glob("*/run.json"))

    @property
    def _has_folders_run(self) -> bool:
        return self.latest is not None and self.latest.run_id == self._folder.read_record().get("id")

    def is_ahead(self, of_any_run: bool) -> bool:
        """Of the folder. If that has another run, it refuses, unless the mirror's is known to be the one meant."""
        assert self.latest is not None
        if not self._folder.record.exists() or (of_any_run and not self.is_of_folder):
            return True
        if not self.is_of_folder:
            raise UsageError(
                f"{self._folder.path} holds another run than the mirror {self.bucket.url}. To go on with the folder's, "
                "give it a checkpoint.mirror of its own. For the mirror's, give an empty --out_dir. To start afresh, "
                "give --trainer_mode train."
            )
        here = max((samples_in(file.parent.name) for file in self._folder.checkpoints()), default=0)
        there, is_later = self.latest.samples, self._was_written_since()
        return self._has_folders_run and (there > here or (there == here and is_later))

    def _was_written_since(self) -> bool:
        version = self.latest.version if self.latest else self._torn and self._torn.version
        return bool(version and self._last_launch and version.launch > self._last_launch)

    def restore(self) -> None:
        """The record comes last, so a restore that was cut short is made again."""
        latest = self.latest
        assert latest is not None
        set_aside(self._folder, latest)
        logger.info("Restoring the run from %s", self.bucket.url)
        for name in latest.needed_to_resume:
            with suppress(DamagedCheckpoint):  # which is told if the run needs it
                self.fetch(name, latest)
        names = [name for name in latest.files if Path(name).parts[0] not in (*latest.checkpoints, "run.json")]
        for name in names:
            try:
                download_file(self.bucket, latest, name, self._folder.path)
            except FileNotFoundError:
                raise self._lost(name) from None
        self._last_launch = latest.version.launch
        write_json(self._folder.record, self.read_json("run.json") | {"mirror": self.link})

    def checkpoint_names(self) -> Collection[str]:
        """Those of the folder's own run."""
        return self.latest.checkpoints if self.latest and self.has_run and self._has_folders_run else ()

    def fetch(self, name: str, manifest: Manifest) -> None:
        """Whatever the folder lacks of this checkpoint."""
        try:
            download_checkpoint(self.bucket, manifest, name, self._folder)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"A part of {name} is missing in the mirror {self.bucket.url}") from None

    # Where it goes on.

    def publisher(self, samples: int, keep: int | None) -> Publisher:
        """For a launch that begins at that position. One that does not follow from the mirror's is a new attempt."""
        claim = self._claim if self._claim and self._is_read else self._take()
        latest, run_id = self.latest, self._folder.read_record()["id"]
        if not (self._is_read or self._is_copy_only) and self._was_written_since():
            raise Replaced(self.bucket.url)
        continues = latest is not None and latest.run_id == run_id and latest.samples <= samples
        continues &= not self._was_written_since()  # by a launch that came less far, and perhaps another way
        attempt = latest.version.attempt if latest and (continues or self._is_copy_only) else claim.number
        first = Manifest(version=Version(claim.number, 0, attempt), run_id=run_id)
        if latest is not None and continues:
            first = latest.model_copy(update={"version": first.version})
        elif latest is not None and not self._is_copy_only:
            logger.info("The mirror keeps what it held as %s/%s", self.bucket.url, latest.version.folder)
        if not self._is_read:
            self._is_read = True
            self._folder.write_record(self._folder.read_record() | {"mirror": self.link})
        return Publisher(self.bucket, claim, self._folder, first, keep)


def set_aside(folder: RunFolder, manifest: Manifest | None) -> None:
    """Move a run's files to `attempts/`, but for the checkpoints that the mirror has too."""
    spared = [name for name in manifest.checkpoints if is_stored(folder, name, manifest)] if manifest else []
    is_same_run = manifest is not None and folder.read_record().get("id") == manifest.run_id
    if attempt := folder.archive(with_trackers=not is_same_run, spared=spared):
        logger.info("Moved earlier files to %s", attempt)
