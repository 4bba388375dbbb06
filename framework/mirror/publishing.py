"""Bringing a mirror up to date with a run's folder: new objects, then the manifest, and then the deletions."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from framework.mirror.blocks import BlockWriter
from framework.mirror.bucket import Bucket
from framework.mirror.checkpoints import is_stored
from framework.mirror.claim import Claim
from framework.mirror.manifest import Manifest, StoredCheckpoint, versions
from framework.run_folder.checkpoints import iteration_in_name, samples_in
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL
from framework.run_folder.retention import Saved

_OURS = re.compile(r"\d+/(blocks/|epc\[)")


class Publisher:
    """One launch's writing, on rank 0. Any call may fail with `Unreachable`, and can then be made again.

    A round is a call of `missing` and one of `publish`. It looks only at what has changed since the round before, so
    that it takes no longer as the run grows. The first round, and any that `is_in_doubt`, looks at everything.
    """

    def __init__(self, bucket: Bucket, claim: Claim, folder: RunFolder, first: Manifest, keep: int | None) -> None:
        """`first` has this launch's version, and what its attempt holds so far."""
        self._bucket, self._claim, self._folder, self._keep = bucket, claim, folder, keep
        self._manifest, self.version = first, first.version
        self._blocks, self._serial = BlockWriter(bucket, first), 0
        self._unsent: set[str] = set()
        self._recent: set[str] = set()  # the checkpoints whose journals may have grown
        # After a kill or a failure, it may have objects that no manifest lists. It may also have lost some.
        self.is_in_doubt = True
        self._found: set[str] | None = None  # all of the attempt's objects, in a round that looks at everything

    def missing(self, saved: Saved | None, new: Collection[str]) -> tuple[list[str], list[str]]:
        """The checkpoints that a resume would need, and the others. Each newest first.

        `new` are those that have been saved since the last round, and `saved` is the last of all.
        """
        self._claim.check()
        if self.is_in_doubt:
            self._take_stock(saved)
        if saved is None:
            return [], []
        self._recent |= {saved.name, *new}
        for name in {saved.name, *new}:
            if not is_stored(self._folder, name, self._manifest):  # one may be saved again under the same name
                self._unsent.add(name)
        self._unsent -= set(saved.outdated(self._manifest.checkpoints.keys() | self._unsent, self._keep))
        wanted = sorted(self._unsent, key=samples_in, reverse=True)
        needed = [name for name in wanted if name == saved.name or name in saved.protected]
        return needed, [name for name in wanted if name not in needed]

    def _take_stock(self, saved: Saved | None) -> None:
        """What is lost counts as not yet sent."""
        listed, folder = self._manifest, self.version.folder
        self._found = set(self._bucket.names_below(folder))
        lost = {name for name in listed.objects() - self._found if not self._bucket.has(f"{folder}/{name}")}
        files = {name: blocks for name, blocks in listed.files.items() if lost.isdisjoint(blocks)}
        whole = {name: stored for name, stored in listed.checkpoints.items() if lost.isdisjoint(stored.objects())}
        self._manifest, self.is_in_doubt = listed.model_copy(update={"files": files, "checkpoints": whole}), False
        self._blocks = BlockWriter(self._bucket, self._manifest)
        here = {file.parent.name for file in self._folder.checkpoints()}
        self._unsent = {name for name in here - whole.keys() if saved and samples_in(name) <= samples_in(saved.name)}
        forked_at = self._folder.read_record().get("parent", {}).get("iter", 0)
        inherited = {name for name in self._unsent if (iteration_in_name(Path(name)) or 0) < forked_at}
        self._unsent -= inherited - set(saved.protected if saved else ())  # a resume needs no more of a parent's

    def publish(
        self, saved: Saved | None, summary: bytes, tried: Collection[str], uploaded: Mapping[str, StoredCheckpoint]
    ) -> None:
        """`summary` was read before `saved`, so it never tells of an end whose checkpoint is not here."""
        before, checkpoints = self._manifest, self._manifest.checkpoints | dict(uploaded)
        self._unsent -= set(tried)  # some were left incomplete by a launch on several hosts, or have been pruned
        protected = list(saved.protected) if saved and saved.name in checkpoints else before.protected
        outdated = (saved or Saved("", ()))._replace(protected=protected).outdated(checkpoints, self._keep)
        unlisted = {name for old in outdated for name in checkpoints.pop(old).objects()}
        for name in before.checkpoints.keys() & uploaded.keys():  # saved again
            unlisted |= before.checkpoints[name].objects() - uploaded[name].objects()
        files, touched = self._store_files(summary, checkpoints, uploaded, outdated)
        if uploaded or outdated or touched or protected != before.protected or self._found is not None:
            self._serial += 1  # also if the write fails, because it may have arrived all the same
            version = self.version._replace(serial=self._serial)
            contents = {"version": version, "files": files, "checkpoints": checkpoints, "protected": protected}
            manifest = before.model_copy(update=contents)
            self._bucket.write(version.name, manifest.model_dump_json().encode())
            self._manifest = manifest
            self._delete(unlisted | self._blocks.note_listed(before, manifest, touched))
        self._recent = {saved.name} if saved else set()

    def _store_files(
        self, summary: bytes, checkpoints: Collection[str], uploaded: Collection[str], outdated: Collection[str]
    ) -> tuple[dict[str, list[str]], list[str]]:
        """The blocks of each of the run's other files, and the names of the files that have changed or gone."""
        before, is_thorough = self._manifest.files, self._found is not None
        recent = checkpoints if is_thorough else [name for name in {*self._recent, *uploaded} if name in checkpoints]
        journals = {f"{name}/{JOURNAL}" for name in recent}
        stored = self._blocks.store_run(self._folder, summary, journals, with_code=is_thorough)
        if is_thorough:
            gone = before.keys() - stored.keys() - journals  # some journals are in the mirror alone
        else:
            gone = before.keys() & {f"{name}/{JOURNAL}" for name in outdated}
        files = before | stored
        for name in gone:
            del files[name]
        return files, [*gone, *(name for name, blocks in stored.items() if before.get(name) != blocks)]

    def _delete(self, unlisted: set[str]) -> None:
        """A newcomer claims first and reads then. So if there is none yet, it will read the manifest just written."""
        self._claim.check()
        bucket, version = self._bucket, self._manifest.version
        if self._found is not None:
            unlisted = (unlisted | self._found) - self._manifest.objects()
        for other in versions(bucket):
            if other.attempt == version.attempt and other < version:
                bucket.delete(other.name)
        for name in filter(_OURS.match, unlisted):
            bucket.delete(f"{version.folder}/{name}")
        self._found = None
